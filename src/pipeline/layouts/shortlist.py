"""Which candidate to compile next: a promising one, unlike those tried, by an estimate that those have corrected."""

import numpy as np
from numpy.typing import NDArray

from pipeline.analysis.selection import grouped
from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.candidates import LayoutCandidate
from pipeline.layouts.estimate import Estimator

_LONGEST = 300  # for each number of axes
_PRICE_OF_LIKENESS = 0.15  # of the like of one that was tried; it falls off with the distance
_PRICE_OF_HASTE = 1.3
_LEAST_DISTANCE = 1e-6


class Shortlist:
    def __init__(
        self, candidates: list[LayoutCandidate], anatomy: Anatomy, estimator: Estimator, limit: int | None
    ) -> None:
        self._anatomy, self._estimator, self._limit = anatomy, estimator, limit
        ranked = sorted(candidates, key=lambda candidate: candidate.cost(limit))
        by_axes = grouped(ranked, lambda candidate: len(candidate.axes)).values()
        self._candidates = [candidate for alike in by_axes for candidate in alike[:_LONGEST]]
        self._traits = np.array([self._traits_of(candidate) for candidate in self._candidates])
        self._distances: dict[LayoutCandidate, NDArray[np.float64]] = {}  # from each that was taken, to all
        self._errors: dict[LayoutCandidate, tuple[float, float]] = {}  # of time and memory, as logarithms

    def take(self) -> LayoutCandidate | None:
        nearest = np.min([*self._distances.values(), np.full(len(self._candidates), np.inf)], axis=0)
        factors = np.ones((len(self._candidates), 2))
        if self._errors:  # of the nearer ones most
            shares = np.exp(-np.array([self._distances[candidate] for candidate in self._errors])).T + 1e-12
            factors = np.exp(shares @ np.array([*self._errors.values()]) / shares.sum(axis=1, keepdims=True))
        costs = {
            position: candidate.cost(self._limit, *factors[position])
            * (1 + _PRICE_OF_LIKENESS * np.exp(-3 * nearest[position]))
            for position, candidate in enumerate(self._candidates)
            if nearest[position] > _LEAST_DISTANCE
        }
        if not costs:
            return None
        # The compiler follows a plain layout best, so the first has one axis and the second two, if they can.
        most_axes = len(self._distances) + 1
        best = min(costs, key=lambda at: costs[at] * _PRICE_OF_HASTE ** (len(self._candidates[at].axes) > most_axes))
        self.mark(self._candidates[best])
        return self._candidates[best]

    def mark(self, candidate: LayoutCandidate) -> None:
        """As taken."""
        self._distances[candidate] = np.abs(self._traits - self._traits_of(candidate)).sum(axis=1)

    def learn(self, candidate: LayoutCandidate, time_s: float, memory_bytes: float) -> None:
        estimate = candidate.estimate
        if candidate in self._distances and min(time_s, memory_bytes, estimate.time_s, estimate.memory_bytes) > 0:
            self._errors[candidate] = np.log(time_s / estimate.time_s), np.log(memory_bytes / estimate.memory_bytes)

    def _traits_of(self, candidate: LayoutCandidate) -> NDArray[np.float64]:
        """How many times over each class halves the work, on average, and how many times the inputs are halved."""
        sites, seconds = self._anatomy.sites, self._estimator.seconds
        halvings = np.log2(sites.split(candidate.axes).ways)
        working = seconds * ~sites.is_stored
        by_class = np.bincount(
            sites.numbers.ravel() + 1,
            (halvings * working[:, None]).ravel() / (working.sum() or 1),
            self._anatomy.classes.count + 1,
        )
        inputs = self._anatomy.graph.inputs
        sizes = np.array([value.bytes for value in inputs], float)
        stored = halvings.sum(axis=1)[[sites.of[value] for value in inputs]] @ sizes / (sizes.sum() or 1)
        return np.append(by_class, stored / 2)
