"""Running one stage of a point on all ranks together, so that whatever goes wrong is charged to that point."""

import faulthandler
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn, TypeVar

from pipeline.failures import Failure, PointEndedError, describe_error
from pipeline.results.launches import WAIT, Launch, RankFault
from pipeline.results.points import Point
from pipeline.results.records import Record
from pipeline.worker.linked_group import LinkedGroup, RankLostError

T = TypeVar("T")

# How long a rank that has raised waits for the others to agree, before it ends the launch to free them.
_PATIENCE_S = 3.0
# A rank that has done its part outlasts the watchdog of one that has not, so that the stuck rank's stack is kept.
_WAITING_MARGIN_S = 2.0


class Watch:
    def __init__(self, launch: Launch, rank: int) -> None:
        self.ranks = LinkedGroup()
        self._launch, self._rank = launch, rank
        self._stacks = launch.stack_path(rank).open("w")
        self._spent_s: dict[str, float] = defaultdict(float)
        self._point_id: str | None = None
        self._stage: str | None = None
        self._tainted = False

    def remaining_s(self, point: Point) -> float:
        return point.timeout_s - self._spent_s[point.id]

    def run(self, point: Point, stage: str, work: Callable[[], T]) -> T:
        """Returns on every rank, or raises PointEndedError on every rank, or ends the process."""
        if self._tainted:
            self._leave_for_fresh_start()
        if point.id != self._point_id and not stage == self._stage == "timing":  # there, points take quick turns
            print(f"rank {self._rank}: {point}")
        self._point_id, self._stage = point.id, stage
        if self.ranks.leads:
            self._launch.announce({"point": point.id, "stage": stage})
        self.ranks.barrier()
        try:
            return self._run_watched(point, stage, work)
        except PointEndedError as ended:
            self._stage = None
            # A program that failed while it ran can leave a GPU unusable, or the ranks' collectives out of step.
            self._tainted = "JaxRuntimeError" in (ended.failure.traceback or "") and not stage.startswith("compiling")
            raise

    def _run_watched(self, point: Point, stage: str, work: Callable[[], T]) -> T:
        start = time.monotonic()
        self.limit(self.remaining_s(point))
        try:
            result = work()
            if self.ranks.size > 1:
                self.limit(self.remaining_s(point) - (time.monotonic() - start) + _WAITING_MARGIN_S)
                self.ranks.barrier()
        except (PointEndedError, RankLostError):
            raise
        except (Exception, SystemExit) as error:
            self._share(describe_error(error, stage, self._rank, several=self.ranks.size > 1))
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._spent_s[point.id] += time.monotonic() - start
        return result

    def keep_verdict(self, record: Record) -> None:
        if self.ranks.leads:
            self._launch.keep_verdict(record)

    def limit(self, seconds: float) -> None:
        """End the process after that long. This is a thread in C, which needs neither the GIL nor a signal handler."""
        faulthandler.dump_traceback_later(max(seconds, 0.001), file=self._stacks, exit=True)

    def abandon(self, failure: Failure, *, secondary: bool) -> NoReturn:
        fault = RankFault(
            time=failure.time,
            point=self._point_id,
            stage=failure.stage,
            status=failure.status,
            reason=failure.reason,
            traceback=failure.traceback,
            secondary=secondary,
        )
        self._launch.write_fault(self._rank, fault)
        leave(1)

    def abandon_waiting(self, error: RankLostError) -> NoReturn:
        self.abandon(describe_error(error, WAIT, self._rank, several=True), secondary=True)

    def _leave_for_fresh_start(self) -> NoReturn:
        if self.ranks.leads:
            self._launch.ask_for_fresh_start()
        self.ranks.barrier()
        leave(0)

    def _share(self, failure: Failure) -> NoReturn:
        print(failure.traceback or failure.reason, file=sys.stderr, flush=True)
        try:
            self.ranks.share(failure, None if failure.status == "skipped" else _PATIENCE_S)
        except RankLostError:
            self.abandon(failure, secondary=True)
        except TimeoutError:
            self.abandon(failure, secondary=False)
        raise AssertionError("sharing a trouble always raises")


def leave(code: int) -> NoReturn:
    """Without JAX's exit barrier, which would wait minutes for ranks that are stuck or gone."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
