"""From a checked config to a new sweep folder, or to one sentence and no folder."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pipeline import provenance
from pipeline.config import catalogue, grid
from pipeline.config.compose import Composed
from pipeline.config.sections import NO_TRACKING, ONLY_IN_COMPARE, Config
from pipeline.errors import UsageError
from pipeline.invocation import program
from pipeline.launch import hardware
from pipeline.launch.inspection import inspect_as_the_nodes_would
from pipeline.launch.sbatch import named_cluster
from pipeline.launch.scripts import refuse_unfit_interpreters
from pipeline.launch.xla_flags import refuse_bad_flags
from pipeline.privacy import Secrets, holds_a_label
from pipeline.results.axes import file_safe
from pipeline.results.commands import parse_command
from pipeline.results.folder import Manifest, SweepFolder
from pipeline.results.points import Point
from pipeline.results.records import SweepInfo
from pipeline.targets import require_compiler
from pipeline.tracking import absolute_uri

Verb = Literal["run", "plan"]
_MOST_VIRTUAL_DEVICES = 2048  # in one process of XLA's CPU backend


def create_sweep(verb: Verb, composed: Composed) -> tuple[SweepFolder, list[str]]:
    """The folder, and notes for the user."""
    try:
        folder, notes = _create_sweep(verb, composed)
    except UsageError as error:  # a workload's own error may quote what it was given
        raise UsageError(Secrets(dataclasses.asdict(composed.config)).scrubbed(str(error))) from None
    return folder, list(map(folder.manifest.secrets.scrubbed, notes))


def _create_sweep(verb: Verb, composed: Composed) -> tuple[SweepFolder, list[str]]:
    config = composed.config
    paths, scripts = grid.workload_paths(config.grids), grid.script_infos(config.grids)
    _refuse_what_has_no_effect(verb, config)
    _refuse_labels(config)
    now = datetime.now(UTC)
    sweep_id = f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"
    folder = _free_folder(config, Path("outputs", f"{sweep_id[:-4]}-{file_safe(composed.name)}"))
    uri = tracking_uri(config)
    cluster, machines, notes = hardware.resolve(config, planning=verb == "plan")
    config = dataclasses.replace(
        config, cluster=cluster, out=str(folder.path), tracking=dataclasses.replace(config.tracking, uri=uri)
    )
    sizes = {path: sorted(grid.global_sizes(config.grids, path)) for path in paths.values()}
    arguments = {path: grid.argument_sets(config.grids, path) for path in paths.values()}
    _refuse_impossible_devices(verb, config, machines)

    with tempfile.TemporaryDirectory(prefix="shardsweep-") as copies:
        workloads = inspect_as_the_nodes_would(sizes, Path(copies), cluster, arguments) | scripts
        files = _copy_scripts(config, Path(copies))
        points = grid.expand(config.grids, workloads, machines, composed.borrowed)
        environment = {n: v for n, v in os.environ.items() if n.startswith(("XLA_", "JAX_", "NCCL_"))}
        environment.setdefault("XLA_FLAGS", "")  # so that a later shell's flags cannot join in on `resume`
        own_flags = cluster.env.get("XLA_FLAGS", environment["XLA_FLAGS"])
        environment |= named_cluster() if cluster.kind == "slurm" else {}
        swept = {point.env.get("XLA_FLAGS", "") for point in points}
        refuse_bad_flags([own_flags, *grid.flag_sets(config.grids).values(), *swept], cluster)
        refuse_unfit_interpreters(points, os.environ | cluster.env, compiles_for_gpu=config.target.platform == "gpu")
        sweep = SweepInfo(
            id=sweep_id,
            name=composed.name,
            verb=verb,
            created=now.isoformat(timespec="seconds"),
            command=shlex.join([*program().split(), *sys.argv[1:]]),
            config=dataclasses.asdict(config),
            versions=provenance.versions(*provenance.SUBMITTER_PACKAGES),
            hardware=provenance.hardware(),
            xla_flags=grid.flag_sets(config.grids) | ({"XLA_FLAGS": own_flags} if own_flags else {}),
            commit=provenance.commit(*(path.parent for path in (*paths.values(), *files)), Path.cwd()),
        )
        settings = {"config": sweep["config"], "scripts": _commands(points)}
        secrets = Secrets(settings)
        manifest = Manifest(
            sweep, str(Path.cwd()), environment, workloads, secrets.labelled(points), secrets.among(settings)
        )
        try:
            folder.create(manifest, Path(copies))
        except OSError as error:
            raise UsageError(f"cannot write to {folder.path}: {error.strerror or error}.") from None
    return folder, [*composed.notes, *notes, *grid.omissions(config.grids, workloads, machines, points)]


def _commands(points: list[Point]) -> list[dict[str, list[str]]]:
    """A parameter is secret too if it is filled in after a flag such as --token."""
    commands = dict.fromkeys(tuple(point.script.command) for point in points if point.script)
    return [{"script": list(command)} for command in commands]


def _refuse_labels(config: Config) -> None:
    for each in config.grids:
        values = [
            (f"{key}.{n}", v) for key in ("params", "env") for n, axis in getattr(each, key).items() for v in axis
        ]
        for name, value in [*values, ("script", each.script)]:
            if holds_a_label(value, name):
                raise UsageError(f"{name} holds *** where a secret was hidden; give {name} again, with the secret.")


def _copy_scripts(config: Config, copies: Path) -> list[Path]:
    """For quoting their lines. The points run the files themselves, which are returned."""
    commands = [parse_command(each.script) for each in config.grids if each.script]
    files = {each.name: Path(each.file).absolute() for each in commands if each.file and Path(each.file).is_file()}
    for name, path in files.items():
        (copies / name).mkdir()
        try:
            shutil.copy(path, copies / name)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    return list(files.values())


def tracking_uri(config: Config) -> str:
    return NO_TRACKING if str(config.tracking.uri) == NO_TRACKING else absolute_uri(config.tracking.uri, Path.cwd())


def _free_folder(config: Config, default: Path) -> SweepFolder:
    out = catalogue.expanded(config.out) if config.out else default
    try:
        folder = SweepFolder(out)
        folder.refuse_if_taken()
        nearest = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        raise UsageError(f"cannot write to {out}: {getattr(error, 'strerror', error)}.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        problem = "is not writable" if nearest.is_dir() else "is a file"
        raise UsageError(f"cannot write to {folder.path}, because {nearest} {problem}; choose another out.")
    if found := re.search(r"%[jtAa]" if config.cluster.kind == "local" else r"[%\\'\"]", str(folder.path)):
        raise UsageError(f"{folder.path} holds {found[0]}, which a job's log path cannot; choose another out.")
    return folder


def _refuse_impossible_devices(verb: Verb, config: Config, machines: grid.Machines) -> None:
    counts = sorted({devices for each in config.grids for devices in each.counts})
    local_cpu = config.cluster.kind == "local" and config.cluster.platform == "cpu"
    if (config.target.platform == "cpu" if verb == "plan" else local_cpu) and counts[-1] > _MOST_VIRTUAL_DEVICES:
        raise UsageError(
            f"devices={counts[-1]} is above the limit of {_MOST_VIRTUAL_DEVICES:,} virtual CPU devices; "
            "`plan target=h100` compiles for more."
        )
    if (
        most := max((n for each in config.grids if each.script for n in each.counts), default=0)
    ) > _MOST_VIRTUAL_DEVICES and verb == "plan":
        raise UsageError(f"devices={most} is above the {_MOST_VIRTUAL_DEVICES:,} on which a script can be planned.")
    for devices in counts:
        machines.nodes(devices)


def _refuse_what_has_no_effect(verb: Verb, config: Config) -> None:
    for asked in {"size=max" if each.sought == "size" else "devices=min" for each in config.grids if each.sought}:
        if verb == "run":
            raise UsageError(f"{asked} is for the verbs `plan` and `search`; a run takes the number that they find.")
        if not (config.device_memory or config.target.limit_bytes):
            raise UsageError(f"{asked} needs a limit to the memory; give a target such as h100, or device_memory.")
    if verb != "run" and config.profile:
        raise UsageError(f"profile=true measures calls, and `{verb}` makes none; a GPU plan predicts each line's time.")
    if verb == "plan":
        if any(not each.script for each in config.grids):  # a script is compiled by its own Python
            require_compiler(config.target)
    elif config.target.name != "cpu":
        raise UsageError(
            f"target={config.target.name} is for the verb `plan`; to run on the devices at hand, give target=cpu."
        )
    elif config.target.device_memory_size is not None:
        raise UsageError("target.device_memory_size is for the verb `plan`; a run takes device_memory.")
    for name in (name for name in config.fail_on if name in ONLY_IN_COMPARE):
        raise UsageError(f"fail_on=[{name}] is for the verb `compare`; one sweep has nothing to be compared with.")
