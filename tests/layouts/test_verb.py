"""`python -m pipeline search`, and the workload that it writes."""

import html
import runpy
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from support.command import pipeline, sweep, write
from support.in_process import opened

STEP = """
    import jax, jax.numpy as jnp
    from jax.sharding import NamedSharding, PartitionSpec as P
    from activations import squash

    MESH = {"data": -1, "model": 1}
    DONATE = (0,)

    def build(mesh, width=8, api_key=None):
        def make_inputs(size):
            weights, rows = jax.random.split(jax.random.key(0))
            return jax.random.normal(weights, (width, width)) / width, jax.random.normal(rows, (size, width))

        def fn(w, x):
            x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(None, "model")))
            return w - jax.grad(lambda w: squash(x @ w).mean())(w)

        return {"make_inputs": make_inputs, "fn": fn, "in_specs": P(), "work": lambda size: {"rows": size}}
"""


def workload_in(folder):
    write(folder / "activations.py", "from jax.numpy import tanh as squash")
    return write(folder / "my-step.py", STEP)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    settings = "devices=4", "size=4096", "params.width=32", "search.keep=2", "target.device_memory_size=1Mi"
    return sweep("search", f"workload={workload_in(folder)}", *settings, "params.api_key=q7z", cwd=folder)


def test_what_is_found_is_planned_beside_the_own_layout_which_need_not_fit(searched):
    assert searched.status == 0, searched
    first, second, own = searched.points()
    assert [(point["strategy"], point["status"]) for point in (first, second, own)] == [
        ("found_1", "planned"),
        ("found_2", "planned"),
        ("jit", "planned"),
    ]
    assert (first["layout"]["split"], first["throughput"]["per_call"], own["layout"]) == ({"data": ["x:0"]}, 4096, None)
    assert [finding["code"] for finding in own["findings"]].count("wont_fit") == 1
    for text in (searched.stdout, (searched.folder / "report.html").read_text()):
        for shown in (first["layout"]["sentence"], *first["layout"]["code"].split("\n")):
            assert shown in html.unescape(text)


def test_the_file_of_layouts_is_a_workload_for_other_sizes_and_parameters(searched, tmp_path):
    with opened(searched.folder / "layouts.py", tmp_path, width=4) as measure:
        records = measure(16, "found_1", "found_2", "jit")
    assert {record["status"] for record in records.values()} == {"ok"}
    assert [leaf["shard_shape"] for leaf in records["found_1"]["inputs"]] == [[4, 4], [4, 4]]
    assert {path.name for path in tmp_path.rglob("*.py")} == {"layouts.py", "my-step.py", "activations.py"}


def test_the_file_of_layouts_holds_no_secret(searched):
    assert "PARAMS = {'width': 32, 'api_key': '***'}" in (searched.folder / "layouts.py").read_text()


def test_the_file_of_layouts_runs_from_the_command_line(searched, tmp_path):
    settings = "devices=2", "size=8", "strategy=found_1", "params.width=4"
    ran = sweep(f"workload={searched.folder / 'layouts.py'}", *settings, cwd=tmp_path)
    assert (ran.status, ran.point()["status"], ran.point()["mesh"]) == (0, "ok", {"data": 2}), ran


def test_the_file_of_layouts_serves_a_program_of_ones_own(searched, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    layout = runpy.run_path(str(searched.folder / "layouts.py"))["LAYOUTS"]["found_1"]
    result = layout.apply(lambda w, x: x @ w)(jnp.eye(2), np.ones((16, 2), np.float32))
    assert result.sharding.shard_shape(result.shape) == (2, 2)
    sys.modules.pop("activations", None)


def test_ctrl_c_keeps_what_was_found(tmp_path):
    settings = f"workload={workload_in(tmp_path)}", "devices=8", "search.keep=100", "tracking.uri=none", "out=out"
    command = [sys.executable, "-u", "-m", "pipeline", "search", *settings]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as running:
        assert any(": mesh " in line for line in running.stdout)
        running.send_signal(signal.SIGINT)
        rest = running.communicate()[0]
    assert (running.returncode, "strategy=found_1" in rest) == (4, True), rest
    assert "found_1" in (tmp_path / "out" / "layouts.py").read_text()
    assert "found_1" in (tmp_path / "out" / "results.csv").read_text()


def test_a_file_of_layouts_is_never_overwritten(tmp_path):
    mine = write(tmp_path / "out" / "layouts.py", "mine")
    ran = pipeline("search", "workload=stencil", "size=8", "out=out", "tracking.uri=none", cwd=tmp_path)
    assert (ran.status, mine.read_text(), list(mine.parent.iterdir())) == (2, "mine", [mine])
