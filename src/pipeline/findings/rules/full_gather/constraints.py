"""Edits to the sharding constraints inside a function, which are tried on a replay of it."""

import ast
import collections
import math
from collections.abc import Callable, Iterator, Mapping

import jax
from jax.extend import core

from pipeline.findings.diagnosis import Fix
from pipeline.findings.fixes.calls import call_of
from pipeline.findings.fixes.spelling import as_spec, spelt
from pipeline.findings.reading import Reading
from pipeline.findings.rules.full_gather.operands import layout_before
from pipeline.hlo.purposes import Purpose
from pipeline.hlo.signature import ShardedAxes, layout_of
from pipeline.program.equations import CONSTRAINTS, Equation, is_backward, shape_of
from pipeline.program.replay import Replay, bind
from pipeline.results.records import Edit

_FUNCTIONS = ("with_sharding_constraint", "reshard")
_FUNCTION_OF: dict[str, Callable[..., jax.Array]] = {
    "sharding_constraint": jax.lax.with_sharding_constraint,
    "reshard": jax.sharding.reshard,
}
_MOST_LAYOUTS = 2000  # on the way from one to another


class _Rewriting(Replay):
    def __init__(self, rewrite: Callable[[core.JaxprEqn, list[jax.Array]], jax.Array | None]) -> None:
        self._rewrite = rewrite

    def primitive(self, eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        result = self._rewrite(eqn, inputs)
        return bind(eqn, inputs) if result is None else [result]


def for_gather(reading: Reading, purpose: Purpose, use: str | None) -> Iterator[Fix]:
    constraint = reading.constraints.get(purpose.value)
    if use == "batch":
        yield from _constraining_matmuls(reading, purpose)
    elif constraint and use == "split_again":
        yield from _in_stages(reading, purpose, constraint)
    elif constraint:
        yield from _removed(reading, constraint)


def each_removed(reading: Reading, purpose: Purpose) -> Iterator[Fix]:
    """The constraints on arrays of the size that a collective moves."""
    ways = reading.purposes.ways(purpose.value.varies)
    moved = ways * sum(value.elements for value in reading.purposes.flow.of_collective[purpose.value.instruction])
    for constraint in reading.equations.named(*CONSTRAINTS):
        if math.prod(constraint.shape) == moved and not constraint.is_backward:
            yield from _removed(reading, constraint)


def _removed(reading: Reading, constraint: Equation) -> Iterator[Fix]:
    if call := call_of(constraint, *_FUNCTIONS):
        operand = call.arguments[0]
        text = f"({call.text(operand)})" if isinstance(operand, ast.BinOp | ast.IfExp) else call.text(operand)
        yield _replayed(reading, "no_constraint", call.replaced(text), constraint, lambda _, inputs: inputs[0])


def _replayed(
    reading: Reading,
    kind: str,
    edit: Edit,
    at: Equation | None,
    rewrite: Callable[[core.JaxprEqn, list[jax.Array]], jax.Array | None],
) -> Fix:
    def rewritten(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> jax.Array | None:
        is_meant = at is None or (eqn.primitive.name == at.name and reading.equations.span_of(eqn) == at.span)
        return rewrite(eqn, inputs) if is_meant else None

    return Fix(kind, [edit], _Rewriting(rewritten).apply)


def _in_stages(reading: Reading, purpose: Purpose, constraint: Equation) -> Iterator[Fix]:
    shape, call = constraint.shape, call_of(constraint, *_FUNCTIONS)
    goal = layout_of(constraint.eqn.params[CONSTRAINTS[constraint.name]].spec, len(shape), reading.mesh_shape)
    start = layout_before(reading, purpose, shape)
    stages = [as_spec(layout) for layout in _way(start, goal, shape, reading.mesh_shape)] if start else []
    if not stages:
        return
    function = ast.unparse(call.node.func) if call else "jax.lax.with_sharding_constraint"
    given = call.arguments[1] if call and len(call.arguments) > 1 else None
    named = given if isinstance(given, ast.Call) and ast.unparse(given.func).endswith("NamedSharding") else None
    text = (call and call.argument(0)) or "x"
    for stage in map(spelt, stages):
        sharding = (
            f"{ast.unparse(named.func)}({ast.unparse(named.args[0])}, {stage})" if named and named.args else stage
        )
        text = f"{function}({text}, {sharding})"
    edit = Edit(source=constraint.source, old=None, new=f"x = {text}")

    def in_stages(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> jax.Array:
        constrain = _FUNCTION_OF[constraint.name]
        array, specs = inputs[0], [*stages, as_spec(goal)]
        for spec in reversed(specs) if is_backward(eqn) else specs:
            array = constrain(array, spec)
        return array

    if call:
        edit = call.replaced(call.with_argument(call.arguments[0], text))
    yield _replayed(reading, "stages", edit, constraint, in_stages)


def _way(
    start: ShardedAxes, goal: ShardedAxes, shape: tuple[int, ...], mesh_shape: Mapping[str, int]
) -> list[ShardedAxes]:
    """The fewest layouts in between such that each step is one all-to-all, or shards or gathers along one mesh axis."""
    before, after = ({axis for axes in layout for axis in axes} for layout in (start, goal))
    ways, queue = {start: list[ShardedAxes]()}, collections.deque([start])
    while queue and goal not in ways and len(ways) < _MOST_LAYOUTS:
        layout = queue.popleft()
        lifted = [(axes[-1], _changed(layout, n, axes[:-1])) for n, axes in enumerate(layout) if axes]
        lifted += [(axis, layout) for axis in sorted(after - before) if all(axis not in axes for axes in layout)]
        for axis, rest in lifted:
            placed = [_changed(rest, n, (*axes, axis)) for n, axes in enumerate(rest)] if axis in after else [rest]
            for step in placed:
                parts = (math.prod(mesh_shape[name] for name in axes) for axes in step)
                if step not in ways and all(length % count == 0 for length, count in zip(shape, parts, strict=True)):
                    ways[step] = [*ways[layout], step]
                    queue.append(step)
    return ways.get(goal, [])[:-1]


def _changed(layout: ShardedAxes, dimension: int, axes: tuple[str, ...]) -> ShardedAxes:
    return (*layout[:dimension], axes, *layout[dimension + 1 :])


def _constraining_matmuls(reading: Reading, purpose: Purpose) -> Iterator[Fix]:
    across = set(reading.purposes.names(purpose.value.across))
    data = reading.purposes.roles.among(reading.purposes.roles.data)
    batches = {(n, axes) for a in data for n, axes in zip(a.shape, a.layout, strict=True) if across & set(axes)}
    for rows, axes in sorted(batches, reverse=True)[:2]:
        spec = as_spec((axes,))

        def on_matmuls(
            eqn: core.JaxprEqn, inputs: list[jax.Array], rows: int = rows, spec: jax.P = spec
        ) -> jax.Array | None:
            if eqn.primitive.name != "dot_general" or shape_of(eqn.outvars[0])[:1] != (rows,):
                return None
            constrained: jax.Array = jax.lax.with_sharding_constraint(bind(eqn, inputs)[0], spec)
            return constrained

        edit = Edit(source=None, old=None, new=f"x = jax.lax.with_sharding_constraint(x, {spelt(spec)})")
        yield _replayed(reading, "pin", edit, None, on_matmuls)


def padded(reading: Reading, purpose: Purpose) -> Iterator[Fix]:
    """A constraint that the devices do not divide is followed inside the program, but cannot be for an output."""
    for equation in reading.equations.named("sharding_constraint"):
        spec, call = getattr(equation.eqn.params["sharding"], "spec", None), call_of(equation, *_FUNCTIONS)
        if (
            spec is None
            or call is None
            or not purpose.taking
            or purpose.taking.gathered.dimensions != [*equation.shape]
        ):
            continue
        layout = layout_of(spec, len(equation.shape), reading.mesh_shape)
        parts = (math.prod(reading.mesh_shape[axis] for axis in axes) for axes in layout)
        if any(length % count for length, count in zip(equation.shape, parts, strict=True)):
            yield Fix("padded", [call.replaced(f"ops.shard({call.argument(0)}, {spelt(spec)})")])
