"""The workloads written after public reports: each cost is found at its line, and its printed fix removes it."""

import json
from pathlib import Path

import jax
import pytest

from support.remedies import fixed, measured

TESTS = Path(__file__).parents[1]
DIAGNOSES = json.loads((TESTS / "diagnoses" / "expected.json").read_text())
CASES = json.loads((TESTS / "cases" / "expected.json").read_text())
EFFECTS = {"no_memory_saving", "output_replicated"}
COSTLY = {
    "adam_init_whole": ("output_replicated", "split_outputs"),
    "adam_state_whole": ("state_replicated", "like_weights"),
    "debug_callback_gather": ("full_gather", "callback"),
    "donation_unused": ("donation_unused", "cast"),
    "fsdp_saved_gathers": ("gathers_saved", "checkpoint"),
    "paint_boxes": ("full_gather", "ops"),
    "recompile_each_call": ("recompiles", "jit"),
    "reshard_two_axes": ("full_gather", "stages"),
    "vjp_defensive_psum": ("needless_sum", "check_vma"),
    "vocab_topk": ("full_gather", "ops"),
    "argsort_global": ("full_gather", "whole"),
    "cumsum_split_axis": ("full_gather", "ops"),
    "fft_rows": ("full_gather", "ops"),
    "scan_grad_accum": ("collective_in_loop", "loop_per_shard"),
    "scan_split_axis": ("full_gather", "other_axis"),
    "topk_split_axis": ("full_gather", "ops"),
    "uneven_constraint": ("full_gather", "split_outputs"),
    "while_per_row": ("collective_in_loop", "loop_per_shard"),
}


def test_every_costly_report_is_tried():
    assert {name for name, case in DIAGNOSES.items() if case["truth"] == "costly"} <= set(COSTLY)


@pytest.mark.parametrize("name", COSTLY)
def test_a_cost_is_found_at_its_line_and_its_fix_removes_it(name, tmp_path):
    path = TESTS / ("diagnoses" if name in DIAGNOSES else "cases") / f"{name}.py"
    options = {"strategy": "eager"} if name == "recompile_each_call" else {}
    is_seen_in_a_call = name in ("recompile_each_call", "debug_callback_gather")
    record, (code, change) = measured(path, tmp_path / "copies", plan=not is_seen_in_a_call, **options), COSTLY[name]
    if name in CASES and CASES[name].get(jax.__version__, CASES[name]["0.12.1"])["well_behaved"]:
        assert record["findings"] == []
        return
    found = [finding for finding in record["findings"] if finding["code"] == code]
    assert {finding["code"] for finding in record["findings"]} - EFFECTS <= {code}
    assert {remedy["change"] for remedy in record["remedies"] if remedy["code"] == code} == {change}
    if name in DIAGNOSES:
        assert found[0]["source"] == f"{name}.py:{DIAGNOSES[name]['line']}"

    if change == "cast":  # the same values, before they are cast down
        path = tmp_path / "copies" / path.name
        path.write_text(path.read_text() + "def reference(state):\n    return 0.9 * state + 0.1 * jnp.tanh(state)\n")
    after = fixed(path, found, tmp_path, **options)
    assert (after["status"], after["findings"]) == ("ok", [])
    promised = next(remedy for remedy in record["remedies"] if remedy["code"] == code)
    if change in ("split_outputs", "like_weights", "stages", "whole", "other_axis"):
        assert promised["per_device_bytes"] == after["memory"]["per_device_bytes"]
        assert promised["sent_bytes"] == sum(row["sent_bytes"] for row in after["traffic"])
    if change == "checkpoint":
        assert after["memory"]["per_device_bytes"] < 0.7 * record["memory"]["per_device_bytes"]


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("fsdp_step", {"weights_gathered", "gradient_sum"}),
        ("ring_attention", {"by_hand"}),
        ("greedy_near_tie", {"by_hand", "reduction"}),
        ("plane_to_callback", {"neighbours"}),
        ("random_init_two_axes", set()),
        ("recompile_each_call", set()),
    ],
)
def test_a_well_behaved_report_has_its_patterns_and_no_finding(name, patterns, tmp_path):
    record = measured(
        TESTS / "diagnoses" / f"{name}.py", tmp_path, plan=name in ("fsdp_step", "greedy_near_tie", "ring_attention")
    )
    assert (record["findings"], record["remedies"]) == ([], [])
    assert {row["pattern"] for row in record["traffic"]} - {None} == patterns
