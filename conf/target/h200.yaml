# NVIDIA H200. The figures are from XLA's own specs. To add a card, copy this file.
name: h200
platform: gpu
gpus_per_node: 8
device_memory_size: 150754820096  # bytes: the 143,771 MiB that the card shows, where XLA has 141 GiB
memory_fraction: 0.75  # the share of it that JAX takes by default (XLA_PYTHON_CLIENT_MEM_FRACTION)

# What the compiler is told about the card.
compute_capability: "9.0"
core_count: 132  # streaming multiprocessors
fpus_per_core: 128
clock_rate_ghz: 1.98
memory_bandwidth: 4800000000000  # bytes per second
l2_cache_size: 52428800
shared_memory_per_core: 233472
shared_memory_per_block_optin: 232448

# What time is predicted from; h100.yaml explains the keys. The tables are in benchmarks/published/.
peak_tflops: 989  # NVIDIA's rating
matmul_tflops: 780  # matmul.csv: aiconfigurator's large shapes
matmul_8bit_tflops: 1450  # matmul.csv: ml-engineering's best shape
matmul_tf32_tflops: 410  # the H100's, whose cores it has
matmul_f64_tflops: 60  # the H100's
attention_forward_tflops: 700  # matmul.csv: what cuDNN's rows tend to for long sequences
attention_backward_tflops: 595  # likewise
sustained_share: 0.84  # the H100's
memory_bandwidth_share: 0.84  # matmul.csv: Azure's copy kernel
kernel_launch_us: 2.6  # matmul.csv: tiny_kernel_time

node_bandwidth: 385000000000  # collectives.csv: aiconfigurator's all-gathers and reduce-scatters
network_bandwidth: 48500000000  # the H100's
collective_launch_us: 6.0  # collectives.csv: the smallest messages on 8 cards
node_latency_us: 0.8  # likewise
network_latency_us: 9.0  # collectives.csv: SkyPilot's smallest all-gather on two nodes
switch_speedup: 1.3  # collectives.csv: all-reduce on 8 cards
both_links_share: 0.85  # collectives.csv: SkyPilot's largest all-gather on two nodes
collective_cores: 16  # the H100's
host_bandwidth: 64000000000  # the rating of PCIe 5.0 x16, each way; a real copy is slower
measured: null
