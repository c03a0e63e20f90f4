"""The second call compiled too."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings.diagnosis import Diagnosis, Fix, advised, subject
from pipeline.results.records import Edit, Record
from pipeline.wording import counted

if TYPE_CHECKING:
    from pipeline.runtime.executable import Executable

_LEADS = {"jit": "Compile it once, outside the call"}


def detect(record: Record) -> Iterator[Diagnosis]:
    if compiles := record["recompiles"]:
        source = line_at_fault(record)
        what = (
            f"{subject(record, source)} compiles {counted(len(compiles), 'program')} at every call, and the time "
            "includes that. JAX knows a function by its identity, so one that is made during the call is always new."
        )
        otherwise = "Define it, and any jax.jit of it, once outside the call, and pass what changes as an argument."
        yield advised("recompiles", source, what, _LEADS, otherwise, record)


def line_at_fault(record: Record) -> str | None:
    return next(iter(record["recompiles"] or []), None) or record["source"]


def jitted(executable: "Executable", record: Record) -> Fix | None:
    """For a function that is driven from the host, if it can be traced."""
    name = executable.definition.name
    if not record["recompiles"] or executable.is_compiled or not name.isidentifier():
        return None
    try:
        executable.program  # noqa: B018
    except Exception:  # it needs values, which is why it is driven from the host
        return None
    return Fix("jit", [Edit(source=None, old=None, new=f"{name} = jax.jit({name})")])
