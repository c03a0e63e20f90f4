"""The causes that may explain a divergence, each as a change to the program that can be tried."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from pipeline.localize import edits
from pipeline.localize.divergences import Departure, Walk
from pipeline.localize.edits import Replacement
from pipeline.localize.forms import Form, layouts
from pipeline.localize.mesh import AxisNames, Shards, same
from pipeline.localize.operations import REDUCTIONS, axes_key, axes_named, dims_of, evaluate, reduced
from pipeline.localize.simulator import Rewrite
from pipeline.localize.steps import Step
from pipeline.localize.whole_lines import whole_lines
from pipeline.program.equations import SourceSpan
from pipeline.results.location import Cause

_FEW = 4  # steps from one expression that are also tried one by one


@dataclass(frozen=True, eq=False)
class CandidateFix:
    cause: Cause
    step: Step
    axes: AxisNames
    rewrites: dict[Step, Rewrite]
    changes: list[Replacement] = field(default_factory=list)
    origin: Step | None = None
    instead: str | None = None
    span: SourceSpan | None = None  # the call at fault, where that is not the step's own line
    evident: bool = False  # the values show the cause, whether or not fixing it is enough
    given: frozenset[Step] = frozenset()  # steps that get one device's result


class CandidateFixes:
    """Those for the steps that the wrong outputs came through, the likeliest first."""

    def __init__(self, walk: Walk, steps: list[Step], departures: list[Departure], devices: int) -> None:
        self._walk, self._steps, self._departures, self._devices = walk, steps, departures, devices

    def __iter__(self) -> Iterator[CandidateFix]:
        departed = [departure.step for departure in self._departures]
        for group in self._groups(step for step in self._steps if step in self._walk.repeats):
            yield from self._summed_twice(group)
        for departure in self._departures:
            yield from self._local(departure)
        ordered = [*departed, *(step for step in reversed(self._steps) if step not in departed)]
        groups = list(self._groups(step for step in ordered if step.place.manual or step.name == "leave"))
        before = self._departures[0].history if self._departures else 0
        proposals = (self._other_reduction, self._other_axes, self._other_direction, self._other_spec)
        for leads_to_it, propose, group in itertools.product((True, False), proposals, groups):
            if any(step.bit & before for step in group) == leads_to_it:
                yield from propose(group)
        for departure in self._departures:
            yield from self._rescaled(departure)

    def _groups(self, steps: Iterable[Step]) -> Iterator[list[Step]]:
        """One change to the text changes every step that comes from it: from one call of it, or from all."""
        by_call: dict[object, list[Step]] = defaultdict(list)
        by_text: dict[object, list[Step]] = defaultdict(list)
        for step in steps:
            kind = (step.name, step.place.backward, step.params.get(axes_key(step)), step.params.get("position"))
            by_call[*kind, step.place.stack].append(step)
            by_text[*kind, step.place.stack[:1]].append(step)
        singles = ([step] for group in by_call.values() if len(group) <= _FEW for step in group)
        yield from map(list, dict.fromkeys(map(tuple, (*by_text.values(), *by_call.values(), *singles))))

    def _alike(self, step: Step) -> list[Step]:
        """The steps of the same name from the same expression, the gradient's among them."""
        text = (step.name, step.place.stack[:1], step.params.get("dimension"), step.params.get("position"))
        return [
            other
            for other in self._walk.operands
            if (other.name, other.place.stack[:1], other.params.get("dimension"), other.params.get("position")) == text
        ]

    def _changes(self, group: list[Step], change: Callable[[edits.Expression], list[Replacement]]) -> list[Replacement]:
        """Only if the group is all that the text stands for."""
        forward = {step for step in self._alike(group[0]) if step in self._steps and not step.place.backward}
        return edits.at(group[0], change) if forward <= set(group) else []

    def _as(self, group: list[Step], name: str | None = None, **params: Any) -> dict[Step, Rewrite]:
        def rewrite(step: Step, operands: list[Shards]) -> list[Shards]:
            changed = replace(step, name=name or step.name, params=step.params | params)
            return evaluate(changed, operands, self._devices)

        return dict.fromkeys(group, rewrite)

    def _summed_twice(self, group: list[Step]) -> Iterator[CandidateFix]:
        step = group[0]
        if step.name not in ("psum", "pmean"):
            return
        axes, history = axes_named(step), self._walk.repeats[step]
        ways = step.place.mesh.ways(axes) if step.name == "pmean" else 1
        sums = [other for other in self._steps if other.bit & history and other.name in ("psum", "pmean")]
        origin = next((other for other in reversed(sums) if set(axes_named(other)) & set(axes)), None)
        if step.name == "pmean" and not (origin and origin.name == "psum" and origin.place.backward):
            return  # a mean of equal copies does no harm, unless it was meant for parts that JAX has summed unasked

        def rewrite(_: Step, operands: list[Shards]) -> list[Shards]:
            return [[np.asarray(shard / ways, shard.dtype) for shard in shards] for shards in operands]

        changes = self._changes(group, lambda found: edits.drop_collective(found, step.name, axes))
        gathers = sum(other.bit for other in self._steps if other.name == "all_gather" or other in self._walk.given)
        if history & gathers and not origin:  # JAX does not know that such copies are equal
            changes = self._changes(group, partial(edits.rename_collective, name=step.name, new="pmean"))
        rewrites: dict[Step, Rewrite] = dict.fromkeys(group, rewrite if ways > 1 else lambda _, operands: operands)
        yield CandidateFix("summed_twice", step, axes, rewrites, changes, origin, evident=bool(origin) and ways == 1)

    def _local(self, departure: Departure) -> Iterator[CandidateFix]:
        step = departure.step
        operands = self._walk.operands[step]
        if step.name == "div" and (count := operands[1][0]) and set(dict(count.owed)) == {"psum"}:
            yield from self._weighed(step, count.owed_axes)
        owing = {producer: form for form, producer in operands if form and form.owed and producer}
        if step.name == "leave" and (form := operands[0][0]) and form.is_plain and form.runs == 1:
            yield self._respecified(step, form.dims)
        yield from self._offset(departure)
        for line in whole_lines(self._walk, step):
            evident = not owing
            yield CandidateFix(
                "along_split_axis", step, line.axes, {}, line.changes, None, line.gather, None, evident, line.ends
            )
        if owing and step.name not in (*REDUCTIONS, "reduce_scatter"):
            yield from self._completed(step, owing)
        if step.name in ("div", "mul"):
            yield from self._recounted(step)

    def _rescaled(self, departure: Departure) -> Iterator[CandidateFix]:
        step, factor = departure.step, departure.form.factor if departure.form else 1.0
        ways = max(factor, 1 / factor)

        def rewrite(step: Step, operands: list[Shards]) -> list[Shards]:
            results = evaluate(step, operands, self._devices)
            return [[np.asarray(shard / factor, shard.dtype) for shard in shards] for shards in results]

        named = [axes_named(step)] if step.name == "reduce_scatter" else []
        axes = next((axes for axes in (*named, *_subsets(step)) if step.place.mesh.ways(axes) == ways), None)
        if axes and not step.place.backward and step.eqn and not step.bodies:
            sign = "/" if factor > 1 else "*"
            changes = edits.at(step, partial(edits.rescale, axes=axes, sign=sign))
            yield CandidateFix(
                "wrong_scale", step, axes, dict.fromkeys(self._alike(step), rewrite), changes, instead=sign
            )

    def _weighed(self, step: Step, axes: AxisNames) -> Iterator[CandidateFix]:
        later = (other for other in self._steps if other.number > step.number)
        mean = next((other for other in later if set(axes) <= set(_axes_combined(other))), None)
        if mean is None:
            return
        group = self._alike(step)
        for both in [False] if any(other.place.backward for other in group) else [True, False]:

            def rewrite(step: Step, operands: list[Shards], both: bool = both) -> list[Shards]:
                total, count = operands
                total = reduced(total, step.place.mesh, "psum", axes if both else ())
                count = reduced(count, step.place.mesh, "psum" if both else "pmean", axes)
                return evaluate(step, [total, count], self._devices)

            # The gradient's division is fixed by fixing the line that it comes from.
            written = replace(step, place=replace(step.place, backward=False))
            changes = edits.at(written, partial(edits.weigh_mean, axes=axes, sum_both=both))
            instead = "psum" if both else "pmean"
            yield CandidateFix(
                "mean_of_means", step, axes, dict.fromkeys(group, rewrite), changes, mean, instead, None, True
            )

    def _completed(self, step: Step, owing: dict[Step, Form]) -> Iterator[CandidateFix]:
        """The missing reduction: where the part first arises, where it is last made, or only where it is used."""

        def settle_operands(step: Step, operands: list[Shards]) -> list[Shards]:
            seen = zip(self._walk.operands[step], operands, strict=True)
            settled = [form.settled(shards, step.place.mesh) if form else shards for (form, _), shards in seen]
            return evaluate(step, settled, self._devices)

        makers = {maker: form for maker in self._walk.makers[step] if maker and (form := self._walk.forms[maker])}
        origin, form = next(iter(owing.items()))
        makers = {maker: made for maker, made in makers.items() if any(made.owed == one.owed for one in owing.values())}
        origin = next(iter(makers), origin)
        named = set(itertools.chain(*dims_of(step.params["spec"]))) if step.name == "leave" else None
        cause: Cause = "missing_reduction" if named is None or named & set(form.owed_axes) else "false_replica"
        evident = step.name == "leave" or all(collective in ("psum", "pmean") for collective, _ in form.owed)
        found = CandidateFix(
            cause, step, form.owed_axes, {}, [], origin, edits.reduced("...", form.owed), None, evident
        )
        for parts in [makers, owing] if len(makers) == len(owing) and makers != owing else [owing]:
            changes = [edits.reduce_value(producer, step, form.owed) for producer, form in parts.items()]
            if any(producer.place.backward for producer in parts):  # a gradient is reduced with all its leaves
                parts = parts | self._gradient_parts(form)
            if not any(producer.bodies or len(producer.outputs) > 1 or producer.name == "take" for producer in parts):
                rewrites: dict[Step, Rewrite] = {
                    other: partial(self._settled, form)
                    for producer, form in parts.items()
                    for other in self._alike(producer)
                    if other.place.backward == producer.place.backward and self._owes(other, form)
                }
                written = list(dict.fromkeys(itertools.chain(*changes))) if all(changes) else []
                yield replace(found, rewrites=rewrites, changes=written)
        if not step.bodies and step.name != "take":
            yield replace(found, rewrites=dict.fromkeys(self._alike(step), settle_operands))

    def _settled(self, form: Form, step: Step, operands: list[Shards]) -> list[Shards]:
        return [form.settled(shards, step.place.mesh) for shards in evaluate(step, operands, self._devices)]

    def _gradient_parts(self, like: Form) -> dict[Step, Form]:
        """The steps of a backward pass at which such a part first arises."""
        return {
            step: form
            for step, form in self._walk.forms.items()
            if step.place.backward and form and form.owed == like.owed and not any(self._walk.makers[step])
        }

    def _owes(self, step: Step, like: Form) -> bool:
        """Its result is such a part, or comes after the first divergence, where nothing can be told."""
        form = self._walk.forms[step]
        return form is None or form.owed == like.owed

    def _offset(self, departure: Departure) -> Iterator[CandidateFix]:
        step, mesh = departure.step, departure.step.place.mesh
        options: list[tuple[int, AxisNames, int]] = []  # dimension, mesh axes, local length
        if step.name == "constant" and departure.whole is not None:  # made from positions in NumPy
            for dims in layouts(departure.shape, departure.whole.shape, mesh, step.place.manual):
                pieces = Form(dims).shards_of(departure.whole, mesh, self._devices)
                if any(dims) and same(pieces[0], step.params["value"]):
                    axes = tuple(itertools.chain(*dims))
                    yield CandidateFix("local_index", step, axes, {step: partial(_always, pieces)})
        elif step.name == "iota" and departure.whole is not None:
            dim = step.params["dimension"]
            local, whole = departure.shape[dim], departure.whole.shape[dim]
            options = [(dim, dims[0], local) for dims in layouts((local,), (whole,), mesh, step.place.manual)]
        elif step.name in ("argmax", "argmin") and step.eqn and (form := self._walk.operands[step][0][0]):
            (dim,), operand = step.params["axes"], step.eqn.invars[0].aval
            options = [(dim, form.dims[dim], getattr(operand, "shape", ())[dim])]
        for dim, axes, length in options:

            def rewrite(
                step: Step, operands: list[Shards], axes: AxisNames = axes, length: int = length
            ) -> list[Shards]:
                (shards,) = evaluate(step, operands, self._devices)
                return [[np.asarray(b + mesh.index(device, axes) * length, b.dtype) for device, b in enumerate(shards)]]

            if axes and all(mesh.shape[axis] > 1 for axis in axes):
                group = self._alike(step)
                changes = edits.at(step, partial(edits.add_offset, axes=axes, dim=dim))
                yield CandidateFix("local_index", step, axes, dict.fromkeys(group, rewrite), changes)

    def _recounted(self, step: Step) -> Iterator[CandidateFix]:
        """A constant that follows a shard's shape, where the whole array's was meant."""
        constant, mesh = self._walk.operands[step][1][1], step.place.mesh
        ratio = self._walk.ratios.get(constant, 1.0) if constant else 1.0
        axes = next((axes for axes in _subsets(step) if mesh.ways(axes) == ratio), None)
        if constant and axes and step.name == "div":
            constants = [self._walk.operands[other][1][1] for other in self._alike(step)]
            group = [other for other in constants if other and self._walk.ratios.get(other) == ratio]
            value = np.asarray(constant.params["value"] * ratio, constant.params["value"].dtype)
            changes = edits.at(step, partial(edits.scale_divisor, axes=axes))
            yield CandidateFix("local_length", step, axes, self._as(group, value=value), changes)

    def _other_reduction(self, group: list[Step]) -> Iterator[CandidateFix]:
        step = group[0]
        if step.name not in REDUCTIONS:
            return
        axes, (form, origin) = axes_named(step), self._walk.operands[step][0]
        if step.name == "psum" and step.place.backward:
            yield CandidateFix("gradient_summed", step, axes, dict.fromkeys(group, lambda _, operands: operands))
        owed = [collective for collective, axis in form.owed if axis in axes] if form else []
        for name in dict.fromkeys([*owed, *{"psum": ["pmean"], "pmean": ["psum"]}.get(step.name, [])]):
            if name != step.name:
                changes = self._changes(group, partial(edits.rename_collective, name=step.name, new=name))
                yield CandidateFix("wrong_reduction", step, axes, self._as(group, name), changes, origin, name)

    def _other_axes(self, group: list[Step]) -> Iterator[CandidateFix]:
        step, mesh = group[0], group[0].place.mesh
        if step.name not in (*REDUCTIONS, "axis_index", "all_gather", "reduce_scatter", "all_to_all", "ppermute"):
            return
        old, options = axes_named(step), list(_subsets(step))
        if step.name not in REDUCTIONS:
            options = [order for axes in options for order in itertools.permutations(axes)]
            options = [axes for axes in options if step.name == "axis_index" or mesh.ways(axes) == mesh.ways(old)]
        # Of a helper that is called several times, the call that is at fault.
        others = {span for other in self._alike(step) if other not in group for span in other.place.stack}
        spans = [span for span in step.place.stack if span not in others]
        for axes in options:
            if axes != old and not (step.name in REDUCTIONS and set(axes) == set(old)):
                changes = [] if step.place.backward else edits.change_axes(spans, old, axes)
                span = changes[0].span if changes else next(iter(spans), None)
                rewrites = self._as(group, None, **{axes_key(step): axes})
                yield CandidateFix("wrong_axis", step, old, rewrites, changes, None, edits.spelt(axes), span)

    def _other_direction(self, group: list[Step]) -> Iterator[CandidateFix]:
        step = group[0]
        if step.name == "ppermute":
            rewrites = self._as(group, perm=[(to, origin) for origin, to in step.params["perm"]])
            changes = self._changes(group, edits.reverse_permutation)
            yield CandidateFix("wrong_direction", step, axes_named(step), rewrites, changes)

    def _other_spec(self, group: list[Step]) -> Iterator[CandidateFix]:
        step, mesh = group[0], group[0].place.mesh
        if step.name == "enter":
            old = dims_of(step.params["spec"])
            local, whole = (1,) * len(old), tuple(map(mesh.ways, old))
            axes = tuple(axis for axis in step.place.manual if mesh.shape[axis] > 1)
            yield from (
                self._respecified(step, dims) for dims in layouts(local, whole, mesh, axes) if list(dims) != old
            )
        elif step.name == "leave" and self._walk.operands[step][0][0] is None:
            named = set(itertools.chain(*dims_of(step.params["spec"])))
            axes = tuple(axis for axis in step.params["manual"] if axis not in named and mesh.shape[axis] > 1)
            origin = self._walk.operands[step][0][1]
            for collective in REDUCTIONS if axes and origin else ():
                assert origin is not None
                form = Form((), tuple((collective, axis) for axis in axes))
                yield replace(next(self._completed(step, {origin: form})), evident=False)

    def _respecified(self, step: Step, dims: tuple[AxisNames, ...]) -> CandidateFix:
        spec = jax.P(*(axes or None for axes in dims))
        axes = tuple(itertools.chain(*dims))
        return CandidateFix("wrong_spec", step, axes, self._as([step], spec=spec), instead=edits.spelt_spec(dims))


def _axes_combined(step: Step) -> AxisNames:
    """Those along which a step brings the devices' values together."""
    if step.name == "leave":
        return tuple(itertools.chain(*dims_of(step.params["spec"])))
    return axes_named(step) if step.name in ("psum", "pmean", "all_gather") else ()


def _always(shards: Shards, _step: Step, _operands: list[Shards]) -> list[Shards]:
    return [list(shards)]


def _subsets(step: Step) -> Iterator[AxisNames]:
    axes = [axis for axis in step.place.manual if step.place.mesh.shape[axis] > 1]
    for count in range(1, len(axes) + 1):
        yield from itertools.combinations(axes, count)
