"""A function traced again without its own constraints, and with those that make the compiler follow a layout."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pipeline.layouts import graph
from pipeline.layouts.anatomy import Anatomy, Specs
from pipeline.layouts.factors import Work
from pipeline.layouts.graph import Operation, Path
from pipeline.program.bodies import equations
from pipeline.program.remesh import Remesh
from pipeline.program.replay import bind
from pipeline.program.unshard import Unshard

_FREE = PartitionSpec.UNCONSTRAINED
_TRACED_APART = ("remat2", "scan", "while", "cond")


def run_pinned(anatomy: Anatomy, specs: Specs, leaves: Sequence[jax.Array], mesh: Mesh | AbstractMesh) -> Any:
    """Under `jit`, with the layout's mesh in context."""

    def placed(values: Sequence[jax.Array], like: Sequence[graph.Value]) -> list[jax.Array]:
        shardings = [NamedSharding(mesh, specs.of_value(value)) for value in like]
        return list(jax.lax.with_sharding_constraint(list(values), shardings))

    def run(*inputs: jax.Array) -> list[jax.Array]:
        outputs = _Pins(anatomy, specs).jaxpr(anatomy.program, placed(inputs, anatomy.graph.inputs))
        return placed(outputs, anatomy.destinations)

    if any(each.primitive.name in ("custom_jvp_call", "custom_vjp_call") for each in equations(anatomy.program)):
        guarded = jax.custom_jvp(run)
        guarded.defjvp(_refuse_derivative)
        return jax.tree.unflatten(jax.tree.structure(anatomy.results), guarded(*leaves))
    return jax.tree.unflatten(jax.tree.structure(anatomy.results), run(*leaves))


def _refuse_derivative(*_: Any) -> Any:
    raise TypeError("A layout keeps no custom derivative; take the gradient inside the function, and lay that out.")


def _pinned(values: Sequence[jax.Array], specs: Any) -> list[jax.Array]:
    return [
        jax.lax.with_sharding_constraint(value, spec) if getattr(value, "shape", ()) else value
        for value, spec in zip(values, specs, strict=True)
    ]


class _Pins(Remesh):
    """Pins stand around kernels and loops. Between them the compiler has no choice that matters."""

    def __init__(self, anatomy: Anatomy, specs: Specs) -> None:
        self._graph, self._sites, self._specs = anatomy.graph, anatomy.sites, specs
        self._path: Path = ()
        self._gathered: dict[tuple[graph.Value, PartitionSpec], jax.Array] | None = None  # within a remat's block

    def sharding(self, sharding: NamedSharding) -> None:
        return None

    def aval(self, aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        return Unshard().aval(aval)

    def shard_map(self, eqn: JaxprEqn, inputs: list[jax.Array], **changed: object) -> list[jax.Array]:
        return Remesh().shard_map(eqn, inputs)

    def equation(self, eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        outer = self._path, self._gathered
        self._path = (*self._path, id(eqn))
        if eqn.primitive.name in _TRACED_APART:
            self._gathered = {} if eqn.primitive.name == "remat2" else None
        try:
            return self._with_pins(eqn, inputs)
        finally:
            self._path, self._gathered = outer

    def _with_pins(self, eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        of_value = functools.partial(self._specs.of_value, uneven=_FREE)
        if self._path in self._graph.loops:
            operands, results = self._graph.loops[self._path]
            return _pinned(super().equation(eqn, _pinned(inputs, map(of_value, operands))), map(of_value, results))
        kernels = self._graph.kernels.get(self._path)
        if kernels is None:
            return super().equation(eqn, inputs)
        if kernels[0].name == "fft":
            outputs = self._transform(eqn, kernels, inputs)
        elif kernels[0].rule.work is Work.LOCAL:
            outputs = self._local(functools.partial(bind, eqn), kernels, inputs)
        else:
            specs = self._specs.of_operands(kernels[0], uneven=_FREE)
            outputs = super().equation(eqn, list(map(self._operand, inputs, kernels[0].operands, specs)))
        return _pinned(outputs, map(of_value, kernels[-1].results))

    def _operand(self, given: jax.Array, value: graph.Value, spec: PartitionSpec) -> jax.Array:
        """A remat's block gathers a weight once, to recompute and to go back. Elsewhere it would be held too long."""
        if not self._sites.is_stored[self._sites.of[value]]:
            return _pinned([given], [spec])[0]
        gathered = {} if self._gathered is None else self._gathered
        if (value, spec) not in gathered:
            # Pinned as it is stored first, or the compiler gathers it before its cast to 16 bits.
            stored = _pinned([given], [self._specs.of_value(value, uneven=_FREE)])
            gathered[value, spec] = _pinned(stored, [spec])[0]
        return gathered[value, spec]

    def _local(
        self, kernel: Callable[[list[jax.Array]], list[jax.Array]], stages: Sequence[Operation], inputs: list[jax.Array]
    ) -> list[jax.Array]:
        run: Callable[..., Any] = jax.shard_map(
            lambda *blocks: tuple(kernel(list(blocks))),
            in_specs=tuple(self._specs.of_operands(stages[0])),
            out_specs=tuple(self._specs.of_results(stages[-1])),
            check_vma=False,
        )
        return list(run(*inputs))

    def _transform(self, eqn: JaxprEqn, stages: Sequence[Operation], inputs: list[jax.Array]) -> list[jax.Array]:
        """Neighbouring axes that are transformed under the same split share a call."""
        kind, lengths = eqn.params["fft_type"].name, eqn.params["fft_lengths"]
        order = range(-len(stages), 0) if kind.startswith("I") else range(-1, -len(stages) - 1, -1)
        for _, run in itertools.groupby(zip(order, stages, strict=True), lambda each: self._specs.of_operands(each[1])):
            axes, together = zip(*run, strict=True)
            name = kind.lower() if -1 in axes else kind.lower().replace("r", "")
            options = {"axes": sorted(axes), "s": [lengths[axis] for axis in sorted(axes)]}
            transform = functools.partial(getattr(jnp.fft, f"{name}n"), **options)
            inputs = self._local(functools.partial(_on_each, transform), together, inputs)
        return inputs


def _on_each(fn: Callable[[jax.Array], jax.Array], values: list[jax.Array]) -> list[jax.Array]:
    return list(map(fn, values))
