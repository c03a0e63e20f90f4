"""The traced program's operations, each with the expression in the user's code that made it."""

import ast
import functools
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jax.extend import core

from pipeline import ownership

# The name scope of a custom gradient's backward function, which is the user's own writing.
OWN_BACKWARD = "own_backward"
CONSTRAINTS = {"sharding_constraint": "sharding", "reshard": "dst_sharding"}  # with the parameter that says how


@dataclass(frozen=True)
class SourceSpan:
    """An expression in the user's code."""

    file: str
    position: tuple[int, int, int, int]  # line and column of its start and of its end

    @property
    def source(self) -> str:
        return ownership.place(self.file, self.position[0])

    @property
    def expression(self) -> ast.expr | None:
        line, column, end_line, end_column = self.position
        ending = [
            node
            for node in ast.walk(syntax(self.file))
            if isinstance(node, ast.expr) and (node.end_lineno, node.end_col_offset) == (end_line, end_column)
        ]
        # A method called on a later line than its object starts at the method's name.
        around = [node for node in ending if (node.lineno, node.col_offset) <= (line, column)]
        return max(around, key=lambda node: (node.lineno, node.col_offset), default=None)


@dataclass(frozen=True)
class Origin:
    """Where an equation comes from, with the calls around it."""

    stack: tuple[SourceSpan, ...] = ()  # innermost first
    is_differentiated: bool = False  # it is part of a forward or a backward pass
    in_backward_pass: bool = False
    is_transposed: bool = False  # JAX wrote it for a backward pass, so its lines are those of the forward one
    is_recomputed: bool = False  # by a `jax.checkpoint`, in the backward pass

    def within(self, eqn: core.JaxprEqn, is_user_file: Callable[[str], bool] | None) -> "Origin":
        """Of an equation in the body of this one."""
        names, backward = str(eqn.source_info.name_stack), is_backward(eqn)
        own = _spans(eqn, is_user_file) if is_user_file else ()
        return Origin(
            stack=tuple(dict.fromkeys((*own, *self.stack))),
            is_differentiated=self.is_differentiated or backward or "jvp(" in names,
            in_backward_pass=self.in_backward_pass or backward,
            is_transposed=(self.is_transposed or backward) and OWN_BACKWARD not in names,
            is_recomputed=self.is_recomputed or "rematted_computation" in names,
        )

    @property
    def source(self) -> str | None:
        return self.stack[0].source if self.stack else None


def is_backward(eqn: core.JaxprEqn) -> bool:
    """By its own name stack. An `Origin` also knows the calls around it."""
    return "transpose(" in str(eqn.source_info.name_stack)


def _spans(eqn: core.JaxprEqn, is_user_file: Callable[[str], bool]) -> Iterator[SourceSpan]:
    stack: Any = eqn.source_info.traceback
    codes, offsets = stack.raw_frames() if stack else ([], [])
    for code, offset in zip(codes, offsets, strict=True):
        if is_user_file(code.co_filename):
            yield SourceSpan(code.co_filename, stack.code_addr2location(code, offset))


@dataclass(frozen=True, eq=False)
class Equation:
    eqn: core.JaxprEqn
    span: SourceSpan | None
    outermost: core.JaxprEqn  # with that span: the library's function as the user called it

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def source(self) -> str | None:
        return self.span.source if self.span else None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its first operand."""
        return shape_of(self.eqn.invars[0]) if self.eqn.invars else ()

    @property
    def is_backward(self) -> bool:
        return is_backward(self.eqn)

    @property
    def expression(self) -> ast.expr | None:
        return self.span.expression if self.span else None


class Equations:
    """Read on demand, since only a finding needs them."""

    def __init__(self, jaxpr: core.Jaxpr | None, is_user_file: Callable[[str], bool]) -> None:
        self._jaxpr, self._is_user_file = jaxpr, functools.cache(is_user_file)

    @functools.cached_property
    def all(self) -> list[Equation]:
        return list(self._within(self._jaxpr, None)) if self._jaxpr else []

    @functools.cached_property
    def _makers(self) -> dict[object, Equation]:
        return {result: equation for equation in self.all for result in equation.eqn.outvars}

    def named(self, *names: str) -> list[Equation]:
        return [equation for equation in self.all if equation.name in names]

    def maker(self, atom: object) -> Equation | None:
        """The innermost operation with a line that computes it."""
        if not isinstance(atom, core.Var):
            return None
        found = self._makers.get(atom)
        if found and found.name == "jit":
            results = found.eqn.params["jaxpr"].jaxpr.outvars
            return self.maker(results[found.eqn.outvars.index(atom)]) or found
        return found

    def maker_of_output(self, position: int) -> Equation | None:
        return self.maker(self._jaxpr.outvars[position]) if self._jaxpr else None

    def span_of(self, eqn: core.JaxprEqn) -> SourceSpan | None:
        return next(_spans(eqn, self._is_user_file), None)

    def _within(self, jaxpr: core.Jaxpr, caller: Equation | None) -> Iterator[Equation]:
        for eqn in jaxpr.eqns:
            span = self.span_of(eqn) or (caller.span if caller else None)
            equation = Equation(eqn, span, caller.outermost if caller and caller.span == span else eqn)
            yield equation
            for inner in core.jaxprs_in_params(eqn.params):
                yield from self._within(inner, equation)


def shape_of(atom: object) -> tuple[int, ...]:
    return tuple(getattr(getattr(atom, "aval", None), "shape", ()))


def text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def syntax(file: str) -> ast.Module:
    return _parsed(text_of(file))


@functools.lru_cache(8)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # a notebook's cell with magics, or a file that has been edited since
        return ast.Module([], [])
