"""The workload contract: from a file and its `build` to programs."""
