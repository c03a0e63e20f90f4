"""Synthetic records and results, shaped like those of a real sweep."""

import math
import random
import re

from pipeline.analysis.statistics import median_interval
from pipeline.results.migration import ADDED, upgraded_record
from pipeline.results.records import FORMAT

VERSIONS = {"python": "3.11.9", "jax": "0.10.2", "jaxlib": "0.10.2", "shardsweep": "0.1.0"}


def time_of(samples, block_sizes, turn_group="turns"):
    median, low, high = median_interval(samples, block_sizes)
    return {
        "median_s": median,
        "ci_low_s": low,
        "ci_high_s": high,
        "samples_s": list(samples),
        "block_sizes": list(block_sizes),
        "turn_group": turn_group,
        "compile_s": 0.1,
        "placement_s": 0.02,
    }


def make_time(seconds=1e-3, *, noise=0.01, blocks=10, block_size=3, turn_group="turns", seed=0):
    rng = random.Random(seed)
    samples = [seconds * rng.lognormvariate(0, noise) for _ in range(blocks * block_size)]
    return time_of(samples, [block_size] * blocks, turn_group)


def make_leaf(path="rows", shape=(1024, 64), spec=("x", None), mesh=None):
    mesh = mesh or {"x": 4}
    names = [[axis] if isinstance(axis, str) else axis or [] for axis in spec]
    parts = [math.prod(mesh[name] for name in axis) for axis in names] + [1] * (len(shape) - len(spec))
    return {
        "path": path,
        "shape": list(shape),
        "dtype": "float32",
        "bytes": 4 * math.prod(shape),
        "spec": list(spec),
        "shard_shape": [-(-length // count) for length, count in zip(shape, parts, strict=True)],
        **ADDED["inputs"],
    }


def make_collective(**overrides):
    return {
        "kind": "all-reduce",
        "result_bytes": 8,
        "result_shapes": [[2]],
        "group_size": 4,
        "mesh_axes": ["x"],
        "executions": 1,
        "in_loop": False,
        "alone": False,
        "sent_bytes": 12,
        "source": "loss.py:21",
        **ADDED["collectives"],
    } | overrides


def make_finding(**overrides):
    return {
        "code": "full_gather",
        "message": "loss.py:18 gathers all of a 4 GiB array onto each of 4 devices. Use pipeline.ops.at.",
        "source": "loss.py:18",
        "source_text": "return x.at[start:stop].set(values)",
        "expected": False,
        **ADDED["findings"],
    } | overrides


def make_record(*, seconds=1e-3, noise=0.01, blocks=10, **overrides):
    """`seconds`, `noise` and `blocks` shape the time; `memory` and `environment` may be partial."""
    defaults = {"workload": "loss", "strategy": "jit", "devices": 4, "processes": 1, "size": 1024, "xla_flags": None}
    axes = {name: overrides.get(name, default) for name, default in defaults.items()}
    axes |= {name: overrides[name] for name in ("params", "asked_mesh", "env") if overrides.get(name)}
    name = re.sub(r"[^\w.]", lambda match: f"%{ord(match[0]):x}", ".".join(map(str, axes.values())))
    status, devices, size = overrides.get("status", "ok"), axes["devices"], axes["size"]
    timed, compiled = status in ("ok", "wrong", "unchecked"), status not in ("failed", "skipped", "pending")
    mesh, whole = {"x": devices}, size * 256
    turn_group = ".".join(str(value) for axis, value in axes.items() if axis not in ("strategy", "asked_mesh"))
    reasons = {
        "wrong": "The output differs from the reference by 0.5, where 1e-05 is allowed.",
        "unchecked": "The reference fits on one device at no size.",
        "failed": "ValueError: operands could not be broadcast together.",
        "skipped": f"Size {size} does not divide among {devices} devices.",
    }
    error = 0.5 if status == "wrong" else 0.0
    check = {"size": size, "max_abs_error": error, "tolerance": 1e-5, "replicas_differ": False}
    failure = {"stage": "compile", "rank": 0, "log": "logs/0.err", "traceback": "Traceback:\n  loss.py:21\nValueError"}
    memory = {
        "per_device_bytes": whole // devices + 256 if compiled else None,
        "temporary_bytes": 0 if compiled else None,
        "unplaced_bytes": None,
        "unsharded_bytes": whole + 256 if compiled else None,
        "limit_bytes": None,
        "peak_bytes": None,
    } | overrides.pop("memory", {})
    environment = {
        "device_kind": "Test CPU",
        "virtual_devices": False,
        "hosts": ["node1"],
        "cpu_count": 8,
        "versions": dict(VERSIONS),
        "xla_flags": "",
        "job": None,
    }
    if overrides.get("environment"):
        overrides["environment"] = environment | overrides["environment"]
    inputs = [make_leaf("rows", (size, 64), ("x", None), mesh), make_leaf("weights", (64,), (), mesh)]
    collectives = [make_collective(group_size=devices)] if devices > 1 else []
    return upgraded_record(
        {
            "id": name,
            **axes,
            "nodes": 1,
            "scaling": "strong",
            "platform": None if status == "pending" else "cpu",
            "status": status,
            "reason": reasons.get(status),
            "check": check if status in ("ok", "wrong") else None,
            "mesh": mesh if compiled else None,
            "inputs": inputs if compiled else None,
            "outputs": [make_leaf("output", (), (), mesh)] if compiled else None,
            "time": make_time(seconds, noise=noise, blocks=blocks, turn_group=turn_group, seed=name) if timed else None,
            "memory": memory,
            "transfers": [] if timed else None,
            "collectives": collectives if compiled else None,
            "bandwidth": None,
            "findings": [],
            "expected": [],
            "source": "loss.py:20",
            "failure": failure if status == "failed" else None,
            "environment": None if status == "pending" else environment,
        }
        | overrides
    )


def make_predicted(compute_s=0.6, exposed_s=0.1, unmodelled=()):
    lines = [("model.py:9", "matmul", compute_s), ("model.py:30", "all-gather", 2 * exposed_s)]
    return {
        "time_s": compute_s + exposed_s,
        "compute_s": compute_s,
        "communication_s": 2 * exposed_s,
        "exposed_s": exposed_s,
        "flops": 3.5e14,
        "utilization": 0.5,
        "limits_s": {"arithmetic": compute_s, "memory": 0.0, "launches": 0.0, "node": exposed_s, "network": 0.0},
        "lines": [{"source": source, "kind": kind, "time_s": seconds} for source, kind, seconds in lines],
        "lower_bound": bool(unmodelled),
        "unmodelled": [{"what": what, "source": "model.py:50"} for what in unmodelled],
    }


def working(per_call, unit="tokens", **overrides):
    """A record of a workload that states its work."""
    record = make_record(**overrides)
    seconds = record["time"]["median_s"] if record["time"] else (record["predicted"] or {}).get("time_s")
    return record | {
        "throughput": {"unit": unit, "per_call": per_call, "per_s": per_call / seconds if seconds else None}
    }


def make_results(points, **overrides):
    """Results around `points`. Overrides are fields of `sweep`; `config` may be partial."""
    points = list(points)
    planned = any(point["status"] == "planned" for point in points)
    config = {"min_difference": 0.05, "target": {"name": "cpu", "measured": None}, "fail_on": []} | overrides.pop(
        "config", {}
    )
    sweep = {
        "id": "20260101-120000-abcd",
        "name": "example",
        "verb": "plan" if planned else "run",
        "created": "2026-01-01T12:00:00+00:00",
        "command": "python -m pipeline +sweep=example",
        "config": config,
        "versions": dict(VERSIONS),
        "hardware": {
            "cpu_count": 8,
            "devices": sorted({point["environment"]["device_kind"] for point in points if point["environment"]}),
        },
        "xla_flags": {},
        "commit": None,
    } | overrides
    return {"format": FORMAT, "sweep": sweep, "points": points}
