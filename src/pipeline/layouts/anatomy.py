"""A program with all that a layout needs to know of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import jax
from jax.sharding import AbstractMesh, AxisType

from pipeline.failures import ContractError
from pipeline.frontends import functions
from pipeline.frontends.statics import hide_in_models, taking_hidden
from pipeline.layouts.classes import Classes, dimensions
from pipeline.layouts.graph import FlatValue, read_graph
from pipeline.layouts.roles import state, weights
from pipeline.layouts.sites import Sites
from pipeline.program.meshes import replacing_mesh
from pipeline.program.program import Leaf, Program, argument_positions, type_of
from pipeline.program.roles import roles
from pipeline.wording import counted


class Anatomy:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.graph = read_graph(program)
        self.classes = Classes(self.graph, [leaf.path for leaf in program.inputs])
        self.sites = Sites(self.graph, self.classes)
        self.state = state(program, self.graph, self.classes)

    @cached_property
    def parameter_classes(self) -> set[int]:
        """Without a gradient, parameters are the kernels' inputs that lack the first output's leading dimension."""
        inputs = self.graph.inputs
        parameters = [inputs[n] for n in roles(self.program).parameters]
        if not parameters:
            rows = {self.classes.of[each] for output in self.graph.outputs[:1] for each in dimensions(output)[:1]}
            read = weights(self.graph).intersection(inputs)
            parameters = [v for v in read if rows.isdisjoint(self.classes.of[each] for each in dimensions(v))]
        return {self.classes.of[each] for value in parameters for each in dimensions(value)}

    @property
    def destinations(self) -> list[FlatValue]:
        """For each output, the array whose layout it takes."""
        graph = self.graph
        return [graph.inputs[self.state[n]] if n in self.state else value for n, value in enumerate(graph.outputs)]


class Traces:
    """A function's anatomy at each set of shapes that is asked for, made once."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn = fn
        self._made: list[tuple[object, Anatomy]] = []  # not a dict, as a pytree's static parts need not hash

    def at(self, arguments: Sequence[object], own_mesh: AbstractMesh, donate: Sequence[int]) -> Anatomy:
        shapes = jax.tree.map(type_of, hide_in_models(tuple(arguments)))
        key = jax.tree.flatten(shapes), own_mesh, tuple(donate)
        for known, anatomy in self._made:
            if known == key:
                return anatomy
        anatomy = Anatomy(traced(self.fn, shapes, donate, own_mesh))
        self._made.append((key, anatomy))
        return anatomy


def traced(fn: Callable[..., object], shapes: Sequence[object], donate: Sequence[int], mesh: AbstractMesh) -> Program:
    """With nothing sharded. `mesh` has the axes that the function's own constraints and shard_maps name."""
    if any(position >= len(shapes) for position in donate):
        raise ContractError(f"donates input {max(donate)}, but has {counted(len(shapes), 'input')}.")
    types, in_tree = jax.tree.flatten(tuple(shapes))
    described = zip(functions.leaf_names(shapes, fn), types, argument_positions(in_tree), strict=True)
    leaves = [Leaf(path, type_of(each), donated=position in donate) for path, each, position in described]
    errors = []
    # Code that uses `reshard` or `out_sharding` traces only on Explicit axes.
    for each in dict.fromkeys((mesh, mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.shape)))):
        try:
            with replacing_mesh(each):
                return replace(functions.trace(taking_hidden(fn), in_tree, leaves, None), mesh=each)
        except Exception as error:
            errors.append(error)
    raise errors[0]
