# Five collectives by message size, with their bandwidth: the first sweep to run on a new cluster.
workload: collectives
strategy: [all_reduce, all_gather, reduce_scatter, all_to_all, permute]
devices: [2, 4]
size: geom(1Ki, 4Mi, 16)
timing:
  budget_s: 0.3
