"""What a compiled program needs on each device."""

import dataclasses
import re

import jax

from pipeline.hlo.shapes import arrays_in

_CONSTANT = re.compile(r" = (\w+\[[\d,]+\]\S*) constant\(")
_SMALLEST_CONSTANT = 4096  # bytes; smaller ones are XLA's own tables, such as the devices' offsets


@dataclasses.dataclass(frozen=True)
class CompiledMemory:
    """Bytes per device."""

    arguments: int
    outputs: int
    temporaries: int
    aliased: int  # outputs that reuse a donated argument's buffer
    constants: int = 0  # arrays that are part of the program, of which XLA's own figures say nothing
    unread: int = 0  # inputs that JAX does not hand to the program, and that lie on the device all the same
    on_host: int = 0  # in pinned_host, and in none of the others

    @property
    def total(self) -> int:
        """Not XLA's peak_memory_in_bytes, which leaves out temporaries on CPU."""
        return self.arguments + self.outputs + self.temporaries - self.aliased + self.constants + self.unread


def compiled_memory(compiled: jax.stages.Compiled) -> CompiledMemory | None:
    """None where the backend does not say. Only `Executable.memory` knows the size of what is `unread`."""
    stats = compiled.memory_analysis()
    if stats is None:
        return None
    sizes = (array.bytes or 0 for shape in _CONSTANT.findall(compiled.as_text() or "") for array in arrays_in(shape))
    on_host = stats.host_argument_size_in_bytes + stats.host_output_size_in_bytes + stats.host_temp_size_in_bytes
    return CompiledMemory(
        stats.argument_size_in_bytes,
        stats.output_size_in_bytes,
        stats.temp_size_in_bytes,
        stats.alias_size_in_bytes,
        constants=sum(size for size in sizes if size >= _SMALLEST_CONSTANT),
        on_host=on_host - stats.host_alias_size_in_bytes,
    )
