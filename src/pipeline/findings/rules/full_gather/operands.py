"""How an array was sharded before it was gathered. A traced array on Auto axes does not know."""

import itertools
import math

from pipeline.findings.reading import Reading
from pipeline.hlo import gathers
from pipeline.hlo.purposes import Purpose
from pipeline.hlo.signature import ShardedAxes


def layout_before(reading: Reading, purpose: Purpose, shape: tuple[int, ...]) -> ShardedAxes | None:
    """For the array of this global `shape`, whose axes XLA may have put in another order."""
    purposes = reading.purposes
    if purpose.value.opcode == "all-gather":
        steps = gathers.chain(purpose.value)
        piece = steps[0].operands[0]
        axes_by_dimension: list[tuple[str, ...]] = [() for _ in piece.dimensions]
        for step in steps:
            if (dimension := gathers.gathered_dimension(step)) is not None:
                axes_by_dimension[dimension] = purposes.names(step.across) + axes_by_dimension[dimension]
        others = purposes.names(piece.varies & purpose.value.varies)
        for order in itertools.permutations(range(len(shape))) if len(piece.dimensions) == len(shape) < 7 else ():
            own = [(piece.dimensions[n], axes_by_dimension[n]) for n in order]
            if layout := _completed(reading, shape, own, others):
                return layout
    return next(
        (a.layout for a in purposes.roles.among(purpose.value.depends) if a.shape == shape and a.mesh_axes), None
    )


def _completed(
    reading: Reading, shape: tuple[int, ...], own: list[tuple[int, tuple[str, ...]]], others: tuple[str, ...]
) -> ShardedAxes | None:
    """The gathered mesh axes are known. Those of the `others` that still shard the array show in the lengths."""
    used = [axes for argument in reading.arguments for axes in argument.layout]
    layout = []
    for full, (length, gathered) in zip(shape, own, strict=True):
        choices = (more for count in range(len(others) + 1) for more in itertools.combinations(others, count))
        fitting = [c for c in choices if length * math.prod(reading.mesh_shape[a] for a in c + gathered) == full]
        if not fitting:
            return None
        # Among mesh axes of one length, those that shard an input's dimension of this length.
        alike = {a.layout[n] for a in reading.arguments for n, other in enumerate(a.shape) if other == full}
        more = max(fitting, key=lambda choice: any(set(choice + gathered) == set(axes) for axes in alike))
        others = tuple(axis for axis in others if axis not in more)
        layout.append(next((axes for axes in used if set(axes) == set(more + gathered)), more + gathered))
    return tuple(layout)
