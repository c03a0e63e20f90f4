"""Letting code that asks what it runs on hear of a GPU that is not here, so that it picks that GPU's kernels.

JAX itself, and Shardsweep, are still told the truth: what runs meanwhile runs on the devices at hand.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import jax
from jax._src import mesh_utils, util, xla_bridge
from jaxlib import _jax

from pipeline.ownership import is_outside_jax


@dataclass(frozen=True)
class Gpu:
    kind: str
    compute_capability: str
    cudnn_version: tuple[int, int]
    core_count: int
    limit_bytes: int
    per_node: int


_POSE = jax.make_user_context(None)  # a part of the key of JAX's caches, which hold traces of the CPU's branches
_INSTALLING = threading.Lock()
_GO_BETWEENS = (xla_bridge.__file__, util.__file__, str(Path(__file__).parent))  # as in jax.default_backend()
_ANSWERS: dict[tuple[type, str], Callable[[Gpu], object]] = {
    (_jax.Client, "platform"): lambda gpu: "gpu",
    (_jax.Client, "platform_version"): lambda gpu: "cuda",
    (_jax.Device, "platform"): lambda gpu: "gpu",
    (_jax.Device, "device_kind"): lambda gpu: gpu.kind,
    (_jax.Device, "compute_capability"): lambda gpu: gpu.compute_capability,
    (_jax.Device, "core_count"): lambda gpu: gpu.core_count,
    (_jax.Device, "memory_stats"): lambda gpu: lambda: _memory_stats(gpu),
}
# What JAX asks its libraries, and the first GPU, before it uses one of their kernels.
_CUDNN_ANSWERS: dict[str, Callable[..., object]] = {
    "check_cudnn_version": lambda gpu: 10_000 * gpu.cudnn_version[0] + 100 * gpu.cudnn_version[1],
    "check_compute_capability": lambda gpu, least: float(gpu.compute_capability) >= float(least),
    "is_cuda_compute_capability_equal": lambda gpu, other: float(gpu.compute_capability) == float(other),
}
_PALLAS_ANSWERS: dict[str, Callable[..., object]] = {
    "get_device_kind": lambda gpu: gpu.kind,
    "get_device_platform": lambda gpu: "gpu",
}
_QUESTIONS = {"jax._src.cudnn.fused_attention_stablehlo": _CUDNN_ANSWERS, "jax._src.gpu_info": _PALLAS_ANSWERS}


@contextlib.contextmanager
def posing_as(gpu: Gpu) -> Iterator[None]:
    """In this thread."""
    with _INSTALLING:
        _install()
    try:
        with _POSE(gpu):
            yield
    finally:
        # It may hold those of "gpu". In a script's process, `devices` has wrapped it.
        inspect.unwrap(xla_bridge.local_devices, stop=lambda f: hasattr(f, "cache_clear")).cache_clear()


def pose_as(gpu: Gpu) -> None:
    """For good, in every thread."""
    with _INSTALLING:
        _install()
    _POSE.set_global(gpu)


@functools.cache
def _install() -> None:
    for (kind, name), answer in _ANSWERS.items():
        _answer_users(kind, name, answer)
    for name in ("slice_index", "process_index"):
        _tell_nodes_apart(name)
    for module, answers in _QUESTIONS.items():
        with contextlib.suppress(ModuleNotFoundError):  # in this version of JAX
            home = importlib.import_module(module)
            for name in answers.keys() & vars(home).keys():
                setattr(home, name, _answering(getattr(home, name), answers[name]))
    get_backend = xla_bridge.get_backend

    @functools.wraps(get_backend)
    def with_gpu(platform: str | _jax.Client | None = None) -> _jax.Client:
        return get_backend(None if platform in ("gpu", "cuda") and _pose_for_caller() else platform)

    xla_bridge.get_backend = with_gpu


def _answering(original: Callable[..., object], answer: Callable[..., object]) -> Callable[..., object]:
    return lambda *arguments: answer(_POSE.value, *arguments) if _POSE.value else original(*arguments)


def _answer_users(kind: type, name: str, answer: Callable[[Gpu], object]) -> None:
    truth = _attribute(kind, name)
    setattr(kind, name, property(lambda owner: answer(gpu) if (gpu := _pose_for_caller()) else truth(owner)))


def _tell_nodes_apart(name: str) -> None:
    """Only for `create_hybrid_device_mesh`. To all other code, the devices are those of one process."""
    truth = _attribute(_jax.Device, name)

    def node(device: jax.Device) -> object:
        gpu = _POSE.value
        is_asked = gpu and sys._getframe(1).f_code.co_filename == mesh_utils.__file__
        return device.id // gpu.per_node if is_asked else truth(device)

    setattr(_jax.Device, name, property(node))


def _attribute(kind: type, name: str) -> Callable[[object], object]:
    original = vars(kind).get(name)

    def read(owner: object) -> object:
        if original is None:
            raise AttributeError(name)  # so Python asks `__getattr__`, which has a backend's own attributes
        return original.__get__(owner, kind)

    return read


def _pose_for_caller() -> Gpu | None:
    gpu: Gpu | None = _POSE.value
    frame: FrameType | None = sys._getframe(1) if gpu else None
    while frame and frame.f_code.co_filename.startswith(_GO_BETWEENS):
        frame = frame.f_back
    return gpu if frame and is_outside_jax(frame.f_code.co_filename) else None


def _memory_stats(gpu: Gpu) -> dict[str, int]:
    unused = dict.fromkeys(("bytes_in_use", "peak_bytes_in_use", "largest_alloc_size", "num_allocs"), 0)
    return {**unused, "bytes_limit": gpu.limit_bytes}
