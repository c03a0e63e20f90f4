"""Which devices take part in a collective together, and along which mesh axes they lie.

A device is its index in the program's device assignment, which is its position in the flattened mesh.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.hlo.module import split_top_level

ReplicaGroups = list[list[int]]

_LISTED = re.compile(r"\{(\{[\d,]+\},?)*\}")
_IOTA = r"\[(?P<dimensions>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?"
_IOTA_GROUPS = re.compile(rf"\[\d+,(?P<size>\d+)\]<={_IOTA}")
_MESH_GROUPS = re.compile(r"mesh\[(?P<axes>.*)\](?:, device_ids=\((?P<ids>.*)\))? \{(?P<along>.*)\}")
_AXIS = re.compile(r"(?P<name>.*?)(?::\((?P<before>\d+)\)(?P<size>\d+))?")


def parse_groups(text: str) -> ReplicaGroups | None:
    """Any form of `replica_groups` or `source_target_pairs`; None for one that is not understood."""
    packed = text.replace(" ", "")
    try:
        if _LISTED.fullmatch(packed):
            return [_integers(group) for group in re.findall(r"[\d,]+(?=\})", packed)]
        if match := _IOTA_GROUPS.fullmatch(packed):
            return _rows(_iota(match), int(match["size"]))
        if match := _MESH_GROUPS.fullmatch(text):
            return _mesh_groups(match)
    except (ValueError, KeyError, ZeroDivisionError):  # the look of a known form, but sizes that do not add up
        return None
    return None


def linked_groups(pairs: ReplicaGroups) -> ReplicaGroups:
    """The sets of devices that source-target pairs connect: a ring, a chain, or a device sending to itself."""
    group_of: dict[int, list[int]] = {}
    for pair in pairs:
        smaller, larger = sorted((group_of.setdefault(device, [device]) for device in pair), key=len)
        if smaller is not larger:
            larger += smaller
            group_of.update(dict.fromkeys(smaller, larger))
    return [sorted(group) for device, group in group_of.items() if device == group[0]]


def spanned_axes(groups: ReplicaGroups, mesh_shape: Mapping[str, int]) -> list[str] | None:
    """The mesh axes along which the members of a group differ; None if they are not all on this mesh."""
    stride = math.prod(mesh_shape.values())
    if any(max(group) >= stride for group in groups):
        return None
    axes = []
    for axis, size in mesh_shape.items():
        stride //= size
        if any(len({device // stride % size for device in group}) > 1 for group in groups):
            axes.append(axis)
    return axes


def _mesh_groups(match: re.Match[str]) -> ReplicaGroups:
    """`mesh['x'=4,'y'=2] {'y'}`. Its names may be XLA's own, so only the devices are kept."""
    sizes = {name: int(size) for name, _, size in (axis.rpartition("=") for axis in split_top_level(match["axes"]))}
    count = math.prod(sizes.values())
    strides = {name: count // math.prod(list(sizes.values())[: i + 1]) for i, name in enumerate(sizes)}
    positions = np.arange(count)
    is_first, offsets = np.ones(count, bool), np.zeros(1, int)
    for axis in filter(None, map(_AXIS.fullmatch, split_top_level(match["along"]))):
        # The sub-axis 'y':(2)4 is the middle factor of y = 2 x 4 x the rest.
        whole = sizes[axis["name"]]
        size = int(axis["size"] or whole)
        stride = strides[axis["name"]] * (whole // (int(axis["before"] or 1) * size))
        is_first &= np.remainder(positions // max(stride, 1), size) == 0
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    members = np.add.outer(positions[is_first], offsets).ravel().tolist()
    devices = _device_ids(match["ids"]) if match["ids"] else range(count)
    if len(devices) != count or sorted(members) != list(range(count)):
        raise ValueError(match[0])
    return _rows([devices[member] for member in members], len(offsets))


def _device_ids(text: str) -> list[int]:
    iota = re.fullmatch(_IOTA, text)
    return _iota(iota) if iota else _integers(text)


def _iota(match: re.Match[str]) -> list[int]:
    """`[4,2]T(1,0)`: 0..7 as a 4 x 2 array, transposed and flattened."""
    dimensions = _integers(match["dimensions"])
    ids = np.arange(math.prod(dimensions)).reshape(dimensions)
    return [int(i) for i in (ids.transpose(_integers(match["order"])) if match["order"] else ids).flat]


def _rows(ids: Sequence[int], size: int) -> ReplicaGroups:
    if len(ids) % size:
        raise ValueError(f"{len(ids)} devices in groups of {size}")
    return [list(ids[start : start + size]) for start in range(0, len(ids), size)]


def _integers(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]
