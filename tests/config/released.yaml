# What version 0.1.0 made of each command line, in a folder that holds `files`. See test_release.py.
defaults: {workload: [], strategy: null, devices: [1, 2, 4], processes: null, size: [4096], xla_flags: {}, scaling: strong, exclude: [], timing.samples: null, timing.budget_s: 2.0, timeout_s: 600.0, cluster.kind: local, cluster.platform: auto, cluster.env: {}, cluster.max_retries: 3, cluster.startup_timeout_s: 120.0, cluster.partition: null, cluster.account: null, cluster.qos: null, cluster.constraint: null, cluster.gpus_per_node: null, cluster.gpu_type: null, cluster.time: null, cluster.memory: null, cluster.cpus_per_gpu: null, cluster.cpus_per_task: null, cluster.exclusive: false, cluster.setup: [], cluster.sbatch: {}, cluster.python: null, cluster.interface: null, cluster.max_jobs: 1, target.name: cpu, target.gpus_per_node: null, target.memory_fraction: 0.75, target.core_count: null, device_memory: null, fail_on: [], min_difference: 0.05, detach: false, out: null, tracking.uri: null, tracking.experiment: shardsweep}
files:
  my.py: ""
  sub/work.py: ""
  base.yaml: "{workload: loss, size: 8, xla_flags: {a: --a, b: --b}, exclude: {devices: 1}, timing.samples: 3, grids: [{strategy: jit, devices: [1, 2]}, {strategy: pmap, size: 16, timing: {budget_s: 1}, xla_flags.c: --c}]}"
  over.yaml: "{include: base, devices: 4, xla_flags: {z: --z}, timing: {budget_s: 5}}"
  entry.yaml: "{include: base, xla_flags.z: --z, exclude: {size: 16}}"
  regrid.yaml: "{include: base, grids: [{strategy: explicit}]}"
  first.yaml: "{defaults: [_self_, base], size: 32, timeout_s: 9}"
  both.yaml: "{defaults: [plain, sub/near], timeout_s: 7}"
  each.yaml: "{defaults: [sweep: [plain, base]], timeout_s: 7}"
  outer.yaml: "{include: [each, sub/near.yaml], devices: 2}"
  spelt.yaml: "{defaults: [/sweep/plain@_global_, config, override /cluster: slurm, optional target: null], cluster.time: 5}"
  keyed.yml: "{sweep: plain, Cluster: sub/site.yaml, cluster.qos: high}"
  plain.yaml: "{workload: scatter, strategy: jit, size: 64, devices: 2, fail_on: wont_fit}"
  sub/near.yaml: "{workload: work.py, strategy: jit, out: there}"
  sub/grids.yaml: "{grids: [{workload: work}, {workload: [loss, my.py], strategy: jit}]}"
  sub/site.yaml: "# @package _global_\ncluster: {Partition: gpu, env: {A: 1, B: 2}, sbatch: {mail_type: END}, setup: [a, b]}"
  sub/site2.yaml: "{defaults: [site], env.B: 3, time: '1:30:00', setup: c}"
  sub/laptop.yaml: "{kind: local, platform: cpu}"
  sub/card.yaml: "{defaults: [/target/a100, _self_], memory_fraction: 90%}"
  slurm.yaml: "{workload: loss, cluster: {kind: slurm, partition: gpu, time: 10, env: {A: b}}, target: h100}"
  idle.yaml: "{workload: loss, cluster.partition: gpu, cluster.max_retries: 1}"
  refs.yaml: "{workload: loss, n: 4, size: [8, 16], devices: '${n}', out: '${size[0]}-${.workload}', grids: [{size: '${size}', devices: 2}, {timeout_s: '${devices}'}]}"
  needs.yaml: "{workload: loss, size: '???'}"
  hydra.yaml: "{defaults: [override hydra/launcher: submitit_slurm, override hydra/job_logging: none], workload: loss, hydra: {sweep: {dir: there, subdir: x}, sweeper: {params: {devices: 'range(1,3)', +size: '1k,2k', target: a100}}}}"
  shadow.yaml: "{workload: loss, grids: [{devices: 2}], Size: 1, size: 2}"
  loop.yaml: "{defaults: [loop2]}"
  loop2.yaml: "{include: loop}"
  conf/config.yaml: "{defaults: [cluster: site, sweep: mine, _self_], timeout_s: 5, tracking.experiment: ours}"
  conf/other.yaml: "{size: 3, workload: loss}"
  conf/cluster/site.yaml: "{partition: gpu, account: 007}"
  conf/cluster/round.yaml: "{defaults: [round.yaml]}"
  conf/target/mine.yaml: "{defaults: [h100], name: ours, gpus_per_node: 4}"
  conf/sweep/mine.yaml: "{workload: loss, strategy: jit, timeout_s: 6}"
  conf/sweep/deep/er.yaml: "{include: mine, devices: 8}"
lines:
  ? +sweep=quick
  : {checksum: 598951654, grids: [{devices: [1], size: [10000, 100000], strategy: [single], timing.budget_s: 0.2, workload: [JOBS/loss.py]}, {devices: [2, 4], size: [10000, 100000], strategy: [jit, pmap, pmap_unplaced], timing.budget_s: 0.2, workload: [JOBS/loss.py]}, {devices: [4], processes: [2], size: [100000], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [JOBS/loss.py]}, {devices: [1], size: [1024], strategy: [single], timing.budget_s: 0.2, workload: [JOBS/data_parallel.py]}, {devices: [4], size: [1024], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [JOBS/data_parallel.py]}], name: quick, notes: 0, points: 19}
  ? +sweep=quick devices=2 timing.samples=4
  : {checksum: 3822083057, grids: [{devices: [2], size: [10000, 100000], strategy: [single], timing.budget_s: 0.2, timing.samples: 4, workload: [JOBS/loss.py]}, {devices: [2], size: [10000, 100000], strategy: [jit, pmap, pmap_unplaced], timing.budget_s: 0.2, timing.samples: 4, workload: [JOBS/loss.py]}, {devices: [2], processes: [2], size: [100000], strategy: [jit, shard_map], timing.budget_s: 0.2, timing.samples: 4, workload: [JOBS/loss.py]}, {devices: [2], size: [1024], strategy: [single], timing.budget_s: 0.2, timing.samples: 4, workload: [JOBS/data_parallel.py]}, {devices: [2], size: [1024], strategy: [jit, shard_map], timing.budget_s: 0.2, timing.samples: 4, workload: [JOBS/data_parallel.py]}], name: quick, notes: 0, points: 10}
  ? +sweep=quick workload=my.py
  : {checksum: 1135360917, grids: [{devices: [1], size: [10000, 100000], strategy: [single], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [2, 4], size: [10000, 100000], strategy: [jit, pmap, pmap_unplaced], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [4], processes: [2], size: [100000], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [1], size: [1024], strategy: [single], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [4], size: [1024], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [HERE/my.py]}], name: quick, notes: 0, points: 9}
  ? '+sweep=quick,scatter workload=scatter,my.py size=8'
  : {checksum: 1408976573, grids: [{devices: [1], size: [8], strategy: [single], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [2, 4], size: [8], strategy: [jit, pmap, pmap_unplaced], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [4], processes: [2], size: [8], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [4], size: [8], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [HERE/my.py]}, {devices: [1], size: [8], strategy: [single], timing.budget_s: 0.5, workload: [JOBS/scatter.py, HERE/my.py]}, {devices: [4], size: [8], strategy: [jit, lax_scatter, traced_start, ops_at, ops_update_slice], timing.budget_s: 0.5, workload: [JOBS/scatter.py, HERE/my.py]}], name: quick+scatter, notes: 0, points: 10}
  ? +sweep=quick ~grids workload=loss
  : {checksum: 4088387497, grids: [{timing.budget_s: 0.2, workload: [JOBS/loss.py]}], name: quick, notes: 0, points: 16}
  ? +sweep=quick ~size ~timing
  : {checksum: 1693973676, grids: [{devices: [1], strategy: [single], workload: [JOBS/loss.py]}, {devices: [2, 4], strategy: [jit, pmap, pmap_unplaced], workload: [JOBS/loss.py]}, {devices: [4], processes: [2], strategy: [jit, shard_map], workload: [JOBS/loss.py]}, {devices: [1], strategy: [single], workload: [JOBS/data_parallel.py]}, {devices: [4], strategy: [jit, shard_map], workload: [JOBS/data_parallel.py]}], name: quick, notes: 0, points: 12}
  ? '+sweep=quick grids={workload:loss,devices:8} devices=2'
  : {checksum: 1746586002, grids: [{devices: [8], timing.budget_s: 0.2, workload: [JOBS/loss.py]}], name: quick, notes: 0, points: 5}
  ? +sweep=base
  : {checksum: 3614364591, grids: [{devices: [1, 2], exclude: [{devices: [1]}], size: [8], strategy: [jit], timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b}}, {exclude: [{devices: [1]}], size: [16], strategy: [pmap], timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c}}], name: base, notes: 0, points: 4}
  ? +sweep=base xla_flags.d=--d ~xla_flags.a
  : {checksum: 2913842158, grids: [{devices: [1, 2], exclude: [{devices: [1]}], size: [8], strategy: [jit], timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {b: --b, d: --d}}, {exclude: [{devices: [1]}], size: [16], strategy: [pmap], timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c, d: --d}}], name: base, notes: 0, points: 6}
  ? '+sweep=base xla_flags={d:--d} exclude=[]'
  : {checksum: 4229479277, grids: [{devices: [1, 2], size: [8], strategy: [jit], timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {d: --d}}, {size: [16], strategy: [pmap], timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {d: --d}}], name: base, notes: 0, points: 5}
  ? +sweep=base ~xla_flags ~exclude timing=null
  : {checksum: 2656177365, grids: [{devices: [1, 2], size: [8], strategy: [jit], workload: [JOBS/loss.py]}, {size: [16], strategy: [pmap], workload: [JOBS/loss.py]}], name: base, notes: 0, points: 5}
  ? '+sweep=base xla_flags=null timing.budget_s=3 exclude={xla_flags:a}'
  : {checksum: 1367772600, grids: [{devices: [1, 2], exclude: [{xla_flags: [a]}], size: [8], strategy: [jit], timing.budget_s: 3.0, timing.samples: 3, workload: [JOBS/loss.py]}, {exclude: [{xla_flags: [a]}], size: [16], strategy: [pmap], timing.budget_s: 3.0, timing.samples: 3, workload: [JOBS/loss.py]}], name: base, notes: 0, points: 5}
  ? +sweep=base devices=4 devices=8 ~strategy
  : {checksum: 2048975232, grids: [{devices: [8], exclude: [{devices: [1]}], size: [8], timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b}}, {devices: [8], exclude: [{devices: [1]}], size: [16], timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c}}], name: base, notes: 1, points: 15}
  ? +sweep=base ~size size=2
  : {checksum: 106262838, grids: [{devices: [1, 2], exclude: [{devices: [1]}], size: [2], strategy: [jit], timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b}}, {exclude: [{devices: [1]}], size: [2], strategy: [pmap], timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c}}], name: base, notes: 1, points: 4}
  ? +sweep=over
  : {checksum: 1472049781, grids: [{devices: [4], exclude: [{devices: [1]}], size: [8], strategy: [jit], timing.budget_s: 5.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {z: --z}}, {devices: [4], exclude: [{devices: [1]}], size: [16], strategy: [pmap], timing.budget_s: 5.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {z: --z}}], name: over, notes: 0, points: 2}
  ? +sweep=entry
  : {checksum: 4089873547, grids: [{devices: [1, 2], exclude: [{size: [16]}], size: [8], strategy: [jit], timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b, z: --z}}, {exclude: [{size: [16]}], size: [16], strategy: [pmap], timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c, z: --z}}], name: entry, notes: 0, points: 6}
  ? +sweep=regrid
  : {checksum: 748033046, grids: [{exclude: [{devices: [1]}], size: [8], strategy: [explicit], timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b}}], name: regrid, notes: 0, points: 4}
  ? +sweep=first
  : {checksum: 2583691944, grids: [{devices: [1, 2], exclude: [{devices: [1]}], size: [8], strategy: [jit], timeout_s: 9.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b}}, {exclude: [{devices: [1]}], size: [16], strategy: [pmap], timeout_s: 9.0, timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c}}], name: first, notes: 0, points: 4}
  ? +sweep=both
  : {checksum: 1506406852, fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], timeout_s: 7.0, workload: [HERE/sub/work.py]}], name: both, notes: 0, out: there, points: 1}
  ? +sweep=each
  : {checksum: 1261703926, fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], timeout_s: 7.0, workload: [JOBS/scatter.py]}, {devices: [1, 2], exclude: [{devices: [1]}], size: [8], strategy: [jit], timeout_s: 7.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b}}, {exclude: [{devices: [1]}], size: [16], strategy: [pmap], timeout_s: 7.0, timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c}}], name: each, notes: 0, points: 5}
  ? +sweep=outer
  : {checksum: 960892038, fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], timeout_s: 7.0, workload: [JOBS/scatter.py]}, {devices: [2], exclude: [{devices: [1]}], size: [8], strategy: [jit], timeout_s: 7.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {a: --a, b: --b}}, {devices: [2], exclude: [{devices: [1]}], size: [16], strategy: [pmap], timeout_s: 7.0, timing.budget_s: 1.0, timing.samples: 3, workload: [JOBS/loss.py], xla_flags: {c: --c}}, {devices: [2], strategy: [jit], workload: [HERE/sub/work.py]}], name: outer, notes: 0, out: there, points: 5}
  ? +sweep=spelt
  : {checksum: 3960335806, cluster.cpus_per_gpu: 2, cluster.kind: slurm, cluster.max_jobs: 32, cluster.platform: gpu, cluster.startup_timeout_s: 300.0, cluster.time: '5', fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], workload: [JOBS/scatter.py]}], name: spelt, notes: 0, points: 1}
  ? +sweep=keyed
  : {checksum: 3960335806, cluster.cpus_per_gpu: 2, cluster.env: {A: '1', B: '2'}, cluster.kind: slurm, cluster.max_jobs: 32, cluster.partition: gpu, cluster.platform: gpu, cluster.qos: high, cluster.sbatch: {mail-type: END}, cluster.setup: [a, b], cluster.startup_timeout_s: 300.0, cluster.time: '30', fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], workload: [JOBS/scatter.py]}], name: keyed, notes: 0, points: 1}
  ? +sweep=keyed cluster=local
  : {checksum: 3960335806, fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], workload: [JOBS/scatter.py]}], name: keyed, notes: 0, points: 1}
  ? +sweep=keyed ~cluster.qos ~cluster.partition cluster.env.A=null
  : {checksum: 3960335806, cluster.cpus_per_gpu: 2, cluster.env: {A: '', B: '2'}, cluster.kind: slurm, cluster.max_jobs: 32, cluster.partition: gpu, cluster.platform: gpu, cluster.sbatch: {mail-type: END}, cluster.setup: [a, b], cluster.startup_timeout_s: 300.0, cluster.time: '30', fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], workload: [JOBS/scatter.py]}], name: keyed, notes: 0, points: 1}
  ? +sweep=sub/grids.yaml
  : {checksum: 3530982618, grids: [{workload: [HERE/sub/work.py]}, {strategy: [jit], workload: [JOBS/loss.py, HERE/my.py]}], name: grids, notes: 0, points: 13}
  ? +sweep=sub/grids.yaml workload=my
  : {checksum: 3257433419, grids: [{strategy: [jit], workload: [HERE/my.py]}], name: grids, notes: 0, points: 3}
  ? +sweep=slurm
  : {checksum: 3649629658, cluster.cpus_per_gpu: 2, cluster.env: {A: b}, cluster.kind: slurm, cluster.max_jobs: 32, cluster.partition: gpu, cluster.platform: gpu, cluster.startup_timeout_s: 300.0, cluster.time: '10', grids: [{workload: [JOBS/loss.py]}], name: slurm, notes: 0, points: 16, target.core_count: 132, target.gpus_per_node: 8, target.name: h100}
  ? +sweep=slurm ~cluster ~target
  : {checksum: 3649629658, cluster.env: {A: b}, grids: [{workload: [JOBS/loss.py]}], name: slurm, notes: 0, points: 16}
  ? +sweep=slurm cluster=sub/site2.yaml ~cluster.time target=sub/card
  : {checksum: 3649629658, cluster.cpus_per_gpu: 2, cluster.env: {A: b, B: '3'}, cluster.kind: slurm, cluster.max_jobs: 32, cluster.partition: gpu, cluster.platform: gpu, cluster.sbatch: {mail-type: END}, cluster.setup: [c], cluster.startup_timeout_s: 300.0, cluster.time: '1:30:00', grids: [{workload: [JOBS/loss.py]}], name: slurm, notes: 0, points: 16, target.core_count: 108, target.gpus_per_node: 8, target.memory_fraction: 0.9, target.name: card}
  ? +sweep=slurm cluster=sub/laptop.yaml
  : {checksum: 3649629658, cluster.env: {A: b}, cluster.platform: cpu, grids: [{workload: [JOBS/loss.py]}], name: slurm, notes: 0, points: 16, target.core_count: 132, target.gpus_per_node: 8, target.name: h100}
  ? +sweep=idle
  : {checksum: 3649629658, cluster.max_retries: 1, grids: [{workload: [JOBS/loss.py]}], name: idle, notes: 1, points: 16}
  ? +sweep=refs
  : {checksum: 4148106904, grids: [{devices: [2], size: [8, 16], workload: [JOBS/loss.py]}, {devices: [4], size: [8, 16], timeout_s: 4.0, workload: [JOBS/loss.py]}], name: refs, notes: 0, out: 8-loss, points: 20}
  ? '+sweep=refs n=8 size=[2,4]'
  : refused
  ? +sweep=needs
  : refused
  ? +sweep=needs size=2
  : {checksum: 2785890952, grids: [{size: [2], workload: [JOBS/loss.py]}], name: needs, notes: 0, points: 16}
  ? +sweep=hydra
  : {checksum: 1875565925, cluster.cpus_per_gpu: 2, cluster.kind: slurm, cluster.max_jobs: 32, cluster.platform: gpu, cluster.startup_timeout_s: 300.0, cluster.time: '30', grids: [{devices: [1, 2], size: [1000, 2000], workload: [JOBS/loss.py]}], name: hydra, notes: 2, out: there, points: 22, target.core_count: 108, target.gpus_per_node: 8, target.name: a100}
  ? +sweep=hydra cluster=local out=here devices=4
  : {checksum: 891932499, grids: [{devices: [4], size: [1000, 2000], workload: [JOBS/loss.py]}], name: hydra, notes: 2, out: here, points: 10, target.core_count: 108, target.gpus_per_node: 8, target.name: a100}
  ? +sweep=shadow
  : refused
  ? +sweep=loop
  : refused
  ? '+sweep=[]'
  : refused
  ? --config-path conf
  : {checksum: 816608417, cluster.account: '007', cluster.cpus_per_gpu: 2, cluster.kind: slurm, cluster.max_jobs: 32, cluster.partition: gpu, cluster.platform: gpu, cluster.startup_timeout_s: 300.0, cluster.time: '30', grids: [{strategy: [jit], timeout_s: 5.0, workload: [JOBS/loss.py]}], name: config, notes: 0, points: 3, tracking.experiment: ours}
  ? --config-path conf +sweep=plain
  : {checksum: 3346724176, cluster.account: '007', cluster.cpus_per_gpu: 2, cluster.kind: slurm, cluster.max_jobs: 32, cluster.partition: gpu, cluster.platform: gpu, cluster.startup_timeout_s: 300.0, cluster.time: '30', fail_on: [wont_fit], grids: [{devices: [2], size: [64], strategy: [jit], timeout_s: 5.0, workload: [JOBS/scatter.py]}], name: plain, notes: 0, points: 1, tracking.experiment: ours}
  ? '--config-path conf +sweep=mine,plain cluster=local'
  : {checksum: 1303493914, fail_on: [wont_fit], grids: [{strategy: [jit], timeout_s: 6.0, workload: [JOBS/loss.py]}, {devices: [2], size: [64], strategy: [jit], timeout_s: 5.0, workload: [JOBS/scatter.py]}], name: mine+plain, notes: 0, points: 4, tracking.experiment: ours}
  ? -cd conf -cn other +sweep=mine
  : {checksum: 2368536410, grids: [{size: [3], strategy: [jit], timeout_s: 6.0, workload: [JOBS/loss.py]}], name: mine, notes: 0, points: 3}
  ? -cn conf/other.yaml size=5
  : {checksum: 482792659, grids: [{size: [5], workload: [JOBS/loss.py]}], name: other, notes: 0, points: 16}
  ? -cn quick devices=2
  : {checksum: 2081640749, grids: [{devices: [2], size: [10000, 100000], strategy: [single], timing.budget_s: 0.2, workload: [JOBS/loss.py]}, {devices: [2], size: [10000, 100000], strategy: [jit, pmap, pmap_unplaced], timing.budget_s: 0.2, workload: [JOBS/loss.py]}, {devices: [2], processes: [2], size: [100000], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [JOBS/loss.py]}, {devices: [2], size: [1024], strategy: [single], timing.budget_s: 0.2, workload: [JOBS/data_parallel.py]}, {devices: [2], size: [1024], strategy: [jit, shard_map], timing.budget_s: 0.2, workload: [JOBS/data_parallel.py]}], name: quick, notes: 0, points: 10}
  ? -cn config workload=loss
  : {checksum: 3649629658, grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 0, points: 16}
  ? -cd conf +sweep=deep/er cluster=SITE target=mine
  : {checksum: 3206896562, cluster.account: '007', cluster.cpus_per_gpu: 2, cluster.kind: slurm, cluster.max_jobs: 32, cluster.partition: gpu, cluster.platform: gpu, cluster.startup_timeout_s: 300.0, cluster.time: '30', grids: [{devices: [8], strategy: [jit], timeout_s: 6.0, workload: [JOBS/loss.py]}], name: er, notes: 0, points: 1, target.core_count: 132, target.gpus_per_node: 4, target.name: ours}
  ? -cd conf workload=loss cluster=round
  : refused
  ? workload=loss cluster=site
  : refused
  ? workload=loss cluster.kind=slurm cluster.memory=64GB cluster.exclusive=yes cluster.sbatch.--no-kill=true
  : {checksum: 3649629658, cluster.cpus_per_gpu: 2, cluster.exclusive: true, cluster.kind: slurm, cluster.max_jobs: 32, cluster.memory: 64G, cluster.platform: gpu, cluster.sbatch: {no-kill: true}, cluster.startup_timeout_s: 300.0, cluster.time: '30', grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 0, points: 16}
  ? 'workload=loss ''cluster={kind: slurm, env: {A: "x,y", B: it''"''"''s}, setup: [a=b, c\\d]}'''
  : {checksum: 3649629658, cluster.cpus_per_gpu: 2, cluster.env: {A: 'x,y', B: it's}, cluster.kind: slurm, cluster.max_jobs: 32, cluster.platform: gpu, cluster.setup: [a=b, c\\d], cluster.startup_timeout_s: 300.0, cluster.time: '30', grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 0, points: 16}
  ? workload=loss cluster=slurm hydra/launcher=basic hydra.run.dir=there hydra.job.chdir=true
  : {checksum: 3649629658, cluster.cpus_per_gpu: 2, cluster.kind: slurm, cluster.max_jobs: 32, cluster.platform: gpu, cluster.startup_timeout_s: 300.0, cluster.time: '30', grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 1, out: there, points: 16}
  ? workload=loss 'xla_flags.é b=--a' xla_flags.1.5=--b xla_flags.null= xla_flags.true=--c
  : {checksum: 3112338056, grids: [{workload: [JOBS/loss.py], xla_flags: {'1.5': --b, 'null': '', 'true': --c, é b: --a}}], name: loss, notes: 0, points: 64}
  ? 'workload=loss ''xla_flags={é: --a="x y", 1: null}'' exclude={xla_flags:é}'
  : {checksum: 2889169883, grids: [{exclude: [{xla_flags: [é]}], workload: [JOBS/loss.py], xla_flags: {'1': '', é: --a="x y"}}], name: loss, notes: 0, points: 16}
  ? 'workload=loss out=a=b,c:d[1]'
  : {checksum: 3649629658, grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 0, out: 'a=b,c:d[1]', points: 16}
  ? 'workload=loss ''out=C:\runs\'' tracking={uri:off,experiment:1e3}'
  : {checksum: 3649629658, grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 0, out: 'C:\runs\', points: 16, tracking.experiment: 1e3, tracking.uri: none}
  ? 'workload=loss ''out="a \"b\" c"'' tracking.uri=sqlite:///a.db?x=1'
  : {checksum: 3649629658, grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 0, out: a "b" c, points: 16, tracking.uri: 'sqlite:///a.db?x=1'}
  ? 'workload=loss +n=1k ''size=${n}'' ''out=${n}/${oc.env:STUDY}/${hydra:runtime.cwd}/\${KEPT}'''
  : {checksum: 667017355, grids: [{size: [1000], workload: [JOBS/loss.py]}], name: loss, notes: 0, out: '1k/a b/HERE/${KEPT}', points: 16}
  ? 'workload=loss +a.b=2 ''devices=${a.b}'' ''out=${oc.select:c,none}'''
  : {checksum: 1946649168, grids: [{devices: [2], workload: [JOBS/loss.py]}], name: loss, notes: 0, out: none, points: 5}
  ? 'workload=loss ''devices=geom(1,8)'' ''size=choice(1k,range(1,3))'' processes=1,per_device scaling=weak'
  : {checksum: 1614310156, grids: [{devices: [1, 2, 4, 8], processes: [1, per_device], scaling: weak, size: [1000, 1, 2], workload: [JOBS/loss.py]}], name: loss, notes: 0, points: 108}
  ? 'workload=loss target=h100 target.gpus_per_node=4 target={name:x} ~target.name'
  : {checksum: 3649629658, grids: [{workload: [JOBS/loss.py]}], name: loss, notes: 0, points: 16, target.core_count: 132, target.gpus_per_node: 4, target.name: h100}
  ? workload=loss ~nothing
  : refused
  ? workload=loss +unused=1
  : refused
  ? 'workload=loss ''cluster=${c}'' +c=slurm'
  : refused
  ? 'workload=loss ''size=${size}'''
  : refused
  ? 'workload=loss ''size=sort(2,1)'''
  : refused
  ? 'workload=loss cluster=slurm,local'
  : refused
  ? workload=loss hydra/sweeper=optuna
  : refused
  ? 'workload=loss defaults=[base]'
  : refused
  ? workload=loss include=base
  : refused
