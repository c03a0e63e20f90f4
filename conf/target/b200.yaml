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

# What time is predicted from; h100.yaml explains the keys. The tables are in benchmarks/published/.
peak_tflops: 2250  # NVIDIA's rating
matmul_tflops: 1650  # matmul.csv: aiconfigurator's and XLA's large shapes
matmul_8bit_tflops: 3430  # matmul.csv: ml-engineering's best shape
matmul_tf32_tflops: 850  # matmul.csv: XLA's 4096 cubed
matmul_f64_tflops: 37  # NVIDIA's rating
attention_forward_tflops: 1400  # matmul.csv: what cuDNN's rows tend to for long sequences
attention_backward_tflops: 1120  # likewise
sustained_share: 0.84  # the H100's
memory_bandwidth_share: 0.9  # matmul.csv: hbm_bandwidth_from_matmul
kernel_launch_us: 1.8  # matmul.csv: tiny_kernel_time

node_bandwidth: 720000000000  # collectives.csv: aiconfigurator's all-gathers and reduce-scatters
network_bandwidth: 48500000000  # the H100's: 400 Gbit/s for each GPU, as in ml-engineering's rows of collectives.csv
collective_launch_us: 8.0  # collectives.csv: the smallest messages on 2, 4 and 8 cards
node_latency_us: 1.25  # likewise
network_latency_us: 9.0  # the H100's
switch_speedup: 1.2  # collectives.csv: all-reduce on 8 cards
both_links_share: 0.85  # the H100's
collective_cores: 16  # the H100's
host_bandwidth: 64000000000  # the rating of PCIe 5.0 x16, each way; a real copy is slower
measured: null
