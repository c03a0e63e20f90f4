"""How long reading the collectives of a large compiled program takes.

    python benchmarks/reader.py [--instructions 100000]

XLA would take minutes to compile such a program. So this compiles a real one, the transformer's step with FSDP and
tensor parallelism on 8 CPU devices, and joins renamed copies of it under one entry computation.
"""

import argparse
import re
import runpy
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pipeline.hlo.collectives import read_collectives
from pipeline.hlo.module import parse_module
from pipeline.resources import JOBS

MESH = {"data": 4, "model": 2}


def compile_step() -> str:
    workload = runpy.run_path(str(JOBS / "transformer.py"))
    variant = workload["VARIANTS"]["fsdp_tensor"]
    mesh = Mesh(np.array(jax.devices()).reshape(*MESH.values()), tuple(MESH))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), variant["in_specs"])
    inputs = jax.eval_shape(lambda: workload["make_inputs"](64))
    with jax.set_mesh(mesh):
        return jax.jit(variant["fn"], in_shardings=shardings).lower(*inputs).compile().as_text()


def repeat(text: str, copies: int) -> str:
    start, entry = text.index("\n%"), parse_module(text).entry
    computations = text[start:].replace("\nENTRY ", "\n")
    renamed = [re.sub(r"%(?=\w)", f"%copy{n}.", computations) for n in range(copies)]
    calls = [f"  %call{n} = () call(), to_apply=%copy{n}.{entry}\n" for n in range(copies)]
    return "".join([text[:start], *renamed, "\nENTRY %all () -> () {\n", *calls, "}\n"])


def count_instructions(text: str) -> int:
    return sum(len(computation.instructions) for computation in parse_module(text).computations.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--instructions", type=int, default=100_000)
    wanted = parser.parse_args().instructions
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    step = compile_step()
    text = repeat(step, -(-wanted // count_instructions(step)))
    # The slow path: with no line of their own, collectives need the data flow of the whole program.
    without_lines = re.sub(r"(?m)^(.*replica_groups=.*?) ?stack_frame_id=\d+", r"\1", text)
    print(f"jax {jax.__version__}: {count_instructions(text):,} instructions, {len(text) / 1e6:.0f} MB of text")
    for label, program in [("as compiled", text), ("collectives' lines removed", without_lines)]:
        start = time.perf_counter()
        found = read_collectives(program, MESH, lambda file: file.endswith("transformer.py"))
        seconds = time.perf_counter() - start
        located = sum(collective["source"] is not None for collective in found)
        print(f"{label}: {seconds:.2f} s for {len(found):,} collectives, {located:,} with a source line")


if __name__ == "__main__":
    main()
