"""A script that gives no step ends with a reason, and leaves nothing behind."""

import venv

import psutil
import pytest

from support.command import sweep
from support.scripts import line_with, run_all, written

SCRIPTS = {
    "raises": """
        import json
        print("loading", "the data")
        json.loads("{")
    """,
    "exits": """
        import argparse
        argparse.ArgumentParser().parse_args(["--lr"])
    """,
    "raises_after_a_step": '{}[jax.jit(jax.grad(loss))(put(normal(8, 8)), put(normal(32, 8), "x")).ndim]',
    "asks": "import os\ninput('Overwrite? ')",
    "no_program": "import os",
    "leaves_children": """
        import os, subprocess, sys, time
        for alone in (False, True):
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=alone)
            print(child.pid, file=open("children.txt", "a"))
        time.sleep(600)
    """,
    "one_device": "print(jax.jit(loss)(normal(8, 8), normal(32, 8)))",
    "misnamed": 'jax.jit(loss)(put(normal(8, 8)), put(normal(32, 8), "x"))',
    "fewer_devices": """
        two = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), P("x"))
        jax.jit(lambda x: x * 2)(jax.device_put(normal(32, 8), two))
    """,
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return run_all(
        tmp_path_factory.mktemp("endings"), SCRIPTS, leaves_children={"timeout_s": 3}, misnamed={"step": "train"}
    )


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("raises", "JSONDecodeError at raises.py:3"),
        ("raises_after_a_step", "KeyError at raises_after_a_step.py:8"),
        ("exits", "status 2"),
        ("asks", "waits for input"),
        ("no_program", "no step"),
        ("leaves_children", "leaves_children.py:5"),
        ("one_device", "one device only"),
        ("misnamed", "`loss`"),
    ],
)
def test_it_fails_with_its_reason(ran, script, words):
    point = ran.point(workload=script)
    assert (point["status"], point["failure"]["stage"], ran.status) == ("failed", "running the script", 1), ran
    assert words in point["reason"]


def test_its_own_error_is_shown_as_its_own(ran):
    failure = ran.point(workload="raises")["failure"]
    assert failure["traceback"].startswith("loading the data")
    assert (
        "json.loads" in failure["traceback"],
        "pipeline" in failure["traceback"],
        "runpy" in failure["traceback"],
    ) == (True, False, False)
    assert "loading the data" in ran.stdout
    assert "loading the data" in (ran.folder / failure["log"]).read_text()
    assert line_with(ran.folder.parent, "raises", "json.loads") in ran.stdout


def test_a_mesh_of_fewer_devices_is_not_reported_as_four(ran):
    assert ran.point(workload="fewer_devices")["status"] == "skipped"


def test_no_child_is_left(ran):
    children = list(map(int, (ran.folder.parent / "children.txt").read_text().split()))
    living = [
        pid for pid in children if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    ]
    assert (len(children), living) == (2, [])


@pytest.mark.parametrize(("jax_version", "words"), [(None, "has no JAX"), ("0.4.35", "has JAX 0.4.35")])
def test_an_unfit_python_is_refused_before_anything_is_launched(tmp_path, jax_version, words):
    venv.create(tmp_path / "env")
    if jax_version:
        (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
        (packages / "jax.py").touch()
        (packages / f"jax-{jax_version}.dist-info").mkdir()
        (packages / f"jax-{jax_version}.dist-info/METADATA").write_text(f"Name: jax\nVersion: {jax_version}\n")
    ran = sweep("--", tmp_path / "env/bin/python", written(tmp_path, "train", "pass"), cwd=tmp_path)
    assert (ran.status, words in ran.stderr, len(ran.stderr.splitlines()), ran.folder.exists()) == (
        2,
        True,
        1,
        False,
    ), ran
