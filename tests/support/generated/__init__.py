"""Right sharded programs, drawn at random as the text of a workload. `support.mutants` plants faults in them."""
