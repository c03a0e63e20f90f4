"""The small parsers, against independent models of what the text means."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.hlo.groups import linked_groups, parse_groups, spanned_axes
from pipeline.hlo.module import split_top_level, unquote
from pipeline.hlo.shapes import HloArray, arrays_in, tuple_elements

extents = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def joined(numbers):
    return ",".join(map(str, numbers))


def c_literal(text):
    """As XLA prints a string."""
    named = {ord('"'): '\\"', ord("'"): "\\'", ord("\\"): "\\\\", ord("\n"): "\\n", ord("\t"): "\\t"}
    return '"' + "".join(named.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in text.encode()) + '"'


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", []),
        ("{{0,1},{2,3}}", [[0, 1], [2, 3]]),
        ("{{0, 1, 2}, {3}}", [[0, 1, 2], [3]]),
        ("[2,2]<=[4]", [[0, 1], [2, 3]]),
        ("[2,4]<=[4,2]T(1,0)", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['x'=2,'y'=2] {'x'}", [[0, 2], [1, 3]]),
        ("mesh['x'=2,'y'=2] {'y','x'}", [[0, 2, 1, 3]]),
        ("mesh['x'=2] {}", [[0], [1]]),
        ("mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}", [[0, 2], [1, 3]]),
        ("mesh['x'=2,'y'=2], device_ids=(3,1,2,0) {'y'}", [[3, 1], [2, 0]]),
        ("mesh['y'=4] {'y':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['y'=4] {'y':(2)2}", [[0, 1], [2, 3]]),
        ("mesh['y'=8] {'y':(2)2}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("mesh['a, b=[c'=2,'d} {'=2] {'d} {'}", [[0, 1], [2, 3]]),
    ],
)
def test_each_form_of_replica_groups(text, groups):
    assert parse_groups(text) == groups


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ring(4)",
        "[3,3]<=[4]",
        "[2,0]<=[4]",
        "[2,2]<=[2,2]T(0,5)",
        "mesh['x'=4] {'y'}",
        "mesh['x'=4] {'x':(1)3}",
        "mesh['x'=4] {'x','x'}",
        "mesh['x'=4], device_ids=(0,1) {'x'}",
    ],
)
def test_groups_that_make_no_sense_are_unknown(text):
    assert parse_groups(text) is None


@given(st.text("{}[](),<=T'xmesh: 0123", max_size=12))
def test_damaged_groups_never_raise(damage):
    for text in (damage, f"mesh['x'=4] {{{damage}}}", f"mesh[{damage}] {{'x'}}", f"[2,2]<=[4]{damage}"):
        assert all(len(group) > 0 for group in parse_groups(text) or [])


@given(extents, st.data())
def test_all_forms_of_one_grouping_agree_and_give_its_axes(sizes, data):
    mesh = {f"a{i}": size for i, size in enumerate(sizes)}
    along = sorted(data.draw(st.sets(st.sampled_from(range(len(sizes))))))
    others = [i for i in range(len(sizes)) if i not in along]
    by_other_coordinates = {}
    for device, coordinates in enumerate(itertools.product(*map(range, sizes))):
        by_other_coordinates.setdefault(tuple(coordinates[i] for i in others), []).append(device)
    groups = list(by_other_coordinates.values())

    iota = f"[{joined(sizes)}]T({joined(others + along)})"
    for text in (
        "{" + joined(f"{{{joined(group)}}}" for group in groups) + "}",
        f"[{len(groups)},{len(groups[0])}]<={iota}",
        f"mesh[{joined(f'{name!r}={size}' for name, size in mesh.items())}] {{{joined(repr(f'a{i}') for i in along)}}}",
        f"mesh['rest'={len(groups)},'group'={len(groups[0])}], device_ids=({iota}) {{'group'}}",
    ):
        assert parse_groups(text) == groups
    assert spanned_axes(groups, mesh) == [f"a{i}" for i in along if sizes[i] > 1]


@given(st.integers(1, 3), st.integers(2, 4), st.integers(1, 3))
def test_a_sub_axis_is_a_factor_of_its_axis(before, size, after):
    whole = parse_groups(f"mesh['x'=2,'y'={before * size * after}] {{'y':({before}){size}}}")
    assert whole == parse_groups(f"mesh['x'=2,'b'={before},'s'={size},'a'={after}] {{'s'}}")


def test_devices_outside_the_mesh_have_no_axes():
    assert spanned_axes([[0, 4]], {"x": 4}) is None


@given(st.permutations(range(9)))
def test_the_groups_of_a_permutation_are_its_cycles(targets):
    cycles = set()
    for device in range(9):
        cycle = [device]
        while targets[cycle[-1]] != device:
            cycle.append(targets[cycle[-1]])
        cycles.add(tuple(sorted(cycle)))
    assert sorted(map(tuple, linked_groups([list(pair) for pair in enumerate(targets)]))) == sorted(cycles)


DTYPES = {"pred": "bool", "s8": "int8", "u16": "uint16", "bf16": "float16", "f32": "float32", "c128": "complex128"}


@given(st.lists(st.tuples(st.sampled_from(sorted(DTYPES)), st.lists(st.integers(0, 5), max_size=3)), max_size=7))
def test_arrays_are_as_large_as_numpy_makes_them(arrays):
    texts = [f"{dtype}[{joined(shape)}]{{{joined(range(len(shape)))}}}" for dtype, shape in arrays]
    nested = f"(({', '.join(texts[:2])}), token[], /*index=2*/({', '.join(texts[2:])}))"
    assert arrays_in(nested) == [
        HloArray(shape, math.prod(shape) * np.dtype(DTYPES[d]).itemsize) for d, shape in arrays
    ]
    assert tuple_elements(nested) == [f"({', '.join(texts[:2])})", "token[]", f"({', '.join(texts[2:])})"]


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ("f8e4m3fn[10]{0}", 10),
        ("f8e4m3b11fnuz[10]{0}", 10),
        ("f8e8m0fnu[10]{0}", 10),
        ("s4[11]{0}", 11),
        ("s4[11]{0:E(4)}", 6),
        ("f4e2m1fn[4,4]{1,0:E(4)S(1)}", 8),
        ("u2[8]{0:E(2)}", 2),
        ("f32[<=8,2]{1,0}", 64),
        ("f32[?,2]{1,0}", None),
        ("posit16[4]{0}", None),
    ],
)
def test_narrow_dynamic_and_unknown_types(shape, size):
    assert [array.bytes for array in arrays_in(shape)] == [size]


@given(st.lists(st.text("\",\\{}()[]'é\n a"), min_size=1, max_size=4))
def test_strings_hide_their_punctuation_and_read_back(texts):
    items = [f"key={{name={c_literal(text)}, ids=[1,2]}}" for text in texts]
    assert split_top_level(", ".join(items)) == items
    assert [unquote(c_literal(text)) for text in texts] == texts
