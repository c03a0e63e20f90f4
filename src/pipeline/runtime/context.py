"""What the points of one job, or of one call of the library, work with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from pipeline.runtime.environment import DeviceEnvironment
from pipeline.runtime.input_cache import InputCache
from pipeline.runtime.process_group import ProcessGroup


@dataclass(frozen=True, eq=False)
class Context:
    site: DeviceEnvironment
    ranks: ProcessGroup
    is_user_file: Callable[[str], bool]  # lines are given in those
    vary_inputs: bool = True

    @cached_property
    def input_cache(self) -> InputCache:
        return InputCache(self.site.room_bytes())
