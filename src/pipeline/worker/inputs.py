"""A workload's inputs at one size: their shapes without making them, and then the arrays, already sharded."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline import private_jax
from pipeline.wording import counted
from pipeline.worker import layout
from pipeline.worker.trouble import ContractError
from pipeline.worker.workload import Strategy, Workload

_COMPILERS = ThreadPoolExecutor(2, "inputs")
_FILL_SEED = 0
_FILLED_INTEGERS_BELOW = 100


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


class Inputs:
    """`make_inputs` is traced once. Leaves that JAX makes stay a program until a layout is asked for."""

    def __init__(self, workload: Workload, size: int) -> None:
        self.size = size
        self.structure: Any = None
        self.paths: list[str] = []
        self._host: dict[int, Any] = {}  # the leaves that the user's code built whole, by position
        try:
            self._program = self._trace(workload, lambda: workload.make_inputs(size))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError, RuntimeError):
            # It needs values, or a mesh. An error of its own comes up again here.
            with jax.set_mesh(layout.build_mesh(workload.single.mesh, jax.local_devices()[:1])):
                made = workload.make_inputs(size)
            self._program = self._trace(workload, lambda: made)
        traced = iter(self._program.out_avals)
        self.leaves = [
            _struct(self._host[position] if position in self._host else next(traced))
            for position in range(len(self.paths))
        ]

    def _trace(self, workload: Workload, make: Callable[[], Any]) -> Any:
        def traced_leaves() -> list[Any]:
            flat, self.structure = jax.tree.flatten_with_path(_as_arguments(make(), workload.single.fn))
            self.paths = _names([path for path, _ in flat], workload.single.fn)
            self._host, traced = {}, []
            for position, (name, (_, leaf)) in enumerate(zip(self.paths, flat, strict=True)):
                if isinstance(leaf, jax.ShapeDtypeStruct):
                    traced.append(_filled(leaf, position))
                elif isinstance(leaf, jax.core.Tracer) or type(leaf) in (bool, int, float, complex):
                    traced.append(leaf)
                elif isinstance(leaf, jax.Array):
                    self._host[position] = leaf
                elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm":
                    self._host[position] = np.asanyarray(leaf)
                else:
                    raise ContractError(f"makes the input {name} of type {type(leaf).__name__}, which is not an array.")
            return traced

        return jax.make_jaxpr(traced_leaves)()

    def tree(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        arguments: tuple[Any, ...] = self.structure.unflatten(leaves)
        return arguments

    @property
    def total_bytes(self) -> int:
        return sum(layout.size_in_bytes(leaf.shape, leaf.dtype) for leaf in self.leaves)

    @property
    def host_bytes(self) -> int:
        """What every process holds whole. A memmap is on disk."""
        return sum(int(array.nbytes) for array in self._built_whole() if not isinstance(array, np.memmap))

    def fingerprint(self) -> str:
        """Of the data that each process built for itself; of a memmap's, only a sample."""
        digest = hashlib.sha256()
        for array in self._built_whole():
            if isinstance(array, np.memmap):
                array = array.flat[:: max(1, array.size // 256)]
            digest.update(raw_bytes(to_host(array)))
        return digest.hexdigest()

    def _built_whole(self) -> Iterator[Any]:
        yield from self._host.values()
        yield from (constant for constant in self._program.consts if hasattr(constant, "nbytes"))

    def specs(self, strategy: Strategy) -> list[PartitionSpec]:
        """One for each leaf."""
        arguments = self.tree(self.leaves)
        if any(position >= len(arguments) for position in strategy.donate):
            raise ContractError(f"donates input {max(strategy.donate)}, but has {counted(len(arguments), 'input')}.")
        if strategy.in_specs is None:
            axis = next((name for name, size in strategy.mesh.items() if size == -1), next(iter(strategy.mesh)))
            return [
                PartitionSpec(*[None] * leaf.shape.index(self.size), axis)
                if self.size in leaf.shape
                else PartitionSpec()
                for leaf in self.leaves
            ]
        what = spec_name("in_specs", strategy)
        prefix = tuple(strategy.in_specs) if isinstance(strategy.in_specs, list) else strategy.in_specs
        if type(prefix) is not tuple and not layout.is_spec(prefix):
            prefix = tuple(prefix) if isinstance(prefix, tuple) and len(arguments) > 1 else (prefix,)
        layout.check_spec_names(what, prefix, list(strategy.mesh))
        if isinstance(prefix, tuple) and len(prefix) != len(arguments):
            raise ContractError(
                f"has {counted(len(prefix), 'spec')} in {what}, but make_inputs returns "
                f"{counted(len(arguments), 'input')}; give one for each."
            )
        try:
            specs = layout.specs_by_leaf(prefix, arguments)
        except ValueError as error:
            raise ContractError(f"has {what} of another structure than its inputs: {str(error)[:200]}") from None
        for path, leaf, spec in zip(self.paths, self.leaves, specs, strict=True):
            if len(spec) > len(leaf.shape):
                raise ContractError(f"has {spec} in {what} for {path}, whose shape {leaf.shape} has too few axes.")
        return specs

    def generator(self, shardings: Sequence[NamedSharding]) -> "Generator":
        return Generator(self._program, self._host, self.leaves, shardings)


class Generator:
    """Makes the inputs in one layout, each device its own part. It compiles in the background until it is needed."""

    def __init__(
        self, program: Any, host: dict[int, Any], leaves: Sequence[Any], shardings: Sequence[NamedSharding]
    ) -> None:
        self._host, self._leaves, self._shardings = host, leaves, shardings
        made = [sharding for position, sharding in enumerate(shardings) if position not in host]
        self._compiling: Future[jax.stages.Compiled] | None = None
        if made:
            with jax.set_mesh(cast(Mesh, made[0].mesh)):
                run = jax.extend.core.jaxpr_as_fun(program)
                traced = jax.jit(lambda: list(run()), out_shardings=made).trace()
                on_cpu = jax.default_backend() == "cpu"
                lowered = private_jax.lower_with_fused_random(traced) if on_cpu else traced.lower()
            self._compiling = _COMPILERS.submit(lowered.compile)

    @property
    def compiled(self) -> jax.stages.Compiled | None:
        return self._compiling.result() if self._compiling else None

    def __call__(self) -> list[jax.Array]:
        made = iter(self.compiled() if self.compiled else ())
        arrays: list[jax.Array] = jax.block_until_ready(
            [
                _sliced(self._host[position], leaf.dtype, sharding) if position in self._host else next(made)
                for position, (leaf, sharding) in enumerate(zip(self._leaves, self._shardings, strict=True))
            ]
        )
        return arrays


def spec_name(key: str, strategy: Strategy) -> str:
    return key.upper() if strategy.name == "jit" else f"the {key} of '{strategy.name}'"


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """A PRNG key comes back as its data, on further axes."""
    return np.asarray(jax.random.key_data(array) if is_key(array.dtype) else array)


def raw_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _sliced(array: Any, dtype: Any, sharding: NamedSharding) -> jax.Array:
    whole = to_host(array) if isinstance(array, jax.Array) else array
    stored = whole.dtype if is_key(dtype) else dtype
    # A copy, since a CPU device would otherwise share, and on donation overwrite, the user's array.
    placed = jax.make_array_from_callback(whole.shape, sharding, lambda index: np.array(whole[index], stored))
    if not is_key(dtype):
        return placed
    with jax.set_mesh(cast(Mesh, sharding.mesh)):
        keys: jax.Array = jax.random.wrap_key_data(placed, impl=jax.random.key_impl(array))
    return keys


def _struct(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = leaf.dtype if is_key(leaf.dtype) else jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
    weak = not isinstance(leaf, jax.Array) and getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=weak)


def _filled(struct: jax.ShapeDtypeStruct, position: int) -> Any:
    key = jax.random.fold_in(jax.random.key(_FILL_SEED), position)
    if is_key(struct.dtype):
        return jax.random.split(key, struct.shape)
    dtype = jax.dtypes.canonicalize_dtype(struct.dtype)
    if dtype == jnp.bool_:
        return jax.random.bernoulli(key, shape=struct.shape)
    if jnp.issubdtype(dtype, jnp.integer):
        return jax.random.randint(key, struct.shape, 0, _FILLED_INTEGERS_BELOW).astype(dtype)
    return jax.random.normal(key, struct.shape, dtype if dtype.itemsize >= 4 else jnp.float32).astype(dtype)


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


def _names(paths: Sequence[Any], fn: Callable[..., Any]) -> list[str]:
    """Leaves are called what `fn` calls them, such as `params['w']`."""
    named = dict(enumerate(_parameters(fn)))
    return [named.get(first.idx, f"inputs[{first.idx}]") + jax.tree_util.keystr(tuple(rest)) for first, *rest in paths]
