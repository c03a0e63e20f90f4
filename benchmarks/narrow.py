"""A Flax model's AdamW step in bfloat16 is ok on three meshes over five seeds, and wrong with a small error in it.

python benchmarks/narrow.py [SEEDS]
"""

import sys
import tempfile
from pathlib import Path

import jax
from harness import Figure, report

import pipeline

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "workloads" / "nnx_lm"))

from bench import step  # noqa: E402
from lm import train  # noqa: E402

SIZE = 16


@jax.jit
def inputs(seed):
    tokens = jax.random.randint(jax.random.key(seed + 100), (step.C.accum, SIZE, step.C.seq_len + 1), 0, step.C.vocab)
    return train.init(step.C, jax.random.key(seed)), tokens, jax.random.key(seed + 200)


def checked(fn, seed, model, **more):
    layout = {"mesh": {"data": -1, "model": model}, "in_specs": step.IN_SPECS, "out_specs": step.OUT_SPECS}
    return pipeline.check(fn, *inputs(seed), **layout, **more).record


def with_one_wrong_token(state, batch, key):
    return step.fn(state, batch.at[0, 0, -1].set(batch[0, 1, -1] // 2 + 1), key)


def figures(seeds):
    for model in (1, 2, 4):
        records = [checked(step.fn, seed, model) for seed in range(seeds)]
        right = sum(record["status"] == "ok" for record in records)
        coarsest = max(record["check"]["upcast_resolution"] for record in records)
        detail = f"resolution {coarsest:.1g} at worst {' '.join(record['reason'] or '' for record in records)}"
        yield Figure(f"seeds that are ok on {8 // model}x{model}", right, ">=", seeds, detail)
    record = checked(with_one_wrong_token, 0, 2, reference=step.fn)
    yield Figure("wrong with one label of 512 changed", record["status"] == "wrong", ">=", 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)  # the seeds share their programs
        sys.exit(report(figures(int(sys.argv[1]) if sys.argv[1:] else 5)))
