# A training step of a small transformer, as data parallel, FSDP, tensor parallel and FSDP x tensor.
workload: transformer
size: [64, 128]
timing:
  budget_s: 1
grids:
  - {strategy: single, devices: 1}
  - {strategy: [data_parallel, fsdp, tensor, fsdp_tensor], devices: [2, 4]}
