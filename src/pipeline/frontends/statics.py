"""Leaves that `jit` cannot take, such as an Equinox model's activation function, ride in the pytree's structure."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Static:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and (other.value is self.value or other.value == self.value)

    def __hash__(self) -> int:
        return hash(type(self.value))  # the value need not have one


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def hide_all(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else Static(leaf), tree)


def hide_in_models(tree: Any) -> Any:
    """As Equinox does for its modules. A Python number elsewhere stays an input."""
    model = getattr(sys.modules.get("equinox"), "Module", None)
    if model is None:
        return tree
    return jax.tree.map(
        lambda node: hide_all(node) if isinstance(node, model) else node, tree, is_leaf=lambda n: isinstance(n, model)
    )


def has_hidden(tree: Any) -> bool:
    return any(map(_is_static, jax.tree.leaves(tree, is_leaf=_is_static)))


def revealed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.value if _is_static(leaf) else leaf, tree, is_leaf=_is_static)


def taking_hidden(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def wrapped(*arguments: Any) -> Any:
        return hide_in_models(fn(*revealed(arguments)))

    return wrapped


def _is_static(node: object) -> bool:
    return isinstance(node, Static)
