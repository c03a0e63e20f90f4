"""What the step of a script is compared with."""

import sys
from pathlib import Path

import pytest

from support.command import sweep
from support.scripts import line_with, run_all

PROGRAMS = Path(__file__).parent / "programs"
MEAN = """
    count = jax.device_count()
    def mean(x): return jax.lax.psum(x.mean(0), "x") / {count}
    step = jax.jit(jax.shard_map(mean, mesh=mesh, in_specs=P("x"), out_specs=P()))
    step(put(normal({rows}, 8), "x"))
"""
PMAP = """
    def train(state, x):
        slope = jax.grad(loss)(state["w"], x)
        return {{"w": state["w"] - 0.1 * {slope}, "seen": state["seen"] + x.mean(0)}}
    step = jax.pmap(train, "i")
    state = {{"w": {w}, "seen": np.zeros((4, 8), "f")}}
    while True: state = step(state, normal(4, 16, 8))
"""
CALLBACKS = """
    from jax.experimental import io_callback
    def log(x):
        with open(__file__ + ".log", "a") as file: return np.float32(file.write("."))
    def iteration(carry, _):
        x, written = carry
        jax.debug.callback(log, x.sum())
        return (jnp.tanh(x * {factor}), io_callback(log, jax.ShapeDtypeStruct((), "f"), x.sum())), None
    jax.jit(lambda x: jax.lax.scan(iteration, (x, np.float32(0)), length=3)[0][0])(put(normal(32, 8), "x"))
"""
EQUAL = "np.stack([normal(8, 8)] * 4)"
SCRIPTS = {
    "count_of_a_fixed_batch": MEAN.format(count="count", rows=32),
    "count_asked_in_the_step": MEAN.format(count="jax.device_count()", rows="8 * count"),
    "count_kept_from_before": MEAN.format(count="(2 * count / 2)", rows="8 * count"),
    "no_count": MEAN.format(count="1", rows="8 * count"),
    "unseeded": """
        table = np.random.default_rng().standard_normal(8, np.float32)
        step = jax.shard_map(lambda x: x * table, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        jax.jit(step)(put(normal(32, 8), "x"))
    """,
    "refuses_one_device": """
        if mesh.size == 1: raise ValueError("1 validation error\\n  a ring needs 2 devices")
        jax.jit(jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(put(normal(32, 8), "x"))
    """,
    "false_copies": """
        assert mesh.size > 1
        total = jax.shard_map(lambda x: x.sum(0), mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False)
        jax.jit(total)(put(normal(32, 8), "x"))
    """,
    "chaos_with_a_count": """
        def orbit(seeds):
            x = jax.lax.fori_loop(0, 300, lambda _, x: jnp.sin(9 * x + 30 * x.mean()), seeds / 1000)
            return x, (x > 0.5).sum(1)
        jax.jit(orbit)(put(np.int32(500 + 100 * normal(512, 64)), "x"))
    """,
    "logs": CALLBACKS.format(factor="2"),
    "reads": CALLBACKS.format(factor="(1 + written)"),
    "pmap_averaged": PMAP.format(slope='jax.lax.pmean(slope, "i")', w=EQUAL),
    "pmap_drifting": PMAP.format(slope="slope", w=EQUAL),
    "pmap_asserting": PMAP.format(slope="slope", w=EQUAL).replace("while True: state =", "assert not"),
    "pmap_ensemble": PMAP.format(slope="slope", w="normal(4, 8, 8)"),
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("verdicts"), SCRIPTS)


@pytest.mark.parametrize(
    ("script", "status", "compared"),
    [
        ("count_of_a_fixed_batch", "ok", "another_mesh"),
        ("count_asked_in_the_step", "ok", "another_mesh"),
        ("count_kept_from_before", "unchecked", "another_mesh"),
        ("no_count", "wrong", "another_mesh"),
        ("unseeded", "unchecked", "another_mesh"),
        ("refuses_one_device", "unchecked", "as_written"),
        ("false_copies", "wrong", "as_written"),
        ("chaos_with_a_count", "unchecked", "as_written"),
        ("logs", "ok", "as_written"),
        ("reads", "unchecked", "as_written"),
        ("pmap_averaged", "ok", "as_written"),
        ("pmap_drifting", "wrong", "copies"),
        ("pmap_asserting", "wrong", "copies"),
        ("pmap_ensemble", "ok", "as_written"),
    ],
)
def test_a_verdict_rests_on_what_can_be_shown(ran, script, status, compared):
    point = ran.point(workload=script)
    assert (point["status"], point["check"]["compared"][-1]) == (status, compared), point["reason"]


def test_a_failure_of_the_references_run_is_told_whole(ran):
    reason = ran.point(workload="refuses_one_device")["reason"]
    assert "a ring needs 2 devices" in reason
    assert line_with(ran.folder.parent, "refuses_one_device", "raise") in reason


@pytest.mark.parametrize("script", ["logs", "reads"])
def test_callbacks_have_their_effects_only_when_the_script_calls_the_step(ran, script):
    (log,) = ran.folder.parent.rglob(f"{script}.py.log")
    assert log.read_text() == "." * 6


def test_drifting_parameters_are_named(ran):
    point = ran.point(workload="pmap_drifting")
    assert ("state['w']" in point["reason"], point["check"]["replicas_differ"], point["step"]["name"]) == (
        True,
        True,
        "train",
    )


def test_hand_written_fsdp_is_right_and_its_bug_has_a_line(tmp_path):
    script = PROGRAMS / "fsdp_by_hand.py"
    ran = sweep(
        "devices=4",
        "processes=1,2",
        "params.flag=--steps=9,--bug",
        "--",
        sys.executable,
        script,
        "${params.flag}",
        cwd=tmp_path,
    )
    statuses = {(point["params"]["flag"], point["status"]) for point in ran.points()}
    assert (len(ran.points()), statuses) == (4, {("--steps=9", "ok"), ("--bug", "wrong")}), ran
    for point in ran.points(status="wrong"):
        assert point["location"]["faults"][0]["source"] == line_with(PROGRAMS, "fsdp_by_hand", "args.bug")
        assert (point["location"]["mended"], len(point["findings"][0]["edits"])) == (True, 1)


def test_a_solver_with_halos_is_right_and_gathers(tmp_path):
    ran = sweep("devices=4", "--", sys.executable, PROGRAMS / "halo_solver.py", cwd=tmp_path)
    assert (ran.point()["status"], [finding["code"] for finding in ran.point()["findings"]]) == (
        "ok",
        ["full_gather"],
    ), ran
