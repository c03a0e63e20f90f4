"""Another way to write the operation that causes a gather."""

import ast
from collections.abc import Iterator

from pipeline.findings.diagnosis import Fix
from pipeline.findings.fixes.calls import call_of
from pipeline.findings.fixes.spelling import as_spec, spelt
from pipeline.findings.reading import Reading
from pipeline.findings.rules.full_gather.operands import layout_before
from pipeline.hlo.purposes import Purpose
from pipeline.hlo.signature import ShardedAxes
from pipeline.program.equations import Equation, shape_of
from pipeline.results.records import Edit

_UPDATES = ("scatter", "scatter-add", "dynamic_update_slice")
_FFTS = tuple(f"{inverse}{real}fft{rank}" for inverse in ("", "i") for real in ("", "r") for rank in ("", "2", "n"))
_MATRIX_PRIMITIVES = ("cholesky", "eig", "eigh", "lu", "qr", "geqrf", "svd", "triangular_solve")
_MATRIX_FUNCTIONS = ("cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "pinv", "qr", "slogdet", "svd")
_PRIMITIVES = {
    "cumulative": ("cumsum",),
    "top_k": ("top_k",),
    "fft": ("fft",),
    "update": _UPDATES,
    "concatenate": ("concatenate",),
    "callback": ("debug_callback", "debug_print"),
    "other": _MATRIX_PRIMITIVES,
}


def for_gather(reading: Reading, purpose: Purpose, source: str | None) -> Iterator[Fix]:
    taker = purpose.taking and reading.sources.of(purpose.taking.taker.instruction, producers_first=False)
    own = reading.sources.of(purpose.value.instruction, producers_first=False)
    use = "update" if purpose.use == "pieces" else purpose.use or ""
    for equation in reading.equations.named(*_PRIMITIVES.get(use, ())):
        if equation.source in (source, own, taker) and (layout := layout_before(reading, purpose, equation.shape)):
            rewrite = {"cumulative": _cumsum, "top_k": _top_k, "fft": _fft, "update": _updates, "other": _matrices}
            rewrite |= {"concatenate": _concatenate, "callback": _callback}
            if fix := rewrite[use](reading, equation, layout):
                yield fix


def _sharding(layout: ShardedAxes) -> str:
    return f"sharding={spelt(as_spec(layout))}"


def _ops(equation: Equation, functions: tuple[str, ...], template: str) -> Fix:
    """Where the user's line only calls a library that does it, the array is called `x`."""
    if call := call_of(equation, *functions):
        return Fix("ops", [call.replaced(template.replace("@", call.argument(0) or "x", 1))])
    return Fix("ops", [Edit(source=equation.source, old=None, new=template.replace("@", "x", 1))])


def _cumsum(_: Reading, equation: Equation, layout: ShardedAxes) -> Fix | None:
    if equation.eqn.params["reverse"] or equation.is_backward:
        return None
    call = call_of(equation, "cumsum")
    array = "@" if not call or shape_of(equation.outermost.invars[0]) == equation.shape else "jnp.ravel(@)"
    dtype = f", dtype={given}" if call and (given := call.keyword("dtype")) else ""
    return _ops(
        equation, ("cumsum",), f"ops.cumsum({array}, axis={equation.eqn.params['axis']}{dtype}, {_sharding(layout)})"
    )


def _top_k(_: Reading, equation: Equation, layout: ShardedAxes) -> Fix:
    call, axis = call_of(equation, "top_k"), equation.eqn.params.get("axis", -1)
    k = (call and call.argument(1, "k")) or equation.eqn.params["k"]
    along = "" if axis in (-1, len(layout) - 1) else f", axis={axis}"
    return _ops(equation, ("top_k",), f"ops.top_k(@, {k}{along}, {_sharding(layout)})")


def _fft(reading: Reading, equation: Equation, layout: ShardedAxes) -> Fix | None:
    call, kind = call_of(equation, *_FFTS), equation.eqn.params["fft_type"].name
    together = [other for other in reading.equations.all if other.span == equation.span and not other.is_backward]
    if equation not in together or sum(other.name == "fft" for other in together) > 1:
        return None
    # JAX moves the transformed axes to the end first.
    moves = [e.eqn.params["permutation"] for e in together[: together.index(equation)] if e.name == "transpose"]
    order = moves[-1] if moves and call else range(len(layout))
    axes = tuple(order[-len(equation.eqn.params["fft_lengths"]) :])
    layout = tuple(layout[list(order).index(axis)] for axis in range(len(layout)))
    resized = call and (len(call.arguments) > 1 or call.keyword("n") or call.keyword("s"))
    if kind in ("FFT", "IFFT") and not resized:
        norm = f", norm={given}" if call and (given := call.keyword("norm")) else ""
        return _ops(equation, _FFTS, f"ops.{kind.lower()}n(@, axes={axes}{norm}, {_sharding(layout)})")
    return None if any(layout[axis] for axis in axes) else _per_shard(equation, _FFTS, layout)


def _matrices(_: Reading, equation: Equation, layout: ShardedAxes) -> Fix | None:
    return None if any(layout[-2:]) else _per_shard(equation, _MATRIX_FUNCTIONS, layout)


def _per_shard(equation: Equation, functions: tuple[str, ...], layout: ShardedAxes) -> Fix | None:
    """For an operation that works along no sharded dimension, but that XLA has no rule for."""
    if (call := call_of(equation, *functions)) is None:
        return None
    spec, body = spelt(as_spec(layout)), call.with_argument(call.arguments[0], "part")
    new = f"jax.shard_map(lambda part: {body}, in_specs={spec}, out_specs={spec})({call.argument(0)})"
    return Fix("per_shard", [call.replaced(new)])


def _callback(_: Reading, equation: Equation, layout: ShardedAxes) -> Fix | None:
    if (call := call_of(equation, "callback", "print")) is None:
        return None
    arrays = [*call.arguments[1:], *(k.value for k in call.node.keywords if k.arg not in ("ordered", "partitioned"))]
    if len(arrays) != 1 or len(equation.eqn.invars) != 1:
        return None
    body, spec = call.with_argument(arrays[0], "part"), spelt(as_spec(layout))
    new = f"jax.shard_map(lambda part: {body}, in_specs={spec}, out_specs=None)({call.text(arrays[0])})"
    return Fix("callback", [call.replaced(new)])


def _concatenate(_: Reading, equation: Equation, layout: ShardedAxes) -> Fix | None:
    axis = equation.eqn.params["dimension"]
    shapes = [shape_of(operand) for operand in equation.eqn.invars]
    if not call_of(equation, "concatenate", "concat") or len({shape[axis] for shape in shapes}) > 1:
        return None
    return _ops(equation, ("concatenate", "concat"), f"ops.concatenate(@, axis={axis}, {_sharding(layout)})")


def _updates(reading: Reading, first: Equation, layout: ShardedAxes) -> Fix | None:
    """Every update of the array, since XLA gathers it once for all that follow each other."""
    alike = [e for e in reading.equations.named(*_UPDATES) if e.shape == first.shape and not e.is_backward]
    chain = [first]
    for equation in alike:
        before = reading.equations.maker(equation.outermost.invars[0])
        if equation not in chain and before is not None and before.span in (each.span for each in chain):
            chain.append(equation)
    edits = [edit for equation in chain if (edit := _update(equation, layout))]
    nested = len({edit["source"] for edit in edits}) < len(edits)  # one expression may then hold the other
    return Fix("ops", edits) if edits and not nested else None


def _update(equation: Equation, layout: ShardedAxes) -> Edit | None:
    if (call := call_of(equation, "set", "add")) and isinstance(indexed := call.arguments[0], ast.Subscript):
        at = indexed.value
        if isinstance(at, ast.Attribute) and at.attr == "at" and not call.node.keywords:
            return call.replaced(f"ops.at({call.text(at.value)}, {_sharding(layout)})", at)
    call = call_of(equation, "dynamic_update_slice", "dynamic_update_slice_in_dim")
    if call is None or len(call.arguments) < 3:
        return None
    start, axis = call.argument(2), call.argument(3, "axis")
    if call.function == "dynamic_update_slice":
        starts, lengths = call.arguments[2], zip(equation.shape, shape_of(equation.eqn.invars[1]), strict=True)
        partial = [number for number, (whole, part) in enumerate(lengths) if whole != part]
        if len(partial) != 1:
            return None
        is_listed = isinstance(starts, ast.Tuple | ast.List) and len(starts.elts) == len(layout)
        start = call.text(list(ast.iter_child_nodes(starts))[partial[0]]) if is_listed else f"({start})[{partial[0]}]"
        axis = str(partial[0])
    return call.replaced(
        f"ops.update_slice({call.argument(0)}, {call.argument(1)}, {start}, axis={axis}, {_sharding(layout)})"
    )
