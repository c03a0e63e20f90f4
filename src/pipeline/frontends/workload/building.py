"""From a user's module to a workload: through its `build`, if it has one."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from types import ModuleType

import jax
from jax.sharding import Mesh

from pipeline.failures import ContractError
from pipeline.frontends.workload.contract import Workload, mesh_of, read_names
from pipeline.program import meshes
from pipeline.results.axes import Value
from pipeline.wording import suggestion

BUILDING = "building the reference"  # the stage in which `read_workload` calls `build`, for one device
_FUNCTIONS = ("make_inputs", "fn", "reference", "per_shard", "work")
_CONSTANTS = ("in_specs", "out_specs", "donate", "tolerance", "expected", "variants", "vary_inputs")


def read_workload(
    module: ModuleType,
    arguments: Mapping[str, Value] | None = None,
    device: jax.Device | None = None,
) -> Workload:
    """As built for one device. `Workload.strategy_on` builds it again for a point's mesh."""
    names = vars(module)
    if (build := build_of(module)) is None:
        return read_names(names)
    try:
        inspect.signature(build).bind(None, **(arguments or {}))
    except TypeError as error:
        raise ContractError(f"has a `build` that cannot be called: {error}; give it as params.NAME=VALUE.") from None

    def built_on(mesh: Mesh) -> Workload:
        # A copy, since `build` may well pop from a mapping that it is given.
        return read_names(names | as_module_names(build(mesh, **deepcopy(dict(arguments or {})))))

    one_device = meshes.build_mesh(dict.fromkeys(mesh_of(names), 1), [device or jax.local_devices()[0]])
    return dataclasses.replace(built_on(one_device), rebuild=built_on)


def build_of(module: ModuleType) -> Callable[..., object] | None:
    """A module that is whole without it may have a helper called `build`: ours takes `mesh` first."""
    build = vars(module).get("build")
    if not callable(build):
        return None
    first = next(iter(inspect.signature(build).parameters), None)
    if first is None or (hasattr(module, "fn") and hasattr(module, "make_inputs") and first != "mesh"):
        return None
    found: Callable[..., object] = build
    return found


def parameters_of(module: ModuleType) -> tuple[list[str], bool]:
    """The keywords that `build` names, and whether it takes any other too."""
    if (build := build_of(module)) is None:
        return [], False
    rest = list(inspect.signature(build).parameters.values())[1:]
    named = [each.name for each in rest if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return named, any(each.kind == each.VAR_KEYWORD for each in rest)


def as_module_names(built: object) -> dict[str, object]:
    if not isinstance(built, Mapping):
        raise ContractError(f"has a `build` that returns {type(built).__name__}; return a dict such as {{'fn': ...}}.")
    for key in built:
        if str(key).upper() in ("MESH", "X64"):
            raise ContractError(f"has a `build` that returns '{key}'; define {str(key).upper()} in the module.")
        if key not in (known := (*_FUNCTIONS, *_CONSTANTS)):
            raise ContractError(f"has a `build` that returns the unknown key '{key}'; {suggestion(str(key), known)}")
    names = {key.upper() if key in _CONSTANTS else key: value for key, value in built.items()}
    if (work := built.get("work")) is not None:
        if not callable(work):
            raise ContractError(f"has `work` set to {work!r}; give a function, as in lambda size: {{'tokens': size}}.")
        names["work"] = lambda size: work(size)
    return names
