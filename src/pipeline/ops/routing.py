"""The schedule of a concatenation: rounds in which every block sends one run of rows and receives one.

Each block sends as many rows as it receives, so the transfers form a regular bipartite multigraph, which splits into
perfect matchings (Birkhoff and von Neumann). No round is padded, and the rounds' lengths add up to one block.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Transfer:
    source: int  # which array
    sender: int
    receiver: int
    read_at: int  # in the sender's block of that array
    write_at: int  # in the receiver's block of the result
    count: int


def schedule(runs: Sequence[tuple[int, int]], blocks: int) -> list[list[Transfer]]:
    """Rounds of equally long transfers, one for each sender in turn.

    The result is `runs` end to end: (source, count) stands for the next `count` rows of that source.
    """
    pending: list[list[Transfer]] = [[] for _ in range(blocks)]
    for transfer in _transfers(runs, blocks):
        pending[transfer.sender].append(transfer)

    rounds = []
    while pending[0]:
        for transfers in pending:
            transfers.sort(key=lambda transfer: -transfer.count)  # long ones first make for fewer rounds
        matched = _matching(pending)
        count = min(transfer.count for transfer in matched)
        rounds.append([replace(transfer, count=count) for transfer in matched])
        for done in matched:
            pending[done.sender].remove(done)
            if done.count > count:
                pending[done.sender].append(
                    replace(
                        done, read_at=done.read_at + count, write_at=done.write_at + count, count=done.count - count
                    )
                )
    return rounds


def _transfers(runs: Sequence[tuple[int, int]], blocks: int) -> Iterator[Transfer]:
    """The runs, cut at every border of a source's blocks and of the result's."""
    lengths = {source: sum(count for other, count in runs if other == source) for source, _ in runs}
    result_block = sum(lengths.values()) // blocks
    read, written = dict.fromkeys(lengths, 0), 0
    for source, left in runs:
        source_block = lengths[source] // blocks
        while left:
            sender, read_at = divmod(read[source], source_block)
            receiver, write_at = divmod(written, result_block)
            count = min(left, source_block - read_at, result_block - write_at)
            yield Transfer(source, sender, receiver, read_at, write_at, count)
            read[source] += count
            written += count
            left -= count


def _matching(pending: list[list[Transfer]]) -> list[Transfer]:
    """One transfer for each sender, no two with the same receiver, found by augmenting paths."""
    sends: dict[int, Transfer] = {}
    receives: dict[int, Transfer] = {}
    for sender in range(len(pending)):
        reached_by: dict[int, Transfer] = {}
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
