"""A wrong result is charged to its line and its cause, and the printed remedy makes it right."""

import textwrap

import jax
import pytest

from support.bugs import BUGS, HEADER
from support.locating import REPORTS, TESTS, finding, measured, remedied


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_has_its_line_its_cause_and_a_remedy(name, tmp_path):
    bug = BUGS[name]
    record = measured(bug.text, tmp_path, bug.strategy)
    assert finding(record)["source_text"].endswith("# fault")
    assert [fault["cause"] for fault in record["location"]["faults"]] == [bug.cause]
    assert record["location"]["mended"]
    assert not any(edit["shared"] for edit in record["location"]["faults"][0]["edits"])
    assert measured(remedied(bug.text, record, bug.by_hand), tmp_path / "after", bug.strategy)["status"] == bug.after


@pytest.mark.parametrize(
    ("name", "line", "cause", "by_hand"),
    [
        ("diagnoses/batchnorm_padded", REPORTS["batchnorm_padded"]["line"], "mean_of_means", None),
        ("diagnoses/embed_grad_reduced", REPORTS["embed_grad_reduced"]["line"], "compiler", None),
        ("diagnoses/vjp_unsummed_weight", REPORTS["vjp_unsummed_weight"]["line"], "false_replica", None),
        ("cases/shmap_false_replica", 22, "false_replica", None),
        ("cases/shmap_mean_of_means", 20, "mean_of_means", None),
        ("cases/shmap_per_example_grad", 18, "gradient_summed", ("(w, rows)", "((lambda weights: {})(w), rows)")),
        ("cases/update_slice_clamped", 17, "compiler", None),
    ],
)
def test_a_public_report_has_its_line_its_cause_and_a_remedy(name, line, cause, by_hand, tmp_path):
    text = (TESTS / f"{name}.py").read_text()
    record = measured(text, tmp_path)
    if cause == "compiler" and record["status"] == "ok" and jax.__version_info__ >= (0, 11):
        pytest.skip("this XLA no longer has the fault")
    assert finding(record)["source"] == f"w.py:{line}"
    assert {fault["cause"] for fault in record["location"]["faults"]} == {cause}
    assert record["location"]["mended"]
    assert measured(remedied(text, record, by_hand), tmp_path / "after")["status"] == "ok"


def test_of_a_helpers_calls_the_one_at_fault_is_named(tmp_path):
    text = (TESTS / "workloads" / "numerics" / "spectral_bug.py").read_text()
    record = measured(text, tmp_path, "shard_map", size=8)
    assert "# BUG" in finding(record)["source_text"]
    assert finding(record)["remedy"] == 'part("a", "a")'
    parting = record["location"]["parting"]
    assert text.splitlines()[int(parting["source"][5:]) - 1].strip().startswith("mask = ")
    assert (parting["difference"]["differing"], parting["difference"]["devices"]) == (75, [1, 2])


def test_the_parting_tells_what_each_side_holds_and_when(tmp_path):
    record = measured(BUGS["update_past_the_end_in_a_loop"].text, tmp_path)
    parting = record["location"]["parting"]
    assert (parting["operation"], parting["iterations"]) == ("dynamic_update_slice", [2])
    assert (parting["difference"]["devices"], parting["difference"]["index"][0]) == ([3], 63)
    assert parting["difference"]["held"] != parting["difference"]["expected"]


@pytest.mark.parametrize(
    ("name", "strategy", "operation"),
    [
        ("bf16_errors", "shard_times_1p04", "mul"),
        ("bf16_errors", "zero_small", "abs"),
        ("cancelling", "forgets_a_row", "slice"),
        ("mistakes", "nan", "scatter"),
        ("mistakes", "small_column", "scatter-mul"),
        ("mistakes", "dtype", "convert_element_type"),
    ],
)
def test_a_function_that_is_wrong_on_one_device_too_is_compared_with_the_reference(name, strategy, operation, tmp_path):
    record = measured((TESTS / "workloads" / "numerics" / f"{name}.py").read_text(), tmp_path, strategy)
    assert f'"{strategy}"' in finding(record)["source_text"]
    parting = record["location"]["parting"]
    assert (parting["against"], parting["operation"], record["location"]["faults"]) == ("reference", operation, [])


def test_a_tiny_error_is_located_in_double_precision(tmp_path):
    text = (TESTS / "workloads" / "numerics" / "mean_of_exponentials.py").read_text()
    record = measured(text, tmp_path, "shard_map", size=4096)
    assert record["location"]["parting"]["operation"] == "exp"
    assert measured(remedied(text, record), tmp_path / "after", "shard_map", size=4096)["status"] == "ok"


@pytest.mark.parametrize(
    ("more", "strategy", "options", "why"),
    [
        ("reference = lambda x, w: np.asarray(x) + 1\nfn = lambda x, w: x * 2", "jit", {}, "nothing to compare"),
        (
            "fn = lambda x, w: x\nVARIANTS = {'host': {'fn': lambda x, w: np.sin(x), 'jit': False}}",
            "host",
            {},
            "raised",
        ),
        ("fn = lambda x, w: x.sum()\nper_shard = lambda x, w: x.sum()", "pmap", {"timeout_s": 0}, "time ran out"),
    ],
)
def test_when_it_cannot_tell_it_says_so_and_the_point_stays_wrong(more, strategy, options, why, tmp_path):
    record = measured(HEADER + more, tmp_path, strategy, **options)
    assert (record["status"], record["location"]["parting"], record["location"]["faults"]) == ("wrong", None, [])
    assert why in record["location"]["untold"]
    assert record["location"]["untold"] in finding(record)["message"]


def test_it_keeps_within_the_memory_that_it_has(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.localize.localizer._HOST_SHARE", 2e-6)  # room for the inputs, and little more
    record = measured(BUGS["pmap_forgets_the_mean"].text, tmp_path, "pmap")
    assert record["status"] == "wrong"
    assert "memory" in record["location"]["untold"]


def test_an_edit_that_holds_only_on_the_given_inputs_is_not_offered(tmp_path):
    # The shards are equal, so without the psum each has the maximum, by chance.
    body = """
        make_inputs = lambda size: (np.tile(np.random.default_rng(0).random((16, 8), np.float32), (4, 1)), np.ones(8))
        fn = lambda x, w: x.max(0)
        per_shard = lambda x, w: lax.psum(x.max(0), "x")
    """
    text = HEADER + textwrap.dedent(body)
    record = measured(text, tmp_path, "shard_map")
    assert [(fault["cause"], fault["instead"]) for fault in record["location"]["faults"]] == [
        ("wrong_reduction", "pmax")
    ]
    assert measured(remedied(text, record), tmp_path / "after", "shard_map")["status"] == "ok"


def test_where_no_line_is_sure_the_range_is_given(tmp_path):
    body = """
        OUT_SPECS = P("x")
        fn = lambda x, w: x @ x.T @ x

        def per_shard(x, w):
            everything = jnp.concatenate([x] * lax.axis_size("x"))  # first
            scores = x @ everything.T  # last
            return scores @ everything
    """
    text = HEADER + textwrap.dedent(body)
    location = measured(text, tmp_path, "shard_map")["location"]
    lines = [text.splitlines()[int(source[5:]) - 1].partition("# ")[2] for source in location["suspects"]]
    assert (lines, location["mended"]) == (["first", "last"], False)


def test_a_partitioning_rule_of_ones_own_is_no_fault_of_the_compiler(tmp_path):
    body = """
        from jax.experimental.custom_partitioning import custom_partitioning

        difference = lambda u: jnp.roll(u, 1, 0) - u
        partitioned = custom_partitioning(difference)
        partitioned.def_partition(
            partition=lambda mesh, given, _: (mesh, difference, given[0].sharding, (given[0].sharding,)),
            sharding_rule="i j -> i j",
        )
        fn = lambda x, w: partitioned(x)  # fault
    """
    record = measured(HEADER + textwrap.dedent(body), tmp_path)
    assert [fault["cause"] for fault in record["location"]["faults"]] == ["partitioning_rule"]
    assert finding(record)["source_text"].endswith("# fault")


@pytest.mark.parametrize(
    ("broken", "has_line"), [("fixes.CandidateFixes._proposed", True), ("localizer.gathered", False)]
)
def test_an_error_while_locating_costs_no_verdict_and_prints_nothing(broken, has_line, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(f"pipeline.localize.{broken}", lambda *_: 1 / 0)
    record = measured(BUGS["pmap_forgets_the_mean"].text, tmp_path, "pmap")
    assert (record["status"], bool(record["location"]["parting"]), capsys.readouterr().err) == ("wrong", has_line, "")


def test_slow_locating_tells_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pipeline.localize.limits._QUIET_S", 0)
    measured(BUGS["pmap_forgets_the_mean"].text, tmp_path, "pmap")
    assert "trying fixes" in capsys.readouterr().err
