"""The programs behind the rows of published/, compiled for their cards."""

import csv
import hashlib
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline.program.offline import compiled_for_target, target_devices, tracing_for
from pipeline.resources import JOBS
from pipeline.targets import builtin_target

REMAT = {
    "none": "none",
    "minimal_flash": "dots_attention",
    "custom: save q k v out_proj mlpwo": "projections",
    "SAVE_DOT_ONLY": "dots",
    "SAVE_DOT_WITH_NO_BATCH_DIM": "dots",
}
LLM = runpy.run_path(str(JOBS / "llm.py"))


def rows(table):
    with (Path(__file__).parent / "published" / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return [{key: _value(text) for key, text in row.items()} for row in csv.DictReader(file)]


def _value(text):
    for read in (int, float):
        try:
            return read(text)
        except ValueError:
            continue
    return {"yes": True, "no": False}.get(text, text)


def target_of(row):
    return builtin_target(row["gpu"].partition("-")[0].lower())


def architecture(name):
    (row,) = (row for row in rows("models") if row["model"] == name)
    sizes = {key: value for key, value in row.items() if key not in ("model", "notes", "source")}
    return sizes | {"rotary": "learned positions" not in row["notes"]}


def step(row, cache):
    settings = {"remat": REMAT[row["remat"]], "scan": row["scan_layers"]}
    return _llm(row, settings, cache)


def pytorch_step(row, cache):
    """nanotron's defaults: nothing is computed again, and the tensor axis also splits the sequence."""
    settings = {"remat": "none", "accumulate": row["grad_accum"], "sequence_parallel": True}
    return _llm(row, settings | {"split_optimizer": row["zero_stage"] == 1}, cache)


def _llm(row, settings, cache):
    mesh = _mesh(row, data=row["dp"], fsdp=row["fsdp"], tensor=row["tp"])
    attention = "xla" if row.get("attention") == "dot_product" else "cudnn"
    built = LLM["build"](mesh, model=architecture(row["model"]), seq=row["seq_len"], attention=attention, **settings)
    shapes = jax.eval_shape(lambda: built["make_inputs"](row["global_batch_sequences"]))
    ins, outs = (jax.tree.map(lambda spec: NamedSharding(mesh, spec), built[key]) for key in ("in_specs", "out_specs"))
    jitted = jax.jit(built["fn"], in_shardings=ins, out_shardings=outs, donate_argnums=LLM["DONATE"])
    return _text(jitted, shapes, mesh, cache, (row["gpu"], row["model"], row["global_batch_sequences"], settings))


def fft(row, cache):
    """A transform along the axis that a card holds whole, then an exchange that makes the next one whole."""

    def forward(x):
        for axis in ("px", "py"):
            x = jax.lax.all_to_all(jnp.fft.fft(x), axis, 2, 1, tiled=True).transpose(2, 0, 1)
        return jnp.fft.fft(x)

    def inverse(x):
        for axis in ("py", "px"):
            x = jax.lax.all_to_all(jnp.fft.ifft(x), axis, 2, 0, tiled=True).transpose(1, 2, 0)
        return jnp.fft.ifft(x)

    mesh, spec = _mesh(row, px=row["px"], py=row["py"]), P("py", "px")
    fn = jax.shard_map(forward if row["function"] == "FFT" else inverse, mesh=mesh, in_specs=spec, out_specs=spec)
    cube = jax.ShapeDtypeStruct((row["x"], row["y"], row["z"]), jnp.complex64, sharding=NamedSharding(mesh, spec))
    return _text(jax.jit(fn), (cube,), mesh, cache, (row["gpu"], row["function"], cube.shape))


def _mesh(row, **axes):
    devices = target_devices(target_of(row), row["gpus"], row["gpus_per_node"])
    return Mesh(np.reshape(devices, tuple(axes.values())), tuple(axes))


def _text(jitted, shapes, mesh, cache, key):
    name = hashlib.sha256(repr((jax.__version__, dict(mesh.shape), key)).encode()).hexdigest()[:16]
    file = Path(cache, f"{name}.txt")
    if not file.exists():
        with tracing_for(mesh):
            file.write_text(compiled_for_target(jitted.lower(*shapes)).as_text(), encoding="utf-8")
    return file.read_text(encoding="utf-8")
