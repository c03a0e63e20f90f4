# I have 100 items and 8 devices, or 4,097 and 4. How do I use them all?
workload: [uneven, uneven_skewed]
strategy: [padded_pmap, ops_map_static, ops_map_queue]
processes: 1  # the queue hands out items from one process
timing:
  budget_s: 0.5
grids:
  - {strategy: single, devices: 1, size: [100, 4097]}
  - {devices: [2, 8], size: 100}
  - {devices: 4, size: 4097}
