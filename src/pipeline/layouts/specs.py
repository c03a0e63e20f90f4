"""The partition specs and the sharding constraints that make the compiler follow a layout."""

from collections.abc import Sequence

from jax.sharding import AbstractMesh, PartitionSpec

from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.classes import dimensions
from pipeline.layouts.graph import FlatValue, Op
from pipeline.layouts.sites import LayoutAxes
from pipeline.program.constrain import Constraint, PerDevice, constrain
from pipeline.program.factors import Lowering
from pipeline.program.program import Program


class Specs:
    """A dimension that its axes do not divide is replicated, or with `loosely` left to the compiler."""

    def __init__(self, anatomy: Anatomy, axes: LayoutAxes) -> None:
        self._anatomy, self._sites, self._axes = anatomy, anatomy.sites, axes
        self._splits = anatomy.sites.split(axes)

    @property
    def of_inputs(self) -> list[PartitionSpec]:
        return self.of_values(self._anatomy.graph.inputs)

    def constrained(self, mesh: AbstractMesh, *, within: bool = True) -> Program:
        """Constraints stand around kernels and loops. Between them the compiler has no choice that matters."""
        anatomy, graph = self._anatomy, self._anatomy.graph
        around = Constraint(self.of_inputs, self.of_values(anatomy.destinations))
        if not within:
            return constrain(anatomy.program, mesh, around, {})
        inside = {address: self._of_kernel(stages) for address, stages in graph.kernels.items()}
        for address, sides in graph.loops.items():
            operands, results = (self.of_values(side, loosely=True) for side in sides)
            inside[address] = Constraint(operands, results)
        return constrain(anatomy.program, mesh, around, inside)

    def _of_kernel(self, stages: Sequence[Op]) -> Constraint | PerDevice:
        kernel, results = stages[0], self.of_values(stages[-1].results, loosely=True)
        if kernel.rule.lowering is Lowering.LOCAL:
            return PerDevice([Constraint(self._of_operands(each), self._of_results(each)) for each in stages], results)
        lying = enumerate(zip(kernel.operands, self.of_values(kernel.operands, loosely=True), strict=True))
        stored = {n: spec for n, (value, spec) in lying if self._sites.is_stored[self._sites.of[value]]}
        is_added_up = any(value in self._anatomy.graph.accumulated for value in kernel.results)
        return Constraint(self._of_operands(kernel, loosely=True), [None] if is_added_up else results, stored)

    def of_values(self, values: Sequence[FlatValue], *, loosely: bool = False) -> list[PartitionSpec]:
        specs = []
        for value in values:
            columns = {axis: column for column, (_, axis) in enumerate(dimensions(value))}
            specs.append(self._spec(value, value, list(map(columns.get, range(len(value.shape)))), loosely))
        return specs

    def _of_operands(self, operation: Op, *, loosely: bool = False) -> list[PartitionSpec]:
        pairs = zip(operation.operands, operation.rule.operands, strict=True)
        return [self._spec(operation, value, letters, loosely) for value, letters in pairs]

    def _of_results(self, operation: Op) -> list[PartitionSpec]:
        pairs = zip(operation.results, operation.rule.results, strict=True)
        return [self._spec(operation, value, letters, False) for value, letters in pairs]

    def _spec(
        self, owner: FlatValue | Op, value: FlatValue, columns: Sequence[int | None], loosely: bool
    ) -> PartitionSpec:
        site, splits = self._sites.of[owner], self._splits
        order = sorted(range(len(self._axes)), key=lambda position: splits.turns[position, site])
        entries, uneven = [], PartitionSpec.UNCONSTRAINED if loosely else None
        for length, column in zip(value.shape, columns, strict=True):
            names = tuple(self._axes[position].name for position in order if splits.columns[position, site] == column)
            entries.append(uneven if column is not None and length % splits.ways[site, column] else names or None)
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)
