"""The ranks of a job, talking among themselves over TCP through rank 0.

This is apart from JAX's collectives, so it needs no compiling, carries any Python value unchanged, and still works
when the point under test has left those in disorder.
"""

import secrets
import socket
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from pipeline.failures import Failure, PointEndedError
from pipeline.results.files import read_json, write_json
from pipeline.results.launches import Launch
from pipeline.runtime.process_group import ProcessGroup
from pipeline.wording import listed


class RankLostError(Exception):
    """Another rank has died."""


class LinkedGroup(ProcessGroup):
    def __init__(self, rank: int = 0, size: int = 1, links: list[Connection] | None = None) -> None:
        self.rank, self.size = rank, size
        self._links = links or []  # rank 0 has one to each other rank; they have one to it

    def share(self, failure: Failure, patience_s: float | None) -> None:
        """Join the others' next round, whatever it is, and end it by raising the earliest trouble everywhere.

        Raises TimeoutError if they do not come, as when they wait in a collective for this rank.
        """
        self._round(failure, lambda _: None, None if patience_s is None else time.monotonic() + patience_s)

    def _round(self, value: object, combine: Callable[[list[Any]], object], deadline: float | None = None) -> Any:
        try:
            if self.leads:
                values = [value, *(_receive(link, deadline) for link in self._links)]
                failures = [value for value in values if isinstance(value, Failure)]
                answer = min(failures, key=lambda failure: failure.time) if failures else combine(values)
                for link in self._links:
                    link.send(answer)
            else:
                self._links[0].send(value)
                answer = _receive(self._links[0], deadline)
        except (EOFError, ConnectionError) as error:
            raise RankLostError from error
        if isinstance(answer, Failure):
            raise PointEndedError(answer)
        return answer


def _receive(link: Connection, deadline: float | None) -> Any:
    if deadline is not None and not link.poll(max(0.0, deadline - time.monotonic())):
        raise TimeoutError
    return link.recv()


def assemble(launch: Launch, rank: int, size: int, address: str, timeout_s: float) -> LinkedGroup:
    """Meet the other ranks. The secret in the launch's own folder keeps out those of any other job."""
    if size == 1:
        return LinkedGroup()
    deadline = time.monotonic() + timeout_s
    meeting = launch.path / "meeting.json"
    if rank > 0:
        while not launch.has(meeting.name):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank 0 did not start within {timeout_s:g} s")
            time.sleep(0.02)
        host, port, secret = read_json(meeting)
        try:
            link = _link(socket.create_connection((host, port), timeout_s))
        except OSError as error:
            raise ConnectionError(f"cannot reach rank 0 at {host} ({error}); try cluster.interface") from None
        answer_challenge(link, secret.encode())
        deliver_challenge(link, secret.encode())
        link.send(rank)
        return LinkedGroup(rank, size, [link])

    secret = secrets.token_hex(16)
    links: dict[int, Connection] = {}
    with socket.create_server((address, 0), backlog=size) as server:
        write_json(meeting, [address, server.getsockname()[1], secret], mode=0o600)
        while missing := [other for other in range(1, size) if other not in links]:
            server.settimeout(max(0.001, deadline - time.monotonic()))
            try:
                link = _link(server.accept()[0])
                deliver_challenge(link, secret.encode())
                answer_challenge(link, secret.encode())
                links[link.recv()] = link
            except TimeoutError:
                raise TimeoutError(f"rank {listed(missing[:8])} did not start within {timeout_s:g} s") from None
            except (AuthenticationError, EOFError, OSError):  # not one of ours
                continue
    return LinkedGroup(0, size, [links[other] for other in range(1, size)])


def _link(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())
