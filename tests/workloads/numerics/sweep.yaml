devices: 4
grids:
  - {workload: relu_training.py, strategy: jit, size: "range(1024, 1064, 4)"}
  - {workload: relu_training.py, strategy: drops_a_row, size: 1024}
  - {workload: cancelling.py, size: [1024, 64Ki]}
  - {workload: mistakes.py, size: 1024, processes: [1, 2], exclude: {strategy: explicit}}
  - {workload: mean_of_exponentials.py, strategy: [jit, shard_map, pmap], size: 1M}
  - {workload: half_precision.py, strategy: [jit, shard_map, loses_a_shard], size: 4096}
  - {workload: chaotic.py, strategy: jit, size: 4096}
