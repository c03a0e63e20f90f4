"""A reference's answer, kept so that a sweep's other jobs need not compile and run it again.
With it goes the compiled program that makes the inputs.

It serves only the very same program on the very same inputs, and can only confirm a result: one that it does not
confirm is held against a reference of its own.
"""

import dataclasses
import io
import itertools
import json
import socket
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline import provenance
from pipeline.numerics import tolerance
from pipeline.numerics.reference import Reference
from pipeline.numerics.tolerance import Gap
from pipeline.numerics.traits import Traits
from pipeline.runtime import generating
from pipeline.runtime.outputs import Array, Output, Shard

_MOST_BYTES = 1 << 20  # of outputs, since it stays in the sweep folder


@dataclass(frozen=True)
class ReferenceCache:
    """Where the jobs of a sweep keep one problem's answer."""

    content: bytes | None
    put: Callable[[bytes], None]


@dataclass(frozen=True)
class CachedOutputs:
    """Reference outputs that know no noise, and can learn none."""

    outputs: list[Output]
    sensitivity: dict[str, Gap]
    unsharded_bytes: int
    low_precision_step = None
    input_mass = 0.0
    lacked_memory = False

    @cached_property
    def extents(self) -> list[Gap]:
        return [tolerance.extent(output.blocks[0].data) for output in self.outputs]

    def noise(self, path: str) -> None:
        return None

    def probe(self, dtype: object) -> bool:
        return False


@dataclass
class Answers:
    by_inputs: dict[str, CachedOutputs] = field(default_factory=dict)  # a variation's key, or "" for the given ones
    traits: list[Traits] = field(default_factory=list)
    generator: bytes = b""  # as it was read: a program that has been loaded cannot be packed again
    has_news: bool = False

    def add(self, key: str, reference: Reference) -> None:
        answer, unsharded_bytes = reference.real, reference.unsharded_bytes
        if reference.low_precision_types or unsharded_bytes is None or reference.truth.output_bytes > _MOST_BYTES:
            return
        if any(output.dtype != output.blocks[0].data.dtype for output in answer.outputs):
            return
        if key or (all(np.isfinite(output.blocks[0].data).all() for output in answer.outputs) and answer.sensitivity):
            self.by_inputs[key] = CachedOutputs(answer.outputs, {} if key else answer.sensitivity, unsharded_bytes)
            self.has_news = True


def keep(answers: Answers, reference: Reference, cache: ReferenceCache) -> None:
    answers.has_news = False
    if (given := answers.by_inputs.get("")) and (identity := reference.identity):
        content = io.BytesIO()
        np.savez_compressed(
            content,
            *(output.blocks[0].data for each in answers.by_inputs.values() for output in each.outputs),
            allow_pickle=False,
            identity=identity,
            inputs=list(answers.by_inputs),
            traits=json.dumps(list(map(dataclasses.astuple, answers.traits))),
            paths=[output.path for output in given.outputs],
            sensitivity=[dataclasses.astuple(given.sensitivity.get(output.path, Gap())) for output in given.outputs],
            unsharded_bytes=given.unsharded_bytes,
            generator=np.frombuffer(
                answers.generator or generating.packed(reference.inputs, reference.device), np.uint8
            ),
            compiled_by=_compiler(),
        )
        cache.put(content.getvalue())


def recall(reference: Reference, cache: ReferenceCache) -> Answers | None:
    if cache.content is None:
        return None
    try:
        kept = dict(np.load(io.BytesIO(cache.content)))
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):  # a lost node can leave a stump
        return None
    if kept["identity"].item() != reference.identity or "traits" not in kept:  # as another version wrote it
        return None
    if generator := kept["generator"].tobytes() if kept["compiled_by"] == _compiler() else b"":
        generating.unpack(generator, reference.inputs, reference.device)
    paths, arrays = kept["paths"].tolist(), (kept[f"arr_{position}"] for position in itertools.count())
    sensitivity = {path: Gap(*pair) for path, pair in zip(paths, kept["sensitivity"].tolist(), strict=True)}
    by_inputs = {
        key: CachedOutputs([_whole(path, next(arrays)) for path in paths], sensitivity, kept["unsharded_bytes"].item())
        for key in kept["inputs"].tolist()
    }
    return Answers(by_inputs, [Traits(*fields) for fields in json.loads(kept["traits"].item())], generator)


def _whole(path: str, data: Array) -> Output:
    return Output(path, data.shape, data.dtype, None, [Shard("device 0", tuple((0, n) for n in data.shape), data)])


def _compiler() -> str:
    """Machine code serves only the processor and the runtime that it was made for."""
    return f"{socket.gethostname()} {provenance.cpu_model()} {provenance.versions()}"
