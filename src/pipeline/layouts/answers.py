"""A found layout as code, with the constraints that it needs, and what that code is planned at."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax

from pipeline.layouts.code import code_of, returned_arguments
from pipeline.layouts.layout import Layout
from pipeline.layouts.pasting import Pasting, edits_for
from pipeline.layouts.planner import Planned, Planner
from pipeline.program.constrain import Constraint
from pipeline.program.equations import SourceSpan
from pipeline.program.meshes import abstract_mesh
from pipeline.results.records import Edit, Record, fits, needed_bytes, sent_bytes
from pipeline.wording import format_bytes, format_seconds

_Constraints = dict[SourceSpan, jax.P]
_SLOWER, _LARGER = 1.02, 1.1  # than which a form of a layout counts as the same
_MOST_PRUNED = 6  # constraints, each of which takes a compile
_APPLY = 'LAYOUTS["found_1"].apply(fn) of layouts.py, or the result\'s apply(fn),'


@dataclass(frozen=True)
class Answer:
    code: str
    edits: list[Edit]


class Answers:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._pasting_of = functools.cache(lambda anatomy: Pasting(anatomy, planner.context.is_user_file))

    def untried(self, layout: Layout, record: Record) -> Answer:
        return self._answer(layout, record, self._constraints(layout, record), "This form of it was not compiled.")

    def tried(
        self,
        layout: Layout,
        record: Record,
        in_lanes: Callable[[list[Callable[[], Planned]]], list[Planned]],
        *,
        prunes: bool,
    ) -> Answer:
        """`in_lanes` runs up to two plans at once. Only a program that compiles quickly `prunes` its constraints."""

        def planned(*forms: _Constraints) -> list[Record]:
            return [each.record for each in in_lanes([functools.partial(self._plan, layout, record, f) for f in forms])]

        needed, pasted = self._constraints(layout, record), record
        if layout.as_written is None:
            pasted, *bare = planned(needed, *([{}] if needed and prunes else []))
            if bare and _is_as_good(bare[0], pasted):
                needed, pasted = {}, bare[0]
            fullest = pasted
            for span in list(needed) if prunes and 1 < len(needed) <= _MOST_PRUNED else ():
                fewer = {other: spec for other, spec in needed.items() if other != span}
                if fewer and _is_as_good(trial := planned(fewer)[0], fullest):
                    needed, pasted = fewer, trial
        if pasted["status"] != "planned":
            return self._answer(layout, record, needed, f"This form of it does not compile, but {_APPLY} does.")
        remark = f"As pasted: {_figures(pasted)}."
        if not _is_as_good(pasted, record):
            remark += f" {_APPLY} does better."
        return self._answer(layout, record, needed, remark)

    def _constraints(self, layout: Layout, record: Record) -> _Constraints:
        if layout.inputs_only or layout.as_written is not None:
            return {}
        anatomy = self._planner.anatomy_of(layout, mesh := abstract_mesh(record["mesh"] or {}))
        return self._pasting_of(anatomy).constraints(layout.specs(anatomy, mesh))

    def _plan(self, layout: Layout, record: Record, constraints: _Constraints) -> Planned:
        anatomy = self._planner.anatomy_of(layout, mesh := abstract_mesh(record["mesh"] or {}))
        specs, owners = layout.input_specs(anatomy, mesh), anatomy.program.argument_positions
        arguments = returned_arguments(anatomy)
        returned = {n: given for n, given in anatomy.state.items() if owners[given] in arguments}
        outputs = [specs[returned[n]] if n in returned else None for n in range(len(anatomy.program.outputs))]
        program = functools.partial(self._pasting_of(anatomy).program, mesh, Constraint(specs, outputs), constraints)
        return self._planner.plan(layout, record["devices"], program)

    def _answer(self, layout: Layout, record: Record, constraints: _Constraints, remark: str) -> Answer:
        lengths, edits = record["mesh"] or {}, edits_for(constraints)
        anatomy = self._planner.anatomy_of(layout, mesh := abstract_mesh(lengths))
        removed = self._pasting_of(anatomy).own_constraints if layout.as_written is None else []
        scopes = [leaf["scope"] for leaf in record["inputs"] or []]
        code = code_of(anatomy, lengths, layout.input_specs(anatomy, mesh), scopes, layout.donate, edits, removed)
        return Answer(f"# {remark}\n{code}", edits)


def _is_as_good(one: Record, other: Record) -> bool:
    if one["status"] != "planned" or other["status"] != "planned":
        return one["status"] == "planned"
    ours, theirs = (
        each["predicted"]["time_s"] if each["predicted"] else sent_bytes(each) or 0 for each in (one, other)
    )
    has_room = (needed_bytes(one) or 0) <= _LARGER * (needed_bytes(other) or 0)
    return ours <= _SLOWER * theirs and has_room and (fits(one) is not False or fits(other) is False)


def _figures(record: Record) -> str:
    time = f"{format_seconds(record['predicted']['time_s'])} predicted, " if record["predicted"] else ""
    return f"{time}{format_bytes(needed_bytes(record) or 0)} a device{', which does not fit' * (fits(record) is False)}"
