"""The evidence about a point's values, as it stands in a record. docs/locating.md explains it."""

from collections.abc import Sequence
from typing import Literal, TypedDict

LOCATING = "locating"  # the stage

Cause = Literal[
    "mean_of_means",
    "summed_twice",
    "gradient_summed",
    "missing_reduction",
    "wrong_reduction",
    "false_replica",
    "local_index",
    "local_length",
    "wrong_scale",
    "same_key",
    "different_keys",
    "wrong_axis",
    "wrong_direction",
    "wrong_spec",
    "wrong_pairs",
    "not_sent",
    "wrong_offset",
    "wrong_order",
    "misplaced",
    "along_split_axis",
    "repeated_index",
    "partitioning_rule",
    "compiler",
]


class Margin(TypedDict):
    """So many elements at each end of every shard, along one dimension."""

    dim: int
    first: int
    last: int


class Edges(TypedDict):
    """Where in their shards all the wrong elements lie."""

    margins: list[Margin]
    at_corners: bool  # each is in every one of the margins; else in at least one


class Difference(TypedDict):
    """What each side holds."""

    differing: int
    elements: int  # of the whole array
    devices: list[int]  # that hold a differing element; empty where the program does not say who holds what
    index: list[int]  # of the element that is furthest out
    held: str  # as text, since JSON has no NaN
    expected: str
    factor: float | None  # where every element is that multiple of the expected one
    edges: Edges | None


class Divergence(TypedDict):
    """The first operation whose result is wrong and stays so."""

    source: str | None
    operation: str  # JAX's name for it
    backward: bool  # JAX derived it from that line, for a gradient
    iterations: list[int]  # of the loops around it, outermost first, from 0
    against: Literal["one_device", "reference"]  # the same function on one device, or every value of the reference
    exact: bool  # False where what led up to it has no counterpart, so the fault may lie earlier
    difference: Difference | None  # None where the other side has no value of that shape


class FaultEdit(TypedDict):
    source: str
    old: str
    new: str
    shared: bool  # the one-device function runs this line too, so the change belongs in a copy


class Fault(TypedDict):
    cause: Cause
    source: str | None
    operation: str
    backward: bool
    axes: list[str]  # of the mesh
    position: int | None  # of the array, among a shard_map's in_specs or out_specs
    origin: str | None  # the line that made the value in question
    origin_backward: bool
    instead: str | None  # the collective, axes, spec or way around that the cause calls for
    edits: list[FaultEdit]


class Location(TypedDict):
    parting: Divergence | None
    faults: list[Fault]
    mended: bool  # run again with the faults put right, the result was right, on the varied inputs too
    untold: str | None  # why there is no divergence
    suspects: list[str]  # the lines among which the fault probably is, the likeliest first, if none is sure
    edges: Edges | None  # in the first wrong output


def located(
    parting: Divergence | None = None, faults: Sequence[Fault] = (), *, mended: bool = False, untold: str | None = None
) -> Location:
    return Location(parting=parting, faults=list(faults), mended=mended, untold=untold, suspects=[], edges=None)


class Excuse(TypedDict):
    """Why a result that differs from the reference is not called wrong."""

    kind: Literal["near_tie", "own_stream", "rounding"]
    source: str | None
    elements: int | None  # that differ, for near ties


class NotFinite(TypedDict):
    """Of the reference's own outputs."""

    outputs: list[str]
    count: int
    elements: int  # in those outputs
    value: str  # "nan", "inf" or "-inf"
    source: str | None  # where the first arises that reaches an output
    operation: str | None
    backward: bool
    input: str | None  # where an input holds it already
    infinity_source: str | None  # where the infinity arose that became the NaN
