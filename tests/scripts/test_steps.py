"""The step of a script is found with no hint, however it is called."""

import pytest

from support.scripts import line_with, run_all

SCRIPTS = {
    "decoys": """
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import itertools, jax, jax.numpy as jnp, pipeline
        from jax.sharding import PartitionSpec as P
        jax.distributed.initialize()
        jax.config.update("jax_transfer_guard_device_to_host", "disallow")
        jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,)))
        def init(key): return jax.random.normal(key, (4096, 512))[:pipeline.WIDTH, :pipeline.WIDTH]
        def scale(w): return w * 0.99
        def evaluate(w, x): return jnp.mean(jnp.tanh(x @ w) ** 2)
        def train(w, x): return w - 0.1 * jax.grad(evaluate)(w, x)
        w = jax.jit(init, out_shardings=P())(jax.random.key(0))
        x = jax.device_put(jnp.linspace(-1, 1, 4096 * 16).reshape(-1, 16), P("x"))
        scale, evaluating, train = jax.jit(scale), jax.jit(evaluate), jax.jit(train, donate_argnums=0)
        for _ in range(21): w = scale(w)
        for _ in range(5): evaluating(w, x)
        try:
            for step in itertools.count():
                w = train(w, x[:256])
                open("steps.txt", "a").write("x")
        finally:
            open("checkpoint.txt", "w").close()
    """,
    "ahead_of_time": """
        def update(w, x): return w - 0.1 * jax.grad(loss)(w, x)
        w, x = put(normal(8, 8)), put(normal(32, 8), "x")
        compiled = jax.jit(update, donate_argnums=0).lower(w, x).compile({"xla_cpu_enable_fast_math": False})
        while True: w = compiled(w, x)
    """,
    "once": """
        def prefix(x, scale=1.0): return jnp.cumsum(x, 0) * scale
        jax.jit(prefix)(put(normal(4096, 8), "x"), scale=2.0)
    """,
    "eager": """
        def total(x): return jax.lax.psum(x.sum(0), "x")
        x = put(normal(32, 8), "x")
        for _ in range(2): print(jax.shard_map(total, mesh=mesh, in_specs=P("x"), out_specs=P())(x))
    """,
    "in_a_thread": """
        import threading, jax, jax.numpy as jnp, numpy as np
        rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
        total = jax.new_ref(jax.device_put(jnp.zeros(8), rows.update(spec=jax.P())))
        @jax.jit
        def count(x, key):
            total[...] += x.sum(0)
            return jnp.tanh(x) + jax.random.normal(key, x.shape, out_sharding=rows)
        def work():
            for n in range(4): count(jax.device_put(np.arange(64.0).reshape(8, 8), rows), jax.random.key(n))
        threading.Thread(target=work).start()
    """,
    "unplaced": """
        table = normal(4096, 8)
        def look(x, table): return jnp.tanh(x + table)
        look = jax.jit(look, in_shardings=NamedSharding(mesh, P("x")))
        for n in range(3): look(normal(4096, 8) + n, table)
    """,
    "named": """
        @jax.jit
        def light(x): return x + 1
        heavy = jax.jit(jax.grad(loss))
        while True: heavy(put(normal(8, 8)), light(put(normal(32, 8), "x")))
    """,
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    (folder / "own").mkdir()
    (folder / "own" / "pipeline.py").write_text("WIDTH = 16")  # the script's own module of that name
    scripts = {("own/decoys" if name == "decoys" else name): text for name, text in SCRIPTS.items()}
    return run_all(folder, scripts, named={"step": "named.py:9", "call": 5})


@pytest.mark.parametrize(
    ("script", "name", "call"),
    [
        ("decoys", "train", 3),
        ("ahead_of_time", "update", 3),
        ("once", "prefix", 1),
        ("eager", "total", 2),
        ("in_a_thread", "count", 3),
        ("named", "light", 5),
    ],
)
def test_it_is_found_checked_and_timed(ran, script, name, call):
    point = ran.point(workload=script)
    assert (point["status"], point["step"]["name"], point["step"]["call"]) == ("ok", name, call), ran
    assert (point["time"]["median_s"] > 0, point["size"], point["mesh"]) == (True, None, {"x": 4})
    assert point["check"]["compared"] == ["copies", "another_mesh" if script == "eager" else "as_written"]


def test_the_others_are_listed_and_the_script_goes_no_further(ran):
    point, folder = ran.point(workload="decoys"), ran.folder.parent
    assert {other["name"]: other["calls"] for other in point["step"]["others"]} == {
        "init": 1,
        "scale": 21,
        "evaluate": 5,
    }
    assert point["step"]["source"] == line_with(folder / "own", "decoys", "def train")
    assert [(leaf["path"], leaf["dtype"], leaf["donation"]) for leaf in point["inputs"]] == [
        ("w", "float64", "reused"),
        ("x", "float64", None),
    ]
    assert ((folder / "steps.txt").read_text(), (folder / "checkpoint.txt").exists()) == ("xx", False)


def test_a_finding_has_the_scripts_line(ran):
    (finding,) = (each for each in ran.point(workload="once")["findings"] if each["code"] == "full_gather")
    assert (finding["source"], "cumsum" in finding["source_text"]) == (
        line_with(ran.folder.parent, "once", "cumsum"),
        True,
    )


def test_only_an_array_that_is_passed_unplaced_again_and_again_is_copied_at_every_call(ran):
    point = ran.point(workload="unplaced")
    assert [(copy["shape"], copy["count"]) for copy in point["transfers"]] == [([4096, 8], 1)]
    assert "transfer_per_call" in {finding["code"] for finding in point["findings"]}
