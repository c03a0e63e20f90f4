"""A reference's answer, kept so that a sweep's other jobs need not compile and run it again.
With it goes the compiled program that makes the inputs.

It serves only the very same program on the very same inputs, and can only confirm a result: one that it does not
confirm is held against a reference of its own.
"""

import dataclasses
import io
import socket
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline import provenance
from pipeline.numerics import tolerance
from pipeline.numerics.reference import Reference
from pipeline.numerics.tolerance import Gap
from pipeline.runtime import generating
from pipeline.runtime.outputs import Output, Shard

_MOST_BYTES = 1 << 20  # of outputs, since it stays in the sweep folder


@dataclass(frozen=True)
class ReferenceCache:
    """Where the jobs of a sweep keep one problem's answer."""

    content: bytes | None
    put: Callable[[bytes], None]


@dataclass(frozen=True)
class CachedOutputs:
    """An `Answer` that knows no noise, and can learn none."""

    outputs: list[Output]
    sensitivity: dict[str, Gap]
    unsharded_bytes: int
    low_precision_step = None
    input_mass = 0.0

    @cached_property
    def extents(self) -> list[Gap]:
        return [tolerance.extent(output.blocks[0].data) for output in self.outputs]

    def noise(self, path: str) -> None:
        return None

    def probe(self, dtype: object) -> bool:
        return False


def keep(reference: Reference, cache: ReferenceCache) -> None:
    """For a reference that has been run."""
    answer, unsharded_bytes = reference.real, reference.unsharded_bytes
    if reference.low_precision_types or unsharded_bytes is None or reference.truth.output_bytes > _MOST_BYTES:
        return
    arrays = [output.blocks[0].data for output in answer.outputs]
    plain = all(o.dtype == a.dtype and np.isfinite(a).all() for o, a in zip(answer.outputs, arrays, strict=True))
    if plain and answer.sensitivity and (identity := reference.identity):
        content = io.BytesIO()
        np.savez_compressed(
            content,
            *arrays,
            allow_pickle=False,
            identity=identity,
            paths=[output.path for output in answer.outputs],
            sensitivity=[dataclasses.astuple(answer.sensitivity.get(output.path, Gap())) for output in answer.outputs],
            unsharded_bytes=unsharded_bytes,
            generator=np.frombuffer(generating.packed(reference.inputs, reference.device), np.uint8),
            compiled_by=_compiler(),
        )
        cache.put(content.getvalue())


def recall(reference: Reference, cache: ReferenceCache) -> CachedOutputs | None:
    if cache.content is None:
        return None
    try:
        kept = dict(np.load(io.BytesIO(cache.content)))
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):  # a lost node can leave a stump
        return None
    if kept["identity"].item() != reference.identity or "sensitivity" not in kept:  # as another version wrote it
        return None
    if kept.get("compiled_by") == _compiler() and kept["generator"].size:
        generating.unpack(kept["generator"].tobytes(), reference.inputs, reference.device)
    arrays = {path: kept[f"arr_{position}"] for position, path in enumerate(kept["paths"].tolist())}
    outputs = [
        Output(path, data.shape, data.dtype, None, [Shard("device 0", tuple((0, n) for n in data.shape), data)])
        for path, data in arrays.items()
    ]
    sensitivity = {path: Gap(*pair) for path, pair in zip(arrays, kept["sensitivity"].tolist(), strict=True)}
    return CachedOutputs(outputs, sensitivity, kept["unsharded_bytes"].item())


def _compiler() -> str:
    """Machine code serves only the processor and the runtime that it was made for."""
    return f"{socket.gethostname()} {provenance.cpu_model()} {provenance.versions()}"
