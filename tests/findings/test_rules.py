"""The table of rules, and what `diagnose` derives with it."""

import copy

import jax
import jax.numpy as jnp

import pipeline
from pipeline.findings import diagnose
from pipeline.findings.rules import RULES
from pipeline.results.codes import FINDING_CODES
from support.records import make_collective, make_record


def test_every_code_has_a_module_of_its_name():
    modules = {code: rule.detect.__module__.rpartition(".")[2] for code, rule in RULES.items()}
    assert modules == {code: code for code in FINDING_CODES}


def test_diagnose_returns_a_new_record_with_all_that_is_derived():
    gather = make_collective(kind="all-gather", result_shapes=[[1024, 64]], result_bytes=2**18, alone=True)
    record = make_record() | {"collectives": [gather | {"use": "sort", "part_of_input": 1.0}]}
    before = copy.deepcopy(record)
    diagnosed = diagnose(record, lambda _: None)
    assert record == before
    assert [finding["code"] for finding in diagnosed["findings"]] == ["full_gather"]
    assert [row["finding"] for row in diagnosed["traffic"]] == ["full_gather"]
    assert diagnosed["bandwidth"]["message_bytes"] == 2**18


def test_a_gather_names_its_dimension_and_no_mesh_axis_of_length_1():
    mesh, spec = {"stage": 1, "x": 4}, jax.P(None, ("stage", "x"))
    result = pipeline.plan(lambda x: jnp.cumsum(x, 1), jnp.ones((8, 1024)), devices=4, mesh=mesh, in_specs=(spec,))
    (finding,) = [found for found in result.findings if found["code"] == "full_gather"]
    assert 'all-gather of 32 KiB over "x": cumsum along sharded dimension 1' in finding["message"]
    assert "(x=4)" in repr(result)
    assert "stage" not in repr(result)
