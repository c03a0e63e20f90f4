"""Measure what `pipeline.ops` promises, each against what people write first: `python benchmarks/ops.py`.

Runs on 4 CPU devices, needs about 6 GB of memory and two idle cores, and exits 1 if a target is missed.
"""

import functools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import ratio, report
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline
from pipeline import ops
from pipeline.hlo.collectives import read_collectives
from pipeline.results.records import sent_bytes
from pipeline.wording import format_bytes

COLUMNS = 64
ROWS_PER_MB = 2**20 // (4 * COLUMNS)
FLAT = 1.5  # a time is flat if it grows by less than this while the data grows tenfold or more
ROUNDS, BLOCK_S = 11, 0.1


def median_times(*calls):
    """The calls take turns in short blocks, so that drift hits all alike and none runs on a cold cache."""
    samples = [[] for _ in calls]
    for call in calls:
        jax.block_until_ready(call())
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            end = time.perf_counter() + BLOCK_S
            while (start := time.perf_counter()) < end:
                jax.block_until_ready(call())
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def table(rows, sharding, first=0):
    """Distinct rows, made without the temporaries of a random generator."""

    def make():
        return jnp.broadcast_to(first + jnp.arange(rows, dtype=jnp.float32)[:, None], (rows, COLUMNS))

    return jax.jit(make, out_shardings=sharding)()


def sent(compiled, sharding):
    collectives = read_collectives(compiled.as_text(), sharding.mesh.shape, lambda path: True)
    return sum(collective["sent_bytes"] * collective["executions"] for collective in collectives)


def updates(split, replicated):
    new_rows = table(1024, replicated, first=-1024)

    def repeated(write, megabytes):
        x = table(megabytes * ROWS_PER_MB, split)
        start = jax.device_put(np.int32(len(x) // 2 - 512), replicated)
        jitted = jax.jit(write, donate_argnums=0, out_shardings=split)
        memory = jitted.lower(x, new_rows, start).compile().memory_analysis()

        def call():
            nonlocal x
            x = jitted(x, new_rows, start)
            return x

        return call, memory.temp_size_in_bytes

    naive, _ = repeated(lambda x, v, start: jax.lax.dynamic_update_slice_in_dim(x, v, start, 0), 256)
    writers = {
        "update_slice": lambda x, v, start: ops.update_slice(x, v, start, sharding=split),
        "at": lambda x, v, _: ops.at(x, split)[len(x) // 2 - 512 : len(x) // 2 + 512].set(v),
    }
    for name, write in writers.items():
        (ours, temporaries), (larger, _) = repeated(write, 256), repeated(write, 2560)
        naive_s, ours_s, larger_s = median_times(naive, ours, larger)
        yield ratio(f"{name}: speed-up over dynamic_update_slice", naive_s, ours_s, ">=", 500)
        yield ratio(f"{name}: temporaries / array", temporaries, 256 * 2**20, "<", 0.01, format_bytes)
        yield ratio(f"{name}: time at 2,560 MB / at 256 MB", larger_s, ours_s, "<", FLAT)
        del ours, larger


def assemble(split, _replicated):
    small, large = (
        [shard.data for shard in table(4 * megabytes * ROWS_PER_MB, split).addressable_shards] for megabytes in (1, 256)
    )
    times = median_times(lambda: ops.assemble(large), lambda: ops.assemble(small))
    yield ratio("assemble: time at 256 MB a piece / at 1 MB", *times, "<", FLAT)


def concatenate(split, _replicated):
    parts = [table(64 * ROWS_PER_MB, split, first) for first in (0, 64 * ROWS_PER_MB)]
    naive, ours = (
        jax.jit(join, out_shardings=split).lower(parts).compile()
        for join in (jnp.concatenate, lambda parts: ops.concatenate(parts, sharding=split))
    )
    times = median_times(lambda: naive(parts), lambda: ours(parts))
    yield ratio("concatenate: speed-up over jnp.concatenate", *times, ">=", 1.3)
    yield ratio(
        "concatenate: bytes sent / jnp.concatenate's", sent(ours, split), sent(naive, split), "<", 1, format_bytes
    )


def along_split_axes(split, _replicated):
    operations = {
        "cumsum": (jnp.cumsum, ops.cumsum, {"axis": 0}),
        "top_k": (jax.lax.top_k, ops.top_k, {"k": 8, "axis": 0}),
        "fftn": (jnp.fft.fftn, ops.fftn, {}),
    }
    short, long = (jnp.sin(table(megabytes * ROWS_PER_MB, split)) for megabytes in (1, 16))
    for name, (plain, operation, options) in operations.items():
        naive = jax.jit(functools.partial(plain, **options))
        jitted = jax.jit(functools.partial(operation, **options, sharding=split))
        ours, smaller = jitted.lower(long).compile(), jitted.lower(short).compile()
        timed = short if name == "cumsum" else long  # on a split axis, JAX's takes quadratic time on CPU
        times = median_times(functools.partial(naive, timed), functools.partial(jitted, timed))
        yield ratio(f"{name}: speed-up over JAX's", *times, ">=", 1)
        memory = ours.memory_analysis()
        shard_bytes = max(memory.argument_size_in_bytes, memory.output_size_in_bytes)
        yield ratio(f"{name}: temporaries / a shard", memory.temp_size_in_bytes, shard_bytes, "<", 4, format_bytes)
        if name != "fftn":
            growth = sent(ours, split), sent(smaller, split)
            yield ratio(f"{name}: bytes sent at 16 MB / at 1 MB", *growth, "<", 1.001, format_bytes)


def stencil(_split, _replicated):
    def laplacian(p):
        return p[:-2, 1:-1, 1:-1] + p[2:, 1:-1, 1:-1] + p[1:-1, :-2, 1:-1] + p[1:-1, 2:, 1:-1] - 4 * p[1:-1, 1:-1, 1:-1]

    field = jax.ShapeDtypeStruct((1024,) * 3, jnp.float32)
    naive, ours = (
        pipeline.plan(step, field, devices=64, target="h100", in_specs=(P("x"),)).record
        for step in (lambda u: laplacian(jnp.pad(u, 1)), lambda u: ops.stencil(laplacian, u, width=1, sharding=P("x")))
    )
    times = (record["predicted"]["time_s"] for record in (naive, ours))
    yield ratio("stencil: predicted speed-up over jnp.pad on 64 H100s", *times, ">=", 10)
    yield ratio("stencil: bytes sent / two planes", sent_bytes(ours), 2 * 4 * 1024**2, "<", 1.001, format_bytes)


def shard(split, replicated):
    even, padded = table(64 * ROWS_PER_MB, split), ops.shard(table(64 * ROWS_PER_MB + 1, replicated), split)
    mean = jax.jit(lambda x: x.mean())
    times = median_times(lambda: mean(padded), lambda: mean(even))
    yield ratio("shard: time of mean / an even array's", *times, "<", 1.3)


def map_(_split, _replicated):
    def relax(item):
        state, steps = item
        return jax.lax.fori_loop(0, steps, lambda _, state: state + 0.002 * jnp.cos(state), state)

    # Narrow items wait on each step's result. Wide ones would saturate a core that two hardware threads may share.
    items = np.random.default_rng(0).standard_normal((100, 8), np.float32), np.where(np.arange(100) < 20, 500_000, 500)

    def scheduled(schedule):
        return lambda: ops.map(relax, items, devices=jax.devices()[:2], schedule=schedule, chunk_size=1)

    times = median_times(scheduled("static"), scheduled("queue"))
    yield ratio("map: speed-up of the queue over static", *times, ">=", 1.5)


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = Mesh(np.array(jax.devices()), ("x",))
    shardings = NamedSharding(mesh, P("x")), NamedSharding(mesh, P())
    benchmarks = updates, assemble, concatenate, along_split_axes, stencil, shard, map_
    return report(figure for each in benchmarks for figure in each(*shardings))


if __name__ == "__main__":
    sys.exit(main())
