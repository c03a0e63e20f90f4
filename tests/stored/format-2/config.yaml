grids:
- workload: [/study/norm.py]
  strategy: [jit, shard_map]
  devices: [4]
  processes: null
  size: [4096]
  xla_flags: {}
  scaling: strong
  exclude: []
  timing:
    samples: 6
    budget_s: 2.0
  timeout_s: 600.0
  params:
    dtype: [float32]
  mesh: {}
  env: {}
  labels: {}
  script: null
  step: null
  call: null
  work: {}
- workload: []
  strategy: null
  devices: [4]
  processes: null
  size: [4096]
  xla_flags: {}
  scaling: strong
  exclude: []
  timing:
    samples: 6
    budget_s: 2.0
  timeout_s: 600.0
  params:
    flag: [--steps=9, --bug]
  mesh: {}
  env: {}
  labels: {}
  script: [/study/.venv/bin/python, fsdp_by_hand.py, '${params.flag}']
  step: null
  call: null
  work:
    rows: '16'
cluster:
  kind: local
  platform: cpu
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
  name: cpu
  platform: cpu
  gpus_per_node: null
  device_memory_size: null
  memory_fraction: 0.75
  compute_capability: null
  core_count: null
  fpus_per_core: null
  clock_rate_ghz: null
  memory_bandwidth: null
  l2_cache_size: null
  shared_memory_per_core: null
  shared_memory_per_block_optin: null
  peak_tflops: null
  matmul_tflops: null
  matmul_8bit_tflops: null
  matmul_tf32_tflops: null
  matmul_f64_tflops: null
  attention_forward_tflops: null
  attention_backward_tflops: null
  sustained_share: null
  memory_bandwidth_share: null
  kernel_launch_us: null
  node_bandwidth: null
  network_bandwidth: null
  collective_launch_us: null
  node_latency_us: null
  network_latency_us: null
  switch_speedup: null
  both_links_share: null
  collective_cores: null
  measured: null
device_memory: null
fail_on: []
min_difference: 0.05
detach: false
out: /study/format-2
tracking:
  uri: none
  experiment: shardsweep
profile: false
search:
  keep: 5
  budget_s: null
