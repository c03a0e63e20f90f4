"""The manual's code runs, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import pipeline
from support.command import sweep, write
from support.in_process import opened
from support.needs import require_gpu_compiler
from support.slurm import ON_SLURM, running_cluster

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))


def test_the_readmes_test_fails_on_a_gather_with_the_remedy_shown():
    mesh = jax.sharding.Mesh(jax.devices()[:4], "x")
    state = jax.device_put(jnp.ones(4096), jax.NamedSharding(mesh, jax.P()))
    batch = jax.device_put(jnp.ones((256, 4096)), jax.NamedSharding(mesh, jax.P("x")))
    names = {"pipeline": pipeline, "step": lambda state, batch: batch * state}
    exec(code_in("README.md"), names)
    names["test_step"](state, batch)

    names["step"] = lambda state, batch: jnp.cumsum(batch, axis=0) * state
    with pytest.raises(AssertionError) as failure:
        names["test_step"](state, batch)
    assert re.search(r"ops\.cumsum.*\)\)", (ROOT / "README.md").read_text())[0] in str(failure.value)


def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    require_gpu_compiler()
    script, outputs = Path(shutil.copy(ROOT / "docs/train.py", tmp_path)), []
    blocks = re.findall(r"```(console|diff)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    with running_cluster() as cluster:
        env = os.environ | cluster.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for kind, block in blocks:
            first, *shown = block.replace("\\\n", "").splitlines()
            if kind == "diff":
                assert f"{first}\n   {shown[0]}\n" in outputs[-1]
                script.write_text(script.read_text().replace(first[2:], shown[0][2:]))
                continue
            command = first[2:].replace("cluster=slurm", " ".join(ON_SLURM)).replace(" -- ", " tracking.uri=none -- ")
            ran = subprocess.run(
                command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
            )
            outputs.append(ran.stdout)
            assert [line for line in shown if line.removesuffix("...") not in ran.stdout] == [], ran
    assert (len(outputs), ran.returncode) == (4, 0)
    told = re.findall(r"^(?:wrong_result|help|38 \||   [-+]).*", (ROOT / "README.md").read_text(), re.M)[:5]
    assert [line for line in told if line not in outputs[0]] == []


def test_the_example_workload_is_right(tmp_path):
    with opened(write(tmp_path / "my.py", code_in("docs/workloads.md")), tmp_path / "copies") as measure:
        records = measure(256, "jit", "shard_map", "pmap", "by_column", "from_host")
    assert {record["status"] for record in records.values()} == {"ok"}


def test_the_flax_model_of_the_manual_goes_through_with_a_group_of_its_own(tmp_path):
    write(tmp_path / "step.py", code_in("docs/models.md"))
    write(tmp_path / "conf/model/small.yaml", "{d_model: 16, d_ff: '${.d_model}', n_layers: 1, vocab: 32, accum: 1}")
    grid = ("workload=step.py", "strategy=jit", "devices=4", "size=8", "mesh.model=2", "params.seq=8")
    env = {"PYTHONPATH": str(ROOT / "tests/workloads/nnx_lm")}
    point = sweep(*grid, "--config-dir", "conf", "+model=small", cwd=tmp_path, env=env).point()
    assert (point["status"], point["findings"], point["check"]["widened_from"]) == ("ok", [], ["bfloat16"])
    assert (point["params"], point["mesh"]) == ({"seq": 8, "model": "small"}, {"data": 2, "model": 2})
    assert point["throughput"]["per_s"] == pytest.approx(64 / point["time"]["median_s"])
    assert {row["source"].partition(":")[0] for row in point["traffic"]} <= {"model.py", "train.py"}


def test_the_answers_to_the_five_questions_hold():
    code = code_in("docs/questions.md")
    assert code.count("\nassert ") >= 5
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
