"""Applying a function to a run of items on one device. Random keys travel as their raw data, which NumPy can hold."""

import inspect
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

KeyTypes = tuple[Any, ...]  # for each leaf, its generator if it is a random key, else None
_KNOWN: dict[Any, tuple[Callable[[], Any], dict[Hashable, Any]]] = {}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Raw:
    """A pytree as plain arrays."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})
    keys: KeyTypes = field(metadata={"static": True})

    def restored(self) -> Any:
        leaves = [
            leaf if impl is None else jax.random.wrap_key_data(leaf, impl=impl)
            for leaf, impl in zip(self.leaves, self.keys, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)


@dataclass(frozen=True, eq=False)
class ItemFunction:
    """A user's function on one raw item, and the programs built from it, which live as long as it does."""

    reference: Callable[[], Any]  # weak, or the cache would keep alive every array that the function closes over
    programs: dict[Hashable, Any]
    structure: Any
    keys: KeyTypes

    @classmethod
    def of(cls, fn: Callable[[Any], Any], structure: Any, keys: KeyTypes) -> "ItemFunction":
        weak = weakref.WeakMethod if inspect.ismethod(fn) else weakref.ref
        try:
            reference = weak(fn, lambda dead, forget=_KNOWN.pop: forget(dead, None))  # type: ignore[misc]
            return cls(*_KNOWN.setdefault(reference, (reference, {})), structure, keys)
        except TypeError:  # it cannot be hashed or weakly referenced, and so not be recognised again
            return cls(lambda: fn, {}, structure, keys)

    def program(self, build: Callable[..., Any], *options: Hashable) -> Any:
        """`build(self, *options)`, made once."""
        key = (build, options, self.structure, self.keys)
        if key not in self.programs:
            self.programs[key] = build(self, *options)
        return self.programs[key]

    def __call__(self, item: list[jax.Array]) -> Raw:
        leaves, structure = jax.tree.flatten(self.reference()(Raw(item, self.structure, self.keys).restored()))
        raw, keys = as_raw([jnp.asarray(leaf) for leaf in leaves])
        return Raw(raw, structure, keys)


def as_raw(leaves: list[Any]) -> tuple[list[Any], KeyTypes]:
    keys = tuple(
        jax.random.key_impl(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else None for leaf in leaves
    )
    return [leaf if impl is None else jax.random.key_data(leaf) for leaf, impl in zip(leaves, keys, strict=True)], keys


def result_shapes(function: ItemFunction, items: list[Any]) -> Any:
    """The shapes and types of one item's result."""
    one = [jax.ShapeDtypeStruct(leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in items]
    return jax.eval_shape(function, one)


def over_items(function: ItemFunction, items: list[jax.Array], chunk_size: int | None = None) -> Any:
    """The stacked results, `chunk_size` items at a time."""
    count = len(items[0])
    if chunk_size == 1 or count == 1:
        return jax.lax.map(function, items)  # without vmap, a `cond` in the function runs only one branch
    if chunk_size is None or chunk_size >= count:
        return jax.vmap(function)(items)
    return jax.lax.map(function, items, batch_size=chunk_size)
