"""Whether a result differs only because an argmax, a top_k or a sort chose otherwise between nearly equal values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.localize.case import Case, CheckedOutput
from pipeline.localize.forms import is_inexact, largest
from pipeline.localize.gathering import assembled
from pipeline.localize.mesh import Shards
from pipeline.localize.operations import evaluate
from pipeline.localize.simulator import Event, Rewrite
from pipeline.localize.steps import Body, Step
from pipeline.numerics import tolerance
from pipeline.program.dtypes import epsilon
from pipeline.runtime.outputs import Array

_CHOICES = {"argmax", "argmin", "top_k", "sort"}
# Only these round otherwise on several devices. Scores that came through none are equal there to the last bit.
_REGROUPED = {"dot_general", "reduce_sum", "conv_general_dilated", "cumsum", "scatter-add", "fft", "psum", "pmean"}
_REGROUPED |= {"reduce_window_sum", "reduce_scatter", "reduce_prod"}
_RELABELS = {"convert_element_type", "reshape", "squeeze", "leave", "broadcast_in_dim"}
_RUNS = 24


@dataclass(frozen=True)
class Ties:
    source: str | None
    flipped: int  # elements of the outputs
    certain: bool  # some way of breaking the ties gives each of them; else they are only within the ties' reach


@dataclass(frozen=True)
class _Choice:
    scores: Array
    dim: int
    eps: float  # of the narrowest type that they came through

    def slack(self, scores: Array) -> Array:
        """How far rounding may move each score: it goes with the size of the terms, and so of the row."""
        size = tolerance.magnitude(scores)
        size = np.where(size < 1e-6 * float(np.finfo(np.float32).max), size, 0)  # not a mask's stand-in for -inf
        typical = np.minimum(size.max(self.dim, keepdims=True), 8 * np.median(size, self.dim, keepdims=True))
        return np.asarray((1 if self.eps > 1e-4 else 16) * self.eps * np.maximum(size, typical))


def near_ties(case: Case, body: Body) -> Ties | None:
    """`body` is the right program, on one device."""
    steps = list(body.walk())
    if not any(step.name in _CHOICES for step in steps) or any(result.is_misshapen for result in case.results):
        return None
    choices: dict[Step, _Choice] = {}
    picks: dict[int, tuple[Step, Array]] = {}  # the indices that a choice gave, by the history of what relabels them
    regrouped = sum(step.bit for step in steps if step.name in _REGROUPED)
    coarse: dict[float, int] = {}

    def watch(event: Event) -> None:
        step, shard = event.step, event.result.shards[0]
        if is_inexact(shard):
            coarse[epsilon(shard.dtype)] = coarse.get(epsilon(shard.dtype), 0) | step.bit
        if step.name in _CHOICES and is_inexact(scores := event.operands[0].shards[0]):
            history = event.operands[0].history
            if history & regrouped and scores.dtype.kind != "c":
                dim = step.params.get("dimension", step.params.get("axis", step.params.get("axes", [-1])))
                eps = max(eps for eps, bits in coarse.items() if bits & history)
                choices[step] = _Choice(scores, dim if isinstance(dim, int) else dim[0], eps)
                if not is_inexact(shard) and not event.path:
                    picks[event.result.history] = step, shard
        elif step.name in _RELABELS and event.operands[0].history in picks:
            picks[event.result.history] = picks[event.operands[0].history]

    outputs = case.on_one_device(body).finish(watch)
    if len(outputs) != len(case.results):
        return None
    wrong = {position: result for position, result in enumerate(case.results) if result.error}
    chosen = [step for step in choices if any(outputs[position].history & step.bit for position in wrong)]
    if not wrong or not all(any(outputs[position].history & step.bit for step in chosen) for position in wrong):
        return None
    flipped = sum(int(_beyond(assembled(result.held), result.expected, result).sum()) for result in wrong.values())
    for position, result in list(wrong.items()):
        step, indices = picks.get(outputs[position].history, (None, None))
        if step and indices is not None and indices.size == result.expected.size:
            if not _picks_equals(choices[step], indices, result):
                return None
            del wrong[position]
    certain = _within_reach(case, body, {step: choices[step] for step in chosen}, wrong) if wrong else True
    return None if certain is None else Ties(chosen[0].place.source, flipped, certain)


def _picks_equals(choice: _Choice, indices: Array, result: CheckedOutput) -> bool:
    """Whether the output holds positions, none twice, whose scores are those of the reference's but for rounding."""
    held = assembled(result.held)
    if any(not np.array_equal(held[region], shard) for _, region, shard in result.held):
        return False
    scores, dim = choice.scores.astype(np.float64), choice.dim
    shape = indices.shape if indices.ndim == scores.ndim else np.expand_dims(indices, dim).shape
    held, expected = (array.reshape(shape).astype(np.intp) for array in (held, result.expected))
    if any(((array < 0) | (array >= scores.shape[dim])).any() for array in (held, expected)):
        return False
    gap = tolerance.distance(np.take_along_axis(scores, held, dim), np.take_along_axis(scores, expected, dim))
    slack = np.take_along_axis(choice.slack(scores), expected, dim)
    return bool((gap <= 2 * slack).all() and np.diff(np.sort(held, dim), axis=dim).all())


def _within_reach(case: Case, body: Body, choices: dict[Step, _Choice], wrong: dict[int, CheckedOutput]) -> bool | None:
    """True if each wrong element comes out as it is held when ties are broken at random; None if one never moves."""
    pieces = [(position, region, shard) for position, result in wrong.items() for _, region, shard in result.held]
    unexplained = [_beyond(shard, wrong[n].expected[region], wrong[n], region) for n, region, shard in pieces]
    reach = {position: np.zeros(result.expected.shape) for position, result in wrong.items()}
    for run in range(_RUNS):
        # In pairs of opposite signs, so that every tie between two is broken both ways.
        random, sign = np.random.default_rng(run // 2), (-1) ** run
        rewrites: dict[Step, Rewrite] = {
            step: partial(_jittered, choice, random, sign) for step, choice in choices.items()
        }
        outputs = case.on_one_device(body, rewrites).finish()
        for position, result in wrong.items():
            moved = tolerance.distance(outputs[position].shards[0], result.expected)
            reach[position] = np.maximum(reach[position], moved)
        for number, (position, region, shard) in enumerate(pieces):
            other = outputs[position].shards[0][region]
            unexplained[number] = unexplained[number] & _beyond(shard, other, wrong[position], region)
        if not any(mask.any() for mask in unexplained):
            return True
    for mask, (position, region, shard) in zip(unexplained, pieces, strict=True):
        error = tolerance.distance(shard, wrong[position].expected[region])
        if (mask & (error > 2 * reach[position][region])).any():
            return None
    return False


def _jittered(
    choice: _Choice, random: np.random.Generator, sign: int, step: Step, operands: list[Shards]
) -> list[Shards]:
    scores = operands[0][0]
    moved = scores.astype(np.float64) + sign * random.uniform(-1.5, 1.5, scores.shape) * choice.slack(scores)
    return evaluate(step, [[moved.astype(scores.dtype)], *operands[1:]], 1)


def _beyond(held: Array, other: Array, result: CheckedOutput, region: Any = ...) -> Array:
    allowed: Array = result.allowed[region]
    if is_inexact(held):
        # The measured noise holds flips too, which must excuse nothing here. The jitter is in a top_k's values.
        eps = epsilon(held.dtype)
        allowed = np.minimum(allowed, max(1e-3, 8 * eps) * largest([result.expected]))
        allowed = allowed + 64 * min(eps, 1e-4) * tolerance.magnitude(other)
    return np.asarray(tolerance.distance(held, other) > allowed)
