"""`pipeline.search`: the best layouts of a function, found in the caller's process."""

import contextlib
import functools
import html
import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from pipeline.engine.tasks import Description
from pipeline.findings import diagnose
from pipeline.frontends.functions import defined_at
from pipeline.frontends.library.calls import apart_from_caller, plan, site_for_plan
from pipeline.frontends.library.fewest import fewest
from pipeline.frontends.library.placement import MeshLike, wanted_mesh
from pipeline.frontends.library.result import Result
from pipeline.frontends.library.subject import Subject, mesh_of, with_jit_options
from pipeline.frontends.library.tasks import point_for
from pipeline.frontends.workload import contract
from pipeline.layouts.anatomy import traced
from pipeline.layouts.jitted import JittedLayout
from pipeline.layouts.layout import Layout
from pipeline.layouts.planner import Planner, Written, donated_arguments
from pipeline.layouts.searching import Found, Search
from pipeline.ownership import UsersFiles
from pipeline.program.meshes import build_mesh
from pipeline.runtime.context import Context
from pipeline.runtime.process_group import ProcessGroup
from pipeline.targets import Target


@dataclass(frozen=True, repr=False)
class LaidOut(Result):
    """The plan of a layout that was found."""

    layout: Layout

    @property
    def sentence(self) -> str:
        return self.record["layout"]["sentence"] if self.record["layout"] else ""

    @property
    def code(self) -> str:
        """The layout in plain JAX: its mesh, the arguments' specs, and the constraints that it needs."""
        return (self.record["layout"] and self.record["layout"]["code"]) or ""

    def apply(self, fn: Callable[..., Any], devices: Sequence[jax.Device] | None = None) -> JittedLayout:
        """`fn`, jitted in this layout: on the devices given, or else on those at hand, up to the count searched."""
        return self.layout.apply(fn, jax.devices()[: self.record["devices"]] if devices is None else devices)

    def __repr__(self) -> str:
        headline, *rest = super().__repr__().split("\n")
        notes = self.record["layout"]["notes"] if self.record["layout"] else []
        return "\n".join([headline, f"  {self.sentence}", *notes, *rest])


class Layouts(list[LaidOut]):
    """Best first."""

    own: Result | None = None  # the plan of the caller's own layout, if the call had one
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        lines = [f"[{rank}] {_headline(each)}\n    {each.sentence}" for rank, each in enumerate(self)]
        lines += [*([f"own {_headline(self.own)}"] if self.own else []), *self.notes]
        return "\n".join([*lines, *(["", self[0].code] if self and self[0].code else [])])

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


def search(
    fn: Callable[..., Any],
    /,
    *arguments: Any,
    devices: int | Literal["min"] | None = None,
    target: str | Target = "cpu",
    mesh: MeshLike | None = None,
    in_specs: Any = None,
    out_specs: Any = None,
    donate: int | Collection[int] | None = None,
    expected: str | Collection[str] | None = None,
    keep: int = 5,
    budget_s: float | None = None,
) -> Layouts:
    """The best ways to shard `fn` over devices that need not be here, each planned and with `.apply(fn)`.

    `mesh`, `in_specs` and `out_specs` describe the caller's own layout, which is planned as `.own`, and competes.
    If nothing fits, the one result is the nearest miss. Ctrl-C returns what has been found.
    `devices="min"` searches a few counts, each within `budget_s`, and gives the layouts for the fewest that fit.
    """
    if type(keep) is not int or keep < 1:
        raise ValueError(f"keep must be a whole number from 1 up, not {keep!r}.")
    if budget_s is not None and not (isinstance(budget_s, int | float) and 0 < budget_s <= math.inf):
        raise ValueError(f"budget_s must be a positive number of seconds, not {budget_s!r}.")
    options = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs, "expected": expected}
    if devices == "min":
        options |= {"target": target, "donate": donate, "keep": keep, "budget_s": budget_s}
        return fewest(lambda count: search(fn, *arguments, devices=count, **options), target)
    own, notes = None, []
    with apart_from_caller() as context:
        subject = Subject(fn, arguments)
        wanted = wanted_mesh(subject, mesh, context, (in_specs, out_specs))
        count = (wanted.fixed_size or jax.device_count()) if devices is None else devices
        sizes = dict.fromkeys(wanted.sizes, -1) if mesh is None and len(wanted.sizes) == 1 else wanted.sizes
        donate = _donated(subject, sizes, wanted.own) if donate is None else subject.positions(donate)
    if in_specs is not None or any(map(mesh_of, subject.leaves)):
        try:
            own = plan(fn, *arguments, devices=count, target=target, donate=donate, **options)
        except ValueError as error:
            notes.append(f"The call's own layout cannot be planned: {error}")
    with apart_from_caller():
        files = UsersFiles()
        description = Description(contract.finding_codes("EXPECTED", expected), defined_at(subject.fn, files))
        written = Written(
            functools.partial(traced, subject.fn, subject.arguments, donate), sizes, subject.inputs(), description
        )
        searching = Search(_planner(subject, written, files, target, count), keep, budget_s, tell=_tell)
        _run(searching, own)
        results = Layouts(_result(found, rank, searching, files) for rank, found in enumerate(searching.best, 1))
    results.own, results.notes = own, [*searching.notes, *notes]
    return results


def _planner(subject: Subject, written: Written, files: UsersFiles, target: str | Target, count: int) -> Planner:
    context = Context(site_for_plan(target, count), ProcessGroup(), files)
    point = replace(point_for(subject, "jit", count, 1, context), nodes=1)
    return Planner(point, context, written, functools.cache(lambda count: site_for_plan(target, count).devices))


def _donated(subject: Subject, sizes: dict[str, int], own: Mesh | None) -> tuple[int, ...]:
    """The arguments that a `jit` of the caller's donates."""
    for mesh in (build_mesh(dict.fromkeys(sizes, 1), jax.local_devices()[:1]), own):
        with contextlib.suppress(Exception):  # the trace that counts will tell
            return donated_arguments(with_jit_options(subject.trace(mesh)))
    return ()


def _run(searching: Search, own: Result | None) -> None:
    try:
        searching.run(lambda: own.record if own else None)
    except KeyboardInterrupt:
        if not searching.best:
            raise
        searching.note_interruption()


def _result(found: Found, rank: int, searching: Search, files: UsersFiles) -> LaidOut:
    record = found.recorded(rank, searching.notes, None)
    return LaidOut(diagnose(record, files.text_at), found.layout)


def _headline(result: Result) -> str:
    return repr(result).partition("\n")[0]


def _tell(news: str) -> None:
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        print(news, file=sys.stderr)
