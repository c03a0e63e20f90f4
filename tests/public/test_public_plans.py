"""Programs on public libraries, unedited, planned at full size: `make scripts`."""

import pytest
from public.libraries import HERE, LARGE, maxtext_command, python_of

from support.command import sweep

GIB = 2**30
MIXTRAL = "model_name=mixtral-8x7b megablox=false ici_expert_parallelism=8"


def planned(folder, library, devices, *command):
    ran = sweep("plan", "target=h100", f"devices={devices}", "--", python_of(library), *command, cwd=folder)
    assert {point["status"] for point in ran.points()} == {"planned"}, ran
    return ran


def maxtext(folder, devices, keys):
    point = planned(folder, "maxtext", devices, *maxtext_command(folder, LARGE + keys)).point()
    assert (point["step"]["name"], point["step"]["note"]) == ("train_step", None)
    assert point["memory"]["per_device_bytes"] < point["memory"]["limit_bytes"]
    return point


def kinds_in(point):
    return {row["kind"] for row in point["traffic"] if row["sent_bytes"]}


def test_llama_7b(tmp_path):
    point = maxtext(tmp_path, 64, "model_name=llama2-7b")
    assert point["predicted"]["time_s"] == pytest.approx(0.88, rel=0.1)
    assert point["memory"]["per_device_bytes"] == pytest.approx(6.3 * GIB, rel=0.1)


def test_a_search_of_llama_7b_answers_in_maxtext_s_own_names(tmp_path):
    command = [python_of("maxtext"), *maxtext_command(tmp_path, LARGE + "model_name=llama2-7b")]
    ran = sweep("search", "target=h100", "devices=64", "search.keep=1", "--", *command, cwd=tmp_path)
    found, own = ran.point(strategy="found_1"), ran.point(strategy="script")
    assert found["predicted"]["time_s"] <= own["predicted"]["time_s"]
    assert set(found["mesh"]) <= set(own["mesh"])
    assert "['mlp']['wi_0']['kernel']" in found["layout"]["code"]
    assert {each["source"].partition("/")[0] for each in found["layout"]["constraints"]} == {"maxtext"}


def test_llama_70b(tmp_path):
    point = maxtext(tmp_path, 256, "model_name=llama2-70b")
    assert sum(leaf["bytes"] for leaf in point["inputs"]) == pytest.approx(12 * 69e9, rel=0.01)  # with Adam's state


def test_mixtral(tmp_path):
    point = maxtext(tmp_path, 256, f"{MIXTRAL} sparse_matmul=false capacity_factor=1.25")
    assert point["mesh"]["expert"] == 8


def test_sparse_mixtral(tmp_path):
    assert "ragged-all-to-all" in kinds_in(maxtext(tmp_path, 256, f"{MIXTRAL} sparse_matmul=true"))


def test_pipeline_parallelism(tmp_path):
    keys = "model_name=llama2-7b ici_pipeline_parallelism=4 num_layers_per_pipeline_stage=2 num_pipeline_microbatches=8"
    point = maxtext(tmp_path, 64, keys)
    assert any((row["kind"], row["mesh_axes"]) == ("collective-permute", ["stage"]) for row in point["traffic"])


def test_maxtext_picks_its_gpu_kernel(tmp_path):
    """That needs Triton, which this environment lacks."""
    keys = LARGE.replace("cudnn_flash_jax", "autoselected") + "model_name=llama2-7b"
    command = [python_of("maxtext"), *maxtext_command(tmp_path, keys)]
    point = sweep("plan", "target=h100", "devices=8", "--", *command, cwd=tmp_path).point()
    assert "_tokamax_gpu_flash_attention" in point["failure"]["traceback"]


def test_fdtdx(tmp_path):
    ran = planned(tmp_path, "fdtdx", "8,64", HERE / "programs/fdtdx_dipole.py", "--size", "1024")
    few, many = (ran.point(devices=count) for count in (8, 64))
    assert (few["step"]["name"], "collective-permute" in kinds_in(few)) == ("simulate", True)
    assert many["memory"]["per_device_bytes"] < few["memory"]["per_device_bytes"] < few["memory"]["limit_bytes"]


def test_brax(tmp_path):
    point = planned(tmp_path, "brax", 16, HERE / "programs/brax_ppo.py").point()
    assert (point["step"]["name"], "all-reduce" in kinds_in(point)) == ("training_epoch", True)
