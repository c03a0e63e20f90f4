"""The promises about communication and memory, read from the compiled program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from ops.drawing import mesh_of

from pipeline import ops
from pipeline.hlo.collectives import read_collectives
from pipeline.program.offline import COMPILER_OPTIONS
from support.h100 import h100_devices


class Target:
    def __init__(self, platform):
        self.platform = platform
        self.devices = h100_devices(4) if platform == "h100" else jax.devices()[:4]

    def sharding(self, spec, shape=(4,), kind=AxisType.Auto):
        return NamedSharding(mesh_of(*shape, kind=kind, devices=self.devices), spec)

    def compile(self, fn, *structs, **options):
        """The program and its collectives."""
        traced = jax.jit(fn, **options).trace(*structs)
        if self.platform == "h100":
            compiled = traced.lower(lowering_platforms=("cuda",)).compile(COMPILER_OPTIONS)
        else:
            compiled = traced.lower().compile()
        return compiled, read_collectives(compiled.as_text(), structs[0].sharding.mesh.shape, lambda path: True)


@pytest.fixture(params=["cpu", "h100"])
def target(request):
    return Target(request.param)


def struct(shape, sharding, spec=None, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding if spec is None else sharding.update(spec=spec))


def sent(collectives):
    return sum(collective["sent_bytes"] * collective["executions"] for collective in collectives)


UPDATES = {
    "slice": lambda x, v, i, s: ops.at(x, s)[2000:2016].set(v),
    "steps": lambda x, v, i, s: ops.at(x, s)[-1::-256].add(v),
    "columns": lambda x, v, i, s: ops.at(x, s)[:, i].set(v.T),
    "points": lambda x, v, i, s: ops.at(x, s)[i, i].add(v[:, 0]),
    "traced_start": lambda x, v, i, s: ops.update_slice(x, v, i[0], sharding=s),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize(
    "layout", [(P("x"), (4,), AxisType.Auto), (P("y", "x"), (2, 2), AxisType.Explicit)], ids=["rows", "tiles"]
)
def test_a_replicated_update_is_written_in_place_with_no_collective(target, name, layout):
    sharding = target.sharding(*layout)
    x, v, i = struct((4096, 4096), sharding), struct((16, 4096), sharding, P()), struct((16,), sharding, P(), np.int32)
    compiled, collectives = target.compile(lambda *a: UPDATES[name](*a, sharding), x, v, i, donate_argnums=0)
    assert collectives == []
    assert compiled.output_shardings.is_equivalent_to(sharding, 2)
    assert compiled.memory_analysis().alias_size_in_bytes == 4 * x.size // 4
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * 4 * x.size


def test_a_sharded_update_travels_and_x_does_not(target):
    sharding = target.sharding(P("x"))
    x, v = struct((4096, 64), sharding), struct((16, 64), sharding)
    _, collectives = target.compile(lambda x, v: ops.at(x, sharding)[1020:1036].set(v), x, v)
    assert 0 < sent(collectives) <= 4 * v.size


def test_an_update_split_like_x_stays_where_it_is(target):
    sharding = target.sharding(P("x"))
    x, v = struct((4096, 64), sharding), struct((4096, 2), sharding)
    assert target.compile(lambda x, v: ops.at(x, sharding)[:, 3:5].set(v), x, v)[1] == []


def test_a_start_for_each_row_writes_in_place_with_no_collective(target):
    sharding = target.sharding(P("x", None, "y"), (2, 2))
    cache, new = (struct((8, length, 4, 64), sharding) for length in (4096, 8))
    compiled, collectives = target.compile(
        lambda *given: ops.update_slice(*given, axis=1, sharding=sharding),
        *(cache, new, struct((8,), sharding, P("x"), np.int32)),
        donate_argnums=0,
    )
    assert collectives == []
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * 4 * cache.size


@pytest.mark.parametrize("mode", ["constant", "wrap", "reflect"])
def test_a_stencil_sends_its_halo_with_the_corners_and_nothing_else(target, mode):
    x = struct((256, 128, 8), target.sharding(P("x", "y"), (2, 2)))
    options = {"width": 2, "mode": mode, "sharding": x.sharding}
    _, collectives = target.compile(lambda x: ops.stencil(lambda p: p[4:, 4:, 4:] + p[:-4, :-4, :-4], x, **options), x)
    assert {collective["kind"] for collective in collectives} == {"collective-permute"}
    assert 0 < sent(collectives) <= 4 * 8 * (132 * 68 - 128 * 64)


@pytest.mark.parametrize("lengths", [(1024, 1024), (1024, 256, 12)])
def test_concatenate_sends_at_most_one_block_and_less_than_jnp(target, lengths):
    sharding = target.sharding(P("x"))
    parts = [struct((n, 64), sharding) for n in lengths]
    _, ours = target.compile(lambda *parts: ops.concatenate(parts, sharding=sharding), *parts)
    _, theirs = target.compile(lambda *parts: jnp.concatenate(parts), *parts, out_shardings=sharding)
    assert {collective["kind"] for collective in ours} == {"collective-permute"}
    assert sent(ours) <= 4 * 64 * sum(lengths) // 4
    assert sent(ours) < sent(theirs)


def test_concatenate_along_an_unsplit_axis_sends_nothing(target):
    part = struct((64, 8), target.sharding(P("x")))
    assert target.compile(lambda *parts: ops.concatenate(parts, axis=1, sharding=part.sharding), part, part)[1] == []


@pytest.mark.parametrize("kind", ["mean", "max"])
def test_a_padded_reduction_sends_only_partial_results(target, kind):
    sharding = target.sharding(P("x"))
    x = struct((4097, 64), sharding, P())
    _, collectives = target.compile(lambda x: getattr(ops.shard(x, sharding), kind)(), x)
    assert [collective["result_bytes"] <= 4 * 4 for collective in collectives] == [True]


@pytest.mark.parametrize(("count", "kinds"), [(100, []), (101, ["all-gather"])])
def test_a_static_map_sends_only_results_that_cannot_stay_split(target, count, kinds):
    xs = struct((count, 64), target.sharding(P()))
    _, collectives = target.compile(lambda items: ops.map(jnp.sum, items, devices=xs.sharding.mesh), xs)
    assert [collective["kind"] for collective in collectives] == kinds
    assert sent(collectives) < 4 * count


@pytest.mark.parametrize(
    "operation",
    [lambda x, s: ops.cumsum(x, 1, sharding=s), lambda x, s: ops.top_k(x, 4, sharding=s)],
    ids=["cumsum", "top_k"],
)
def test_bytes_sent_do_not_grow_with_the_split_axis(target, operation):
    sharding = target.sharding(P(None, "x"))
    (_, short), (compiled, long) = (
        target.compile(lambda x: operation(x, sharding), struct((8, length), sharding)) for length in (2**6, 2**18)
    )
    assert 0 < sent(short) == sent(long)
    assert compiled.memory_analysis().temp_size_in_bytes < 4.1 * compiled.memory_analysis().argument_size_in_bytes


@pytest.mark.parametrize(
    ("shape", "spec", "axes", "exchanges"),
    [
        ((64, 64, 64), P("x", "y"), None, 4),
        ((2**18,), P(("x", "y")), None, 3),
        ((512, 512), P(("x", "y")), [1], 0),
    ],
    ids=["pencils", "one_signal", "whole_rows"],
)
def test_a_transform_exchanges_shards_and_gathers_nothing(target, shape, spec, axes, exchanges):
    x = struct(shape, target.sharding(spec, (2, 2)), dtype=np.complex64)
    compiled, collectives = target.compile(lambda a: ops.fftn(a, axes=axes, sharding=x.sharding), x)
    shard = compiled.memory_analysis().argument_size_in_bytes
    assert [(each["kind"], each["result_bytes"]) for each in collectives] == [("all-to-all", shard)] * exchanges
    assert compiled.memory_analysis().temp_size_in_bytes < 3.1 * shard
