"""One point on its way from strategy to record: compiled, read, called and checked."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from pipeline.analysis.statistics import median_interval
from pipeline.engine import recompiles, transfers
from pipeline.engine.timing import Stopwatch
from pipeline.failures import NotApplicableError, PointError, first_line
from pipeline.findings import fixes
from pipeline.findings.reading import read_program
from pipeline.frontends.workload.pmapped import build_program
from pipeline.localize import look_again
from pipeline.numerics.checking import check
from pipeline.numerics.comparison import Trial
from pipeline.numerics.problem import Problem
from pipeline.program import meshes
from pipeline.results.location import LOCATING
from pipeline.results.points import Point
from pipeline.results.records import Record, Time, needed_bytes
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output
from pipeline.wording import format_bytes

Step = tuple[str, Callable[[], None]]  # the stage's name, as errors give it, and its work

_LARGE_PROGRAM = 100_000  # characters of its text, from which a compile takes seconds
_PLAINLY_SAVED = 1.25  # one device needs at least the inputs, so above this `no_memory_saving` cannot apply


class Measurement:
    """Every rank calls the same methods in the same order."""

    program: Executable
    advises = True  # whether remedies are tried, which takes further compiles

    def __init__(self, point: Point, record: Record, problem: Problem, devices: Sequence[jax.Device]) -> None:
        self.point, self.record, self.problem, self._devices = point, record, problem, devices
        self._ranks, self._input_cache = problem.ranks, problem.input_cache
        self._outputs: list[Output] = []
        self._checked: tuple[list[Output], Trial] | None = None
        self._start = time.monotonic()
        self._placement_s = 0.0
        self.program_text: str | None = None
        record["memory"]["limit_bytes"] = problem.site.limit_bytes
        if problem.site.target:  # its devices have one process for each node
            record["nodes"] = max(record["nodes"], len({device.process_index for device in devices}))

    def steps_to_plan(self) -> list[Step]:
        return [
            ("making inputs", self._lay_out),
            ("compiling", self._plan),
            ("compiling for one device", self._plan_unsharded),
        ]

    def steps_to_check(self) -> list[Step]:
        return [
            ("making inputs", self._lay_out),
            ("compiling", self._compile_without_inputs),
            ("compiling for one device", self._prepare_inputs_and_reference),
            ("fitting", self._require_room),
            ("placing inputs", self._place),
            ("fitting", self._require_room),  # for a program that could be compiled only now
            ("calling", self._observe_call),
            ("checking", self._check),
            (LOCATING, self._locate),
        ]

    def _lay_out(self) -> None:
        workload = self.problem.workload
        self._strategy = workload.strategy_on(self.point.strategy, self.point.asked_mesh, self._devices)
        self.record["expected"] = self._strategy.expected
        self.record["source"] = workload.defined_at(self._strategy.fn)
        self.record["throughput"] = self._strategy.throughput(self.point.size)
        self.problem, self._strategy = self.problem.fitted_to(self._strategy)
        inputs = self.problem.inputs_for(self._strategy)
        self.problem.require_equal_inputs()
        self.program = build_program(self._strategy, inputs, self._devices)
        self.record["mesh"] = dict(self.program.mesh.shape)
        self.record["inputs"] = self.program.describe_inputs()
        self.record["memory"]["unplaced_bytes"] = self.program.unplaced_bytes

    def _compile_without_inputs(self) -> None:
        if self.program.compiles_without_inputs:
            self._compile(self.program.abstract_arguments())

    def _plan(self) -> None:
        if self._strategy.jit:
            try:
                arguments = self.program.abstract_arguments()
            except Exception as error:
                raise NotApplicableError(
                    f"Its `place` cannot be followed without real arrays: {first_line(error)}"
                ) from None
            self._compile(arguments)
        self.record["status"] = "planned"
        if (throughput := self.record["throughput"]) and (predicted := self.record["predicted"]):
            throughput["per_s"] = throughput["per_call"] / predicted["time_s"] if predicted["time_s"] else None

    def _plan_unsharded(self) -> None:
        """It would double a large model's plan, only to confirm what the size of the inputs shows."""
        whole, limit, need = self.problem.inputs.total_bytes, self.problem.site.limit_bytes, needed_bytes(self.record)
        evident = limit is not None and need is not None and whole > max(limit, _PLAINLY_SAVED * need)
        if not (evident and len(self.program_text or "") > _LARGE_PROGRAM):
            self._note_unsharded()

    def _note_unsharded(self) -> None:
        if self._ranks.leads and not self.problem.workload.unchecked:
            kept, reference = self.problem.kept_answer, self.problem.reference
            needed = kept.unsharded_bytes if kept else reference.unsharded.compiled_bytes
            self.record["memory"]["unsharded_bytes"] = needed

    def _prepare_inputs_and_reference(self) -> None:
        """These compile side by side, and have all ended before anything is timed."""
        checked = not self.problem.workload.unchecked
        needs_reference = checked and not self.problem.has_kept_answer  # first: it may bring what makes the inputs
        self._input_cache.prepare(self.program)
        if not checked:
            return
        if needs_reference and self._ranks.leads:
            self.problem.reference.prepare_inputs()
        self._note_unsharded()
        self._input_cache.making_bytes(self.program)
        if needs_reference:
            self.problem.reference_load()

    def _require_room(self) -> None:
        room = self._input_cache.room_bytes
        needs = {"It": self._running_bytes, "Making its inputs": self._input_cache.making_bytes(self.program)}
        for what, need in needs.items():
            if need > room:
                self.record["memory"]["limit_bytes"] = room
                shared = ", as its share of this machine's free memory" if room != self.problem.site.limit_bytes else ""
                raise PointError(
                    f"{what} needs {format_bytes(need)} on a device that has {format_bytes(room)}{shared}."
                )

    def _place(self) -> None:
        self._input_cache.make_room(self._input_cache.making_bytes(self.program) + self._running_bytes)
        arguments = self._input_cache.arguments(self.program)
        self._placement_s = max(self._ranks.all_gather(self._input_cache.placement_s(self.program)))
        if not self.program.compiles_without_inputs:
            self._compile(arguments)

    def _observe_call(self) -> None:
        # The first call may copy constants once, so it is the second that is watched.
        self.program.run(self._arguments())
        arguments = self._arguments()
        results: list[Any] = []
        with recompiles.watched(self.problem.workload.is_user_file) as compiles:
            observed = transfers.observe(lambda: results.append(self.program.run(arguments)), jax.local_device_count())
        self.record["recompiles"] = compiles
        fixes.advise_on_recompiles(self.program, self.record)
        self.record["transfers"] = max(self._ranks.all_gather(observed), key=lambda seen: len(seen or ()))
        self._outputs = self.program.outputs(results[0])
        mesh = self.program.mesh
        self.record["outputs"] = [meshes.describe(o.path, o.shape, o.dtype, o.sharding, mesh) for o in self._outputs]
        self.record["memory"]["peak_bytes"] = allocator_peak(self._ranks.all_gather(_local_peaks()))

    def _check(self) -> None:
        outputs, self._outputs = self._outputs, []
        if reason := self.problem.workload.unchecked:
            self.record["status"], self.record["reason"] = "unchecked", reason
            return
        if trial := check(self.program, outputs, self.problem, self.record):
            self._checked = outputs, trial

    def _locate(self) -> None:
        checked, self._checked = self._checked, None
        if checked:
            look_again(self.record, self.program, *checked, self.point.timeout_s - (time.monotonic() - self._start))

    def stopwatch(self) -> Stopwatch:
        program = self.program
        return Stopwatch(
            self.point, program.call, self._arguments, bool(self._strategy.donate), program.in_mesh, self._ranks
        )

    def time_alone(self) -> None:
        """For a point with no rival to take turns with."""
        stopwatch = self.stopwatch()
        stopwatch.warm_up()
        while not (stopwatch.exhausted or stopwatch.satisfied):
            stopwatch.time_block(math.inf)
        self.note_time(stopwatch, self.point.id)

    def note_time(self, stopwatch: Stopwatch, turn_group: str) -> None:
        median, low, high = median_interval(stopwatch.samples_s, stopwatch.block_sizes)
        self.record["time"] = Time(
            median_s=median,
            ci_low_s=low,
            ci_high_s=high,
            samples_s=stopwatch.samples_s,
            block_sizes=stopwatch.block_sizes,
            turn_group=turn_group,
            compile_s=self.program.compile_s,
            placement_s=self._placement_s,
        )
        if throughput := self.record["throughput"]:
            throughput["per_s"] = throughput["per_call"] / median

    @property
    def resident_bytes(self) -> dict[Hashable, int]:
        return self._input_cache.resident_bytes(self.program)

    @property
    def passing_bytes(self) -> int:
        """What a device needs for a while, on top of what stays."""
        return max(self._running_bytes, self._input_cache.making_bytes(self.program) - self.program.input_bytes)

    @property
    def _running_bytes(self) -> int:
        return needed_bytes(self.record) or self.program.input_bytes

    def _arguments(self) -> tuple[Any, ...]:
        spare = sum(self.resident_bytes.values()) + self._running_bytes <= self._input_cache.room_bytes
        return self._input_cache.for_call(self.program, spare=spare)

    def _compile(self, arguments: tuple[Any, ...]) -> None:
        self.program.compile(arguments)
        if reading := read_program(self.program, self.problem, self.record):
            self.program_text = reading.text
            if self.advises:
                fixes.advise(reading, self.record)


def _local_peaks() -> list[int | None]:
    return [(device.memory_stats() or {}).get("peak_bytes_in_use") for device in jax.local_devices()]


def allocator_peak(peaks_by_rank: list[list[int | None]]) -> int | None:
    """The highest mark since the ranks began. The first device also ran the reference, so it counts only if alone."""
    peaks = [peak for rank in peaks_by_rank for peak in rank]
    return max((peak for peak in peaks[1:] or peaks if peak), default=None)
