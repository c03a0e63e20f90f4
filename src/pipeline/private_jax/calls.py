"""Seeing each program that a script runs, after it was traced and before it runs."""

import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
from jax._src import core, pjit, shard_map, stages
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh, Sharding
from jax.tree_util import PyTreeDef

_JAX = Path(jax.__file__).parent
_LOOPS = ("scan", "while")
_MAKERS = ("api", "pjit", "traceback_util")  # the modules between a call of `jax.jit` and its work
_state = threading.local()
_jitted_by_users: dict[int, object] = {}  # by id


@dataclass(frozen=True)
class Function:
    name: str
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Call:
    function: Function
    jaxpr: ClosedJaxpr
    arguments: Sequence[Any]  # flat: arrays, numbers and references
    names: Sequence[str]
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    in_shardings: Sequence[Sharding | None]
    out_shardings: Sequence[Sharding | None]
    donated: Sequence[bool]
    context_mesh: Mesh | None
    compiler_options: Mapping[str, object] = field(default_factory=dict)
    is_pmap: bool = False
    is_eager: bool = False  # a `shard_map` outside any `jit`


observer: Callable[[Call], None] | None = None
traced_observer: Callable[[Sequence[object]], None] | None = None  # of each call's arguments while another is traced


@functools.cache
def report_calls() -> None:
    """From now on `observer` is told of each call of a `jit`, `pmap`, eager `shard_map` or compiled function."""
    _report_jits()
    _report_compiled()
    _report_eager_shard_maps()


def _is_watched() -> bool:
    return observer is not None and core.trace_state_clean() and not getattr(_state, "inside", False)


def _report(call: Call | None) -> None:
    if call and observer:
        _state.inside = True  # the observer's own calls are not the script's
        try:
            observer(call)
        finally:
            _state.inside = False


def _finished(results: object) -> object:
    """A loop that runs far ahead of its collectives can take every thread of virtual devices, and hang."""
    return jax.block_until_ready(results)


def _report_jits() -> None:
    run: Callable[..., tuple[object, ...]] = pjit._run_python_pjit

    def reporting(
        p: Any, flat: list[object], fun: Callable[..., object], arguments: Sequence[object], *rest: object
    ) -> tuple[object, ...]:
        if traced_observer and not core.trace_state_clean():
            traced_observer(arguments)
        call = _call(fun, p.params, flat, p.in_tree, p.out_tree) if _is_watched() else None
        _report(call)
        results = run(p, flat, fun, arguments, *rest)
        if call is None:
            return results
        _finished(results[1])
        return (*results[:5], None, *results[6:])  # given the executable, JAX would make the later calls unseen

    make: Callable[..., object] = pjit._cpp_pjit

    def making(fun: Callable[..., object], *rest: object) -> object:
        files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe(1)))
        maker = next(file for file in files if file.parent != _JAX / "_src" or file.stem not in _MAKERS)
        if not maker.is_relative_to(_JAX):
            _jitted_by_users[id(fun)] = fun
        return make(fun, *rest)

    pjit._run_python_pjit, pjit._cpp_pjit = reporting, making  # type: ignore[assignment]


def _report_compiled() -> None:
    known: dict[int, tuple[object, Callable[[list[object]], Call | None]]] = {}  # each keeps its key's object alive
    functions: dict[int, tuple[object, Callable[..., object]]] = {}
    trace, compile_ = pjit.jit_trace, stages.Lowered.compile
    lower: Callable[..., stages.Lowered] = stages.Traced.lower
    run: Callable[..., object] = stages.Compiled.__call__

    def tracing(jitted: Any, *arguments: object, **keywords: object) -> stages.Traced:
        traced: stages.Traced = trace(jitted, *arguments, **keywords)
        if _is_watched():
            functions[id(traced)] = traced, jitted._fun
        return traced

    def lowering(traced: Any, **keywords: Any) -> stages.Lowered:
        lowered = lower(traced, **keywords)
        if id(traced) in functions:
            fun, consts = functions[id(traced)][1], list(traced._consts)

            def described(flat: list[object]) -> Call | None:
                return _call(fun, traced._params, [*consts, *flat], traced._in_tree, traced.out_tree)

            known[id(lowered._lowering)] = lowered._lowering, described
        return lowered

    def compiling(lowered: stages.Lowered, compiler_options: Any = None, **keywords: Any) -> stages.Compiled:
        compiled = compile_(lowered, compiler_options, **keywords)
        if id(lowered._lowering) in known:
            described = known[id(lowered._lowering)][1]

            def with_options(flat: list[object]) -> Call | None:
                call = described(flat)
                return call and replace(call, compiler_options={**call.compiler_options, **(compiler_options or {})})

            known[id(compiled)] = compiled, with_options
        return compiled

    def running(compiled: stages.Compiled, *arguments: object, **keywords: object) -> object:
        if id(compiled) in known and _is_watched():
            _report(known[id(compiled)][1](jax.tree.leaves((arguments, keywords))))
            return _finished(run(compiled, *arguments, **keywords))
        return run(compiled, *arguments, **keywords)

    for home, name, wrapper in (
        (pjit, "jit_trace", tracing),
        (type(jax.jit(abs)), "trace", tracing),
        (stages.Traced, "lower", lowering),
        (stages.Lowered, "compile", compiling),
        (stages.Compiled, "__call__", running),
    ):
        setattr(home, name, wrapper)


def _report_eager_shard_maps() -> None:
    make: Callable[..., Callable[..., object]] = shard_map._shard_map

    def making(fun: Callable[..., object], **options: object) -> Callable[..., object]:
        mapped = make(fun, **options)
        jitted = functools.cache(lambda: jax.jit(mapped))

        @functools.wraps(mapped)
        def reporting(*arguments: object) -> object:
            if not _is_watched():
                return mapped(*arguments)
            _report(_eager_call(jitted(), arguments))
            _state.inside = True  # it runs each operation as a program of its own
            try:
                return mapped(*arguments)
            finally:
                _state.inside = False

        return reporting

    shard_map._shard_map = making  # type: ignore[assignment]


def _eager_call(jitted: Any, arguments: tuple[object, ...]) -> Call | None:
    try:
        traced = jitted.trace(*arguments)
    except Exception:  # it needs values, or is about to raise the same by itself
        return None
    flat = [*traced._consts, *jax.tree.leaves(arguments)]
    call = _call(jitted._fun, traced._params, flat, traced._in_tree, traced.out_tree)
    return call and replace(call, is_eager=True)


def _call(
    fun: Callable[..., object], params: Mapping[str, Any], flat: list[object], in_tree: PyTreeDef, out_tree: PyTreeDef
) -> Call | None:
    """None for JAX's own programs, such as `jnp.sum`."""
    jaxpr, inner = params["jaxpr"], inspect.unwrap(fun)
    names = list(jaxpr.jaxpr.debug_info.arg_names or ())
    is_pmap = getattr(inner, "__module__", None) == "jax._src.pmap"
    if is_pmap:
        own = inspect.getclosurevars(inner).nonlocals
        fun = getattr(own["fun"], "f", own["fun"])  # JAX 0.10 has wrapped it
        names = _pmap_names(fun, own)
    function = _function_of(fun)
    if function is None and getattr(fun, "_apply_primitive", False):
        function = _loop_body(jaxpr)
    if function is None:
        return None
    closed_over = len(flat) - in_tree.num_leaves
    names = names[-in_tree.num_leaves :] if len(names) >= in_tree.num_leaves > 0 else [""] * in_tree.num_leaves
    return Call(
        function=function,
        jaxpr=jaxpr,
        arguments=list(flat),
        names=[name or f"inputs[{n}]" for n, name in enumerate([""] * closed_over + names)],
        in_tree=in_tree,
        out_tree=out_tree,
        in_shardings=[s if isinstance(s, Sharding) else None for s in params["in_shardings"]],
        out_shardings=[s if isinstance(s, Sharding) else None for s in params["out_shardings"]],
        donated=params["donated_invars"],
        context_mesh=mesh if isinstance(mesh := params["ctx_mesh"], Mesh) and not mesh.empty else None,
        compiler_options=dict(params["compiler_options_kvs"]),
        is_pmap=is_pmap,
    )


def _function_of(fun: Any) -> Function | None:
    """Through wrappers, partials and callable objects."""
    is_users = id(fun) in _jitted_by_users  # as in jax.jit(jnp.cumsum)
    while (inner := getattr(fun, "__wrapped__", None) or getattr(fun, "func", None)) is not None and callable(inner):
        fun = inner
    code = getattr(fun, "__code__", None) or getattr(getattr(type(fun), "__call__", None), "__code__", None)  # noqa: B004
    name = getattr(fun, "__name__", type(fun).__name__)
    if code and not Path(code.co_filename).is_relative_to(_JAX):
        return Function(name, code.co_filename, code.co_firstlineno)
    return Function(name, None, None) if is_users else None


def _loop_body(jaxpr: ClosedJaxpr) -> Function | None:
    """Of a `scan` or `while_loop` that is called outside any `jit`."""
    for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive.name in _LOOPS):
        info = eqn.params.get("body_jaxpr", eqn.params.get("jaxpr")).jaxpr.debug_info
        if info.func_filename and not Path(info.func_filename).is_relative_to(_JAX):
            return Function(info.func_name, info.func_filename, info.func_lineno)
    return None


def _pmap_names(fun: Callable[..., object], own: Mapping[str, Any]) -> list[str]:
    """`pmap` passes its arguments flat."""
    arguments, keywords = own["in_tree"].unflatten(range(own["in_tree"].num_leaves))
    try:
        parameters = list(inspect.signature(fun).parameters)
    except (TypeError, ValueError):
        parameters = []
    positions = own.get("dyn_argnums") or range(len(arguments))
    named = [
        (parameters[n] if n < len(parameters) else f"inputs[{n}]", x)
        for n, x in zip(positions, arguments, strict=False)
    ]
    return [
        name + jax.tree_util.keystr(path)
        for name, argument in (*named, *sorted(keywords.items()))
        for path, _ in jax.tree.leaves_with_path(argument)
    ]
