"""A jitted function whose shardings follow from its arguments' shapes, which `jax.jit` must be told beforehand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from pipeline.program.meshes import replacing_mesh
from pipeline.program.program import type_of
from pipeline.runtime.executable import Arguments

Shardings = Any  # a pytree like the arguments


class JittedLayout:
    """Arguments that lie elsewhere are moved first. It has `lower` and `trace`, as `jax.jit`'s result has."""

    def __init__(self, fn: Callable[..., Any], mesh: Mesh, options: Callable[[Arguments], dict[str, Any]]) -> None:
        """`options` gives the keywords of `jax.jit`."""
        functools.update_wrapper(self, fn, updated=())
        self.mesh, self._fn, self._options = mesh, fn, options
        self._by_shapes: dict[object, tuple[Shardings, jax.stages.Wrapped]] = {}

    def __call__(self, *arguments: Any) -> Any:
        shardings, jitted = self._for(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return jitted(*arguments)
        with jax.set_mesh(self.mesh):
            return jitted(*jax.tree.map(_placed, arguments, shardings))

    def shardings(self, *arguments: Any) -> Shardings:
        """Where the arguments belong, for `jax.device_put` or an initialiser's `out_shardings`. Shapes will do."""
        return self._for(arguments)[0]

    def trace(self, *arguments: Any) -> jax.stages.Traced:
        with replacing_mesh(self.mesh.abstract_mesh):
            traced: jax.stages.Traced = self._for(arguments)[1].trace(*jax.tree.map(type_of, arguments))
        return traced

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = self.trace(*arguments).lower()
        return lowered

    def _for(self, arguments: Arguments) -> tuple[Shardings, jax.stages.Wrapped]:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *(getattr(leaf, "shape", ()) for leaf in leaves)
        if key not in self._by_shapes:
            options = self._options(arguments)
            self._by_shapes[key] = options["in_shardings"], jax.jit(self._fn, **options)
        return self._by_shapes[key]


def _placed(leaf: object, sharding: jax.sharding.NamedSharding) -> object:
    return leaf if not isinstance(leaf, jax.Array) or leaf.sharding == sharding else jax.device_put(leaf, sharding)
