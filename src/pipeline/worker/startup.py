"""Bringing up JAX in one rank, on the devices that the batch was promised."""

import io
import logging
import os
import socket
from collections.abc import Callable

import jax

from pipeline import host_memory, private_jax, provenance
from pipeline.drivers import why_no_gpu
from pipeline.failures import PointError
from pipeline.results.assignment import RankSettings
from pipeline.results.points import Point
from pipeline.runtime.environment import DeviceEnvironment, environment
from pipeline.runtime.process_group import ProcessGroup
from pipeline.wording import counted


def join(
    settings: RankSettings,
    point: Point,
    ranks: ProcessGroup,
    address: str,
    initialize: Callable[..., None] | None = None,
) -> None:
    """Before JAX starts its backends. `initialize` is that of `jax.distributed`, where a script's does nothing."""
    on_gpu = settings.platform == "gpu"
    mine = point.devices // point.processes
    configure(cpu_devices=1 if on_gpu else mine)
    # Left to itself, JAX takes one GPU for each process under SLURM, and all of them elsewhere.
    visible = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    first = 0 if len(visible) == mine else settings.local_rank * mine  # a site may show each task only its own
    gpu_numbers = list(range(first, first + mine))
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpu_numbers)))
    print(f"rank {ranks.rank} of {ranks.size} on {socket.gethostname()}: {settings.platform} devices {gpu_numbers}")
    if not on_gpu and ranks.size > 1 and mine > 1:
        # XLA's CPU runtime has one thread for each core or device. Calls that wait for a place in its queue can take
        # them all, and leave none for the collective that they are waiting behind.
        os.environ.setdefault("PJRT_NPROC", str(max(provenance.cpu_count(), 2 * mine)))
    if ranks.size > 1:
        _connect(initialize or jax.distributed.initialize, ranks, address, gpu_numbers, settings.startup_timeout_s)


def site_for_run(settings: RankSettings, point: Point, ranks: ProcessGroup) -> DeviceEnvironment:
    on_gpu = settings.platform == "gpu"
    local = _local_devices(point.devices // point.processes, on_gpu)
    limit = settings.device_memory or (local[0].memory_stats() or {}).get("bytes_limit")
    hosts, limits, free = zip(
        *ranks.all_gather((socket.gethostname(), limit, host_memory.available_bytes())), strict=True
    )
    kind = local[0].device_kind if on_gpu else provenance.cpu_model()
    return DeviceEnvironment(
        devices=sorted(jax.devices(), key=lambda device: (device.process_index, device.id)),
        limit_bytes=None if limit is None else min(limits),
        host_bytes=min(free),
        devices_per_host=point.devices // point.nodes,
        processes_per_host=point.processes // point.nodes,
        environment=ranks.broadcast(environment(kind, list(dict.fromkeys(hosts)), settings.job, virtual=not on_gpu)),
    )


def configure(cpu_devices: int) -> None:
    jax.config.update("jax_num_cpu_devices", cpu_devices)
    # Else a user's persistent cache hands back programs with the source lines of an older file.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    # Else JAX takes over SIGTERM, and the job outlives scancel.
    jax.config.update("jax_enable_preemption_service", False)


def _connect(
    initialize: Callable[..., None], ranks: ProcessGroup, address: str, gpu_numbers: list[int], timeout_s: float
) -> None:
    with socket.socket() as reservation:
        if ranks.leads:
            # Two coordinators can bind one port without an error, and their jobs then mix. While this socket holds
            # the port, no other job is given it, and JAX's coordinator can still share it.
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            reservation.bind((address, 0))
        coordinator = ranks.broadcast(f"{address}:{reservation.getsockname()[1]}")
        _bypass_proxy(coordinator.rpartition(":")[0])
        private_jax.bind_cpu_collectives_to(address)
        initialize(
            coordinator_address=coordinator,
            coordinator_bind_address=coordinator,
            num_processes=ranks.size,
            process_id=ranks.rank,
            local_device_ids=gpu_numbers,
            cluster_detection_method="deactivate",  # detection can query cloud metadata addresses
            initialization_timeout=max(1, int(timeout_s)),
        )


def _bypass_proxy(host: str) -> None:
    """gRPC would take the way to the coordinator through a site's web proxy, and hang."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        exempt = next((os.environ[name] for name in ("no_grpc_proxy", "no_proxy") if name in os.environ), "")
        os.environ.update(no_grpc_proxy=f"{exempt},{host}".lstrip(","))


def _local_devices(wanted: int, on_gpu: bool) -> list[jax.Device]:
    logged = io.StringIO()
    logging.getLogger("jax").addHandler(handler := logging.StreamHandler(logged))
    try:
        local: list[jax.Device] = jax.local_devices()
    except RuntimeError as error:
        if not on_gpu:
            raise
        raise _no_gpu(f"{logged.getvalue()}\nRuntimeError: {error}") from None
    finally:
        logging.getLogger("jax").removeHandler(handler)
        print(logged.getvalue(), end="")
    if on_gpu and local[0].platform != "gpu":  # with no sign of a driver, JAX passes over `cuda` in silence
        raise _no_gpu(logged.getvalue())
    if len(local) != wanted:
        needed = counted(wanted, "GPU" if on_gpu else "device")
        raise PointError(f"A rank on {socket.gethostname()} needs {needed}, but JAX finds {len(local)}.")
    return local


def _no_gpu(logged: str) -> PointError:
    return PointError(
        f"JAX finds no GPU on {socket.gethostname()}: {why_no_gpu(logged)} "
        "To rehearse without GPUs, set cluster.platform=cpu."
    )
