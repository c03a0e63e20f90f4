# I have a piece on each device. How do I join the pieces without moving them?
workload: assemble
strategy: [through_one_device, inside_jit, ops_assemble]
devices: [2, 4]
processes: 1  # only ops_assemble can also span processes
size: [4Ki, 64Ki]
timing:
  budget_s: 0.5
