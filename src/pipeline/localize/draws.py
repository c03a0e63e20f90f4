"""Random numbers on several devices: each with a stream of its own, which is by design, or all with the same."""

from dataclasses import dataclass, field

from pipeline.localize import forms
from pipeline.localize.forms import Form
from pipeline.localize.grid import Axes
from pipeline.localize.rehearsal import Event
from pipeline.localize.steps import Step
from pipeline.results.location import Parting
from pipeline.runtime.outputs import Array

DRAWS = {"random_bits", "random_split", "random_gamma", "rng_bit_generator"}


@dataclass(frozen=True)
class Misdrawn:
    axes: Axes
    parting: Parting


@dataclass
class Draws:
    repeated: dict[Step, Misdrawn] = field(default_factory=dict)  # the same on devices that hold different pieces
    unequal: dict[Step, Misdrawn] = field(default_factory=dict)  # different on devices that hold the same piece
    own: dict[Step, bool] = field(default_factory=dict)  # with whether one device's numbers could stand in exactly
    _splits: dict[tuple[int, int], Axes] = field(default_factory=dict)  # by dimension and local length

    def learn(self, shape: tuple[int, ...], form: Form) -> None:
        """A draw has no layout of its own. It takes that of the data before it."""
        self._splits.update({(dim, shape[dim]): axes for dim, axes in enumerate(form.dims) if axes})

    def lend(self, event: Event, whole: Array | None, parting: Parting | None) -> Form | None:
        """Where a draw is not one device's, put that one's in its place, so that the rest can still be compared."""
        if parting is None:
            return None
        step, blocks, grid = event.step, event.result.blocks, event.step.place.grid
        axes = tuple(axis for axis in step.place.manual if grid.shape[axis] > 1)
        varying = [axis for axis in axes if grid.varies(event.operands[0].blocks, axis)]

        def likelihood(dims: tuple[Axes, ...]) -> tuple[int, int]:
            like_data = sum(self._splits.get((dim, blocks[0].shape[dim])) == entry for dim, entry in enumerate(dims))
            return like_data, sum(axis in varying for entry in dims for axis in entry)

        fitting = [] if whole is None else forms.layouts(blocks[0].shape, whole.shape, grid, axes)
        dims = max(fitting, key=likelihood, default=None)
        split = [axis for entry in dims or () for axis in entry]
        if dims is not None and (unsplit := tuple(axis for axis in varying if axis not in split)):
            self.unequal.setdefault(step, Misdrawn(unsplit, parting))
        if shared := tuple(axis for axis in split if axis not in varying):
            self.repeated.setdefault(step, Misdrawn(shared, parting))
        elif varying or (not axes and parting["against"] == "one_device"):
            # A sampler that draws until it is content takes more rounds for more numbers.
            self.own[step] = bool(split) and all(around.name != "while" for around, *_ in event.path)
        else:
            return None
        if whole is None or dims is None:
            return None
        blocks[:] = Form(dims).pieces(whole, grid, len(blocks))
        return Form(dims)
