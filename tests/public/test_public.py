"""Programs on public libraries, unedited, each library in an environment of its own: `make scripts`."""

import shutil

import pytest
from public.libraries import EXPERTS, HERE, MAXTEXT, maxtext_command, packages_of, python_of

from support.command import sweep


def checked(folder, library, *command, env=None, keys=()):
    ran = sweep("devices=4", *keys, "--", python_of(library), *command, cwd=folder, env=env)
    assert ran.status in (0, 1), ran
    return ran.point()


def planted(folder, library, file, old, new):
    """Variables under which a copy of the library is imported, with one fault in it."""
    shutil.copytree(packages_of(library) / library, folder / "site-packages" / library)
    path = folder / "site-packages" / file
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    return {"PYTHONPATH": str(folder / "site-packages")}


def maxtext(folder, keys, env=None):
    return checked(folder, "maxtext", *maxtext_command(folder, keys), env=env)


def files_in(point):
    return {(row["source"] or "").rpartition(":")[0] for row in point["traffic"]}


def test_maxtext_tiny(tmp_path):
    point = maxtext(tmp_path, MAXTEXT)
    assert (point["status"], point["step"]["name"], point["findings"]) == ("ok", "train_step", []), point["reason"]
    assert any(file.startswith("maxtext/layers/") for file in files_in(point))
    assert len({row["source"] for row in point["traffic"] if row["kind"] == "all-gather"}) >= 6  # not one helper's


def test_maxtext_experts(tmp_path):
    point = maxtext(tmp_path, MAXTEXT + EXPERTS)
    assert (point["status"], point["check"]["compared"]) == ("ok", ["copies", "another_mesh"]), point["reason"]


def test_maxtext_experts_that_drop_a_sum(tmp_path):
    lines = (packages_of("maxtext") / "maxtext/layers/moe.py").read_text().splitlines(keepends=True)
    assert "psum_scatter(" in lines[5792]
    rows = "(lambda x, axis, **_: jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axis) * (len(x) // jax.lax.axis_size(axis)), len(x) // jax.lax.axis_size(axis)))"  # noqa: E501
    old = "".join(lines[5780:5800])
    env = planted(
        tmp_path,
        "maxtext",
        "maxtext/layers/moe.py",
        old,
        old.replace(lines[5792], lines[5792].replace("jax.lax.psum_scatter", rows)),
    )
    point = maxtext(tmp_path, MAXTEXT + EXPERTS, env)
    assert (point["status"], point["findings"][0]["code"]) == ("wrong", "wrong_result"), point["reason"]
    file, _, line = point["findings"][0]["source"].rpartition(":")
    assert (file, abs(int(line) - 5793) <= 10) == ("maxtext/layers/moe.py", True), point["findings"][0]


def test_keras(tmp_path):
    point = checked(tmp_path, "keras", HERE / "programs/keras_gemma.py")
    assert (point["status"], point["step"]["name"]) == ("ok", "train_step"), point["reason"]
    assert any(
        "decoder_block_0" in (finding["scope"] or "")
        for finding in point["findings"]
        if finding["code"] == "full_gather"
    )


def test_keras_with_a_rule_that_matches_nothing(tmp_path):
    point = checked(tmp_path, "keras", HERE / "programs/keras_gemma.py", "--typo")
    (finding,) = [finding for finding in point["findings"] if finding["code"] == "parameters_replicated"]
    assert (point["status"], "ffw" in finding["message"]) == ("ok", True), finding["message"]


def test_fdtdx(tmp_path):
    point = checked(tmp_path, "fdtdx", HERE / "programs/fdtdx_dipole.py")
    assert (point["status"], point["step"]["name"]) == ("ok", "simulate"), point["reason"]
    assert "fdtdx/core/physics/curl.py" in files_in(point)


def test_xlb(tmp_path):
    point = checked(tmp_path, "xlb", HERE / "programs/xlb_cavity.py")
    assert (point["status"], point["check"]["compared"]) == ("ok", ["copies", "another_mesh"]), point["reason"]
    assert files_in(point) == {"xlb/distribute/distribute.py"}


@pytest.mark.parametrize(("fault", "call"), [("the wrong way", 3), ("the wrong way", 1), ("not at all", 1)])
def test_xlb_with_a_halo_sent(tmp_path, fault, call):
    """At the first call the fluid is at rest."""
    text = (packages_of("xlb") / "xlb/distribute/distribute.py").read_text()
    sent = {
        "the wrong way": text.replace("perm=rightPerm", "perm=leftPerm"),
        "not at all": text.replace("lax.ppermute(", "(lambda x, **_: x)("),
    }
    assert sent[fault] != text
    env = planted(tmp_path, "xlb", "xlb/distribute/distribute.py", text, sent[fault])
    point = checked(tmp_path, "xlb", HERE / "programs/xlb_cavity.py", env=env, keys=[f"call={call}"])
    assert point["status"] == "wrong", point["reason"]
    assert point["findings"][0]["source"].startswith("xlb/distribute/distribute.py:"), point["findings"][0]


def test_brax(tmp_path):
    point = checked(tmp_path, "brax", HERE / "programs/brax_ppo.py")
    assert (point["status"], point["step"]["name"]) == ("ok", "training_epoch"), point["reason"]


def test_brax_without_its_pmean(tmp_path):
    env = planted(
        tmp_path, "brax", "brax/training/gradients.py", "jax.lax.pmean(grad, axis_name=pmap_axis_name)", "grad"
    )
    point = checked(tmp_path, "brax", HERE / "programs/brax_ppo.py", env=env)
    assert (point["status"], point["check"]["replicas_differ"]) == ("wrong", True), point["reason"]


def test_netket(tmp_path):
    point = checked(tmp_path, "netket", HERE / "programs/netket_ising.py")
    assert (point["status"], point["check"]["precision"]) == ("ok", "float64"), point["reason"]
    assert "netket/models/rbm.py" in files_in(point)


def test_numpyro(tmp_path):
    point = checked(tmp_path, "numpyro", HERE / "programs/numpyro_chains.py")
    assert (point["step"]["name"], point["status"]) == ("_single_chain_mcmc", "unchecked"), point["reason"]
