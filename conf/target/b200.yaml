# NVIDIA B200. The figures are from XLA's own specs. To add a card, copy this file.
name: b200
platform: gpu
gpus_per_node: 8
device_memory_size: 191502876672  # bytes
memory_fraction: 0.75  # the share of it that JAX takes by default (XLA_PYTHON_CLIENT_MEM_FRACTION)

# What the compiler is told about the card.
compute_capability: "10.0"
core_count: 148  # streaming multiprocessors
fpus_per_core: 128
clock_rate_ghz: 1.965
memory_bandwidth: 7672320000000  # bytes per second
l2_cache_size: 132644864
shared_memory_per_core: 233472
shared_memory_per_block_optin: 232448
