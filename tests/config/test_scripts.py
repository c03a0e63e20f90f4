import dataclasses
import shlex
import sys
from pathlib import Path

import pytest

from pipeline.cli.arguments import parse_arguments
from pipeline.config.config_text import config_text
from pipeline.results.commands import PythonCommand, parse_command
from pipeline.results.folder import SweepFolder
from pipeline.results.points import Script
from pipeline.sweep.creation import create_sweep
from support.command import write

TEXT = ["a b", "it's", '"', "$HOME", "${other}", "${", "\\${x}", "{a,b}", "--help", "", "--", "True", "1e3", "010"]
TEXT += ["null", "~", "???", "x=1", "#", "a\nb", " é\xa0 ", "--cfg", "[1,2]", "range(1,3)"]


@pytest.fixture(autouse=True)
def python(tmp_path, monkeypatch):
    link = tmp_path / "env/bin/python"
    link.parent.mkdir(parents=True)
    link.symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(link.parent), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))  # a link is outside its environment
    write(tmp_path / "train.py", "print(1)")
    return str(link)


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("train.py -m x", ([], "train.py", None, ["-m", "x"])),
        ("-uO -W error -Xdev a/b.py -u", (["-u", "-O", "-W", "error", "-X", "dev"], "a/b.py", None, ["-u"])),
        ("-um pkg.main -c", (["-u"], None, "pkg.main", ["-c"])),
        ("-mpkg", ([], None, "pkg", [])),
    ],
)
def test_a_command_is_read_as_python_reads_it(line, parts):
    assert parse_command(["python", *line.split()]) == PythonCommand("python", *parts)


def test_each_point_gets_its_own_values(points, python):
    keys = "devices=2,4 size=8 scaling=weak params.lr=1e-3,x step=update call=2 'work.tokens=(${size}+${devices})*4k'"
    found = points(f"{keys} -- python -u train.py '--lr=${{params.lr}}' '${{size}}/${{devices}}'")
    assert [(point.workload, point.strategy, point.size) for point in found[:2]] == [
        ("train", "script", 16),
        ("train", "script", 32),
    ]
    command = [python, "-u", "train.py", "--lr=0.001", "32/4"]
    assert (len(found), found[1].script) == (4, Script(command, str(Path.cwd()), "update", 2, {"tokens": 144_000}))


def test_a_size_that_is_not_used_is_none(points, python):
    found = points("size=1,2,3 -- '~/env/bin/python' -m pkg.trainer")
    assert [(point.id, point.size) for point in found] == [(f"trainer-script-d{n}-p1", None) for n in (1, 2, 4)]
    assert found[0].script.command == [python, "-m", "pkg.trainer"]


def test_text_stays_text_and_a_sweep_repeats_from_its_config(typed, points, python):
    line = f"devices=2 out=out tracking.uri=none 'work.rows=${{size}}*2' -- python train.py {shlex.join(TEXT)}"
    assert parse_arguments(shlex.split(line)).flags == set()
    (point,) = points(line)
    assert point.script.command == [python, "train.py", *TEXT]
    Path("shown.yaml").write_text(config_text(typed(line).config))
    folder, _ = create_sweep("run", typed(line))
    assert SweepFolder(folder.path).manifest.points == [point]
    assert (folder.source / "train/train.py").read_text() == "print(1)"
    assert points("+sweep=shown.yaml") == points("+sweep=out/config.yaml") == [point]


def test_a_sweep_file_holds_scripts_beside_workloads(points, python, tmp_path):
    beside = write(tmp_path / "study/sim.py", "")
    text = """
        devices: 2
        params.n: [1, 2]
        exclude: [{workload: sim, params.n: 2}]
        grids:
          - script: python sim.py --n ${params.n} 'a b'
            work: {cells: "${params.n}*10"}
          - script: [python, train.py, True, 0.10, null]
          - {workload: loss, strategy: jit}
    """
    write(tmp_path / "study/all.yaml", text)
    sim, train, loss = points("+sweep=study/all.yaml")
    assert dataclasses.astuple(sim.script)[::4] == ([python, str(beside), "--n", "1", "a b"], {"cells": 10})
    assert (train.script.command[1:], train.params, loss.script) == (["train.py", "True", "0.10", "null"], {}, None)
    assert points("devices=2 'script=[python,train.py]'") == points("devices=2 'script=python train.py'")


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("--", "nothing follows"),
        ("-- bash run.sh", "'bash'"),
        ("-- torchrun train.py", "'torchrun'"),
        ("-- train.py", "'python train.py'"),
        ("-- A=1 python train.py", "env.NAME"),
        ("-- python -c pass", "-c"),
        ("-- python", "no program"),
        ("-- python -m", "-m"),
        ("-- python -m train/x.py", "module"),
        ("-- python --lr 1 train.py", "--lr"),
        ("-- python9.9 train.py", "PATH"),
        ("-- none/python train.py", "does not exist"),
        ("-- python trian.py", "'train.py'"),
        ("python train.py", "after --"),
        ("status out -- python train.py", "status"),
        ("workload=loss -- python train.py", "both"),
        ("script=a -- python train.py", "twice"),
        *((f"workload=loss {key}=1", "for a script") for key in ("call", "work.rows")),
        ("workload=loss step=f", "for a script"),
        ("step=train.py -- python train.py", "FILE:LINE"),
        ("params.lr=1 -- python train.py", "${params.lr}"),
        ("params.rate=1 -- python train.py '${params.rates}'", "'params.rates'"),
        ("-- python train.py '${params.lr}'", "params.lr=VALUE"),
        ("lr=1 -- python train.py '${params.lr}'", "'params.lr'"),
        ("other=1 -- python train.py '${other}'", "unknown key"),
        ("mesh.x=2 -- python train.py", "mesh.x"),
        ("strategy=jit -- python train.py", "strategy=jit"),
        ("work.a=1 work.b=2 -- python train.py", "one"),
        *((f"'work.a={text}' -- python train.py", "positive") for text in ("*4", "1/0", "9**9**9", "exit()", "0")),
        ("'grids=[{script: python train.py a}, {script: python train.py b}]'", "different scripts"),
    ],
)
def test_a_mistake_is_one_sentence(refusal, line, word):
    assert word in refusal(line)
