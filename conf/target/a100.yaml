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

# What time is predicted from; h100.yaml explains the keys. The tables are in benchmarks/published/.
peak_tflops: 312  # NVIDIA's rating
matmul_tflops: 272  # matmul.csv: aiconfigurator's large shapes, and ml-engineering's best
matmul_8bit_tflops: 544  # integers only: twice the above, as in NVIDIA's ratings
matmul_tf32_tflops: 127  # matmul.csv: SuperBench
matmul_f64_tflops: 19  # matmul.csv: SuperBench
attention_forward_tflops: 190  # matmul.csv: what cuDNN's rows tend to for long sequences, on a PCIe card
attention_backward_tflops: 152  # likewise
sustained_share: 0.84  # the H100's
memory_bandwidth_share: 0.79  # matmul.csv: Azure's copy kernel
kernel_launch_us: 4.0  # matmul.csv: tiny_kernel_time

node_bandwidth: 240000000000  # collectives.csv: aiconfigurator's all-gathers and reduce-scatters
network_bandwidth: 23500000000  # 200 Gbit/s for each GPU. collectives.csv: Oracle's and Meta's rows, over 8 cards
collective_launch_us: 9.3  # collectives.csv: the smallest messages on 2, 4 and 8 cards
node_latency_us: 0.85  # likewise
network_latency_us: 9.0  # the H100's
switch_speedup: 1.0  # its switch does not sum
both_links_share: 0.85  # the H100's
collective_cores: 16  # the H100's
host_bandwidth: 32000000000  # the rating of PCIe 4.0 x16, each way; a real copy is slower
measured: null
