"""HLO shapes, such as `(f32[8,128]{1,0}, s4[16]{0:E(4)})`, and their sizes."""

import dataclasses
import math
import re

from pipeline.hlo.module import split_top_level

_ARRAY = re.compile(r"(\w+)\[([^\]]*)\](\{[^}]*\})?")
_COMMENT = re.compile(r"/\*.*?\*/")
_SIZED_TYPE = re.compile(r"(?:[sufc]|bf)(\d+)(?:e\d+m\d+\w*)?")
_PACKED_BITS = re.compile(r"E\((\d+)\)")


@dataclasses.dataclass(frozen=True)
class HloArray:
    dimensions: list[int] | None  # None where one is unbounded
    bytes: int | None


def arrays_in(shape: str) -> list[HloArray]:
    """The arrays of a shape, through nested tuples. Tokens hold no data and are left out."""
    return [_array(*parts) for parts in _ARRAY.findall(shape) if parts[0] != "token"]


def in_host_memory(shape: str) -> bool:
    """Whether any of its arrays is."""
    return "S(5)" in shape


def tuple_elements(shape: str) -> list[str]:
    """The top-level elements of a tuple shape; none for an array."""
    return split_top_level(_COMMENT.sub("", shape)[1:-1]) if shape.startswith("(") else []


def _array(dtype: str, extents: str, layout: str) -> HloArray:
    # A dynamic dimension, "<=8", takes the room of its bound.
    bounds = [extent.strip().removeprefix("<=") for extent in extents.split(",") if extent]
    if not all(bound.isdecimal() for bound in bounds):
        return HloArray(None, None)
    dimensions, bits = [int(bound) for bound in bounds], _stored_bits(dtype, layout)
    return HloArray(dimensions, None if bits is None else (math.prod(dimensions) * bits + 7) // 8)


def _stored_bits(dtype: str, layout: str) -> int | None:
    """Elements narrower than a byte take a whole one unless the layout packs them."""
    if packed := _PACKED_BITS.search(layout):
        return int(packed[1])
    if sized := _SIZED_TYPE.fullmatch(dtype):
        return max(8, int(sized[1]))
    return 8 if dtype == "pred" else None
