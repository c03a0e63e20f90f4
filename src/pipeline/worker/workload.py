"""The workload contract: from a user's module to its strategies."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from pipeline.sweep import schema
from pipeline.sweep.config import FINDING_CODES
from pipeline.sweep.points import PER_SHARD_STRATEGIES, STANDARD_STRATEGIES
from pipeline.wording import suggestion
from pipeline.worker.trouble import ContractError

_VARIANT_KEYS = ("fn", "in_specs", "out_specs", "mesh", "donate", "expected", "place", "jit")


@dataclass(frozen=True)
class Strategy:
    name: str
    fn: Callable[..., Any]
    in_specs: Any  # None: split by the default rule
    out_specs: Any  # None: the compiler's choice
    mesh: dict[str, int]
    donate: tuple[int, ...]
    expected: list[str]
    place: Callable[..., Any] | None = None
    jit: bool = True


@dataclass(frozen=True)
class Workload:
    make_inputs: Callable[[int], Any]
    reference: Callable[..., Any] | None
    tolerance: dict[str, float] | None
    x64: bool
    strategies: dict[str, Strategy]
    is_user_file: Callable[[str], bool]

    @property
    def single(self) -> Strategy:
        return self.strategies["single"]

    def defined_at(self, fn: Callable[..., Any]) -> str | None:
        code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
        if code is None or not self.is_user_file(code.co_filename):
            return None
        return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


def read_workload(module: ModuleType, is_user_file: Callable[[str], bool]) -> Workload:
    names = vars(module)
    for required, signature in (("make_inputs", "make_inputs(size)"), ("fn", "fn(*inputs)")):
        if names.get(required) is None:
            raise ContractError(f"lacks `{required}`; define {signature}.")
    for name in ("make_inputs", "fn", "reference", "per_shard"):
        _function(name, names.get(name))
    for misspelt in ("IN_SPEC", "OUT_SPEC", "VARIANT"):
        if misspelt in names and f"{misspelt}S" not in names:
            raise ContractError(f"defines {misspelt}, which has no effect; did you mean '{misspelt}S'?")

    base = Strategy(
        name="jit",
        fn=names["fn"],
        in_specs=names.get("IN_SPECS"),
        out_specs=names.get("OUT_SPECS"),
        mesh=_mesh("MESH", names.get("MESH", {"x": -1})),
        donate=_positions("DONATE", names.get("DONATE")),
        expected=_codes("EXPECTED", names.get("EXPECTED")),
    )
    strategies = {name: dataclasses.replace(base, name=name) for name in STANDARD_STRATEGIES}
    strategies["single"] = dataclasses.replace(base, name="single", mesh=dict.fromkeys(base.mesh, 1))
    if per_shard := names.get("per_shard"):
        out_specs = jax.P() if base.out_specs is None else base.out_specs
        for name in PER_SHARD_STRATEGIES:
            strategies[name] = dataclasses.replace(base, name=name, fn=per_shard, out_specs=out_specs)
    for name, keys in _mapping("VARIANTS", names.get("VARIANTS", {})).items():
        if name.lower() in (*STANDARD_STRATEGIES, *PER_SHARD_STRATEGIES, *map(str.lower, strategies)):
            raise ContractError(f"has a variant named '{name}', which is another strategy's name; rename it.")
        strategies[name] = _variant(name, _mapping(f"variant '{name}'", keys), base)
    return Workload(
        make_inputs=names["make_inputs"],
        reference=names.get("reference"),
        tolerance=_tolerance(names.get("TOLERANCE")),
        x64=bool(names.get("X64", jax.config.values["jax_enable_x64"])),
        strategies=strategies,
        is_user_file=is_user_file,
    )


def _variant(name: str, keys: Mapping[str, Any], base: Strategy) -> Strategy:
    readers: dict[str, Callable[[str, Any], Any]] = {
        "fn": _function,
        "place": _function,
        "mesh": _mesh,
        "donate": _positions,
        "expected": _codes,
    }
    values = {}
    for key, value in keys.items():
        if key not in _VARIANT_KEYS:
            raise ContractError(f"has the unknown key '{key}' in variant '{name}'; {suggestion(key, _VARIANT_KEYS)}")
        values[key] = readers[key](f"`{key}` in variant '{name}'", value) if key in readers else value
    return dataclasses.replace(base, name=name, **values)


def _function(what: str, value: object) -> object:
    if value is not None and not callable(value):
        raise ContractError(f"has {what} set to {value!r}, which is not a function.")
    return value


def _mapping(what: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise ContractError(f"has {what} set to {value!r}, which is not a dict with names as keys.")
    return value


def _mesh(what: str, value: object) -> dict[str, int]:
    sizes = list(_mapping(what, value).values())
    if not sizes or sizes.count(-1) > 1 or not all(isinstance(n, int) and (n > 0 or n == -1) for n in sizes):
        raise ContractError(f"has {what} set to {value!r}; give each axis a positive size, and at most one -1.")
    return dict(_mapping(what, value))


def _positions(what: str, value: Any) -> tuple[int, ...]:
    positions = () if value is None else tuple(value) if isinstance(value, tuple | list | set | range) else (value,)
    if not all(type(position) is int and position >= 0 for position in positions):
        raise ContractError(f"has {what} set to {value!r}; give positions of inputs, such as (0,).")
    return positions


def _codes(what: str, value: Any) -> list[str]:
    codes = [str(code) for code in (value if isinstance(value, tuple | list | set | frozenset) else [value]) if code]
    for code in codes:
        if code not in FINDING_CODES:
            raise ContractError(f"has the unknown finding '{code}' in {what}; {suggestion(code, FINDING_CODES)}")
    return sorted(codes)


def _tolerance(value: object) -> dict[str, float] | None:
    if value is None:
        return None
    given = _mapping("TOLERANCE", value)
    problem = ContractError(f"has TOLERANCE set to {value!r}; give rtol, atol or both, as numbers from 0 up.")
    if not given or set(given) - {"rtol", "atol"}:
        raise problem
    try:
        return {name: schema.number(given.get(name, 0)) for name in ("rtol", "atol")}
    except ValueError:
        raise problem from None
