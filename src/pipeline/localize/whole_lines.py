"""An expression that needs a whole array and gets one device's shard: a sort, a roll, a softmax, a variance."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.localize import edits
from pipeline.localize.divergences import Walk
from pipeline.localize.mesh import AxisNames
from pipeline.localize.operations import dims_worked_along
from pipeline.localize.steps import Step


@dataclass(frozen=True)
class WholeLine:
    axes: AxisNames
    dim: int  # of the expression's operand
    ends: frozenset[Step]  # whose results leave the expression; none if it has a gradient, which would need the same
    changes: list[edits.Replacement]

    @property
    def gather(self) -> str:
        return edits.gathered("...", self.axes, self.dim)


def whole_lines(walk: Walk, step: Step) -> Iterator[WholeLine]:
    """At most one, for the expression of a step at which the runs diverge."""
    axes = _axes_missed(walk, step)
    alike = {other for other in walk.operands if other.place.stack == step.place.stack and other.place.manual}
    inner = [other for other in walk.operands if other in alike and not other.place.backward]
    entering = {source: form for other in inner for form, source in walk.operands[other] if source not in alike}
    dims = [form.dims.index(axes) for form in entering.values() if form and axes in form.dims and form.runs == 1]
    if not axes or not dims or step not in alike:
        return
    used = {source for other, seen in walk.operands.items() if other not in alike for _, source in seen}
    ends = frozenset(other for other in inner if other in used and len(inner) == len(alike))
    stays_sharded = any(walk.is_shard.get(end) for end in ends)

    sharded = [source for source, form in entering.items() if source and form and axes in form.dims]
    # The edit cuts the result as the operand was cut.
    fits = not stays_sharded or len({walk.shapes[one][dims[0] : dims[0] + 1] for one in (*ends, *sharded)}) == 1

    def change(found: edits.Expression) -> list[edits.Replacement]:
        return edits.gather_first(found, axes, dims[0], only_array=len(entering) == 1, stays_sharded=stays_sharded)

    yield WholeLine(axes, dims[0], ends, edits.at(step, change) if ends and fits and len(dims) == 1 else [])


def _axes_missed(walk: Walk, step: Step) -> AxisNames:
    for maker in walk.makers[step]:
        if maker and maker.place.stack == step.place.stack and (form := walk.forms[maker]):
            return form.owed_axes
    form = walk.operands[step][0][0] if walk.operands[step] else None
    return next((form.dims[dim] for dim in dims_worked_along(step) if form.dims[dim]), ()) if form else ()
