"""The table of the primitives that hold bodies, and the traversal of a jaxpr at any depth."""

import enum
from collections.abc import Iterator, Sequence
from typing import TypeAlias, TypeVar

import jax
from jax.extend import core

from pipeline.failures import PointError

T = TypeVar("T")
AnyJaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr


class Kind(enum.Enum):
    """What a primitive does with its bodies."""

    CALL = enum.auto()  # runs one; all else about it serves derivatives or batching, so it may be inlined
    SCOPE = enum.auto()  # runs one, with parameters that the compiler must still see
    JIT = enum.auto()  # a call that may also state shardings
    STATE = enum.auto()  # runs one on references to its operands, and returns their last values
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()
    SHARD_MAP = enum.auto()
    COMBINER = enum.auto()  # its bodies combine scalars, as in a reduction or a scatter
    KERNEL = enum.auto()  # what runs is the user's own kernel or partitioning rule, which no pass can change


KINDS: dict[str, Kind] = {
    **dict.fromkeys(("call", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"), Kind.CALL),
    **dict.fromkeys(("custom_vmap_call", "custom_linear_solve", "linear_call", "remat_opt"), Kind.CALL),
    **dict.fromkeys(("remat2", "xla_metadata_call", "compute_on", "composite", "fused_call"), Kind.SCOPE),
    "jit": Kind.JIT,
    "run_state": Kind.STATE,
    "scan": Kind.SCAN,
    "while": Kind.WHILE,
    "cond": Kind.COND,
    "shard_map": Kind.SHARD_MAP,
    **dict.fromkeys(("reduce", "reduce_window", "select_and_scatter", "scatter"), Kind.COMBINER),
    **dict.fromkeys((f"scatter-{how}" for how in ("add", "sub", "mul", "min", "max")), Kind.COMBINER),
    **dict.fromkeys(("pallas_call", "core_map", "mpmd_map", "custom_partitioning"), Kind.KERNEL),
}
CALLS = (Kind.CALL, Kind.SCOPE, Kind.JIT)  # for a reader that asks only what is computed
_BODY_PARAMETERS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")


class UnknownBodyError(PointError):
    def __init__(self, eqn: core.JaxprEqn) -> None:
        super().__init__(f"It holds the primitive `{eqn.primitive.name}`, whose body Shardsweep cannot follow.")


def kind_of(eqn: core.JaxprEqn) -> Kind | None:
    """None if it holds no body."""
    kind = KINDS.get(eqn.primitive.name)
    if kind is None and any(True for _ in core.jaxprs_in_params(eqn.params)):
        raise UnknownBodyError(eqn)
    return kind


def body_parameter(eqn: core.JaxprEqn) -> str:
    return next(name for name in _BODY_PARAMETERS if name in eqn.params)


def called(eqn: core.JaxprEqn, operands: Sequence[T]) -> tuple[AnyJaxpr, list[T]]:
    """The body that one of CALLS runs, and the operands that it gets."""
    if eqn.primitive.name == "custom_linear_solve":  # its other bodies serve derivatives
        lengths = eqn.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        return eqn.params["jaxprs"].solve, [*operands[start : start + lengths.solve], *operands[sum(lengths) :]]
    return eqn.params[body_parameter(eqn)], list(operands)


def scan_operands(eqn: core.JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The constants, the first carry, and what is scanned over."""
    if "ft_in" in eqn.params:  # JAX 0.12
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return _in_three(operands, len(consts), len(carry))
    return _in_three(operands, eqn.params["num_consts"], eqn.params["num_carry"])


def while_operands(eqn: core.JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The condition's constants, the body's constants, and the first carry."""
    return _in_three(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def opened(jaxpr: AnyJaxpr) -> core.Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr


def equations(jaxpr: AnyJaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation at any depth, each before those inside it."""
    for eqn in opened(jaxpr).eqns:
        yield from with_inner(eqn)


def with_inner(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params):
        yield from equations(inner)


def constants_in(jaxpr: core.ClosedJaxpr) -> Iterator[jax.Array]:
    """The values that it holds, at any depth."""
    yield from jaxpr.consts
    for eqn in equations(jaxpr):
        yield from (operand.val for operand in eqn.invars if isinstance(operand, core.Literal))
        for value in eqn.params.values():
            for each in value if isinstance(value, tuple) else [value]:
                yield from each.consts if isinstance(each, core.ClosedJaxpr) else ()


def _in_three(values: Sequence[T], first: int, second: int) -> tuple[list[T], list[T], list[T]]:
    return list(values[:first]), list(values[first : first + second]), list(values[first + second :])
