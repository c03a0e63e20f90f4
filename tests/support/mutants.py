"""A seed's right sharded program and one mutant of it, and what `pipeline.check` says of each.

Whether the mutant changes the function is decided by JAX alone, in float64. It needs 8 devices.
"""

import math
import random
import runpy
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

import pipeline
from support.generated.mutations import Mutation, lines_at_fault, mutations
from support.generated.networks import network
from support.generated.stencils import stencil
from support.generated.text import unmarked

KINDS = ("data", "tensor", "sequence", "expert", "pipeline", "stencil")
_ROUNDING = 1e-9  # in float64, as a part of a leaf's largest value
_SCALES = ((1, 1), (0.3, 0.3), (3, 3), (30, 30), (1, 1000))  # of the state, and of the batch: a clip must trigger
_REFUSALS = (TypeError, ValueError, NameError, IndexError, NotImplementedError)  # of a program that JAX refuses


@dataclass(frozen=True)
class Sample:
    seed: int
    kind: str
    dtype: str
    fresh: bool  # zero biases and moments at step 0, or a field at rest
    mesh: dict[str, int]
    right: str  # the text of a workload
    mutation: Mutation
    changes_function: bool
    has_reference: bool  # half do, and every mutant that is as wrong on one device, which nothing else can show

    @property
    def mutant(self):
        return self.mutation.applied_to(self.right)

    @property
    def lines(self):
        """Those that count as the right line."""
        return lines_at_fault(self.mutant, self.mutation.line)


def sample(seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    dtype, fresh = rng.choice(["float32", "bfloat16"]), rng.random() < 0.5
    marked, mesh = (stencil if kind == "stencil" else network)(rng, kind, dtype, fresh)
    right, has_reference = unmarked(marked), rng.random() < 0.5
    truth = in_float64(right)
    by_kind = {}
    for mutation in mutations(marked, mesh):
        by_kind.setdefault(mutation.kind, []).append(mutation)
    while True:
        left = rng.choice([group for group in by_kind.values() if group])
        mutation = left.pop(rng.randrange(len(left)))
        try:
            results = in_float64(mutation.applied_to(right))
        except _REFUSALS:
            continue
        changes = not agree(results, truth)
        if changes and not has_reference:
            has_reference = _is_the_same_on_one_device(mutation.applied_to(right), results)
        return Sample(seed, kind, dtype, fresh, mesh, right, mutation, changes, has_reference)


def in_float64(text, name="fn", *, one_device=False):
    """The leaves of its results, on trained states of several sizes."""
    text = text.replace("jnp.bfloat16", "jnp.float64").replace("jnp.float32", "jnp.float64")
    if one_device:
        text = text.replace("\nCOMPUTE,", "\nMESH = dict.fromkeys(MESH, 1)\nCOMPUTE,")
    with jax.enable_x64():
        exec(text, workload := {})
        sizes = [*workload["MESH"].values()]
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: math.prod(sizes)], sizes), tuple(workload["MESH"]))
        run, leaves = jax.jit(workload[name], compiler_options={"xla_backend_optimization_level": 0}), []
        for seed, scales in enumerate(_SCALES):
            *state, last = workload["make_inputs"](None, seed, fresh=False)
            inputs = [*_scaled(state, scales[0]), _scaled(last, scales[1])]
            with jax.set_mesh(mesh):
                leaves += map(np.asarray, jax.tree.leaves(run(*inputs)))
    return leaves


def _scaled(tree, scale):
    return jax.tree.map(lambda x: x * scale if x.dtype.kind == "f" else x, tree)


def agree(ours, theirs):
    def close(one, other):
        size = np.abs(other[np.isfinite(other)]).max(initial=1e-3)
        return one.shape == other.shape and np.allclose(one, other, 0, _ROUNDING * size, equal_nan=True)

    return all(map(close, ours, theirs))


def checked(text, path: Path, *, has_reference):
    """The record that `pipeline.check` gives, with default settings."""
    path.write_text(text)
    workload = runpy.run_path(str(path))
    return pipeline.check(
        workload["fn"],
        *workload["make_inputs"](None),
        mesh=workload["MESH"],
        in_specs=workload["IN_SPECS"],
        reference=workload["reference"] if has_reference else None,
    ).record


def line_named(record):
    """The one line that the finding sends the user to: that of its first edit, or else its own."""
    sources = [edit["source"] for edit in _edits(record)]
    sources += [finding["source"] for finding in record["findings"] if finding["code"] == "wrong_result"]
    return _number(sources[0]) if sources and sources[0] else None


def edit_holds(sample, record):
    """Whether the mutant, edited as the finding says, runs and is the right function. None without an edit."""
    lines = sample.mutant.splitlines()
    for edit in _edits(record):
        number = _number(edit["source"]) - 1
        lines[number] = lines[number].replace(edit["old"], edit["new"], 1)
    try:
        return agree(in_float64("\n".join(lines)), in_float64(sample.right)) if _edits(record) else None
    except _REFUSALS:
        return False


def _edits(record):
    return [edit for fault in record["location"]["faults"] for edit in fault["edits"]] if record["location"] else []


def _number(source):
    return int(source.rpartition(":")[2])


def _is_the_same_on_one_device(text, results):
    try:
        return agree(results, in_float64(text, one_device=True))
    except _REFUSALS:  # it does not run there
        return True
