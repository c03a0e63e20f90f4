"""The text of a layout in plain JAX."""

import json
from collections.abc import Mapping, Sequence

import jax

from pipeline.findings.fixes.spelling import spelt
from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.naming import argument_names
from pipeline.results.records import Edit
from pipeline.wording import first_few, printable

_SHARDINGS = """\
def shardings(name, tree):
    spec = lambda path: specs.get(name + jax.tree_util.keystr(path), jax.P())
    return jax.tree.map_with_path(lambda path, _: jax.NamedSharding(mesh, spec(path)), tree)
"""


def returned_arguments(anatomy: Anatomy) -> list[int | None]:
    """For each part of a result that is a tuple, or else for all of it, the argument whose new value that is."""
    program = anatomy.program
    inputs, outputs = (tree.unflatten(range(tree.num_leaves)) for tree in (program.in_tree, program.out_tree))

    def argument_of(part: object) -> int | None:
        given = jax.tree.map(lambda n: anatomy.state.get(n, -1), part)
        alike = (n for n, argument in enumerate(inputs) if jax.tree.flatten(argument) == jax.tree.flatten(given))
        return next(alike, None) if jax.tree.leaves(part) else None

    return list(map(argument_of, outputs if _is_tuple(anatomy) else [outputs]))


def _is_tuple(anatomy: Anatomy) -> bool:
    tree = anatomy.program.out_tree
    return type(tree.unflatten(range(tree.num_leaves))) is tuple


def code_of(
    anatomy: Anatomy,
    lengths: Mapping[str, int],
    specs: Sequence[jax.P],
    scopes: Sequence[str | None],
    donate: Sequence[int],
    edits: Sequence[Edit],
    removed: Sequence[str],
) -> str:
    program, names = anatomy.program, argument_names(anatomy.program)
    axes = f"{tuple(lengths.values())}, {_tuple([_text(axis) for axis in lengths])}"
    lines = [
        f"mesh = jax.make_mesh({axes}, (jax.sharding.AxisType.Auto,) * {len(lengths)})",
        "specs = {  # the rest is replicated",
    ]
    for leaf, spec, scope in zip(program.inputs, specs, scopes, strict=True):
        if any(spec):
            about = ", ".join([" x ".join(map(str, leaf.type.shape)), *([printable(scope)] if scope else [])])
            lines.append(f"    {_text(leaf.path)}: {spelt(spec, 'jax.P')},  # {' '.join(about.split())}")
    given = [f"shardings({_text(name)}, {name})" if name else "None" for name in names]
    lines += ["}", "", _SHARDINGS, "options = dict(  # for the step's jax.jit; call that under jax.set_mesh(mesh)"]
    lines.append(f"    in_shardings={_tuple(given)},")
    returned = ["None" if position is None else given[position] for position in returned_arguments(anatomy)]
    if set(returned) - {"None"}:
        lines.append(f"    out_shardings={_tuple(returned) if _is_tuple(anatomy) else returned[0]},")
    lines += [f"    donate_argnums={tuple(donate)},"] * bool(donate) + [")"]
    if removed:
        lines.append(f"# Remove the program's own sharding constraints, at {first_few(removed, 12)}.")
    for edit in edits:
        lines.append(f"# {edit['source']}")
        lines += [f"#   - {line}" for line in (edit["old"] or "").split("\n")]
        lines += [f"#   + {line}" for line in edit["new"].split("\n")]
    return "\n".join(lines)


def _text(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _tuple(parts: Sequence[str]) -> str:
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
