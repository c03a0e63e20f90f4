"""Running a script with no large array: what would make one gives a stand-in, and so does all that is given one."""

import contextlib
import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax._src import array, core, dispatch, dtypes, pjit, util
from jax._src.array import ArrayImpl
from jax._src.interpreters import partial_eval, pxla
from jax.extend.core import ClosedJaxpr
from jax.sharding import Sharding, SingleDeviceSharding
from jaxlib import _jax

from pipeline.private_jax.dry_compiles import compile_with_gaps, is_incomplete
from pipeline.private_jax.stand_ins import LARGE_BYTES, any_stand_in, bytes_on, is_stand_in, note_donated, stand_in

_MOST_BYTES = 256 << 20  # of a program or an array on all its devices; and of all those of middling size together
_SMALL_BYTES = 1 << 16
_MOST_COUNTER_ELEMENTS = 4  # as in the data of a PRNG key
_GET_BUFFER = 1  # CPython's number of that slot


class Overseer(Protocol):
    def is_script(self) -> bool:
        """Whether the calling thread is."""

    def before_reading(self, array: jax.Array) -> None:
        """A stand-in. If this returns, it reads as zeros."""

    def after_making(self, shard_bytes: int, held_bytes: Callable[[], int]) -> None:
        """A stand-in. `held_bytes` counts all that are alive on its first device, which takes a while."""


def start(overseer: Overseer, *, for_gpu: bool) -> None:
    """For good. Before the script has called anything, or JAX would keep its fast paths."""
    jax.config.update("jax_enable_compilation_cache", False)  # it would keep programs with gaps
    pjit._get_fastpath_data = pxla.MeshExecutable.create_cpp_call = lambda *_, **__: None  # type: ignore[method-assign, assignment]
    budget = _Budget(overseer)
    compile_with_gaps(overseer.is_script, for_gpu=for_gpu)
    _guard_programs(budget)
    _keep_counters()
    _guard_placing(budget)
    _guard_reading(overseer)


class _Budget:
    def __init__(self, overseer: Overseer) -> None:
        self._overseer, self._approved = overseer, threading.local()
        self._spent_bytes, self._uncounted_bytes = 0, 0

    @contextlib.contextmanager
    def approving(self) -> Iterator[None]:
        """A program that runs must get real copies of its arguments."""
        before, self._approved.all = getattr(self._approved, "all", False), True
        try:
            yield
        finally:
            self._approved.all = before

    def stand_in(self, aval: core.ShapedArray, sharding: Sharding, *, committed: bool = True) -> jax.Array:
        made = stand_in(aval, sharding, committed=committed)
        shard_bytes = math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize
        self._overseer.after_making(shard_bytes, functools.partial(bytes_on, sharding._device_assignment[0]))
        return made

    def array(self, aval: core.ShapedArray, sharding: Sharding, *, committed: bool) -> object:
        """A stand-in as a script holds it, so also of PRNG keys."""
        wrap: Callable[..., object] = pxla.global_aval_to_result_handler(aval, sharding, committed)
        return wrap(self.stand_in(aval, sharding))

    def refuses(self, arrays: Sequence[tuple[core.ShapedArray, Sharding]], temporary_bytes: int = 0) -> bool:
        """Else those arrays are counted as made."""
        if not self._overseer.is_script() or getattr(self._approved, "all", False):
            return False
        sizes = [math.prod(aval.shape) * aval.dtype.itemsize for aval, _ in arrays]
        total = sum(math.prod(s.shard_shape(aval.shape)) * aval.dtype.itemsize * s.num_devices for aval, s in arrays)
        if max(sizes, default=0) > LARGE_BYTES or total + temporary_bytes > _MOST_BYTES:
            return True
        if max(sizes, default=0) > _SMALL_BYTES:
            self._uncounted_bytes += total
            if self._uncounted_bytes > _MOST_BYTES // 2:  # some have been freed by now
                self._spent_bytes, self._uncounted_bytes = min(self._spent_bytes, _held_bytes()), 0
            if self._spent_bytes + total > _MOST_BYTES:
                return True
            self._spent_bytes += total
        return False


def _held_bytes() -> int:
    arrays = (x for x in jax.live_arrays() if x.nbytes > _SMALL_BYTES and not is_stand_in(x))
    return sum(x.on_device_size_in_bytes() for x in arrays)


def _guard_programs(budget: _Budget) -> None:
    run: Callable[..., list[Any]] = pxla.ExecuteReplicated.__call__

    def running(program: Any, *arguments: Any) -> list[Any]:
        read = [x for n, x in enumerate(arguments) if n in program.kept_var_idx]
        read += program.mut.in_mut if program.mut else []
        made, executable = program.out_handler, program.xla_executable
        if not (is_incomplete(executable) or any_stand_in(read)):
            pairs = zip(read, program.in_handler.in_shardings, strict=False)
            copies = [(jax.typeof(x), s) for x, s in pairs if isinstance(x, np.ndarray | jax.Array) and _moves(x, s)]
            arrays = [*copies, *zip(made.out_avals, made.out_shardings, strict=True)]
            temporaries = executable.get_compiled_memory_stats().temp_size_in_bytes * len(program._local_devices)
            if not budget.refuses([pair for pair in arrays if isinstance(pair[0], core.ShapedArray)], temporaries):
                with budget.approving():
                    return run(program, *arguments)
        results = made(list(map(budget.stand_in, made.out_avals, made.out_shardings)))
        targets = program.mut.out_mut if program.mut else [None] * len(results)
        for position, result in zip(targets, results, strict=True):
            if position is not None:
                read[position]._refs._buf._replace_with(result)
        return [result for position, result in zip(targets, results, strict=True) if position is None]

    pxla.ExecuteReplicated.__call__ = running  # type: ignore[method-assign]


def _moves(value: np.ndarray | jax.Array, sharding: Sharding) -> bool:
    return not (isinstance(value, jax.Array) and value.sharding.is_equivalent_to(sharding, value.ndim))


def _keep_counters() -> None:
    """A step's number or a key is often made by the program that makes the weights. It needs none, and so is real."""
    call: Callable[..., tuple[Any, ...]] = pjit._pjit_call_impl_python

    def calling(*arguments: object, **params: Any) -> tuple[Any, ...]:
        for argument in itertools.compress(arguments, params["donated_invars"]):
            note_donated(argument)
        results, *rest = call(*arguments, **params)
        for position, result in enumerate(results if len(results) > 1 and not params["jaxpr"].effects else ()):
            if result.size > _MOST_COUNTER_ELEMENTS or dtypes.issubdtype(result.dtype, np.inexact):
                continue
            if is_stand_in(result) and (part := _giving_only(params["jaxpr"], position)):
                jaxpr, used = part
                own = list(itertools.compress(arguments, used))
                if not any_stand_in(own):
                    by_input = {k: tuple(itertools.compress(params[k], used)) for k in ("in_shardings", "in_layouts")}
                    sharding = result.sharding if result.committed else params["out_shardings"][position]
                    by_output = {"out_shardings": (sharding,), "out_layouts": (None,)}
                    changed = {"jaxpr": jaxpr, "donated_invars": (False,) * len(own)}
                    results[position] = call(*own, **params | by_input | by_output | changed)[0][0]
        return (results, *rest)

    pjit._pjit_call_impl_python = calling


@util.weakref_lru_cache
def _giving_only(jaxpr: Any, position: int) -> tuple[Any, list[bool]] | None:
    """With the inputs that it needs. None if there is anything large in it."""
    part, used = partial_eval.dce_jaxpr(jaxpr.jaxpr, [n == position for n in range(len(jaxpr.out_avals))])
    results = (var.aval for eqn in part.eqns for var in eqn.outvars)
    if any(getattr(aval, "size", 0) > _SMALL_BYTES for aval in results):
        return None
    return ClosedJaxpr(part, jaxpr.consts), used


def _guard_placing(budget: _Budget) -> None:
    put, assemble, from_callback = (
        dispatch._device_put_sharding_impl,
        pxla.batched_device_put,
        array.make_array_from_callback,
    )

    def putting(value: Any, aval: Any, place: Any, *rest: Any, **keywords: Any) -> object:
        own = value.sharding if isinstance(value, jax.Array) else SingleDeviceSharding(pxla.get_default_device())
        sharding = own if place is None else place if isinstance(place, Sharding) else SingleDeviceSharding(place)
        if is_stand_in(value) or (isinstance(aval, core.ShapedArray) and budget.refuses([(aval, sharding)])):
            committed = place is not None or getattr(value, "committed", False)
            return budget.array(aval, sharding, committed=committed)
        return put(value, aval, place, *rest, **keywords)

    def assembling(
        aval: Any, sharding: Sharding, shards: Sequence[object], devices: Any, committed: bool = True, **keywords: Any
    ) -> object:
        if any_stand_in(shards) or budget.refuses([(aval, sharding)]):
            return budget.stand_in(aval, sharding, committed=committed)
        return assemble(aval, sharding, shards, devices, committed, **keywords)

    @functools.wraps(from_callback)
    def calling_back(shape: Any, sharding: Any, data_callback: Callable[[Any], Any], dtype: Any = None) -> object:
        """One shard tells the type. All of them together could fill the host."""
        if isinstance(sharding, Sharding) and math.prod(shape) > LARGE_BYTES:
            first = next(iter(sharding.addressable_devices_indices_map(tuple(shape)).values()))
            kind = jax.typeof(data_callback(first)).dtype if dtype is None else dtypes.canonicalize_dtype(dtype)
            aval = core.update_aval_with_sharding(core.ShapedArray(tuple(shape), kind), sharding)
            return budget.array(aval, sharding, committed=True)
        return from_callback(shape, sharding, data_callback, dtype)

    dispatch._device_put_sharding_impl, pxla.batched_device_put = putting, assembling  # type: ignore[assignment]
    array.make_array_from_callback = jax.make_array_from_callback = calling_back  # type: ignore[assignment]


def _guard_reading(overseer: Overseer) -> None:
    value, export, shown, printed = (getattr(ArrayImpl, n) for n in ("_value", "__dlpack__", "__repr__", "__str__"))

    def reading(array: Any) -> object:
        if not is_stand_in(array):
            return value.__get__(array)
        overseer.before_reading(array)
        return np.zeros(array.shape, array.dtype)

    def exporting(array: Any, **options: object) -> object:
        return reading(array).__dlpack__() if is_stand_in(array) else export(array, **options)  # type: ignore[attr-defined]

    def describing(original: Callable[[Any], str]) -> Callable[[Any], str]:
        return lambda array: f"<stand-in for {array.aval.str_short()}>" if is_stand_in(array) else original(array)

    for name, guard in {
        "_value": property(reading),
        "__dlpack__": exporting,
        "__repr__": describing(shown),
        "__str__": describing(printed),
        "copy_to_host_async": lambda array: None,  # it is only a hint
    }.items():
        setattr(ArrayImpl, name, guard)
    _jax.batched_copy_to_host_async = lambda arrays: None
    _remove_buffer_protocol(ArrayImpl)


def _remove_buffer_protocol(kind: type) -> None:
    """NumPy would read the memory through it, unseen. Arrays on a GPU have none either, so it then asks `__array__`."""
    slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    if function := slot(kind, _GET_BUFFER):
        fields = (ctypes.c_void_p * (type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p))).from_address(id(kind))
        fields[list(fields).index(function)] = None
