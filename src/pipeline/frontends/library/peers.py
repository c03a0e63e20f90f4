"""The processes of a caller's own `jax.distributed` job, as a process group."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from pipeline import private_jax
from pipeline.failures import first_line
from pipeline.runtime.process_group import ProcessGroup

_PATIENCE_MS = 3_600_000  # for the others, while process 0 compiles and runs the reference
_rounds = itertools.count()


class PeerError(RuntimeError):
    """Another process raised."""


@dataclass(frozen=True)
class _Raised:
    what: str


class _Peers(ProcessGroup):
    """Rounds go through the coordinator's key-value store, which works whatever state the collectives are in."""

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._store = private_jax.distributed_client()

    def _round(self, value: object, combine: Callable[[list[Any]], object]) -> Any:
        key = f"shardsweep/{next(_rounds)}"
        if self.leads:
            values = [value, *(self._take(f"{key}/from/{rank}") for rank in range(1, self.size))]
            answer = next((value for value in values if isinstance(value, _Raised)), None) or combine(values)
            for rank in range(1, self.size):
                self._store.key_value_set_bytes(f"{key}/to/{rank}", pickle.dumps(answer))
        else:
            self._store.key_value_set_bytes(f"{key}/from/{self.rank}", pickle.dumps(value))
            answer = self._take(f"{key}/to/{self.rank}")
        if isinstance(answer, _Raised) and not isinstance(value, _Raised):
            raise PeerError(answer.what)
        return answer

    def _take(self, key: str) -> Any:
        value = pickle.loads(self._store.blocking_key_value_get_bytes(key, _PATIENCE_MS))
        self._store.key_value_delete(key)
        return value


@contextlib.contextmanager
def together() -> Iterator[ProcessGroup]:
    """An error in one process is raised in all, so that none waits for it."""
    ranks = _Peers() if jax.process_count() > 1 else ProcessGroup()
    try:
        yield ranks
        ranks.barrier()
    except PeerError:
        raise
    except Exception as error:
        ranks.all_gather(_Raised(f"Process {ranks.rank} raised {type(error).__name__}: {first_line(error)}"))
        raise
