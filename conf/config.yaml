# Every key, with its default. docs/config.md explains them.
defaults:
  - _self_
  - cluster: local
  - target: cpu

# The axes of the grid: each one value, a list or a range.
workload: null
strategy: null
devices: [1, 2, 4]
processes: null
size: 4096
xla_flags: {}
params: {}
mesh: {}
env: {}
labels: {}
scaling: strong
exclude: []
grids: []

# A command in place of `workload`.
script: null
step: null
call: null
work: {}

timing:
  samples: null
  budget_s: 2.0
timeout_s: 600
device_memory: null
profile: false
vary_inputs: true
search:
  keep: 5
  budget_s: null

fail_on: []
min_difference: 0.05

detach: false
out: null
tracking:
  uri: null
  experiment: shardsweep
