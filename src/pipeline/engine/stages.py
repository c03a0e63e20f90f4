"""A point's stages, in their order. Each takes what is known, and returns that with its own result."""

import functools
import math
import time
from collections.abc import Hashable
from dataclasses import replace

import jax

from pipeline.analysis.statistics import median_interval
from pipeline.engine import recompiles, transfers
from pipeline.engine.counting import with_counted_loops
from pipeline.engine.measurement import Measurement, Observation, Stage
from pipeline.engine.tasks import Task
from pipeline.engine.timing import Stopwatch
from pipeline.failures import PointError, describe_error
from pipeline.findings import fixes
from pipeline.findings.reading import read_executable
from pipeline.localize import localize
from pipeline.numerics.checking import check
from pipeline.numerics.varied_checks import check_varied
from pipeline.program import meshes
from pipeline.results.location import LOCATING
from pipeline.results.points import SCRIPT_STAGE
from pipeline.results.records import Time, fits, needed_bytes
from pipeline.runtime.executable import Arguments
from pipeline.wording import format_bytes

_LARGE_PROGRAM = 100_000  # characters of its text, from which a compile takes seconds
_PLAINLY_SAVED = 1.25  # one device needs at least the inputs, so above this `no_memory_saving` cannot apply


def to_rank(task: Task) -> list[Stage]:
    """All that a search needs of a plan. Its layouts are the fix, and one device's need says nothing of them."""
    return [*_to_lay_out(task), Stage("compiling", lambda m: replace(_compiled(m, None, advising=False), planned=True))]


def to_plan(task: Task) -> list[Stage]:
    return [
        *_to_lay_out(task),
        Stage("compiling", lambda m: replace(_compiled(m, None), planned=True)),
        Stage("compiling for one device", _plan_unsharded),
    ]


def to_check(task: Task) -> list[Stage]:
    deadline = time.monotonic() + task.point.timeout_s
    return [
        *_to_lay_out(task),
        Stage("compiling", lambda m: _compiled(m, None) if m.executable.compiles_without_inputs else m),
        Stage("compiling for one device", _prepare_inputs_and_reference),
        Stage("fitting", _require_room),
        Stage("placing inputs", _place),
        Stage("fitting", _require_room),  # for a program that could be compiled only now
        Stage("calling", _observe_call),
        Stage("checking", _check),
        Stage(LOCATING, lambda m: _localize(m, deadline - time.monotonic())),
        Stage("checking", lambda m: _check_varied(m, deadline - time.monotonic())),
        Stage(LOCATING, lambda m: _localize_varied(m, deadline - time.monotonic())),
        *([Stage(SCRIPT_STAGE, functools.partial(_with_own_failure, task.own_failure))] if task.own_failure else []),
    ]


def time_alone(m: Measurement) -> Measurement:
    """For a point with no rival to take turns with."""
    watch = stopwatch(m)
    watch.warm_up()
    while not (watch.exhausted or watch.satisfied):
        watch.time_block(math.inf)
    return timed(m, watch, m.task.point.id)


def stopwatch(m: Measurement) -> Stopwatch:
    executable, cache = m.executable, m.task.context.input_cache
    spare = _has_room_to_spare(m)

    def arguments() -> Arguments:
        return cache.for_call(executable, spare=spare)

    return Stopwatch(
        m.task.point, executable.call, arguments, executable.donates, executable.in_mesh, m.task.context.ranks
    )


def timed(m: Measurement, watch: Stopwatch, turn_group: str) -> Measurement:
    median, low, high = median_interval(watch.samples_s, watch.block_sizes)
    measured = Time(
        median_s=median,
        ci_low_s=low,
        ci_high_s=high,
        samples_s=watch.samples_s,
        block_sizes=watch.block_sizes,
        turn_group=turn_group,
        compile_s=m.executable.compile_s,
        placement_s=m.placement_s,
    )
    return replace(m, time=measured)


def resident_bytes(m: Measurement) -> dict[Hashable, int]:
    return m.task.context.input_cache.resident_bytes(m.executable)


def passing_bytes(m: Measurement) -> int:
    """What a device needs for a while, on top of what stays."""
    return max(_running_bytes(m), m.task.context.input_cache.making_bytes(m.executable) - m.executable.input_bytes)


def _to_lay_out(task: Task) -> list[Stage]:
    return [
        Stage("making inputs", lambda m: replace(m, description=task.describe())),
        Stage("making inputs", lambda m: replace(m, laid_out=task.candidate())),
    ]


def _compiled(m: Measurement, arguments: Arguments | None, *, advising: bool = True) -> Measurement:
    m.executable.compile(arguments)
    compilation, reading = read_executable(m.executable, m.task.context)
    m = replace(m, compilation=compilation)
    if not (reading and advising) or (m.task.point.sought and fits(m.record()) is False):  # each fix takes a compile
        return m
    return replace(m, fixes=fixes.advise(reading, m.record()))


def _plan_unsharded(m: Measurement) -> Measurement:
    """It would double a large model's plan, only to confirm what the size of the inputs shows."""
    whole, limit, need = m.executable.inputs.total_bytes, m.task.context.site.limit_bytes, needed_bytes(m.record())
    evident = limit is not None and need is not None and whole > max(limit, _PLAINLY_SAVED * need)
    return m if evident and len(m.program_text or "") > _LARGE_PROGRAM else _with_unsharded_bytes(m)


def _with_unsharded_bytes(m: Measurement) -> Measurement:
    problem = m.candidate.problem
    if not problem.ranks.leads:
        return m
    return replace(m, unsharded_bytes=(problem.cached_outputs or problem.reference).unsharded_bytes)


def _prepare_inputs_and_reference(m: Measurement) -> Measurement:
    """These compile side by side, and have all ended before anything is timed."""
    problem = m.candidate.problem
    needs_reference = not problem.has_cached_outputs()  # first: those may bring what makes the inputs
    problem.input_cache.prepare(m.executable)
    if needs_reference and problem.ranks.leads:
        problem.reference.prepare_inputs()
    m = _with_unsharded_bytes(m)
    problem.input_cache.making_bytes(m.executable)
    if needs_reference:
        problem.reference_load()
    return m


def _require_room(m: Measurement) -> Measurement:
    context = m.task.context
    room = context.input_cache.room_bytes
    needs = {"It": _running_bytes(m), "Making its inputs": context.input_cache.making_bytes(m.executable)}
    for what, need in context.ranks.broadcast(needs).items():
        if need > room:
            why = (
                "beside the caller's arrays"
                if context.site.held_bytes
                else "as its share of this machine's free memory"
            )
            shared = f", {why}" if room != context.site.limit_bytes else ""
            error = PointError(f"{what} needs {format_bytes(need)} on a device that has {format_bytes(room)}{shared}.")
            return replace(m, lacking_room_bytes=room, failure=describe_error(error, "fitting", 0))
    return m


def _place(m: Measurement) -> Measurement:
    cache, executable = m.task.context.input_cache, m.executable
    cache.make_room(cache.making_bytes(executable) + _running_bytes(m))
    arguments = cache.arguments(executable)
    m = replace(m, placement_s=max(m.task.context.ranks.all_gather(cache.placement_s(executable))))
    return m if executable.compiles_without_inputs else _compiled(m, arguments)


def _observe_call(m: Measurement) -> Measurement:
    context, executable, spare = m.task.context, m.executable, _has_room_to_spare(m)
    executable.run(context.input_cache.for_call(executable, spare=spare))
    m = with_counted_loops(m, lambda: executable.run(context.input_cache.for_call(executable, spare=spare)))
    arguments = context.input_cache.for_call(executable, spare=spare)
    results: list[object] = []
    with recompiles.watched(context.is_user_file) as compiles:
        seen = transfers.observe(lambda: results.append(executable.run(arguments)), jax.local_device_count())
    outputs = executable.outputs(results[0])
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use") for device in jax.local_devices()]
    observation = Observation(
        outputs=[meshes.describe(o.path, o.shape, o.dtype, o.sharding, executable.mesh) for o in outputs],
        transfers=max(context.ranks.all_gather(seen), key=lambda each: len(each or ())),
        recompiles=compiles,
        peak_bytes=allocator_peak(context.ranks.all_gather(peaks)),
    )
    m = replace(m, observation=observation, outputs=outputs)
    return replace(m, fixes=fixes.advise_on_recompiles(executable, m.record()) or m.fixes)


def _check(m: Measurement) -> Measurement:
    verdict, comparison = check(m.candidate, m.outputs or [])
    return replace(m, verdict=verdict, comparison=comparison)


def _localize(m: Measurement, remaining_s: float) -> Measurement:
    verdict = m.verdict
    if verdict and m.comparison:
        expected = m.description.expected if m.description else ()
        verdict = localize(verdict, m.comparison, m.outputs or [], expected, remaining_s)
    agrees = verdict and m.comparison and not m.comparison.suspicion and verdict.reason in (None, verdict.doubt)
    return replace(
        m, verdict=verdict, outputs=None, comparison=m.comparison.bare() if m.comparison and agrees else None
    )


def _check_varied(m: Measurement, remaining_s: float) -> Measurement:
    if m.verdict is None or m.comparison is None:
        return m
    verdict, comparison = check_varied(m.verdict, m.comparison, remaining_s)
    return replace(m, verdict=verdict, comparison=comparison, on_given_inputs=m.verdict)


def _localize_varied(m: Measurement, remaining_s: float) -> Measurement:
    verdict, given = m.verdict, m.on_given_inputs
    if verdict and given and m.comparison and verdict.status == "wrong":
        verdict = replace(localize(verdict, m.comparison, [], (), remaining_s), not_finite=given.not_finite)
        is_tie = verdict.excuse and verdict.excuse["kind"] == "near_tie"
        # What ties explained on the given inputs, they may well explain here too.
        if is_tie or (given.excuse and verdict.location and verdict.location["untold"]):
            verdict = given
    return replace(m, verdict=verdict, comparison=None)


def _with_own_failure(failure: PointError, m: Measurement) -> Measurement:
    """A wrong step may well be why the script failed, as when it asserts that its weights agree."""
    if m.verdict is None or m.verdict.status != "wrong":
        raise failure
    return replace(m, verdict=replace(m.verdict, reason=f"{m.verdict.reason} {failure}"))


def _running_bytes(m: Measurement) -> int:
    return needed_bytes(m.record()) or m.executable.input_bytes


def _has_room_to_spare(m: Measurement) -> bool:
    return sum(resident_bytes(m).values()) + _running_bytes(m) <= m.task.context.input_cache.room_bytes


def allocator_peak(peaks_by_rank: list[list[int | None]]) -> int | None:
    """The highest mark since the ranks began. The first device also ran the reference, so it counts only if alone."""
    peaks = [peak for rank in peaks_by_rank for peak in rank]
    return max((peak for peak in peaks[1:] or peaks if peak), default=None)
