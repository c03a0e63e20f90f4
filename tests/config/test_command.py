import json
import re

import pytest
import yaml

from pipeline.cli.arguments import parse_arguments
from pipeline.cli.listing import verb_list
from pipeline.cli.start import verb_run
from pipeline.errors import UsageError
from pipeline.results.records import FORMAT
from pipeline.sweep.creation import create_sweep
from support.command import pipeline, write

WORKLOAD = """
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
def make_inputs(size): return jnp.ones((size, 4)), jnp.ones(4)
def fn(rows, weights): return rows @ weights
"""


@pytest.mark.parametrize(
    ("arguments", "status", "needless"),
    [
        (["--help"], 0, {"yaml", "hydra", "rich"}),
        (["list"], 0, {"hydra"}),
        (["+devcies=2"], 2, {"rich"}),
        (["workload=missing.py"], 2, {"rich"}),
        (["+sweep=quick", "--cfg", "job"], 0, {"rich"}),
    ],
)
def test_what_needs_no_workload_imports_little(tmp_path, arguments, status, needless):
    ran = pipeline(*arguments, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\w+)", ran.stderr, re.M))
    said = [line for line in ran.stderr.splitlines() if not line.startswith("import time:")]
    assert "pipeline" in imported
    assert not imported & {"jax", "numpy", "mlflow", "matplotlib", *needless}
    assert (ran.status, len(said), bool(ran.stdout)) == (status, status // 2, status == 0)
    assert not any(tmp_path.iterdir())


def test_the_config_is_printed_as_it_would_run_even_to_an_ascii_terminal(tmp_path):
    arguments = "--cfg", "job", "sweep=loss", "-m", "devices=1,2", "size=64k", "out=é/${size}"
    shown = yaml.safe_load(pipeline(*arguments, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout)
    assert [shown[key] for key in ("workload", "devices", "size", "out")] == ["loss", [1, 2], 64000, "é/64k"]


def test_a_file_that_hides_a_module_of_python_is_named(tmp_path):
    write(tmp_path / "struct.py", WORKLOAD)
    ran = pipeline("workload=struct.py", cwd=tmp_path)
    assert (ran.status, ran.stderr.count("\n")) == (2, 1)
    assert "struct.py hides Python's module 'struct'" in ran.stderr


@pytest.mark.parametrize(
    ("addition", "sentence"),
    {
        "def broken(:": "my.py:5 has a syntax error",
        "del fn": "my.py lacks `fn`",
        "IN_SPECS = (P('x'),)": "my.py has 1 spec in IN_SPECS, but make_inputs returns 2 inputs",
        "def per_shard(rows): return rows": "my.py makes 2 inputs, which `per_shard` cannot take",
        "def make_inputs(): return 1": "my.py has a make_inputs that cannot take `size` alone",
        "import not_installed": "my.py raised ModuleNotFoundError at my.py:5",
        "raise SystemExit": "my.py exits while being imported",
        "import os; os._exit(7)": "importing my.py ended Python with status 7",
    }.items(),
)
def test_a_bad_workload_is_refused_before_a_folder_is_made(typed, tmp_path, addition, sentence):
    path = write(tmp_path / "my.py", WORKLOAD + addition)
    with pytest.raises(UsageError, match=re.escape(sentence)):
        create_sweep("run", typed("workload=my.py"))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("line", "sentence"),
    {
        "out=file": "is a file",
        "out=file/below": "file is a file",
        f"out={'a' * 300}": "cannot write to",
        "out=a%j": "holds %j",
        "target=h100": "is for the verb `plan`",
        "target.device_memory_size=1G": "a run takes device_memory",
        "fail_on=slower": "is for the verb `compare`",
        "devices=4096 cluster.platform=cpu": "above the limit of 2,048 virtual CPU devices",
    }.items(),
    ids=lambda text: text[:30],
)
def test_what_a_run_cannot_do_is_refused_before_a_folder_is_made(typed, tmp_path, line, sentence):
    path = write(tmp_path / "file", "")
    with pytest.raises(UsageError, match=re.escape(sentence)):
        create_sweep("run", typed(f"workload=loss {line}"))
    assert list(tmp_path.iterdir()) == [path]


def test_a_new_folder_holds_the_points_the_flags_and_the_config(typed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    write(tmp_path / "é b.py", WORKLOAD + "VARIANTS = {'Mine': {}}")
    composed = typed(
        "'workload=é b.py' strategy=mine devices=2 size=8 scaling=weak xla_flags.a=--xla_dump_to= 'out=~/é/o ut'"
    )
    folder, notes = create_sweep("run", composed)
    manifest = folder.manifest
    assert (folder.path, notes) == (tmp_path / "é" / "o ut", [])
    assert [str(point) for point in manifest.points] == ["é b Mine devices=2 processes=1 size=16 xla_flags=a"]
    assert manifest.sweep["xla_flags"] == {"a": "--xla_dump_to="}
    assert manifest.config.grids == composed.config.grids
    assert manifest.workloads["é b"].default_specs == "splitting rows on axis 0; replicating weights"
    with pytest.raises(UsageError, match="already holds a sweep"):
        create_sweep("run", composed)


@pytest.mark.parametrize("verb", ["status", "resume", "cancel", "collect", "ui", "compare"])
def test_a_folder_from_a_newer_format_is_refused_and_left_alone(tmp_path, verb):
    path = write(tmp_path / "newer" / "sweep.json", json.dumps({"format": FORMAT + 1}))
    ran = pipeline(verb, *["newer"] * (2 if verb == "compare" else 1), cwd=tmp_path, timeout=120)
    assert (ran.status, ran.stderr.count("\n")) == (2, 1)
    assert f"format {FORMAT + 1}" in ran.stderr
    assert list(path.parent.iterdir()) == [path]


def test_list_shows_a_users_files_and_which_are_hidden(tmp_path, capsys):
    write(tmp_path / "conf/sweep/mine.yaml", "# @package _global_\n# My own.\nsize: 1")
    hidden = write(tmp_path / "conf/sweep/loss.yaml", "size: 1")
    assert verb_list(parse_arguments(["list", "--config-dir", "conf"])) == 0
    shown = capsys.readouterr().out
    for expected in (
        r"mine +My own\.",
        f"{re.escape(str(hidden))} has the same name",
        "pmap_unplaced",
        "h100",
        "params.seq",
        "mesh.tensor",
        "llama2_7b",
        "slurm",
    ):
        assert re.search(expected, shown)


def test_a_workload_is_found_by_its_modules_name_and_imports_its_package(typed, refusal, tmp_path):
    write(tmp_path / "lm/__init__.py", "")
    write(tmp_path / "lm/shared.py", WORKLOAD)
    path = write(tmp_path / "lm/bench/step.py", "from ..shared import fn, make_inputs")
    folder, _ = create_sweep("run", typed("workload=lm.bench.step strategy=jit devices=2 out=o"))
    assert folder.manifest.workloads["step"].path == str(path)
    assert "did you mean 'step'?" in refusal("workload=lm.bench.stpe")


def test_info_is_hydras_account_of_the_composition(tmp_path):
    write(tmp_path / "conf/model/small.yaml", "defaults: [tiny]")
    ran = pipeline("--info", "defaults", "-cd", "conf", "+model=small", "+sweep=quick", cwd=tmp_path)
    rows = re.findall(r"^\| ((?:model|sweep|cluster)/\w+) ", ran.stdout, re.M)
    assert (ran.status, rows) == (0, ["cluster/local", "model/tiny", "model/small", "sweep/quick"])


@pytest.mark.parametrize(
    ("line", "words"),
    {
        "python -m pipeline pl": ["plan"],
        "python -m pipeline plan target=h": ["target=h100", "target=h200"],
        "pipeline +sweep=loss,qu": ["+sweep=loss,quick"],
        "python3 -m pipeline -cd conf +model=s": ["+model=small"],
        "python -m pipeline -cd conf +model=small model.w": ["model.width="],
        "python -m pipeline cluster=slurm cluster.part": ["cluster.partition="],
        "python -m pipeline workload=llm params.rem": ["params.remat="],
        "python -m pipeline workload=ste": ["workload=stencil"],
        "python -m pipeline 'unclosed": [],
    }.items(),
)
def test_tab_completion(tmp_path, monkeypatch, capsys, line, words):
    write(tmp_path / "conf/model/small.yaml", "width: 1")
    monkeypatch.setenv("COMP_LINE", line)
    assert verb_run(parse_arguments(["-sc", "query=bash"])) == 0
    assert capsys.readouterr().out.split() == words
