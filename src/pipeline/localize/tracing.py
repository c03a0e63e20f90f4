"""A strategy as one jaxpr over its whole inputs, with the user's lines."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend import core

from pipeline import private_jax
from pipeline.localize.steps import OWN_BACKWARD
from pipeline.program import meshes
from pipeline.program.replay import WRAPPERS, Value
from pipeline.program.upcast import Dtype, Widening
from pipeline.results.points import PER_SHARD_STRATEGIES
from pipeline.runtime.executable import Executable

_LOCATING = jax.make_user_context(False)  # a part of the key of JAX's caches, which hold traces without those lines


class _Widening(Widening):
    """Keeps each call as a call. The equations of a library's function have no line of the user's but the call's."""

    def equation(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        inlined = super().equation
        if eqn.primitive.name in ("jit", *WRAPPERS):
            return list(jax.jit(lambda *values: inlined(eqn, list(values)))(*inputs))
        return inlined(eqn, inputs)


def traced(program: Executable, narrow_types: Collection[Dtype]) -> core.ClosedJaxpr:
    """With `narrow_types` widened. `pmap` is traced as a `shard_map` that does not track which values vary."""
    strategy = program.strategy

    def whole(*inputs: Any) -> Any:
        placed = strategy.place(inputs, program.mesh) if strategy.place else inputs
        return strategy.fn(*(placed if type(placed) in (tuple, list) else (placed,)))

    fn: Callable[..., Any] = _Widening(narrow_types).function(whole) if narrow_types else whole
    if strategy.name in PER_SHARD_STRATEGIES:
        out_specs = jax.tree.map(lambda spec: spec or jax.P(), strategy.out_specs, is_leaf=meshes.is_spec)
        in_specs, checked = program.inputs.tree(program.specs), strategy.name == "shard_map"
        fn = jax.shard_map(fn, mesh=program.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=checked)
    structs = [
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
        for leaf, sharding in zip(program.inputs.leaves, program.shardings, strict=True)
    ]
    with program.in_mesh(), _LOCATING(True), private_jax.backward_functions_keep_their_lines(OWN_BACKWARD):
        jaxpr: core.ClosedJaxpr = jax.jit(fn).trace(*program.inputs.tree(structs)).jaxpr
    return jaxpr
