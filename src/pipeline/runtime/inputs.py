"""A workload's inputs at one size: their shapes and how to make them, without making them."""

import contextlib
import copy
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from pipeline.failures import ContractError
from pipeline.frontends.statics import hide_in_models
from pipeline.frontends.workload.contract import Strategy, Workload
from pipeline.program import meshes
from pipeline.program.replay import constants_in
from pipeline.wording import counted

# To tune a kernel, XLA allocates its operands in full while it compiles, which can exhaust a GPU.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


class Inputs:
    """`make_inputs` is traced once. Leaves that JAX makes stay a program until a layout is asked for."""

    def __init__(self, workload: Workload, size: int, *, alone: bool = False) -> None:
        """Default specs need a second size, which `alone` spares."""
        self.size = size
        self.structure: Any = None
        self.paths: list[str] = []
        self.host: dict[int, Any] = {}  # the leaves that the user's code built whole, by position
        self.filled: dict[int, jax.ShapeDtypeStruct] = {}
        self.whole: dict[jax.Device, Future[jax.stages.Compiled]] = {}  # `program`, compiled for one device
        by_default = not alone and any(strategy.in_specs is None for strategy in workload.strategies.values())
        # First, since make_inputs may write a file that it then maps.
        self._other_shapes = _shapes_at_another_size(workload, size) if by_default else {}
        try:
            self.program = self._trace(workload, lambda: workload.make_inputs(size))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError, RuntimeError):
            # It needs values, or a mesh. An error of its own comes up again here.
            with jax.set_mesh(meshes.build_mesh(workload.single.mesh, jax.local_devices()[:1])):
                made = workload.make_inputs(size)
            self.program = self._trace(workload, lambda: made)
        traced, given = iter(self.program.out_avals), self.host | self.filled
        self.leaves = [_struct(given[n] if n in given else next(traced)) for n in range(len(self.paths))]

    def _trace(self, workload: Workload, make: Callable[[], Any]) -> Any:
        def traced_leaves() -> list[Any]:
            flat, self.structure = jax.tree.flatten_with_path(hide_in_models(_as_arguments(make(), workload.single.fn)))
            self.paths = leaf_names([path for path, _ in flat], workload.single.fn)
            self.host, self.filled, traced = {}, {}, []
            for position, (name, (_, leaf)) in enumerate(zip(self.paths, flat, strict=True)):
                if isinstance(leaf, jax.ShapeDtypeStruct):
                    self.filled[position] = leaf
                elif isinstance(leaf, jax.core.Tracer) or type(leaf) in (bool, int, float, complex):
                    traced.append(leaf)
                elif isinstance(leaf, jax.Array):
                    self.host[position] = leaf
                elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm":
                    self.host[position] = np.asanyarray(leaf)
                else:
                    raise ContractError(f"makes the input {name} of type {type(leaf).__name__}, which is not an array.")
            return traced

        return jax.make_jaxpr(traced_leaves)()

    def tree(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        arguments: tuple[Any, ...] = self.structure.unflatten(leaves)
        return arguments

    def in_structure_of(self, other: "Inputs") -> "Inputs":
        """These values in the other's pytree, whose static parts may hold another mesh."""
        if other.structure == self.structure:
            return self
        moved = copy.copy(self)
        moved.structure = other.structure
        return moved

    @property
    def total_bytes(self) -> int:
        return sum(meshes.size_in_bytes(leaf.shape, leaf.dtype) for leaf in self.leaves)

    @property
    def host_bytes(self) -> int:
        """What every process holds whole. A memmap is on disk."""
        return sum(int(array.nbytes) for array in self._built_whole() if not isinstance(array, np.memmap))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the data that each process built for itself; of a memmap's, only a sample."""
        digest = hashlib.sha256()
        for array in self._built_whole():
            if isinstance(array, np.memmap):
                array = array.flat[:: max(1, array.size // 256)]
            digest.update(raw_bytes(to_host(array)))
        return digest.hexdigest()

    def identity(self) -> str:
        """Equal in two processes only if they make the same values."""
        return f"{self.paths} {self.leaves} {self.fingerprint} {identity_of(self.program)}"

    def _built_whole(self) -> Iterator[Any]:
        yield from self.host.values()
        yield from (constant for constant in self.program.consts if hasattr(constant, "nbytes"))

    def specs(self, strategy: Strategy, mesh_shape: Mapping[str, int] | None = None) -> list[PartitionSpec]:
        """One for each leaf."""
        arguments = self.tree(self.leaves)
        if any(position >= len(arguments) for position in strategy.donate):
            raise ContractError(f"donates input {max(strategy.donate)}, but has {counted(len(arguments), 'input')}.")
        if strategy.in_specs is None:
            axis = next((name for name, size in strategy.mesh.items() if size == -1), next(iter(strategy.mesh)))
            ways = mesh_shape[axis] if mesh_shape else 1
            splits = (self._default_split(*named, ways) for named in zip(self.paths, self.leaves, strict=True))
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
        for path, leaf, spec in zip(self.paths, self.leaves, specs, strict=True):
            if len(spec) > len(leaf.shape):
                raise ContractError(f"has {spec} in {what} for {path}, whose shape {leaf.shape} has too few axes.")
        return specs

    def _default_split(self, path: str, leaf: jax.ShapeDtypeStruct, ways: int) -> int | None:
        """The first axis that grows with the size: one as long as it, else one that divides, unlike `size + 1`."""
        other = self._other_shapes.get(path)
        if other is None or len(other) != len(leaf.shape):
            return leaf.shape.index(self.size) if self.size in leaf.shape else None
        growing = [axis for axis, length in enumerate(leaf.shape) if length != other[axis]]
        whole = [axis for axis in growing if leaf.shape[axis] == self.size]
        return next(iter(whole or [axis for axis in growing if leaf.shape[axis] % ways == 0]), None)


def _shapes_at_another_size(workload: Workload, size: int) -> dict[str, tuple[int, ...]]:
    """Half if it can, which costs NumPy code less. Empty if make_inputs takes neither."""
    for other in ([size // 2] if size > 1 else []) + [2 * size]:
        with contextlib.suppress(Exception, SystemExit):
            inputs = Inputs(workload, other, alone=True)
            return {path: leaf.shape for path, leaf in zip(inputs.paths, inputs.leaves, strict=True)}
    return {}


def identity_of(traced: jax.extend.core.ClosedJaxpr) -> str:
    """A program's text, with the values of the arrays that it names without showing them."""
    digest = hashlib.sha256(str(traced).encode())
    for constant in constants_in(traced):
        digest.update(raw_bytes(to_host(constant) if isinstance(constant, jax.Array) else np.asarray(constant)))
    return digest.hexdigest()


def spec_name(key: str, strategy: Strategy) -> str:
    return key.upper() if strategy.name == "jit" else f"the {key} of '{strategy.name}'"


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """A PRNG key comes back as its data, on further axes."""
    return np.asarray(jax.random.key_data(array) if is_key(array.dtype) else array)


def raw_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _struct(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = leaf.dtype if is_key(leaf.dtype) else jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
    weak = not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=weak)


def _parameters(fn: Callable[..., Any]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
        parameters = inspect.signature(fn).parameters.values()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return []


def _as_arguments(made: Any, fn: Callable[..., Any]) -> tuple[Any, ...]:
    if made is None:
        raise ContractError("has a make_inputs that returns nothing; return a tuple with one entry for each input.")
    one_named_tuple = hasattr(made, "_fields") and len(_parameters(fn)) == 1
    return tuple(made) if isinstance(made, tuple | list) and not one_named_tuple else (made,)


def leaf_names(paths: Sequence[Any], fn: Callable[..., Any]) -> list[str]:
    """Leaves are called what `fn` calls them, such as `params['w']`."""
    named = dict(enumerate(_parameters(fn)))
    return [named.get(first.idx, f"inputs[{first.idx}]") + jax.tree_util.keystr(tuple(rest)) for first, *rest in paths]
