"""Rounding that widening cannot take out: of constants, which JAX rounds as it traces, and at bit casts and callbacks.

`x * 0.1` and `x / 10` differ by 0.1% in bfloat16, widened or not. So before a widened result is called wrong, both
programs are run with those values moved as far as rounding may have, and the error is held against that movement.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pipeline.numerics import tolerance
from pipeline.numerics.comparison import Trial
from pipeline.numerics.tolerance import Gap
from pipeline.program.upcast import Constant, Jolt, Widening
from pipeline.runtime.outputs import Bounds, Output
from pipeline.wording import listed

_JOLTS = 4
_LARGEST_FACTOR = 2  # a largest element varies more from run to run than a length does

_Moves = dict[str, Gap]


def excused(trial: Trial, rerun: Callable[[Widening], list[Output]]) -> Trial:
    """`trial` is widened and wrong. `rerun` runs its program under another widening."""
    ranks, ours, answer = trial.problem.ranks, trial.widening, trial.answer
    assert ours is not None
    widening = answer.truth.widening if answer else None
    their_constants, their_opaque = ranks.broadcast(
        (widening.constants, widening.opaque) if widening else (set(), set())
    )
    leaves = trial.judgement.leaves
    if trial.judgement.error is None:
        return trial

    def our_moves(jolt: Jolt) -> _Moves:
        return _moves(trial, rerun(Widening(trial.narrow_types, jolt)))

    def their_moves(jolt: Jolt) -> _Moves:
        moves = {}
        if answer and (source := trial.problem.reference.widenable):
            jolted = source.widened(Widening(trial.narrow_types, jolt))
            moves = tolerance.gaps(jolted(answer.arguments(jolted)), answer.outputs)
        return ranks.broadcast(moves)

    sides = {
        our_moves: list(_jolts(ours.constants - their_constants, ours.opaque)),
        their_moves: list(_jolts(their_constants - ours.constants, their_opaque)),
    }
    seen: dict[object, list[_Moves]] = {side: [] for side in sides}
    for side, jolt in ((side, jolts[n]) for n in range(_JOLTS) for side, jolts in sides.items() if n < len(jolts)):
        seen[side].append(side(jolt))
        room = {path: _room([[moves[path] for moves in runs] for runs in seen.values()]) for path in leaves}
        if all(_within(leaf.gap, room[path]) for path, leaf in leaves.items() if leaf.wrong):
            widened = {
                path: replace(leaf, wrong=False, allowed=leaf.allowed and max(leaf.allowed, room[path].largest))
                for path, leaf in leaves.items()
            }
            causes = [*sorted(ours.opaque | their_opaque), *["constants"] * (ours.constants != their_constants)]
            note = f"The rounding of {listed(causes)} remains, and explains the difference."
            bound = max(room[path].largest for path, leaf in leaves.items() if leaf.wrong)
            ok = trial.saying(status="ok", reason=None, tolerance=bound, replicas_differ=False, leaves=widened)
            return replace(ok, note=note)
    return trial


def _jolts(constants: set[Constant], opaque: set[str]) -> Iterator[Jolt]:
    """One number need only move up and down."""
    alone = not opaque and len(constants) == 1 and isinstance(next(iter(constants)), float)
    for number in range(2 if alone else _JOLTS if constants or opaque else 0):
        yield Jolt(number, tuple(sorted(constants, key=repr)))


def _moves(trial: Trial, jolted: list[Output]) -> _Moves:
    mine = {
        (output.path, block.bounds): tolerance.finite_gap(block.data, moved.data)
        for output, other in zip(trial.outputs, jolted, strict=True)
        for block, moved in zip(output.blocks, other.blocks, strict=True)
    }
    regions: dict[str, dict[Bounds, Gap]] = {output.path: {} for output in trial.outputs}
    for gaps in trial.problem.ranks.all_gather(mine):
        for (path, bounds), gap in gaps.items():
            regions[path][bounds] = gap
    return {path: Gap.joined(gaps.values()) for path, gaps in regions.items()}


def _room(sides: list[list[Gap]]) -> Gap:
    length = sum(max((gap.length for gap in runs), default=0.0) for runs in sides)
    largest = sum(max((gap.largest for gap in runs), default=0.0) for runs in sides)
    return Gap(length, _LARGEST_FACTOR * largest)


def _within(gap: Gap, room: Gap) -> bool:
    return gap.length <= room.length and gap.largest <= room.largest
