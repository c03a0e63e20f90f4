devices: 4
processes: [1, 2]
size: 64
grids:
  - workload: [dtypes.py, optimizer.py, two_axes.py, variants.py, untraceable.py]
  - {workload: loss, size: 1024}
  - {workload: data_parallel, strategy: [jit, update_outside, shard_map], processes: 2}
  - {workload: ../numerics/mistakes.py, strategy: last_replica, processes: 2}
