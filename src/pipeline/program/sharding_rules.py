"""What each primitive does with the dimensions of its arrays, in the manner of an einsum's letters.

A rule only steers. The compiler gives the right result under any sharding constraints, so an unknown primitive is taken
to need its arrays replicated. `Lowering.LOCAL` is the exception: it promises that sharded dimensions are independent.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pipeline.program.factors import Lowering, Shape, ShardingRule

Params = Mapping[str, Any]


def rule_for(name: str, inputs: Sequence[Shape], outputs: Sequence[Shape], params: Params) -> ShardingRule:
    rule = ShardingRule(inputs, outputs)
    if name in _RULES:
        _RULES[name](rule, params)
    elif name.startswith("scatter"):
        _scatter(rule, params, combines=name != "scatter")
    elif name.startswith("dot_product_attention"):
        _fused_attention(rule, params)
    elif "window_dimensions" in params:
        _windowed(rule, params)
    elif name.startswith("cum"):
        _along(rule, [params["axis"]])
    elif name.startswith(("reduce_", "arg")) and "axes" in params:
        _reduction(rule, params["axes"])
    elif name in _MATRIX_ROUTINES:
        _matrices(rule, Lowering.LOCAL)
    elif _is_elementwise(rule, params):
        _along(rule, [], Lowering.VIEW if name in _IDENTITIES else Lowering.FUSED)
    return rule


def _is_elementwise(rule: ShardingRule, params: Params) -> bool:
    if len(set(rule.outputs)) != 1 or any(word in key for key in params for word in _NOT_ELEMENTWISE):
        return False
    result = rule.outputs[0]
    return all(
        not shape or (len(shape) == len(result) and all(n in (1, m) for n, m in zip(shape, result, strict=True)))
        for shape in rule.inputs
    )


def _along(rule: ShardingRule, whole: Sequence[int], lowering: Lowering = Lowering.KERNEL) -> None:
    rule.lowering = lowering
    for dimension in range(len(rule.outputs[0])):
        rule.through(dimension, whole=dimension in whole)


def _shifted(rule: ShardingRule, halo: Callable[[int], int], lowering: Lowering = Lowering.FUSED) -> None:
    rule.lowering = lowering
    for dimension in range(len(rule.outputs[0])):
        rule.through(dimension, halo=halo(dimension))


def _resized(rule: ShardingRule, _: Params) -> None:
    """Slices, pads and joins: the boundaries between devices move by about what is added or taken away."""
    before, after = ([shape for shape in shapes if shape] for shapes in (rule.inputs, rule.outputs))
    _shifted(rule, lambda d: abs(max(shape[d] for shape in before) - max(shape[d] for shape in after)))


def _windowed(rule: ShardingRule, params: Params) -> None:
    _shifted(rule, lambda d: max(0, params["window_dimensions"][d] - params["window_strides"][d]), Lowering.KERNEL)


def _dynamic(rule: ShardingRule, _: Params) -> None:
    arrays = [shape for shape in (*rule.inputs, *rule.outputs) if shape]
    _along(rule, [d for d, lengths in enumerate(zip(*arrays, strict=False)) if len(set(lengths)) > 1], Lowering.FUSED)


def _moved(rule: ShardingRule, sources: Mapping[int, int], lowering: Lowering) -> None:
    """`sources` gives the operand's dimension for some of the result's. The others are new."""
    rule.lowering = lowering
    for dimension in range(len(rule.outputs[0])):
        arrays = range(len(rule.inputs)) if dimension in sources else ()
        rule.join([(a, sources[dimension]) for a in arrays if rule.inputs[a]], [(0, dimension)])


def _broadcast(rule: ShardingRule, params: Params) -> None:
    lowering = Lowering.VIEW if math.prod(rule.inputs[0]) == math.prod(rule.outputs[0]) else Lowering.FUSED
    _moved(rule, {to: at for at, to in enumerate(params["broadcast_dimensions"])}, lowering)


def _stack(rule: ShardingRule, params: Params) -> None:
    _moved(rule, {to: at for at, to in enumerate(_others(rule.outputs[0], [params["axis"]]))}, Lowering.FUSED)


def _unstack(rule: ShardingRule, params: Params) -> None:
    _reduction(rule, [params["axis"]])
    rule.lowering = Lowering.FUSED


def _leading(rule: ShardingRule, _: Params) -> None:
    _moved(rule, {d: d for d in range(max(map(len, rule.inputs), default=0))}, Lowering.FUSED)


def _reshape(rule: ShardingRule, params: Params) -> None:
    """Of dimensions that are merged or parted, the slowest carries the sharding."""
    rule.lowering = Lowering.VIEW
    before, after = rule.inputs[0], rule.outputs[0]
    starts = {math.prod(before[:d]): d for d, length in enumerate(before) if length > 1}
    for dimension, length in enumerate(after):
        source = starts.get(math.prod(after[:dimension]))
        if source is not None and length > 1 and (params.get("dimensions") is None or "new_sizes" not in params):
            even = before[source] != length
            rule.join([(0, source)], [(0, dimension)], length=math.gcd(before[source], length), even=even)


def _reduction(rule: ShardingRule, axes: Sequence[int]) -> None:
    kept = _others(rule.inputs[0], axes)
    for dimension in range(len(rule.inputs[0])):
        results = [(a, kept.index(dimension)) for a in range(len(rule.outputs))] if dimension in kept else []
        rule.join([(a, dimension) for a, shape in enumerate(rule.inputs) if shape], results)


def _dot(rule: ShardingRule, params: Params) -> None:
    summed, batch = params["dimension_numbers"]
    free = [[(side, d)] for side in (0, 1) for d in _others(rule.inputs[side], [*summed[side], *batch[side]])]
    for at, operands in enumerate([*([(0, left), (1, right)] for left, right in zip(*batch, strict=True)), *free]):
        rule.join(operands, [(0, at)])
    for left, right in zip(*summed, strict=True):
        rule.join([(0, left), (1, right)], [])
    rule.lowering, rule.flops = Lowering.CONSTRAINED, 2.0 * math.prod(factor.length for factor in rule.factors)


def _convolution(rule: ShardingRule, params: Params) -> None:
    (batch, channels, *image), (filters, depth, *window), (out_batch, out_channels, *out) = params["dimension_numbers"]
    kernel, result = rule.inputs[1], rule.outputs[0]
    features, batches = params["feature_group_count"], params["batch_group_count"]
    if batches == 1:
        rule.join([(0, batch)], [(0, out_batch)])
    if features == 1:
        rule.join([(0, channels), (1, depth)], [])
    if features == batches == 1:
        rule.join([(1, filters)], [(0, out_channels)])
    else:
        grouped = (0, channels if features > 1 else batch)
        rule.join([grouped, (1, filters)], [(0, out_channels)], length=max(features, batches), even=True)
    for at, by, to, dilation in zip(image, window, out, params["rhs_dilation"], strict=True):
        if kernel[by] > result[to]:  # a filter's gradient: two images in, a window out
            rule.join([(0, at), (1, by)], [], halo=result[to] - 1, length=kernel[by])
        else:
            length = min(result[to], rule.inputs[0][at])
            rule.join([(0, at)], [(0, to)], halo=(kernel[by] - 1) * dilation, length=length)
    rule.lowering = Lowering.CONSTRAINED
    rule.flops = 2.0 * math.prod(result) * math.prod(kernel) / kernel[filters] / math.prod(params["lhs_dilation"])


def _gather(rule: ShardingRule, params: Params) -> None:
    numbers, table = params["dimension_numbers"], rule.inputs[0]
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for at, to in enumerate(_others(rule.outputs[0], numbers.offset_dims)):
        rule.join([(1, at), *([(0, paired[at])] if at in paired else [])], [(0, to)])
    sliced = _others(table, [*numbers.collapsed_slice_dims, *paired.values()])
    for at, to in zip(sliced, numbers.offset_dims, strict=True):
        if params["slice_sizes"][at] == table[at]:
            rule.join([(0, at)], [(0, to)])
    for at in numbers.collapsed_slice_dims:  # each device looks up what it has, and the results are added
        rule.join([(0, at)], [])
    rule.lowering = Lowering.CONSTRAINED


def _scatter(rule: ShardingRule, params: Params, *, combines: bool) -> None:
    numbers, (table, _, updates) = params["dimension_numbers"], rule.inputs
    paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for at, to in enumerate(_others(updates, numbers.update_window_dims)):
        if at in paired:
            rule.join([(0, paired[at]), (1, at), (2, to)], [(0, paired[at])])
        else:
            rule.join([(1, at), (2, to)], [], whole=not combines)
    windowed = _others(table, [*numbers.inserted_window_dims, *paired.values()])
    for at, to in zip(windowed, numbers.update_window_dims, strict=True):
        rule.join([(0, at), (2, to)], [(0, at)], whole=table[at] != updates[to])
    for at in numbers.inserted_window_dims:
        rule.join([(0, at)], [(0, at)])
    rule.lowering = Lowering.CONSTRAINED


def _fused_attention(rule: ShardingRule, params: Params) -> None:
    """cuDNN's primitives, forward and backward. Only their batch and heads may be sharded."""
    heads, rows = (2, 1) if params.get("layout", 0) == 0 else (1, 2)
    query, key = rule.inputs[:2]

    def having(shapes: Sequence[Shape], at_rank: Mapping[int, int], bias: int) -> list[tuple[int, int]]:
        return [(a, at_rank[len(shape)]) for a, shape in enumerate(shapes) if len(shape) in at_rank and a != bias]

    factors: list[tuple[dict[int, int], dict[str, Any]]] = [
        ({4: 0, 3: 0}, {"even": True}),
        ({4: heads, 3: 1}, {"even": True, "length": key[heads]}),
        ({4: rows, 3: 2}, {"whole": True}),
        ({4: 3}, {"whole": True}),
    ]
    for at_rank, traits in factors:
        rule.join(having(rule.inputs, at_rank, 3), having(rule.outputs, at_rank, 3), **traits)
    rule.lowering, rule.flops = (
        Lowering.CONSTRAINED,
        (4.0 if len(rule.outputs) < 3 else 10.0) * math.prod(query) * key[rows],
    )


def _matrices(rule: ShardingRule, lowering: Lowering) -> None:
    arrays = [shape for shape in (*rule.inputs, *rule.outputs) if shape]
    for dimension in range(max(map(len, arrays), default=0) - 2):
        if len({shape[dimension : dimension + 1] for shape in arrays}) == 1:
            rule.through(dimension, even=True)
    rule.lowering, rule.flops = lowering, max((float(math.prod(shape) * shape[-1]) for shape in arrays), default=0.0)


def _top(rule: ShardingRule, params: Params) -> None:
    for dimension in _others(rule.inputs[0], [params.get("axis", -1) % len(rule.inputs[0])]):
        rule.through(dimension, even=True)
    rule.lowering = Lowering.LOCAL


def _others(shape: Shape, dimensions: Sequence[int]) -> list[int]:
    return [dimension for dimension in range(len(shape)) if dimension not in dimensions]


_IDENTITIES = {"name", "copy", "copy_p", "stop_gradient", "sharding_constraint", "reshard", "device_put", "pvary"}
_NOT_ELEMENTWISE = ("axis", "axes", "dimension", "jaxpr", "callback", "call", "target")
_MATRIX_ROUTINES = {"cholesky", "triangular_solve", "lu", "eigh", "qr", "geqrf", "householder_product", "svd"}
_RULES: dict[str, Callable[[ShardingRule, Params], None]] = {
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "broadcast_in_dim": _broadcast,
    "stack": _stack,
    "unstack": _unstack,
    "top_k": _top,
    "transpose": lambda rule, params: _moved(rule, dict(enumerate(params["permutation"])), Lowering.VIEW),
    "reduce": lambda rule, params: _reduction(rule, params["dimensions"]),
    "sort": lambda rule, params: _along(rule, [params["dimension"]]),
    "rev": lambda rule, params: _shifted(rule, lambda d: rule.outputs[0][d] * (d in params["dimensions"])),
    "custom_linear_solve": lambda rule, _: _matrices(rule, Lowering.KERNEL),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("slice", "pad", "concatenate", "split", "tile"), _resized),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), _dynamic),
    **dict.fromkeys(("iota", "bitcast_convert_type", "random_bits", "random_split", "random_wrap"), _leading),
}
