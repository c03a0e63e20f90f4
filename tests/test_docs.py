"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from support.command import write
from support.in_process import opened

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))


@pytest.mark.parametrize(
    ("page", "strategies"),
    [("README.md", ["jit"]), ("docs/workloads.md", ["jit", "shard_map", "pmap", "by_column", "from_host"])],
)
def test_the_example_workload_is_right(page, strategies, tmp_path):
    with opened(write(tmp_path / "my.py", code_in(page)), tmp_path / "copies") as measure:
        assert {record["status"] for record in measure(256, *strategies).values()} == {"ok"}


def test_the_answers_to_the_five_questions_hold():
    code = code_in("docs/questions.md")
    assert code.count("\nassert ") >= 5
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
