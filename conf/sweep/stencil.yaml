# A 3-D diffusion step: XLA's own halo exchange against a hand-written one.
workload: stencil
size: [64, 192]
timing:
  budget_s: 0.5
grids:
  - {strategy: single, devices: 1}
  - {strategy: [jit, shard_map], devices: [2, 4]}
