"""Following the sharded program beside its counterpart, to the operations at which they diverge.

A value is sound if some form makes it the counterpart's. One that is not hands its divergences on to what is computed
from it, until a result is sound again, as a local index is once its offset is added. So what reaches an output is only
what matters to it. A sound value is replaced by the counterpart's, so that rounding never builds up.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.localize import forms
from pipeline.localize.counterparts import Counterparts
from pipeline.localize.draws import DRAWS, Draws
from pipeline.localize.forms import Form
from pipeline.localize.mesh import AxisNames, Shards, distinct
from pipeline.localize.operations import COLLECTIVES, REDUCTIONS, axes_named, dims_of
from pipeline.localize.simulator import Event, MeshSimulator, MeshValue
from pipeline.localize.steps import Step
from pipeline.program.dtypes import epsilon
from pipeline.results.location import Difference, Divergence
from pipeline.runtime.outputs import Array

_KEPT = 4  # divergences for each value: the earliest may be harmless
_MOST_NOISE = 256  # epsilons
_SUMS = {"reduce_sum", "dot_general", "conv_general_dilated", "cumsum", "scatter-add", "reduce_window_sum", "fft"}
_ADDITIVE = {"add", "add_any", "sub", *COLLECTIVES, "scan", "while", "cond"}
_NAMES = {"enter": "in_specs", "leave": "out_specs", "decide": "condition", "take": "scan", "carry": "scan"}


@dataclass(frozen=True)
class Note:
    """What is known about one value."""

    form: Form | None = None
    departures: tuple["Departure", ...] = ()
    from_data: bool = True
    unmatched: bool = False  # it has no counterpart, and none of its own departures
    maker: Step | None = None  # of a part that is yet to be reduced: the end of the expression where it first was one
    noise: float = 0.0  # the rounding that it has gathered, beside its largest element
    unsound: int = 0  # the bits of the steps that led to it from the last sound values

    @property
    def is_sound(self) -> bool:
        return bool(self.form and self.form.is_plain) or not self.from_data


Watcher = Callable[[Event, list[Note], Sequence[Array]], None]  # gets the operands' notes, and the counterparts


@dataclass(frozen=True)
class Departure:
    order: int
    step: Step
    history: int
    unsound: int
    divergence: Divergence
    whole: Array | None  # the counterpart, of an index or a constant
    form: Form | None  # with a factor
    shape: tuple[int, ...]
    scaled: bool  # only by a factor that the mesh explains, which a later step may well take out


@dataclass
class Walk:
    """What a comparison has seen of each step, the first time that it ran."""

    given: Collection[Step]
    outputs: list[MeshValue] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)  # of the outputs
    operands: dict[Step, list[tuple[Form | None, Step | None]]] = field(default_factory=dict)  # with their producers
    makers: dict[Step, list[Step | None]] = field(default_factory=dict)  # of each step's operands
    forms: dict[Step, Form | None] = field(default_factory=dict)  # of its result
    is_shard: dict[Step, bool] = field(default_factory=dict)  # its result is smaller than the counterpart
    shapes: dict[Step, tuple[int, ...]] = field(default_factory=dict)  # of its result
    histories: dict[Step, int] = field(default_factory=dict)  # likewise
    indices: set[Step] = field(default_factory=set)  # they give one integer, which does not depend on the data
    ratios: dict[Step, float] = field(default_factory=dict)  # of the counterpart's scalar constant to this one
    repeats: dict[Step, int] = field(default_factory=dict)  # reductions of equal copies, with their history
    draws: Draws = field(default_factory=Draws)
    undone: set[Step] = field(default_factory=set)  # departures from which sound data was computed after all

    def ranked(self, departures: Iterable[Departure]) -> list[Departure]:
        """The likeliest cause first. A local sort is undone in a model's first layer, but not behind a fault."""
        return sorted(departures, key=lambda one: (one.scaled, one.step in self.undone, one.order))


class Lockstep:
    def __init__(
        self,
        simulator: MeshSimulator,
        counterparts: Counterparts,
        harmless: Collection[Step],
        given: Collection[Step],
        *,
        shapes_count: bool,
        watcher: Watcher | None = None,
    ) -> None:
        """The `harmless` steps are known to differ in a right program too. The `given` get the counterpart's result.

        With `shapes_count`, an array that leaves a shard_map in another shape diverges by that alone.
        """
        self._harmless, self._watcher = harmless, watcher
        self._simulator, self._counterparts, self._shapes_count = simulator, counterparts, shapes_count
        self._notes: WeakKeyDictionary[MeshValue, Note] = WeakKeyDictionary()
        self._walk, self._order, self._departed_at = Walk(given), 0, set[Step]()
        for value in simulator.inputs:
            self._notes[value] = Note(Form(((),) * value.shards[0].ndim))

    def run(self) -> Walk:
        self._walk.outputs = self._simulator.finish(self._watch)
        self._walk.notes = [self._notes[value] for value in self._walk.outputs]
        return self._walk

    def _watch(self, event: Event) -> None:
        step, wholes = event.step, self._counterparts.of(event)
        operands = [self._notes[value] for value in event.operands]
        self._order += 1
        if step not in self._walk.operands:
            self._remember(event, operands, wholes)
        if step in self._walk.given and len(wholes) == 1:
            shards, mesh = event.result.shards, step.place.mesh
            for dims in itertools.islice(
                forms.layouts(shards[0].shape, wholes[0].shape, mesh, self._sharded_axes(event)), 1
            ):
                shards[:] = Form(dims).shards_of(wholes[0], mesh, len(shards))
        from_data = step.name in DRAWS or any(note.from_data for note in operands)
        form, noise = self._form(event, event.result.shards, wholes, operands)
        if _is_extreme(form) and _come_from_wrong_data(operands):
            form = None  # among values that are wrong, the largest may be the right one by chance
        if step.name in DRAWS:
            counterpart = wholes[0] if wholes and self._counterparts.against == "one_device" else None
            divergence = self._divergence(event, wholes, operands, 0.0) if form is None else None
            form = self._walk.draws.lend(event, counterpart, divergence) or form
        unsound = 0 if form else reduce(operator.or_, (operand.unsound for operand in operands), step.bit)
        note = Note(form, from_data=from_data, maker=_maker(step, form, operands), noise=noise, unsound=unsound)
        if not from_data and event.result.shards[0].dtype.kind == "i" and not event.result.shards[0].shape:
            self._walk.indices.add(step)
        self._walk.forms.setdefault(step, form)
        if form is None or form.factor != 1:
            note = self._departed(event, note, operands, wholes)
        elif from_data:
            self._walk.draws.learn(event.result.shards[0].shape, form)
            inherited = {one.step for operand in operands for one in operand.departures}
            can_undo = inherited and step.place.manual and step.name != "take"  # which only picks a sound iteration
            if can_undo and _is_telling(event.result.shards, _allowed(event, event.result.shards, operands)):
                self._walk.undone |= inherited
        self._notes[event.result] = note
        if self._watcher:
            self._watcher(event, operands, wholes)

    def _sharded_axes(self, event: Event) -> AxisNames:
        """Those along which the result varies come first."""
        mesh = event.step.place.mesh
        return tuple(sorted(event.step.place.axes, key=lambda axis: not mesh.varies(event.result.shards, axis)))

    def _remember(self, event: Event, operands: list[Note], wholes: Sequence[Array]) -> None:
        step, walk, shard = event.step, self._walk, event.result.shards[0]
        # The least of the devices' offsets is one device's, but no pmin is missing there.
        operands = [
            Note(from_data=False) if _is_extreme(note.form) and not note.from_data else note for note in operands
        ]
        walk.operands[step] = [(n.form, value.producer) for n, value in zip(operands, event.operands, strict=True)]
        walk.is_shard[step] = any(whole.shape != shard.shape for whole in wholes)
        walk.histories[step], walk.shapes[step] = event.result.history, shard.shape
        walk.makers[step] = [note.maker for note in operands]
        if step.name == "constant" and len(wholes) == 1 and shard.shape == wholes[0].shape == () and shard:
            walk.ratios[step] = float(abs(wholes[0]) / abs(shard))
        if step.name in REDUCTIONS and operands[0].from_data:
            value = event.operands[0]
            if not any(step.place.mesh.varies(value.shards, axis) for axis in axes_named(step)):
                walk.repeats[step] = value.history

    def _form(
        self, event: Event, shards: Shards, wholes: Sequence[Array], operands: list[Note]
    ) -> tuple[Form | None, float]:
        """With the rounding that remains. It replaces the shards by the counterpart's, where they are those."""
        mesh, axes = event.step.place.mesh, event.step.place.axes
        runs = {note.form.runs for note in operands if note.form} - {1}
        if event.step.name == "reshape" and operands[0].form and any(operands[0].form.dims):
            shape = event.operands[0].shards[0].shape
            runs |= {math.prod(shape[start:stop]) for stop in range(len(shape)) for start in range(stop)} - {1}
        allowed, best = _allowed(event, shards, operands), None
        for whole in wholes:
            self._simulator.limits.require()
            form = forms.find_form(shards, whole, mesh, axes, allowed, runs) if whole.dtype == shards[0].dtype else None
            if form and form.owed and event.step.name == "decide":  # what the devices then do cannot be reduced
                continue
            if form and form.is_plain:
                shards[:] = form.shards_of(whole, mesh, len(shards))
                return form, 0.0
            best = form if form and (best is None or best.factor != 1) else best
        noise = allowed / (forms.largest(shards) or math.inf)
        # Summed along a long way, the bounds would in the end excuse anything.
        return best, min(noise, _MOST_NOISE * epsilon(shards[0].dtype), 0.02) if noise else 0.0

    def _departed(self, event: Event, note: Note, operands: list[Note], wholes: Sequence[Array]) -> Note:
        step, shard = event.step, event.result.shards[0]
        by_step = {departure.step: departure for operand in operands[::-1] for departure in operand.departures}
        inherited = tuple(self._walk.ranked(by_step.values()))[:_KEPT]
        if inherited and (note.form or not inherited[0].scaled):
            return replace(note, departures=inherited)
        if inherited and (step.bodies or self._is_sound_unscaled(event, operands, wholes)):
            return replace(note, departures=tuple(replace(departure, scaled=False) for departure in inherited))
        pooled = self._counterparts.against == "reference"
        if step in self._harmless:
            return note
        if not note.from_data and (pooled or shard.size == 1 or step.name in ("axis_index", "leave")):
            return note  # a count or an offset, which is meant to differ
        mesh, axes = step.place.mesh, step.place.axes
        comparable = any(list(forms.layouts(shard.shape, whole.shape, mesh, axes)) for whole in wholes)
        if not (comparable or pooled or (self._shapes_count and step.name == "leave" and wholes)):
            return replace(note, departures=inherited, unmatched=note.from_data)
        divergence = self._divergence(event, wholes, operands, _allowed(event, event.result.shards, operands))
        whole = wholes[0] if step.name in ("iota", "constant") and not pooled else None
        if step not in self._departed_at:  # in a loop, this is the iteration that matters
            self._departed_at.add(step)
            self._remember(event, operands, wholes)
        history, unsound = event.result.history, note.unsound | step.bit
        own = Departure(self._order, step, history, unsound, divergence, whole, note.form, shard.shape, bool(note.form))
        return replace(note, departures=(own, *inherited)[:_KEPT])

    def _is_sound_unscaled(self, event: Event, operands: list[Note], wholes: Sequence[Array]) -> bool:
        if event.step.name == "take":
            return True
        unscaled = [
            [np.asarray(shard / note.form.factor, shard.dtype) for shard in value.shards]
            if note.form and note.form.factor != 1
            else value.shards
            for value, note in zip(event.operands, operands, strict=True)
        ]
        shards = self._simulator.computed(event.step, unscaled)[event.position]
        return self._form(event, list(shards), wholes, operands)[0] is not None

    def _divergence(self, event: Event, wholes: Sequence[Array], operands: list[Note], allowed: float) -> Divergence:
        step, shards = event.step, event.result.shards
        found = [forms.difference(shards, whole, step.place.mesh, step.place.axes, allowed) for whole in wholes]
        if step.name == "leave" and len(wholes) == 1 and wholes[0].shape == shards[0].shape:
            dims = dims_of(step.params["spec"])
            regions = (step.place.mesh.region(device, shards[0].shape, dims) for device in range(len(shards)))
            found = [forms.compared([(n, at, shards[n][at]) for n, at in enumerate(regions)], wholes[0], allowed)]
        near = [one for one in found if one and (len(wholes) == 1 or _is_near(one))]
        divergence = divergence_at(event)
        divergence["against"] = self._counterparts.against
        divergence["exact"] = not any(note.unmatched for note in operands)
        divergence["difference"] = min(near[::-1], key=lambda one: one["differing"], default=None)
        return divergence


def divergence_at(event: Event) -> Divergence:
    return Divergence(
        source=event.step.place.source,
        operation=operation(event.step),
        backward=event.step.place.backward,
        iterations=[iteration for step, iteration, _ in event.path if step.name != "cond"],
        against="one_device",
        exact=True,
        difference=None,
    )


def operation(step: Step) -> str:
    name = _NAMES.get(step.name, step.name)
    return name.upper() if step.params.get("of_strategy") else name


def _maker(step: Step, form: Form | None, operands: list[Note]) -> Step | None:
    if not (form and form.owed):
        return None
    earlier = {note.maker for note in operands if note.maker}
    if len(earlier) != 1:
        return step
    (maker,) = earlier
    return step if maker.place == step.place and not step.bodies else maker


def _is_extreme(form: Form | None) -> bool:
    return form is not None and not {"pmax", "pmin"}.isdisjoint(dict(form.owed))


def _come_from_wrong_data(operands: list[Note]) -> bool:
    return any(note.from_data and note.departures and not note.form for note in operands)


def _is_telling(shards: Shards, allowed: float) -> bool:
    """Whether agreement shows much. Beside a mask's huge values, or in a sum that cancels, anything agrees."""
    if not forms.is_inexact(shards[0]):
        return False
    sizes = np.concatenate([np.abs(shard[shard != 0]) for shard in distinct(shards)])
    return sizes.size > 0 and bool(np.mean(sizes > 10 * allowed) > 0.9)


def _is_near(difference: Difference) -> bool:
    """Whether one value among many is plainly the one that was meant."""
    differing, elements = difference["differing"], difference["elements"]
    return elements > 1 and (difference["factor"] is not None or differing <= elements / 2)


def _allowed(event: Event, shards: Shards, operands: list[Note]) -> float:
    if not forms.is_inexact(shards[0]):
        return 0.0
    noises = [(note.noise, value.shards) for note, value in zip(operands, event.operands, strict=True) if note.noise]
    if noises and event.step.name in _ADDITIVE:
        gathered = max(noise * forms.largest(held) for noise, held in noises)
        gathered *= len(shards) if event.step.name in ("psum", "reduce_scatter") else 1
    else:
        gathered = max(noise for noise, _ in noises) * forms.largest(shards) if noises else 0.0
    return rounding(event.step.name, shards, [value.shards for value in event.operands]) + gathered


def rounding(name: str, shards: Shards, operands: list[Shards], at_least: float = 0.0) -> float:
    """How far one operation's own rounding can move its result. `at_least` is relative to the size of its terms."""
    if not forms.is_inexact(shards[0]):
        return 0.0
    size, eps = forms.largest(shards), epsilon(shards[0].dtype)
    floats = [held for held in operands if forms.is_inexact(held[0])]
    growth = 1.0
    if name in _SUMS and floats:  # which may cancel, so the size of the terms counts too
        terms = max(1.0, max(held[0].size for held in floats) / max(1, shards[0].size))
        sizes = list(map(forms.largest, floats))
        size, growth = max(size, max(sizes) if name == "scatter-add" else math.prod(sizes)), max(1.0, terms**0.25)
    elif name in _ADDITIVE:
        size = max([size, *map(forms.largest, floats)])
    return size * max(at_least, min(16 * growth * eps, max(4 * eps, 1e-3)))
