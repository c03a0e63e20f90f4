"""The user's own expression for an operation. It lends a fix its names; the operation chooses the fix."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.findings.diagnosis import Fix
from pipeline.program.equations import Equation, syntax, text_of
from pipeline.results.records import Edit


@dataclass(frozen=True)
class WrittenCall:
    equation: Equation
    node: ast.Call
    function: str  # the last part of its name
    arguments: list[ast.expr]  # by position; a method's object comes first

    def text(self, node: ast.AST) -> str:
        """As it is written, if that is on one line."""
        written = ast.get_source_segment(text_of(self.equation.span.file), node) if self.equation.span else None
        return written if written and "\n" not in written else ast.unparse(node)

    def argument(self, position: int, keyword: str = "") -> str | None:
        return self.text(self.arguments[position]) if position < len(self.arguments) else self.keyword(keyword)

    def keyword(self, name: str) -> str | None:
        return next((self.text(given.value) for given in self.node.keywords if given.arg == name), None)

    def with_argument(self, argument: ast.expr, text: str) -> str:
        """The call, with `text` in the place of one of its arguments."""
        parts = [text if node is argument else self.text(node) for node in self.node.args]
        parts += [f"{k.arg}={text}" if k.value is argument else self.text(k) for k in self.node.keywords]
        return f"{self.text(self.node.func)}({', '.join(parts)})"

    def replaced(self, new: str, part: ast.expr | None = None) -> Edit:
        return replacing(self.equation, part or self.node, new)


def call_of(equation: Equation, *functions: str) -> WrittenCall | None:
    """None unless the user's line calls one of the `functions` itself, and not a library that does."""
    node = equation.expression
    if not isinstance(node, ast.Call) or equation.span is None or any(isinstance(a, ast.Starred) for a in node.args):
        return None
    name = ast.unparse(node.func).rpartition(".")[2]
    imports = (n for n in ast.walk(syntax(equation.span.file)) if isinstance(n, ast.Import | ast.ImportFrom))
    modules = {"jax", "jnp", "lax"} | {(a.asname or a.name).partition(".")[0] for n in imports for a in n.names}
    owner = node.func.value if isinstance(node.func, ast.Attribute) else None
    parts = ast.unparse(owner).split(".") if owner else []
    is_method = owner is not None and not (parts[0] in modules and all(part.isidentifier() for part in parts))
    arguments = [owner, *node.args] if owner and is_method else list(node.args)
    return WrittenCall(equation, node, name, arguments) if arguments and name in functions else None


def with_checkpoint(scan: Equation, kind: str) -> Iterator[Fix]:
    if call := call_of(scan, "scan"):
        new = call.with_argument(call.arguments[0], f"jax.checkpoint({call.argument(0)})")
        yield Fix(kind, [call.replaced(new)])


def replacing(equation: Equation, node: ast.expr, new: str) -> Edit:
    assert equation.span is not None
    source = f"{equation.span.source.rpartition(':')[0]}:{node.lineno}"
    return Edit(source=source, old=ast.get_source_segment(text_of(equation.span.file), node), new=new)
