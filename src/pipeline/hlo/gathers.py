"""What a gathered array is gathered for, read from the operations that take it."""

import dataclasses
import re

from pipeline.hlo.flow import ELEMENTWISE, MOVING, Flow, HloValue, is_backward, maker, op_name, primitive, reached

# Uses by JAX's name of the operation, which outlasts XLA's rewriting it into sorts, windows and loops.
_BY_PRIMITIVE = {
    "cumulative": r"cum(sum|prod|max|min|logsumexp)|reduce_window.*",
    "top_k": r"(approx_)?top_k",
    "fft": r"fft",
    "sort": r"sort",
    "update": r"scatter.*|dynamic_update_slice",
    "concatenate": r"concatenate",
    "callback": r"\w+_callback|debug_print",
    "lookup": r"gather",
    "kernel": r"pallas_call|ffi_call|mosaic_gpu\w*|triton_kernel_call",
}
_PASSING = MOVING | ELEMENTWISE | {"all-gather", "slice", "dynamic-slice", "broadcast", "pad", "concatenate"}


@dataclasses.dataclass(frozen=True)
class Taking:
    """One end of a gathered array's way."""

    use: str
    gathered: HloValue  # as it arrives
    taker: HloValue
    partner: HloValue | None = None  # the taker's other operand, which is still sharded along the gather's mesh axes


def takings(gather: HloValue, flow: Flow) -> list[Taking]:
    """Nearest first."""
    found: list[Taking] = []

    def onward(value: HloValue) -> list[HloValue]:
        if value in flow.outputs:
            found.append(Taking("output", value, value))
        ends = [(user, _taking(gather, value, user)) for user in dict.fromkeys(value.users)]
        found.extend(taking for _, taking in ends if taking)
        return [user for user, taking in ends if taking is None]

    reached([gather], onward)
    return found


def chain(gather: HloValue) -> list[HloValue]:
    """The gathers that replicate one array, each along other mesh axes, from the first up to `gather`."""
    before = maker(gather.operands[0])
    return [*chain(before), gather] if before.opcode == "all-gather" and before.loops == gather.loops else [gather]


def gathered_dimension(gather: HloValue) -> int | None:
    pairs = zip(gather.operands[0].dimensions, gather.dimensions, strict=False)
    return next((dimension for dimension, (shard, full) in enumerate(pairs) if shard != full), None)


def gathered_length(gather: HloValue) -> int:
    dimension = gathered_dimension(gather)
    return 1 if dimension is None else gather.dimensions[dimension]


def is_of_partial_results(gather: HloValue, takings: list[Taking]) -> bool:
    """XLA finishes an argmax, and on GPUs a top_k, by gathering each device's best."""
    made = maker(chain(gather)[0].operands[0])
    made = maker(made.operands[0]) if made.opcode == "slice" else made
    if made.opcode == "reduce":
        return made.shape.startswith("(") and any(t.taker.opcode == "reduce" for t in takings)
    return made.opcode in ("sort", "custom-call") and _named_use(made) == _named_use(gather) == "top_k"


def _taking(gather: HloValue, value: HloValue, user: HloValue) -> Taking | None:
    """None where `user` passes the gathered array on."""
    others = [operand for operand in user.operands if operand is not value]
    sharded = [operand for operand in others if operand.varies & gather.across]
    partner = max((operand for operand in sharded if operand.depends), key=lambda v: v.elements, default=None)
    is_first, named = user.operands[0] is value, _named_use(user)
    if user.is_matmul:
        return Taking("matmul", value, user, partner or next(iter(sharded), None))
    if user.opcode == "gather":
        return Taking("lookup", value, user, partner)
    if user.opcode == "dynamic-update-slice" and not is_first and maker_of_stack(user) and value.loops:
        return Taking("stacked", value, user)
    if named == "update" and user.opcode not in MOVING and (not is_first or is_backward(user.instruction)):
        return Taking("lookup" if is_backward(user.instruction) else "scattered", value, user, partner)
    if named and user.opcode not in MOVING | {"all-gather"}:
        return Taking(named, value, user, partner if named == "lookup" else None)
    if user.opcode == "dynamic-slice" and is_first:
        if any(index.is_position for index in others):
            return Taking("split_again", value, user)
        length = gathered_length(gather)
        if user.loops and user.dimensions.count(length) < value.dimensions.count(length):
            return Taking("stepping", value, user)
    if user.opcode in ELEMENTWISE and partner:
        return Taking("elementwise", value, user, partner)
    if user.opcode in _PASSING:
        return None
    if not op_name(user.instruction):  # XLA has rewritten it, but what finishes it still has the name
        later = reached([user], lambda each: [] if op_name(each.instruction) else each.users)
        user = next((each for each in later if _named_use(each)), user)
    return Taking(_named_use(user) or ("reduce" if user.opcode == "reduce" else "other"), value, user)


def maker_of_stack(update: HloValue) -> HloValue | None:
    """The carry that a dynamic-update-slice fills row by row, as `scan` does for what each step returns."""
    stack = update.operands[0]
    while stack.opcode in MOVING and stack.opcode != "carry":
        stack = stack.operands[0]
    return stack if stack.opcode == "carry" and stack.elements > update.operands[1].elements else None


def _named_use(value: HloValue) -> str | None:
    name = primitive(value.instruction)
    return next((use for use, pattern in _BY_PRIMITIVE.items() if re.fullmatch(pattern, name)), None)
