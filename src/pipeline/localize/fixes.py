"""The causes that may explain a divergence, each as a change to the program that can be tried."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from pipeline.localize import edits
from pipeline.localize.divergences import Departure, Walk
from pipeline.localize.edits import Replacement
from pipeline.localize.forms import Form, layouts
from pipeline.localize.mesh import AxisNames, Shards, SimulatedMesh, same
from pipeline.localize.operations import (
    COLLECTIVES,
    REDUCTIONS,
    axes_key,
    axes_named,
    dims_of,
    dims_worked_along,
    evaluate,
    reduced,
)
from pipeline.localize.routes import MOVES
from pipeline.localize.simulator import Rewrite
from pipeline.localize.steps import Step
from pipeline.localize.whole_lines import whole_lines
from pipeline.program.equations import SourceSpan, shape_of
from pipeline.results.location import Cause

_FEW = 4  # steps from one expression that are also tried one by one
_TAKES_OFFSETS = ("add", "sub", "eq", "dynamic_slice", "dynamic_update_slice")
_OR_EQUAL = {"lt": "le", "le": "lt", "gt": "ge", "ge": "gt"}
_BOUNDS = ("start_indices", "limit_indices")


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

    def is_derived_from(self, other: "CandidateFix") -> bool:
        """Whether it only does to the gradient what the other does to the same expression."""
        ours, theirs = self.step.place, other.step.place
        return ours.backward and not theirs.backward and ours.stack[:1] == theirs.stack[:1]


class CandidateFixes:
    """Those for the steps that the wrong outputs came through, the likeliest first, and of those the cheapest."""

    def __init__(
        self, walk: Walk, steps: list[Step], departures: list[Departure], misplacing: list[Step], devices: int
    ) -> None:
        """The wrong elements were moved by the `misplacing` steps."""
        self._walk, self._steps, self._departures, self._devices = walk, steps, departures, devices
        self._misplacing = misplacing

    def __iter__(self) -> Iterator[CandidateFix]:
        return map(self._at_its_call, self._proposed())

    def _proposed(self) -> Iterator[CandidateFix]:
        if self._misplacing:
            through = reduce(operator.or_, (self._walk.histories[step] for step in self._misplacing))
            for departure in self._departures:  # in what says where the elements go
                if departure.step.bit & through and departure.step.name not in MOVES:
                    yield from self._local(departure)
            indices = [step for step in self._steps if step.bit & through and step.name not in MOVES]
            yield from self._at([*self._misplacing, *(step for step in indices if not self._is_sound(step))])
            for group in self._groups(step for step in self._misplacing if step.name in ("slice", "gather")):
                yield from self._sent(group)
        else:
            yield from self._in_arithmetic()
        texts = {step.place.stack for step in self._misplacing}
        for departure in self._departures:  # last, since a gather costs most
            if not texts or departure.step.place.stack in texts:
                yield from self._gathered(departure.step)

    def _in_arithmetic(self) -> Iterator[CandidateFix]:
        for group in self._groups(step for step in self._steps if step in self._walk.repeats):
            yield from self._summed_twice(group)
        yield from self._at([one.step for one in self._departures[:1] if one.step.name in COLLECTIVES])
        for departure in self._departures:
            yield from self._local(departure)
        first = self._departures[0] if self._departures else None
        unsound, before = (first.unsound, first.history) if first else (0, 0)
        steps = [step for step in self._steps if step.place.manual or step.name == "leave"]
        yield from self._at([step for step in steps if step.bit & unsound])
        yield from self._at([step for step in steps if not self._is_sound(step) and not step.bit & unsound])
        yield from self._at([step for step in reversed(steps) if self._is_sound(step) and step.bit & before])
        for departure in self._departures:
            yield from self._rescaled(departure)
        for group in self._groups(step for step in steps if step.name == "carry" and not self._is_sound(step)):
            yield from self._sent(group)

    def _at(self, steps: list[Step]) -> Iterator[CandidateFix]:
        """Each with another collective, axis, spec, offset or order. Those that JAX derived come last."""
        proposals = [self._other_reduction, self._other_pairs, self._other_axes, self._other_offset]
        proposals += [self._other_slice, self._other_order, self._other_spec]
        texts = {step.place.stack[:1] for step in steps}
        groups = self._groups(step for step in self._walk.operands if step.place.stack[:1] in texts)
        order = {step: (step.place.backward, number) for number, step in enumerate(steps)}
        ranked = [(min(ranks), group) for group in groups if (ranks := [order[s] for s in group if s in order])]
        for _, group in sorted(ranked, key=lambda one: one[0]):
            for propose in proposals:
                yield from propose(group)

    def _is_sound(self, step: Step) -> bool:
        return bool((form := self._walk.forms[step]) and form.is_plain)

    def _at_its_call(self, fix: CandidateFix) -> CandidateFix:
        spans = self._own_spans([fix.step, *fix.rewrites]) if fix.step in fix.rewrites else []
        return replace(fix, span=fix.span or next(iter(spans), None))

    def _own_spans(self, group: list[Step]) -> list[SourceSpan]:
        """Innermost first. Of a helper that is called several times, they begin with the call that is meant."""
        rest = (step for step in self._alike(group[0]) if step.place.backward == group[0].place.backward)
        others = {span for step in rest if step not in group for span in step.place.stack}
        return [span for span in group[0].place.stack if span not in others]

    def _groups(self, steps: Iterable[Step]) -> Iterator[list[Step]]:
        """One change to the text changes every step that comes from it: from all its calls, or from some."""
        by_calls: dict[tuple[int, object], list[Step]] = defaultdict(list)
        for step in steps:
            kind = (step.name, step.place.backward, *map(step.params.get, (axes_key(step), "position", "dimension")))
            for depth in range(max(1, len(step.place.stack))):
                by_calls[depth, (*kind, step.place.stack[: depth + 1])].append(step)
        groups = [group for _, group in sorted(by_calls.items(), key=lambda entry: entry[0][0])]
        singles = ([step] for group in groups if len(group) <= _FEW for step in group)
        yield from map(list, dict.fromkeys(map(tuple, (*groups, *singles))))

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
        forward = {step for step in self._alike(group[0]) if not step.place.backward}
        return edits.at(group[0], change) if forward <= set(group) else []

    def _as(self, group: list[Step], name: str | None = None, **params: Any) -> dict[Step, Rewrite]:
        def rewrite(step: Step, operands: list[Shards]) -> list[Shards]:
            changed = replace(step, name=name or step.name, params=step.params | params)
            return evaluate(changed, operands, self._devices)

        return dict.fromkeys(group, rewrite)

    def _summed_twice(self, group: list[Step]) -> Iterator[CandidateFix]:
        step = group[0]
        if step.name not in ("psum", "pmean") or self._is_sound(step):  # its parts may be equal by chance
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
        owing = {producer: form for producer, form in owing.items() if producer not in self._walk.indices}
        if step.name == "leave" and (form := operands[0][0]) and form.is_plain and form.runs == 1:
            yield self._respecified(step, form.dims)
        yield from self._offset(departure)
        if owing and step.name not in (*REDUCTIONS, "reduce_scatter"):
            yield from self._completed(step, owing)
        if step.name in ("div", "mul"):
            yield from self._recounted(step)

    def _gathered(self, step: Step) -> Iterator[CandidateFix]:
        owes = any(form and form.owed for form, _ in self._walk.operands[step])
        for line in whole_lines(self._walk, step):
            evident = not owes and step.name not in MOVES
            yield CandidateFix(
                "along_split_axis", step, line.axes, {}, line.changes, None, line.gather, None, evident, line.ends
            )

    def _rescaled(self, departure: Departure) -> Iterator[CandidateFix]:
        step, factor = departure.step, departure.form.factor if departure.form else 1.0
        ways = max(factor, 1 / factor)
        named = [axes_named(step)] if step.name == "reduce_scatter" else []
        axes = next((axes for axes in (*named, *_subsets(step)) if step.place.mesh.ways(axes) == ways), None)
        if axes and not step.place.backward and step.eqn and not step.bodies:
            sign = "/" if factor > 1 else "*"
            changes = edits.at(step, partial(edits.rescale, axes=axes, sign=sign))
            rewrites: dict[Step, Rewrite] = dict.fromkeys(self._alike(step), partial(self._divided, factor))
            yield CandidateFix("wrong_scale", step, axes, rewrites, changes, instead=sign)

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
        is_returned = named is not None and not named & set(form.owed_axes) and origin in owing
        cause: Cause = "false_replica" if is_returned else "missing_reduction"
        evident = step.name == "leave" or all(collective in ("psum", "pmean") for collective, _ in form.owed)
        found = CandidateFix(
            cause, step, form.owed_axes, {}, [], origin, edits.reduced("...", form.owed), None, evident
        )
        for parts in [makers, owing] if makers and makers != owing else [owing]:
            changes = [
                edits.reduce_value(producer, step, form.owed, at_every_call=len(self._calls(producer, form)) > 1)
                for producer, form in parts.items()
            ]
            if any(producer.place.backward for producer in parts):  # a gradient is reduced with all its leaves
                parts = parts | self._gradient_parts(form)
            if not any(producer.bodies or len(producer.outputs) > 1 or producer.name == "take" for producer in parts):
                rewrites: dict[Step, Rewrite] = {
                    other: partial(self._settled, form)
                    for producer, form in parts.items()
                    for other in self._owing_alike(producer, form)
                }
                written = list(dict.fromkeys(itertools.chain(*changes))) if all(changes) else []
                yield replace(found, rewrites=rewrites, changes=written if self._change_just(written, rewrites) else [])
        if not step.bodies and step.name != "take":
            yield replace(found, rewrites=dict.fromkeys(self._alike(step), settle_operands))

    def _owing_alike(self, producer: Step, form: Form) -> list[Step]:
        alike = (other for other in self._alike(producer) if other.place.backward == producer.place.backward)
        return [other for other in alike if self._owes(other, form)]

    def _calls(self, producer: Step, form: Form) -> set[tuple[SourceSpan, ...]]:
        return {other.place.stack for other in self._owing_alike(producer, form)}

    def _change_just(self, changes: list[Replacement], steps: Collection[Step]) -> bool:
        """Whether the text that is changed stands for no further step, so that the edit is what is tried."""
        spans = {change.span for change in changes}
        alike = {other for step in steps for other in self._alike(step) if other.place.backward == step.place.backward}
        return all(step in steps for step in alike if spans & {*step.place.stack} and not step.place.backward)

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

            if axes:
                group = self._alike(step)
                changes = edits.at(step, partial(edits.add_offset, axes=axes, dim=dim))
                yield CandidateFix("local_index", step, axes, dict.fromkeys(group, rewrite), changes)

    def _recounted(self, step: Step) -> Iterator[CandidateFix]:
        """A constant that follows a shard's shape, where the whole array's was meant."""
        constant, mesh = self._walk.operands[step][1][1], step.place.mesh
        ratio = self._walk.ratios.get(constant, 1.0) if constant else 1.0
        axes = next((axes for axes in _subsets(step) if mesh.ways(axes) == ratio), None)
        if constant and axes and step.name == "div":
            # The edit divides the gradient too, whose constant may come from another shard_map.
            rewrites: dict[Step, Rewrite] = dict.fromkeys(self._alike(step), partial(self._divided, ratio))
            changes = edits.at(step, partial(edits.scale_divisor, axes=axes))
            yield CandidateFix("local_length", step, axes, rewrites, changes)

    def _other_reduction(self, group: list[Step]) -> Iterator[CandidateFix]:
        step = group[0]
        if step.name not in REDUCTIONS:
            return
        axes, (form, origin) = axes_named(step), self._walk.operands[step][0]
        if step.name == "psum" and step.place.backward:
            yield CandidateFix("gradient_summed", step, axes, dict.fromkeys(group, lambda _, operands: operands))
        owed = [collective for collective, axis in form.owed if axis in axes] if form else []
        for name in dict.fromkeys([*owed, "psum", "pmean", *([] if owed else REDUCTIONS)]):
            if name != step.name:
                changes = self._changes(group, partial(edits.rename_collective, name=step.name, new=name))
                rewrites = self._as(group, name) | self._gradient_as(group, name)
                yield CandidateFix("wrong_reduction", step, axes, rewrites, changes, origin, name)

    def _gradient_as(self, group: list[Step], name: str) -> dict[Step, Rewrite]:
        """Where a psum becomes a pmean or the reverse, JAX would scale its gradient too."""
        step, stacks = group[0], {step.place.stack for step in group}
        if step.place.backward or {step.name, name} != {"psum", "pmean"}:
            return {}
        ways, names = step.place.mesh.ways(axes_named(step)), ("div",) if name == "psum" else ("psum", "psum_gradient")
        derived = (one for one in self._walk.operands if one.place.backward and one.place.stack in stacks)
        scaled = partial(self._divided, 1 / ways if name == "psum" else ways)
        return {one: scaled for one in derived if one.name in names}

    def _divided(self, by: float, step: Step, operands: list[Shards]) -> list[Shards]:
        results = evaluate(step, operands, self._devices)
        return [[np.asarray(shard / by, shard.dtype) for shard in shards] for shards in results]

    def _other_axes(self, group: list[Step]) -> Iterator[CandidateFix]:
        step, mesh = group[0], group[0].place.mesh
        if step.name not in (*REDUCTIONS, "axis_index", "all_gather", "reduce_scatter", "all_to_all", "ppermute"):
            return
        old, options = axes_named(step), list(_subsets(step))
        if step.name not in REDUCTIONS:
            options = [order for axes in options for order in itertools.permutations(axes)]
            options = [axes for axes in options if step.name == "axis_index" or mesh.ways(axes) == mesh.ways(old)]
        spans = self._own_spans(group)
        for axes in options:
            if axes != old and not (step.name in REDUCTIONS and set(axes) == set(old)):
                changes = [] if step.place.backward else edits.change_axes(spans, old, axes)
                span = changes[0].span if changes else None
                rewrites = self._as(group, None, **{axes_key(step): axes})
                yield CandidateFix("wrong_axis", step, old, rewrites, changes, None, edits.spelt(axes), span)

    def _other_pairs(self, group: list[Step]) -> Iterator[CandidateFix]:
        step, mesh = group[0], group[0].place.mesh
        if step.name != "ppermute":
            return
        old, back = axes_named(step), [(to, origin) for origin, to in step.params["perm"]]

        def reversed_pairs(step: Step, operands: list[Shards]) -> list[Shards]:
            return self._as([step], perm=[pair[::-1] for pair in step.params["perm"]])[step](step, operands)

        along_any_axis = [other for other in self._alike(step) if other.place.backward == step.place.backward]
        for steps in [group, along_any_axis] if {*map(axes_named, along_any_axis)} != {old} else [group]:
            changes = self._changes(steps, partial(edits.change_pairs, new="[(to, origin) for origin, to in {}]"))
            yield CandidateFix("wrong_direction", step, old, dict.fromkeys(steps, reversed_pairs), changes)
        yield CandidateFix("wrong_pairs", step, old, dict.fromkeys(group, lambda _, operands: operands))
        for axes in dict.fromkeys([old, *zip(step.place.axes)]):
            for pairs, text in _neighbours(mesh, axes):
                rewrites = self._as(group, None, perm=pairs, **{axes_key(step): axes})
                if axes != old and mesh.ways(axes) != mesh.ways(old):
                    yield CandidateFix("wrong_axis", step, old, rewrites, instead=edits.spelt(axes))
                elif axes == old and set(pairs) not in ({*step.params["perm"]}, {*back}):
                    changes = self._changes(group, partial(edits.change_pairs, new=text))
                    yield CandidateFix("wrong_pairs", step, old, rewrites, changes, instead=text)

    def _sent(self, group: list[Step]) -> Iterator[CandidateFix]:
        """The result passed on to a neighbour."""

        def rewrite(params: dict[str, Any], step: Step, operands: list[Shards]) -> list[Shards]:
            permute = replace(step, name="ppermute", params=params)
            return evaluate(permute, evaluate(step, operands, self._devices), self._devices)

        step = group[0]
        for axes in () if step.place.backward else zip(step.place.axes):
            for pairs, text in _neighbours(step.place.mesh, axes):
                rewrites: dict[Step, Rewrite] = dict.fromkeys(group, partial(rewrite, {"axes": axes, "perm": pairs}))
                call = f"jax.lax.ppermute(..., {edits.spelt(axes)}, {text})"
                yield CandidateFix("not_sent", step, axes, rewrites, instead=call)

    def _other_offset(self, group: list[Step]) -> Iterator[CandidateFix]:
        """An index that is off by one, or that is not where the device's shard starts."""
        step, mesh = group[0], group[0].place.mesh
        if self._is_sound(step) or step.name not in (*_TAKES_OFFSETS, *_OR_EQUAL, "axis_index"):
            return
        operands = zip(*([producer for _, producer in self._walk.operands[one]] for one in group), strict=False)
        indices = [kept for made in operands if (kept := [one for one in made if one and one in self._walk.indices])]
        if step.name in _OR_EQUAL:
            if any(one.name != "constant" for made in indices for one in made):
                rewrites = self._as(group, _OR_EQUAL[step.name])
                yield CandidateFix("wrong_offset", step, (), rewrites, instead=_OR_EQUAL[step.name])
            return
        constants = [made for made in indices if all(one.name == "constant" for one in made)]
        zeros = [made for made in constants if step.name.startswith("dynamic") and not made[0].params["value"]]
        starts = dict.fromkeys((axes, length) for (_, length), axes in self._walk.draws.shardings.items())
        for made, (axes, length) in itertools.product([group] if step.name == "axis_index" else zeros, starts):
            shards = [np.asarray(mesh.index(device, axes) * length, np.int32) for device in range(self._devices)]
            yield CandidateFix("wrong_offset", made[0], axes, dict.fromkeys(made, partial(_always, shards)))
        for made, by in itertools.product(constants, (-1, 1)):
            rewrites = dict.fromkeys(made, partial(self._shifted, by))
            yield CandidateFix("wrong_offset", made[0], (), rewrites, instead=f"{by:+}")

    def _shifted(self, by: int, step: Step, operands: list[Shards]) -> list[Shards]:
        return [[np.asarray(shard + by, shard.dtype) for shard in evaluate(step, operands, self._devices)[0]]]

    def _other_slice(self, group: list[Step]) -> Iterator[CandidateFix]:
        step = group[0]
        if step.name != "slice" or step.eqn is None or self._is_sound(step) or len(dims_worked_along(step)) != 1:
            return
        (dim,), shape = dims_worked_along(step), shape_of(step.eqn.invars[0])
        start, limit = step.params["start_indices"][dim], step.params["limit_indices"][dim]
        for by in dict.fromkeys((-start, shape[dim] - limit, -1, 1)):
            if by and start + by >= 0 and limit + by <= shape[dim] and all(s.params == step.params for s in group):
                moved = {key: np.add(step.params[key], by * np.eye(len(shape), dtype=int)[dim]) for key in _BOUNDS}
                yield CandidateFix("wrong_offset", step, (), self._as(group, None, **moved), instead=f"{by:+}")

    def _other_order(self, group: list[Step]) -> Iterator[CandidateFix]:
        step = group[0]
        if step.name != "concatenate" or step.eqn is None or self._is_sound(step):
            return
        shapes = list(map(shape_of, step.eqn.invars))

        def swapped(pair: tuple[int, int], step: Step, operands: list[Shards]) -> list[Shards]:
            order = dict([pair, pair[::-1]])
            return evaluate(step, [operands[order.get(n, n)] for n in range(len(operands))], self._devices)

        for pair in itertools.combinations(range(min(_FEW, len(shapes))), 2):
            if shapes[pair[0]] == shapes[pair[1]]:
                rewrites: dict[Step, Rewrite] = dict.fromkeys(group, partial(swapped, pair))
                yield CandidateFix("wrong_order", step, (), rewrites, instead=f"{pair[0] + 1} and {pair[1] + 1}")

    def _other_spec(self, group: list[Step]) -> Iterator[CandidateFix]:
        step, mesh = group[0], group[0].place.mesh
        if step.name == "enter":
            old = dims_of(step.params["spec"])
            local, whole = (1,) * len(old), tuple(map(mesh.ways, old))
            others = (dims for dims in layouts(local, whole, mesh, step.place.axes) if list(dims) != old)
            yield from (self._respecified(step, dims) for dims in others)
        elif step.name == "leave" and self._walk.operands[step][0][0] is None:
            named = set(itertools.chain(*dims_of(step.params["spec"])))
            axes = mesh.dividing(axis for axis in step.params["manual"] if axis not in named)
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


def _neighbours(mesh: SimulatedMesh, axes: AxisNames) -> Iterator[tuple[list[tuple[int, int]], str]]:
    """The pairs that send to the next device or to the one before, round a ring or not, and their code."""
    ways, size = mesh.ways(axes), f"jax.lax.axis_size({edits.spelt(axes)})"
    for by, to, senders in ((1, "i + 1", f"{size} - 1"), (-1, "i - 1", f"1, {size}")):
        yield [(n, (n + by) % ways) for n in range(ways)], f"[(i, ({to}) % {size}) for i in range({size})]"
        yield [(n, n + by) for n in range(ways) if 0 <= n + by < ways], f"[(i, {to}) for i in range({senders})]"


def _always(shards: Shards, _step: Step, _operands: list[Shards]) -> list[Shards]:
    return [list(shards)]


def _subsets(step: Step) -> Iterator[AxisNames]:
    axes = step.place.axes
    for count in range(1, len(axes) + 1):
        yield from itertools.combinations(axes, count)
