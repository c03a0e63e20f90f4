import re
import typing
from pathlib import Path

from pipeline.report.table import rows
from pipeline.results import location, records
from support.records import make_record, make_results


def test_every_field_status_and_column_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "results.md").read_text(encoding="utf-8")
    # For the evidence of locating, the manual refers to its types.
    shapes = [s for s in vars(records).values() if typing.is_typeddict(s) and s.__module__ != location.__name__]
    fields = {name for shape in shapes for name in shape.__annotations__}
    (row,) = rows(make_results([make_record()]))
    assert {*fields, *row, *typing.get_args(records.Status)} - set(re.findall(r"""[`"](\w+)[`"]""", manual)) == set()
