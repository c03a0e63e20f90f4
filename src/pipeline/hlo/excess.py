"""Collectives that send more than what takes their result needs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from pipeline.hlo.flow import ELEMENTWISE, MOVING, Flow, HloValue, is_backward, primitive, reached

_ONE_BY_ONE = MOVING | ELEMENTWISE
_SCALING = MOVING | {"multiply", "divide", "negate", "select"}
_MOST_KEPT = 0.5


class Excess(NamedTuple):
    cause: str
    needed: float  # the share of its bytes


def of_sum(total: HloValue, flow: Flow, *, on_gpu: bool) -> Excess | None:
    """An all-reduce of which only a part, or only a further sum, is kept."""
    if total.opcode != "all-reduce" or not total.operands:
        return None
    later = _through(total, _ONE_BY_ONE)
    scaled = [v for v in _through(total, _SCALING) if v is total or v.opcode in MOVING or _has_a_number(v)]
    kept, causes = 0, set()
    for value in later:
        if value in flow.outputs:
            return None
        for user in (user for user in dict.fromkeys(value.users) if user not in later):
            is_cut = user.opcode in ("slice", "dynamic-slice", "gather") and user.operands[0] is value
            if is_cut and user.varies & total.across:
                # Only the compiler for GPUs makes a reduce-scatter of it, where it can.
                name = primitive(total.instruction)
                is_users = name.startswith("psum") and "scatter" not in name and not is_backward(total.instruction)
                if user.opcode == "gather" or not (on_gpu or is_users):
                    return None
                causes.add("shard_kept")
            elif is_cut or (primitive(user.instruction) == "reduce_sum" and all(each in scaled for each in later)):
                causes.add("part_kept")
                user = _whole_reduction(user) if not is_cut else user
            else:
                return None
            kept += user.elements
    if not causes or kept > _MOST_KEPT * total.elements:
        return None
    return Excess("shard_kept", 0.5) if "shard_kept" in causes else Excess("part_kept", kept / total.elements)


def of_moves(moves: Iterable[HloValue], flow: Flow) -> dict[HloValue, Excess]:
    """Of the compiler's all-to-alls: those into a sharding that no operation needs."""
    found: dict[HloValue, Excess] = {}
    moves = set(moves)
    for move in moves:
        later = _through(move, _ONE_BY_ONE | {"concatenate", "slice", "pad"})
        takers = {user for value in later for user in value.users if user not in later}
        back = {taker for taker in takers if taker in moves and taker.across == move.across}
        if back and back == takers and not any(value in flow.outputs for value in later):
            is_join = any(primitive(each.instruction) == "concatenate" for each in (move, *back))
            excess = Excess("concatenate", 0.5) if is_join else Excess("round_trip", 0)
            found |= {value: excess for each in (move, *back) for value in flow.of_collective[each.instruction]}
        elif move.views and move.views == move.depends and all(taker.opcode == "reduce" for taker in takers):
            operands = (each for value in later if value.opcode in ELEMENTWISE for each in value.operands)
            partners = [each for each in operands if each not in later and each.varies & move.across]
            # An input that is also used as it lies, as in `x + x.T`, has no sharding that suits both uses.
            if any(each.views for each in partners) and not any(each.depends & move.depends for each in partners):
                found.setdefault(move, Excess("inputs_differ", 0))
    return found


def _through(start: HloValue, opcodes: set[str]) -> list[HloValue]:
    return reached([start], lambda value: [user for user in value.users if user.opcode in opcodes])


def _has_a_number(value: HloValue) -> bool:
    return value.opcode == "negate" or any(each.opcode == "broadcast" and not each.depends for each in value.operands)


def _whole_reduction(first: HloValue) -> HloValue:
    """XLA reduces a long array in stages."""
    stages = reached([first], lambda v: [u for u in v.users if u.opcode in MOVING | {"reduce", "reduce-window"}])
    return min(stages, key=lambda stage: math.prod(stage.dimensions))
