"""A fix as a change to the user's own text. Each function gives nothing where the text is not what it expects."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pipeline.localize.steps import Step
from pipeline.program.equations import SourceSpan, syntax, text_of

_MODULES = ("jnp", "np", "jax.numpy", "numpy")


@dataclass(frozen=True)
class Replacement:
    span: SourceSpan
    old: str
    new: str


@dataclass(frozen=True)
class Expression:
    span: SourceSpan
    node: ast.expr
    file_text: str

    def text(self, node: ast.AST | None = None) -> str:
        return ast.get_source_segment(self.file_text, node or self.node) or ""

    def called(self, *names: str) -> ast.Call | None:
        """The call, if it is one of a function with one of these names."""
        if isinstance(self.node, ast.Call) and self.text(self.node.func).rpartition(".")[2] in names:
            return self.node
        return None

    def becomes(self, new: str) -> list[Replacement]:
        new = new if "as jnp" in self.file_text else new.replace("jnp.", "jax.numpy.")
        return [Replacement(self.span, self.text(), new)]

    def with_part(self, part: ast.expr, new: str) -> list[Replacement]:
        lines = self.file_text.encode().splitlines(keepends=True)  # the columns count bytes

        def offset(line: int | None, column: int | None) -> int:
            return sum(map(len, lines[: (line or 1) - 1])) + (column or 0)

        start, whole = offset(self.node.lineno, self.node.col_offset), self.text().encode()
        first, last = offset(part.lineno, part.col_offset) - start, offset(part.end_lineno, part.end_col_offset) - start
        return self.becomes(whole[:first].decode() + new + whole[last:].decode())


def expression(span: SourceSpan) -> Expression | None:
    written = (node for node in ast.walk(syntax(span.file)) if isinstance(node, ast.expr))
    ending = [node for node in written if (node.end_lineno, node.end_col_offset) == span.position[2:]]
    exact = [node for node in ending if (node.lineno, node.col_offset) == span.position[:2]]
    # Python starts a method call that spans lines at the method's name.
    nodes = exact or [node for node in ending if isinstance(node, ast.Call)]
    return Expression(span, nodes[0], text_of(span.file)) if nodes else None


def at(step: Step, change: Callable[[Expression], list[Replacement]]) -> list[Replacement]:
    found = expression(step.place.stack[0]) if step.place.stack and not step.place.backward else None
    return change(found) if found else []


def spelt(axes: Sequence[str]) -> str:
    names = [json.dumps(axis) for axis in axes]
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


def spelt_spec(dims: Sequence[Sequence[str]]) -> str:
    entries = [spelt(axes) if axes else "None" for axes in dims]
    while entries[-1:] == ["None"]:
        entries.pop()
    return f"P({', '.join(entries)})"


def reduced(text: str, owed: Sequence[tuple[str, str]]) -> str:
    for collective in dict(owed):
        text = f"jax.lax.{collective}({text}, {spelt([axis for name, axis in owed if name == collective])})"
    return text


def reduce_value(
    producer: Step, consumer: Step, owed: Sequence[tuple[str, str]], *, at_every_call: bool
) -> list[Replacement]:
    """Around the expression that gives the consumer this value: the outermost of the producer's alone."""
    own = [span for span in producer.place.stack if consumer.name == "leave" or span not in consumer.place.stack]
    if producer.place.backward:
        # The value beside the gradient is a part too, or whole, which a mean leaves as it is.
        names = ("grad(", "value_and_grad(") if set(dict(owed)) == {"pmean"} else ("grad(",)
        for call in filter(None, map(expression, own)):
            if call.text().removeprefix("jax.").startswith(names) and "has_aux" not in call.text():
                return call.becomes(reduced(call.text(), owed))
        return []
    if not own and consumer.name == "sqrt":  # a norm, whose square is the sum
        return at(consumer, partial(_reduce_square, owed=owed))
    if not own or producer.name in ("enter", "take", "scan", "while", "cond"):
        return []
    found = expression(own[0] if consumer.name == "leave" or at_every_call else own[-1])
    if found and _is_unpacked(found):
        found = expression(own[0])
    if found is None or _is_unpacked(found):
        return []
    if producer.place.differentiated and {"pmax", "pmin"} & set(dict(owed)):  # JAX cannot differentiate these
        return found.becomes(reduced(f"jax.lax.stop_gradient({found.text()})", owed)) if _is_stopped(found) else []
    return found.becomes(reduced(found.text(), owed))


def _is_stopped(found: Expression) -> bool:
    """Whether it stands inside a call of `stop_gradient`."""
    calls = (node for node in ast.walk(syntax(found.span.file)) if isinstance(node, ast.Call))
    return any(found.node in ast.walk(call) for call in calls if ast.unparse(call.func).endswith("stop_gradient"))


def _reduce_square(found: Expression, owed: Sequence[tuple[str, str]]) -> list[Replacement]:
    is_norm = found.called("norm", "vector_norm", "global_norm")
    return found.becomes(f"jnp.sqrt({reduced(f'{found.text()} ** 2', owed)})") if is_norm else []


def weigh_mean(found: Expression, axes: Sequence[str], *, sum_both: bool) -> list[Replacement]:
    if isinstance(found.node, ast.BinOp) and isinstance(found.node.op, ast.Div):
        total, count = found.text(found.node.left), found.text(found.node.right)
        total = total if sum_both or not isinstance(found.node.left, ast.BinOp) else f"({total})"
    elif (call := found.called("mean")) and isinstance(call.func, ast.Attribute):
        arguments = list(map(found.text, [*call.args, *call.keywords]))
        values, *rest = arguments if _is_module(found, call.func.value) else [found.text(call.func.value), *arguments]
        total, count = (f"jnp.sum({', '.join([first, *rest])})" for first in (values, f"jnp.ones_like({values})"))
    else:
        return []
    if sum_both:
        return found.becomes(f"jax.lax.psum({total}, {spelt(axes)}) / jax.lax.psum({count}, {spelt(axes)})")
    return found.becomes(f"{total} / jax.lax.pmean({count}, {spelt(axes)})")


def drop_collective(found: Expression, name: str, axes: Sequence[str]) -> list[Replacement]:
    call = found.called(name)
    if not call or not call.args:
        return []
    value = found.text(call.args[0])
    if name == "pmean":
        return found.becomes(f"jax.tree.map(lambda total: total / jax.lax.axis_size({spelt(axes)}), {value})")
    return found.becomes(f"({value})" if isinstance(call.args[0], ast.BinOp) else value)


def rename_collective(found: Expression, name: str, new: str) -> list[Replacement]:
    call = found.called(name)
    return found.with_part(call.func, f"jax.lax.{new}") if call else []


def change_axes(spans: Sequence[SourceSpan], old: Sequence[str], new: Sequence[str]) -> list[Replacement]:
    """In the innermost call that spells them out, once."""
    for found in filter(None, map(expression, spans)):
        given = [*found.node.args, *(k.value for k in found.node.keywords)] if isinstance(found.node, ast.Call) else []
        naming = [node for node in given if _strings(node) == list(old)]
        if naming:
            return found.with_part(naming[0], spelt(new)) if len(naming) == 1 else []
    return []


def change_pairs(found: Expression, new: str) -> list[Replacement]:
    """`new` has {} for the old ones."""
    call = found.called("ppermute")
    pairs = call and _argument(call, 2, "perm")
    return found.with_part(pairs, new.format(found.text(pairs))) if pairs else []


def add_offset(found: Expression, axes: Sequence[str], dim: int) -> list[Replacement]:
    if (call := found.called("arange")) and len(call.args) == 1:
        length = found.text(call.args[0])
        length = f"({length})" if isinstance(call.args[0], ast.BinOp) else length
    elif (call := found.called("argmax", "argmin")) and isinstance(call.func, ast.Attribute):
        array = call.args[0] if _is_module(found, call.func.value) and call.args else call.func.value
        length = f"jnp.shape({found.text(array)})[{dim}]"
    else:
        return []
    return found.becomes(f"({found.text()} + jax.lax.axis_index({spelt(axes)}) * {length})")


def gathered(text: str, axes: Sequence[str], dim: int) -> str:
    return f"jax.lax.all_gather({text}, {spelt(axes)}, axis={dim}, tiled=True)"


def gather_first(
    found: Expression, axes: Sequence[str], dim: int, *, only_array: bool, stays_sharded: bool
) -> list[Replacement]:
    """The expression on the whole of its first argument; with `stays_sharded`, this device's shard of that."""
    node = found.node
    if isinstance(node, ast.Subscript) and not any(isinstance(part, ast.Slice) for part in ast.walk(node.slice)):
        array = node.value
    elif isinstance(node, ast.Call) and (only_array or found.called("convolve", "conv", "take", "take_along_axis")):
        is_function = found.text(node.func).partition(".")[0] in (*_MODULES, "jax", "lax", "nn")
        if not isinstance(node.func, ast.Attribute) or (is_function and not node.args):
            return []
        array = node.args[0] if is_function else node.func.value
    else:
        return []
    if re.search(r"\b(len|shape|size)\b", found.text()):  # which would still be the shard's
        return []
    (change,) = found.with_part(array, gathered(found.text(array), axes, dim))
    if not stays_sharded:
        return [change]
    length = f"jnp.shape({found.text(array)})[{dim}]"
    start = f"jax.lax.axis_index({spelt(axes)}) * {length}"
    return found.becomes(f"jax.lax.dynamic_slice_in_dim({change.new}, {start}, {length}, axis={dim})")


def rescale(found: Expression, axes: Sequence[str], sign: str) -> list[Replacement]:
    if _is_unpacked(found):
        return []
    text = f"({found.text()})" if isinstance(found.node, ast.BinOp) else found.text()
    return found.becomes(f"({text} {sign} jax.lax.axis_size({spelt(axes)}))")


def scale_divisor(found: Expression, axes: Sequence[str]) -> list[Replacement]:
    if not (isinstance(found.node, ast.BinOp) and isinstance(found.node.op, ast.Div)):
        return []
    return found.becomes(f"{found.text()} / jax.lax.axis_size({spelt(axes)})")


def fold_in(found: Expression, axes: Sequence[str]) -> list[Replacement]:
    call = found.node
    key = _argument(call, 0, "key") if isinstance(call, ast.Call) and "random." in found.text(call.func) else None
    folded = f"jax.random.fold_in({found.text(key)}, jax.lax.axis_index({spelt(axes)}))"
    return found.with_part(key, folded) if key else []


def clamp_start(found: Expression, dim: int) -> list[Replacement]:
    call = found.called("dynamic_update_slice", "dynamic_update_slice_in_dim", "dynamic_update_index_in_dim")
    if not call or len(call.args) < 3:
        return []
    array, update, start = call.args[:3]
    if found.called("dynamic_update_slice"):
        if not isinstance(start, ast.Tuple | ast.List) or len(start.elts) <= dim:
            return []
        start = start.elts[dim]
    length = "1" if found.called("dynamic_update_index_in_dim") else f"jnp.shape({found.text(update)})[{dim}]"
    return found.with_part(start, f"jnp.minimum({found.text(start)}, jnp.shape({found.text(array)})[{dim}] - {length})")


def drop_reduced(found: Expression) -> list[Replacement]:
    for node in ast.walk(found.node):
        if isinstance(node, ast.Call) and any(keyword.arg in ("reduced", "unreduced") for keyword in node.keywords):
            return found.with_part(node, f"{found.text(node.func)}({', '.join(map(found.text, node.args))})")
    return []


def _is_unpacked(found: Expression) -> bool:
    """It then gives several values, of which only one may be meant."""
    assignments = (node for node in ast.walk(syntax(found.span.file)) if isinstance(node, ast.Assign))
    return any(node.value is found.node and isinstance(node.targets[0], ast.Tuple) for node in assignments)


def _is_module(found: Expression, node: ast.expr) -> bool:
    return found.text(node) in _MODULES


def _argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    by_name = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return call.args[position] if len(call.args) > position else next(by_name, None)


def _strings(node: ast.expr) -> list[object]:
    items = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
    return [item.value if isinstance(item, ast.Constant) else None for item in items]
