"""What a workload's `make_inputs` gives at one size, and the specs that its leaves get."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from pipeline.failures import ContractError
from pipeline.frontends import functions
from pipeline.frontends.statics import hide_in_models
from pipeline.frontends.workload.contract import Strategy, Workload
from pipeline.program import meshes
from pipeline.program.dtypes import is_key
from pipeline.runtime.inputs import Inputs
from pipeline.wording import counted


@dataclass(frozen=True)
class Made:
    inputs: Inputs
    in_tree: PyTreeDef
    other_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # at another size, for default specs

    @property
    def shapes(self) -> tuple[Any, ...]:
        arguments: tuple[Any, ...] = self.in_tree.unflatten(self.inputs.leaves)
        return arguments

    def specs(self, strategy: Strategy, mesh_shape: Mapping[str, int] | None = None) -> list[PartitionSpec]:
        """One for each leaf."""
        arguments = self.shapes
        if any(position >= len(arguments) for position in strategy.donate):
            raise ContractError(f"donates input {max(strategy.donate)}, but has {counted(len(arguments), 'input')}.")
        if strategy.in_specs is None:
            axis = next((name for name, size in strategy.mesh.items() if size == -1), next(iter(strategy.mesh)))
            ways = mesh_shape[axis] if mesh_shape else 1
            splits = (
                self._default_split(*named, ways) for named in zip(self.inputs.paths, self.inputs.leaves, strict=True)
            )
            return [PartitionSpec() if split is None else PartitionSpec(*[None] * split, axis) for split in splits]
        if isinstance(strategy.in_specs, meshes.DerivedSpecs):
            return meshes.specs_by_leaf(strategy.in_specs.derive(arguments, mesh_shape), arguments)
        what = spec_name("in_specs", strategy)
        prefix = tuple(strategy.in_specs) if isinstance(strategy.in_specs, list) else strategy.in_specs
        if type(prefix) is not tuple and not meshes.is_spec(prefix):
            prefix = tuple(prefix) if isinstance(prefix, tuple) and len(arguments) > 1 else (prefix,)
        meshes.check_spec_names(what, prefix, list(strategy.mesh))
        if isinstance(prefix, tuple) and len(prefix) != len(arguments):
            raise ContractError(
                f"has {counted(len(prefix), 'spec')} in {what}, but make_inputs returns "
                f"{counted(len(arguments), 'input')}; give one for each."
            )
        try:
            specs = meshes.specs_by_leaf(prefix, arguments)
        except ValueError as error:
            raise ContractError(f"has {what} of another structure than its inputs: {str(error)[:200]}") from None
        for path, leaf, spec in zip(self.inputs.paths, self.inputs.leaves, specs, strict=True):
            if len(spec) > len(leaf.shape):
                raise ContractError(f"has {spec} in {what} for {path}, whose shape {leaf.shape} has too few axes.")
        return specs

    def _default_split(self, path: str, leaf: jax.ShapeDtypeStruct, ways: int) -> int | None:
        """The first axis that grows with the size: one as long as it, else one that divides, unlike `size + 1`."""
        other = self.other_shapes.get(path)
        if other is None or len(other) != len(leaf.shape):
            return leaf.shape.index(self.inputs.size) if self.inputs.size in leaf.shape else None
        growing = [axis for axis, length in enumerate(leaf.shape) if length != other[axis]]
        whole = [axis for axis in growing if leaf.shape[axis] == self.inputs.size]
        return next(iter(whole or [axis for axis in growing if leaf.shape[axis] % ways == 0]), None)


def make(workload: Workload, size: int, *, alone: bool = False) -> Made:
    """`make_inputs` is traced once. Default specs need a second size, which `alone` spares."""
    by_default = not alone and any(strategy.in_specs is None for strategy in workload.strategies.values())
    # First, since make_inputs may write a file that it then maps.
    other_shapes = _shapes_at_another_size(workload, size) if by_default else {}
    try:
        made = _traced(lambda: workload.make_inputs(size), workload.single.fn, size)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError, RuntimeError):
        # It needs values, or a mesh. An error of its own comes up again here.
        with jax.set_mesh(meshes.build_mesh(workload.single.mesh, jax.local_devices()[:1])):
            arrays = workload.make_inputs(size)
        made = _traced(lambda: arrays, workload.single.fn, size)
    return replace(made, other_shapes=other_shapes)


def _traced(make_inputs: Callable[[], object], fn: Callable[..., object], size: int) -> Made:
    trees: list[PyTreeDef] = []
    paths: list[str] = []
    host: dict[int, Any] = {}
    filled: dict[int, jax.ShapeDtypeStruct] = {}

    def traced_leaves() -> list[object]:
        arguments, traced = hide_in_models(_as_arguments(make_inputs(), fn)), []
        trees.append(jax.tree.structure(arguments))
        paths.extend(functions.leaf_names(arguments, fn))
        for position, (name, leaf) in enumerate(zip(paths, jax.tree.leaves(arguments), strict=True)):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                filled[position] = leaf
            elif isinstance(leaf, jax.core.Tracer) or type(leaf) in (bool, int, float, complex):
                traced.append(leaf)
            elif isinstance(leaf, jax.Array):
                host[position] = leaf
            elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm":
                host[position] = np.asanyarray(leaf)
            else:
                raise ContractError(f"makes the input {name} of type {type(leaf).__name__}, which is not an array.")
        return traced

    maker = jax.make_jaxpr(traced_leaves)()
    traced, given = iter(maker.out_avals), host | filled
    leaves = [_struct(given[n] if n in given else next(traced)) for n in range(len(paths))]
    return Made(Inputs(paths, leaves, size, host, frozenset(filled), maker), trees[0])


def _shapes_at_another_size(workload: Workload, size: int) -> dict[str, tuple[int, ...]]:
    """Half if it can, which costs NumPy code less. Empty if make_inputs takes neither."""
    for other in ([size // 2] if size > 1 else []) + [2 * size]:
        with contextlib.suppress(Exception, SystemExit):
            inputs = make(workload, other, alone=True).inputs
            return {path: leaf.shape for path, leaf in zip(inputs.paths, inputs.leaves, strict=True)}
    return {}


def spec_name(key: str, strategy: Strategy) -> str:
    return key.upper() if strategy.name == "jit" else f"the {key} of '{strategy.name}'"


def _struct(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = leaf.dtype if is_key(leaf.dtype) else jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
    weak = not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=weak)


def _as_arguments(made: object, fn: Callable[..., object]) -> tuple[object, ...]:
    if made is None:
        raise ContractError("has a make_inputs that returns nothing; return a tuple with one entry for each input.")
    one_named_tuple = hasattr(made, "_fields") and len(functions.parameter_names(fn)) == 1
    return tuple(made) if isinstance(made, tuple | list) and not one_named_tuple else (made,)
