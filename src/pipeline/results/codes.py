"""The codes of findings, the patterns that are none, and the kinds of collectives."""

import re
from collections.abc import Collection

from pipeline.wording import suggestion

# Those that have no price come first. A point's others are ordered by their cost.
FINDING_CODES = (
    "wrong_result",
    "replicas_differ",
    "not_finite",
    "wont_fit",
    "recompiles",
    "state_replicated",
    "parameters_replicated",
    "gathers_saved",
    "full_gather",
    "halo_exceeded",
    "needless_reshard",
    "needless_sum",
    "collective_in_loop",
    "work_replicated",
    "constant_replicated",
    "attention_scores",
    "transfer_per_call",
    "output_replicated",
    "donation_unused",
    "no_memory_saving",
)
COLLECTIVE_KINDS = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)
# Communication that people mean, as it is shown.
PATTERNS = {
    "weights_gathered": "weights gathered for use",
    "tensor_parallel": "tensor-parallel exchange",
    "embedding": "lookup in a sharded table",
    "all_pairs": "each shard meets all others",
    "gradient_sum": "gradient sum",
    "reduction": "reduction",
    "neighbours": "neighbour exchange",
    "by_hand": "written by hand",
}

_LINE = re.compile(r"(?:(?P<code>\w+)@)?(?P<source>[^@]+:[1-9]\d*)")


def is_expected(code: str, source: str | None, expected: Collection[str]) -> bool:
    return code in expected or source in expected or f"{code}@{source}" in expected


def fault_in_expectation(entry: str) -> str | None:
    """The end of a sentence about an entry of EXPECTED that is not `code`, `file.py:21` or `code@file.py:21`."""
    line = _LINE.fullmatch(entry)
    code = line["code"] if line else entry
    if code is None or code in FINDING_CODES:
        return None
    if not line and re.search(r"[:@./]|^\d+$", entry):
        return "name a line as findings do, such as 'model.py:21' or 'full_gather@model.py:21'."
    return suggestion(code, FINDING_CODES)
