"""Faults that exist only in low precision, and rounding that a GPU adds."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.interpreters import mlir
from jax.extend import core

import pipeline
from pipeline.frontends.library import calls
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.program import upcast
from pipeline.runtime.process_group import ProcessGroup
from support.command import write
from support.in_process import opened
from support.sharded import COLUMNS, MESH, ROWS, WHOLE, checked, normal

BF16 = jnp.bfloat16


def greedy(packed):
    def decode(x, w):
        logits = x @ w
        ids = jnp.argmax(logits, 1) + lax.axis_index("x") * logits.shape[1]
        best, ids = lax.all_gather((logits.max(1), ids.astype(packed)), "x")
        return jnp.take_along_axis(ids, jnp.argmax(best, 0)[None], 0)[0].astype("i4")

    return decode


def gradient(w, x):
    return jax.grad(lambda w: jnp.tanh(x @ w.astype(BF16)).astype("f").mean())(w)


def updating(kept):
    def step(w, x):
        whole = lax.all_gather(w.astype(BF16), "x", tiled=True)
        mean = lax.psum_scatter(gradient(whole, x), "x", tiled=True) / lax.axis_size("x")
        return (w.astype(kept) - mean * 2**-7).astype("f")

    return step


def accumulating(dtype):
    return lambda x: lax.psum(lax.scan(lambda c, r: (c + r, None), jnp.zeros(8, dtype), x)[0].astype("f"), "x")


def in_fp8(x, scale):
    return (x * scale).astype(jnp.float8_e4m3fn).astype("f") / scale


def scaled(most):
    return lambda x: in_fp8(x, most / lax.pmax(jnp.abs(x).max(), "x"))


CASES = {
    "ids": (
        (greedy("f"), greedy(BF16), lambda x, w: jnp.argmax(x @ w, 1)),
        (WHOLE, (normal(64, 32).astype(BF16), WHOLE), (normal(32, 2048).astype(BF16), COLUMNS)),
    ),
    "master weights": (
        (updating("f"), updating(BF16), lambda w, x: w - 2**-7 * gradient(w, x)),
        (ROWS, (normal(32, 32) / 5, ROWS), (normal(64, 32).astype(BF16), ROWS)),
    ),
    "accumulator": (
        (accumulating("f"), accumulating(BF16), lambda x: x.astype("f").sum(0)),
        (WHOLE, ((np.abs(normal(1600, 8)) / 5 + 1).astype(BF16), ROWS)),
    ),
    "fp8 scale": (
        (scaled(448), scaled(1 / 128), lambda x: in_fp8(x, 256 / jnp.abs(x).max())),
        (ROWS, (normal(64, 32) / 50, ROWS)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_that_upcasting_hides_is_wrong(name):
    (*bodies, reference), rest = CASES[name]
    assert [checked(body, *rest, reference=reference)["status"] for body in bodies] == ["ok", "wrong"]


def test_the_resolution_holds_for_the_program_as_it_is_written():
    body, (x, _) = accumulating(BF16), CASES["accumulator"][1][1]
    check = checked(body, WHOLE, (x, ROWS))["check"]
    results = []
    for mesh in (MESH, jax.sharding.Mesh(MESH.devices[:1], "x")):
        results.append(np.asarray(jax.shard_map(body, mesh=mesh, in_specs=ROWS, out_specs=WHOLE, check_vma=False)(x)))
    assert check["upcast_resolution"] < 1e-4 < np.abs(results[0] - results[1]).max() / results[1].max()
    assert np.abs(results[0] - results[1]).max() <= check["resolution"] * results[1].max()


def test_whole_numbers_have_rounding_noise_too():
    def slabs(x):
        return jnp.fft.fft(lax.all_to_all(jnp.fft.fft(x, axis=1), "x", 1, 0, tiled=True), axis=0)

    pixels = np.random.default_rng(0).integers(0, 256, (64, 64)).astype("f")
    assert checked(slabs, COLUMNS, (pixels, ROWS), reference=lambda x: jnp.fft.fft2(x.T).T)["status"] == "ok"


def forget():
    jax.clear_caches()
    upcast.has_tf32.cache_clear()


@pytest.fixture
def tf32(monkeypatch):
    """As a GPU multiplies by default: with rounded operands, unless one of them is a vector."""
    rules = mlir._platform_specific_lowerings["cpu"]
    usual = rules[lax.dot_general_p]

    def rounded(a, b, **params):
        used = [{*summed, *batched} for summed, batched in zip(*params["dimension_numbers"], strict=True)]
        free = [
            math.prod(n for i, n in enumerate(x.shape) if i not in own) for x, own in zip((a, b), used, strict=True)
        ]
        a, b = (lax.reduce_precision(x, 8, 10) if min(free) > 1 else x for x in (a, b))
        return lax.dot_general_p.bind(a, b, **params | {"precision": upcast.EXACT})

    def rule(context, *operands, **params):
        lowering = usual.rule if params["precision"] == upcast.EXACT else mlir.lower_fun(rounded, False)
        return lowering(context, *operands, **params)

    monkeypatch.setitem(rules, lax.dot_general_p, usual)
    mlir.register_lowering(lax.dot_general_p, rule, platform="cpu")
    forget()
    yield
    forget()


@pytest.mark.usefixtures("tf32")
def test_tf32_is_rounding_that_hides_no_fault():
    w = normal(256, 256), WHOLE
    right = checked(jnp.matmul, ROWS, (normal(4, 256), ROWS), w)
    assert (right["status"], right["check"]["widened_from"]) == ("ok", ["tf32"])
    assert right["check"]["upcast_resolution"] < 2e-5 < right["check"]["resolution"]
    off = checked(lambda x, w: x @ w * 1.00005, ROWS, (normal(64, 256), ROWS), w, reference=jnp.matmul)
    assert off["status"] == "wrong"


def test_a_vendors_kernel_keeps_its_type_when_the_rest_is_upcast():
    kernel = core.Primitive("vendors_kernel")
    kernel.def_abstract_eval(lambda x: x)
    lowerings = {np.dtype(BF16): mlir.lower_fun(jnp.tanh, False)}
    mlir.register_lowering(kernel, lambda context, x: lowerings[context.avals_in[0].dtype](context, x))
    result = pipeline.check(lambda x: kernel.bind(x).sum(0), normal(16, 8).astype(BF16), mesh=MESH, in_specs=ROWS)
    assert (result.status, result.record["check"]["widened_from"]) == ("ok", ["bfloat16"])


CANCELLING = """
import jax

def make_inputs(size):
    return (jax.random.normal(jax.random.key(0), (size, 8)) + 100,)

def fn(x):
    return (x - x.mean(0)).mean(0)
"""


@pytest.mark.parametrize(("most_rows", "status"), [(0, "unchecked"), (2048, "ok")])
def test_a_probe_that_runs_out_of_memory_accuses_nobody(most_rows, status, tmp_path, monkeypatch):
    arguments = ReferenceOutputs.arguments

    def limited(self, run, perturb_from=None, salt=0, units=1):
        if perturb_from and units == 1 and run.executable.inputs.size > most_rows:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return arguments(self, run, perturb_from, salt, units)

    monkeypatch.setattr(ReferenceOutputs, "arguments", limited)
    with opened(write(tmp_path / "w.py", CANCELLING), tmp_path / "copies") as measure:
        record = measure(4096)["jit"]
    assert (record["status"], record["check"]["size"] < 4096) == (status, True)


def test_what_the_caller_holds_on_a_gpu_is_no_room():
    class Gpu:
        platform, device_kind, process_index = "gpu", "H100", 0

        def __init__(self, used):
            self.memory_stats = lambda: {"bytes_limit": 100, "bytes_in_use": used}

    site = calls._site_at_hand([Gpu(10), Gpu(70)], ProcessGroup())
    assert (site.limit_bytes, site.room_bytes()) == (100, 30)
