"""Where a sweep's numbers came from, as labelled lines."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.analysis.phrases import some
from pipeline.analysis.selection import device_kinds, on_virtual_devices
from pipeline.privacy import public_config, public_sweep
from pipeline.results.records import Results
from pipeline.wording import counted, format_bytes


def provenance(results: Results) -> dict[str, str]:
    sweep, points = public_sweep(results["sweep"]), results["points"]
    places = [point["environment"] for point in points if point["environment"]]
    others = {
        (name, v) for place in places for name, v in place["versions"].items() if sweep["versions"].get(name) != v
    }
    virtual = " (virtual devices)" if on_virtual_devices(points) else ""
    lines = {
        "Sweep": sweep["id"],
        "Created": sweep["created"],
        "Command": sweep["command"],
        "Commit": sweep["commit"] or "",
        "Compiled for" if sweep["verb"] != "run" else "Devices": some(device_kinds(points)) + virtual,
        "Hosts": some(sorted({host for place in places for host in place["hosts"]}), 12),
        "Submitted from": _machine(sweep["hardware"]),
        "Versions": _pairs(sweep["versions"]),
        "Versions on the workers": ", ".join(f"{name} {version}" for name, version in sorted(others)),
        "XLA flags": "\n".join(f"{name}: {flags or '(none)'}" for name, flags in sorted(sweep["xla_flags"].items())),
    }
    return {label: text for label, text in lines.items() if text}


def config_text(results: Results) -> str:
    config = sorted(public_config(results["sweep"]["config"]).items())
    return "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False, sort_keys=True)}" for key, value in config)


def _pairs(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in sorted(values.items()) if value is not None)


def _machine(hardware: Mapping[str, Any]) -> str:
    cores, memory = hardware.get("cpu_count"), hardware.get("memory_bytes")
    parts = [hardware.get(key) for key in ("host", "system", "cpu")]
    return ", ".join(filter(None, [*parts, cores and counted(cores, "core"), memory and format_bytes(memory)]))
