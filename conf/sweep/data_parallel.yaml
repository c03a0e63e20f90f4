# Is a parameter update inside jit safe, with the batch split and the weights replicated?
workload: data_parallel
strategy: [single, jit, update_outside, shard_map, pmap]
devices: [1, 2, 4]
size: [1Ki, 16Ki]
timing:
  budget_s: 0.5
