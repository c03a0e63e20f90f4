# Virtual CPU devices. This needs no GPU compiler, but a GPU's program can differ in collectives and memory.
name: cpu
platform: cpu
gpus_per_node: null
device_memory_size: null  # bytes; set it to ask whether points fit a device of that size
memory_fraction: 0.75
