"""The verbs `run` and `plan`: from the command line to a new sweep folder."""

import dataclasses
import os
import re
import shlex
import sys
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from omegaconf import OmegaConf

from pipeline.cli.arguments import Arguments
from pipeline.errors import UsageError
from pipeline.launch import hardware
from pipeline.launch.inspection import inspect_workloads
from pipeline.report.tracking import absolute_uri
from pipeline.sweep import grid, provenance
from pipeline.sweep.compose import Composed, compose
from pipeline.sweep.config import NO_TRACKING, Config
from pipeline.sweep.folder import Manifest, SweepFolder
from pipeline.sweep.points import file_safe
from pipeline.sweep.records import SweepInfo
from pipeline.sweep.target import require_compiler

Verb = Literal["run", "plan"]


def verb_run(arguments: Arguments) -> int:
    return _start("run", arguments)


def verb_plan(arguments: Arguments) -> int:
    return _start("plan", arguments)


def _start(verb: Verb, arguments: Arguments) -> int:
    composed = compose(arguments.overrides, arguments.config_dirs)
    if "--cfg" in arguments.flags:
        print(OmegaConf.to_yaml(composed.shown, resolve="--resolve" in arguments.flags), end="")
        return 0
    folder, notes = _create(verb, composed)

    from pipeline.cli import drive  # only now, with the config known to be good

    return drive.begin(folder, notes)


def _create(verb: Verb, composed: Composed) -> tuple[SweepFolder, list[str]]:
    config = composed.config
    paths = grid.workload_paths(config.grids)
    _refuse_what_has_no_effect(verb, config)
    now = datetime.now(UTC)
    sweep_id = f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"
    default_out = Path("outputs", f"{sweep_id[:-4]}-{file_safe(composed.name)}")
    folder = SweepFolder(Path(config.out).expanduser() if config.out else default_out)
    folder.refuse_if_taken()
    if re.search(r"%[jtAa]" if config.cluster.kind == "local" else r"[%\\'\"]", str(folder.path)):
        raise UsageError(
            f"{folder.path} holds a character that a job's log path cannot, such as %; choose another out."
        )
    uri = NO_TRACKING if str(config.tracking.uri) == NO_TRACKING else absolute_uri(config.tracking.uri, Path.cwd())
    cluster, machines, notes = hardware.resolve(config, planning=verb == "plan")
    config = dataclasses.replace(
        config, cluster=cluster, out=str(folder.path), tracking=dataclasses.replace(config.tracking, uri=uri)
    )
    sizes = {path: sorted(grid.global_sizes(config.grids, path)) for path in paths.values()}
    for devices in {devices for each in config.grids for devices in each.devices}:
        machines.nodes(devices)

    with tempfile.TemporaryDirectory(prefix="shardsweep-") as copies:
        workloads = inspect_workloads(sizes, Path(copies), cluster.env, cluster.startup_timeout_s)
        points = grid.expand(config.grids, workloads, machines)
        environment = {n: v for n, v in os.environ.items() if n.startswith(("XLA_", "JAX_", "NCCL_"))}
        environment.setdefault("XLA_FLAGS", "")  # so that a later shell's flags cannot join in on `resume`
        own_flags = cluster.env.get("XLA_FLAGS", environment["XLA_FLAGS"])
        sweep = SweepInfo(
            id=sweep_id,
            name=composed.name,
            verb=verb,
            created=now.isoformat(timespec="seconds"),
            command=shlex.join(["python", "-m", "pipeline", *sys.argv[1:]]),
            config=dataclasses.asdict(config),
            versions=provenance.versions(*provenance.SUBMITTER_PACKAGES),
            hardware=provenance.hardware(),
            xla_flags=grid.flag_sets(config.grids) | ({"XLA_FLAGS": own_flags} if own_flags else {}),
            commit=provenance.commit(*(path.parent for path in paths.values()), Path.cwd()),
        )
        manifest = Manifest(sweep, str(Path.cwd()), environment, workloads, points)
        try:
            folder.create(manifest, Path(copies))
        except OSError as error:
            raise UsageError(f"cannot write to {folder.path}: {error.strerror or error}.") from None
    return folder, notes


def _refuse_what_has_no_effect(verb: Verb, config: Config) -> None:
    if verb == "plan":
        require_compiler(config.target)
    elif config.target.name != "cpu":
        raise UsageError(f"target={config.target.name} is for the verb `plan`; a run uses the devices that it finds.")
    if "slower" in config.fail_on:
        raise UsageError("fail_on=[slower] is for the verb `compare`; one sweep has nothing to be slower than.")
