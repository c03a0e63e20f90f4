# A first look, in under a minute: two workloads on 1, 2 and 4 devices, in one process and in two.
timing:
  budget_s: 0.2
grids:
  - workload: loss
    strategy: [single, jit, pmap, pmap_unplaced]
    devices: [1, 2, 4]
    size: [10k, 100k]
    exclude: {devices: 1, strategy: [jit, pmap, pmap_unplaced]}
  - workload: data_parallel
    strategy: [single, jit, shard_map]
    devices: [1, 4]
    size: 1Ki
    exclude: {devices: 1, strategy: [jit, shard_map]}
  - workload: loss
    strategy: [jit, shard_map]
    devices: 4
    processes: 2
    size: 100k
