"""A computation's inputs: their types and how to make them, without making them."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from pipeline.program import meshes
from pipeline.program.bodies import constants_in
from pipeline.runtime.outputs import Array, raw_bytes, to_host


@dataclass(frozen=True, eq=False)
class Inputs:
    """Each leaf is in `host`, is in `filled`, or is the next output of `maker`."""

    paths: Sequence[str]
    leaves: Sequence[jax.ShapeDtypeStruct]
    size: int | None = None
    host: Mapping[int, Array | jax.Array] = field(default_factory=dict)  # that exist whole already, by position
    filled: frozenset[int] = frozenset()  # of which only the type is given
    maker: ClosedJaxpr | None = None  # stays a program until a sharding is asked for
    whole: dict[jax.Device, Future[jax.stages.Compiled]] = field(default_factory=dict)  # `maker` for one device

    @property
    def total_bytes(self) -> int:
        return sum(meshes.size_in_bytes(leaf.shape, leaf.dtype) for leaf in self.leaves)

    @property
    def host_bytes(self) -> int:
        """What every process holds whole. A memmap is on disk."""
        return sum(int(array.nbytes) for array in self._built_whole() if not isinstance(array, np.memmap))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the data that each process built for itself; of a memmap's, only a sample."""
        digest = hashlib.sha256()
        for array in self._built_whole():
            sample = array.flat[:: max(1, array.size // 256)] if isinstance(array, np.memmap) else array
            digest.update(raw_bytes(to_host(sample)))
        return digest.hexdigest()

    def identity(self) -> str:
        """Equal in two processes only if they make the same values."""
        return f"{self.paths} {self.leaves} {self.fingerprint} {self.maker and identity_of(self.maker)}"

    def _built_whole(self) -> Iterator[Array | jax.Array]:
        yield from self.host.values()
        yield from (constant for constant in (self.maker.consts if self.maker else ()) if hasattr(constant, "nbytes"))


def identity_of(traced: ClosedJaxpr) -> str:
    """A program's text, with the values of the arrays that it names without showing them."""
    digest = hashlib.sha256(str(traced).encode())
    for constant in constants_in(traced):
        digest.update(raw_bytes(to_host(constant) if isinstance(constant, jax.Array) else np.asarray(constant)))
    return digest.hexdigest()
