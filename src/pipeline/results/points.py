"""A point of the grid, and its record before anything is measured."""

from dataclasses import dataclass, field
from typing import Literal

from pipeline.results.axes import Axes, Value
from pipeline.results.commands import PythonCommand, parse_command
from pipeline.results.records import FailureInfo, Record, Sought, Status, blank_record

STANDARD_STRATEGIES = ("single", "jit", "explicit")
PER_SHARD_STRATEGIES = ("shard_map", "pmap", "pmap_unplaced")
SCRIPT_STRATEGY = "script"  # a script's one strategy: its own
FIRST_COUNT = 8  # of devices, for `devices=min`
SCRIPT_STAGE = "running the script"  # a failure there has the script's own output as its traceback


@dataclass(frozen=True)
class Script:
    """A user's command, with one point's values filled in."""

    command: list[str]  # a Python interpreter, its options, then a file or -m and a module, then their arguments
    cwd: str
    step: str | None = None  # a function's name, or FILE:LINE
    call: int | None = None
    work: dict[str, float] = field(default_factory=dict)  # one unit, with what a call gets done

    @property
    def parsed(self) -> PythonCommand:
        return parse_command(self.command)


@dataclass(frozen=True, kw_only=True)
class Point(Axes):
    """Its axes are public, with labels for secrets. `arguments`, `variables` and `script` hold the real values.

    So those three belong in no file but sweep.json, in no message, and on no command line.
    """

    nodes: int = 1
    scaling: Literal["strong", "weak"] = "strong"
    samples: int | None
    budget_s: float
    timeout_s: float
    skipped: str | None = None  # why the machines at hand cannot run it
    arguments: dict[str, Value] = field(default_factory=dict, hash=False)  # what `build` gets for `params`, composed
    variables: dict[str, str] = field(default_factory=dict, hash=False)  # what the ranks get for `env`
    script: Script | None = field(default=None, hash=False)
    sought: Sought | None = None

    def record(
        self, status: Status, platform: str | None, reason: str | None = None, failure: FailureInfo | None = None
    ) -> Record:
        known = {"nodes": self.nodes, "scaling": self.scaling, "platform": platform, "failure": failure}
        return blank_record(id=self.id, **self.as_fields(), **known, sought=self.sought, status=status, reason=reason)


@dataclass(frozen=True)
class WorkloadInfo:
    """What the inspecting subprocess learnt about a workload's file, or what a script's command says."""

    name: str
    path: str  # of a script that is run with -m, the module's name
    strategies: list[str]
    x64: bool
    default_specs: str | None = None  # the choice made where the file has no IN_SPECS
    host_bytes: list[float] | None = None  # [c, a, k]: make_inputs builds c + a * size**k bytes outside JAX
    parameters: list[str] = field(default_factory=list)  # the keywords that `build` names
    takes_any_parameter: bool = False  # `build` has **keywords
    mesh: dict[str, int] = field(default_factory=dict)  # MESH
    own_mesh: list[str] = field(default_factory=list)  # the strategies to which `mesh.AXIS` does not apply

    @property
    def is_script(self) -> bool:
        return self.strategies == [SCRIPT_STRATEGY]

    def takes(self, parameter: str) -> bool:
        return self.takes_any_parameter or parameter in self.parameters

    def host_bytes_at(self, size: int) -> int:
        constant, factor, power = self.host_bytes or (0, 0, 0)
        return int(constant + factor * size**power)
