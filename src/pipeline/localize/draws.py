"""Random numbers on several devices: each with a stream of its own, which is by design, or all with the same."""

from dataclasses import dataclass, field

from pipeline.localize import forms
from pipeline.localize.forms import Form
from pipeline.localize.mesh import AxisNames
from pipeline.localize.simulator import Event
from pipeline.localize.steps import Step
from pipeline.results.location import Divergence
from pipeline.runtime.outputs import Array

DRAWS = {"random_bits", "random_split", "random_gamma", "rng_bit_generator"}


@dataclass(frozen=True)
class Misdrawn:
    axes: AxisNames
    divergence: Divergence


@dataclass
class Draws:
    repeated: dict[Step, Misdrawn] = field(default_factory=dict)  # the same on devices that hold different shards
    unequal: dict[Step, Misdrawn] = field(default_factory=dict)  # different on devices that hold the same shard
    own: dict[Step, bool] = field(default_factory=dict)  # with whether one device's numbers could stand in exactly
    shardings: dict[tuple[int, int], AxisNames] = field(default_factory=dict)  # by dimension and local length

    def learn(self, shape: tuple[int, ...], form: Form) -> None:
        """A draw has no layout of its own. It takes that of the data before it."""
        self.shardings.update({(dim, shape[dim]): axes for dim, axes in enumerate(form.dims) if axes})

    def lend(self, event: Event, whole: Array | None, divergence: Divergence | None) -> Form | None:
        """Where a draw is not one device's, put that one's in its place, so that the rest can still be compared."""
        if divergence is None:
            return None
        step, shards, mesh = event.step, event.result.shards, event.step.place.mesh
        axes = step.place.axes
        varying = [axis for axis in axes if mesh.varies(event.operands[0].shards, axis)]

        def likelihood(dims: tuple[AxisNames, ...]) -> tuple[int, int]:
            like_data = sum(self.shardings.get((dim, shards[0].shape[dim])) == entry for dim, entry in enumerate(dims))
            return like_data, sum(axis in varying for entry in dims for axis in entry)

        fitting = [] if whole is None else forms.layouts(shards[0].shape, whole.shape, mesh, axes)
        dims = max(fitting, key=likelihood, default=None)
        sharded = [axis for entry in dims or () for axis in entry]
        if step.name == "random_split" and varying and not sharded:  # a device's own keys, judged by what they draw
            return None
        if dims is not None and (replicated := tuple(axis for axis in varying if axis not in sharded)):
            self.unequal.setdefault(step, Misdrawn(replicated, divergence))
        if shared := tuple(axis for axis in sharded if axis not in varying):
            self.repeated.setdefault(step, Misdrawn(shared, divergence))
        elif varying or (not axes and divergence["against"] == "one_device"):
            # A sampler that draws until it is content takes more rounds for more numbers.
            self.own[step] = bool(sharded) and all(around.name != "while" for around, *_ in event.path)
        else:
            return None
        if whole is None or dims is None:
            return None
        shards[:] = Form(dims).shards_of(whole, mesh, len(shards))
        return Form(dims)
