"""Batches as jobs on the local and SLURM executors, and their supervision."""
