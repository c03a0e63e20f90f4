"""A layout as data, and the jitted function that it makes of any function with the same inputs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from pipeline.failures import NotApplicableError
from pipeline.frontends.statics import hide_in_models, revealed
from pipeline.layouts.anatomy import Anatomy, Traces
from pipeline.layouts.jitted import JittedLayout
from pipeline.layouts.sites import Axis, Choice, LayoutAxes, Storage
from pipeline.layouts.specs import Specs
from pipeline.program.bodies import equations
from pipeline.program.meshes import DerivedSpecs, abstract_mesh, axes_of, build_mesh, replacing_mesh
from pipeline.program.program import Program
from pipeline.program.replay import evaluate
from pipeline.results.records import Spec
from pipeline.runtime.executable import Arguments
from pipeline.wording import suggestion

_BESIDE = " beside "


@dataclass(frozen=True)
class Layout:
    """A dimension is named `INPUT:AXIS`, and stands for all that must be sharded like it."""

    mesh: Mapping[str, int]  # as MESH; the last axis joins neighbouring devices
    # For each mesh axis, the dimensions that it shards: the first that an array has. "A beside B" is A where B is too.
    split: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Axes that also shard the inputs with none of their dimensions: all, or those that only an update reads.
    store: Mapping[str, Storage] = field(default_factory=dict)
    donate: tuple[int, ...] = ()
    # The mesh for which the function is written. Its constraints are set aside; its shard_maps need this to be `mesh`.
    own_mesh: Mapping[str, int] = field(default_factory=dict)
    inputs_only: bool = False  # the compiler shards all between the inputs and the outputs
    # The function's own layout: these specs by path, with its constraints kept, in place of `split` and `store`.
    as_written: Mapping[str, Spec] | None = None

    def __post_init__(self) -> None:
        for name in (*self.split, *self.store):
            if name not in self.mesh:
                raise ValueError(f"The layout's mesh has no axis '{name}'; {suggestion(name, list(self.mesh))}")
        for what in set(self.store.values()) - {"weights", "optimizer"}:
            raise ValueError(f"A layout stores 'weights' or 'optimizer', not {what!r}.")

    def apply(self, fn: Callable[..., Any], devices: Sequence[jax.Device] | None = None) -> JittedLayout:
        """`fn`, jitted in this layout for inputs of any size, on all devices or on those given."""
        mesh, traces = self.on(devices), Traces(fn)

        @functools.wraps(fn, updated=())
        def laid_out(*arguments: object) -> object:
            with replacing_mesh(mesh.abstract_mesh):
                return self._run(self._anatomy(traces, arguments, mesh.abstract_mesh), arguments, mesh.abstract_mesh)

        def options(arguments: Arguments) -> dict[str, Any]:
            anatomy = self._anatomy(traces, arguments, mesh.abstract_mesh)
            shardings = [NamedSharding(mesh, spec) for spec in self.input_specs(anatomy, mesh.abstract_mesh)]
            return {
                "in_shardings": anatomy.program.in_tree.unflatten(shardings),
                "donate_argnums": self.donate,
                "compiler_options": dict(anatomy.program.compiler_options),
            }

        return JittedLayout(laid_out, mesh, options)

    def on(self, devices: Sequence[jax.Device] | None = None) -> Mesh:
        try:
            return build_mesh(self.mesh, jax.devices() if devices is None else devices)
        except NotApplicableError as error:
            raise ValueError(f"{error} Pass devices=, or search again for these.") from None

    def variant(self, traces: Traces) -> dict[str, Any]:
        """The keys of a workload's variant."""

        @functools.wraps(traces.fn, updated=())
        def laid_out(*arguments: object) -> object:
            anatomy = self._anatomy(traces, arguments, mesh := jax.sharding.get_abstract_mesh())
            run, options = functools.partial(self._run, anatomy, mesh=mesh), dict(anatomy.program.compiler_options)
            return jax.jit(run, compiler_options=options)(arguments) if options else run(arguments)

        def in_specs(arguments: Arguments, lengths: Mapping[str, int] | None) -> object:
            if lengths is None:
                return None
            anatomy = self._anatomy(traces, arguments, mesh := jax.sharding.get_abstract_mesh())
            return anatomy.program.in_tree.unflatten(self.input_specs(anatomy, mesh))

        specs = {"in_specs": DerivedSpecs(in_specs), "out_specs": None}  # the outputs have constraints
        return {"fn": laid_out, "mesh": dict(self.mesh), "donate": self.donate, **specs}

    def constrain(self, anatomy: Anatomy, mesh: AbstractMesh) -> Program:
        if self.as_written is None:
            return self.specs(anatomy, mesh).constrained(mesh, within=not self.inputs_only)
        program = anatomy.program
        inputs = tuple(leaf.with_spec(mesh, self._written_spec(leaf.path)) for leaf in program.inputs)
        shardings = [NamedSharding(mesh, self._written_spec(leaf.path)) for leaf in program.outputs]

        def run(*leaves: jax.Array) -> list[jax.Array]:
            return list(map(jax.lax.with_sharding_constraint, evaluate(program.jaxpr, leaves), shardings))

        outputs = tuple(replace(leaf, sharding=None) for leaf in program.outputs)
        return replace(program, mesh=mesh, inputs=inputs, outputs=outputs).computing(run)

    def input_specs(self, anatomy: Anatomy, mesh: AbstractMesh) -> list[jax.P]:
        if self.as_written is None:
            return self.specs(anatomy, mesh).of_inputs
        return [self._written_spec(leaf.path) for leaf in anatomy.program.inputs]

    def _written_spec(self, path: str) -> jax.P:
        return jax.P(*(axes_of(entry) or None for entry in (self.as_written or {}).get(path, ())))

    def traced_under(self, mesh: AbstractMesh) -> AbstractMesh:
        """The mesh under which the function is traced, if the layout's is that one."""
        return mesh if self.own_mesh == self.mesh else abstract_mesh(self.own_mesh)

    def _run(self, anatomy: Anatomy, arguments: Arguments, mesh: AbstractMesh) -> object:
        if any(leaf.path.startswith("refs[") for leaf in anatomy.program.outputs):  # its updates would be lost
            raise TypeError("A layout cannot shard a jax.Ref that the function closes over; pass its value in.")
        program = self.constrain(anatomy, mesh)

        def run(*leaves: jax.Array) -> list[jax.Array]:
            return evaluate(program.jaxpr, leaves)

        guarded = jax.custom_jvp(run)
        guarded.defjvp(_refuse_derivative)
        names = {eqn.primitive.name for eqn in equations(anatomy.program.jaxpr)}
        call = guarded if names & {"custom_jvp_call", "custom_vjp_call"} else run
        return revealed(program.out_tree.unflatten(call(*jax.tree.leaves(hide_in_models(arguments)))))

    def _anatomy(self, traces: Traces, arguments: Arguments, mesh: AbstractMesh) -> Anatomy:
        return traces.at(arguments, self.traced_under(mesh), self.donate)

    def specs(self, anatomy: Anatomy, mesh: AbstractMesh) -> Specs:
        known = anatomy.classes.by_name

        def choices(texts: Sequence[str]) -> Iterator[Choice]:
            for names in (text.split(_BESIDE, 1) for text in texts):
                for name in set(names) - known.keys():
                    inputs = [each for each in known if not each.startswith("<")]
                    raise ValueError(f"The function has no dimension '{name}'; {suggestion(name, inputs)}")
                numbers = [number for name in names if (number := known[name]) is not None]
                if len(numbers) == len(names):  # else one has length 1 at this size
                    yield Choice(*numbers)

        axes = (
            Axis(name, length, tuple(choices(self.split.get(name, ()))), self.store.get(name))
            for name, length in mesh.shape.items()
        )
        return Specs(anatomy, tuple(axes))


def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError("A layout keeps no custom derivative; take the gradient inside the function, and lay that out.")


def named(axes: LayoutAxes, anatomy: Anatomy, blank: Layout) -> Layout:
    """`blank` has the rest. The first axis takes the devices that are left, so that the layout suits other counts."""
    names = anatomy.classes.names
    kept = blank.own_mesh == blank.mesh
    return replace(
        blank,
        mesh=blank.mesh if kept else {axis.name: axis.length for axis in axes} | {axes[0].name: -1},
        split={
            axis.name: [_BESIDE.join(names[number] for number in choice if number is not None) for choice in choices]
            for axis in axes
            if (choices := axis.choices)
        },
        store={axis.name: axis.stores for axis in axes if axis.stores},
    )
