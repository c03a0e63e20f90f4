"""The short CPU subprocess that opens workloads for the submitting process, which never imports a user's code.

python -m pipeline.worker.inspect_workloads REQUEST: the answers are written beside the request as they are known.
"""

import contextlib
import dataclasses
import inspect
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from pipeline.failures import ContractError, raised
from pipeline.frontends.workload.building import BUILDING, parameters_of, read_workload
from pipeline.frontends.workload.contract import Strategy, Workload
from pipeline.frontends.workload.making import Made, make, spec_name
from pipeline.frontends.workload.source import FrozenSource
from pipeline.program import meshes
from pipeline.program.settings import settings_kept
from pipeline.results.axes import Value
from pipeline.results.files import read_json, write_json
from pipeline.results.points import PER_SHARD_STRATEGIES, WorkloadInfo
from pipeline.wording import counted
from pipeline.worker.watch import leave

# Sizes up to this are taken to be harmless to build. For larger ones, the memory is extrapolated from small ones.
_HARMLESS_SIZE = 256
_PROBE_SIZES = ((32, 64, 128), (60, 120, 240), (256, 512, 1024), (1000, 2000, 4000))
_HARMLESS_BYTES = 256 << 20
_MOST_BUILDS = 64
_WHY_ONE_DEVICE = "`build` is called with a mesh of one device, as well as with each point's."

BuildArguments = dict[str, Value]


def describe(
    path: Path,
    copies: Path,
    sizes: list[int],
    argument_sets: list[BuildArguments],
    answer: Callable[[WorkloadInfo], None],
) -> None:
    source = FrozenSource(path, copies)
    module = source.load()
    x64 = bool(vars(module).get("X64", jax.config.values["jax_enable_x64"]))
    if x64 and not jax.config.values["jax_enable_x64"]:  # the file may have made arrays in 32 bits
        jax.config.update("jax_enable_x64", True)
        source.unload()
        module = source.load()
    jax.config.update("jax_enable_x64", x64)
    info = WorkloadInfo(path.stem, str(path), [], x64, None, None, *parameters_of(module))
    workload, *others = builds = _builds(module, info, argument_sets)
    strategies = {name: strategy for build in builds for name, strategy in build.strategies.items()}
    for strategy in _with_own_specs(workload):
        meshes.check_spec_names(spec_name("in_specs", strategy), strategy.in_specs, list(strategy.mesh))
        meshes.check_spec_names(spec_name("out_specs", strategy), strategy.out_specs, list(strategy.mesh))
    if problem := _refusal(workload.make_inputs, 1):
        raise ContractError(f"has a make_inputs that cannot take `size` alone: {problem}.")
    own_mesh = [name for name, strategy in strategies.items() if strategy.own_mesh]
    info = dataclasses.replace(info, strategies=list(strategies), mesh=strategies["jit"].mesh, own_mesh=own_mesh)
    answer(info)  # enough to go on with, should make_inputs crash or hang

    if max(sizes) > _HARMLESS_SIZE and not others:  # one set of parameters says nothing of another's
        info = dataclasses.replace(info, host_bytes=_host_bytes_law(workload))
        answer(info)
    smallest = min(sizes)
    harmless = smallest <= _HARMLESS_SIZE or (not others and info.host_bytes_at(smallest) < _HARMLESS_BYTES)
    made = _made_or_none(workload, smallest if harmless else _HARMLESS_SIZE)
    if made is not None:
        for strategy in _with_own_specs(workload):
            made.specs(strategy)
        _check_arity(workload, len(made.shapes))
        workload.single.throughput(smallest)
        if workload.single.in_specs is None:
            answer(dataclasses.replace(info, default_specs=_default_choice(workload, made)))
    source.unload()


def _builds(module: ModuleType, info: WorkloadInfo, sets: list[BuildArguments]) -> list[Workload]:
    """Variants may depend on the parameters. Values that `build` refuses fail their own points, unless all do."""
    taken = [{name: value for name, value in arguments.items() if info.takes(name)} for arguments in sets or [{}]]
    distinct = list({json.dumps(arguments, sort_keys=True): arguments for arguments in taken}.values())
    builds, errors = list[Workload](), list[Exception]()
    for arguments in distinct[:: math.ceil(len(distinct) / _MOST_BUILDS)]:
        try:
            with settings_kept() if builds else contextlib.nullcontext():
                builds.append(read_workload(module, arguments))
        except ContractError:
            raise
        except Exception as error:
            errors.append(error)
    if not builds:
        raise ContractError(f"{raised(errors[0], BUILDING, whole=True)} {_WHY_ONE_DEVICE}")
    return builds


def _with_own_specs(workload: Workload) -> list[Strategy]:
    return [workload.strategies["jit"], *workload.strategies.values()]  # `jit` first: its specs are the module's


def _made_or_none(workload: Workload, size: int, *, alone: bool = False) -> Made | None:
    try:
        return make(workload, size, alone=alone)
    except ContractError:
        raise
    except (Exception, SystemExit):  # other sizes may work; if not, their points fail with the traceback
        return None


def _host_bytes_law(workload: Workload) -> list[float] | None:
    """c, a and k such that make_inputs builds c + a * size**k bytes outside JAX, from three sizes that double."""
    for sizes in _PROBE_SIZES:
        measured = []
        for size in sizes:
            if (made := _made_or_none(workload, size, alone=True)) is None:
                break
            if made.inputs.host_bytes == 0:
                return None
            measured.append(made.inputs.host_bytes)
        else:
            small, middle, large = measured
            if not small < middle < large:
                return [large, 0, 0]
            power = max(0.5, math.log2((large - middle) / (middle - small)))
            factor = (large - middle) / (sizes[2] ** power - sizes[1] ** power)
            return [large - factor * sizes[2] ** power, factor, power]
    return None


def _check_arity(workload: Workload, inputs: int) -> None:
    functions = {"`fn`": workload.single.fn, "`reference`": workload.reference}
    for name, strategy in workload.strategies.items():
        if strategy.place is None:  # else `place` decides what the function gets
            functions["`per_shard`" if name in PER_SHARD_STRATEGIES else f"the `fn` of '{name}'"] = strategy.fn
    for name, function in functions.items():
        if function is not None and (problem := _refusal(function, inputs)):
            raise ContractError(f"makes {counted(inputs, 'input')}, which {name} cannot take: {problem}.")


def _refusal(function: Callable[..., Any], arguments: int) -> str | None:
    try:
        # A decorator may supply arguments, so only the outermost signature is binding.
        signature = inspect.signature(function, follow_wrapped=not inspect.isfunction(function))
    except (TypeError, ValueError):  # not every callable has a signature
        return None
    try:
        signature.bind(*range(arguments))
    except TypeError as error:
        return str(error)
    return None


def _default_choice(workload: Workload, made: Made) -> str:
    specs = made.specs(workload.strategies["jit"])
    split = [
        f"{path} on axis {len(spec) - 1}" for path, spec in zip(made.inputs.paths, specs, strict=True) if len(spec)
    ]
    if not split:
        return "no input has an axis that grows with `size`, so all are replicated and nothing is split"
    shown = ", ".join(split[:6]) + (f" and {len(split) - 6} more" if len(split) > 6 else "")
    whole = [path for path, spec in zip(made.inputs.paths, specs, strict=True) if not len(spec)]
    rest = ", ".join(whole) if len(whole) <= 6 else "the rest"
    return f"splitting {shown}" + (f"; replicating {rest}" if whole else "")


def main(request: Path) -> None:
    for number, (name, copies, sizes, argument_sets) in enumerate(read_json(request)):
        path, reply = Path(name), request.with_name(f"answer-{number}.json")

        def answer(info: WorkloadInfo, reply: Path = reply) -> None:
            write_json(reply, dataclasses.asdict(info), durable=False)

        try:
            with settings_kept():
                describe(path, Path(copies), sizes, argument_sets, answer)
        except ContractError as error:
            write_json(reply, {"error": f"{path.name} {error.problem}"})
            return
        except SyntaxError as error:
            place = f"{Path(error.filename or name).name}:{error.lineno}"
            write_json(reply, {"error": f"{place} has a syntax error: {error.msg}."})
            return
        except SystemExit:
            problem = "exits while being imported; put its script part under `if __name__ == '__main__':`."
            write_json(reply, {"error": f"{path.name} {problem}"})
            return
        except Exception as error:
            write_json(reply, {"error": f"{path.name} {raised(error, 'being imported')}"})
            return
        (request.parent / f"done-{number}").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    leave(0)
