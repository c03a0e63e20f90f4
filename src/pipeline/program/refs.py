"""A program that updates `jax.Ref`s, as one that takes their values and also returns their last ones."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array

from pipeline.program.program import Leaf, Program, type_of
from pipeline.program.replay import Replay, bind


def without_refs(program: Program) -> Program:
    """Its inputs have the types of the values already. One that it closes over starts from its present value."""
    taken = {n for n, aval in enumerate(program.jaxpr.in_avals) if isinstance(aval, jax.ref.AbstractRef)}
    closed = {id(const): const[...] for const in program.jaxpr.consts if isinstance(const, jax.Ref)}
    if not taken and not closed:
        return program

    def run(*inputs: Array) -> list[Array]:
        values: list[Any] = [jax.new_ref(x) if n in taken else x for n, x in enumerate(inputs)]
        own = {key: jax.new_ref(value) for key, value in closed.items()}
        results = _WithOwnRefs(own).jaxpr(program.jaxpr, values)
        return [*results, *map(jax.freeze, [*(values[n] for n in sorted(taken)), *own.values()])]

    finals = [replace(program.inputs[n], path=f"{program.inputs[n].path}[...]", donated=False) for n in sorted(taken)]
    finals += [Leaf(f"refs[{n}][...]", type_of(value)) for n, value in enumerate(closed.values())]
    out_tree = jax.tree_util.treedef_tuple([program.out_tree, jax.tree.structure([0] * len(finals))])
    return replace(program, outputs=(*program.outputs, *finals), out_tree=out_tree).computing(run)


class _WithOwnRefs(Replay):
    def __init__(self, refs: dict[int, Any]) -> None:
        self._refs = refs

    def constant(self, value: Array) -> Array:
        own: Array = self._refs.get(id(value), value)
        return own

    def equation(self, eqn: Any, inputs: list[Array]) -> list[Array]:
        return bind(eqn, inputs)
