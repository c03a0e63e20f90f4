"""Tracing a function again from its jaxpr, one equation at a time, so that a subclass can change any of them.

Control flow is rebuilt with JAX's public functions, so a hook may change the types of the values. Replay under `jit`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import core, source_info_util

Value = Any  # an array, a tracer or a literal
AnyJaxpr = core.Jaxpr | core.ClosedJaxpr

# Calls that only wrap a jaxpr, with its parameter. A replayed program keeps no custom derivative.
WRAPPERS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
}


class Replay:
    """As it stands it changes nothing. A hook may run more than once for an equation, as JAX traces loops again."""

    def function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, replayed."""

        def replayed(*arguments: Any) -> Any:
            closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
            return jax.tree.unflatten(jax.tree.structure(shapes), self.jaxpr(closed, jax.tree.leaves(arguments)))

        return replayed

    def jaxpr(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        body = _opened(jaxpr)
        values = dict(zip(body.constvars, map(self.constant, getattr(jaxpr, "consts", ())), strict=True))
        values.update(zip(body.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            return self.constant(atom.val) if isinstance(atom, core.Literal) else values[atom]

        for eqn in body.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), self.context(eqn):
                values.update(zip(eqn.outvars, self.equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, body.outvars))

    def constant(self, value: Value) -> Value:
        """The hook for literals and for arrays that the function closes over."""
        return value

    def context(self, eqn: core.JaxprEqn) -> AbstractContextManager[Any]:
        """The settings under which the equation was traced, the abstract mesh among them."""
        manager: AbstractContextManager[Any] = eqn.ctx.manager
        return manager

    def equation(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        """The hook for every equation, at any depth. It goes into those that hold a jaxpr, and binds the rest."""
        name = eqn.primitive.name
        if name in WRAPPERS:
            return self.jaxpr(eqn.params[WRAPPERS[name]], inputs)
        nested = {
            "jit": self.jit,
            "remat2": self.remat,
            "scan": self.scan,
            "while": self.while_loop,
            "cond": self.cond,
            "shard_map": self.shard_map,
        }
        return nested.get(name, self.primitive)(eqn, inputs)

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        """The hook for the equations that are not gone into."""
        return bind(eqn, inputs)

    def sharding(self, sharding: jax.sharding.Sharding) -> jax.sharding.Sharding | None:
        """The hook for an inner `jit`'s own shardings. One that is left with none is inlined."""
        return sharding

    def jit(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        given = {
            side: tuple(self.sharding(s) if isinstance(s, jax.sharding.Sharding) else None for s in eqn.params[side])
            for side in ("in_shardings", "out_shardings")
        }
        options: dict[str, Any] = {side: shardings for side, shardings in given.items() if any(shardings)}
        if not options:
            with jax.named_scope(f"jit({eqn.params['name']})"):
                return self.jaxpr(eqn.params["jaxpr"], inputs)
        return list(jax.jit(lambda *values: tuple(self.jaxpr(eqn.params["jaxpr"], values)), **options)(*inputs))

    def remat(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        # Only the primitive can say that it is a backward pass, which XLA must not merge with the forward one.
        traced = jax.make_jaxpr(lambda *values: self.jaxpr(eqn.params["jaxpr"], values))(*inputs)
        prevent_cse = eqn.params["prevent_cse"]
        if isinstance(prevent_cse, tuple):
            prevent_cse = (False,) * len(traced.consts) + prevent_cse
        return bind(eqn, [*traced.consts, *inputs], jaxpr=_with_consts_as_inputs(traced), prevent_cse=prevent_cse)

    def scan(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        consts, start, stacked = scan_inputs(eqn, inputs)

        def step(carry: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
            results = self.jaxpr(eqn.params["jaxpr"], [*consts, *carry, *items])
            return results[: len(start)], results[len(start) :]

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        end, collected = jax.lax.scan(step, start, stacked, **options)
        return [*end, *collected]

    def while_loop(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        test_consts, body_consts, start = while_inputs(eqn, inputs)

        def goes_on(carry: list[Value]) -> Value:
            return self.jaxpr(eqn.params["cond_jaxpr"], [*test_consts, *carry])[0]

        def step(carry: list[Value]) -> list[Value]:
            return self.jaxpr(eqn.params["body_jaxpr"], [*body_consts, *carry])

        if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return jax.lax.while_loop(goes_on, step, start)

        def step_unfinished(carry: list[Value]) -> list[Value]:  # under vmap, each row has a test of its own
            going = goes_on(carry)
            return [
                jax.numpy.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)
                for new, old in zip(step(carry), carry, strict=True)
            ]

        return jax.lax.while_loop(lambda carry: goes_on(carry).any(), step_unfinished, start)

    def cond(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        def replayed(branch: AnyJaxpr) -> Callable[[], list[Value]]:
            return lambda: self.jaxpr(branch, inputs[1:])

        branches = list(map(replayed, eqn.params["branches"]))
        if platforms := eqn.params.get("branches_platforms"):
            by_name = {
                name: run for names, run in zip(platforms, branches, strict=True) for name in names or ["default"]
            }
            return list(jax.lax.platform_dependent(**by_name))
        return list(jax.lax.switch(inputs[0], branches))

    def shard_map(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        return list(mapped(eqn, lambda *blocks: tuple(self.jaxpr(eqn.params["jaxpr"], blocks)))(*inputs))


def bind(eqn: core.JaxprEqn, inputs: Sequence[Value], **changed: Any) -> list[Value]:
    """The equation as it is, but for the `changed` parameters."""
    results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(results) if eqn.primitive.multiple_results else [results]


def mapped(eqn: core.JaxprEqn, body: Callable[..., Any], **changed: Any) -> Callable[..., Any]:
    """Another body under a `shard_map` equation's mesh and specs."""
    options = {key: eqn.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    run: Callable[..., Any] = jax.shard_map(body, **options | {"axis_names": eqn.params["newly_manual_axes"]} | changed)
    return run


def scan_inputs(eqn: core.JaxprEqn, inputs: list[Value]) -> tuple[list[Value], list[Value], list[Value]]:
    """The constants, the first carry, and what is scanned over."""
    if "ft_in" in eqn.params:  # JAX 0.12
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return _in_three(inputs, len(consts), len(carry))
    return _in_three(inputs, eqn.params["num_consts"], eqn.params["num_carry"])


def while_inputs(eqn: core.JaxprEqn, inputs: list[Value]) -> tuple[list[Value], list[Value], list[Value]]:
    """The test's constants, the body's constants, and the first carry."""
    return _in_three(inputs, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def equations(jaxpr: AnyJaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation at any depth, each before those inside it."""
    for eqn in _opened(jaxpr).eqns:
        yield from with_inner(eqn)


def with_inner(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield eqn
    for inner in core.jaxprs_in_params(eqn.params):
        yield from equations(inner)


def constants_in(jaxpr: core.ClosedJaxpr) -> Iterator[Value]:
    """The values that it holds, at any depth."""
    yield from jaxpr.consts
    for eqn in equations(jaxpr):
        yield from (operand.val for operand in eqn.invars if isinstance(operand, core.Literal))
        for value in eqn.params.values():
            for each in value if isinstance(value, tuple) else [value]:
                yield from each.consts if isinstance(each, core.ClosedJaxpr) else ()


def _in_three(values: list[Value], first: int, second: int) -> tuple[list[Value], list[Value], list[Value]]:
    return values[:first], values[first : first + second], values[first + second :]


def _opened(jaxpr: AnyJaxpr) -> core.Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr


def _with_consts_as_inputs(closed: core.ClosedJaxpr) -> core.Jaxpr:
    body = closed.jaxpr
    unnamed = body.debug_info.with_unknown_names()
    opened: core.Jaxpr = body.replace(constvars=[], invars=[*body.constvars, *body.invars], debug_info=unnamed)
    return opened
