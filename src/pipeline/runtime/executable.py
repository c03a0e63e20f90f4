"""A strategy applied to inputs and devices: what to compile, what to call it with, and how to read its result."""

import contextlib
import re
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding

from pipeline import private_jax
from pipeline.failures import NotApplicableError, PointError, first_line
from pipeline.frontends.workload.contract import Strategy
from pipeline.program import meshes
from pipeline.program.offline import compiled_for_target, is_absent, tracing_for
from pipeline.program.settings import settings_kept
from pipeline.results.records import ArrayInfo
from pipeline.runtime.inputs import Inputs
from pipeline.runtime.outputs import Output, named_leaves, read_outputs

# JAX raises plain ValueErrors for an uneven split of an output or inside shard_map.
_UNEVEN = re.compile(
    r"not evenly divisible by the corresponding mesh|which implies that the global size|implies that array axis"
)
_VENDOR_LIBRARY = re.compile(r"cu(solver|sparse|blas|dnn|fft)", re.I)


class Executable:
    """`jit`, with or without `shard_map` inside, or a function driven from the host."""

    unplaced_bytes: int | None = None

    def __init__(self, strategy: Strategy, inputs: Inputs, devices: Sequence[jax.Device]) -> None:
        self.strategy, self.inputs = strategy, inputs
        self.devices = list(devices)
        self.device_numbers = {device: number for number, device in enumerate(devices)}
        self.mesh = meshes.build_mesh(strategy.mesh, devices, explicit=strategy.explicit)
        with self.in_mesh():  # derived specs trace the function
            self.specs = inputs.specs(strategy, self.mesh.shape)
        for path, leaf, spec in zip(inputs.paths, inputs.leaves, self.specs, strict=True):
            meshes.require_even_split(path, leaf.shape, spec, self.mesh, inputs.size)
        self.shardings = [NamedSharding(self.mesh, spec) for spec in self.specs]
        self.compiled: jax.stages.Compiled | None = None
        self.traced: jax.stages.Traced | None = None
        self.options: dict[str, Any] | None = None  # the compiler's
        self.compile_s: float | None = None
        self.run_s: float | None = None  # of the last `run`
        self.call: Callable[..., Any] = strategy.fn

    @property
    def copies_inputs(self) -> bool:
        """Whether `arguments` makes new arrays."""
        return self.strategy.place is not None

    @property
    def compiles_without_inputs(self) -> bool:
        """What `place` returns is known only once it has run."""
        return self.strategy.place is None

    @property
    def input_bytes(self) -> int:
        """Per device."""
        return sum(
            meshes.size_in_bytes(sharding.shard_shape(leaf.shape), leaf.dtype)
            for leaf, sharding in zip(self.inputs.leaves, self.shardings, strict=True)
        )

    @contextlib.contextmanager
    def in_mesh(self) -> Iterator[None]:
        """Around every use of the user's function, whose changes to JAX's settings must reach no other."""
        with settings_kept(), private_jax.shard_maps_follow_context(), self._mesh_context():
            yield

    def _mesh_context(self) -> AbstractContextManager[Any]:
        if self._on_absent_cards:
            return tracing_for(self.mesh)
        return jax.set_mesh(self.mesh)

    def arguments(self, placed: Sequence[jax.Array]) -> tuple[Any, ...]:
        if self.strategy.place is None:
            return self.inputs.tree(placed)
        with self.in_mesh():
            return _as_tuple(self.strategy.place(self.inputs.tree(placed), self.mesh))

    def abstract_arguments(self) -> tuple[Any, ...]:
        """What `arguments` would return, without making it."""
        structs = self.inputs.tree(
            [
                jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
                for leaf, sharding in zip(self.inputs.leaves, self.shardings, strict=True)
            ]
        )
        place = self.strategy.place
        if place is None:
            return structs
        with self.in_mesh():
            traced = jax.jit(lambda inputs: _as_tuple(place(inputs, self.mesh))).trace(structs)
            placing = self._compiled(self._lowered(traced))
        return tuple(
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), placing.out_info)
        )

    def compile(self, arguments: tuple[Any, ...]) -> None:
        if self.strategy.jit:
            start = time.perf_counter()
            try:
                self.compiled = self._compiled(self._lower_or_skip(arguments))
            except (RuntimeError, SystemError) as error:
                library = _VENDOR_LIBRARY.search("".join(traceback.format_exception(error)))
                if self._on_absent_cards and library:
                    raise PointError(
                        f"It needs NVIDIA's library {library[0].lower()}, and so cannot be compiled without a GPU; "
                        "plan it with target=cpu, or run it."
                    ) from None
                if self._on_absent_cards and "Unknown backend" in str(error):  # JAX asks for one to lower a callback
                    raise PointError(
                        "It calls back into Python, as jax.debug.print does, and so cannot be compiled without a GPU; "
                        "take that out, or plan it with target=cpu."
                    ) from None
                raise
            self.compile_s = time.perf_counter() - start
            self.call = self._callable(self.compiled)

    def run(self, arguments: tuple[Any, ...]) -> Any:
        with self.in_mesh():
            start = time.perf_counter()
            result = jax.block_until_ready(self.call(*arguments))
            self.run_s = time.perf_counter() - start
        for position, argument in enumerate(() if self.strategy.jit else arguments):
            arrays = (leaf for leaf in jax.tree.leaves(argument) if isinstance(leaf, jax.Array))
            if position not in self.strategy.donate and any(array.is_deleted() for array in arrays):
                raise PointError(f"It donates or deletes input {position}; declare that with `donate` in the variant.")
        return result

    def outputs(self, result: Any) -> list[Output]:
        return read_outputs(result, self.device_numbers)

    def describe_inputs(self) -> list[ArrayInfo]:
        return [
            meshes.describe(path, leaf.shape, leaf.dtype, sharding, self.mesh)
            for path, leaf, sharding in zip(self.inputs.paths, self.inputs.leaves, self.shardings, strict=True)
        ]

    def describe_compiled_outputs(self) -> list[ArrayInfo] | None:
        if self.compiled is None:
            return None
        leaves = named_leaves(self.compiled.out_info)
        return [meshes.describe(path, leaf.shape, leaf.dtype, leaf.sharding, self.mesh) for path, leaf in leaves]

    def lower(self, arguments: tuple[Any, ...]) -> jax.stages.Lowered:
        strategy = self.strategy

        # A new function each time, so that no strategy's compile time is cut short by another's cached trace.
        def workload(*inputs: Any) -> Any:
            return strategy.fn(*inputs)

        fn: Callable[..., Any] = workload
        if strategy.name == "shard_map":
            out_specs = jax.tree.map(lambda spec: spec or jax.P(), strategy.out_specs, is_leaf=meshes.is_spec)
            fn = jax.shard_map(fn, mesh=self.mesh, in_specs=self.inputs.tree(self.specs), out_specs=out_specs)
        options: dict[str, Any] = {"donate_argnums": strategy.donate}
        if strategy.out_specs is not None:
            options["out_shardings"] = jax.tree.map(
                lambda spec: None if spec is None else NamedSharding(self.mesh, spec),
                strategy.out_specs,
                is_leaf=meshes.is_spec,
            )
        with self.in_mesh():
            self.traced = jax.jit(fn, **options).trace(*arguments)
            return self._lowered(self.traced)

    def _callable(self, compiled: jax.stages.Compiled) -> Callable[..., Any]:
        return compiled

    def _lower_or_skip(self, arguments: tuple[Any, ...]) -> jax.stages.Lowered:
        try:
            return self.lower(arguments)
        except Exception as error:
            if _UNEVEN.search(str(error)):
                raise NotApplicableError(f"An array does not divide over the mesh: {first_line(error)}") from None
            if self.strategy.name != "explicit":
                raise
            rejection = first_line(error)
        # Only what Auto axes accept is explicit axes' doing. Anything else raises again here, and fails the point.
        if not self.strategy.knows_mesh:  # else its function is tied to the Explicit mesh
            automatic = Executable(replace(self.strategy, name="jit", explicit=()), self.inputs, self.devices)
            automatic._lower_or_skip(automatic.abstract_arguments())
        raise NotApplicableError(f"Explicit axes reject it: {rejection}")

    def _lowered(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        # On Explicit axes JAX would look the platform up among those that are present.
        lowered: jax.stages.Lowered = traced.lower(lowering_platforms=("cuda",) if self._on_absent_cards else None)
        return lowered

    def _compiled(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return compiled_for_target(lowered) if self._on_absent_cards else lowered.compile(self.options)

    @property
    def _on_absent_cards(self) -> bool:
        return is_absent(self.mesh)


def _as_tuple(arguments: Any) -> tuple[Any, ...]:
    return tuple(arguments) if type(arguments) in (tuple, list) else (arguments,)
