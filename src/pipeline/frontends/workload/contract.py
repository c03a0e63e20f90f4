"""The workload contract: from a user's module to its strategies."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from pipeline.failures import ContractError, NotApplicableError
from pipeline.program import meshes
from pipeline.results.codes import fault_in_expectation
from pipeline.results.points import PER_SHARD_STRATEGIES, STANDARD_STRATEGIES
from pipeline.results.records import Throughput
from pipeline.wording import suggestion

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
    own_mesh: bool = False  # `mesh.AXIS` does not apply
    explicit: tuple[str, ...] = ()  # the mesh's Explicit axes
    knows_mesh: bool = False  # `build` made its functions for one mesh
    make_inputs: Callable[[int], Any] | None = None  # from the same `build` as `fn`
    work: Callable[[int], object] | None = None

    def throughput(self, size: int) -> Throughput | None:
        if self.work is None:
            return None
        done = self.work(size)
        unit, amount = next(iter(done.items())) if isinstance(done, Mapping) and len(done) == 1 else (None, None)
        if not (unit and isinstance(unit, str) and isinstance(amount, numbers.Real) and 0 < float(amount) < math.inf):
            raise ContractError(
                f"has a `work` that returns {done!r}; return one unit and a positive amount, such as {{'tokens': 64}}."
            )
        per_call = int(amount) if isinstance(amount, numbers.Integral) else float(amount)
        return Throughput(unit=unit, per_call=per_call, per_s=None)


@dataclass(frozen=True)
class Workload:
    make_inputs: Callable[[int], Any]
    reference: Callable[..., Any] | None
    tolerance: dict[str, float] | None
    x64: bool
    vary_inputs: bool
    strategies: dict[str, Strategy]
    rebuild: "Callable[[Mesh], Workload] | None" = None

    def strategy_on(self, name: str, asked_mesh: Mapping[str, int], devices: Sequence[jax.Device]) -> Strategy:
        strategy = self._offered(name)
        sizes = strategy.mesh if strategy.own_mesh else strategy.mesh | dict(asked_mesh)
        if self.rebuild is not None and name != "single":
            strategy = self.rebuild(meshes.build_mesh(sizes, devices, explicit=strategy.explicit))._offered(name)
        return dataclasses.replace(strategy, mesh=sizes, knows_mesh=self.rebuild is not None)

    def _offered(self, name: str) -> Strategy:
        if name not in self.strategies:
            raise NotApplicableError(f"For these parameters and this mesh, `build` offers no strategy '{name}'.")
        return self.strategies[name]

    @property
    def single(self) -> Strategy:
        return self.strategies["single"]


def read_names(names: Mapping[str, Any]) -> Workload:
    """`names` are a module's, with what its `build` returned on top."""
    for required, signature in (("make_inputs", "make_inputs(size)"), ("fn", "fn(*inputs)")):
        if names.get(required) is None:
            raise ContractError(f"lacks `{required}`; define {signature}, or return it from build(mesh).")
    for name in ("make_inputs", "fn", "reference", "per_shard"):
        function(name, names.get(name))
    for misspelt in ("IN_SPEC", "OUT_SPEC", "VARIANT", "VARY_INPUT"):
        if misspelt in names and f"{misspelt}S" not in names:
            raise ContractError(f"defines {misspelt}, which has no effect; did you mean '{misspelt}S'?")

    base = Strategy(
        name="jit",
        fn=names["fn"],
        in_specs=names.get("IN_SPECS"),
        out_specs=names.get("OUT_SPECS"),
        mesh=mesh_of(names),
        donate=positions("DONATE", names.get("DONATE")),
        expected=finding_codes("EXPECTED", names.get("EXPECTED")),
        make_inputs=names["make_inputs"],
        work=_work(names.get("work")),
    )
    strategies = {name: dataclasses.replace(base, name=name) for name in STANDARD_STRATEGIES}
    strategies["single"] = dataclasses.replace(base, name="single", mesh=dict.fromkeys(base.mesh, 1), own_mesh=True)
    strategies["explicit"] = dataclasses.replace(base, name="explicit", explicit=tuple(base.mesh))
    if per_shard := names.get("per_shard"):
        out_specs = jax.P() if base.out_specs is None else base.out_specs
        for name in PER_SHARD_STRATEGIES:
            strategies[name] = dataclasses.replace(base, name=name, fn=per_shard, out_specs=out_specs)
    for name, keys in _mapping("VARIANTS", names.get("VARIANTS") or {}).items():
        if name.lower() in (*STANDARD_STRATEGIES, *PER_SHARD_STRATEGIES, *map(str.lower, strategies)):
            raise ContractError(f"has a variant named '{name}', which is another strategy's name; rename it.")
        strategies[name] = _variant(name, _mapping(f"variant '{name}'", keys), base)
    return Workload(
        make_inputs=names["make_inputs"],
        reference=names.get("reference"),
        tolerance=tolerance_bounds(names.get("TOLERANCE")),
        x64=bool(names.get("X64", jax.config.values["jax_enable_x64"])),
        vary_inputs=flag("VARY_INPUTS", names.get("VARY_INPUTS", True)),
        strategies=strategies,
    )


def mesh_of(names: Mapping[str, Any]) -> dict[str, int]:
    return mesh_sizes("MESH", names.get("MESH", {"x": -1}))


def _work(work: object) -> Callable[[int], object] | None:
    """A module may use the name for something else, such as a function of its arrays. Ours takes `size`."""
    return work if inspect.isfunction(work) and list(inspect.signature(work).parameters)[:1] == ["size"] else None


def _variant(name: str, keys: Mapping[str, Any], base: Strategy) -> Strategy:
    readers: dict[str, Callable[[str, Any], Any]] = {
        "fn": function,
        "place": function,
        "mesh": mesh_sizes,
        "donate": positions,
        "expected": finding_codes,
    }
    values = {}
    for key, value in keys.items():
        if key not in _VARIANT_KEYS:
            raise ContractError(f"has the unknown key '{key}' in variant '{name}'; {suggestion(key, _VARIANT_KEYS)}")
        values[key] = readers[key](f"`{key}` in variant '{name}'", value) if key in readers else value
    return dataclasses.replace(base, name=name, own_mesh="mesh" in values, **values)


def function(what: str, value: Callable[..., object] | None) -> Callable[..., object] | None:
    if value is not None and not callable(value):
        raise ContractError(f"has {what} set to {value!r}, which is not a function.")
    return value


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ContractError(f"has {what} set to {value!r}; give True or False.")
    return value


def _mapping(what: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise ContractError(f"has {what} set to {value!r}, which is not a dict with names as keys.")
    return value


def mesh_sizes(what: str, value: object) -> dict[str, int]:
    sizes = list(_mapping(what, value).values())
    if not sizes or sizes.count(-1) > 1 or not all(isinstance(n, int) and (n > 0 or n == -1) for n in sizes):
        raise ContractError(f"has {what} set to {value!r}; give each axis a positive size, and at most one -1.")
    return dict(_mapping(what, value))


def positions(what: str, value: Any) -> tuple[int, ...]:
    given = () if value is None else tuple(value) if isinstance(value, tuple | list | set | range) else (value,)
    if not all(type(position) is int and position >= 0 for position in given):
        raise ContractError(f"has {what} set to {value!r}; give positions of inputs, such as (0,).")
    return given


def finding_codes(what: str, value: Any) -> list[str]:
    codes = [str(code) for code in (value if isinstance(value, tuple | list | set | frozenset) else [value]) if code]
    for code in codes:
        if fault := fault_in_expectation(code):
            raise ContractError(f"has the unknown finding '{code}' in {what}; {fault}")
    return sorted(codes)


def tolerance_bounds(value: object) -> dict[str, float] | None:
    if value is None:
        return None
    given = _mapping("TOLERANCE", value)
    problem = ContractError(f"has TOLERANCE set to {value!r}; give rtol, atol or both, as numbers from 0 up.")
    if not given or set(given) - {"rtol", "atol"}:
        raise problem
    try:
        bounds = {name: float(given.get(name, 0)) for name in ("rtol", "atol")}
    except (TypeError, ValueError):
        raise problem from None
    if not all(0 <= bound < math.inf for bound in bounds.values()):
        raise problem
    return bounds
