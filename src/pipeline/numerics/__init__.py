"""Right or wrong: a result against its reference."""
