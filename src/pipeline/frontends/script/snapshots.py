"""A call's arguments, copied to the host before the call can donate them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pipeline.failures import PointError
from pipeline.program.dtypes import is_key
from pipeline.program.program import Leaf, type_of
from pipeline.runtime.inputs import Inputs
from pipeline.runtime.outputs import Array, Bounds, bounds_of, raw_bytes, to_host
from pipeline.runtime.process_group import ProcessGroup


@dataclass(frozen=True)
class Snapshot:
    """What this process holds of one argument: each distinct region once."""

    shape: tuple[int, ...]
    regions: dict[Bounds, Array]
    key_impl: Any = None  # if it holds the data of PRNG keys

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(next(iter(self.regions.values())))

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        """A shard that it holds."""
        return self.regions[bounds_of(index, self.shape)]

    def whole(self) -> Array:
        """If it has every region."""
        first = next(iter(self.regions.values()))
        if len(self.regions) == 1:
            return first
        whole = np.empty((*self.shape, *first.shape[len(self.shape) :]), first.dtype)
        for bounds, data in self.regions.items():
            whole[tuple(slice(*bound) for bound in bounds)] = data
        return whole


def snapshot(argument: Any) -> Snapshot:
    array = argument[...] if isinstance(argument, jax.Ref) else argument
    if not isinstance(array, jax.Array):
        data = np.array(array, type_of(array).dtype)
        return Snapshot(data.shape, {tuple((0, length) for length in data.shape): data})
    shards = {bounds_of(shard.index, array.shape): shard for shard in reversed(array.addressable_shards)}
    regions = {bounds: np.array(to_host(shard.data)) for bounds, shard in shards.items()}
    return Snapshot(array.shape, regions, jax.random.key_impl(array) if is_key(array.dtype) else None)


def as_inputs(leaves: Sequence[Leaf], snapshots: Sequence[Snapshot], ranks: ProcessGroup, *, gather: bool) -> Inputs:
    """With `gather`, rank 0 gets every array whole, for the reference. Each rank keeps its own shards."""
    digests = ranks.gather(
        [{b: hashlib.sha256(raw_bytes(x)).digest() for b, x in s.regions.items()} for s in snapshots]
        if ranks.size > 1
        else []
    )
    if path := ranks.broadcast(_differing(leaves, digests) if ranks.size > 1 else None):
        raise PointError(f"The processes give the step different values for {path}, which it takes to be replicated.")
    host: dict[int, Any] = {}
    for position, own in enumerate(snapshots):
        parts = ranks.all_gather(own.regions) if own.key_impl else ranks.gather(own.regions) if gather else []
        joined = Snapshot(own.shape, {bounds: data for part in parts for bounds, data in part.items()})
        if own.key_impl:
            host[position] = jax.random.wrap_key_data(jax.numpy.asarray(joined.whole()), impl=own.key_impl)
        elif parts:
            host[position] = joined.whole()
        else:
            is_whole = ranks.size == 1 or list(own.regions) == [tuple((0, length) for length in own.shape)]
            host[position] = own.whole() if is_whole else own
    return Inputs([leaf.path for leaf in leaves], [leaf.type for leaf in leaves], None, host)


def _differing(leaves: Sequence[Leaf], by_rank: list[list[dict[Bounds, bytes]]]) -> str | None:
    for leaf, held in zip(leaves, zip(*by_rank, strict=True), strict=False):
        pairs = {pair for regions in held for pair in regions.items()}
        if len(pairs) > len(dict(pairs)):
            return leaf.path
    return None
