"""A strategy on a mesh, as something that the engine can call."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import NamedSharding

from pipeline.failures import NotApplicableError, PointError, first_line
from pipeline.frontends import functions
from pipeline.frontends.workload.contract import Strategy
from pipeline.frontends.workload.making import Made
from pipeline.program import meshes
from pipeline.program.compilation import compile_traced, in_mesh
from pipeline.program.program import Program, output_paths
from pipeline.results.points import PER_SHARD_STRATEGIES, STANDARD_STRATEGIES
from pipeline.runtime.executable import Arguments, Definition, Executable, copied

# JAX raises plain ValueErrors for an uneven split of an output or inside shard_map.
_UNEVEN = re.compile(
    r"not evenly divisible by the corresponding mesh|which implies that the global size|implies that array axis"
)


class Jitted(Executable):
    """`jit`, with or without `shard_map` inside."""

    def __init__(self, strategy: Strategy, made: Made, devices: Sequence[jax.Device]) -> None:
        self.strategy, self.made = strategy, made
        mesh = meshes.build_mesh(strategy.mesh, devices, explicit=strategy.explicit)
        with in_mesh(mesh):  # derived specs trace the function
            specs = made.specs(strategy, mesh.shape)
        leaves = functions.input_leaves(made.inputs, made.in_tree, mesh, specs, strategy.donate)
        super().__init__(self._traced, leaves, made.inputs, mesh, _definition(strategy, made))

    def _traced(self) -> Program:
        """`pmap` is traced as a `shard_map` that does not track which values vary, as JAX does."""
        strategy, fn = self.strategy, self._whole
        if strategy.name in PER_SHARD_STRATEGIES:
            out_specs = jax.tree.map(lambda spec: spec or jax.P(), strategy.out_specs, is_leaf=meshes.is_spec)
            in_specs, checked = self.made.in_tree.unflatten(self.specs), strategy.name == "shard_map"
            fn = jax.shard_map(fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=checked)
        return functions.trace(
            fn, self.made.in_tree, self.leaves, self.mesh, strategy.out_specs if strategy.jit else None
        )

    def _whole(self, *inputs: object) -> object:
        return self.strategy.fn(*self._placed(inputs))

    def _placed(self, inputs: Arguments) -> Arguments:
        placed = self.strategy.place(inputs, self.mesh) if self.strategy.place else inputs
        return tuple(placed) if type(placed) in (tuple, list) else (placed,)

    def compile(self, arguments: Arguments | None = None) -> None:
        with self._skipped_if_it_cannot_apply():
            super().compile(arguments)

    @contextlib.contextmanager
    def _skipped_if_it_cannot_apply(self) -> Iterator[None]:
        try:
            yield
            return
        except (PointError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            if _UNEVEN.search(str(error)):
                raise NotApplicableError(f"An array does not divide over the mesh: {first_line(error)}") from None
            if self.strategy.name != "explicit":
                raise
            rejection = first_line(error)
        # Only what Auto axes accept is Explicit axes' doing. Anything else raises again here, and fails the point.
        if not self.strategy.knows_mesh:  # else its function is tied to the Explicit mesh
            automatic = Jitted(replace(self.strategy, name="jit", explicit=()), self.made, list(self.device_numbers))
            with automatic._skipped_if_it_cannot_apply():
                automatic._traced()
        raise NotApplicableError(f"Explicit axes reject it: {rejection}")


class CalledWithTrees(Jitted):
    """One whose calls do not go through its `Program`, which then serves only to upcast and to localize."""

    @property
    def compiled_jaxpr(self) -> ClosedJaxpr | None:
        return None

    @property
    def donates(self) -> bool:
        return bool(self.strategy.donate)

    def with_copies(self, arguments: Arguments) -> Arguments:
        donate = self.strategy.donate
        return tuple(jax.tree.map(copied, each) if n in donate else each for n, each in enumerate(arguments))

    def _output_paths(self, result: object) -> list[str]:
        return output_paths(result)


class FromHost(CalledWithTrees):
    """A variant with a `place`, or with `jit=False`."""

    shares_inputs = False

    def __init__(self, strategy: Strategy, made: Made, devices: Sequence[jax.Device]) -> None:
        super().__init__(strategy, made, devices)
        self.call, self.is_compiled, self._jaxpr = strategy.fn, strategy.jit, None
        self.copies_inputs = strategy.place is not None
        # What `place` returns is known only once it has run.
        self.compiles_without_inputs = self.takes_inputs = strategy.place is None

    @property
    def compiled_jaxpr(self) -> ClosedJaxpr | None:
        return self._jaxpr

    def arguments(self, placed: Sequence[jax.Array]) -> Arguments:
        with self.in_mesh():
            return self._placed(self.made.in_tree.unflatten(placed))

    def run(self, arguments: Arguments) -> object:
        result = super().run(arguments)
        for position, argument in enumerate(() if self.strategy.jit else arguments):
            arrays = (leaf for leaf in jax.tree.leaves(argument) if isinstance(leaf, jax.Array))
            if position not in self.strategy.donate and any(array.is_deleted() for array in arrays):
                raise PointError(f"It donates or deletes input {position}; declare that with `donate` in the variant.")
        return result

    def _compile(self, arguments: Arguments | None) -> None:
        if not self.strategy.jit:
            return
        options: dict[str, Any] = {"donate_argnums": self.strategy.donate}
        if self.strategy.out_specs is not None:
            options["out_shardings"] = jax.tree.map(
                lambda spec: NamedSharding(self.mesh, spec), self.strategy.out_specs
            )
        arguments = self._abstract_arguments() if arguments is None else arguments
        with self.in_mesh():
            traced = jax.jit(lambda *placed: self.strategy.fn(*placed), **options).trace(*arguments)
            self.call = self.compiled = compile_traced(traced, self.mesh, {})
        self._jaxpr = traced.jaxpr

    def _abstract_arguments(self) -> Arguments:
        """For a plan: what `arguments` would return, without making it."""
        structs = self.made.in_tree.unflatten([leaf.struct(self.mesh) for leaf in self.leaves])
        try:
            with self.in_mesh():
                placed = compile_traced(jax.jit(self._placed).trace(structs), self.mesh, {}).out_info
        except Exception as error:
            raise NotApplicableError(
                f"Its `place` cannot be followed without real arrays: {first_line(error)}"
            ) from None
        return tuple(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), placed))


def _definition(strategy: Strategy, made: Made) -> Definition:
    own: list[Callable[..., object] | None] = [strategy.make_inputs, strategy.fn]
    variant = None if strategy.name in (*STANDARD_STRATEGIES, *PER_SHARD_STRATEGIES) else strategy.name
    return functions.definition_of(
        strategy.fn,
        made.in_tree,
        files=tuple(place[0] for fn in own if fn and (place := functions.file_of(fn))),
        variant=variant,
        in_constants=not variant and not strategy.knows_mesh,
        in_specs=strategy.in_specs,
        specs_are_free=strategy.place is None and strategy.name not in PER_SHARD_STRATEGIES,
    )
