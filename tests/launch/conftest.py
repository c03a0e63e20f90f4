import pytest

from support.background import end_processes_of
from support.slurm import running_cluster


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture(scope="module", params=["local", "slurm"])
def where(request):
    """The cluster, or None for this machine."""
    return request.getfixturevalue("cluster") if request.param == "slurm" else None


@pytest.fixture(scope="module")
def shared_path(tmp_path_factory):
    """For sweeps that several tests look at."""
    path = tmp_path_factory.mktemp("shared")
    yield path
    end_processes_of(path)


@pytest.fixture
def cwd(tmp_path):
    yield tmp_path
    end_processes_of(tmp_path)  # after a failure, a sweep may still wait at its gate


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster("scancel", "--partition=gpu")
