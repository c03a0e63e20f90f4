import contextlib
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.cli.arguments import parse_arguments
from pipeline.config import keys
from pipeline.config.quantities import LARGEST_COUNT, parse_bytes, parse_count, parse_counts
from pipeline.config.settings import check, parse_override
from pipeline.config.syntax import parse_value, split_items
from pipeline.config.yaml_files import load_mapping
from pipeline.errors import UsageError
from pipeline.results.axes import file_safe

UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
PIECES = [*"0129,.*^-+_ek[](){}:='\"\\ $é", "range(", "geom(", "choice(", "null", "Ki", "--x", "per_node"]

counts = st.integers(1, 10**6)
noise = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
texts = st.text(st.sampled_from("ab1 é,:=[]{}()'/-"), max_size=8)
values = st.recursive(texts | st.none(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8)


@pytest.mark.parametrize(
    ("text", "count"),
    {
        "1e6": 10**6,
        "1E+06": 10**6,
        "1_000_000": 10**6,
        "1M": 10**6,
        "2**20": 2**20,
        "3 * 2**10": 3072,
        "64k": 64_000,
        "64K": 64_000,
        "64Ki": 65_536,
        "1.5k": 1500,
        "4.0": 4,
        "010": 10,
        "9007199254740993": 2**53 + 1,
    }.items(),
)
def test_a_count_means_what_it_looks_like(text, count):
    assert parse_counts(text) == [count]


@pytest.mark.parametrize(
    ("text", "problem"),
    {
        "1.5": "not a positive whole number",
        "0": "not a positive whole number",
        "-1": "not a positive whole number",
        "1,0,2": "holds 0, which",
        "nan": "not a number",
        "2^20": "not a number",
        "64kB": "not a number",
        "1e400": "too large",
        "1,000,000": "comma inside a number",
        "[1,024]": "comma inside a number",
        "65,536": "write 65_536 or [65,536]",
        "10.000": "write 10_000",
        "[1 2]": "needs commas",
        "[1,2": "bracket",
        "1-4": "write range(1,5)",
        "range(5)": "range(start, stop)",
        "range(0,5)": "includes 0",
        "range(4,2)": "no values",
        "range(1,5,0)": "step other than 0",
        "range(1,1e9)": "above the limit of 100,000",
        "geom(1,8,1)": "factor",
        "interval(1,4)": "not a known range",
    }.items(),
)
def test_what_is_no_count_or_could_be_two_is_refused(text, problem):
    with pytest.raises(ValueError, match=re.escape(problem)):
        parse_counts(text)


def test_three_digits_after_a_comma_are_usually_a_second_value():
    assert parse_counts("128,256") == [128, 256]
    assert parse_counts("[65,536]") == [65, 536]


@given(st.integers(1, LARGEST_COUNT))
def test_a_count_is_exact(count):
    assert [parse_count(form) for form in (count, str(count), f"{count:_}", f"{count}e0")] == [count] * 4


@given(counts, st.sampled_from(sorted(UNITS)), st.sampled_from([str, str.lower, str.upper]))
def test_a_suffix_multiplies(count, unit, case):
    assert parse_count(f"{count}{case(unit)}") == parse_bytes(f"{count} {case(unit)}B") == count * UNITS[unit]


@given(st.lists(counts, min_size=1), st.sampled_from(["[{}]", "({})", "'[{}]'", "choice({})", "{},"]), st.booleans())
def test_a_list_keeps_its_order_and_holds_each_value_once(numbers, form, spaced):
    text = form.format((", " if spaced else ",").join(map(str, numbers)))
    assert parse_counts(text) == parse_counts(numbers) == list(dict.fromkeys(numbers))


@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 9))
def test_a_range_is_pythons(start, length, step):
    stop = start + length
    assert parse_counts(f"range({start},{stop},{step})") == list(range(start, stop, step))
    assert parse_counts(f"range({stop}, {start}, -{step})") == list(range(stop, start, -step))
    assert parse_counts(yaml.safe_load(f"[range({start}, {stop}), 999]")) == [*range(start, stop), 999]


@given(st.integers(1, 1000), st.integers(2, 10), st.integers(0, 10))
def test_a_geometric_range_includes_its_last_value(first, factor, steps):
    expected = [first * factor**step for step in range(steps + 1)]
    assert parse_counts(f"geom({first},{expected[-1]},{factor})") == expected
    assert parse_counts(f"geom({first},{expected[-1] * factor - 1},{factor})") == expected


@settings(max_examples=500)
@given(noise)
def test_any_text_gives_valid_counts_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert all(type(count) is int and 1 <= count <= LARGEST_COUNT for count in parse_counts(text))


@given(values)
def test_a_quoted_value_comes_back_as_it_was(value):
    assert parse_value(json.dumps(value, ensure_ascii=False)) == value


@given(st.lists(texts))
def test_quotes_keep_an_item_whole(items):
    assert split_items(",".join(f'"{item}"' for item in items)) == items


@settings(max_examples=500)
@given(st.sampled_from([*keys.READERS, "xla_flags.a", "cluster.env.A"]), noise)
def test_any_value_is_taken_or_refused_by_a_sentence_about_its_key(key, text):
    sentence = f"{key} was taken."
    try:
        for setting in parse_override(f"{key}={text}"):
            check(setting)
    except UsageError as error:
        sentence = str(error)
    assert sentence.endswith((".", "?"))
    assert key.partition(".")[0] in sentence


@given(
    st.lists(st.sampled_from(["run", "status", "-m", "--cfg", "job", "-cd", ".", "a=", "=", ",", "[", "]", "~", ""]))
)
def test_any_command_line_is_sorted_or_refused(words):
    with contextlib.suppress(UsageError):
        arguments = parse_arguments(words)
        assert arguments.verb in ("run", "status")
        assert not (arguments.verb == "run" and arguments.folders)


@given(st.from_regex(r"[-+]?[0-9][0-9_:.ex]{0,8}[0-9]|on|off|yes|no|2020-01-01", fullmatch=True))
def test_yaml_changes_no_value_in_reading_it(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"{text}: {text}")
    assert {key: str(value) for key, value in load_mapping(tmp_path / "a.yaml").items()} == {text: text}


@given(st.lists(st.text(max_size=50), min_size=2, max_size=2, unique=True))
def test_different_names_give_different_safe_file_names(names):
    first, second = map(file_safe, names)
    assert first != second
    assert re.fullmatch(r"[a-z0-9_-]*", first)
