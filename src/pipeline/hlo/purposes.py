"""Why each collective is there: the pattern that it belongs to, or else what takes its result.

Only the program's structure decides: which arrays meet in an operation, and along which mesh axes each is sharded.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from pipeline.hlo import gathers
from pipeline.hlo.excess import Excess
from pipeline.hlo.executions import repeats
from pipeline.hlo.flow import (
    ELEMENTWISE,
    LINEAR,
    MOVING,
    Flow,
    HloValue,
    is_backward,
    is_forward,
    maker,
    primitive,
    reached,
)
from pipeline.hlo.module import HloModule, Instruction
from pipeline.hlo.roles import CompiledRoles, is_float, union
from pipeline.hlo.signature import Argument
from pipeline.results.records import Collective

# How the names of JAX's own collectives begin. XLA's gathers may carry the name of one that they follow.
_BY_HAND = {
    "all-gather": ("all_gather",),
    "all-reduce": ("psum", "pmax", "pmin", "unreduced_psum", "reduce_scatter"),
    "reduce-scatter": ("psum", "reduce_scatter", "unreduced_"),
}
_OTHERS_BY_HAND = ("all_to_all", "ragged_all_to_all", "ppermute", "pbroadcast", "psend", "precv")
_LOGGED_BYTES = 1024  # a sum for each step that is larger than this costs bytes, which waiting would not save
_WORTH_WAITING = 0.1  # of the bytes that a loop sends
_HALF = 0.45  # a little under, to take in half of an axis less a row


@dataclasses.dataclass(frozen=True)
class Purpose:
    value: HloValue  # of the arrays that XLA merged into the collective, the one that decides
    pattern: str | None = None
    use: str | None = None
    taking: gathers.Taking | None = None


class Purposes:
    def __init__(
        self,
        program: HloModule,
        collectives: Mapping[Instruction, Collective],
        arguments: Sequence[Argument],
        mesh_shape: Mapping[str, int],
        trained: Callable[[], Iterable[int]] = tuple,
    ) -> None:
        self.arguments, self._axes = arguments, list(mesh_shape)
        parameters = {
            argument.parameter: (position, self.mask(argument.mesh_axes))
            for position, argument in enumerate(arguments)
            if argument.parameter is not None
        }
        axes = {i: self.mask(self._axes if c["mesh_axes"] is None else c["mesh_axes"]) for i, c in collectives.items()}
        self.flow = flow = Flow(program, parameters, axes)
        self.roles, self._sizes = CompiledRoles(flow, arguments, trained), list(mesh_shape.values())
        each = {value: self._purpose(value) for values in flow.of_collective.values() for value in values}
        self.excess: dict[HloValue, Excess] = {}  # as far as it follows from the purposes
        each |= self._whole_batch(each) | self._sums_that_can_wait(each, collectives)
        self.of = {
            instruction: max((each[v] for v in values), key=lambda p: (p.use is not None, p.value.bytes))
            for instruction, values in flow.of_collective.items()
            if values
        }

    def mask(self, mesh_axes: Iterable[str]) -> int:
        return union(1 << self._axes.index(axis) for axis in mesh_axes)

    def names(self, mask: int) -> tuple[str, ...]:
        return tuple(axis for bit, axis in enumerate(self._axes) if mask >> bit & 1)

    def ways(self, mask: int) -> int:
        return math.prod(size for bit, size in enumerate(self._sizes) if mask >> bit & 1)

    def extent(self, value: HloValue) -> tuple[float | None, bool]:
        """A device's shard against its largest shard of an input that it comes from; and if it rebuilds an axis."""
        origins = [a for a in self.roles.among(value.depends) if a.mesh_axes] or [
            a for a in self.arguments if a.mesh_axes
        ]
        if not origins or not value.operands:
            return None, False
        lengths = [n for a in origins for n, axes in zip(a.shape, a.layout, strict=True) if self.mask(axes)]
        length = gathers.gathered_length(value)
        rebuilt = value.opcode == "all-gather" and (length in lengths or length >= _HALF * max(lengths))
        return value.operands[0].bytes / max(1, *(a.shard_bytes for a in origins)), rebuilt

    def _purpose(self, value: HloValue) -> Purpose:
        by_hand = primitive(value.instruction).startswith(_BY_HAND.get(value.opcode, _OTHERS_BY_HAND))
        if not value.operands:
            return Purpose(value, "by_hand" if by_hand else None)
        if value.opcode == "all-gather":
            return self._gather(value, by_hand)
        if by_hand:
            # JAX writes the sums of a backward pass, and needs none where every device holds the same.
            copies = value.opcode == "all-reduce" and not value.operands[0].varies & value.across
            needless = copies and is_backward(value.instruction)
            return Purpose(value, use="copies") if needless else Purpose(value, "by_hand")
        if value.opcode in ("all-reduce", "reduce-scatter"):
            return self._sum(value)
        return Purpose(value, self._pattern_of_move(value))

    def _gather(self, gather: HloValue, by_hand: bool) -> Purpose:
        takings = gathers.takings(gather, self.flow)
        needed = [
            t for t in takings if t.partner and (t.use not in ("lookup", "scattered") or self.roles.is_lookup(t.taker))
        ]
        for taking in takings:
            kept = (
                taking.use == "stacked"
                and needed
                and self._are_weights(gather, needed[0].partner)
                and _is_read(taking.taker)
            )
            if kept or (taking.use == "stepping" and not by_hand):
                return Purpose(gather, use="saved" if kept else "stepping", taking=taking)
        if by_hand:
            return Purpose(gather, "by_hand")
        if gathers.is_of_partial_results(gather, takings):
            return Purpose(gather, "reduction")
        lookups = [taking for taking in takings if taking.use == "lookup"]
        of_tables = [t for t in lookups if t.partner and t.taker.opcode == "gather" and not self.roles.is_model]
        are_ids = not is_float(gather) and any(t.taker.operands[0] is not t.gathered for t in of_tables)
        if are_ids or self.roles.is_lookup(gather) or any(self.roles.is_lookup(taking.taker) for taking in lookups):
            return Purpose(
                gather, "weights_gathered" if gather.views & self.roles.multiplied and is_float(gather) else "embedding"
            )
        if needed:
            taking = max(needed, key=lambda taking: taking.use == "matmul")
            backward = is_backward(taking.taker.instruction) or is_backward(gather.instruction)
            backward &= any(
                self.mask(each.mesh_axes) & gather.across
                for each in self.roles.among(self.roles.multiplied & ~self.roles.data)
            )
            # In the forward pass, the other operand stays if it is weights in its turn.
            stays = backward or (
                taking.partner and self._are_weights(taking.partner, gather) and not _meets_all(taking, self.roles)
            )
            other = "tensor_parallel" if stays else "all_pairs"
            are_weights = self._are_weights(gather, taking.partner) and not _meets_all(taking, self.roles)
            return Purpose(gather, "weights_gathered" if are_weights else other, taking=taking)
        if self._is_update_of_weights(takings):
            return Purpose(gather, "weights_gathered")
        vague = ("output", "split_again", "elementwise", "stacked", "reduce", "other")
        first = min(takings, key=lambda taking: taking.use in vague, default=None)
        return Purpose(gather, use=first.use if first else "other", taking=first)

    def _are_weights(self, operand: HloValue, other: HloValue | None) -> bool:
        """An input that is used as it is. Where both operands are, the weights are those that the program trains."""
        if not operand.views or operand.views & self.roles.state or not is_float(operand):
            return False
        if other and other.views & operand.views:
            return False
        if operand.views & self.roles.trained or other is None:
            return True
        return operand.depends == operand.views and not self.roles.trained

    def _is_update_of_weights(self, takings: list[gathers.Taking]) -> bool:
        """As in ZeRO's first stage: each device updates a part of weights that all of them hold."""
        return any(
            weights.shard_shape == tuple(taking.gathered.dimensions)
            for taking in takings
            for weights in self.roles.among(taking.gathered.views & self.roles.trained)
            if taking.use == "output"
        )

    def _sum(self, total: HloValue) -> Purpose:
        roles, name, terms = self.roles, primitive(total.instruction), _terms(total)
        products = [term for term in terms if term.is_matmul]
        weights = [roles.weights_of(m) for m in products if len({operand.views for operand in m.operands}) > 1]
        sharded = [each for each in weights if each and each.varies & total.across]
        if any((roles.trains or not roles.is_multiplied_twice(each)) for each in sharded):
            return Purpose(total, "tensor_parallel")
        if any(roles.is_lookup(v) and not is_backward(v.instruction) for v in (total, *terms)):
            return Purpose(total, "embedding")
        arrays = [term.instruction for term in terms if term.elements > 1]
        # XLA drops the names of some that it rewrites.
        backward = any(is_backward(each) or (roles.trains and not is_forward(each)) for each in arrays)
        # What the backward pass goes on to multiply is no gradient of weights, unless another step follows.
        if backward and (not roles.feeds_a_matmul(total) or roles.takes_several_steps):
            return Purpose(total, "gradient_sum")
        # XLA also moves data by adding up copies in which each device has filled in only its own part.
        if maker(total.operands[0]).opcode in ("select", "dynamic-update-slice", "pad") and not backward:
            return Purpose(total, use="stepping" if total.loops and name == "dynamic_slice" else "pieces")
        return Purpose(total, "reduction")

    def _pattern_of_move(self, move: HloValue) -> str | None:
        if self.roles.is_lookup(move):
            return "embedding"
        if move.opcode != "collective-permute":
            return None
        cut = maker(move.operands[0])
        is_edge = cut.opcode in ("slice", "dynamic-slice") and 2 * cut.elements <= cut.operands[0].elements
        return "neighbours" if is_edge else None

    def _whole_batch(self, each: Mapping[HloValue, Purpose]) -> dict[HloValue, Purpose]:
        """Where one mesh axis shards the batch and the weights, XLA may keep the weights sharded, though the batch is
        the larger. The largest such exchange stands for all."""
        data = self.roles.among(self.roles.data) if self.roles.trains else []
        # The last of several axes holds features, which tensor parallelism may shard.
        leading = (pair for a in data for pair in zip(a.shape[:-1] or a.shape, a.layout, strict=False))
        rows = {(length, self.mask(axes)) for length, axes in leading if axes}
        larger = []
        for value, purpose in each.items():
            if purpose.pattern == "tensor_parallel" and any(axes & value.across for _, axes in rows):
                matmuls = [purpose.taking.taker] if purpose.taking else _terms(value)
                weights = [w.elements for m in matmuls if m.is_matmul and (w := self.roles.weights_of(m))]
                if weights and value.elements > 2 * self.ways(value.across) * max(weights):
                    larger.append(Purpose(value, use="batch", taking=purpose.taking))
        found = [p for p in larger if any(axes & p.value.across and [n] == p.value.dimensions[:1] for n, axes in rows)]
        self.excess |= {purpose.value: Excess("batch", 0) for purpose in larger if found}
        return {purpose.value: purpose for purpose in sorted(found, key=lambda purpose: purpose.value.bytes)[-1:]}

    def _sums_that_can_wait(
        self, each: Mapping[HloValue, Purpose], collectives: Mapping[Instruction, Collective]
    ) -> dict[HloValue, Purpose]:
        """Those of a loop that would otherwise send nothing, and large ones that a loop only adds up."""
        members = collections.defaultdict(list)
        for value in each:
            for loop in value.loops:
                members[loop].append(value)
        waiting: dict[HloValue, Purpose] = {}
        for loop, values in members.items():
            uses = {v: self._wait(v, loop) if each[v].pattern != "by_hand" else None for v in values}
            if not all(uses.values()):  # one that any step needs keeps the devices in step, so only bytes count
                sizes = {v: v.bytes * (collectives[v.instruction]["executions"] or 1) for v in values}
                added = [v for v in values if v.bytes > _LOGGED_BYTES and _is_added_up(v, loop)]
                is_much = sum(sizes[v] for v in added) >= _WORTH_WAITING * sum(sizes.values())
                uses = dict.fromkeys(added, "accumulated") if is_much and repeats(loop, "body") != 1 else {}
            waiting |= {value: Purpose(value, use=use) for value, use in uses.items()}
            for value in (value for value, use in uses.items() if use == "accumulated" and _is_added_up(value, loop)):
                before = self.excess.get(value, Excess("", 1)).needed
                self.excess[value] = Excess("repeated", before / (repeats(loop, "body") or math.inf))
        return waiting

    def _wait(self, total: HloValue, loop: Instruction) -> str | None:
        if total.opcode != "all-reduce" or total.loops[-1] is not loop:
            return None
        later = reached([total], lambda value: [user for user in value.users if loop in user.loops])
        if self.flow.conditions.get(loop) in later:
            # Under vmap JAX writes this test itself. One that the user wrote is part of the method.
            is_users = primitive(total.instruction).startswith("reduce")
            is_vote = maker(total.operands[0]).shape.startswith("pred") and not is_users
            return "vote" if is_vote and all(v.opcode in MOVING | ELEMENTWISE for v in later[1:]) else None
        if any(value.opcode not in LINEAR or value.varies & total.across for value in later[1:]):
            return None
        if any(value.opcode == "dynamic-update-slice" for value in later):
            return "accumulated" if total.bytes <= _LOGGED_BYTES and not is_backward(total.instruction) else None
        return "accumulated"


def _is_added_up(total: HloValue, loop: Instruction) -> bool:
    """Whether all that the loop does with a sum is to scale it, and add it to its carry."""
    later = set(reached([total], lambda value: [user for user in value.users if loop in user.loops]))
    for value in later - {total}:
        of_the_sum = [operand in later for operand in value.operands]
        is_power = (value.opcode == "multiply" and all(of_the_sum)) or (value.opcode == "divide" and of_the_sum[1])
        if value.opcode not in LINEAR or value.varies & total.across or is_power:
            return False
    carried = [value for value in later if value.opcode == "carry" and value.instruction is loop]
    moved = reached(carried, lambda value: [user for user in value.users if user.opcode in MOVING and user in later])
    is_added = any(user.opcode in ("add", "subtract") and user in later for value in moved for user in value.users)
    return total.opcode == "all-reduce" and is_added


def _meets_all(taking: gathers.Taking, roles: CompiledRoles) -> bool:
    """With one matmul of two inputs and no gradient, nothing tells which of them is weights."""
    return not roles.trains and roles.matmul_count == 1 and taking.use == "matmul"


def _is_read(update: HloValue) -> bool:
    """Whether a later loop, the backward pass, takes the stack's rows again."""
    stack = reached([update], lambda value: [user for user in value.users if user.opcode in MOVING])
    return any(user.opcode == "dynamic-slice" and is_backward(user.instruction) for v in stack for user in v.users)


def _terms(total: HloValue) -> list[HloValue]:
    """The operations whose results a sum adds up, through what XLA does to pack and to accumulate them."""
    passing = MOVING | {"add", "concatenate", "dynamic-update-slice", "all-reduce", "reduce-scatter", "dynamic-slice"}

    def before(value: HloValue) -> list[HloValue]:
        if value.opcode in passing:
            return [operand for operand in value.operands if operand.varies & total.across]
        # Scaled by a number, or summed over an axis of length 1.
        whole = [v for v in value.operands if v.elements == value.elements and v.opcode != "broadcast"]
        return whole if value.opcode in ("multiply", "divide", "reduce") and len(whole) == 1 else []

    earlier = reached(total.operands, before)
    return [value for value in earlier if value.opcode not in passing]
