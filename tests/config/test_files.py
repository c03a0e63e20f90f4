import dataclasses
import re
from pathlib import Path

import pytest
import yaml

from pipeline.config import keys
from pipeline.config.config_text import config_text
from pipeline.config.yaml_files import load_mapping
from pipeline.resources import CONF
from support.command import write

SWEEP = "workload: loss\ndevices: [2, 3]\nsize: 64k  # größer\ntiming:\n  samples: 5\n"
SAME_SWEEP = {
    "package header": f"# @package _global_\n{SWEEP}".encode(),
    "BOM and CRLF": SWEEP.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": SWEEP.encode("utf-16"),
    "Latin-1 comment": SWEEP.encode("latin-1"),
    "no-break spaces": SWEEP.replace(" ", "\xa0").encode(),
    "document markers": f"---\n{SWEEP}---\n".encode(),
    "case and dotted keys": b"Workload: LOSS\nDevices: 2,3\nsize: 6.4e4\nTiming.Samples: '5'\ncluster:\nexclude:\n",
    "flow style": b"{workload: loss, devices: [2,3], size: 064000, timing: {samples: 5}}",
    "range in a list": b"{workload: [loss], devices: [range(2, 4)], size: 64_000, timing.samples: 5}",
    "own variable": b"{Rows: 64k, workload: loss, devices: [2, 3], size: '${Rows}', timing.samples: 5}",
    "anchor": b"_base: &base {devices: [2, 3], size: 64k}\ngrids: [{<<: *base, workload: loss, timing.samples: 5}]",
    "Hydra's sweeper": b"""
defaults: [override /hydra/launcher: submitit_local, _self_]
size: 1
hydra:
  mode: MULTIRUN
  sweeper:
    max_batch_size: 1
    params:
      workload: loss
      devices: 2,3
      ++size: 64000
      timing.samples: 5
""",
}


@pytest.mark.parametrize("form", SAME_SWEEP)
def test_forms_of_one_sweep_file(typed, tmp_path, form):
    (tmp_path / "my.yaml").write_bytes(SAME_SWEEP[form])
    (grid,) = typed("+sweep=my.yaml").config.grids
    assert [Path(path).stem for path in grid.workload] == ["loss"]
    assert (grid.devices, grid.size, grid.timing.samples, grid.timing.budget_s) == ([2, 3], [64000], 5, 2)


@pytest.mark.parametrize(
    "line",
    [
        "'+sweep=é a/sweep/my.yaml'",
        "'sweep=é a/sweep/my'",
        "--config-dir 'é a' +sweep=MY",
        "-cd='é a/sweep' --config-name my",
    ],
)
def test_a_file_finds_its_workload_beside_itself(typed, tmp_path, line):
    write(tmp_path / "work.py", "")
    workload = write(tmp_path / "é a" / "sweep" / "work.py", "")
    write(workload.with_name("my.yaml"), "workload: work.py")
    composed = typed(line)
    assert (composed.name, composed.config.grids[0].workload) == ("my", [str(workload)])


def test_each_layer_overrides_the_one_below(typed, tmp_path):
    write(tmp_path / "conf/config.yaml", "{defaults: [cluster: site], size: 1, devices: 1, timeout_s: 1, out: here}")
    write(tmp_path / "conf/cluster/site.yaml", "{partition: gpu, time: '1:00:00', env: {A: 010}, gpus_per_node: 4}")
    write(
        tmp_path / "conf/sweep/my.yaml", "{cluster: {time: 2h, env: {B: on}}, size: 2, grids: [{devices: 2, size: 3}]}"
    )
    config = typed("--config-path conf +sweep=my devices=8 cluster.partition=big").config
    (grid,) = config.grids
    assert (grid.timeout_s, grid.size, grid.devices, config.out) == (1, [3], [8], "here")
    cluster = config.cluster
    assert (cluster.kind, cluster.gpus_per_node, cluster.time, cluster.partition) == ("slurm", 4, "120", "big")
    assert cluster.env == {"A": "010", "B": "on"}


@pytest.mark.parametrize("way", ["include: scatter", "defaults: [scatter, _self_]", "defaults: [sweep: scatter]"])
def test_a_file_builds_on_another_sweep(points, tmp_path, way):
    write(tmp_path / "my.yaml", f"{way}\nsize: 64")
    assert points("+sweep=my") == points("+sweep=scatter size=64")


def test_xla_flags_in_a_file(typed, tmp_path):
    write(tmp_path / "my.yaml", "grids:\n- xla_flags: {off: , on: '--xla_a=x,y'}\n- size: 1")
    flags = [grid.xla_flags for grid in typed("+sweep=my xla_flags.more=--xla_b").config.grids]
    assert flags == [{"off": "", "on": "--xla_a=x,y", "more": "--xla_b"}, {"more": "--xla_b"}]
    assert [grid.xla_flags for grid in typed("+sweep=my xla_flags={a:--b}").config.grids] == [{"a": "--b"}] * 2


def test_a_file_for_slurm_can_be_tried_locally(typed, tmp_path):
    write(tmp_path / "my.yaml", "cluster: {partition: gpu}")
    composed = typed("+sweep=my")
    assert (composed.config.cluster.kind, composed.config.cluster.partition) == ("local", None)
    assert composed.notes == ["Not using cluster.partition, since this runs locally; add cluster=slurm for SLURM."]


def test_what_one_of_two_files_sets_holds_for_both(typed, refusal, tmp_path):
    write(tmp_path / "a.yaml", "{size: 1, tracking.experiment: a, fail_on: wont_fit}")
    write(tmp_path / "b.yaml", "{size: 2, tracking.uri: none, fail_on: full_gather}")
    assert "disagree about fail_on" in refusal("+sweep=a,b")
    config = typed("+sweep=a +sweep=b fail_on=[]").config
    assert [grid.size for grid in config.grids] == [[1], [2]]
    assert (config.tracking.experiment, config.tracking.uri) == ("a", "none")


def test_a_target_builds_on_another_under_its_own_name(typed, tmp_path):
    write(tmp_path / "card.yaml", "defaults: [h100]\ndevice_memory_size: 40GB")
    target = typed("target=card.yaml").config.target
    assert (target.name, target.device_memory_size, target.core_count) == ("card", 40 * 10**9, 132)


@pytest.mark.parametrize(("folder", "flags"), [(".", ""), ("conf/sweep", "--config-dir conf")])
def test_a_sweep_hidden_by_a_built_in_is_refused(typed, refusal, tmp_path, folder, flags):
    path = write(tmp_path / folder / "Loss.yaml", "size: 7")
    assert "Loss.yaml is hidden by the built-in sweep 'loss'" in refusal(f"+sweep=loss {flags}")
    assert typed(f"+sweep={path} {flags}").config.grids[0].size == [7]


@pytest.mark.parametrize(
    ("content", "sentence"),
    {
        b"devcies: 2": "unknown key 'devcies' in my.yaml; did you mean 'devices'?",
        b"hydra: {sweeper: {params: {rows: 1}}}": "unknown key 'rows' in my.yaml; did you mean 'size'?",
        b"hydra: {launcher: {partition: a}}": "did you mean 'cluster.partition'?",
        b"grids: [{sise: 1}]": "did you mean 'size'?",
        b"grids: [{out: a}]": "move it out of `grids`",
        b"grids: 3": "must be a list of mappings",
        b"size: [1,000, 2]": "comma inside a number",
        b"size: 10.000": "size=10.000 in my.yaml could be read in two ways",
        b"size: 1\nsize: 2": "my.yaml:2 is not valid YAML: 'size' is given twice.",
        b"size: 1\nSize: 2": "size is given twice in my.yaml",
        b"{devices: 1,2}": "brackets round its list",
        b"timing: {samples:3}": "needs a colon and a space",
        b"timing:\n\tsamples: 3": "my.yaml:2 is not valid YAML: it has a tab",
        b"size=1": "must hold `key: value` lines",
        b"# nothing": "my.yaml is empty",
        b"size: 1\n---\nsize: 2": "several YAML documents",
        b"out: caf\xe9": "save it as UTF-8",
        b"size: !!int x": "does not fit its tag",
        b"size: &a [*a]": "holds itself",
        b"include: my.yaml": "includes itself",
        b"defaults: [model: big]": "unknown model 'big' in my.yaml",
        b"defaults: [optimizer: adam]": "no folder of --config-dir has that name",
    }.items(),
)
def test_a_mistake_in_a_file_is_named(refusal, tmp_path, content, sentence):
    (tmp_path / "my.yaml").write_bytes(content)
    assert sentence in refusal("+sweep=my.yaml")


@pytest.mark.parametrize(
    "line",
    [
        "+sweep=quick exclude={devices:2} xla_flags.off= out=1e3",
        r"+sweep=transformer_7b cluster=slurm cluster.time=1:30:00 'cluster.setup=echo é \${HOME}'",
    ],
)
def test_the_printed_config_and_the_stored_one_are_sweep_files(typed, tmp_path, line):
    config = typed(line).config
    write(tmp_path / "printed.yaml", config_text(config))
    assert typed("+sweep=printed.yaml").config == config
    if config.cluster.kind == "local":
        write(tmp_path / "stored.yaml", yaml.safe_dump(dataclasses.asdict(config)))
        assert typed("+sweep=stored.yaml").config == config


def test_the_reference_names_every_key():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    documented = set(re.findall(r"^\| `\+?([\w.]+)` \|", page, re.M))
    defaults = load_mapping(CONF / "config.yaml")
    del defaults["defaults"]
    sections = {f"{name}.{key}" for name in defaults if name in keys.SECTIONS for key in defaults[name]}
    assert {*defaults.keys() - set(keys.SECTIONS), *sections, *keys.GROUPS, "sweep"} <= documented
