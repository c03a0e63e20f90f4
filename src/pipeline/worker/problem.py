"""A workload at one size, with what its strategies share: the inputs and the reference."""

import math
from collections.abc import Iterator
from functools import cached_property

from pipeline.sweep.points import WorkloadInfo
from pipeline.wording import counted, format_bytes
from pipeline.worker.inputs import Inputs
from pipeline.worker.reference import Reference
from pipeline.worker.startup import Site
from pipeline.worker.stock import Stock
from pipeline.worker.team import Team
from pipeline.worker.trouble import PointError
from pipeline.worker.workload import Workload

# NumPy code often holds a wider or a second copy while it builds an array.
_HOST_COPIES = 2


class Problem:
    def __init__(self, workload: Workload, info: WorkloadInfo, size: int, site: Site, team: Team, stock: Stock) -> None:
        self.workload, self.size, self.site, self.team, self.stock = workload, size, site, team, stock
        self._info = info
        self._smaller: dict[int, Problem] = {}

    @cached_property
    def inputs(self) -> Inputs:
        whole = self._info.host_bytes_at(self.size)
        if whole * _HOST_COPIES * self.site.processes_per_host > self.site.host_bytes:
            raise PointError(
                f"make_inputs would build about {format_bytes(whole)} whole, outside JAX, in each of "
                f"{counted(self.site.processes_per_host, 'process')}, and {format_bytes(self.site.host_bytes)} "
                "is free; make the inputs with jax.random, or return jax.ShapeDtypeStruct."
            )
        return Inputs(self.workload, self.size)

    def require_equal_inputs(self) -> None:
        if self.team.size > 1 and len(set(self.team.all_gather(self._fingerprint))) > 1:
            raise PointError("make_inputs gives the processes different data; seed its random numbers.")

    @cached_property
    def _fingerprint(self) -> str:
        return self.inputs.fingerprint()

    @cached_property
    def reference(self) -> Reference:
        """For rank 0 alone."""
        stock = self.stock if len(self.site.devices) == 1 else self._reference_stock  # one device has one layout
        return Reference(self.workload, self.inputs, self.site.devices[0], stock)

    @cached_property
    def _reference_stock(self) -> Stock:
        return Stock(self.site.room_bytes(busy_devices=1))

    def release_reference_inputs(self) -> None:
        self._reference_stock.keep_only()

    def reference_load(self) -> float:
        """The reference's need as a part of what there is, on its device or on the host: it fits up to 1."""

        def load() -> float:
            shared = self.site.environment["virtual_devices"]
            on_host = self.reference.host_bytes + (self.reference.device_bytes if shared else 0)
            return max(
                self.reference.device_bytes / self.site.room_bytes(busy_devices=1), on_host / self.site.host_bytes
            )

        return self.team.broadcast(load() if self.team.leads else math.nan)

    def smaller(self) -> Iterator["Problem"]:
        """Problems whose reference fits, largest first. The workload or a strategy may still refuse their sizes."""
        unit = len(self.site.devices)
        size = min(self.size - 1, int(self.size / self.reference_load() * 1.05))
        while size >= unit:
            # Round, so that the size divides as often as the original is likely to.
            size -= size % (unit << max(0, (size // unit).bit_length() - 5))
            if size not in self._smaller:
                self._smaller[size] = Problem(self.workload, self._info, size, self.site, self.team, self.stock)
            load = self._smaller[size].load_if_valid()
            if load is not None and load <= 1:
                yield self._smaller[size]
            size = min(size - 1, int(size / (load or 1) * 1.05))

    def load_if_valid(self) -> float | None:
        try:
            valid = self.inputs is not None
        except Exception:  # a size of our choosing, which the workload need not accept
            valid = False
        return self.reference_load() if all(self.team.all_gather(valid)) else None
