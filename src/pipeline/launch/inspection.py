"""Asking a short CPU subprocess what the workloads offer, so that this process never runs a user's code."""

import ast
import functools
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.config.sections import Cluster
from pipeline.errors import UsageError
from pipeline.launch import warm
from pipeline.launch.sbatch import as_on_the_nodes
from pipeline.results.axes import Value
from pipeline.results.files import read_json, write_json
from pipeline.results.launches import tail
from pipeline.results.points import PER_SHARD_STRATEGIES, STANDARD_STRATEGIES, WorkloadInfo
from pipeline.timing_lock import scratch


def inspect_as_the_nodes_would(
    sizes: Mapping[Path, Sequence[int]],
    copies: Path,
    cluster: Cluster,
    argument_sets: Mapping[Path, Sequence[Mapping[str, Value]]],
) -> dict[str, WorkloadInfo]:
    """With our own Python if that serves, since `cluster.setup` and `cluster.python` need not work on this machine."""
    inspect = functools.partial(inspect_workloads, sizes, copies, cluster.env, cluster.startup_timeout_s, argument_sets)
    try:
        return inspect()
    except UsageError as error:
        if not (cluster.python or cluster.setup):
            raise
        try:
            return inspect(cluster)
        except UsageError as second:
            both = f"{error} Through cluster.setup and cluster.python: {second}"
            raise UsageError(str(error) if str(second) == str(error) else both) from None


def inspect_workloads(
    sizes: Mapping[Path, Sequence[int]],
    copies: Path,
    env: Mapping[str, str],
    timeout_s: float,
    argument_sets: Mapping[Path, Sequence[Mapping[str, Value]]],
    through: Cluster | None = None,
) -> dict[str, WorkloadInfo]:
    """Also copies each workload, with the user's modules that it imports, into `copies`."""
    for path in sizes:
        parse(path)
    infos: dict[str, WorkloadInfo] = {}
    while left := [path for path in sizes if path.stem not in infos]:
        with tempfile.TemporaryDirectory(prefix="shardsweep-") as folder:
            request, log = Path(folder, "request.json"), Path(folder, "log")
            asked = [(str(path), str(copies / path.stem), sizes[path], argument_sets[path]) for path in left]
            write_json(request, asked, durable=False)
            ending = _run(request, log, env, timeout_s, through)
            for number, path in enumerate(left):
                answer = read_json(request.with_name(f"answer-{number}.json"))
                if answer is None:
                    _refuse_namesake(log)
                    last = "".join(f": {line.strip()[:200].rstrip('.')}" for line in tail(log, 1))
                    raise UsageError(f"importing {path.name} {ending}{last}.")
                if "error" in answer:
                    raise UsageError(answer["error"])
                infos[path.stem] = WorkloadInfo(**answer)
                if not request.with_name(f"done-{number}").exists():
                    break  # make_inputs took the process down, which its points will report
    return infos


def _run(request: Path, log: Path, env: Mapping[str, str], timeout_s: float, through: Cluster | None) -> str:
    arguments = ["pipeline.worker.inspect_workloads", str(request)]
    on_nodes = through and as_on_the_nodes(through, ["-m", *arguments], {"JAX_PLATFORMS": "cpu"})
    command, further = on_nodes or (None, {})
    env = {**os.environ, **env, **further, **warm.jax_variables("cpu")}
    with log.open("w") as output:
        files = {1: output.fileno(), 2: output.fileno()}
        fork = None if command else warm.forked(scratch().name, arguments, env, files, timeout_s)
        process = fork or subprocess.Popen(
            command or [sys.executable, "-m", *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        return f"ended Python with status {process.wait(timeout_s)}"
    except subprocess.TimeoutExpired:
        return f"took longer than cluster.startup_timeout_s={timeout_s:g}"
    finally:
        process.kill()
        process.wait()


def _refuse_namesake(log: Path) -> None:
    """Jobs start in the current folder, as the subprocess did, so a file there hides a module of the same name."""
    for path in sorted(Path.cwd().glob("*.py")):
        if path.stem in (*sys.stdlib_module_names, "jax", "numpy") and str(path) in log.read_text(errors="replace"):
            raise UsageError(f"{path} hides Python's module '{path.stem}'; rename it, or run from another folder.")


def parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as an invalid escape, which the job's log will show
            return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        place = f"{path.name}:{error.lineno}" if error.lineno else path.name
        raise UsageError(f"{place} has a syntax error: {error.msg.rstrip('.')}.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def strategies_as_written(path: Path) -> list[str] | None:
    """A workload's strategies without running it; None unless its VARIANTS, or its neighbour's, has plain keys."""
    names = _definitions(path)
    variants = names.get("VARIANTS", ast.Dict([], []))
    if (
        isinstance(variants, ast.Attribute)
        and (neighbour := path.with_name(f"{ast.unparse(variants.value)}.py")).exists()
    ):
        variants = _definitions(neighbour).get(variants.attr, variants)
    if not isinstance(variants, ast.Dict) or not all(isinstance(key, ast.Constant) for key in variants.keys):
        return None
    own = [str(key.value) for key in variants.keys if isinstance(key, ast.Constant)]
    return [*STANDARD_STRATEGIES, *(PER_SHARD_STRATEGIES if "per_shard" in names else ()), *own]


def _definitions(path: Path) -> dict[str, ast.AST]:
    names: dict[str, ast.AST] = {}
    for node in parse(path).body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = node
        elif isinstance(node, ast.Assign):
            names |= {target.id: node.value for target in node.targets if isinstance(target, ast.Name)}
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
            names[node.target.id] = node.value
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: node for alias in node.names}
    return names
