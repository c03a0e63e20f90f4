"""Specs, and trees of them, as the code that the user would write."""

import ast
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from pipeline import ownership
from pipeline.findings.traffic import spelt_axes
from pipeline.hlo.signature import ShardedAxes
from pipeline.program import meshes
from pipeline.program.equations import syntax
from pipeline.runtime.executable import Executable

SpecOrAuto = jax.P | None  # None: the compiler's choice
_LONGEST_LIST = 12


def as_spec(layout: ShardedAxes) -> jax.P:
    entries = [axes[0] if len(axes) == 1 else axes or None for axes in layout]
    while entries and entries[-1] is None:
        entries.pop()
    return jax.P(*entries)


def spelt(spec: SpecOrAuto, name: str = "P") -> str:
    if spec is None:
        return "None"
    entries = [f"{name}.UNCONSTRAINED" if e is jax.P.UNCONSTRAINED else spelt_axes(meshes.axes_of(e)) for e in spec]
    while entries and entries[-1] == "None":
        entries.pop()
    return f"{name}({', '.join(entries)})"


@dataclass(frozen=True)
class _Known:
    """A tree of specs that the user's code already has a name for."""

    structure: PyTreeDef
    specs: list[str]
    name: str


class Definitions:
    """Where a strategy's specs are defined: in a module's constants, a variant or `build`, or a call of the library."""

    def __init__(self, executable: Executable, is_user_file: Callable[[str], bool]) -> None:
        self._executable, self._is_user_file = executable, is_user_file
        self._variant = executable.definition.variant

    @cached_property
    def _file(self) -> str | None:
        files = self._executable.definition.files
        if not files or not self._is_user_file(files[0]):
            return None
        return next((file for file in files if self._is_user_file(file) and _line(file, "in_specs", None)), files[0])

    @property
    def _in_constants(self) -> bool:
        return bool(self._file) and self._executable.definition.in_constants

    @property
    def _arguments(self) -> tuple[object, ...]:
        return tuple(self._executable.program.in_tree.unflatten(self._executable.inputs.leaves))

    @property
    def _results(self) -> object:
        program = self._executable.program
        return program.out_tree.unflatten([leaf.type for leaf in program.outputs])

    def line_of(self, key: str) -> str | None:
        line = self._file and _line(self._file, key, None if self._in_constants else self._variant or "")
        return ownership.place(self._file, line) if self._file and line else None

    def setting_inputs(self, specs: Sequence[SpecOrAuto]) -> list[str]:
        return [self._setting("in_specs", self.inputs(specs))]

    def setting_outputs(self, specs: Sequence[SpecOrAuto], in_specs: Sequence[SpecOrAuto] | None) -> str:
        return self._setting("out_specs", self.outputs(specs, in_specs))

    def setting_donation(self, positions: tuple[int, ...]) -> str:
        return self._setting("donate", str(positions))

    def _setting(self, key: str, value: str) -> str:
        if self._in_constants:
            return f"{key.upper()} = {value}"
        return f'"{key}": {value}' if self._file else f"{key}={value}"

    def inputs(self, specs: Sequence[SpecOrAuto], *, standalone: bool = False) -> str:
        inputs, arguments = self._executable.inputs, self._arguments
        given = self._executable.definition.in_specs if self._in_constants and not standalone else None
        known = list(_named(given, arguments, "IN_SPECS")) if isinstance(given, tuple | list) else []
        parts, start = [], 0
        for position, argument in enumerate(arguments):
            count = len(jax.tree.leaves(argument))
            name = f"inputs[{position}]"
            if self._file:
                name = f"jax.eval_shape(lambda: make_inputs({inputs.size}))[{position}]"
            elif count:
                name = inputs.paths[start].partition("[")[0].partition(".")[0].replace("inputs", name)
            parts.append(_tree(argument, [spelt(spec) for spec in specs[start : start + count]], name, known))
            start += count
        return _tuple(parts)

    def outputs(self, specs: Sequence[SpecOrAuto], in_specs: Sequence[SpecOrAuto] | None = None) -> str:
        """With `in_specs`, as they are about to be defined, it may refer to them."""
        inputs, program = self._executable.inputs, self._executable.program
        known = []
        if in_specs and self._in_constants:
            arguments = self._arguments
            for position, tree in enumerate(program.in_tree.unflatten([spelt(spec) for spec in in_specs])):
                structure = jax.tree.structure(arguments[position])
                known.append(_Known(structure, jax.tree.leaves(tree), f"IN_SPECS[{position}]"))
        call = f"lambda: fn(*make_inputs({inputs.size}))" if self._file else "fn, *inputs"
        return _tree(self._results, list(map(spelt, specs)), f"jax.eval_shape({call})", known)


class ScriptDefinitions(Definitions):
    """A script has no settings of ours, only its own `jax.jit` and `jax.device_put`, and perhaps no mesh in context."""

    def setting_inputs(self, specs: Sequence[SpecOrAuto]) -> list[str]:
        """By name, since `in_shardings` takes no keyword argument and refuses an array that is placed otherwise."""
        code, owners, old = [], self._executable.program.argument_positions, self._executable.specs
        for position in sorted({owners[n] for n, spec in enumerate(specs) if spec != old[n]}):
            shardings = [_sharding(spec) for owner, spec in zip(owners, specs, strict=True) if owner == position]
            name = self._name(position)
            own = [n for n, owner in enumerate(owners) if owner == position]
            shapes = [self._executable.inputs.leaves[n].shape for n in own]
            changed = {
                shape: spelt(specs[n], "jax.P") for n, shape in zip(own, shapes, strict=True) if specs[n] != old[n]
            }
            is_by_shape = all(
                changed.get(s) in (None, spelt(specs[n], "jax.P")) for n, s in zip(own, shapes, strict=True)
            )
            tree = _tree(self._arguments[position], shardings, name, (), "None")
            if len(own) > _LONGEST_LIST and is_by_shape:  # the others stay as they are
                code.append(f"specs = {{{', '.join(f'{shape}: {spec}' for shape, spec in changed.items())}}}")
                sharding = "jax.NamedSharding(mesh, specs[a.shape]) if a.shape in specs else a.sharding"
                tree = f"jax.tree.map(lambda a: {sharding}, {name})"
            code.append(f"{name} = jax.device_put({name}, {tree})")
        return code

    def setting_outputs(self, specs: Sequence[SpecOrAuto], in_specs: Sequence[SpecOrAuto] | None) -> str:
        results = f"jax.eval_shape({self._executable.definition.name}, ...)"
        return "out_shardings=" + _tree(self._results, list(map(_sharding, specs)), results, (), "None")

    def setting_donation(self, positions: tuple[int, ...]) -> str:
        """By name where there is one, since the positions here do not count static arguments."""
        names = tuple(map(self._name, positions))
        return f"donate_argnames={names}" if all(map(str.isidentifier, names)) else f"donate_argnums={positions}"

    def _name(self, position: int) -> str:
        """Of an argument that has leaves: its first leaf's path, less the way from the argument to that leaf."""
        path = self._executable.inputs.paths[self._executable.program.argument_positions.index(position)]
        inner, _ = jax.tree.leaves_with_path(self._arguments[position])[0]
        return path.removesuffix(jax.tree_util.keystr(inner)) or f"args[{position}]"


def _sharding(spec: SpecOrAuto) -> str:
    return "None" if spec is None else f"jax.NamedSharding(mesh, jax.{spelt(spec)})"


def _line(file: str, key: str, variant: str | None) -> int | None:
    """Of the key in that variant, else of the key anywhere if it is for `build` (""), else of the constant."""
    module = syntax(file)
    scopes = [module] if variant == "" else [value for _, value in _entries(module, variant)] if variant else []
    for name, _ in (entry for scope in scopes for entry in _entries(scope, key)):
        return name.lineno
    names = (node for statement in module.body for node in ast.walk(statement) if isinstance(node, ast.Name))
    return max((n.lineno for n in names if n.id == key.upper() and isinstance(n.ctx, ast.Store)), default=None)


def _entries(scope: ast.AST, key: str) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(scope):
        for name, value in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
            if isinstance(name, ast.Constant) and name.value == key:
                yield name, value


def _named(prefix: Any, tree: Any, name: str) -> Iterator[_Known]:
    if meshes.is_spec(prefix) or isinstance(prefix, dict) != isinstance(tree, dict):
        return
    if name != "IN_SPECS":
        yield _Known(jax.tree.structure(tree), list(map(spelt, meshes.specs_by_leaf(prefix, tree))), name)
    if type(prefix) in (dict, tuple, list) and len(prefix) == len(tree):
        for key in prefix if isinstance(prefix, dict) else range(len(prefix)):
            yield from _named(prefix[key], tree[key], f"{name}[{key!r}]")


def _tree(tree: Any, specs: list[str], name: str, known: Sequence[_Known], empty: str = "P()") -> str:
    """The shortest prefix. `name` is an expression for `tree`, for the nodes that have no literal."""
    if len(set(specs)) <= 1:
        return specs[0] if specs else empty
    structure = jax.tree.structure(tree)
    if same := next((each for each in known if each.structure == structure and each.specs == specs), None):
        return same.name
    constructor = _public_name(type(tree)) if isinstance(tree, tuple) and hasattr(tree, "_fields") else None
    if type(tree) not in (dict, tuple, list) and constructor is None:
        by_shape = dict(zip((leaf.shape for leaf in jax.tree.leaves(tree)), specs, strict=True))
        if len(specs) > _LONGEST_LIST and [by_shape[leaf.shape] for leaf in jax.tree.leaves(tree)] == specs:
            table = ", ".join(f"{shape}: {spec}" for shape, spec in by_shape.items())
            return f"jax.tree.map(lambda a: {{{table}}}[a.shape], {name})"
        return f"jax.tree.unflatten(jax.tree.structure({name}), [{', '.join(specs)}])"
    parts, start = {}, 0
    for key in sorted(tree) if isinstance(tree, dict) else range(len(tree)):
        count = len(jax.tree.leaves(tree[key]))
        parts[key] = _tree(tree[key], specs[start : start + count], f"{name}[{key!r}]", known, empty)
        start += count
    if isinstance(tree, dict):
        return f"{{{', '.join(f'{key!r}: {part}' for key, part in parts.items())}}}"
    if constructor:
        return f"{constructor}({', '.join(f'{field}={parts[n]}' for n, field in enumerate(tree._fields))})"
    return _tuple(list(parts.values())) if isinstance(tree, tuple) else f"[{', '.join(parts.values())}]"


def _tuple(parts: list[str]) -> str:
    return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"


def _public_name(kind: type) -> str | None:
    """`optax.ScaleByAdamState`."""
    package = kind.__module__.partition(".")[0]
    is_exported = getattr(sys.modules.get(package), kind.__name__, None) is kind
    return f"{package}.{kind.__name__}" if is_exported and not package.startswith("_") else None
