"""Workloads that misbehave, or that wait for the test."""

from pipeline.results.files import read_json
from support.command import write

SUM = """
import jax, jax.numpy as jnp

def make_inputs(size):
    return (jnp.arange(size, dtype=jnp.float32),)

def fn(x):
    return jnp.sum(x)

total = jax.jit(fn)
"""

_GATED = """
import pathlib, time

def gated(x):
    while x.size == 16 and not pathlib.Path(__file__).with_name("open").exists():
        time.sleep(0.1)
    return total(x)

VARIANTS = {"gated": {"fn": gated, "jit": False}}
"""
# Of its two points, the second waits until the gate is opened.
GATED = ("workload=gated.py", "strategy=gated", "size=8,16")


def write_gated(cwd):
    return write(cwd / "gated.py", SUM + _GATED)


def open_gate(cwd):
    (cwd / "open").touch()


def arrivals(folder, batch="*"):
    """How many launches have got as far as the gate."""
    activities = filter(None, map(read_json, folder.glob(f"jobs/{batch}/*/launch-*/activity.json")))
    return sum("-n16" in activity["point"] and activity["stage"] == "calling" for activity in activities)
