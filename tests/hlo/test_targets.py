import collections
import dataclasses
import importlib.util

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from pipeline.errors import UsageError
from pipeline.program.offline import is_absent, target_devices
from pipeline.resources import CONF
from pipeline.targets import compiler, parse_target, require_compiler
from support.h100 import builtin_target, h100_devices
from support.needs import require_gpu_compiler
from support.programs import collectives_of, compile_on, mesh_of

NAMES = sorted(path.stem for path in (CONF / "target").glob("*.yaml"))
H100 = dataclasses.asdict(builtin_target("h100"))


@pytest.mark.parametrize("name", NAMES)
def test_a_target_is_named_after_its_file_and_survives_a_round_trip(name):
    target = builtin_target(name)
    assert target.name == name
    assert parse_target(dataclasses.asdict(target)) == target


def test_the_limit_is_the_share_that_jax_takes():
    assert builtin_target("cpu").limit_bytes is None
    assert parse_target({**H100, "device_memory_size": 80e9}).limit_bytes == 60_000_000_000
    assert parse_target({**H100, "device_memory_size": 1000, "memory_fraction": 1}).limit_bytes == 1000


def test_numbers_that_yaml_makes_of_names_and_versions_are_accepted():
    target = parse_target({**H100, "name": 4090, "compute_capability": 8.9})
    assert (target.name, target.compute_capability) == ("4090", "8.9")


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"gpu_per_node": 4}, "unknown key 'target.gpu_per_node'; did you mean 'gpus_per_node'"),
        ({"core_count": None, "l2_cache_size": None}, "lacks core_count and l2_cache_size"),
        ({"platform": None}, "lacks platform"),
        ({"platform": "tpu"}, "target.platform must be cpu or gpu, not 'tpu'"),
        ({"name": 'a"b'}, "target.name must be"),
        ({"memory_fraction": 75}, "target.memory_fraction must be above 0 and at most 1, not 75"),
        ({"device_memory_size": "80GB"}, "target.device_memory_size must be a positive whole number"),
        ({"gpus_per_node": 0}, "target.gpus_per_node must be a positive whole number"),
        ({"gpus_per_node": True}, "target.gpus_per_node must be a positive whole number"),
        ({"core_count": 2.5}, "target.core_count must be a positive whole number"),
        ({"core_count": 2**31}, "target.core_count must be a positive whole number below"),
        ({"clock_rate_ghz": float("nan")}, "target.clock_rate_ghz must be a positive number"),
        ({"compute_capability": "sm_90"}, "target.compute_capability must be a version such as 9.0"),
    ],
)
def test_a_bad_target_is_refused_in_a_sentence(change, sentence):
    with pytest.raises(UsageError, match=sentence):
        parse_target({**H100, **change})


def install(monkeypatch, folder, packages):
    """Make it look as if only these packages, and no CUDA toolkit, were installed."""
    (folder / "bin").mkdir()
    (folder / "bin" / "ptxas").touch()
    spec = importlib.util.spec_from_file_location("package", "__init__.py", submodule_search_locations=[str(folder)])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec if name in packages else None)
    monkeypatch.setattr(compiler, "_DEFAULT_TOOLKIT", "")
    for variable in ("PATH", "CUDA_ROOT", "CUDA_HOME"):
        monkeypatch.setenv(variable, "")


CUDA = {
    13: ["jax_cuda13_plugin", "jax_plugins.xla_cuda13", "nvidia.cu13"],
    12: ["jax_cuda12_plugin", "jax_plugins.xla_cuda12", "nvidia.cuda_nvcc"],
}


@pytest.mark.parametrize("version", CUDA)
def test_either_cuda_version_will_do(monkeypatch, tmp_path, version):
    install(monkeypatch, tmp_path, CUDA[version])
    require_compiler(builtin_target("h100"))
    assert compiler.installed_cuda_version() == version


def test_a_compiler_of_another_version_is_named(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, CUDA[13])
    monkeypatch.setattr(compiler.metadata, "version", {"jaxlib": "0.12.2", "jax-cuda13-plugin": "0.12.1"}.get)
    with pytest.raises(UsageError, match=r"pip install jax==0\.12\.1"):
        require_compiler(builtin_target("h100"))


@pytest.mark.parametrize("missing", CUDA[13])
def test_a_missing_package_names_the_extra(monkeypatch, tmp_path, missing):
    install(monkeypatch, tmp_path, set(CUDA[13]) - {missing})
    require_compiler(builtin_target("cpu"))
    with pytest.raises(UsageError, match=r'pip install "\.\[plan\]"'):
        require_compiler(builtin_target("h100"))


@pytest.mark.parametrize(
    ("count", "gpus_per_node", "nodes"),
    [(1, None, [1]), (3, None, [3]), (12, None, [8, 4]), (9, 4, [4, 4, 1]), (1024, None, [8] * 128)],
)
def test_devices_fill_one_node_after_another(count, gpus_per_node, nodes):
    require_gpu_compiler()
    devices = target_devices(builtin_target("h100"), count, gpus_per_node)
    assert list(collections.Counter(device.process_index for device in devices).values()) == nodes


@pytest.mark.parametrize("name", [name for name in NAMES if name != "cpu"])
def test_every_card_compiles_a_training_step(name):
    def step(weights, rows):
        return weights - 0.1 * jax.grad(lambda w: jnp.mean(jnp.tanh(rows @ w) ** 2))(weights)

    require_gpu_compiler()
    mesh = mesh_of(target_devices(builtin_target(name), 12), x=-1)
    inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(256, 256), (12 * 512, 256)]]
    [found] = collectives_of(compile_on(mesh, step, inputs, (P(), P("x")), P()), mesh)
    assert (found["kind"], found["result_bytes"], found["group_size"]) == ("all-reduce", 256 * 256 * 4, 12)


def test_a_targets_cards_are_absent_also_where_the_default_backend_is_a_gpu(monkeypatch):
    cards, here = mesh_of(h100_devices(2), x=2), mesh_of(jax.devices()[:2], x=2)
    monkeypatch.setattr(jax, "default_backend", lambda: cards.devices[0].platform)
    assert (is_absent(cards), is_absent(here)) == (True, False)
