# Why is pmap slower than one device, when sharding is faster?
workload: loss
devices: [1, 2, 4]
size: [10k, 100k, 1M]
timing:
  budget_s: 0.5
