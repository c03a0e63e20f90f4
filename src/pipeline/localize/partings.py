"""Following the sharded program beside its counterpart, to the operations at which they part.

A value is sound if some form makes it the counterpart's. One that is not hands its partings on to what is computed
from it, until a result is sound again, as a local index is once its offset is added. So what reaches an output is only
what matters to it. A sound value is replaced by the counterpart's, so that rounding never builds up.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.localize import forms
from pipeline.localize.counterparts import Counterparts
from pipeline.localize.draws import DRAWS, Draws
from pipeline.localize.forms import Form
from pipeline.localize.grid import Axes, Blocks
from pipeline.localize.operations import COLLECTIVES, REDUCTIONS, axes_named, dims_of
from pipeline.localize.rehearsal import Event, Rehearsal, Value
from pipeline.localize.steps import Step
from pipeline.program.dtypes import epsilon
from pipeline.results.location import Difference, Parting
from pipeline.runtime.outputs import Array

_KEPT = 4  # partings for each value: the earliest may be harmless
_MOST_NOISE = 256  # epsilons
_SUMS = {"reduce_sum", "dot_general", "conv_general_dilated", "cumsum", "scatter-add", "reduce_window_sum", "fft"}
_ADDITIVE = {"add", "add_any", "sub", *COLLECTIVES, "scan", "while", "cond"}
_NAMES = {"enter": "in_specs", "leave": "out_specs", "decide": "condition", "take": "scan"}


@dataclass(frozen=True)
class Note:
    """What is known about one value."""

    form: Form | None = None
    departures: tuple["Departure", ...] = ()
    from_data: bool = True
    unmatched: bool = False  # it has no counterpart, and none of its own departures
    maker: Step | None = None  # of a part that is yet to be reduced: the end of the expression where it first was one
    noise: float = 0.0  # the rounding that it has gathered, beside its largest element


@dataclass(frozen=True)
class Departure:
    order: int
    step: Step
    history: int
    parting: Parting
    whole: Array | None  # the counterpart, of an index or a constant
    form: Form | None  # with a factor
    shape: tuple[int, ...]
    scaled: bool  # only by a factor that the mesh explains, which a later step may well take out


@dataclass
class Walk:
    """What a comparison has seen of each step, the first time that it ran."""

    given: Collection[Step]
    outputs: list[Value] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)  # of the outputs
    operands: dict[Step, list[tuple[Form | None, Step | None]]] = field(default_factory=dict)  # with their producers
    makers: dict[Step, list[Step | None]] = field(default_factory=dict)  # of each step's operands
    forms: dict[Step, Form | None] = field(default_factory=dict)  # of its result
    is_piece: dict[Step, bool] = field(default_factory=dict)  # its result is smaller than the counterpart
    ratios: dict[Step, float] = field(default_factory=dict)  # of the counterpart's scalar constant to this one
    repeats: dict[Step, int] = field(default_factory=dict)  # reductions of equal copies, with their history
    draws: Draws = field(default_factory=Draws)


class Comparison:
    def __init__(
        self,
        rehearsal: Rehearsal,
        counterparts: Counterparts,
        harmless: Collection[Step],
        given: Collection[Step],
        *,
        shapes_count: bool,
    ) -> None:
        """The `harmless` steps are known to differ in a right program too. The `given` get the counterpart's result.

        With `shapes_count`, an array that leaves a shard_map in another shape parts by that alone.
        """
        self._harmless = harmless
        self._rehearsal, self._counterparts, self._shapes_count = rehearsal, counterparts, shapes_count
        self._notes: WeakKeyDictionary[Value, Note] = WeakKeyDictionary()
        self._walk, self._order, self._departed_at = Walk(given), 0, set[Step]()
        for value in rehearsal.inputs:
            self._notes[value] = Note(Form(((),) * value.blocks[0].ndim))

    def run(self) -> Walk:
        self._walk.outputs = self._rehearsal.finish(self._watch)
        self._walk.notes = [self._notes[value] for value in self._walk.outputs]
        return self._walk

    def _watch(self, event: Event) -> None:
        step, wholes = event.step, self._counterparts.of(event)
        operands = [self._notes[value] for value in event.operands]
        self._order += 1
        if step not in self._walk.operands:
            self._remember(event, operands, wholes)
        if step in self._walk.given and len(wholes) == 1:
            blocks, grid = event.result.blocks, step.place.grid
            for dims in itertools.islice(
                forms.layouts(blocks[0].shape, wholes[0].shape, grid, self._split_axes(event)), 1
            ):
                blocks[:] = Form(dims).pieces(wholes[0], grid, len(blocks))
        from_data = step.name in DRAWS or any(note.from_data for note in operands)
        form, noise = self._form(event, event.result.blocks, wholes, operands)
        if step.name in DRAWS:
            twin = wholes[0] if wholes and self._counterparts.against == "one_device" else None
            parting = self._parting(event, wholes, operands, 0.0) if form is None else None
            form = self._walk.draws.lend(event, twin, parting) or form
        note = Note(form, from_data=from_data, maker=_maker(step, form, operands), noise=noise)
        self._walk.forms.setdefault(step, form)
        if form is None or form.factor != 1:
            note = self._departed(event, note, operands, wholes)
        elif from_data:
            self._walk.draws.learn(event.result.blocks[0].shape, form)
        self._notes[event.result] = note

    def _split_axes(self, event: Event) -> Axes:
        """Those along which the result varies come first."""
        grid = event.step.place.grid
        return tuple(sorted(_axes(event.step), key=lambda axis: not grid.varies(event.result.blocks, axis)))

    def _remember(self, event: Event, operands: list[Note], wholes: Sequence[Array]) -> None:
        step, walk, block = event.step, self._walk, event.result.blocks[0]
        walk.operands[step] = [(n.form, value.producer) for n, value in zip(operands, event.operands, strict=True)]
        walk.is_piece[step] = any(whole.shape != block.shape for whole in wholes)
        walk.makers[step] = [note.maker for note in operands]
        if step.name == "constant" and len(wholes) == 1 and block.shape == wholes[0].shape == () and block:
            walk.ratios[step] = float(abs(wholes[0]) / abs(block))
        if step.name in REDUCTIONS and operands[0].from_data:
            value = event.operands[0]
            if not any(step.place.grid.varies(value.blocks, axis) for axis in axes_named(step)):
                walk.repeats[step] = value.history

    def _form(
        self, event: Event, blocks: Blocks, wholes: Sequence[Array], operands: list[Note]
    ) -> tuple[Form | None, float]:
        """With the rounding that remains. It replaces the blocks by the counterpart's, where they are those."""
        grid, axes = event.step.place.grid, _axes(event.step)
        runs = {note.form.runs for note in operands if note.form} - {1}
        if event.step.name == "reshape" and operands[0].form and any(operands[0].form.dims):
            shape = event.operands[0].blocks[0].shape
            runs |= {math.prod(shape[start:stop]) for stop in range(len(shape)) for start in range(stop)} - {1}
        allowed, best = _allowed(event, blocks, operands), None
        for whole in wholes:
            form = forms.find_form(blocks, whole, grid, axes, allowed, runs) if whole.dtype == blocks[0].dtype else None
            if form and form.owed and event.step.name == "decide":  # what the devices then do cannot be reduced
                continue
            if form and form.is_plain:
                blocks[:] = form.pieces(whole, grid, len(blocks))
                return form, 0.0
            best = form if form and (best is None or best.factor != 1) else best
        noise = allowed / (forms.largest(blocks) or math.inf)
        # Summed along a long way, the bounds would in the end excuse anything.
        return best, min(noise, _MOST_NOISE * epsilon(blocks[0].dtype), 0.02) if noise else 0.0

    def _departed(self, event: Event, note: Note, operands: list[Note], wholes: Sequence[Array]) -> Note:
        step, block = event.step, event.result.blocks[0]
        by_step = {departure.step: departure for operand in operands[::-1] for departure in operand.departures}
        inherited = tuple(sorted(by_step.values(), key=lambda departure: (departure.scaled, departure.order)))[:_KEPT]
        if inherited and (note.form or not inherited[0].scaled):
            return replace(note, departures=inherited)
        if inherited and (step.bodies or self._is_sound_unscaled(event, operands, wholes)):
            return replace(note, departures=tuple(replace(departure, scaled=False) for departure in inherited))
        pooled = self._counterparts.against == "reference"
        if step in self._harmless:
            return note
        if not note.from_data and (pooled or not block.shape or step.name == "axis_index"):
            return note  # a count or an offset, which is meant to differ
        grid, axes = step.place.grid, _axes(step)
        comparable = any(list(forms.layouts(block.shape, whole.shape, grid, axes)) for whole in wholes)
        if not (comparable or pooled or (self._shapes_count and step.name == "leave" and wholes)):
            return replace(note, departures=inherited, unmatched=note.from_data)
        parting = self._parting(event, wholes, operands, _allowed(event, event.result.blocks, operands))
        whole = wholes[0] if step.name in ("iota", "constant") and not pooled else None
        if step not in self._departed_at:  # in a loop, this is the iteration that matters
            self._departed_at.add(step)
            self._remember(event, operands, wholes)
        own = Departure(
            self._order, step, event.result.history, parting, whole, note.form, block.shape, bool(note.form)
        )
        return replace(note, departures=(own, *inherited)[:_KEPT])

    def _is_sound_unscaled(self, event: Event, operands: list[Note], wholes: Sequence[Array]) -> bool:
        if event.step.name == "take":
            return True
        unscaled = [
            [np.asarray(block / note.form.factor, block.dtype) for block in value.blocks]
            if note.form and note.form.factor != 1
            else value.blocks
            for value, note in zip(event.operands, operands, strict=True)
        ]
        blocks = self._rehearsal.computed(event.step, unscaled)[event.position]
        return self._form(event, list(blocks), wholes, operands)[0] is not None

    def _parting(self, event: Event, wholes: Sequence[Array], operands: list[Note], allowed: float) -> Parting:
        step, blocks = event.step, event.result.blocks
        found = [forms.difference(blocks, whole, step.place.grid, _axes(step), allowed) for whole in wholes]
        if step.name == "leave" and len(wholes) == 1 and wholes[0].shape == blocks[0].shape:
            dims = dims_of(step.params["spec"])
            regions = (step.place.grid.region(device, blocks[0].shape, dims) for device in range(len(blocks)))
            found = [forms.compared([(n, at, blocks[n][at]) for n, at in enumerate(regions)], wholes[0], allowed)]
        near = [one for one in found if one and (len(wholes) == 1 or _is_near(one))]
        parting = parting_at(event)
        parting["against"] = self._counterparts.against
        parting["exact"] = not any(note.unmatched for note in operands)
        parting["difference"] = min(near[::-1], key=lambda one: one["differing"], default=None)
        return parting


def parting_at(event: Event) -> Parting:
    return Parting(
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


def _is_near(difference: Difference) -> bool:
    """Whether one value among many is plainly the one that was meant."""
    differing, elements = difference["differing"], difference["elements"]
    return elements > 1 and (difference["factor"] is not None or differing <= elements / 2)


def _axes(step: Step) -> Axes:
    return tuple(axis for axis in step.place.manual if step.place.grid.shape[axis] > 1)


def _allowed(event: Event, blocks: Blocks, operands: list[Note]) -> float:
    if not forms.is_inexact(blocks[0]):
        return 0.0
    noises = [(note.noise, value.blocks) for note, value in zip(operands, event.operands, strict=True) if note.noise]
    if noises and event.step.name in _ADDITIVE:
        gathered = max(noise * forms.largest(held) for noise, held in noises)
        gathered *= len(blocks) if event.step.name in ("psum", "reduce_scatter") else 1
    else:
        gathered = max(noise for noise, _ in noises) * forms.largest(blocks) if noises else 0.0
    return rounding(event.step.name, blocks, [value.blocks for value in event.operands]) + gathered


def rounding(name: str, blocks: Blocks, operands: list[Blocks], at_least: float = 0.0) -> float:
    """How far one operation's own rounding can move its result. `at_least` is relative to the size of its terms."""
    if not forms.is_inexact(blocks[0]):
        return 0.0
    size, eps = forms.largest(blocks), epsilon(blocks[0].dtype)
    floats = [held for held in operands if forms.is_inexact(held[0])]
    growth = 1.0
    if name in _SUMS and floats:  # which may cancel, so the size of the terms counts too
        terms = max(1.0, max(held[0].size for held in floats) / max(1, blocks[0].size))
        sizes = list(map(forms.largest, floats))
        size, growth = max(size, max(sizes) if name == "scatter-add" else math.prod(sizes)), max(1.0, terms**0.25)
    elif name in _ADDITIVE:
        size = max([size, *map(forms.largest, floats)])
    return size * max(at_least, min(16 * growth * eps, max(4 * eps, 1e-3)))
