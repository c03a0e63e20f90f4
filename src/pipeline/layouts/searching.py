"""The search itself: estimate many layouts, compile a few, and rank those by what the compiled programs say."""

import contextlib
import contextvars
import functools
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from pipeline.analysis.selection import grouped
from pipeline.failures import NotApplicableError
from pipeline.layouts.answers import Answer, Answers
from pipeline.layouts.candidates import Candidates, LayoutCandidate
from pipeline.layouts.estimate import Estimator
from pipeline.layouts.layout import Layout, named
from pipeline.layouts.naming import sentence, with_names
from pipeline.layouts.planner import Planned, Planner
from pipeline.layouts.shortlist import Shortlist
from pipeline.layouts.specs import Specs
from pipeline.layouts.speeds import Speeds, sending_s
from pipeline.program.meshes import abstract_mesh, build_mesh
from pipeline.program.offline import kernels_shared
from pipeline.results.axes import Axes
from pipeline.results.records import FoundLayout, Record, fits, needed_bytes
from pipeline.wording import counted, format_bytes, format_seconds

AT_ONCE = 2  # compiles in a round. It is the same on every machine, since each round's results choose the next.
_FEWEST_SPARE, _MOST_SPARE = 1, 7  # compiles beyond those that are kept: more for a program that compiles quickly
_OPERATIONS_TO_SPARE = 1800
_MORE_IF_NONE_FITS = 3
_OWN_IS_FASTER = 0.995
_ESTIMATING_SHARE = 0.3  # of a budget
_HOPELESS = 1.5  # times the limit: a miss that no other of the candidates will make up
_MOST_DEVICES = 2**14
_OUT_OF_TIME = "search.budget_s cut it short; a longer search may find more."
_LEAST_RELIEF = 0.9  # of memory, from twice the devices


@dataclass(frozen=True, eq=False)
class Found:
    layout: Layout
    sentence: str
    planned: Planned
    seconds: float  # predicted; on a target with no rates, a rough figure that serves only to rank
    answer: Answer | None = None

    @property
    def record(self) -> Record:
        return self.planned.record

    @property
    def need(self) -> int:
        return needed_bytes(self.record) or 0

    def recorded(self, rank: int, notes: list[str], file: str | None) -> Record:
        """As the point `found_RANK`. The first has the notes."""
        record, layout = self.record.copy(), self.layout
        record["strategy"] = f"found_{rank}"
        record["id"] = Axes.of(record).id
        record["layout"] = FoundLayout(
            sentence=self.sentence,
            split={axis: list(names) for axis, names in layout.split.items()},
            store=dict(layout.store),
            notes=notes if rank == 1 else [],
            file=file,
            code=self.answer.code if self.answer else None,
            constraints=self.answer.edits if self.answer else [],
        )
        return record


class Search:
    """`best` and `notes` hold at any moment, so that an interrupted search loses nothing."""

    def __init__(
        self,
        planner: Planner,
        keep: int,
        budget_s: float | None = None,
        *,
        tell: Callable[[str], None] = lambda news: None,
        compiling: Callable[[list[str]], None] = lambda sentences: None,
        avoid: Collection[str] = (),
    ) -> None:
        self._planner, self._keep, self._tell, self._compiling, self._avoid = planner, keep, tell, compiling, avoid
        self._start, self._budget_s = time.monotonic(), math.inf if budget_s is None else budget_s
        self._limit, target = planner.context.site.limit_bytes, planner.context.site.target
        assert target is not None
        point = planner.point
        self._per_node = point.devices // point.nodes if point.nodes > 1 else target.gpus_per_node
        self._predicts = target.predicts
        self._estimator = Estimator(planner.anatomy, Speeds(target, self._per_node))
        self._tried: list[Found] = []
        self._notes: list[str] = []
        self._divides = True
        self._lanes: list[contextvars.Context] = []  # one for each compile of a round, with its own store of kernels

    @property
    def best(self) -> list[Found]:
        """Those that fit, fastest first; or else the nearest miss; or else the first that could not be compiled."""
        planned = [found for found in self._tried if found.record["status"] == "planned"]
        fitting = sorted((found for found in planned if fits(found.record) is not False), key=lambda f: f.seconds)
        # Constraints that change nothing make no other layout.
        alike = grouped(
            fitting, lambda f: repr((f.record["mesh"], f.record["inputs"], f.record["predicted"] and f.seconds, f.need))
        )
        fitting = [min(group, key=lambda found: found.layout.inputs_only) for group in alike.values()]
        return fitting[: self._keep] or sorted(planned, key=lambda found: found.need)[:1] or self._tried[:1]

    @property
    def notes(self) -> list[str]:
        devices, best = self._planner.point.devices, self.best
        notes = []
        if best and best[0].record["status"] == "planned" and devices > 1:
            replicated = not best[0].layout.split and not best[0].layout.store
            if best[0].layout.as_written is not None:
                notes.append("The program's own layout is the fastest that was found.")
            elif replicated and self._planner.anatomy.graph.manual_mesh:
                notes.append("Its shard_map stays as it is, and no sharding of the rest improves on that.")
            elif not self._divides:
                notes.append(f"Nothing in it divides over {devices} devices or a part of them, so all is replicated.")
            elif replicated and not self._notes:
                notes.append("No sharding improves it: at this size it is fastest replicated, as on one device.")
        if best and fits(best[0].record) is False:
            need, limit = format_bytes(best[0].need), format_bytes(self._limit or 0)
            notes.append(f"No layout that was found fits. The nearest needs {need} of {limit}{_filling(best[0])}.")
        return notes + list(dict.fromkeys(self._notes))

    def note_interruption(self) -> None:
        self._notes.append("It was interrupted; a longer search may find more.")

    def run(self, own: Callable[[], Record | None] = lambda: None) -> None:
        """`own` gives the plan of the program's own layout, which competes too."""
        pool = ThreadPoolExecutor(AT_ONCE, "search")
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(
                    self._planner.for_target()
                )  # throughout, as the threads' own patches of JAX overlap
                for _ in range(AT_ONCE):
                    stack.enter_context(kernels_shared())
                    self._lanes.append(contextvars.copy_context())
                try:
                    self._compile_shortlist(pool)
                    self._adopt(pool, own())
                except TimeoutError:
                    self._notes.append(_OUT_OF_TIME)
                self._write_answers(pool)
                if self.best and fits(self.best[0].record) is False and self._left_s > 0:
                    self._find_fewest_devices(pool, self.best[0])
        except TimeoutError:
            self._notes.append(_OUT_OF_TIME)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _compile_shortlist(self, pool: ThreadPoolExecutor) -> None:
        anatomy, devices = self._planner.anatomy, self._planner.point.devices
        candidates, usual = self._candidates(devices)
        self._divides = any(axis.choices or axis.stores for candidate in candidates for axis in candidate.axes)
        classes = counted(anatomy.classes.count, "class")
        self._tell(f"Estimated {counted(len(candidates), 'layout')} of {classes} of dimensions.")
        shortlist = Shortlist(candidates, anatomy, self._estimator, self._limit)
        waiting = [each for each in usual if each.estimate.memory_bytes <= _HOPELESS * (self._limit or math.inf)]
        for constrained in (each for each in waiting if not each.inputs_only):
            shortlist.mark(constrained)
        waiting = [each for each in waiting if self._described(each)[1] not in self._avoid]
        # Without rates, a compile tells little of the time.
        allowed = max(self._keep + self._spare * self._predicts, len(waiting) + 1)
        while waiting or self._wants_more(allowed):
            # The most promising comes first, since a spent budget leaves only that.
            chosen, waiting = (waiting, []) if self._tried else ([], waiting)
            while len(chosen) < AT_ONCE and (candidate := shortlist.take()):
                chosen += [candidate] if self._described(candidate)[1] not in self._avoid else []
            if not chosen:
                return
            for candidate, future in zip(chosen, self._round(pool, chosen, devices), strict=True):
                self._tried.append(found := self._finished(future))
                shortlist.learn(candidate, found.seconds, found.need)
                self._tell(f"{_outcome(found)}: {found.sentence}")

    def _adopt(self, pool: ThreadPoolExecutor, own: Record | None) -> None:
        """The program's own layout becomes one of those found if it beats them."""
        if not own or not own["predicted"] or not own["mesh"] or fits(own) is False or self._left_s <= 0:
            return
        best = next(
            (found for found in self.best if found.record["predicted"] and fits(found.record) is not False), None
        )
        if best and own["predicted"]["time_s"] >= _OWN_IS_FASTER * best.seconds:
            return
        leaves = [*(own["inputs"] or []), *(own["outputs"] or [])]
        specs = {leaf["path"]: leaf["spec"] for leaf in leaves if leaf["spec"] and any(leaf["spec"])}
        layout = replace(self._planner.blank, mesh=own["mesh"], own_mesh=own["mesh"], as_written=specs)
        (planned,) = self._in_lanes(pool, [functools.partial(self._planner.plan, layout, own["devices"])])
        if predicted := planned.record["predicted"]:
            anatomy = self._planner.anatomy
            words = sentence(anatomy.program, layout.input_specs(anatomy, abstract_mesh(own["mesh"])), own["mesh"])
            self._tried.append(found := Found(layout, f"{words}; as written", planned, predicted["time_s"]))
            self._tell(f"{_outcome(found)}: {found.sentence}")

    def _write_answers(self, pool: ThreadPoolExecutor) -> None:
        """Only for the best is the pasted form compiled, to see which of its constraints are needed."""
        answers, planned = Answers(self._planner), [f for f in self.best if f.record["status"] == "planned"]
        positions = [self._tried.index(found) for found in planned]
        for position, found in zip(positions, planned, strict=True):
            self._tried[position] = replace(found, answer=answers.untried(found.layout, found.record))
        if planned and self._left_s > 0:
            self._tell("Planning the best layout as it would be pasted.")
            answer = answers.tried(
                planned[0].layout,
                planned[0].record,
                functools.partial(self._in_lanes, pool),
                prunes=self._spare > _FEWEST_SPARE,
            )
            self._tried[positions[0]] = replace(planned[0], answer=answer)

    def _in_lanes(self, pool: ThreadPoolExecutor, jobs: list[Callable[[], Planned]]) -> list[Planned]:
        futures = [pool.submit(lane.run, job) for lane, job in zip(self._lanes, jobs, strict=False)]
        wait(futures, max(0, self._left_s) if self._left_s < math.inf else None)
        return [future.result(timeout=0) for future in futures]

    @property
    def _spare(self) -> int:
        return min(
            max(_OPERATIONS_TO_SPARE // (len(self._planner.anatomy.graph.operations) + 1), _FEWEST_SPARE), _MOST_SPARE
        )

    def _wants_more(self, allowed: int) -> bool:
        planned = [found for found in self._tried if found.record["status"] == "planned"]
        fitting = [found for found in planned if fits(found.record) is not False]
        if len(self._tried) >= 2 * AT_ONCE and all(f.need > _HOPELESS * (self._limit or math.inf) for f in planned):
            return False
        return len(self._tried) < (allowed if fitting else 2 * allowed + _MORE_IF_NONE_FITS)

    def _find_fewest_devices(self, pool: ThreadPoolExecutor, miss: Found) -> None:
        """By doubling. A count is named only once a layout has been compiled for it and fits."""
        asked, limit, least = self._planner.point.devices, self._limit or 0, math.inf
        for devices in _doublings(2 * asked):
            if miss.need * asked / devices > _HOPELESS * limit:  # even if all of it divided
                continue
            try:
                self._planner.devices_for(devices)
                candidates, _ = self._candidates(devices)
            except (ValueError, NotApplicableError):
                break
            smallest = min(candidates, key=lambda candidate: candidate.estimate.memory_bytes)
            before, least = least, smallest.estimate.memory_bytes
            self._tell(f"Trying {devices:,} devices.")
            if least <= _HOPELESS * limit:
                chosen = list(dict.fromkeys([min(candidates, key=lambda candidate: candidate.cost(limit)), smallest]))
                for found in map(self._finished, self._round(pool, chosen, devices)):
                    if fits(found.record):
                        fewest = f"The fewest devices that fit, by doubling, are {devices:,}"
                        self._notes.append(f"{fewest} ({format_bytes(found.need)} each): {found.sentence}.")
                        return
            if least > _LEAST_RELIEF * before:
                self._notes.append(f"More devices do not help: from {devices // 2:,} on, what is left does not divide.")
                return
        self._notes.append("No larger count that could be tried fits either.")

    def _candidates(self, devices: int) -> tuple[list[LayoutCandidate], list[LayoutCandidate]]:
        """All that were estimated, and the usual ones, which are always tried."""
        planner = self._planner
        until = time.monotonic() + _ESTIMATING_SHARE * self._left_s
        finder = Candidates(planner.anatomy, self._estimator, self._limit, lambda: time.monotonic() > until)
        kept = planner.blank.own_mesh == planner.blank.mesh
        fixed = dict(build_mesh(planner.blank.mesh, planner.devices_for(devices)).shape) if kept else None
        candidates = finder.on(devices, self._per_node, fixed)
        if time.monotonic() > until:
            self._notes.append(_OUT_OF_TIME)
        return candidates, [] if fixed else finder.usual(devices)

    def _round(self, pool: ThreadPoolExecutor, chosen: list[LayoutCandidate], devices: int) -> list[Future[Found]]:
        if self._tried and self._left_s <= 0:
            raise TimeoutError
        self._compiling([self._described(candidate)[1] for candidate in chosen])
        lanes = zip(self._lanes, chosen, strict=False)
        return [pool.submit(lane.run, self._compiled, candidate, devices) for lane, candidate in lanes]

    def _finished(self, future: Future[Found]) -> Found:
        """The first layout is waited for whatever the budget, so that there is an answer."""
        wait([future], max(0, self._left_s) if self._tried and self._left_s < math.inf else None)
        return future.result(timeout=0)

    def _compiled(self, candidate: LayoutCandidate, devices: int) -> Found:
        layout, words = self._described(candidate)
        planned = self._planner.plan(layout, devices)
        if predicted := planned.record["predicted"]:
            return Found(layout, words, planned, predicted["time_s"])
        sends = [(each["sent_bytes"] or 0, each["executions"] or 1) for each in planned.record["collectives"] or []]
        sending = sum(sending_s(size * count, count) for size, count in sends)
        return Found(layout, words, planned, (candidate.estimate.compute_s + sending) * candidate.wordiness)

    def _described(self, candidate: LayoutCandidate) -> tuple[Layout, str]:
        anatomy, blank = self._planner.anatomy, self._planner.blank
        is_kept = blank.own_mesh == blank.mesh
        axes = candidate.axes if is_kept else with_names(candidate.axes, anatomy, self._planner.own_axes)
        layout = replace(named(axes, anatomy, blank), inputs_only=candidate.inputs_only)
        words = sentence(anatomy.program, Specs(anatomy, axes).of_inputs, {axis.name: axis.length for axis in axes})
        return layout, words + "; no constraints" * candidate.inputs_only

    @property
    def _left_s(self) -> float:
        return self._start + self._budget_s - time.monotonic()


def _doublings(first: int) -> list[int]:
    return [first << power for power in range(_MOST_DEVICES.bit_length()) if first << power <= _MOST_DEVICES]


def _outcome(found: Found) -> str:
    if found.record["status"] != "planned":
        return f"{found.record['status']} ({found.record['reason']})"
    predicted = f"{format_seconds(found.seconds)} predicted, " if found.record["predicted"] else ""
    return f"{predicted}{format_bytes(found.need)}{', too much' if fits(found.record) is False else ''}"


def _filling(found: Found) -> str:
    rows = (found.record["memory"]["at_peak"] or [])[:3]
    parts = [f"{format_bytes(row['bytes'])} for {row['name'] or row['source'] or 'temporaries'}" for row in rows]
    return f", most of all {', '.join(parts)}" if parts else ""
