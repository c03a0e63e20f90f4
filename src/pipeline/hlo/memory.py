"""What the compiler says that a program needs on each device."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class CompiledMemory:
    """Bytes per device."""

    total: int
    arguments: int
    outputs: int
    temporaries: int
    aliased: int  # outputs that reuse a donated argument's buffer


def compiled_memory(compiled: jax.stages.Compiled) -> CompiledMemory | None:
    """None where the backend does not say."""
    stats = compiled.memory_analysis()
    if stats is None:
        return None
    arguments, outputs = stats.argument_size_in_bytes, stats.output_size_in_bytes
    temporaries, aliased = stats.temp_size_in_bytes, stats.alias_size_in_bytes
    # Not peak_memory_in_bytes, which leaves out temporaries on CPU.
    return CompiledMemory(arguments + outputs + temporaries - aliased, arguments, outputs, temporaries, aliased)
