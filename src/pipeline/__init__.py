"""Shardsweep. The command line is `python -m pipeline`; the library for your own programs is `pipeline.ops`."""
