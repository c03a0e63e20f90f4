"""The hardware that `plan` compiles for, as the files in conf/target describe it."""

from pipeline.targets.checks import parse_target
from pipeline.targets.compiler import installed_cuda_version, require_compiler
from pipeline.targets.description import Target
from pipeline.targets.shipped import builtin_target

__all__ = ["Target", "builtin_target", "installed_cuda_version", "parse_target", "require_compiler"]
