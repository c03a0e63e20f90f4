"""A strategy applied to inputs and devices: what to compile, what to call it with, and how to read its result."""

import re
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding

from pipeline.hlo.targets import COMPILER_OPTIONS
from pipeline.sweep.records import Leaf
from pipeline.worker import layout
from pipeline.worker.inputs import Inputs
from pipeline.worker.outputs import Output, named_leaves, read_outputs
from pipeline.worker.trouble import NotApplicableError, PointError, first_line
from pipeline.worker.workload import Strategy

# JAX raises plain ValueErrors for an uneven split of an output or inside shard_map.
_UNEVEN = re.compile(
    r"not evenly divisible by the corresponding mesh|which implies that the global size|implies that array axis"
)
_VENDOR_LIBRARY = re.compile(r"cu(solver|sparse|blas|dnn|fft)", re.I)


class Program:
    """`jit`, with or without `shard_map` inside, or a function driven from the host."""

    unplaced_bytes: int | None = None

    def __init__(self, strategy: Strategy, inputs: Inputs, devices: Sequence[jax.Device]) -> None:
        self.strategy, self.inputs = strategy, inputs
        self.device_numbers = {device: number for number, device in enumerate(devices)}
        self.mesh = layout.build_mesh(strategy.mesh, devices, explicit=strategy.name == "explicit")
        self.specs = inputs.specs(strategy)
        for path, leaf, spec in zip(inputs.paths, inputs.leaves, self.specs, strict=True):
            layout.require_even_split(path, leaf.shape, spec, self.mesh, inputs.size)
        self.shardings = [NamedSharding(self.mesh, spec) for spec in self.specs]
        self.compiled: jax.stages.Compiled | None = None
        self.compile_s: float | None = None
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
            layout.size_in_bytes(sharding.shard_shape(leaf.shape), leaf.dtype)
            for leaf, sharding in zip(self.inputs.leaves, self.shardings, strict=True)
        )

    def in_mesh(self) -> AbstractContextManager[Any]:
        if self._on_absent_cards:
            return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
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
                raise
            self.compile_s = time.perf_counter() - start
            self.call = self._callable(self.compiled)

    def outputs(self, result: Any) -> list[Output]:
        return read_outputs(result, self.device_numbers)

    def describe_inputs(self) -> list[Leaf]:
        return [
            layout.describe(path, leaf.shape, leaf.dtype, sharding, self.mesh)
            for path, leaf, sharding in zip(self.inputs.paths, self.inputs.leaves, self.shardings, strict=True)
        ]

    def describe_compiled_outputs(self) -> list[Leaf] | None:
        if self.compiled is None:
            return None
        leaves = named_leaves(self.compiled.out_info)
        return [layout.describe(path, leaf.shape, leaf.dtype, leaf.sharding, self.mesh) for path, leaf in leaves]

    def lower(self, arguments: tuple[Any, ...]) -> jax.stages.Lowered:
        strategy = self.strategy

        # A new function each time, so that no strategy's compile time is cut short by another's cached trace.
        def workload(*inputs: Any) -> Any:
            return strategy.fn(*inputs)

        fn: Callable[..., Any] = workload
        if strategy.name == "shard_map":
            out_specs = jax.tree.map(lambda spec: spec or jax.P(), strategy.out_specs, is_leaf=layout.is_spec)
            fn = jax.shard_map(fn, mesh=self.mesh, in_specs=self.inputs.tree(self.specs), out_specs=out_specs)
        options: dict[str, Any] = {"donate_argnums": strategy.donate}
        if strategy.out_specs is not None:
            options["out_shardings"] = jax.tree.map(
                lambda spec: None if spec is None else NamedSharding(self.mesh, spec),
                strategy.out_specs,
                is_leaf=layout.is_spec,
            )
        with self.in_mesh():
            return self._lowered(jax.jit(fn, **options).trace(*arguments))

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
        automatic = Program(replace(self.strategy, name="jit"), self.inputs, list(self.device_numbers))
        automatic._lower_or_skip(automatic.abstract_arguments())
        raise NotApplicableError(f"Explicit axes reject it: {rejection}")

    def _lowered(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        # On Explicit axes JAX would look the platform up among those that are present.
        lowered: jax.stages.Lowered = traced.lower(lowering_platforms=("cuda",) if self._on_absent_cards else None)
        return lowered

    def _compiled(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return lowered.compile(COMPILER_OPTIONS if self._on_absent_cards else None)

    @property
    def _on_absent_cards(self) -> bool:
        return bool(self.mesh.devices.flat[0].platform != jax.default_backend())


def _as_tuple(arguments: Any) -> tuple[Any, ...]:
    return tuple(arguments) if type(arguments) in (tuple, list) else (arguments,)
