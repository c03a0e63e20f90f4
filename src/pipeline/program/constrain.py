"""A program on another mesh, with other sharding constraints in place of its own."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from pipeline.program.bodies import Kind, kind_of
from pipeline.program.graph import Address
from pipeline.program.program import Program
from pipeline.program.remesh import Remesh
from pipeline.program.replay import bind
from pipeline.program.unshard import Unshard

_TRACED_APART = (Kind.SCOPE, Kind.SCAN, Kind.WHILE, Kind.COND)


@dataclass(frozen=True)
class Constraint:
    """On what goes into an equation, or a program, and what comes out."""

    operands: Sequence[PartitionSpec | None]  # None is the compiler's choice
    results: Sequence[PartitionSpec | None]
    stored: Mapping[int, PartitionSpec] = field(default_factory=dict)  # the weights among the operands, as they lie


@dataclass(frozen=True)
class PerDevice:
    """The equation runs under a `shard_map`, since the compiler would gather its operands."""

    stages: Sequence[Constraint]  # the specs of that; an FFT has one for each axis
    results: Sequence[PartitionSpec]


def constrain(
    program: Program, mesh: AbstractMesh, around: Constraint, inside: Mapping[Address, Constraint | PerDevice]
) -> Program:
    """A `shard_map` keeps its specs, and so needs the lengths that it was traced for. No custom derivative is kept."""

    def run(*inputs: Array) -> list[Array]:
        results = _Constrain(inside).jaxpr(program.jaxpr, list(map(_placed, inputs, around.operands)))
        return list(map(_placed, results, around.results))

    inputs = tuple(leaf.with_spec(mesh, spec) for leaf, spec in zip(program.inputs, around.operands, strict=True))
    outputs = tuple(replace(leaf, sharding=None) for leaf in program.outputs)
    return replace(program, mesh=mesh, inputs=inputs, outputs=outputs).computing(run)


class _Constrain(Remesh):
    def __init__(self, constraints: Mapping[Address, Constraint | PerDevice]) -> None:
        self._constraints = constraints
        self._address: Address = ()
        # Within a remat's block: each weight, which stays here so that its id does, and its gathered form.
        self._gathered: dict[tuple[int, PartitionSpec], tuple[Array, Array]] | None = None

    def sharding(self, sharding: NamedSharding) -> None:
        return None

    def aval(self, aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        return Unshard().aval(aval)

    def shard_map(self, eqn: JaxprEqn, inputs: list[Array], **changed: object) -> list[Array]:
        return Remesh().shard_map(eqn, inputs)

    def equation(self, eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
        outer = self._address, self._gathered
        self._address = (*self._address, id(eqn))
        constraint = self._constraints.get(self._address)
        if isinstance(constraint, Constraint):
            pairs = enumerate(zip(inputs, constraint.operands, strict=True))
            inputs = [self._operand(value, spec, constraint.stored.get(n)) for n, (value, spec) in pairs]
        if kind_of(eqn) in _TRACED_APART:
            self._gathered = {} if eqn.primitive.name == "remat2" else None
        try:
            if isinstance(constraint, PerDevice):
                results = _per_device(eqn, constraint.stages, inputs)
            else:
                results = super().equation(eqn, inputs)
        finally:
            self._address, self._gathered = outer
        return results if constraint is None else list(map(_constrained, results, constraint.results))

    def _operand(self, value: Array, spec: PartitionSpec | None, stored: PartitionSpec | None) -> Array:
        """A remat's block gathers a weight once, to recompute and to go back. Elsewhere it would be held too long."""
        if stored is None or spec is None:
            return _constrained(value, spec)
        gathered = {} if self._gathered is None else self._gathered
        if (id(value), spec) not in gathered:
            # As it is stored first, or the compiler gathers it before its cast to 16 bits.
            gathered[id(value), spec] = value, _constrained(_constrained(value, stored), spec)
        return gathered[id(value), spec][1]


def _placed(value: Array, spec: PartitionSpec | None) -> Array:
    if spec is None:
        return value
    placed: Array = jax.lax.with_sharding_constraint(value, NamedSharding(jax.sharding.get_abstract_mesh(), spec))
    return placed


def _constrained(value: Array, spec: PartitionSpec | None) -> Array:
    is_array = getattr(value, "shape", ()) and not isinstance(jax.typeof(value), jax.ref.AbstractRef)
    return _placed(value, spec) if is_array else value


def _per_device(eqn: JaxprEqn, stages: Sequence[Constraint], inputs: list[Array]) -> list[Array]:
    if eqn.primitive.name != "fft":
        return _mapped(lambda *shards: bind(eqn, shards), stages, inputs)
    kind, lengths = eqn.params["fft_type"].name, eqn.params["fft_lengths"]
    order = range(-len(stages), 0) if kind.startswith("I") else range(-1, -len(stages) - 1, -1)
    # Neighbouring axes that are transformed under the same sharding share a call.
    for _, run in itertools.groupby(zip(order, stages, strict=True), lambda each: each[1].operands):
        axes, together = zip(*run, strict=True)
        name = kind.lower() if -1 in axes else kind.lower().replace("r", "")
        options = {"axes": sorted(axes), "s": [lengths[axis] for axis in sorted(axes)]}
        inputs = _mapped(functools.partial(getattr(jnp.fft, f"{name}n"), **options), together, inputs)
    return inputs


def _mapped(kernel: Callable[..., object], stages: Sequence[Constraint], inputs: list[Array]) -> list[Array]:
    run: Callable[..., Sequence[Array]] = jax.shard_map(
        lambda *shards: tuple(jax.tree.leaves(kernel(*shards))),
        in_specs=tuple(stages[0].operands),
        out_specs=tuple(stages[-1].results),
        check_vma=False,
    )
    return list(run(*inputs))
