"""`pipeline.check` and `pipeline.plan`: one point, in the caller's process."""

import contextlib
import dataclasses
import socket
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from pipeline import host_memory, provenance
from pipeline.engine import stages
from pipeline.engine.measurement import Measurement, Stage, run_stages
from pipeline.errors import UsageError
from pipeline.failures import ContractError, NotApplicableError, PointEndedError, PointError, describe_error
from pipeline.findings import diagnose
from pipeline.frontends.library.fewest import fewest
from pipeline.frontends.library.peers import together
from pipeline.frontends.library.placement import MeshLike, WantedMesh, wanted_mesh
from pipeline.frontends.library.result import Result
from pipeline.frontends.library.subject import Subject
from pipeline.frontends.library.tasks import Options, task_for
from pipeline.frontends.workload import contract
from pipeline.ownership import UsersFiles
from pipeline.program.dtypes import is_key
from pipeline.program.offline import posing_for, target_devices
from pipeline.program.settings import settings_kept
from pipeline.results.records import Record
from pipeline.runtime.context import Context
from pipeline.runtime.environment import DeviceEnvironment, bytes_in_use, environment
from pipeline.runtime.process_group import ProcessGroup
from pipeline.targets import Target, builtin_target
from pipeline.wording import counted

_NOTHING_SPLIT = (
    "Nothing in it is split over the devices, so it could be compared only with itself. "
    "Give sharded arrays, in_specs= or reference=."
)


def check(
    fn: Callable[..., Any],
    /,
    *arguments: Any,
    mesh: MeshLike | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    donate: int | Collection[int] | None = None,
    expected: str | Collection[str] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: Mapping[str, float] | None = None,
    vary_inputs: bool = True,
) -> Result:
    """Run `fn(*arguments)` sharded and on one device: is it right, and what does it communicate?

    The mesh and specs default to those of the arrays, then to those of `fn`. The arrays are copied, never donated.
    """
    with apart_from_caller() as context, together() as ranks:
        subject = Subject(fn, arguments)
        wanted = wanted_mesh(subject, mesh, context, (in_specs, out_specs))
        devices = _devices_at_hand(wanted, stated=mesh is not None)
        options = Options(in_specs, out_specs, donate, expected, reference, tolerance)
        files, inputs = UsersFiles(), subject.inputs(map(_whole, subject.leaves))
        task = task_for(
            subject,
            inputs,
            wanted.on(devices),
            wanted.own,
            options,
            Context(_site_at_hand(devices, ranks), ranks, files, contract.flag("vary_inputs", vary_inputs)),
        )
        record = run_stages(
            Measurement(task), [*stages.to_check(task), Stage("timing", stages.time_alone)], _guard
        ).record()
        if record["status"] == "ok" and reference is None and not _is_split(record):
            record |= {"status": "unchecked", "reason": _NOTHING_SPLIT, "check": None}
        return Result(ranks.broadcast(diagnose(record, files.text_at)))


def plan(
    fn: Callable[..., Any],
    /,
    *arguments: Any,
    devices: int | Literal["min"] | None = None,
    target: str | Target = "cpu",
    mesh: MeshLike | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    donate: int | Collection[int] | None = None,
    expected: str | Collection[str] | None = None,
) -> Result:
    """Compile `fn` for devices that need not be here: what would it communicate, would it fit, how fast would it be?

    The arguments are arrays or `jax.ShapeDtypeStruct`s. Nothing is allocated or run.
    `devices="min"` plans a few counts, and gives the fewest that fit, or else the nearest miss.
    """
    if devices == "min":
        options = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs, "donate": donate, "expected": expected}
        return fewest(lambda count: [plan(fn, *arguments, devices=count, target=target, **options)], target)[0]
    with apart_from_caller() as context:
        subject = Subject(fn, arguments)
        wanted = wanted_mesh(subject, mesh, context, (in_specs, out_specs))
        count = (wanted.fixed_size or jax.device_count()) if devices is None else devices
        if mesh is None and len(wanted.sizes) == 1:  # one axis can take any number
            wanted = dataclasses.replace(wanted, sizes=dict.fromkeys(wanted.sizes, -1))
        site = site_for_plan(target, count)
        given = Options(in_specs, out_specs, donate, expected)
        files = UsersFiles()
        with posing_for(site.target):  # also where it is traced under the caller's own mesh
            task = task_for(
                subject,
                subject.inputs(),
                wanted.on(site.devices),
                wanted.own,
                given,
                Context(site, ProcessGroup(), files),
            )
        return Result(diagnose(run_stages(Measurement(task), stages.to_plan(task), _guard).record(), files.text_at))


@contextlib.contextmanager
def apart_from_caller() -> Iterator[Mesh | None]:
    """Outside the caller's mesh, which it yields. A mistake in the call comes out as a ValueError."""
    context = jax.sharding.get_mesh()
    try:
        with settings_kept(), jax.set_mesh(None):
            # Else a persistent cache hands back programs with the source lines of an older file.
            jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
            yield None if context.empty else context
    except ContractError as error:
        raise ValueError(f"The call {error.in_a_call}") from None
    except (NotApplicableError, UsageError) as error:
        raise ValueError(str(error)) from None


def site_for_plan(target: str | Target, count: int) -> DeviceEnvironment:
    if type(count) is not int or count < 1:
        raise ValueError(f"devices must be a whole number from 1 up, not {count!r}.")
    target = target if isinstance(target, Target) else builtin_target(target)
    on_cpu = target.platform == "cpu"
    devices = jax.devices("cpu")[:count] if on_cpu else target_devices(target, count)
    if len(devices) < count:
        raise ValueError(f"{_too_few(len(devices), count)} Or plan for GPUs, with target='h100'.")
    place = environment(target.name, [socket.gethostname()], None, virtual=on_cpu)
    per_host = min(count, target.gpus_per_node or count)
    return DeviceEnvironment(devices, target.limit_bytes, host_memory.available_bytes(), per_host, 1, place, target)


def _devices_at_hand(wanted: WantedMesh, *, stated: bool) -> Sequence[jax.Device]:
    count = wanted.fixed_size or jax.device_count()
    if jax.device_count() == 1 and not (stated and wanted.fixed_size == 1):
        raise ValueError(_too_few(1, wanted.fixed_size if count > 1 else 8))
    if count > jax.device_count():
        raise ValueError(_too_few(jax.device_count(), count))
    own = wanted.own is not None and wanted.own.size == count
    devices: list[jax.Device] = list(wanted.own.devices.flat) if own and wanted.own else jax.devices()[:count]
    if len({device.process_index for device in devices}) < jax.process_count():
        raise ValueError(
            f"The mesh {wanted.sizes} leaves out some processes; give it all {jax.device_count()} devices."
        )
    return devices


def _too_few(visible: int, wanted: int | None) -> str:
    return (
        f"JAX sees only {counted(visible, 'device')}. For virtual ones, set JAX_PLATFORMS=cpu and "
        f"JAX_NUM_CPU_DEVICES={wanted} before Python starts, or call "
        f"jax.config.update('jax_num_cpu_devices', {wanted}) before JAX makes its first array."
    )


def _site_at_hand(devices: Sequence[jax.Device], ranks: ProcessGroup) -> DeviceEnvironment:
    mine = [device for device in devices if device.process_index == jax.process_index()]
    on_cpu = mine[0].platform == "cpu"
    limit = (mine[0].memory_stats() or {}).get("bytes_limit")
    here = socket.gethostname(), limit, host_memory.available_bytes(), bytes_in_use(mine)
    hosts, limits, free, held = zip(*ranks.all_gather(here), strict=True)
    nodes = list(dict.fromkeys(hosts))
    place = environment(provenance.cpu_model() if on_cpu else mine[0].device_kind, nodes, None, virtual=on_cpu)
    per_host = max(1, len(devices) // len(nodes)), max(1, ranks.size // len(nodes))
    site = DeviceEnvironment(list(devices), limit and min(limits), min(free), *per_host, ranks.broadcast(place))
    return dataclasses.replace(site, held_bytes=max(held))


def _whole(leaf: Any) -> Any:
    """Every process needs all of it: one of them computes the reference."""
    if not isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("pipeline.check needs real arrays, so it cannot be called under jit, grad or vmap.")
    if leaf.is_deleted():
        raise ValueError(f"An argument of shape {leaf.shape} was donated by an earlier call, and is gone.")
    if leaf.is_fully_addressable:
        return leaf
    if is_key(leaf.dtype):
        return jax.random.wrap_key_data(_whole(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
    return multihost_utils.process_allgather(leaf, tiled=True)


def _guard(measurement: Measurement, stage: Stage) -> Measurement:
    """A point that cannot run has that in its record. An error of the caller's own is raised, with its traceback."""
    ranks = measurement.task.context.ranks
    try:
        return stage.run(measurement)
    except (ContractError, NotApplicableError):
        raise
    except (PointError, jax.errors.JaxRuntimeError) as error:
        if ranks.size > 1 and not isinstance(error, PointError):  # it may be this process's alone
            raise
        raise PointEndedError(describe_error(error, stage.name, ranks.rank)) from None


def _is_split(record: Record) -> bool:
    leaves = [*(record["inputs"] or []), *(record["outputs"] or [])]
    return bool(record["collectives"]) or any(leaf["shard_shape"] != leaf["shape"] for leaf in leaves)
