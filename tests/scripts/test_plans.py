"""`plan` and `search` take a script as it is."""

import runpy
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline
from support.command import sweep, write
from support.scripts import line_with, run_all, written

PROGRAMS = Path(__file__).parent / "programs"
GIB = 2**30
OLD = ("first.npy", "old/weights", "old.txt", "later.npy")
LARGE = """
    w = jax.jit(lambda: jnp.ones((16384, 16384)), out_shardings=NamedSharding(mesh, P("x")))()
    x = put(normal(64, 16384), "x")
    train = jax.jit(lambda w, x: w - jax.grad(loss)(w, x))
"""
SCRIPTS = {
    "kernels": """
        from jax.experimental import mesh_utils
        device = jax.devices("gpu")[0]
        seen = jax.default_backend(), device.platform, device.device_kind, device.compute_capability, jax.device_count()
        assert seen == ("gpu", "gpu", "NVIDIA H100", "9.0", 16), seen
        assert device.memory_stats()["bytes_limit"] > 50 * 2**30
        mesh = Mesh(mesh_utils.create_hybrid_device_mesh((1, 8), (2, 1)).T, ("x", "nodes"))
        table = jnp.dot(jnp.ones((8192, 8)), jnp.ones((8, 1024)), precision="TF32_TF32_F32")
        def attend(q): return (jax.nn.dot_product_attention(q, q, q, implementation="cudnn") * table[0, :64]).sum()
        def train(q): return q - jax.grad(attend)(q), jax.shard_map(
            lambda q: jax.lax.psum(q, "nodes"), mesh=mesh, in_specs=P(("x", "nodes")), out_specs=P("x"))(q)
        q = put(jnp.ones((16, 512, 4, 64), jnp.bfloat16), ("x", "nodes"))
        step = jax.jit(train).lower(q).compile()
        for _ in range(5): q, _ = step(q)
    """,
    "unsharded_start": """
        ws = [put(w, "x") for w in [jnp.ones((65536, 65536)) for _ in range(5)]]
        train = jax.jit(lambda ws, x: jax.grad(lambda ws: sum(loss(w, x) for w in ws))(ws))
        train(ws, put(normal(64, 65536), "x"))
    """,
    "saves_first": LARGE + """
    import shutil; open("old/log", "w"); shutil.rmtree("old"); os.mkdir("old"); os.remove("old.txt")
    np.save("first.npy", w[:2, :2])
    train(w, x)
    """,
    "saves_later": LARGE + """
    print(w[0], float(jnp.linalg.norm(w)))
    w = train(w, x)
    with open("later.npy", "wb") as file: np.save(file, w)
    """,
    "saves_a_scalar": LARGE + """
    norm = float(jnp.linalg.norm(w))
    open("norm.txt", "w").write(str(norm))
    train(w, x)
    """,
    "logs_a_scalar": LARGE + """
    log = open("log.txt", "w", buffering=1)
    print(float(w.sum()), file=log)
    train(w, x)
    """,
}  # fmt: skip


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    for name in OLD:
        write(folder / name, "a good checkpoint")
    return run_all(folder, SCRIPTS, "plan", "target=h100", kernels={"devices": 16}, unsharded_start={"devices": 16})


def test_a_model_of_384_gib_plans_on_64_gpus(tmp_path):
    command = [sys.executable, PROGRAMS / "fsdp_by_hand.py", "--width", "8192", "--layers", "64"]
    point = sweep("plan", "target=h100", "devices=64", "--", *command, cwd=tmp_path).point()
    assert (point["status"], point["mesh"]) == ("planned", {"data": 64}), point["reason"]
    assert (point["step"]["name"], point["step"]["call"], point["step"]["note"]) == ("train_step", 3, None)
    assert sum(leaf["bytes"] for leaf in point["inputs"]) // GIB == 384
    assert 6 * GIB < point["memory"]["per_device_bytes"] < 16 * GIB
    assert {row["source"] for row in point["traffic"] if row["kind"] == "all-gather"} == {"fsdp_by_hand.py:35"}


def test_a_script_sees_the_target_and_gets_its_kernels(planned):
    point = planned.point(workload="kernels")
    assert (point["status"], point["mesh"]) == ("planned", {"x": 8, "nodes": 2}), point["reason"]
    assert (point["step"]["call"], point["step"]["note"]) == (3, None)
    assert "cudnn$fmha" in (planned.folder / "programs" / f"{point['id']}.txt").read_text()
    assert ["nodes"] in [each["mesh_axes"] for each in point["collectives"]]
    assert point["memory"]["per_device_bytes"] > 32 * 2**20  # the table that it closes over


@pytest.mark.parametrize(
    ("name", "text", "file"),
    [
        ("saves_first", "np.save", "first.npy"),
        ("saves_a_scalar", "open(", "norm.txt"),
        ("logs_a_scalar", "print", "log.txt"),
    ],
)
def test_a_script_is_stopped_before_a_stand_in_reaches_a_file(planned, name, text, file):
    point, folder = planned.point(workload=name), planned.folder.parent
    assert (point["status"], line_with(folder, name, text) in point["reason"]) == ("failed", True), point["reason"]
    assert file in OLD or not (folder / file).exists() or (folder / file).read_bytes() == b""


def test_a_script_that_saves_after_its_step_is_planned(planned):
    point, folder = planned.point(workload="saves_later"), planned.folder.parent
    assert (point["status"], point["step"]["call"]) == ("planned", 1), point["reason"]
    assert line_with(folder, "saves_later", "print") in point["step"]["note"]


def test_old_checkpoints_are_as_they_were(planned):
    folder = planned.folder.parent
    assert {(folder / name).read_text() for name in OLD} == {"a good checkpoint"}
    assert list(folder.glob(".*.before-plan")) == []


def test_a_start_that_overfills_one_device_is_named(planned):
    point = planned.point(workload="unsharded_start")
    assert f"64 GiB at {line_with(planned.folder.parent, 'unsharded_start', 'jnp.ones')}" in point["step"]["note"]


def test_a_search_finds_layouts_for_a_step(tmp_path):
    script = written(tmp_path, "train", LARGE + "    for _ in range(9): w = train(w, x)")
    ran = sweep("search", "target=h100", "devices=4", "search.keep=1", "--", sys.executable, script, cwd=tmp_path)
    found, own = ran.point(strategy="found_1"), ran.point(strategy="script")
    assert (ran.status, found["status"], own["status"]) == (0, "planned", "planned"), ran
    assert found["predicted"]["time_s"] <= own["predicted"]["time_s"] * 1.01
    assert list(runpy.run_path(ran.folder / "layouts.py")["LAYOUTS"]) == ["found_1"]


def test_an_environment_without_the_compiler_is_told_its_command(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    site = subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True).strip()
    for path in Path(jaxlib.__file__).parents[1].glob("jax*"):
        if path.name.partition("-")[0] in ("jax", "jaxlib"):
            Path(site, path.name).symlink_to(path)
    script = written(tmp_path, "train", "")
    ran = sweep("plan", "target=h100", "--", python, script, cwd=tmp_path, env={"PYTHONPATH": ""})
    assert (ran.status, ran.folder.exists()) == (2, False), ran
    assert f"uv pip install --python {python} jax-cuda13-plugin=={metadata.version('jaxlib')} " in ran.stderr


@pytest.mark.parametrize("asks", ["mesh", "backend"])
def test_a_function_sees_the_target_only_while_it_is_planned(asks):
    mesh = Mesh(np.array(jax.devices()), ("x",))

    @jax.jit
    def step(x):
        platform = mesh.devices.flat[0].platform if asks == "mesh" else jax.default_backend()
        return x * 2 if platform == "gpu" else jnp.tanh(x @ x.T) @ x

    x = jax.ShapeDtypeStruct((64, 8), "float32", sharding=NamedSharding(mesh, P("x")))
    plans = [pipeline.plan(step, x, target=target) for target in ("cpu", "h100", "cpu")]
    assert [bool(plan.record["collectives"]) for plan in plans] == [True, False, True]
    assert (mesh.devices.flat[0].platform, jax.default_backend()) == ("cpu", "cpu")


def test_a_workload_sees_the_target_as_it_is_imported(tmp_path):
    text = """
        import jax, jax.numpy as jnp
        ON_GPU = jax.default_backend() == "gpu"
        def make_inputs(size): return (jnp.ones((size, 8)),)
        def fn(x): return x * 2 if ON_GPU else jnp.tanh(x @ x.T) @ x
        IN_SPECS = (jax.P("x"),)
    """
    keys = ["target=h100", "devices=4", "size=64", "strategy=jit", f"workload={write(tmp_path / 'asks.py', text)}"]
    point = sweep("plan", *keys, cwd=tmp_path).point()
    assert (point["status"], point["collectives"]) == ("planned", []), point["reason"]
