# NVIDIA H100 SXM. The figures are from XLA's own specs. To add a card, copy this file.
name: h100
platform: gpu
gpus_per_node: 8
device_memory_size: 84942979072  # bytes
memory_fraction: 0.75  # the share of it that JAX takes by default (XLA_PYTHON_CLIENT_MEM_FRACTION)

# What the compiler is told about the card.
compute_capability: "9.0"
core_count: 132  # streaming multiprocessors
fpus_per_core: 128
clock_rate_ghz: 1.98
memory_bandwidth: 3352320000000  # bytes per second
l2_cache_size: 52428800
shared_memory_per_core: 233472
shared_memory_per_block_optin: 232448

# What time is predicted from. The tables are in benchmarks/published/, where each row names who measured it.
peak_tflops: 989  # dense, 16 bits: NVIDIA's rating. It serves only for `utilization`.
matmul_tflops: 800  # 16 bits. matmul.csv: aiconfigurator's large shapes
matmul_8bit_tflops: 1400  # matmul.csv: ml-engineering's best shape
matmul_tf32_tflops: 410  # matmul.csv: XLA's 4096 cubed, less its launch
matmul_f64_tflops: 60  # NVIDIA's rating, in "NVIDIA Hopper Architecture In-Depth"
attention_forward_tflops: 700  # matmul.csv: what cuDNN's rows tend to for long sequences
attention_backward_tflops: 580  # likewise
sustained_share: 0.84  # of all rates, which are from short benchmarks, in a whole program. step_times.csv: GPT-126M
memory_bandwidth_share: 0.87  # matmul.csv: Azure's copy kernel
kernel_launch_us: 2.6  # matmul.csv: tiny_kernel_time

# Bandwidths are bytes a second that each GPU can send. All but the last line are from collectives.csv.
node_bandwidth: 385000000000  # NVLink: aiconfigurator's all-gathers and reduce-scatters
network_bandwidth: 48500000000  # one 400 Gbit/s link for each GPU: ten nodes with one card each
collective_launch_us: 5.0  # the smallest messages on 2, 4 and 8 cards take this,
node_latency_us: 0.8  # and this for each step from one card to the next
network_latency_us: 9.0  # a step from one node to the next: SkyPilot's smallest all-gather on two nodes
switch_speedup: 1.3  # of an all-reduce on more than four cards of a node, which the switch sums
both_links_share: 0.85  # of the slower link's rate, when a collective uses both: ten nodes with eight cards each
collective_cores: 16  # that NCCL takes from other kernels: its channels in the log of NVIDIA/nccl issue 892
host_bandwidth: 64000000000  # the rating of PCIe 5.0 x16, each way; a real copy is slower
measured: null  # a folder of +sweep=collectives
