import itertools
import shutil

import pytest

from pipeline.config import grid
from pipeline.resources import CONF, JOBS
from pipeline.results.points import WorkloadInfo
from support.command import write

STANDARD = "jit explicit shard_map pmap pmap_unplaced"
SCATTERS = "jit lax_scatter traced_start ops_at ops_update_slice"
LAYOUTS = "data_parallel fsdp tensor fsdp_tensor"
MAPS = "padded_pmap ops_map_static ops_map_queue"
UNEVEN = "uneven uneven_skewed"


def cells(workloads, strategies, devices, sizes, processes=1):
    return set(itertools.product(workloads.split(), strategies.split(), devices, [processes], sizes))


def axes(points):
    return {(point.workload, point.strategy, point.devices, point.processes, point.size) for point in points}


def with_single(workload, strategies, devices, sizes):
    return cells(workload, "single", [1], sizes) | cells(workload, strategies, devices, sizes)


BUILT_IN = {
    "assemble": cells("assemble", "through_one_device inside_jit ops_assemble", [2, 4], [2**12, 2**16]),
    "collectives": cells(
        "collectives", "all_reduce all_gather reduce_scatter all_to_all permute", [2, 4], [2**10, 2**14, 2**18, 2**22]
    ),
    "data_parallel": with_single("data_parallel", "jit update_outside shard_map pmap", [1, 2, 4], [2**10, 2**14]),
    "llm": cells("llm", "jit", [4], [8]),
    "loss": with_single("loss", STANDARD, [1, 2, 4], [10**4, 10**5, 10**6]),
    "quick": with_single("loss", "jit pmap pmap_unplaced", [2, 4], [10**4, 10**5])
    | cells("loss", "jit shard_map", [4], [10**5], processes=2)
    | with_single("data_parallel", "jit shard_map", [4], [1024]),
    "scatter": with_single("scatter", SCATTERS, [4], [2**14, 2**18]),
    "stencil": with_single("stencil", "jit shard_map", [2, 4], [64, 192]),
    "transformer": with_single("transformer", LAYOUTS, [2, 4], [64, 128]),
    "transformer_7b": cells("transformer", LAYOUTS, [8, 16, 32, 64, 128, 256], [4096]),
    "uneven": with_single(UNEVEN, MAPS, [2, 8], [100]) | with_single(UNEVEN, MAPS, [4], [4097]),
}
BUILT_IN["all"] = set().union(*map(BUILT_IN.get, ["data_parallel", "scatter", "uneven", "assemble", "loss"]))


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONF / "sweep").iterdir()))
def test_a_built_in_sweep_has_the_points_it_means_to(points, name):
    found = points(f"+sweep={name}")
    assert axes(found) == BUILT_IN[name]
    assert len(found) == len(BUILT_IN[name]) * (4 if name == "llm" else 1)  # two meshes and two lengths


@pytest.mark.parametrize(("gpus_per_node", "devices"), [("null", [2, 8, 16]), (4, [2, 4, 8]), (2, [2, 4])])
def test_on_slurm_the_collectives_cross_nodes_and_reach_a_gibibyte(typed, gpus_per_node, devices):
    (grid,) = typed(f"+sweep=collectives cluster=slurm cluster.gpus_per_node={gpus_per_node}").config.grids
    assert (grid.devices, 4 * max(grid.size)) == (devices, 2**30)


OVERRIDDEN = {
    "+sweep=quick devices=2": cells("loss", "jit pmap pmap_unplaced", [2], [10**4, 10**5])
    | cells("loss", "jit shard_map", [2], [10**5], processes=2)
    | cells("data_parallel", "jit shard_map", [2], [1024]),
    "+sweep=quick workload=data_parallel": {cell for cell in BUILT_IN["quick"] if cell[0] == "data_parallel"},
    "+sweep=scatter devices=8": cells("scatter", SCATTERS, [8], [2**14, 2**18]),
    "+sweep=scatter devices=1 size=64": with_single("scatter", SCATTERS, [1], [64]),
    "plan +sweep=transformer size=4096 devices=[8,64] target=h100": cells("transformer", LAYOUTS, [8, 64], [4096]),
    "+sweep=all workload=loss": BUILT_IN["loss"],
    "+sweep=loss,scatter": BUILT_IN["loss"] | BUILT_IN["scatter"],
    "sweep=[LOSS,loss]": BUILT_IN["loss"],
    "+sweep=loss workload=stencil size=8": with_single("stencil", STANDARD, [1, 2, 4], [8]),
    "+sweep=stencil strategy=all devices=2": cells("stencil", STANDARD, [2], [64, 192]),
    "workload=loss,scatter strategy=PMAP,ops_at devices=2": cells("loss", "pmap", [2], [4096])
    | cells("scatter", "ops_at", [2], [4096]),
    "workload=loss strategy=jit devices=2,3 processes=2": cells("loss", "jit", [2], [4096], processes=2),
    "workload=loss strategy=jit devices=1,4 size=1k scaling=weak": cells("loss", "jit", [1], [1000])
    | cells("loss", "jit", [4], [4000]),
    "workload=loss strategy=jit devices=4 size=1,2 scaling=weak exclude={size:2}": cells("loss", "jit", [4], [4]),
    "+sweep=loss 'exclude=[{size: 1M}, {workload: loss.py, devices: [2,4]}]'": with_single(
        "loss", STANDARD, [1], [10**4, 10**5]
    ),
}


@pytest.mark.parametrize("line", OVERRIDDEN)
def test_overrides_give_the_points_they_mean_to(points, line):
    assert axes(points(line)) == OVERRIDDEN[line]


def test_a_copy_of_a_built_in_gets_the_grid_of_the_original(points, tmp_path):
    shutil.copy(JOBS / "loss.py", tmp_path)
    assert axes(points("+sweep=all workload=loss.py")) == BUILT_IN["loss"]


def test_a_users_workload_takes_the_strategies_that_it_has_from_a_built_in_sweep(points, refusal, tmp_path):
    (tmp_path / "my.py").touch()
    assert {point.strategy for point in points("+sweep=quick workload=my.py")} == {"single", "jit"}
    assert "add strategy=all" in refusal("+sweep=assemble workload=my.py")
    assert "unknown strategy 'pmap'" in refusal("+sweep=quick workload=my.py strategy=jit,pmap")


def test_a_grids_exclusions_add_to_the_files(points, tmp_path):
    write(
        tmp_path / "my.yaml", "{workload: loss, strategy: jit, exclude: {devices: 1}, grids: [exclude: {devices: 2}]}"
    )
    assert [point.devices for point in points("+sweep=my")] == [4]


def test_each_set_of_flags_is_a_point(points):
    found = points("workload=loss strategy=single xla_flags={a:,A:--x,b:--y} exclude={xla_flags:b}")
    assert [point.xla_flags for point in found] == ["a", "A"]
    assert found[0].id != found[1].id


@pytest.mark.parametrize(("processes", "expected"), [("null", [2, 8]), ("per_node", [1, 2])])
def test_processes_on_slurm(points, processes, expected):
    found = points(f"workload=loss strategy=jit devices=2,8 processes={processes}", gpus_per_node=4)
    assert [(point.nodes, point.processes) for point in found] == list(zip([1, 2], expected, strict=True))


def test_uneven_runs_on_nodes_of_four_gpus(points):
    found = points("+sweep=uneven cluster=slurm", gpus_per_node=4)
    assert not any(point.skipped for point in found)
    assert {(point.strategy, point.processes) for point in found if point.devices == 8} == {("ops_map_static", 2)}
    assert {point.processes for point in found if point.devices < 8} == {1}


def test_what_is_left_out_of_the_grid_is_noted(typed):
    grids = typed(
        "workload=loss,scatter strategy=pmap,other devices=2 grids=[{size:2},{size:1,scaling:weak}]"
    ).config.grids
    workloads = {name: WorkloadInfo(name, "", [own], False) for name, own in (("loss", "pmap"), ("scatter", "jit"))}
    found = grid.expand(grids, workloads, grid.Machines(), borrowed=["other"])
    absent, lacking, shared = grid.omissions(grids, workloads, grid.Machines(), found)
    assert absent == "scatter has no point in this grid; its strategies are jit."
    assert lacking == "Leaving out other, which the sweep lists for another workload."
    assert "loss pmap devices=2 processes=1 size=2" in shared


@pytest.mark.parametrize(
    ("line", "sentence"),
    {
        "strategy=shardmap": "unknown strategy 'shardmap' for loss; did you mean 'shard_map'?",
        "workload=scatter strategy=pmap": "it needs a `per_shard` function.",
        "devices=[]": "the grid is empty, because devices has no values.",
        "strategy=single devices=2": "the grid is empty, because `single` runs only with devices=1",
        "devices=4 processes=3": "the grid is empty, because no value of processes divides",
        "exclude={size:4096}": "`exclude` removes every point",
        "exclude={strategy:pmpa}": "unknown strategy 'pmpa' in exclude; did you mean 'pmap'?",
        "exclude={workload:los}": "unknown workload 'los' in exclude; did you mean 'loss'?",
        "exclude={device:1}": "unknown key 'device' in exclude; did you mean 'devices'?",
        "devices=range(1,1001) size=range(1,102)": "101,000, above the limit of 100,000 points",
        "size=2**62 scaling=weak": "too large",
        "workload=loss,loss.py": "two workloads are named 'loss'",
        "grids=[{xla_flags.a:--x},{xla_flags.a:--y}]": "two different sets of flags",
    }.items(),
)
def test_a_grid_that_cannot_be_is_refused(refusal, tmp_path, line, sentence):
    (tmp_path / "loss.py").touch()
    assert sentence in refusal(f"workload=loss {line}")


def test_the_limit_also_counts_the_strategies_that_a_workload_brings(refusal, points, monkeypatch):
    monkeypatch.setattr(grid, "MAX_POINTS", 10)
    assert len(points("workload=loss devices=2,4")) == 10
    assert "above the limit of 10 points" in refusal("workload=loss devices=1,2")


def test_devices_that_the_machines_cannot_give_are_refused(refusal):
    assert "use 6 or 8" in refusal("workload=loss devices=7", gpus_per_node=4)
    assert "cluster.platform=cpu gives virtual ones" in refusal("workload=loss devices=2", local_gpus=1)


def test_a_modules_name_serves_in_grids_and_exclusions(points, tmp_path):
    write(tmp_path / "lm/step.py", "")
    write(
        tmp_path / "my.yaml", "{strategy: jit, grids: [{workload: lm.step, devices: 2}, {workload: loss, devices: 4}]}"
    )
    assert axes(points("+sweep=my workload=lm.step")) == cells("step", "jit", [2], [4096])
    assert axes(points("+sweep=my exclude={workload:lm.step}")) == cells("loss", "jit", [4], [4096])
