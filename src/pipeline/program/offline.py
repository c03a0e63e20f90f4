"""Devices that can be compiled for but not run on, so that a GPU program can be read without a GPU."""

import collections
import contextlib
import contextvars
import functools
import importlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from pipeline import private_jax
from pipeline.private_jax.platforms import Gpu, posing_as
from pipeline.targets import Target, installed_cuda_version, require_compiler

# Newer XLA loads cuDNN to compile a call of it. Under a name that it does not know, it leaves the call as it is.
_CUDNN_SUFFIX = "$planned" if jax.__version_info__ >= (0, 11) else ""
_UNLESS_SET = {
    "xla_gpu_disable_gpuasm_optimizations": True,  # the machine code is never run
}
_NO_GPU = {"xla_gpu_autotune_level": 0}  # autotuning times kernels on the GPU
COMPILER_OPTIONS: dict[str, Any] = {
    **_NO_GPU,
    **({"xla_gpu_mock_custom_calls": True} if _CUDNN_SUFFIX else {}),
    **{name: value for name, value in _UNLESS_SET.items() if name not in os.environ.get("XLA_FLAGS", "")},
}
_CUDNN = (9, 10)
_TILING_FAILED = re.compile(r"triton|gemm|til(e|ing)|shared memory|register|ptxas", re.I)
_SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_MOST_KERNEL_BYTES = 2**24  # XLA reads and writes the whole file in each compile
_gpus: dict[str, Gpu] = {}  # by the name of a target that has devices
_kernels: contextvars.ContextVar[Path] = contextvars.ContextVar("kernels")


def compiled_for_target(
    lowered: jax.stages.Lowered, own: Mapping[str, Any] = {}, devices: tuple[jax.Device, ...] | None = None
) -> jax.stages.Compiled:
    """`devices` are for a program that was lowered on an abstract mesh."""
    options = {**COMPILER_OPTIONS, **own, **_NO_GPU}
    lowered = private_jax.with_compiler_of(devices[0], lowered) if devices else lowered
    if kernels := _kernels.get(None):
        if kernels.exists() and kernels.stat().st_size > _MOST_KERNEL_BYTES:
            kernels.unlink()
        options["xla_gpu_kernel_cache_file"] = str(kernels)
    with private_jax.cudnn_calls_renamed(_CUDNN_SUFFIX):
        try:
            return lowered.compile(options, device_assignment=devices)
        except jax.errors.JaxRuntimeError as error:
            if not _TILING_FAILED.search(str(error)):
                raise
        # Only Triton's default tiles are tried here. Autotuning would go on to others, and to cuBLAS.
        return lowered.compile(options | {"xla_gpu_enable_triton_gemm": False}, device_assignment=devices)


@contextlib.contextmanager
def kernels_shared() -> Iterator[None]:
    """Making machine code is half of a compile. Meanwhile, this thread makes it once for a kernel that recurs."""
    with tempfile.TemporaryDirectory(prefix="shardsweep-kernels-") as folder:
        token = _kernels.set(Path(folder, "kernels"))
        try:
            yield
        finally:
            _kernels.reset(token)


def target_devices(target: Target, count: int, gpus_per_node: int | None = None) -> list[jax.Device]:
    """`count` cards of a GPU target, filling one node after another. See `compiled_for_target`."""
    if target.platform != "gpu" or target.gpus_per_node is None:
        raise ValueError(f"{target.name} is not a GPU target")
    if count < 1:
        raise ValueError(f"cannot compile for {count} devices")
    require_compiler(target)
    _gpus[target.name] = gpu_of(target)
    per_node = min(count, gpus_per_node or target.gpus_per_node)
    nodes = -(-count // per_node)
    _register_plugin()
    topology = topologies.get_topology_desc(
        target.name, "cuda", target_config=_target_config(target), topology=f"1x{nodes}x{per_node}"
    )
    return list(topology.devices[:count])


def gpu_of(target: Target) -> Gpu:
    """What code that asks is told."""
    counts = target.core_count, target.limit_bytes, target.gpus_per_node
    return Gpu(f"NVIDIA {target.name.upper()}", str(target.compute_capability), _CUDNN, *(n or 0 for n in counts))


def posing_for(target: Target | None) -> contextlib.AbstractContextManager[None]:
    """Around the user's code where it may run outside `tracing_for`."""
    return posing_as(gpu_of(target)) if target and target.platform == "gpu" else contextlib.nullcontext()


@functools.cache
def _register_plugin() -> None:
    """Unless JAX_PLATFORMS rules a GPU out, JAX refuses a plugin without NVIDIA's libraries. A compile needs none."""
    if private_jax.compiles_for("cuda"):
        return
    jax.devices()  # first, so that the plugin is not chosen to run the caller's own work
    os.environ[_SKIP_CHECK] = "1"
    try:
        importlib.import_module(f"jax_plugins.xla_cuda{installed_cuda_version()}").initialize()
    finally:
        del os.environ[_SKIP_CHECK]


def is_absent(mesh: jax.sharding.Mesh) -> bool:
    """Whether it is a mesh of `target_devices`. On a machine with a card of its own, the platform does not tell."""
    device = mesh.devices.flat[0]
    return device.platform != "cpu" and device not in jax.devices()


def cards_per_node(mesh: jax.sharding.Mesh) -> int:
    """Of a mesh of `target_devices`, which have one process for each node."""
    return max(collections.Counter(device.process_index for device in mesh.devices.flat).values())


@contextlib.contextmanager
def tracing_for(mesh: jax.sharding.Mesh) -> Iterator[None]:
    """What `jax.set_mesh` is to devices that are present."""
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        posing_as(_gpus[mesh.devices.flat[0].device_kind]),
        private_jax.absent_callbacks(),
        private_jax.cudnn_calls_renamed(_CUDNN_SUFFIX),
    ):
        yield


def _target_config(target: Target) -> str:
    """XLA's GpuTargetConfigProto as text. The limits at its end are those of every card in conf/target."""
    major, minor = str(target.compute_capability).split(".")
    return f"""
        platform_name: "CUDA"
        device_description_str: "{target.name}"
        dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }}
        runtime_version {{ major: {installed_cuda_version()} minor: 0 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {target.core_count}
            fpus_per_core: {target.fpus_per_core}
            clock_rate_ghz: {target.clock_rate_ghz}
            device_memory_size: {target.device_memory_size}
            memory_bandwidth: {target.memory_bandwidth}
            l2_cache_size: {target.l2_cache_size}
            shared_memory_per_core: {target.shared_memory_per_core}
            shared_memory_per_block_optin: {target.shared_memory_per_block_optin}
            shared_memory_per_block: 49152
            threads_per_block_limit: 1024
            threads_per_warp: 32
            threads_per_core_limit: 2048
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}"""
