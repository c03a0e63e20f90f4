# Why does x.at[a:b].set(v) on a sharded array run out of memory, and can lax.scatter be trusted?
workload: scatter
size: [16Ki, 256Ki]
timing:
  budget_s: 0.5
grids:
  - {strategy: single, devices: 1}
  - {strategy: [jit, lax_scatter, traced_start, ops_at, ops_update_slice], devices: 4}
