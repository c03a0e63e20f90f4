"""A module with the signature of another, and zeros for its results. It compiles in no time."""

import math
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func
from jaxlib.mlir.dialects import stablehlo as hlo

_MOST_REPLICATED_ELEMENTS = 4  # a scalar or a key, which no compiler shards


def skeleton_of(module: ir.Module, *, devices: int, least_bytes: int) -> ir.Module | None:
    """None if none of its arrays is that large, or if the compiler has yet to choose how one is sharded."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    arrays = list(_signature(main))
    if not all(isinstance(kind, ir.RankedTensorType) for kind, _ in arrays):  # a token, of an ordered effect
        return None
    if not any(math.prod(kind.shape) * _itemsize(kind.element_type) > least_bytes for kind, _ in arrays):
        return None
    is_open = (math.prod(kind.shape) > _MOST_REPLICATED_ELEMENTS and not _is_sharded(text) for kind, text in arrays)
    if devices > 1 and any(is_open):
        return None
    with module.context, ir.Location.unknown():
        skeleton = ir.Module.create()
        _copy_attributes(module.operation, skeleton.operation)
        with ir.InsertionPoint(skeleton.body):
            for operation in module.body.operations:
                if operation.operation.name == "sdy.mesh":
                    operation.operation.clone()
            function: Any = func.FuncOp("main", main.type)
        _copy_attributes(main, function)
        with ir.InsertionPoint(function.add_entry_block()):
            func.return_([_zeros(kind) for kind in main.type.results])
    return skeleton


def _signature(main: Any) -> Iterator[tuple[Any, str]]:
    """Each argument's and result's type, with the text of its attributes."""
    for kinds, name in ((main.type.inputs, "arg_attrs"), (main.type.results, "res_attrs")):
        texts = list(map(str, main.attributes[name])) if name in main.attributes else [""] * len(kinds)
        yield from zip(kinds, texts, strict=True)


def _is_sharded(attributes: str) -> bool:
    return "sdy.sharding" in attributes and "?" not in attributes


def _itemsize(element: Any) -> int:
    return 2 * _itemsize(element.element_type) if isinstance(element, ir.ComplexType) else int(element.width) // 8


def _zeros(kind: Any) -> Any:
    false = hlo.constant(
        ir.DenseElementsAttr.get_splat(_scalar(ir.IntegerType.get_signless(1)), ir.BoolAttr.get(False))
    )
    return hlo.broadcast(hlo.convert(_scalar(kind.element_type), false), kind.shape)


def _scalar(element: ir.Type) -> ir.RankedTensorType:
    return ir.RankedTensorType.get([], element)


def _copy_attributes(source: Any, target: Any) -> None:
    for position in range(len(source.attributes)):
        named = source.attributes[position]
        target.attributes[named.name] = named.attr
