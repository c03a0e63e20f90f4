"""From a call that a script made to a `Program`."""

from collections.abc import Sequence

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from pipeline.failures import NotApplicableError
from pipeline.private_jax.calls import Call
from pipeline.program import meshes
from pipeline.program.callbacks import without_effects
from pipeline.program.program import Leaf, Program, output_paths, type_of
from pipeline.program.refs import without_refs


def mesh_on(own: Mesh | None, devices: Sequence[jax.Device]) -> Mesh:
    """A step's mesh, which must have all the point's devices."""
    mesh = own or meshes.build_mesh({"x": 1}, devices[:1])
    if mesh.size != len(devices):
        raise NotApplicableError(
            f"The script's step runs on the mesh {dict(mesh.shape)}, and so on {mesh.size} of the "
            f"{len(devices)} devices; give devices={mesh.size}."
        )
    return mesh


def program_of(call: Call, held: Sequence[Sharding | None], mesh: Mesh) -> Program:
    """`held` are the shardings of its arguments."""

    def named(sharding: Sharding | None) -> NamedSharding | None:
        """Where an array lies on one device, or on the host, the compiler chooses."""
        if isinstance(sharding, NamedSharding) and sharding.mesh.size == mesh.size:
            return meshes.abstract(sharding)
        everywhere = sharding is not None and sharding.is_fully_replicated and sharding.num_devices == mesh.size
        return NamedSharding(mesh.abstract_mesh, jax.P()) if everywhere else None

    given = zip(call.names, call.jaxpr.in_avals, call.in_shardings, held, call.donated, strict=True)
    inputs = [
        Leaf(name, type_of(getattr(aval, "inner_aval", aval)), named(asked or own), donated)
        for name, aval, asked, own, donated in given
    ]
    results = call.out_tree.unflatten(range(call.out_tree.num_leaves))
    returned = zip(output_paths(results), call.jaxpr.out_avals, call.out_shardings, strict=True)
    outputs = [Leaf(path, type_of(aval), named(asked)) for path, aval, asked in returned]
    positional, keywords = call.in_tree.unflatten(range(call.in_tree.num_leaves))
    closed_over = range(len(inputs) - call.in_tree.num_leaves)
    in_tree = jax.tree.structure((*closed_over, *positional, *(keywords[name] for name in sorted(keywords))))
    trees = in_tree, jax.tree.structure(results)
    program = Program(call.jaxpr, mesh.abstract_mesh, tuple(inputs), tuple(outputs), *trees, call.compiler_options)
    return without_effects(without_refs(program))
