"""The fault in what the user wrote: where the runs diverge, and which change makes the result right."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

from pipeline.localize import edits
from pipeline.localize.case import Case
from pipeline.localize.counterparts import Counterparts, OneDeviceRun, Pool
from pipeline.localize.divergences import Departure, Lockstep, Walk, Watcher, divergence_at, operation
from pipeline.localize.draws import DRAWS
from pipeline.localize.fixes import CandidateFix, CandidateFixes
from pipeline.localize.forms import difference
from pipeline.localize.limits import CannotLocalizeError
from pipeline.localize.operations import COLLECTIVES
from pipeline.localize.routes import MOVES, Routes
from pipeline.localize.simulator import Event, Rewrite
from pipeline.localize.steps import Body, Step
from pipeline.results.location import Divergence, Fault, FaultEdit, Location, located
from pipeline.runtime.outputs import Array

_MOST_FAULTS = 4
_MOST_TRIALS = 128  # for each fault; a trial runs the program once
_TRIALS_S = 20.0  # for all of them


@dataclass(frozen=True)
class OwnStream:
    """The result differs only as it must, because each device draws numbers of its own."""

    source: str | None
    rest_agrees: bool  # given the same numbers


@dataclass(frozen=True)
class _State:
    """The program with some fixes made."""

    fixes: tuple[CandidateFix, ...]
    walk: Walk
    wrong: list[int]  # outputs

    @property
    def departures(self) -> list[Departure]:
        found = {one.step: one for position in self.wrong for one in self.walk.notes[position].departures}
        return self.walk.ranked(found.values())

    @cached_property
    def gradients(self) -> set[int]:
        """The outputs that come through a backward pass."""
        backward = sum(step.bit for step in self.walk.operands if step.place.backward)
        return {position for position, value in enumerate(self.walk.outputs) if value.history & backward}

    def led_through(self, step: Step) -> bool:
        return any(self.walk.outputs[position].history & step.bit for position in self.wrong)


class FaultFinder:
    def __init__(self, case: Case, wrong: list[int], in_full: Case | None = None) -> None:
        """`wrong` are the outputs that come out wrong step by step too. `case` may be `in_full`, shortened."""
        self._case, self._wrong, self._in_full = case, wrong, in_full
        self._found: list[CandidateFix] = []  # what to report if no fix can be confirmed; the best is last
        self._varied: dict[int, Case] = {}
        self._lends = False  # one device's random numbers: a trial is then judged beside it, not by the reference

    def run(self) -> Location | OwnStream:
        walk = self._compare(())
        state = whole = _State((), walk, self._wrong)
        draws = list(filter(whole.led_through, [*walk.draws.own, *walk.draws.repeated, *self._indexed_draws]))
        misdrawn = next(self._misdrawn(whole), None)
        if draws and self._has_one_device:
            self._lends = True
            state = replace(state, wrong=[n for n in self._wrong if self._differs_from_one_device(walk, n, draws)])
        if draws and not misdrawn and not self._case.replicas_differ and (stream := self._own_stream(state, draws)):
            return stream
        misplacing, moved_wrongly = self._misplacing(state)
        fixes, is_fixed = self._fixed(state, misplacing)
        if self._case.is_own_reference:  # whose result is that of the first device, which any reduction may give
            fixes, is_fixed = [replace(fix, instead=None) for fix in fixes if fix.cause == "false_replica"], False
        faults = [misdrawn[0], *fixes] if misdrawn else fixes
        divergence = misdrawn[1] if misdrawn else moved_wrongly or self._divergence(state, fixes if is_fixed else [])
        if divergence is None and not faults:
            why = "it is wrong on one device too" if self._case.single() else "it cannot be traced for one device"
            return located(untold=f"there is nothing to compare with: {why}, and the reference cannot be followed")
        suspects = [] if faults else misplacing or _suspects(state)
        if not faults and misplacing:
            faults = [CandidateFix("misplaced", misplacing[0], misplacing[0].place.axes, {})]
        found = located(divergence, [self._fault(fix, is_tried=is_fixed) for fix in faults], mended=is_fixed)
        lines = list(dict.fromkeys(filter(None, (step.place.source for step in suspects))))
        return found | {"suspects": lines if lines[1:] else []}

    def _misplacing(self, state: _State) -> tuple[list[Step], Divergence | None]:
        """The steps that moved the wrong elements, and where those were first used."""
        if not any(step.name in MOVES and step.place.axes and not form for step, form in state.walk.forms.items()):
            return [], None
        routes = Routes()
        with contextlib.suppress(Exception):  # the divergence stands without it
            self._compare((), watcher=routes.watch)
        steps = [step for step in routes.at_fault() if state.led_through(step) and not step.place.backward]
        if not (steps and routes.divergence):
            return [], None
        return steps, routes.divergence | {"against": "one_device" if self._has_one_device else "reference"}

    @cached_property
    def _indexed_draws(self) -> list[Step]:
        """Those whose key depends on `axis_index`, if that makes even one device's differ from the reference's."""
        steps = list(self._case.sharded().walk())
        indices, found = sum(step.bit for step in steps if step.name == "axis_index"), []

        def watch(event: Event) -> None:
            if event.step.name in DRAWS and event.operands[0].history & indices:
                found.append(event.step)

        if indices and any(step.name in DRAWS for step in steps) and not self._one_device_is_right:
            self._case.simulator().finish(watch)
        return found

    @cached_property
    def _one_device_is_right(self) -> bool:
        single = self._case.single() if self._case.devices > 1 else None
        return bool(single and not self._case.wrong_among(self._case.on_one_device(single).finish()))

    @property
    def _has_one_device(self) -> bool:
        return self._one_device_is_right or bool(self._indexed_draws and self._case.single())

    @cached_property
    def _right_reference(self) -> Body | None:
        bodies = filter(None, (trace() for trace in self._case.references))
        return next((b for b in bodies if not self._case.wrong_among(self._case.on_one_device(b).finish())), None)

    @cached_property
    def _pool(self) -> Pool | None:
        return Pool(self._case.on_one_device(self._right_reference)) if self._right_reference else None

    def _compare(
        self,
        fixes: Sequence[CandidateFix],
        harmless: Collection[Step] = (),
        case: Case | None = None,
        watcher: Watcher | None = None,
    ) -> Walk:
        case = case or self._case
        chosen: Counterparts = _Nothing()
        if self._has_one_device and (single := case.single()):
            chosen = OneDeviceRun(case.sharded(), single, case.on_one_device(single))
        elif self._pool:
            chosen = self._pool
        shapes_count = any(result.is_misshapen for result in case.results)
        given = {step for fix in fixes for step in fix.given if self._has_one_device}
        simulator = case.simulator(_rewrites(fixes))
        return Lockstep(simulator, chosen, harmless, given, shapes_count=shapes_count, watcher=watcher).run()

    def _differs_from_one_device(self, walk: Walk, position: int, draws: list[Step]) -> bool:
        note, history = walk.notes[position], walk.outputs[position].history
        return not (note.form and note.form.is_plain and any(step.bit & history for step in draws))

    def _own_stream(self, state: _State, draws: list[Step]) -> OwnStream | None:
        walk = state.walk
        loose = sum({step.bit for step in draws if not (self._lends and walk.draws.own.get(step, True))})
        if not all(walk.outputs[position].history & loose for position in state.wrong):
            return None
        first = min(draws, key=lambda step: step.number)
        return OwnStream(first.place.source, rest_agrees=not state.wrong)

    def _wrong_with(self, fixes: Sequence[CandidateFix], case: Case | None = None) -> list[int]:
        case = case or self._case
        try:
            if not self._lends and any(fix.given for fix in fixes):
                return case.wrong_among(self._compare(fixes, (), case).outputs)
            if not self._lends:
                return case.wrong_among(case.simulator(_rewrites(fixes)).finish())
            notes = self._compare(fixes, (), case).notes
            return [position for position, note in enumerate(notes) if not (note.form and note.form.is_plain)]
        except (TypeError, ValueError, IndexError):  # the changed shapes do not go together
            return list(range(len(case.results) + 1))

    def _holds(self, fixes: Sequence[CandidateFix], but_for: Collection[int] = ()) -> bool:
        """On the varied inputs and through every iteration too. On the given ones a wrong fix can pass by chance."""
        case = self._case
        right = self._right_reference or (case.single() if self._has_one_device else None)
        if right is None and case.variations():
            raise CannotLocalizeError("nothing can be traced that says what is right on other inputs")
        for number, vary in enumerate(case.variations()):
            if right and number not in self._varied:
                self._varied[number] = replace(case, inputs=vary(list(case.inputs))).answered_by(right)
            if set(self._wrong_with(fixes, self._varied[number])) - set(but_for):
                return False
        return bool(but_for) or not (self._in_full and self._wrong_with(fixes, self._in_full))

    def _fixed(self, state: _State, misplacing: list[Step]) -> tuple[list[CandidateFix], bool]:
        """The fewest fixes that were found to make the result right; or else one whose cause is evident."""
        # Out of time or memory, or with a fix that cannot be simulated, what has been found still stands.
        with contextlib.suppress(Exception), self._case.limits.part("trying fixes", _TRIALS_S):
            while state.wrong and len(state.fixes) < _MOST_FAULTS:
                further = self._one_more(state, [] if state.fixes else misplacing)
                if further is None:
                    break
                state = further
            if not state.wrong:
                needed = list(state.fixes)
                for fix in state.fixes[:-1]:
                    fewer = [other for other in needed if other is not fix]
                    if not self._wrong_with(fewer) and self._holds(fewer):
                        needed = fewer
                return [fix for fix in needed if not any(fix.is_derived_from(other) for other in needed)], True
        return self._found[-1:], False

    def _one_more(self, state: _State, misplacing: list[Step]) -> _State | None:
        steps = [step for step in state.walk.operands if state.led_through(step)]
        departures, taken = state.departures, {step for one in state.fixes for step in (*one.rewrites, *one.given)}
        proposed = CandidateFixes(state.walk, steps, departures, misplacing, self._case.devices)
        new = (one for one in proposed if taken.isdisjoint([*one.rewrites, *one.given]))
        if state.fixes and state.gradients >= {*state.wrong} and not state.fixes[0].step.place.backward:
            new = (one for one in new if one.is_derived_from(state.fixes[-1]))
        tried = []
        for fix in itertools.islice(new, _MOST_TRIALS):
            first, fixes = bool(departures) and fix.step is departures[0].step, (*state.fixes, fix)
            if first and fix.evident and not (fix.rewrites or fix.given or self._found):  # it cannot be tried
                self._found.append(fix)
            wrong = self._wrong_with(fixes)
            # A fix changes the gradient too, but the simulator has that of the old text.
            mends_forward = state.gradients >= {*wrong} and not state.gradients >= {*state.wrong}
            if not wrong or mends_forward:
                self._found.append(fixes[0])
                if self._holds(fixes, but_for=state.gradients if wrong else ()):
                    return _State(fixes, self._compare(fixes) if wrong else state.walk, wrong)
                self._found.pop()
            elif len(wrong) <= len(self._case.results) and (first or len(wrong) < len(state.wrong)):
                tried.append((fix, wrong))
        for fix, wrong in sorted(tried, key=lambda one: len(one[1]))[:_MOST_FAULTS]:
            further = _State((*state.fixes, fix), self._compare((*state.fixes, fix)), wrong)
            is_gone = not misplacing and all(one.step is not fix.step for one in further.departures)
            if len(wrong) < len(state.wrong) or is_gone:
                self._found += [fix] * (not state.fixes and (fix.evident or len(wrong) < len(state.wrong)))
                return further
        return None

    def _divergence(self, state: _State, fixes: list[CandidateFix]) -> Divergence | None:
        departures = state.departures
        if departures and fixes and departures[0].step is not fixes[0].step:
            # What differs from one device in the fixed program too, as an offset does, is not where it goes wrong.
            with contextlib.suppress(CannotLocalizeError):
                harmless = {step for step, form in self._compare(fixes).forms.items() if not form or form.factor != 1}
                if departures[0].step in harmless:
                    departures = replace(state, walk=self._compare((), harmless)).departures or departures
        if departures:
            return departures[0].divergence
        if not state.wrong or not (self._has_one_device or self._right_reference):
            return None
        # Every value is one that the other side has too, or within the rounding of a far larger neighbour.
        value, result = state.walk.outputs[state.wrong[0]], self._case.results[state.wrong[0]]
        if value.producer is None:
            return None
        divergence = divergence_at(Event((), value.producer, 0, [], value))
        divergence["against"], divergence["exact"] = "one_device" if self._has_one_device else "reference", False
        if not result.is_misshapen:
            shards = self._case.simulator().finish()[state.wrong[0]].shards
            divergence["difference"] = difference(
                shards, result.expected, value.producer.place.mesh, (), result.allowed
            )
        return divergence

    def _misdrawn(self, state: _State) -> Iterator[tuple[CandidateFix, Divergence]]:
        for step, draw in state.walk.draws.repeated.items():
            if state.led_through(step):
                changes = edits.at(step, partial(edits.fold_in, axes=draw.axes))
                yield CandidateFix("same_key", step, draw.axes, {}, changes), draw.divergence
        for step, draw in state.walk.draws.unequal.items():
            if state.led_through(step) and self._case.replicas_differ:
                yield CandidateFix("different_keys", step, draw.axes, {}), draw.divergence

    def _fault(self, fix: CandidateFix, *, is_tried: bool) -> Fault:
        return Fault(
            cause=fix.cause,
            source=fix.span.source if fix.span else fix.step.place.source,
            operation=operation(fix.step),
            backward=fix.step.place.backward,
            axes=list(fix.axes),
            position=fix.step.params.get("position"),
            origin=fix.origin.place.source if fix.origin else None,
            origin_backward=bool(fix.origin and fix.origin.place.backward),
            instead=fix.instead,
            edits=[
                FaultEdit(source=change.span.source, old=change.old, new=change.new, shared=self._is_shared(change))
                for change in fix.changes
                if is_tried
            ],
        )

    def _is_shared(self, change: edits.Replacement) -> bool:
        """Whether its text also runs outside a shard_map. The last reference may be the program itself, unsharded."""
        sharded, references = self._case.sharded(), self._case.references
        is_per_shard = any(step.params.get("of_strategy") for step in sharded.walk())
        bodies = [sharded, *filter(None, (trace() for trace in (references if is_per_shard else references[:-1])))]
        outside = (step for body in bodies for step in body.walk() if not step.place.manual and step.name != "leave")
        return any(change.span in step.place.stack for step in outside)


class _Nothing:
    against: Literal["one_device"] = "one_device"

    def of(self, event: Event) -> list[Array]:
        return []


def _suspects(state: _State) -> list[Step]:
    """From the last sound values, through the first divergence, to the collective that might have made it whole."""
    if not (departures := state.departures):
        return []
    first, histories = departures[0], state.walk.histories
    later = [step for step, history in histories.items() if history & first.step.bit and state.led_through(step)]
    end = next((step for step in later if step.name in COLLECTIVES and not step.place.backward), first.step)
    bits = first.unsound | sum(step.bit for step in later if step.bit & histories[end])
    steps = [step for step in histories if step.bit & bits]
    picks = first.step.name in ("slice", "dynamic_slice", "gather")  # any other step only shows what it was given
    return [first.step, *steps] if picks else steps


def _rewrites(fixes: Sequence[CandidateFix]) -> dict[Step, Rewrite]:
    return {step: rewrite for fix in fixes for step, rewrite in fix.rewrites.items()}
