"""The workloads that compare `ops` with what people write first, called as the runner calls them."""

import importlib

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from ops.drawing import assert_same, mesh_of

from pipeline.resources import JOBS


@pytest.mark.parametrize(
    ("name", "size", "devices"),
    [("scatter", 8, 4), ("uneven", 5, 1), ("uneven_skewed", 10, 4), ("assemble", 8, 1), ("assemble", 8, 4)],
)
def test_every_variant_gives_the_answer_of_one_device(name, size, devices, monkeypatch):
    monkeypatch.syspath_prepend(JOBS)
    workload, mesh = importlib.import_module(name), mesh_of(devices)
    inputs = jax.jit(workload.make_inputs, static_argnums=0)(size)
    expected = np.asarray(jax.jit(workload.fn)(*inputs))
    placed = jax.device_put(inputs, tuple(NamedSharding(mesh, spec) for spec in workload.IN_SPECS))
    for variant in workload.VARIANTS.values():
        arguments = variant["place"](placed, mesh) if "place" in variant else placed
        fn = jax.jit(variant["fn"]) if variant.get("jit", True) else variant["fn"]
        with jax.set_mesh(mesh):
            assert_same(fn(*arguments), expected, rtol=1e-6)
