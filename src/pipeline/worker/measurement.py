"""One point on its way from strategy to record: compiled, read, called and checked."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from pipeline.analysis.statistics import median_interval
from pipeline.hlo.collectives import read_collectives
from pipeline.hlo.memory import compiled_memory
from pipeline.sweep.points import Point
from pipeline.sweep.records import Record, Time, needed_bytes
from pipeline.wording import format_bytes
from pipeline.worker import layout, transfers
from pipeline.worker.outputs import Output
from pipeline.worker.pmap_program import build_program
from pipeline.worker.problem import Problem
from pipeline.worker.program import Program
from pipeline.worker.timing import Stopwatch
from pipeline.worker.trouble import NotApplicableError, PointError, first_line
from pipeline.worker.verify import Judgement, judge

Step = tuple[str, Callable[[], None]]  # the stage's name, as errors give it, and its work


class Measurement:
    """Every rank calls the same methods in the same order."""

    program: Program

    def __init__(self, point: Point, record: Record, problem: Problem, devices: Sequence[jax.Device]) -> None:
        self.point, self.record, self.problem, self._devices = point, record, problem, devices
        self._team, self._stock = problem.team, problem.stock
        self._strategy = problem.workload.strategies[point.strategy]
        self._outputs: list[Output] = []
        self._placement_s = 0.0
        self.program_text: str | None = None
        record["expected"] = self._strategy.expected
        record["source"] = problem.workload.defined_at(self._strategy.fn)
        record["memory"]["limit_bytes"] = problem.site.limit_bytes

    def steps_to_plan(self) -> list[Step]:
        return [
            ("making inputs", self._lay_out),
            ("compiling", self._plan),
            ("compiling for one device", self._note_unsharded),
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
        ]

    def _lay_out(self) -> None:
        inputs = self.problem.inputs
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

    def _note_unsharded(self) -> None:
        if self._team.leads:
            self.record["memory"]["unsharded_bytes"] = self.problem.reference.unsharded.compiled_bytes

    def _prepare_inputs_and_reference(self) -> None:
        """These compile side by side, and have all ended before anything is timed."""
        self._stock.prepare(self.program)
        if self._team.leads:
            self.problem.reference.prepare_inputs()
        self._note_unsharded()
        self._stock.making_bytes(self.program)
        self.problem.reference_load()

    def _require_room(self) -> None:
        room = self._stock.room_bytes
        needs = {"It": self._running_bytes, "Making its inputs": self._stock.making_bytes(self.program)}
        for what, need in needs.items():
            if need > room:
                self.record["memory"]["limit_bytes"] = room
                shared = ", as its share of this machine's free memory" if room != self.problem.site.limit_bytes else ""
                raise PointError(
                    f"{what} needs {format_bytes(need)} on a device that has {format_bytes(room)}{shared}."
                )

    def _place(self) -> None:
        self._stock.make_room(self._stock.making_bytes(self.program) + self._running_bytes)
        arguments = self._stock.arguments(self.program)
        self._placement_s = max(self._team.all_gather(self._stock.placement_s(self.program)))
        if not self.program.compiles_without_inputs:
            self._compile(arguments)

    def _observe_call(self) -> None:
        # The first call may copy constants once, so it is the second that is watched.
        self._call(self.program, self._arguments())
        arguments = self._arguments()
        results: list[Any] = []
        observed = transfers.observe(
            lambda: results.append(self._call(self.program, arguments)), jax.local_device_count()
        )
        self.record["transfers"] = max(self._team.all_gather(observed), key=lambda seen: len(seen or ()))
        self._outputs = self.program.outputs(results[0])
        mesh = self.program.mesh
        self.record["outputs"] = [layout.describe(o.path, o.shape, o.dtype, o.sharding, mesh) for o in self._outputs]
        self.record["memory"]["peak_bytes"] = allocator_peak(self._team.all_gather(_local_peaks()))

    def _check(self) -> None:
        outputs, self._outputs = self._outputs, []
        if self.problem.reference_load() <= 1:
            self._note(self._judge(self.problem, outputs), self.point.size)
            return
        del outputs
        for smaller in self.problem.smaller():
            program = self._compiled_at(smaller)
            if program is not None:
                self._stock.keep_only()
                outputs = program.outputs(self._call(program, self._stock.for_call(program)))
                self._note(self._judge(smaller, outputs), smaller.size)
                return
        self.record["status"] = "unchecked"
        self.record["reason"] = "The reference fits one device at no size at which this strategy runs."

    def stopwatch(self) -> Stopwatch:
        program = self.program
        return Stopwatch(
            self.point, program.call, self._arguments, bool(self._strategy.donate), program.in_mesh, self._team
        )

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

    @property
    def resident_bytes(self) -> dict[Hashable, int]:
        return self._stock.resident_bytes(self.program)

    @property
    def passing_bytes(self) -> int:
        """What a device needs for a while, on top of what stays."""
        return max(self._running_bytes, self._stock.making_bytes(self.program) - self.program.input_bytes)

    @property
    def _running_bytes(self) -> int:
        return needed_bytes(self.record) or self.program.input_bytes

    def _arguments(self) -> tuple[Any, ...]:
        spare = sum(self.resident_bytes.values()) + self._running_bytes <= self._stock.room_bytes
        return self._stock.for_call(self.program, spare=spare)

    @staticmethod
    def _call(program: Program, arguments: tuple[Any, ...]) -> Any:
        with program.in_mesh():
            return jax.block_until_ready(program.call(*arguments))

    def _compile(self, arguments: tuple[Any, ...]) -> None:
        self.program.compile(arguments)
        if self.program.compiled is None:
            return
        if memory := compiled_memory(self.program.compiled):
            self.record["memory"]["per_device_bytes"] = memory.total
            self.record["memory"]["temporary_bytes"] = memory.temporaries
        self.record["outputs"] = self.program.describe_compiled_outputs()
        self.program_text = self.program.compiled.as_text() if self._team.leads else None
        if self.program_text:
            shape, is_user_file = self.program.mesh.shape, self.problem.workload.is_user_file
            self.record["collectives"] = read_collectives(self.program_text, shape, is_user_file)

    def _compiled_at(self, smaller: Problem) -> Program | None:
        program = None
        try:
            program = build_program(self._strategy, smaller.inputs, self._devices)
            abstract = program.compiles_without_inputs
            program.compile(program.abstract_arguments() if abstract else self._stock.arguments(program))
        except Exception:  # a size of our choosing, which the strategy need not accept
            program = None
        return program if all(self._team.all_gather(program is not None)) else None

    def _judge(self, problem: Problem, outputs: list[Output]) -> Judgement:
        self._stock.make_room(int(problem.reference_load() * self._stock.room_bytes))
        try:
            reference = problem.reference if self._team.leads else None
            return judge(outputs, reference, problem.workload.tolerance, self._team)
        finally:
            problem.release_reference_inputs()

    def _note(self, judgement: Judgement, size: int) -> None:
        self.record["status"], self.record["reason"] = judgement.status, judgement.reason
        if judgement.reason and size != self.point.size:
            self.record["reason"] = f"At size {size}, the largest that could be checked: {judgement.reason}"
        self.record["check"] = {
            "size": size,
            "max_abs_error": judgement.error,
            "tolerance": judgement.tolerance,
            "replicas_differ": judgement.replicas_differ,
        }


def _local_peaks() -> list[int | None]:
    return [(device.memory_stats() or {}).get("peak_bytes_in_use") for device in jax.local_devices()]


def allocator_peak(peaks_by_rank: list[list[int | None]]) -> int | None:
    """The highest mark since the ranks began. The first device also ran the reference, so it counts only if alone."""
    peaks = [peak for rank in peaks_by_rank for peak in rank]
    return max((peak for peak in peaks[1:] or peaks if peak), default=None)
