"""The schedule of a concatenation: rounds in which every shard sends one run of rows and receives one.

Each shard sends as many rows as it receives, so the moves form a regular bipartite multigraph, which falls into
perfect matchings (Birkhoff and von Neumann). No round is padded, and the rounds' lengths add up to one shard.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Move:
    source: int  # which array
    sender: int
    receiver: int
    read_at: int  # in the sender's shard of that array
    write_at: int  # in the receiver's shard of the result
    count: int


def schedule(runs: Sequence[tuple[int, int]], shards: int) -> list[list[Move]]:
    """Rounds of equally long moves, one for each sender in turn.

    The result is `runs` end to end: (source, count) stands for the next `count` rows of that source.
    """
    pending: list[list[Move]] = [[] for _ in range(shards)]
    for move in _moves(runs, shards):
        pending[move.sender].append(move)

    rounds = []
    while pending[0]:
        for moves in pending:
            moves.sort(key=lambda move: -move.count)  # long ones first make for fewer rounds
        matched = _matching(pending)
        count = min(move.count for move in matched)
        rounds.append([replace(move, count=count) for move in matched])
        for done in matched:
            pending[done.sender].remove(done)
            if done.count > count:
                pending[done.sender].append(
                    replace(
                        done, read_at=done.read_at + count, write_at=done.write_at + count, count=done.count - count
                    )
                )
    return rounds


def _moves(runs: Sequence[tuple[int, int]], shards: int) -> Iterator[Move]:
    """The runs, cut at every border of a source's shards and of the result's."""
    lengths = {source: sum(count for other, count in runs if other == source) for source, _ in runs}
    result_shard = sum(lengths.values()) // shards
    read, written = dict.fromkeys(lengths, 0), 0
    for source, left in runs:
        source_shard = lengths[source] // shards
        while left:
            sender, read_at = divmod(read[source], source_shard)
            receiver, write_at = divmod(written, result_shard)
            count = min(left, source_shard - read_at, result_shard - write_at)
            yield Move(source, sender, receiver, read_at, write_at, count)
            read[source] += count
            written += count
            left -= count


def _matching(pending: list[list[Move]]) -> list[Move]:
    """One move for each sender, no two with the same receiver, found by augmenting paths."""
    sends: dict[int, Move] = {}
    receives: dict[int, Move] = {}
    for sender in range(len(pending)):
        reached_by: dict[int, Move] = {}
        candidates = deque(pending[sender])
        while (candidate := candidates.popleft()).receiver in receives:
            if candidate.receiver not in reached_by:
                reached_by[candidate.receiver] = candidate
                candidates.extend(pending[receives[candidate.receiver].sender])
        while True:
            displaced = sends.get(candidate.sender)
            sends[candidate.sender] = receives[candidate.receiver] = candidate
            if displaced is None:
                break
            candidate = reached_by[displaced.receiver]
    return [sends[sender] for sender in range(len(pending))]
