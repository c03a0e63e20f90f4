"""Whether a result differs only because rounding decided a near tie otherwise: an argmax, a comparison, a sign."""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from pipeline.localize.case import Case, CheckedOutput
from pipeline.localize.forms import is_inexact, largest
from pipeline.localize.gathering import assembled
from pipeline.localize.mesh import Shards, same
from pipeline.localize.operations import evaluate
from pipeline.localize.simulator import Event, Rewrite
from pipeline.localize.steps import Body, Step
from pipeline.numerics import tolerance
from pipeline.program import regroup
from pipeline.program.dtypes import TF32, epsilon
from pipeline.program.program import type_of
from pipeline.program.upcast import has_tf32
from pipeline.runtime.outputs import Array

_RANKINGS = {"argmax", "argmin", "top_k", "sort"}
_THRESHOLDS = {"round", "floor", "ceil", "sign", "lt", "le", "gt", "ge", "convert_element_type"}
# Of a decomposition, the results that are right with either sign, and the dimension along which each has its vectors.
_SIGNED = {"eigh": {0: -1}, "svd": {1: -1, 2: -2}, "qr": {0: -1, 1: -2}}
# Only these round otherwise on several devices. Scores that came through none are equal there to the last bit.
_REGROUPED = {"dot_general", "reduce_sum", "conv_general_dilated", "cumsum", "scatter-add", "fft", "psum", "pmean"}
_REGROUPED |= {"reduce_window_sum", "reduce_scatter", "reduce_prod"}
_RELABELS = {"convert_element_type", "reshape", "squeeze", "leave", "broadcast_in_dim"}
_RUNS = 24
_FIRST_RUNS = 4  # after which most of what near ties can move has moved


@dataclass(frozen=True)
class Ties:
    source: str | None
    flipped: int  # elements of the outputs
    certain: bool  # some way of breaking the ties gives each of them; else they are only within the ties' reach


@dataclass(frozen=True)
class _Choice:
    scores: Array
    dim: int | None
    eps: float  # of the narrowest type that they came through

    def slack(self, scores: Array) -> Array:
        """How far rounding may move each score: it goes with the size of the terms, and so of the row."""
        size = tolerance.magnitude(scores)
        size = np.where(size < 1e-6 * float(np.finfo(np.float32).max), size, 0)  # not a mask's stand-in for -inf
        typical = np.minimum(size.max(self.dim, keepdims=True), 8 * np.median(size, self.dim, keepdims=True))
        return np.asarray((1 if self.eps > 1e-4 else 16) * self.eps * np.maximum(size, typical))


def near_ties(case: Case) -> Ties | None:
    """They are looked for in the right program, on one device."""
    steps = list(body.walk()) if (body := case.reference) else []
    if not body or not any(map(_chooses, steps)) or any(result.is_misshapen for result in case.results):
        return None
    choices: dict[Step, _Choice] = {}
    picks: dict[int, tuple[Step, Array]] = {}  # the indices that a choice gave, by the history of what relabels them
    regrouped = sum(step.bit for step in steps if step.name in _REGROUPED)
    coarse = {epsilon(TF32): sum(step.bit for step in steps if _is_in_tf32(step))}

    def watch(event: Event) -> None:
        step, shard = event.step, event.result.shards[0]
        if is_inexact(shard):
            coarse[epsilon(shard.dtype)] = coarse.get(epsilon(shard.dtype), 0) | step.bit
        if _chooses(step):
            history = reduce(operator.or_, (value.history for value in event.operands[: 1 + _is_binary(step)]))
            scores = event.operands[0].shards[0]
            if history & regrouped:
                dim = step.params.get("dimension", step.params.get("axis", step.params.get("axes", [-1])))
                eps = max(eps for eps, bits in coarse.items() if bits & history)
                choice = _Choice(scores, int(np.ravel(dim)[0]) if scores.ndim else None, eps)
                if step.name not in _THRESHOLDS or _is_near_threshold(choice, event):
                    choices[step] = choice
                if step.name in _RANKINGS and not is_inexact(shard) and not event.path:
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
    is_signed = any(step.name in _SIGNED for step in chosen)  # each element alone may have been given its own sign
    if certain is None or (is_signed and not certain):
        return None
    return Ties(chosen[0].place.source, flipped, certain and not is_signed)


def _chooses(step: Step) -> bool:
    if step.eqn is None or step.name not in (*_RANKINGS, *_THRESHOLDS, *_SIGNED):
        return False
    operand, result = (type_of(atom.aval).dtype for atom in (step.eqn.invars[0], step.eqn.outvars[0]))
    is_cast = step.name == "convert_element_type"
    return bool(jnp.issubdtype(operand, jnp.floating) and not (is_cast and jnp.issubdtype(result, jnp.inexact)))


def _is_binary(step: Step) -> bool:
    return step.name in _THRESHOLDS and len(step.inputs) == 2


def _is_in_tf32(step: Step) -> bool:
    return step.name in regroup.PRODUCTS and step.params["precision"] != regroup.EXACT and has_tf32()


def _is_near_threshold(choice: _Choice, event: Event) -> bool:
    operands = [value.shards for value in event.operands]
    moved = (_jittered(choice, np.random.default_rng(0), sign, event.step, operands)[0][0] for sign in (1, -1))
    return any(not same(shard, event.result.shards[0]) for shard in moved)


def _picks_equals(choice: _Choice, indices: Array, result: CheckedOutput) -> bool:
    """Whether the output holds positions, none twice, whose scores are those of the reference's but for rounding."""
    held = assembled(result.held)
    if any(not np.array_equal(held[region], shard) for _, region, shard in result.held):
        return False
    scores, dim = choice.scores.astype(np.float64), choice.dim or 0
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
    wrong_count = sum(int(mask.sum()) for mask in unexplained)
    reach = {position: np.zeros(result.expected.shape) for position, result in wrong.items()}

    def beyond_reach(times: int) -> list[Array]:
        """For each element that is unexplained."""
        return [
            (tolerance.distance(shard, wrong[position].expected[region]) > times * reach[position][region])[mask]
            for mask, (position, region, shard) in zip(unexplained, pieces, strict=True)
        ]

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
        if run + 1 == _FIRST_RUNS and np.concatenate(beyond_reach(8)).sum() > 0.9 * wrong_count:
            return None
    return None if any(beyond.any() for beyond in beyond_reach(2)) else False


def _jittered(
    choice: _Choice, random: np.random.Generator, sign: int, step: Step, operands: list[Shards]
) -> list[Shards]:
    scores = operands[0][0]
    if step.name in _SIGNED:
        results, signs = evaluate(step, operands, 1), sign * random.choice([-1, 1], max(scores.shape))
        for position, dim in _SIGNED[step.name].items():
            for (vectors,) in results[position : position + 1]:
                along = signs[: vectors.shape[dim]].reshape(-1, *[1] * (-1 - dim))
                results[position] = [vectors * along.astype(vectors.dtype)]
        return results
    # Two scores change places by the difference of their moves; one alone must be moved far enough to cross.
    least = 1.0 if step.name in _THRESHOLDS else 0.0
    moves = random.uniform(least, 1.5, scores.shape) * random.choice([-sign, sign], scores.shape)
    if step.name in _THRESHOLDS:  # what is exact, as a ReLU's zero or a value that was rounded before, is so anywhere
        moves = np.where(scores == np.round(scores), 0, moves)
    moved = scores.astype(np.float64) + moves * choice.slack(scores)
    return evaluate(step, [[np.asarray(moved, scores.dtype)], *operands[1:]], 1)


def _beyond(held: Array, other: Array, result: CheckedOutput, region: Any = ...) -> Array:
    allowed = np.zeros(())
    if is_inexact(held):
        # The measured noise holds flips too, which must excuse nothing here. The jitter is in a top_k's values.
        eps = epsilon(held.dtype)
        allowed = np.minimum(result.allowed[region], max(1e-3, 8 * eps) * largest([result.expected]))
        allowed = allowed + 64 * min(eps, 1e-4) * tolerance.magnitude(other)
    return np.asarray(tolerance.distance(held, other) > allowed)
