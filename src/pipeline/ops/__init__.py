"""Operations on sharded arrays that move no more data than they must. `docs/ops.md` is the reference.

at, update_slice   write into a sharded array without gathering it
assemble           one array from per-device pieces, on the same buffers
concatenate        join along a sharded axis, sending each element at most once
cumsum, top_k      along a sharded axis, sending bytes that do not grow with it
halo, stencil      pad each shard with its neighbours' edges; apply a function to those
fftn, ifftn        along sharded axes, without gathering the array
shard, Padded      any length on any number of devices
map                a function over any number of items, divided evenly or from a queue
"""

from pipeline.ops.assembly import assemble
from pipeline.ops.concatenation import concatenate
from pipeline.ops.cumulative import cumsum
from pipeline.ops.fourier import fftn, ifftn
from pipeline.ops.halos import halo, stencil
from pipeline.ops.largest import top_k
from pipeline.ops.mapping import map
from pipeline.ops.padded import Padded, shard
from pipeline.ops.updates import at, update_slice

__all__ = [
    "Padded",
    "assemble",
    "at",
    "concatenate",
    "cumsum",
    "fftn",
    "halo",
    "ifftn",
    "map",
    "shard",
    "stencil",
    "top_k",
    "update_slice",
]
