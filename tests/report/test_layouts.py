import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.report.layouts import MOST_ARRAYS, layouts, mesh_picture, picture
from support.records import make_leaf, make_record

MESH = {"data": 4, "model": 2}


def tiles(spec, mesh=MESH, shape=(1024, 1024)):
    return picture([make_leaf("w", shape, spec, mesh)], mesh).tiles


@pytest.mark.parametrize(
    "spec", [("data", "model"), ("model", "data"), (["data", "model"], None), (["model", "data"], None), (None, "data")]
)
def test_tiles_name_the_devices_that_jax_gives_them_to(spec):
    mesh = Mesh(np.array(jax.devices()[:8]).reshape(4, 2), tuple(MESH))
    sharding = NamedSharding(mesh, PartitionSpec(*(tuple(s) if isinstance(s, list) else s for s in spec)))
    height, width = sharding.shard_shape((1024, 1024))
    expected = [[[] for _ in range(1024 // width)] for _ in range(1024 // height)]
    for device, (rows, columns) in sharding.devices_indices_map((1024, 1024)).items():
        expected[(rows.start or 0) // height][(columns.start or 0) // width].append(str(device.id))
    assert tiles(spec) == [[", ".join(holders) for holders in row] for row in expected]


def test_the_mesh_is_drawn_as_jax_numbers_it():
    assert mesh_picture({"data": 2, "one": 1, "model": 3}).tiles == [["0", "1", "2"], ["3", "4", "5"]]
    assert mesh_picture({"data": 1}) is None


def test_replicas_are_summed_up():
    assert tiles(()) == [["all"]]
    assert tiles((), shape=()) == [["all"]]
    assert tiles((None, "model")) == [["0, 2…", "1, 3…"]]


def test_a_thousand_devices_need_a_few_tiles():
    grid = tiles(("data", "model"), {"data": 128, "model": 8})
    assert [grid[0], grid[-1]] == [["0", "1", "…", "7"], ["1016", "1017", "…", "1023"]]
    assert len(grid) == 4


def test_a_layout_without_a_name_claims_no_devices():
    unnamed = picture([make_leaf() | {"spec": None}], {"x": 4})
    unknown = picture([make_leaf() | {"spec": None, "shard_shape": None}], {"x": 4})
    assert unnamed.tiles == [["?"]] * 4
    assert (unknown.tiles, unknown.placement) == ([["?"]], "layout not known")


def test_many_leaves_are_grouped_and_capped_without_losing_a_kind_of_layout():
    weights = [make_leaf(f"w{index}", (512, 8 + index % 20), ()) for index in range(200)]
    point = make_record(inputs=[*weights, make_leaf("batch", (4, 1))])
    inputs = layouts([point])[0].sides[0]
    assert len(inputs.pictures) == MOST_ARRAYS
    assert "batch" in [drawn.names for drawn in inputs.pictures]
    assert inputs.left_out == 200 - 10 * (MOST_ARRAYS - 1)


def test_strategies_that_place_alike_share_the_picture_of_their_largest_point():
    (layout,) = layouts([make_record(strategy=name, devices=count) for name in "ab" for count in (2, 8)])
    assert ([point["strategy"] for point in layout.strategies], layout.where) == (
        ["a", "b"],
        "size 1,024 on 8 devices, mesh x=8",
    )


def test_unplaced_inputs_are_not_drawn_as_if_they_were_placed():
    placed, unplaced = layouts([make_record(), make_record(strategy="pmap_unplaced", memory={"unplaced_bytes": 8})])
    assert placed.sides[0].title == "Inputs"
    assert "unsharded on the first device" in unplaced.sides[0].title
