"""How each input and output lies on the devices, as small grids of tiles."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.analysis.phrases import TIMES, on_devices, size_label, some, with_parameters
from pipeline.analysis.selection import contender, global_size, grouped
from pipeline.report.cells import shown_mesh
from pipeline.results.records import ArrayInfo, Record, needed_bytes
from pipeline.wording import counted, format_bytes, listed

MOST_ARRAYS = 12
MOST_LAYOUTS = 8
_MOST_ROWS, _MOST_COLUMNS = 8, 4
_GAP = "…"


@dataclass(frozen=True)
class Picture:
    names: str
    shape: str
    content: str
    placement: str
    tiles: list[list[str]]  # each names the devices that hold it


@dataclass(frozen=True)
class Side:
    title: str
    pictures: list[Picture]
    left_out: int


@dataclass(frozen=True)
class LayoutView:
    strategies: list[Record]  # each strategy's largest point
    where: str
    mesh: Picture | None
    sides: list[Side]


def layouts(points: Sequence[Record]) -> list[LayoutView]:
    """Each strategy at its largest point. Strategies that place everything alike share an entry."""
    described = grouped((p for p in points if p["inputs"] or p["outputs"]), contender)
    largest = [
        max(group, key=lambda p: (p["devices"], global_size(p), needed_bytes(p) or 0)) for group in described.values()
    ]
    largest.sort(key=lambda point: -point["devices"])
    alike = grouped(
        largest,
        lambda p: repr((on_devices(p), p["size"], p["params"], p["mesh"], p["inputs"], p["outputs"], _unplaced(p))),
    )
    return [_layout(group) for group in alike.values()]


def _unplaced(point: Record) -> bool:
    return point["devices"] > 1 and bool(point["memory"]["unplaced_bytes"])


def _layout(group: list[Record]) -> LayoutView:
    point = group[0]
    mesh = point["mesh"] or {}
    shown = ", ".join(f"{name}={length}" for name, length in shown_mesh(point).items())
    axes = f", mesh {shown}" if shown else ""
    inputs = (
        "Inputs, once copied: between calls they lie unsharded on the first device" if _unplaced(point) else "Inputs"
    )
    sides = [
        _side(title, leaves, mesh)
        for title, leaves in ((inputs, point["inputs"]), ("Outputs", point["outputs"]))
        if leaves
    ]
    where = f"{size_label(point['size'], ' ')}on {on_devices(point)}{with_parameters(point)}{axes}"
    where += ", inputs not placed" * _unplaced(point)
    return LayoutView(group, where, mesh_picture(mesh), sides)


def mesh_picture(mesh: dict[str, int]) -> Picture | None:
    """A tile for each device: the last axis longer than 1 runs across, and the others down."""
    if not (long := [axis for axis, length in mesh.items() if length > 1]):
        return None
    *down, across = long
    rows = math.prod(mesh[axis] for axis in down)
    tiles = [
        [
            _GAP if row is None or column is None else str(row * mesh[across] + column)
            for column in _shown(mesh[across], _MOST_ROWS)
        ]
        for row in _shown(rows, _MOST_ROWS)
    ]
    placement = f"{listed(down)} down, {across} across" if down else f"{across} across"
    return Picture(f" {TIMES} ".join(long), _dimensions([mesh[axis] for axis in long]), "devices", placement, tiles)


def _side(title: str, leaves: list[ArrayInfo], mesh: dict[str, int]) -> Side:
    groups = list(grouped(leaves, lambda a: repr((a["shape"], a["dtype"], a["spec"], a["shard_shape"]))).values())
    groups.sort(key=lambda group: -group[0]["bytes"] * len(group))
    if len(groups) > MOST_ARRAYS:
        # The largest of each spec first, so that a model's many weights do not crowd out its one sharded batch.
        turns = itertools.zip_longest(*grouped(groups, lambda group: repr(group[0]["spec"])).values())
        groups = [group for turn in turns for group in turn if group]
    pictures = [picture(group, mesh) for group in groups[:MOST_ARRAYS]]
    return Side(title, pictures, sum(map(len, groups[MOST_ARRAYS:])))


def picture(alike: list[ArrayInfo], mesh: dict[str, int]) -> Picture:
    leaf = alike[0]
    shape, content = _dimensions(leaf["shape"]) or "scalar", f"{leaf['dtype']}, {format_bytes(leaf['bytes'])}"
    spec_axes = _spec_axes(leaf, mesh)
    if spec_axes is not None:
        parts = [math.prod(mesh[name] for name in names) for names in spec_axes]
    elif leaf["shard_shape"] is not None and len(leaf["shard_shape"]) == len(leaf["shape"]):
        parts = [
            -(-length // shard) if shard else 1
            for length, shard in zip(leaf["shape"], leaf["shard_shape"], strict=True)
        ]
    else:
        parts = []
    sharded = [axis for axis, count in enumerate(parts) if count > 1]
    # A page has two directions: the first two sharded axes, or the only one in its natural direction.
    down, across = sharded[:2] if len(sharded) > 1 else (None, sharded[0]) if sharded and sharded[0] else (0, None)
    rows, columns = (parts[axis] if axis is not None and parts else 1 for axis in (down, across))
    tiles = [
        [
            _GAP if row is None or column is None else _holders(mesh, spec_axes, {down: row, across: column})
            for column in _shown(columns, _MOST_COLUMNS)
        ]
        for row in _shown(rows, _MOST_ROWS if columns == 1 else _MOST_COLUMNS)
    ]
    placement = _placement(leaf, parts, spec_axes, math.prod(mesh.values()))
    return Picture(some([array["path"] for array in alike], 2), shape, content, placement, tiles)


def _dimensions(shape: list[int]) -> str:
    return f" {TIMES} ".join(f"{length:,}" for length in shape)


def _spec_axes(leaf: ArrayInfo, mesh: dict[str, int]) -> list[list[str]] | None:
    """For each axis of the array, the mesh axes that shard it; None where the layout has no name on the mesh."""
    if leaf["spec"] is None or not mesh:
        return None
    names = [[entry] if isinstance(entry, str) else entry or [] for entry in leaf["spec"]]
    return names if all(name in mesh for entry in names for name in entry) else None


def _shown(count: int, most: int) -> list[int | None]:
    return [*range(count)] if count <= most else [0, 1, None, count - 1]


def _holders(mesh: dict[str, int], spec_axes: list[list[str]] | None, tile: dict[int | None, int]) -> str:
    """The devices that hold a tile, numbered in the mesh's order."""
    if spec_axes is None:
        return "?"
    choices: dict[str, Sequence[int]] = {name: range(length) for name, length in mesh.items()}
    for axis, index in tile.items():
        for name in reversed(spec_axes[axis] if axis is not None and axis < len(spec_axes) else []):
            index, position = divmod(index, mesh[name])
            choices[name] = [position]
    lengths = list(mesh.values())
    strides = [math.prod(lengths[index + 1 :]) for index in range(len(lengths))]
    devices = [sum(map(operator.mul, place, strides)) for place in itertools.product(*choices.values())]
    if len(devices) == math.prod(lengths) > 1:
        return "all"
    if len(devices) <= 2:
        return ", ".join(map(str, devices))
    if devices[-1] - devices[0] == len(devices) - 1:
        return f"{devices[0]}\N{EN DASH}{devices[-1]}"
    return f"{devices[0]}, {devices[1]}{_GAP}"


def _placement(leaf: ArrayInfo, parts: list[int], spec_axes: list[list[str]] | None, devices: int) -> str:
    dimensions = [
        f"axis {axis} in {count:,} parts" + (f" over {', '.join(spec_axes[axis])}" if spec_axes else "")
        for axis, count in enumerate(parts)
        if count > 1
    ]
    if not dimensions:
        if spec_axes is not None:
            return f"replicated on {counted(devices, 'device')}" if devices > 1 else "on one device"
        return "layout not known" if leaf["shard_shape"] is None else "unsharded, not placed on the mesh"
    copies = devices // math.prod(parts) if spec_axes else 1
    shards = f"; shards of {_dimensions(leaf['shard_shape'])}" if leaf["shard_shape"] else ""
    return f"{listed(dimensions)}{shards}" + (f", each on {counted(copies, 'device')}" if copies > 1 else "")
