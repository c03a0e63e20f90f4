"""A program's text. `<<kind:right|wrong|wrong>>` marks what a mutation may change, besides the collectives."""

import ast
import re
import textwrap

MARK = re.compile(r"<<(\w+):(.*?)>>")
# What each is on one device.
_ALONE = {"axis_index": "0", "axis_size": "1"}
COLLECTIVES = ("psum", "pmean", "pmax", "pmin", "all_gather", "psum_scatter", "all_to_all", "ppermute")


class Function:
    """A function's body twice: as each device runs it, and on whole arrays for the reference."""

    def __init__(self):
        self.sharded, self.whole = [], []

    def add(self, text, whole=None):
        """Without `whole`, the reference is the same text without its collectives."""
        text = _trimmed(text)
        self.sharded += text.splitlines()
        self.whole += (_without_collectives(text) if whole is None else _trimmed(whole)).splitlines()

    def defined(self, name, arguments):
        """As `name`, and as `whole_name`."""
        bodies = {name: self.sharded, f"whole_{name}": self.whole}
        return "\n".join(f"def {key}({arguments}):\n{indented(lines)}\n" for key, lines in bodies.items())


def header(mesh, dtype, fresh):
    return _trimmed(f"""
        import jax
        import jax.numpy as jnp
        import numpy as np
        from jax import lax
        from jax.sharding import PartitionSpec as P

        MESH = {mesh}
        COMPUTE, WIDE = jnp.{dtype}, jnp.float32
        FRESH = {fresh}
    """)


def mesh_argument(random):
    """The lines that make a concrete mesh, and the argument that gives it to `shard_map`. Most take the context's."""
    if random.random() < 0.8:
        return "", ""
    devices = "np.reshape(jax.devices()[: np.prod([*MESH.values()])], [*MESH.values()])"
    return f"mesh = jax.sharding.Mesh({devices}, tuple(MESH))\n", "mesh=mesh, "


def spelt(axes):
    return "None" if not axes else f'"{axes[0]}"' if len(axes) == 1 else repr(tuple(axes)).replace("'", '"')


def spec(*dims):
    return f"P({', '.join(spelt([dim] if isinstance(dim, str) else dim) for dim in dims)})"


def indented(lines):
    return textwrap.indent("\n".join(lines), "    ")


def unmarked(text):
    return MARK.sub(lambda mark: mark[2].split("|")[0], text)


def lax_name(node):
    """Of a call of `lax.NAME`."""
    called = node.func if isinstance(node, ast.Call) else None
    return called.attr if isinstance(called, ast.Attribute) and ast.unparse(called.value) == "lax" else None


def _trimmed(text):
    return textwrap.dedent(text).strip("\n").rstrip()


def _without_collectives(text):
    class Alone(ast.NodeTransformer):
        def visit_Call(self, node):
            node, name = self.generic_visit(node), lax_name(node)
            if name in _ALONE:
                return ast.parse(_ALONE[name], mode="eval").body
            return node.args[0] if name in (*COLLECTIVES, "pcast") else node

    return ast.unparse(Alone().visit(ast.parse(unmarked(text))))
