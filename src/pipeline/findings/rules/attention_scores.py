"""Attention keeps its scores in memory, which a fused kernel never does."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, advised, subject, waste_of
from pipeline.hlo.shapes import arrays_in
from pipeline.results.origins import lines_of
from pipeline.results.records import Record, Waste

if TYPE_CHECKING:
    from pipeline.findings.reading import Reading
    from pipeline.program.graph import Graph, Node

_LEAST_SHARE, _LEAST_BYTES = 0.2, 2**26  # of a device's memory
_ADVICE = (
    'On a GPU, `jax.nn.dot_product_attention(q, k, v, implementation="cudnn")` computes it block by block, for '
    "bfloat16 or float16. Your library may have a setting for that."
)


def detect(record: Record) -> Iterator[Diagnosis]:
    for waste in waste_of("attention_scores", record):
        if (cost := costs.of_memory(round(waste["amount"]), record))["share"] >= _LEAST_SHARE:
            what = (
                f"{subject(record, waste['source'])} holds attention's scores in memory, {waste['what']}, which grow "
                "with the square of the sequence's length."
            )
            yield advised("attention_scores", waste["source"], what, {}, _ADVICE, record, cost)


def measure(reading: "Reading") -> Iterator[Waste]:
    if sum(each.bytes for each in reading.temporaries) < _LEAST_BYTES or (graph := reading.graph) is None:
        return
    scores = {}
    for lines, keys, depth in _attentions(graph):
        for each in reading.temporaries:
            last = [length for array in arrays_in(each.shape) for length in (array.dimensions or [])[-2:]]
            if keys in last and len(last) == 2 and min(last) > depth and lines.intersection(lines_of(each.origin)):
                scores[id(each)] = each
    if (amount := sum(each.bytes for each in scores.values())) >= _LEAST_BYTES:
        largest = max(scores.values(), key=lambda each: each.bytes)
        yield Waste(code="attention_scores", **largest.origin, what=largest.shape, amount=amount, total=amount)


def _attentions(graph: "Graph") -> Iterator[tuple[set[str | None], int, int]]:
    """A matmul, a softmax of its result, and a matmul of that: their lines, and the lengths that the two sum over."""
    from pipeline.program.flow import Flow

    flow, nodes = Flow(graph), [node for node in graph.walk() if not node.origin.in_backward_pass]
    products = {operand: node for node in nodes if node.name == "dot_general" for operand in node.operands}
    for power in (node for node in nodes if node.name in ("exp", "exp2") and len(node.results[0].shape) > 1):
        size = math.prod(power.results[0].shape)

        def keeps_size(node: "Node", size: int = size) -> bool:
            is_alike = all(math.prod(each.shape) == size for each in node.results)
            return is_alike and node.name != "dot_general" and not node.origin.in_backward_pass and not node.bodies

        before, after = flow.upstream(power.operands, keeps_size), flow.downstream(power.results, keeps_size)
        between = [maker for each in before | after if math.prod(each.shape) == size and (maker := flow.maker(each))]
        first = next((maker for maker in between if maker.name == "dot_general"), None)
        second = next((products[each] for each in after if each in products), None)
        if first and second:
            yield (
                {node.origin.source for node in (*between, second) if not node.bodies},
                _summed(second),
                _summed(first),
            )


def _summed(matmul: "Node") -> int:
    return math.prod(matmul.operands[0].shape[axis] for axis in matmul.eqn.params["dimension_numbers"][0][0])
