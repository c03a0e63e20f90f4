"""A compiled program as one graph of arrays, with its tuples, fusions, calls and loops opened up."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

from pipeline.hlo.module import HloComputation, HloModule, Instruction, integer_field
from pipeline.hlo.shapes import HloArray, arrays_in, tuple_elements

# These only arrange the elements of their first operand. "carry", "exit" and "merge" are a loop's and a branch's.
MOVING = {"bitcast", "bitcast-convert", "reshape", "transpose", "copy", "convert", "reduce-precision"}
MOVING |= {"reverse", "carry", "exit", "merge"}
_CUTTING = {"slice", "dynamic-slice", "all-gather", "collective-permute", "all-to-all", "pad"}
ELEMENTWISE = {"add", "subtract", "multiply", "divide", "negate", "select", "clamp", "maximum", "minimum", "abs"}
ELEMENTWISE |= {"and", "or", "xor", "not", "compare", "shift-left", "shift-right-logical", "shift-right-arithmetic"}
ELEMENTWISE |= {"tanh", "exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "sqrt", "rsqrt"}
ELEMENTWISE |= {"power", "sine", "cosine", "erf", "sign", "floor", "ceil", "round-nearest-even", "round-nearest-afz"}
ELEMENTWISE |= {"remainder", "complex", "real", "imag"}
LINEAR = MOVING | {"add", "subtract", "negate", "multiply", "divide", "slice", "concatenate", "dynamic-update-slice"}
_EQUALISING = {"all-gather", "all-reduce", "collective-broadcast"}
_MATMUL_CALL = re.compile(r"cublas|cudnn|onednn\$(matmul|conv)|gemm", re.I)
_OP_NAME = re.compile(r'op_name="([^"]*)"')


@dataclasses.dataclass(eq=False)
class HloValue:
    """One array on one device. Sets of mesh axes and of inputs are bit masks."""

    instruction: Instruction
    opcode: str
    shape: str
    operands: list["HloValue"]
    loops: tuple[Instruction, ...]  # outermost first
    users: list["HloValue"] = dataclasses.field(default_factory=list)
    across: int = 0  # a collective's mesh axes
    varies: int = 0  # the mesh axes along which devices may hold different values
    depends: int = 0  # the inputs that it is computed from
    views: int = 0  # the inputs whose elements it holds, moved or changed one by one

    @cached_property
    def _array(self) -> HloArray:
        return next(iter(arrays_in(self.shape)), HloArray(None, None))

    @property
    def dimensions(self) -> list[int]:
        return self._array.dimensions or []

    @property
    def elements(self) -> int:
        return math.prod(self.dimensions)

    @property
    def bytes(self) -> int:
        return self._array.bytes or 0

    @property
    def is_position(self) -> bool:
        """Computed from the device's number alone."""
        return bool(self.varies) and not self.depends

    @property
    def is_matmul(self) -> bool:
        if self.opcode == "custom-call":
            return bool(_MATMUL_CALL.search(self.instruction.attributes.get("custom_call_target", "")))
        return self.opcode in ("dot", "convolution", "ragged-dot", "scaled-dot")


_Tree: TypeAlias = "HloValue | list[_Tree]"


def op_name(instruction: Instruction) -> str:
    """JAX's path to the operation, such as `jit(f)/transpose(jvp())/dot_general`."""
    found = _OP_NAME.search(instruction.tail)
    return found[1].partition(";")[0] if found else ""


def primitive(instruction: Instruction) -> str:
    """XLA names a merged collective `jit(f)/(psum:pmax)`; this is then the last."""
    return re.split(r"[/:(]", op_name(instruction).rstrip(")"))[-1]


def is_backward(instruction: Instruction) -> bool:
    return "transpose(" in op_name(instruction)


def is_forward(instruction: Instruction) -> bool:
    """Of a function that is differentiated."""
    return "jvp(" in op_name(instruction) and not is_backward(instruction)


def reached(starts: Iterable[HloValue], onward: Callable[[HloValue], Iterable[HloValue]]) -> list[HloValue]:
    """`starts` and all that `onward` leads to, nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for value in found:
        for other in onward(value):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def maker(value: HloValue) -> HloValue:
    """The operation whose result `value` is, however that was moved since. For a carry, the first one."""
    while value.opcode in MOVING and value.operands:
        value = value.operands[0]
    return value


class Flow:
    def __init__(
        self, program: HloModule, parameters: Mapping[int, tuple[int, int]], collectives: Mapping[Instruction, int]
    ) -> None:
        """`parameters` gives each one's place among the inputs and its mesh axes; `collectives`, their mesh axes."""
        self._program, self._collectives = program, collectives
        self.values: list[HloValue] = []
        self.of_collective: dict[Instruction, list[HloValue]] = {}
        self.conditions: dict[Instruction, HloValue] = {}  # by loop
        entry = program.computations[program.entry]
        arguments: dict[int, _Tree] = {}
        for instruction in entry.instructions.values():
            if instruction.opcode == "parameter":
                value = arguments[_number(instruction)] = self._new(instruction, [], ())
                if _number(instruction) in parameters:
                    position, value.varies = parameters[_number(instruction)]
                    value.depends = value.views = 1 << position
        self.outputs = list(_leaves(self._run(entry, arguments, ())))
        self._settle()

    def _new(
        self,
        of: Instruction,
        operands: Sequence[HloValue],
        loops: tuple[Instruction, ...],
        opcode: str = "",
        shape: str = "",
    ) -> HloValue:
        value = HloValue(of, opcode or of.opcode.removesuffix("-start"), shape or of.shape, list(operands), loops)
        for operand in operands:
            operand.users.append(value)
        self.values.append(value)
        return value

    def _run(
        self, computation: HloComputation, arguments: Mapping[int, _Tree], loops: tuple[Instruction, ...]
    ) -> _Tree:
        known: dict[str, _Tree] = {}
        for name, instruction in computation.instructions.items():
            if instruction.opcode == "parameter":
                known[name] = arguments.get(_number(instruction), [])
            else:
                operands = [] if instruction.opcode == "constant" else instruction.operands
                known[name] = self._apply(instruction, [known[n] for n in operands if n in known], loops)
        return known[computation.root.name] if computation.root else []

    def _apply(self, instruction: Instruction, operands: list[_Tree], loops: tuple[Instruction, ...]) -> _Tree:
        opcode = instruction.opcode
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element" and operands:
            whole, index = operands[0], integer_field(instruction.bare_attributes, "index") or 0
            return whole[index] if isinstance(whole, list) and index < len(whole) else whole
        if opcode.endswith(("-done", "-update")) or opcode in ("opt-barrier", "add-dependency", "copy-start"):
            return operands[0] if operands else []
        if instruction in self._collectives:
            return self._collective(instruction, list(_leaves(operands)), loops)
        if opcode in ("fusion", "call", "async-start", "fusion-start", "call-start", "while", "conditional"):
            callees = [(role, self._program.computations[name]) for role, name in instruction.callees]
            if opcode == "while":
                return self._loop(instruction, operands[0], dict(callees), loops)
            if opcode == "conditional":
                results = [
                    self._run(c, {0: given}, loops) for (_, c), given in zip(callees, operands[1:], strict=False)
                ]
                chooser = list(_leaves(operands[0]))
                return _mapped(lambda *v: self._new(instruction, [*v, *chooser], loops, "merge", v[0].shape), *results)
            if callees:
                return self._run(callees[0][1], dict(enumerate(operands)), loops)
        return self._new(instruction, list(_leaves(operands)), loops)

    def _collective(self, instruction: Instruction, operands: list[HloValue], loops: tuple[Instruction, ...]) -> _Tree:
        """XLA merges collectives, but each array still goes its own way."""
        shapes = result_shapes(instruction)
        paired = len(shapes) == len(operands) and not instruction.opcode.startswith("all-to-all")
        values = [
            self._new(instruction, [operands[n]] if paired else operands, loops, shape=shape)
            for n, shape in enumerate(shapes)
        ]
        for value in values:
            value.across = self._collectives[instruction]
        self.of_collective.setdefault(instruction, []).extend(values)
        return values[0] if len(values) == 1 else list(values)

    def _loop(
        self, loop: Instruction, start: _Tree, parts: Mapping[str, HloComputation], outer: tuple[Instruction, ...]
    ) -> _Tree:
        inner = (*outer, loop)
        carry = _mapped(lambda value: self._new(loop, [value], inner, "carry", value.shape), start)
        for test in _leaves(self._run(parts["condition"], {0: carry}, inner)):
            self.conditions[loop] = test
        for before, after in zip(_leaves(carry), _leaves(self._run(parts["body"], {0: carry}, inner)), strict=False):
            if after is not before:
                before.operands.append(after)
                after.users.append(before)
        return _mapped(lambda value: self._new(loop, [value], outer, "exit", value.shape), carry)

    def _settle(self) -> None:
        """Passes in the program's order, until the loops' carries have nothing more to learn."""
        unsettled = set(self.values)
        while unsettled:
            for value in self.values:
                if value in unsettled:
                    unsettled.remove(value)
                    facts = _facts(value)
                    if facts != (value.varies, value.depends, value.views):
                        value.varies, value.depends, value.views = facts
                        unsettled.update(value.users)


def result_shapes(collective: Instruction) -> list[str]:
    """One for each array that it delivers."""
    shape, elements = collective.shape, tuple_elements(collective.shape)
    if collective.opcode in ("send", "recv", "copy-start"):  # (data, context, token), or (copy, original, context)
        shape = elements[0] if elements else "()"
    # A start is (inputs, result, context...), except for the older all-reduce-start, which is its results alone.
    elif collective.opcode.endswith("-start") and len(elements) > 1:
        is_older_all_reduce = collective.opcode == "all-reduce-start" and not elements[0].startswith("(")
        shape = shape if is_older_all_reduce else elements[1]
    return tuple_elements(shape) if shape.startswith("(") else [shape]


def _facts(value: HloValue) -> tuple[int, int, int]:
    opcode = value.opcode
    if opcode in ("partition-id", "replica-id"):
        return -1, 0, 0
    varies, depends, views = value.varies, value.depends, value.views
    for operand in value.operands:
        varies |= operand.varies
        depends |= operand.depends
        if opcode in ELEMENTWISE or opcode in ("concatenate", "dynamic-update-slice", "carry"):
            views |= operand.views
    if value.operands and (opcode in MOVING or opcode in _CUTTING):
        views |= value.operands[0].views
    return varies & ~value.across if opcode in _EQUALISING else varies | value.across, depends, views


def _number(parameter: Instruction) -> int:
    return int(parameter.tail[1 : parameter.tail.index(")")])


def _leaves(tree: _Tree) -> Iterator[HloValue]:
    if isinstance(tree, HloValue):
        yield tree
    else:
        for branch in tree:
            yield from _leaves(branch)


def _mapped(function: Callable[..., HloValue], *trees: _Tree) -> _Tree:
    lists = [tree for tree in trees if isinstance(tree, list)]
    if not lists:
        return function(*trees)
    # An operation with several results is one value, which stands for each of them.
    spread = [tree if isinstance(tree, list) else [tree] * len(lists[0]) for tree in trees]
    return [_mapped(function, *branches) for branches in zip(*spread, strict=False)]
