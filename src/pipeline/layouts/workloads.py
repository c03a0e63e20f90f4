"""What `layouts.py` calls: a workload that is another's function in the layouts found."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from pipeline import resources
from pipeline.frontends.workload.building import as_module_names, build_of
from pipeline.frontends.workload.contract import mesh_of, read_names
from pipeline.frontends.workload.source import import_beside
from pipeline.layouts.anatomy import Traces
from pipeline.layouts.layout import Layout
from pipeline.program.meshes import build_mesh

_KEPT = ("make_inputs", "fn", "reference", "work", "IN_SPECS", "OUT_SPECS", "DONATE", "TOLERANCE", "EXPECTED")


def with_layouts(workload: str, layouts: Mapping[str, Layout], /, **params: Any) -> Callable[..., dict[str, Any]]:
    """A `build` that offers the workload, a file or a built-in's name, with the layouts as its only variants.

    `params` are defaults for the workload's own `build`.
    """
    module = import_beside(Path(workload) if workload.endswith(".py") else resources.JOBS / f"{workload}.py")
    own_build, own_axes = build_of(module), tuple(mesh_of(vars(module)))
    builds: Callable[..., object] = own_build or (lambda mesh: {})

    def build(mesh: Mesh, **given: Any) -> dict[str, Any]:
        def names_on(mesh: Mesh) -> dict[str, Any]:
            names = vars(module) | as_module_names(builds(mesh, **copy.deepcopy(params | given)))
            return {name: names[name] for name in _KEPT if name in names}

        alone = names_on(build_mesh(dict.fromkeys(own_axes, 1), jax.local_devices()[:1]))
        own = names_on(mesh) if mesh.axis_names == own_axes and mesh.size > 1 else alone
        traces = {False: Traces(alone["fn"]), True: Traces(own["fn"])}
        variants = {name: each.variant(traces[each.own_mesh == each.mesh]) for name, each in layouts.items()}
        work = read_names(own).single.work  # the module may use that name for something else
        return {name.lower(): value for name, value in own.items()} | {"work": work, "variants": variants}

    build.__signature__ = inspect.signature(functools.partial(builds, **params))  # type: ignore[attr-defined]
    return build
