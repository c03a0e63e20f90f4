"""The ways to change one line of a program: in a collective, or at a mark."""

import ast
from dataclasses import dataclass

from support.generated.text import COLLECTIVES, MARK, lax_name, spelt, unmarked

_SWAPS = {"psum": ["pmean", "pmax"], "pmean": ["psum"], "pmax": ["pmin", "pmean"], "pmin": ["pmax"]}


@dataclass(frozen=True)
class Mutation:
    kind: str  # dropped, doubled, swapped, axis or offset
    line: int  # from 1
    text: str  # of that line

    def applied_to(self, text):
        lines = text.splitlines()
        lines[self.line - 1] = self.text
        return "\n".join(lines) + "\n"


def mutations(marked, mesh):
    """Not all of them give a program that runs."""
    lines = unmarked(marked).splitlines()
    for number, line in enumerate(marked.splitlines(), 1):
        for mark in MARK.finditer(line):
            for wrong in mark[2].split("|")[1:]:
                yield Mutation(mark[1], number, unmarked(line[: mark.start()] + wrong + line[mark.end() :]))
    for node in ast.walk(ast.parse(unmarked(marked))):
        for kind, new in _changed(node, mesh):
            line = lines[node.lineno - 1]
            yield Mutation(kind, node.lineno, line[: node.col_offset] + new + line[node.end_col_offset :])


def _changed(call, mesh):
    name = lax_name(call)
    if name not in (*COLLECTIVES, "axis_index"):
        return
    given = list(map(ast.unparse, [*call.args, *call.keywords]))

    def written(name=name, changes=()):
        return f"lax.{name}({', '.join(dict(changes).get(n, text) for n, text in enumerate(given))})"

    position = int(name != "axis_index")
    if not isinstance(call.args[position], ast.Name):
        axes = ast.literal_eval(call.args[position])
        for other in (axis for axis in mesh if axis != axes):
            yield "axis", written(changes={position: spelt([other])})
    if name == "axis_index":
        return
    yield "dropped", _without(name, call, given)
    if name in ("psum", "pmean", "ppermute"):
        yield "doubled", written(changes={0: written()})
    for other in _SWAPS.get(name, ()):
        yield "swapped", written(other)
    if name == "ppermute":
        yield "swapped", written(changes={2: f"[(b, a) for a, b in {given[2]}]"})


def _without(name, call, given):
    """What a device can do alone that gives the same shape."""
    value, count = given[0], f"lax.axis_size({given[1]})"
    dim = ast.unparse(call.keywords[0].value) if call.keywords else None
    if name == "all_gather":
        return f"jnp.concatenate([{value}] * {count}, {dim})"
    if name == "psum_scatter":
        return f"jnp.stack(jnp.split({value}, {count}, {dim}))[lax.axis_index({given[1]})]"
    if name == "all_to_all":
        return f"jnp.concatenate(jnp.split({value}, {count}, {given[2]}), {given[3]})"
    return f"({value})" if isinstance(call.args[0], ast.BinOp) else value


def lines_at_fault(text, line):
    """The mutated line. One that is left without an operation, as `y = part`, is in no trace: then also the lines
    that make its value and that first use it."""
    statements = sorted((n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.stmt)), key=lambda n: n.lineno)
    statements = [node for node in statements if not hasattr(node, "body")]
    (mutated,) = [node for node in statements if node.lineno == line]
    value = mutated.value.value if isinstance(mutated.value, ast.Subscript) else mutated.value
    is_lookup = isinstance(mutated.value, ast.Subscript) and isinstance(mutated.value.slice, ast.Constant)
    if not isinstance(value, ast.Name) or not (is_lookup or value is mutated.value):
        return {line}

    def lines_with(name, use):
        names = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [node.lineno for node in names if node.id == name and isinstance(node.ctx, use)]

    def making(name, before):
        return [number for number in lines_with(name, ast.Store) if number < before][-1:]

    made = making(value.id, line)
    if isinstance(mutated, ast.Return):  # a helper that now does nothing: its calls, and what they are given
        helper = max((n for n in ast.parse(text).body if n.lineno < line), key=lambda node: node.lineno)
        calls = lines_with(helper.name, ast.Load)
        return {line, *calls, *(number for call in calls for number in making(value.id, call))}
    used = [number for number in lines_with(ast.unparse(mutated.targets[0]), ast.Load) if number > line][:1]
    return {line, *made, *used}
