"""Running one step of a point on all ranks together, so that whatever goes wrong is charged to that point."""

import faulthandler
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn, TypeVar

from pipeline.sweep.launches import Fault, Launch
from pipeline.sweep.points import Point
from pipeline.worker.team import RankLostError, Team
from pipeline.worker.trouble import PointEndedError, Trouble, describe_error

T = TypeVar("T")

# How long a rank that has raised waits for the others to agree, before it ends the launch to free them.
_PATIENCE_S = 3.0


class Steps:
    def __init__(self, launch: Launch, rank: int) -> None:
        self.team = Team()
        self._launch, self._rank = launch, rank
        self._stacks = launch.stack_path(rank).open("w")
        self._spent_s: dict[str, float] = defaultdict(float)

    def remaining_s(self, point: Point) -> float:
        return point.timeout_s - self._spent_s[point.id]

    def run(self, point: Point, stage: str, step: Callable[[], T]) -> T:
        """Returns on every rank, or raises PointEndedError on every rank, or ends the process."""
        if self.team.leads:
            self._launch.announce({"point": point.id, "stage": stage})
        self.team.barrier()
        start = time.monotonic()
        self.watch(self.remaining_s(point))
        try:
            result = step()
            self.team.barrier()
        except (PointEndedError, RankLostError):
            raise
        except (Exception, SystemExit) as error:
            self._share(describe_error(error, stage, self._rank, several=self.team.size > 1))
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._spent_s[point.id] += time.monotonic() - start
        return result

    def watch(self, seconds: float) -> None:
        """End the process after that long. This is a thread in C, which needs neither the GIL nor a signal handler."""
        faulthandler.dump_traceback_later(max(seconds, 0.001), file=self._stacks, exit=True)

    def abandon(self, trouble: Trouble, *, secondary: bool) -> NoReturn:
        fault = Fault(
            time=trouble.time,
            status=trouble.status,
            reason=trouble.reason,
            traceback=trouble.traceback,
            secondary=secondary,
        )
        self._launch.write_fault(self._rank, fault)
        leave(1)

    def _share(self, trouble: Trouble) -> NoReturn:
        print(trouble.traceback or trouble.reason, file=sys.stderr, flush=True)
        try:
            self.team.share(trouble, None if trouble.status == "skipped" else _PATIENCE_S)
        except RankLostError:
            self.abandon(trouble, secondary=True)
        except TimeoutError:
            self.abandon(trouble, secondary=False)
        raise AssertionError("sharing a trouble always raises")


def leave(code: int) -> NoReturn:
    """Without JAX's exit barrier, which would wait minutes for ranks that are stuck or gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
