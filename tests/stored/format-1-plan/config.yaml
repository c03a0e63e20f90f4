grids:
- workload: [/study/mlp.py]
  strategy: [jit]
  devices: [8, 16]
  processes: null
  size: [8192]
  xla_flags: {}
  scaling: strong
  exclude: []
  timing:
    samples: null
    budget_s: 2.0
  timeout_s: 600.0
  params: {}
  mesh: {}
  env: {}
  labels: {}
cluster:
  kind: local
  platform: auto
  env: {}
  max_retries: 3
  startup_timeout_s: 120.0
  partition: null
  account: null
  qos: null
  constraint: null
  gpus_per_node: null
  gpu_type: null
  time: null
  memory: null
  cpus_per_gpu: null
  cpus_per_task: null
  exclusive: false
  setup: []
  sbatch: {}
  python: null
  interface: null
  max_jobs: 1
  gpu_request: gpus-per-node
  poll_s: 3.0
target:
  name: h100
  platform: gpu
  gpus_per_node: 8
  device_memory_size: 84942979072
  memory_fraction: 0.75
  compute_capability: '9.0'
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block_optin: 232448
  peak_tflops: 989.0
  matmul_tflops: 800.0
  matmul_8bit_tflops: 1400.0
  matmul_tf32_tflops: 410.0
  matmul_f64_tflops: 60.0
  attention_forward_tflops: 700.0
  attention_backward_tflops: 580.0
  sustained_share: 0.84
  memory_bandwidth_share: 0.87
  kernel_launch_us: 2.6
  node_bandwidth: 385000000000.0
  network_bandwidth: 48500000000.0
  collective_launch_us: 5.0
  node_latency_us: 0.8
  network_latency_us: 9.0
  switch_speedup: 1.3
  both_links_share: 0.85
  collective_cores: 16
  measured: null
device_memory: null
fail_on: []
min_difference: 0.05
detach: false
out: /study/format-1-plan
tracking:
  uri: none
  experiment: shardsweep
profile: false
search:
  keep: 5
  budget_s: null
