# A first look, in under a minute: two workloads on 1, 2 and 4 devices, in one process and in two.
timing:
  budget_s: 0.2
grids:
  - {workload: loss, strategy: single, devices: 1, size: [10k, 100k]}
  - {workload: loss, strategy: [jit, pmap, pmap_unplaced], devices: [2, 4], size: [10k, 100k]}
  - {workload: loss, strategy: [jit, shard_map], devices: 4, processes: 2, size: 100k}
  - {workload: data_parallel, strategy: single, devices: 1, size: 1Ki}
  - {workload: data_parallel, strategy: [jit, shard_map], devices: 4, size: 1Ki}
