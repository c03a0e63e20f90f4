# Why does x.at[a:b].set(v) on a sharded array run out of memory, and can lax.scatter be trusted?
workload: scatter
strategy: [single, jit, lax_scatter, traced_start, ops_at, ops_update_slice]
devices: [1, 4]
size: [16Ki, 256Ki]
exclude: {devices: 1, strategy: [jit, lax_scatter, traced_start, ops_at, ops_update_slice]}
timing:
  budget_s: 0.5
