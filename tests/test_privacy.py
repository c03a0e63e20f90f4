import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from pipeline.cli.arguments import parse_arguments
from pipeline.config.compose import compose
from pipeline.failures import first_line
from pipeline.launch.batches import batches_of
from pipeline.launch.sbatch import as_on_the_nodes, submitit_parameters
from pipeline.privacy import Secrets, public_sweep
from pipeline.results.axes import PLAIN_AXES, Axes, Role
from pipeline.sweep.creation import create_sweep
from support.command import pipeline, sweep, write
from support.records import make_results
from support.slurm import ON_SLURM, running_cluster


@pytest.mark.parametrize(
    ("word", "config"),
    [
        *(
            (f"tracking.uri={uri}", {"tracking": {"uri": uri}})
            for uri in ("http://me:s3cret@host", "http://me:1/s3cret it's@s3cret@host", "mysql://db?password=s3cret")
        ),
        ("tracking.uri=postgresql://me:a/s3cret@db/runs", {}),
        ("+cluster.env.WHO=s3cret s3cret", {"cluster": {"env": {"WHO": "s3cret s3cret"}}}),
        ("cluster={env:{WHO:'s3cret'}}", {"cluster": {"env": {"WHO": "s3cret"}}}),
        ("cluster.setup=export HF_TOKEN=s3cret", {"cluster": {"setup": ["export HF_TOKEN='s3cret'"]}}),
        ("env={wandb_api_key: s3cret}", {"grids": [{"env": {"wandb_api_key": ["s3cret"]}}]}),
        ("params.db={password: s3cret}", {"grids": [{"params": {"db": [{"password": "s3cret"}]}}]}),
        ("script=python a.py --hf-token s3cret", {"grids": [{"script": ["python", "a.py", "--hf-token", "s3cret"]}]}),
    ],
)
def test_secrets_leave_the_command_and_the_config_and_the_rest_stays(word, config):
    command = shlex.join(["python", "size=1", word, "params.max_tokens=4"])
    shown = public_sweep(make_results([], command=command, config=config)["sweep"])
    assert "s3cret" not in str(shown)
    assert shlex.split(shown["command"])[1::2] == ["size=1", "params.max_tokens=4"]
    assert public_sweep(shown) == shown


@pytest.mark.parametrize(
    "line",
    [
        *("--hf-token X", "hf_access_token=X", "--apiKey=X", "-password X", "+db.passwd=X", "--token X", "MY_KEY=X"),
        *("AWS_SECRET_ACCESS_KEY=X", "PGPASSWORD=X", "HF_TOKEN_2=X", "--comet_key X", "--data=s3://me:X@host/a"),
        *("""'{"auth_token": "X"}'""", "--header 'Authorization: Bearer X'", "--set client_secret=X", "--hftoken X"),
    ],
)
def test_a_secret_is_known_by_its_name_in_any_style(line):
    command = {"script": shlex.split(line.replace("X", "s3cret"))}
    secrets = Secrets(command)
    assert secrets.public(command) == {"script": shlex.split(line.replace("X", "***"))}
    assert secrets.scrubbed("bad key 's3cret' in key=f(x)") == "bad key '***' in key=f(x)"


def test_ordinary_values_stay_readable():
    line = """--lr 0.1 --max_tokens=512 --tokenizer gpt2 NCCL_ALGO=Ring --sort_key loss --text_key input_ids --key 1234
        --pad_token <pad> --eos_token=50256 key_dim=4096 --token_file /a/b1.txt --use_auth_token true --token --fast
        --password ${params.p} --tokens_per_batch 65536 --key_value_heads 8 http://host:80/a --token $HF_TOKEN
        --passes 1000 --author me --keys a1,b2 --monkey see"""
    command = {"script": line.split()}
    assert Secrets(command).public(command) == command


def test_a_secret_that_is_an_ordinary_word_leaves_the_rest_readable():
    grid = {"size": [4096], "script": ["/train/python", "train.py"], "env": {"A_KEY": ["train", "4096"]}}
    assert Secrets(grid).public(grid) == grid | {"env": {"A_KEY": ["***", "***"]}}


def holders(word, folder):
    """Each file that has the word in its content, with whether others can read it, or in its name."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if word in str(path.relative_to(folder)).lower()] == []
    found = [path for path in files if word.encode() in path.read_bytes().lower()]
    return {"log" if "_log." in path.name else path.name: bool(path.stat().st_mode & 0o077) for path in found}


WORKLOAD = """
    import os
    import jax.numpy as jnp

    def make_inputs(size):
        return (jnp.ones(size),)

    def build(mesh, api_key):
        names = ("WANDB_API_KEY", "HF_TOKEN", "WHO", "SHELL_TOKEN")
        given = [api_key, *map(os.environ.get, names)]

        def fn(x):
            if given[1] == "S3cret-second":
                raise ValueError(f"refused {given[:3]} {given[4]}")
            if given[1]:
                assert given[:4] == ["S3cret-param", "S3cret-first", "S3cret-cluster", "S3cret-unnamed"]
            return x + 1

        return {"fn": fn, "make_inputs": make_inputs}
"""


@pytest.fixture(params=["local", "slurm"])
def where(request):
    """The keys and the variables with which a sweep runs there."""
    if request.param == "local":
        yield (), {}
    else:
        with running_cluster() as cluster:
            yield ON_SLURM, cluster.env


def test_a_sweep_gets_its_secrets_and_shows_none(tmp_path, where):
    cluster, env = where[0], where[1] | {"SHELL_TOKEN": "S3cret-shell"}
    workload = write(tmp_path / "in/keyed.py", WORKLOAD.replace('"S3cret-', '"S3" + "cret-'))
    secrets = ("env.WANDB_API_KEY=S3cret-first,S3cret-second", "params.api_key=S3cret-param")
    secrets += ("+cluster.env.HF_TOKEN=S3cret-cluster", "+cluster.env.WHO=S3cret-unnamed")
    grid = (f"workload={workload}", "strategy=jit", "devices=1", "size=8", "env.NCCL_ALGO=Ring")
    ran = sweep(*grid, *secrets, *cluster, "tracking.uri=sqlite:///runs.db", cwd=tmp_path, env=env)
    first, second = ran.points()
    assert (first["status"], second["status"], "MLflow:" in ran.stdout) == ("ok", "failed", True), ran
    assert (second["env"], second["params"]) == ({"WANDB_API_KEY": "***2", "NCCL_ALGO": "Ring"}, {"api_key": "***"})
    assert "refused ['***', '***', '***'] ***" in second["reason"]
    assert "s3cret" not in repr(ran).lower()
    assert not any(holders("s3cret", tmp_path).values())
    for value in ("first", "second", "param", "cluster", "shell"):
        assert holders(f"s3cret-{value}", tmp_path).keys() <= {"sweep.json", "log"}
    assert [name for name in holders("s3cret", tmp_path) if name.endswith(".pkl")] == []
    again = pipeline("+sweep=out/config.yaml", "out=again", cwd=tmp_path, env={"HF_TOKEN": "a", "WHO": "b"})
    assert (again.status, "params.api_key" in again.stderr) == (2, True), again


def test_a_script_and_a_job_get_their_secrets_from_the_manifest_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.py", "")
    keys = ["out=out", "devices=1", "params.t=s3cret1,s3cret2", "cluster.env.HF_TOKEN=s3cret3", "cluster.env.A=b"]
    line = [*keys, "--", sys.executable, "a.py", "--hf-token", "${params.t}", "password=s3cret4"]
    monkeypatch.setattr(sys, "argv", ["pipeline", *line])
    manifest = create_sweep("run", compose(parse_arguments(line).overrides))[0].manifest
    point = manifest.points[1]
    assert (point.params, point.script.command[3:]) == ({"t": "***2"}, ["s3cret2", "password=s3cret4"])
    assert manifest.variables(point) == {"HF_TOKEN": "s3cret3", "A": "b"}
    assert holders("s3cret", tmp_path) == {"sweep.json": False}
    cluster = type(manifest.config.cluster)(**vars(manifest.config.cluster) | {"setup": ["true"]})
    assert submitit_parameters(batches_of(manifest)[0], cluster, {})["setup"][-1] == "export A=b"
    shown = [public_sweep(manifest.sweep, manifest.secrets), submitit_parameters(batches_of(manifest)[0], cluster, {})]
    assert "s3cret" not in str([*shown, as_on_the_nodes(cluster, [], {})[0]])


@pytest.mark.parametrize("further", ["--cfg=job", "--info=config", "env.A_TOKEN=[[s3cret]]"])
def test_the_terminal_shows_no_secret(further, tmp_path):
    ran = pipeline("workload=loss", "env.HF_TOKEN=s3cret", "params.api_key=s3cret2", further, cwd=tmp_path)
    assert ("s3cret" in repr(ran), "_TOKEN" in repr(ran)) == (False, True), ran


def test_a_folder_of_format_1_is_tightened_and_publishes_no_secret(tmp_path):
    """The stored sweep, as it would be had its variable been a secret."""
    folder = Path(shutil.copytree(Path(__file__).parent / "stored/format-1-sweep", tmp_path / "old"))
    changes = {
        '"OMP_NUM_THREADS": "1"': '"API_KEY": "s3cret"',
        '"OMP_NUM_THREADS": ["1"]': '"API_KEY": ["s3cret"]',
        "OMP_NUM_THREADS: ['1']": "API_KEY: [s3cret]",
        "OMP_NUM_THREADS=1": "API_KEY=s3cret",
    }
    before = json.loads((folder / "results.json").read_text())["points"]
    for point in before:
        for roles in (None, Role.BATCH):
            old, new = Axes.of(point), Axes.of(point | {"env": {"API_KEY": "s3cret"}})
            changes[old.file_name(roles, without=PLAIN_AXES)] = new.file_name(roles, without=PLAIN_AXES)
    for path in sorted(folder.rglob("*"), reverse=True):
        for old, new in changes.items():
            if path.is_file():
                path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
            path = path.rename(path.with_name(path.name.replace(old, new)))
    shutil.copy(folder / "results.json", tmp_path / "baseline.json")

    shown = pipeline("status", "old", cwd=tmp_path)
    collected = pipeline("collect", "old", "tracking.uri=sqlite:///runs.db", cwd=tmp_path)
    compared = pipeline("compare", "baseline.json", "old", cwd=tmp_path)
    assert "6 points: 2 ok" in shown.stdout, shown
    assert ("MLflow:" in collected.stdout, "Compared 6 points" in compared.stdout) == (True, True), (
        collected,
        compared,
    )
    assert "s3cret" not in repr([shown, collected, compared])
    (tmp_path / "baseline.json").unlink()
    assert not any(holders("s3cret", tmp_path).values())
    after = json.loads((folder / "results.json").read_text())["points"]
    assert [point["status"] for point in after] == [point["status"] for point in before]
    assert (folder / after[0]["trace"]).exists()


def test_a_secret_that_a_long_message_cuts_short_is_hidden():
    secret = "Zq7" + "0123456789" * 4
    line = first_line(ValueError(f"{'x' * 270} refused {secret}"))
    assert secret[:20] in line
    assert Secrets({"WANDB_API_KEY": secret}).scrubbed(line).endswith("refused ***...")
