"""A wrong halo is charged to the line that made it, and the finding says where the wrong elements lie."""

import textwrap

import numpy as np
import pytest

from pipeline.localize.forms import compared
from support.bugs import HEADER
from support.locating import finding, measured

STENCIL = HEADER + textwrap.dedent("""
    MESH = {"a": -1, "b": 2}
    IN_SPECS = (P("a", "b"),)
    make_inputs = lambda size: (np.random.default_rng(0).standard_normal((size, 16), dtype=np.float32),)

    def shift(edge, axis, by):
        n = lax.axis_size(axis)
        return lax.ppermute(edge, axis, [(i, (i + by) % n) for i in range(n)])

    def blur(u):
        above = shift(u[-1:], "a", 1)
        below = shift(u[:1], "a", -1)
        tall = jnp.concatenate([above, u, below])
        sides = tall
        wide = jnp.concatenate([shift(sides[:, -1:], "b", 1), tall, shift(sides[:, :1], "b", -1)], 1)
        return sum(wide[i : i + u.shape[0], j : j + u.shape[1]] for i in range(3) for j in range(3)) / 9

    def fn(u):
        return jax.shard_map(blur, in_specs=IN_SPECS, out_specs=IN_SPECS[0])(u)

    def reference(u):
        return sum(jnp.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) / 9
""")
OWN_CORNERS = "sides = tall", 'sides = jnp.pad(u, ((1, 1), (0, 0)), mode="wrap")'
FIRST_ROW = {"margins": [{"dim": 0, "first": 1, "last": 0}], "at_corners": False}
LAST_ROW = {"margins": [{"dim": 0, "first": 0, "last": 1}], "at_corners": False}
BOTH_ROWS = {"margins": [{"dim": 0, "first": 1, "last": 1}], "at_corners": False}
CORNERS = {"margins": [{"dim": dim, "first": 1, "last": 1} for dim in (0, 1)], "at_corners": True}


def planted(old, new):
    return STENCIL.replace(f"{old}\n", f"{new}  # fault\n")


@pytest.mark.parametrize(
    ("old", "new", "cause", "edges"),
    [
        ('shift(u[-1:], "a", 1)', 'shift(u[-1:], "a", -1)', "wrong_direction", FIRST_ROW),
        ('shift(u[:1], "a", -1)', 'shift(u[1:2], "a", -1)', "wrong_offset", LAST_ROW),
        ('shift(u[:1], "a", -1)', "u[:1]", "not_sent", LAST_ROW),
        ("[above, u, below])", "[below, u, above])", "wrong_order", BOTH_ROWS),
        ("[above, u, below])", "[above, u, above])", "misplaced", LAST_ROW),
        ("sides = tall", "sides = jnp.pad(u, ((1, 1), (0, 0)))", "misplaced", CORNERS),
        (*OWN_CORNERS, "misplaced", CORNERS),
    ],
)
def test_a_wrong_halo_has_its_line_and_its_place(old, new, cause, edges, tmp_path):
    record = measured(planted(old, new), tmp_path, devices=8, size=32)
    assert finding(record)["source_text"].endswith("# fault")
    location = record["location"]
    assert ([fault["cause"] for fault in location["faults"]], location["edges"]) == ([cause], edges)
    assert location["mended"] == (cause != "misplaced")


def test_a_long_loop_is_followed_through_its_first_iterations(tmp_path):
    looped = """
        once, whole = fn, reference
        fn = lambda u: lax.fori_loop(0, 500, lambda _, v: u + once(v) / 2, u)
        reference = lambda u: lax.fori_loop(0, 500, lambda _, v: u + whole(v) / 2, u)
    """
    record = measured(planted(*OWN_CORNERS) + textwrap.dedent(looped), tmp_path, size=16)
    assert finding(record)["source_text"].endswith("# fault")
    assert record["location"]["parting"]["iterations"] == [0]


def test_a_roll_under_vmap_needs_a_halo(tmp_path):
    body = """
        OUT_SPECS = P("x")
        fn = lambda x, w: jax.vmap(lambda column, by: jnp.roll(column, by), (1, 0), 1)(x, jnp.arange(8) % 2)  # fault
        per_shard = fn
    """
    record = measured(HEADER + textwrap.dedent(body), tmp_path, "shard_map")
    assert finding(record)["source_text"].endswith("# fault")
    assert record["location"]["edges"] == FIRST_ROW


@pytest.mark.parametrize(
    ("wrong", "edges"),
    [
        ([(7, 3), (15, 12)], LAST_ROW),
        ([(0, 0), (7, 7), (8, 15)], CORNERS),
        (
            [(0, 3), (3, 7)],
            {"margins": [{"dim": 0, "first": 1, "last": 0}, {"dim": 1, "first": 0, "last": 1}], "at_corners": False},
        ),
        ([(row, column) for row in range(16) for column in range(16)], None),
    ],
)
def test_edges_are_named_only_if_they_hold_every_wrong_element(wrong, edges):
    right, held = np.zeros((16, 16)), np.zeros((16, 16))
    held[tuple(zip(*wrong, strict=True))] = 1
    regions = [np.s_[row : row + 8, column : column + 8] for row in (0, 8) for column in (0, 8)]
    assert compared([(n, at, held[at]) for n, at in enumerate(regions)], right, 0.0)["edges"] == edges
