"""A function traced at its inputs' shapes, with all that a layout needs to know of it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from pipeline import private_jax
from pipeline.failures import ContractError
from pipeline.frontends.functions import leaf_names
from pipeline.frontends.statics import hide_in_models, taking_hidden
from pipeline.layouts.classes import Classes, dimensions
from pipeline.layouts.graph import Operation, Value, read_graph
from pipeline.layouts.roles import state
from pipeline.layouts.sites import Axes, Sites, Splits
from pipeline.program.meshes import replacing_mesh
from pipeline.program.settings import settings_kept
from pipeline.wording import counted


class Anatomy:
    def __init__(
        self, fn: Callable[..., Any], shapes: tuple[Any, ...], own_mesh: AbstractMesh, donate: Sequence[int]
    ) -> None:
        """`own_mesh` has the axes that the function's own constraints and shard_maps name."""
        self.program, self.results = _traced(taking_hidden(fn), shapes, own_mesh)
        self.paths = leaf_names(shapes, fn)
        self.graph = read_graph(self.program)
        self.classes = Classes(self.graph, self.paths)
        self.sites = Sites(self.graph, self.classes)
        self.state = state(self.graph, self.classes, shapes, self.results, donate)
        self.donated = {
            position for position, (path, _) in enumerate(jax.tree.leaves_with_path(shapes)) if path[0].idx in donate
        }

    @property
    def destinations(self) -> list[Value]:
        """For each output, the array whose layout it takes."""
        graph = self.graph
        return [graph.inputs[self.state[n]] if n in self.state else value for n, value in enumerate(graph.outputs)]


class Traces:
    """A function's anatomy at each set of shapes that is asked for, made once."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._made: list[tuple[object, Anatomy]] = []  # not a dict, as a pytree's static parts need not hash

    def at(self, arguments: Sequence[Any], own_mesh: AbstractMesh, donate: Sequence[int]) -> Anatomy:
        if any(position >= len(arguments) for position in donate):
            raise ContractError(f"donates input {max(donate)}, but has {counted(len(arguments), 'input')}.")
        shapes = jax.tree.map(shape_of, hide_in_models(tuple(arguments)))
        key = jax.tree.flatten(shapes), own_mesh, tuple(donate)
        for known, anatomy in self._made:
            if known == key:
                return anatomy
        self._made.append((key, Anatomy(self.fn, shapes, own_mesh, donate)))
        return self._made[-1][1]


class Specs:
    """The partition specs that one layout gives."""

    def __init__(self, anatomy: Anatomy, axes: Axes) -> None:
        self._sites, self._axes = anatomy.sites, axes
        self._splits: Splits = anatomy.sites.split(axes)

    def of_value(self, value: Value, *, uneven: Any = None) -> PartitionSpec:
        columns = {axis: column for column, (_, axis) in enumerate(dimensions(value))}
        return self._spec(value, value, [columns.get(axis) for axis in range(len(value.shape))], uneven)

    def of_operands(self, operation: Operation, *, uneven: Any = None) -> list[PartitionSpec]:
        pairs = zip(operation.operands, operation.rule.operands, strict=True)
        return [self._spec(operation, value, letters, uneven) for value, letters in pairs]

    def of_results(self, operation: Operation) -> list[PartitionSpec]:
        pairs = zip(operation.results, operation.rule.results, strict=True)
        return [self._spec(operation, value, letters, None) for value, letters in pairs]

    def _spec(
        self, owner: Value | Operation, value: Value, columns: Sequence[int | None], uneven: Any
    ) -> PartitionSpec:
        """`uneven` stands for the axes of a dimension that they do not divide."""
        site, splits = self._sites.of[owner], self._splits
        order = sorted(range(len(self._axes)), key=lambda position: splits.turns[position, site])
        entries = []
        for length, column in zip(value.shape, columns, strict=True):
            names = tuple(self._axes[position].name for position in order if splits.columns[position, site] == column)
            entries.append(uneven if column is not None and length % splits.ways[site, column] else names or None)
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)


def _traced(fn: Callable[..., Any], shapes: tuple[Any, ...], mesh: AbstractMesh) -> tuple[ClosedJaxpr, Any]:
    """Code that uses `reshard` or `out_sharding` traces only on Explicit axes."""
    private_jax.let_shard_maps_follow_context()
    errors = []
    for each in dict.fromkeys((mesh, mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.shape)))):
        try:
            with settings_kept(), replacing_mesh(each):
                return jax.make_jaxpr(lambda *inputs: fn(*inputs), return_shape=True)(*shapes)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
