"""The workload of `doctor`: one sum within each node and one across nodes. Each rank also notes what it was given."""

import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pipeline.drivers import driver_version, plugin_version

MESH = {"node": 1, "gpu": -1}
DONATE = (0,)  # a GPU sums in place, so it would first copy an input that it must keep


def build(mesh: Mesh, notes: str, across: bool) -> dict[str, object]:
    if mesh.size == jax.device_count():
        _note_rank(Path(notes))
    axis, blocks = "node" if across else "gpu", P("node", "gpu")

    def make_inputs(size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((mesh.shape["node"], mesh.shape["gpu"], size), jnp.float32)

    summed: Callable[[jax.Array], jax.Array] = jax.shard_map(
        lambda block: jax.lax.psum(block, axis), mesh=mesh, in_specs=blocks, out_specs=blocks
    )
    return {
        "make_inputs": make_inputs,
        "fn": summed,
        "in_specs": blocks,
        "reference": lambda whole: jnp.broadcast_to(whole.sum(0 if across else 1, keepdims=True), whole.shape),
    }


def _note_rank(folder: Path) -> None:
    visible = [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]
    numbers = [int(n) for n in jax.config.values["jax_cuda_visible_devices"].split(",") if n.isdigit()]
    note = {
        "rank": jax.process_index(),
        "host": socket.gethostname(),
        "python": sys.executable,
        "visible": len(visible),
        "cards": [visible[n] if n < len(visible) else str(n) for n in numbers],
        "driver": driver_version(),
        "cuda": plugin_version(),
    }
    if folder.parent.is_dir():  # not yet while the workload is inspected
        folder.mkdir(exist_ok=True)
        (folder / f"{note['rank']}.json").write_text(json.dumps(note))
