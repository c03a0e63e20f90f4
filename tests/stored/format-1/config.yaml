grids:
- workload:
  - /study/rows.py
  strategy:
  - single
  devices:
  - 1
  processes: null
  size:
  - 64
  xla_flags: {}
  scaling: strong
  exclude: []
  timing:
    samples: 6
    budget_s: 2.0
  timeout_s: 600.0
- workload:
  - /study/rows.py
  strategy:
  - jit
  - by_column
  - each_shard_alone
  - three_ways
  - shard_map
  devices:
  - 2
  processes: null
  size:
  - 64
  xla_flags: {}
  scaling: strong
  exclude: []
  timing:
    samples: 6
    budget_s: 2.0
  timeout_s: 600.0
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
device_memory: null
fail_on: []
min_difference: 0.05
detach: false
out: /study/format-1
tracking:
  uri: none
  experiment: shardsweep
