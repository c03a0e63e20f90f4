"""Rounding that widening cannot take out: of constants, which JAX rounds as it traces, and at bit casts and callbacks.

`x * 0.1` and `x / 10` differ by 0.1% in bfloat16, upcast or not. So before an upcast result is called wrong, both
programs are run with those values moved as far as rounding may have, and the error is held against that movement.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pipeline.numerics import tolerance
from pipeline.numerics.comparison import Comparison
from pipeline.numerics.tolerance import Gap
from pipeline.program.upcast import Constant, Perturbation, Upcast
from pipeline.runtime.outputs import Bounds, Output
from pipeline.wording import listed

_PERTURBATIONS = 4
_LARGEST_FACTOR = 2  # a largest element varies more from run to run than a length does

_Moves = dict[str, Gap]


def excused(comparison: Comparison, rerun: Callable[[Upcast], list[Output]]) -> Comparison:
    """`trial` is upcast and wrong. `rerun` runs its program under another upcast."""
    ranks, ours, answer = comparison.problem.ranks, comparison.upcast, comparison.answer
    assert ours is not None
    upcast = answer.truth.upcast if answer else None
    their_constants, their_opaque = ranks.broadcast((upcast.constants, upcast.opaque) if upcast else (set(), set()))
    leaves = comparison.judgement.leaves
    if comparison.judgement.error is None:
        return comparison

    def our_moves(perturbation: Perturbation) -> _Moves:
        return _moves(comparison, rerun(Upcast(comparison.low_precision_types, perturbation)))

    def their_moves(perturbation: Perturbation) -> _Moves:
        moves = {}
        if answer and (source := comparison.problem.reference.upcastable):
            perturbed = source.upcast_by(Upcast(comparison.low_precision_types, perturbation))
            moves = tolerance.gaps(perturbed(answer.arguments(perturbed)), answer.outputs)
        return ranks.broadcast(moves)

    sides = {
        our_moves: list(_perturbations(ours.constants - their_constants, ours.opaque)),
        their_moves: list(_perturbations(their_constants - ours.constants, their_opaque)),
    }
    seen: dict[object, list[_Moves]] = {side: [] for side in sides}
    for side, perturbation in (
        (side, perturbations[n])
        for n in range(_PERTURBATIONS)
        for side, perturbations in sides.items()
        if n < len(perturbations)
    ):
        seen[side].append(side(perturbation))
        room = {path: _room([[moves[path] for moves in runs] for runs in seen.values()]) for path in leaves}
        if all(_within(leaf.gap, room[path]) for path, leaf in leaves.items() if leaf.wrong):
            in_float32 = {
                path: replace(leaf, wrong=False, allowed=leaf.allowed and max(leaf.allowed, room[path].largest))
                for path, leaf in leaves.items()
            }
            causes = [*sorted(ours.opaque | their_opaque), *["constants"] * (ours.constants != their_constants)]
            note = f"The rounding of {listed(causes)} remains, and explains the difference."
            bound = max(room[path].largest for path, leaf in leaves.items() if leaf.wrong)
            ok = comparison.saying(status="ok", reason=None, tolerance=bound, replicas_differ=False, leaves=in_float32)
            return replace(ok, note=note)
    return comparison


def _perturbations(constants: set[Constant], opaque: set[str]) -> Iterator[Perturbation]:
    """One number need only move up and down."""
    alone = not opaque and len(constants) == 1 and isinstance(next(iter(constants)), float)
    for number in range(2 if alone else _PERTURBATIONS if constants or opaque else 0):
        yield Perturbation(number, tuple(sorted(constants, key=repr)))


def _moves(comparison: Comparison, perturbed: list[Output]) -> _Moves:
    mine = {
        (output.path, block.bounds): tolerance.finite_gap(block.data, moved.data)
        for output, other in zip(comparison.outputs, perturbed, strict=True)
        for block, moved in zip(output.blocks, other.blocks, strict=True)
    }
    regions: dict[str, dict[Bounds, Gap]] = {output.path: {} for output in comparison.outputs}
    for gaps in comparison.problem.ranks.all_gather(mine):
        for (path, bounds), gap in gaps.items():
            regions[path][bounds] = gap
    return {path: Gap.joined(gaps.values()) for path, gaps in regions.items()}


def _room(sides: list[list[Gap]]) -> Gap:
    length = sum(max((gap.length for gap in runs), default=0.0) for runs in sides)
    largest = sum(max((gap.largest for gap in runs), default=0.0) for runs in sides)
    return Gap(length, _LARGEST_FACTOR * largest)


def _within(gap: Gap, room: Gap) -> bool:
    return gap.length <= room.length and gap.largest <= room.largest
