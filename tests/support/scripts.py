"""Small scripts, run through the command line."""

import sys
import textwrap

import yaml

from support.command import sweep, write

HEAD = """import itertools, os, sys
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()), ("x",))
def put(array, *spec): return jax.device_put(array, NamedSharding(mesh, P(*spec)))
def normal(*shape): return np.random.default_rng(shape).standard_normal(shape, np.float32)
def loss(w, x): return jnp.mean(jnp.tanh(x @ w) ** 2)
"""


def written(folder, name, text):
    """After HEAD, unless it has imports of its own."""
    text = textwrap.dedent(text).lstrip("\n")
    return write(folder / f"{name}.py", text if text.startswith("import") else HEAD + text)


def run_all(folder, scripts, *arguments, **keys):
    """One sweep on 4 devices. `keys` are further ones for the script of their name."""
    grids = [
        {"script": [sys.executable, str(written(folder, name, text))], **keys.get(name, {})}
        for name, text in scripts.items()
    ]
    write(folder / "all.yaml", yaml.safe_dump({"devices": 4, "timeout_s": 120, "grids": grids}))
    return sweep("+sweep=all.yaml", *arguments, cwd=folder)


def line_with(folder, name, text):
    lines = (folder / f"{name}.py").read_text().splitlines()
    return f"{name}.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"
