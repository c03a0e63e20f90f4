import dataclasses
import functools
import shlex
from pathlib import Path

import pytest

from pipeline.cli.arguments import parse_arguments
from pipeline.config import grid
from pipeline.config.catalogue import parameters_as_written
from pipeline.config.compose import compose
from pipeline.errors import UsageError
from pipeline.launch.inspection import strategies_as_written
from pipeline.results.points import WorkloadInfo


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _typed(line):
    arguments = parse_arguments(shlex.split(line))
    return compose(arguments.overrides, arguments.config_dirs, arguments.config_name)


@functools.cache
def _info(path):
    info = WorkloadInfo(path.stem, str(path), strategies_as_written(path), x64=False)
    if parameters := parameters_as_written(path):
        mesh = {"data": 1, "fsdp": -1, "tensor": 1} if path.stem == "llm" else {"data": -1, "model": 1}
        return dataclasses.replace(info, parameters=parameters, mesh=mesh, own_mesh=["own"])
    return info


def _points(line, **machines):
    composed = _typed(line)
    grids = composed.config.grids
    workloads = {name: _info(path) for name, path in grid.workload_paths(grids).items()}
    workloads |= grid.script_infos(grids)
    return grid.expand(grids, workloads, grid.Machines(**machines), composed.borrowed)


@pytest.fixture
def typed():
    """What a command line composes to."""
    return _typed


@pytest.fixture
def points():
    """The points of a command line, with each workload's strategies read from its text."""
    return _points


@pytest.fixture
def refusal():
    """The sentence with which a command line is refused, with paths relative to the current folder."""

    def sentence(line, **machines):
        with pytest.raises(UsageError) as refused:
            _points(line, **machines)
        text = str(refused.value).replace(f"{Path.cwd()}/", "")
        assert "\n" not in text
        assert text.endswith((".", "?"))
        return text

    return sentence
