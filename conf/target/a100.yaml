# NVIDIA A100 SXM 80GB. The figures are from XLA's own specs. To add a card, copy this file.
name: a100
platform: gpu
gpus_per_node: 8
device_memory_size: 85100068864  # bytes
memory_fraction: 0.75  # the share of it that JAX takes by default (XLA_PYTHON_CLIENT_MEM_FRACTION)

# What the compiler is told about the card.
compute_capability: "8.0"
core_count: 108  # streaming multiprocessors
fpus_per_core: 64
clock_rate_ghz: 1.41
memory_bandwidth: 2039040000000  # bytes per second
l2_cache_size: 41943040
shared_memory_per_core: 167936
shared_memory_per_block_optin: 166912
