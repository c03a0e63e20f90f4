import runpy

import jax
import numpy as np
import pytest

from pipeline.resources import JOBS
from support.h100 import h100_devices
from support.programs import collectives_of, compile_on, mesh_of

STENCIL = runpy.run_path(str(JOBS / "stencil.py"))
IN_SPECS, OUT_SPECS = STENCIL["IN_SPECS"], STENCIL["OUT_SPECS"]


def by_hand(field):
    return jax.shard_map(STENCIL["per_shard"], in_specs=IN_SPECS, out_specs=OUT_SPECS)(field)


STEPS = {"automatic": STENCIL["fn"], "by_hand": by_hand}


def diffuse_with_numpy(field):
    padded, cells = np.pad(field.astype(np.float64), 1, mode="wrap"), slice(1, -1)
    laplacian = (
        np.diff(padded, 2, axis=0)[:, cells, cells]
        + np.diff(padded, 2, axis=1)[cells, :, cells]
        + np.diff(padded, 2, axis=2)[cells, cells, :]
    )
    return field + STENCIL["RATE"] * laplacian


@pytest.mark.parametrize("count", [1, 2, 4, 8])  # on 8 devices a slab is one plane thick
@pytest.mark.parametrize("step", STEPS)
def test_a_step_diffuses(step, count):
    field = np.asarray(STENCIL["make_inputs"](8)[0])
    compiled = compile_on(mesh_of(jax.devices()[:count], x=-1), STEPS[step], (field,), IN_SPECS, OUT_SPECS)
    np.testing.assert_allclose(compiled(field), diffuse_with_numpy(field), atol=1e-6)


@pytest.mark.parametrize("devices", [lambda: jax.devices()[:4], lambda: h100_devices(16)], ids=["cpu", "h100"])
@pytest.mark.parametrize("step", STEPS)
def test_only_two_planes_leave_a_device(step, devices):
    mesh, inputs = mesh_of(devices(), x=-1), jax.eval_shape(lambda: STENCIL["make_inputs"](64))
    found = collectives_of(compile_on(mesh, STEPS[step], inputs, IN_SPECS, OUT_SPECS), mesh)
    assert {c["kind"] for c in found} == {"collective-permute"}
    assert sum(c["sent_bytes"] * c["executions"] for c in found) == 2 * 64 * 64 * 4
    assert all(c["source"].startswith("stencil.py:") for c in found)
