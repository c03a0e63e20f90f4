"""How long a compiled program would take on a GPU that is not here. docs/planning.md gives the method's errors."""

from pipeline.cost.links import Group, collective_seconds
from pipeline.cost.rates import Rates
from pipeline.cost.schedule import iteration_seconds, predict

__all__ = ["Group", "Rates", "collective_seconds", "iteration_seconds", "predict"]
