"""The one place that uses JAX's private interfaces."""

import contextlib
import contextvars
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
from jax._src import literals, pmap, shard_map, source_info_util, xla_bridge
from jax._src.interpreters import ad
from jax.extend import core
from jaxlib import _jax

T = TypeVar("T")

# Fewer values than this are keys being split. A long chain of those, unrolled, takes XLA half a minute to compile.
_FEWEST_UNROLLED = 9
_stand_ins: contextvars.ContextVar[dict[str, Callable[..., object]]] = contextvars.ContextVar("stand_ins")
_INTERCEPTING = threading.Lock()
_CUDNN_ATTENTION = "jax._src.cudnn.fused_attention_stablehlo"
_BACKWARD_SCOPE = jax.make_user_context(None)  # a part of the key of JAX's caches, which hold traces made without it
_ANY_MESH_FOLLOWS, _COUNTS_ONE = jax.make_user_context(False), jax.make_user_context(False)

# The wrappers here come into a process as it needs them, so rank 0 has more than the others. Their frames must not
# enter a program: on JAX 0.12.1, CPU processes wait for each other for ever if their programs differ in a source line.
source_info_util.register_exclusion(str(Path(__file__).parent))


def bind_cpu_collectives_to(address: str) -> None:
    """Gloo listens on whatever the host's name resolves to, and JAX has no setting for that."""
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=address)


def compiles_for(platform: str) -> bool:
    """Whether a plugin has registered its compiler."""
    xla_bridge._discover_and_register_pjrt_plugins()
    return platform in xla_bridge._topology_factories


def with_compiler_of(device: jax.Device, lowered: jax.stages.Lowered) -> jax.stages.Lowered:
    """A program that was lowered on an abstract mesh keeps the default backend, whatever devices it is then given."""
    cast(Any, lowered)._lowering.compile_args["backend"] = device.client
    return lowered


class _WithoutBackend:
    """A module's lowering context, which keeps no callback."""

    def __init__(self, context: object) -> None:
        self._context, self.host_callbacks = context, list[object]()
        self.add_host_callback = self.host_callbacks.append

    def get_backend(self, optional: bool = False) -> None:
        return None

    def __getattr__(self, name: str) -> object:
        return getattr(self._context, name)


def absent_callbacks() -> contextlib.AbstractContextManager[None]:
    """To lower a callback JAX asks for the backend, and hands it the Python function. In this thread, do neither."""

    def emit(original: Callable[..., object], context: Any, *arguments: object, **keywords: object) -> object:
        module = _WithoutBackend(context.module_context)
        return original(context.replace(module_context=module), *arguments, **keywords)

    return _standing_in("jax._src.callback", emit_python_callback=emit)


def cudnn_calls_renamed(suffix: str) -> contextlib.AbstractContextManager[None]:
    """In this thread. A split call is lowered only while its program compiles."""
    return _standing_in(_CUDNN_ATTENTION, get_custom_call_name=lambda original, *flags: original(*flags) + suffix)


@contextlib.contextmanager
def _standing_in(module: str, **stand_ins: Callable[..., object]) -> Iterator[None]:
    """In this thread, each stands in for the module's function of its name, which it gets as its first argument."""
    with _INTERCEPTING:
        for name in stand_ins:
            _intercept(module, name)
    token = _stand_ins.set(_stand_ins.get({}) | stand_ins)
    try:
        yield
    finally:
        _stand_ins.reset(token)


@functools.cache
def _intercept(module: str, name: str) -> None:
    def intercepted(*arguments: object, **keywords: object) -> object:
        stand_in = _stand_ins.get({}).get(name)
        return stand_in(original, *arguments, **keywords) if stand_in else original(*arguments, **keywords)

    if hasattr(home := importlib.import_module(module), name):
        original = getattr(home, name)
        setattr(home, name, intercepted)


def lower_with_fused_random(traced: jax.stages.Traced) -> Any:
    """For the CPU: the same random values, made in one pass, as on a GPU.

    There JAX runs its generator as a loop, which XLA cannot fuse, with temporaries of three times its result.
    """
    try:
        from jax._src.interpreters.mlir import LoweringParameters
        from jax._src.random import threefry2x32

        unrolled, looped = threefry2x32._threefry2x32_lowering_rule, threefry2x32._threefry2x32_cpu_lowering_rule
    except (ImportError, AttributeError):  # a later JAX has moved them, which costs only memory and time
        return traced.lower()

    def rule(context: Any, *operands: Any) -> Any:
        return (unrolled if context.avals_out[0].size >= _FEWEST_UNROLLED else looped)(context, *operands)

    rules: Any = ((threefry2x32.threefry2x32_p, rule),)
    return traced.lower(_private_parameters=LoweringParameters(override_lowering_rules=rules))


def retyped_literal(value: T, change: Callable[[jax.core.ShapedArray], jax.core.ShapedArray]) -> T:
    """A literal of a jaxpr remembers its type, and with that the mesh under which it was traced."""
    if not isinstance(value, literals.TypedNdArray):
        return value
    return cast(T, literals.TypedNdArray(value, change(value.aval)))


def distributed_client() -> Any:
    """The coordinator's key-value store, for which JAX has no public door."""
    from jax._src import distributed

    return distributed.global_state.client


class _AxesOf(frozenset[str]):
    """Before JAX 0.12.2, a `shard_map` keeps the mesh and axes of its last call. These lead back to its own mesh."""

    mesh: object


@functools.cache
def let_shard_maps_follow_context() -> None:
    """Before JAX 0.12.2, a `shard_map` with no mesh keeps the first that it meets, and raises under any other.

    From now on it takes the one in context, as it does in later versions. No call that worked before changes.
    """
    checks: Callable[..., tuple[object, frozenset[str]]] = shard_map._shmap_checks

    def following(mesh: Any, axes: frozenset[str], *rest: object) -> tuple[object, frozenset[str]]:
        mesh, axes = (axes.mesh, frozenset({*axes})) if isinstance(axes, _AxesOf) else (mesh, axes)
        if mesh is None or mesh.axis_names != jax.sharding.get_abstract_mesh().axis_names:
            return checks(mesh, axes, *rest)
        if not _ANY_MESH_FOLLOWS.value:
            return checks(None if isinstance(mesh, jax.sharding.AbstractMesh) else mesh, axes, *rest)
        in_context, manual = checks(None, axes, *rest)
        marked = _AxesOf(manual)
        marked.mesh = mesh
        return in_context, marked

    shard_map._shmap_checks = following


def concrete_meshes_ignored() -> contextlib.AbstractContextManager[object]:
    """In this thread, a `shard_map` takes the mesh in context in place of its own, if that has the same axes."""
    let_shard_maps_follow_context()
    manager: contextlib.AbstractContextManager[object] = _ANY_MESH_FOLLOWS(True)
    return manager


@contextlib.contextmanager
def counting_one_device() -> Iterator[None]:
    """In this thread, code that asks `jax` for its devices is told of one."""
    counts = dict.fromkeys(("device_count", "local_device_count"), lambda *_, **__: 1)
    lists = dict.fromkeys(("devices", "local_devices"), lambda original, *rest, **more: original(*rest, **more)[:1])
    with _COUNTS_ONE(True), _standing_in("jax", **counts, **lists):
        yield


def is_pmap(body: core.Jaxpr) -> bool:
    """Of a `shard_map`, which is what a `pmap` is traced as."""
    return body.debug_info.func_filename == pmap.__file__


def is_pmapped(fn: object) -> bool:
    return getattr(getattr(fn, "__code__", None), "co_filename", None) == pmap.__file__


@functools.cache
def is_core_primitive(primitive: core.Primitive) -> bool:
    """Whether JAX itself defines it, for every platform and float type."""
    own = (m for name, m in list(sys.modules.items()) if name.startswith("jax._src.") and ".cudnn" not in name)
    return any(value is primitive for module in own for value in list(vars(module).values()))


@contextlib.contextmanager
def nested_options_hoisted() -> Iterator[dict[str, object]]:
    """JAX refuses a `jit` with `compiler_options` inside another. In this thread they go into the dict instead."""
    options: dict[str, object] = {}

    def hoisting(original: Callable[..., object], p: Any, *rest: object) -> object:
        options.update(p.params["compiler_options_kvs"])
        return original(p._replace(params=p.params | {"compiler_options_kvs": ()}), *rest)

    with _standing_in("jax._src.pjit", _run_python_pjit=hoisting):
        yield options


@contextlib.contextmanager
def backward_functions_keep_their_lines(scope: str) -> Iterator[None]:
    """JAX labels all that a custom gradient's backward function does with the line that called the forward one.

    In this thread it has its own lines, under that name scope.
    """
    with _INTERCEPTING:
        _intercept_backward_functions()
    with _BACKWARD_SCOPE(scope):
        yield


def keep_lines_of_backward_functions(scope: str) -> None:
    """The same for good, in every thread."""
    _intercept_backward_functions()
    _BACKWARD_SCOPE.set_global(scope)


@functools.cache
def _intercept_backward_functions() -> None:
    def with_own_lines(rule: Callable[..., Any], *arguments: Any, **params: Any) -> Any:
        if _BACKWARD_SCOPE.value is None:
            return rule(*arguments, **params)
        with source_info_util.user_context(
            None, name_stack=source_info_util.current_name_stack().extend(_BACKWARD_SCOPE.value)
        ):
            # Only this clears the traceback that is in force; the block above puts it back.
            context = source_info_util._source_info_context
            context.context = source_info_util.SourceInfo(None, context.context.name_stack)
            return rule(*arguments, **params)

    # Which of the tables has the rule depends on JAX's version.
    for table in (getattr(ad, name, {}) for name in ("primitive_transposes", "fancy_transposes")):
        if ad.custom_lin_p in table:
            table[ad.custom_lin_p] = functools.partial(with_own_lines, table[ad.custom_lin_p])
