"""A script is a workload like any other, in an environment that holds only JAX."""

import importlib.metadata
import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from pipeline.resources import PACKAGE
from support.command import pipeline, sweep, write
from support.scripts import HEAD
from support.slurm import ON_SLURM, running_cluster

TRAINER = """
import argparse, importlib.util, json
parser = argparse.ArgumentParser()
for name in ("--batch", "--note", "--hf-token"): parser.add_argument(name)
args = parser.parse_args()
ours = [name for name in ("pipeline", "hydra", "psutil", "msgspec", "yaml") if importlib.util.find_spec(name)]
json.dump({"note": args.note, "token": len(args.hf_token), "ours": ours}, open("seen.json", "w"))
jax.distributed.initialize()
rows = normal(int(args.batch), 8).reshape(jax.process_count(), -1, 8)[jax.process_index()]
w, x = put(normal(8, 8)), jax.make_array_from_process_local_data(NamedSharding(mesh, P("x")), rows)
@jax.jit
def train(w, x, key): return w - 0.1 * jax.grad(loss)(w, x + jax.random.normal(key, x.shape))
for n in itertools.count(): w = train(w, x, jax.random.key(n))
"""
NOTE, TOKEN = "a b; $HOME 'c' {d,e} --help", "s3cr3t-Value-0123456789"


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """With links to JAX and to what it needs, and nothing else."""
    home = tmp_path_factory.mktemp("bare")
    venv.create(home)
    (packages,) = home.glob("lib/*/site-packages")
    for name in ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum"):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution.locate_file(top))
    return home / "bin" / "python"


def command(folder, python):
    write(folder / "app" / "trainer.py", HEAD + TRAINER)
    return ["--", python, "-m", "app.trainer", "--batch", "${size}", "--note", NOTE, "--hf-token", TOKEN]


def test_flags_are_axes_and_the_usual_verbs_work(tmp_path, bare_python):
    keys = ["devices=1,4", "size=64", "work.rows=${size}*2", "profile=true"]
    ran = sweep(*keys, *command(tmp_path, bare_python), cwd=tmp_path)
    assert [(p["workload"], p["devices"], p["status"]) for p in ran.points()] == [
        ("trainer", 1, "ok"),
        ("trainer", 4, "ok"),
    ], ran
    assert json.loads((tmp_path / "seen.json").read_text()) == {"note": NOTE, "token": len(TOKEN), "ours": []}
    point = ran.point(devices=4)
    assert point["throughput"]["per_s"] == pytest.approx(128 / point["time"]["median_s"])
    assert ("all-reduce" in {line["kind"] for line in point["profile"]}, (ran.folder / point["trace"]).exists()) == (
        True,
        True,
    )
    holding = [path.name for path in ran.folder.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    assert (holding, TOKEN in ran.stdout) == (["sweep.json"], False)

    before = write(tmp_path / "before.json", json.dumps(ran.results))
    (ran.folder / "points" / f"{point['id']}.json").unlink()
    assert pipeline("resume", "out", cwd=tmp_path).status == 0
    assert (ran.point(devices=4)["status"], ran.point(devices=4)["time"] != point["time"]) == ("ok", True)
    compared = pipeline("compare", before, "out", "fail_on=changed", cwd=tmp_path)
    assert (compared.status, "Compared 2 points" in compared.stdout) == (0, True), compared


def test_it_runs_on_slurm_in_several_processes(tmp_path, bare_python):
    with running_cluster() as cluster:
        keys = [*ON_SLURM, "cluster.partition=gpu", "devices=4", "processes=2", "size=64,128"]
        ran = sweep(*keys, *command(tmp_path, bare_python), cwd=tmp_path, env=cluster.env)
        assert [(p["size"], p["status"], p["inputs"][1]["shape"]) for p in ran.points()] == [
            (64, "ok", [64, 8]),
            (128, "ok", [128, 8]),
        ], ran


def test_the_library_needs_only_jax(tmp_path, bare_python):
    (tmp_path / "pipeline").symlink_to(PACKAGE)
    code = f'{HEAD}import pipeline\npipeline.check(loss, normal(8, 8), put(normal(32, 8), "x")).require()'
    ended = subprocess.run(
        [bare_python, "-c", f"import os; os.environ['JAX_NUM_CPU_DEVICES'] = '4'\n{code}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr


def test_a_flax_training_script_leaves_the_usual_views(tmp_path):
    script = Path(__file__).parents[1] / "workloads" / "nnx_lm" / "train.py"
    ran = sweep(
        "devices=4", "tracking.uri=sqlite:///runs.db", "--", sys.executable, script, "--tensor", "2", cwd=tmp_path
    )
    point = ran.point()
    assert (ran.status, point["status"], point["mesh"]) == (0, "ok", {"data": 2, "model": 2}), ran
    assert [point["step"]["name"], *(other["name"] for other in point["step"]["others"])] == [
        "train_step",
        "evaluate",
        "initialise",
    ]
    assert [(leaf["path"], leaf["donation"]) for leaf in point["inputs"][-2:]] == [("batch", None), ("key", None)]
    assert {leaf["donation"] for leaf in point["inputs"][:-2]} == {"reused"}
    assert ("train_step" in (ran.folder / "report.html").read_text(), "MLflow:" in ran.stdout) == (True, True)
