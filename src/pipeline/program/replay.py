"""Tracing a program again from its jaxpr, one equation at a time, so that a pass can change any of them.

Control flow is rebuilt with JAX's public functions, so a hook may change the types of the values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core, source_info_util
from jax.sharding import NamedSharding

from pipeline.program import bodies
from pipeline.program.bodies import AnyJaxpr, Kind
from pipeline.program.program import Program

Carry = list[Array]


class Replay:
    """As it stands it changes nothing. A hook may run more than once for an equation, as JAX traces loops again."""

    _caller: Any = None  # the traceback of the calls that were inlined on the way here

    def apply(self, program: Program) -> Program:
        return program.computing(lambda *inputs: self.jaxpr(program.jaxpr, inputs))

    def jaxpr(self, jaxpr: AnyJaxpr, inputs: Sequence[Array]) -> list[Array]:
        body, caller = bodies.opened(jaxpr), self._caller
        values = dict(zip(body.constvars, map(self.constant, getattr(jaxpr, "consts", ())), strict=True))
        values.update(zip(body.invars, inputs, strict=True))

        def read(atom: core.Var | core.Literal) -> Array:
            return self.constant(atom.val) if isinstance(atom, core.Literal) else values[atom]

        for eqn in body.eqns:
            own: Any = eqn.source_info.traceback
            traceback = own + caller if own and caller else own or caller
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(traceback, name_stack=names), self.context(eqn):
                values.update(zip(eqn.outvars, self.equation(eqn, list(map(read, eqn.invars))), strict=True))
        return list(map(read, body.outvars))

    def changes(self, eqn: core.JaxprEqn) -> bool:
        """The hook that spares work: an equation stays as it is if neither it nor one inside it changes."""
        return True

    def constant(self, value: Array) -> Array:
        """The hook for literals and for arrays that the program closes over."""
        return value

    def aval(self, aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        """The hook for the types among an equation's parameters, and for those of a combiner's scalars."""
        return aval

    def sharding(self, sharding: NamedSharding) -> NamedSharding | None:
        """The hook for the shardings among an equation's parameters."""
        return sharding

    def context(self, eqn: core.JaxprEqn) -> AbstractContextManager[object]:
        """The settings under which the equation was traced: the abstract mesh, XLA's metadata, where it computes."""
        manager: AbstractContextManager[object] = eqn.ctx.manager
        return manager

    def equation(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        """The hook for every equation, at any depth."""
        if not any(map(self.changes, bodies.with_inner(eqn))):
            return bind(eqn, inputs)
        return {
            None: self.primitive,
            Kind.COMBINER: self.primitive,
            Kind.KERNEL: self.kernel,
            Kind.CALL: self.inline,
            Kind.SCOPE: self.scope,
            Kind.JIT: self.jit,
            Kind.STATE: self.run_state,
            Kind.SCAN: self.scan,
            Kind.WHILE: self.while_loop,
            Kind.COND: self.cond,
            Kind.SHARD_MAP: self.shard_map,
        }[bodies.kind_of(eqn)](eqn, inputs)

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        """The hook for the equations that are not gone into."""
        return bind(eqn, inputs, **{name: self.parameter(value) for name, value in eqn.params.items()})

    def kernel(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        return bind(eqn, inputs)

    def parameter(self, value: object) -> object:
        if isinstance(value, NamedSharding):
            return self.sharding(value)
        if isinstance(value, jax.core.ShapedArray):
            return self.aval(value)
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            traced = self._traced(value, [self.parameter(var.aval) for var in bodies.opened(value).invars])
            return traced if isinstance(value, core.ClosedJaxpr) else traced.jaxpr
        return tuple(map(self.parameter, value)) if type(value) is tuple else value

    def inline(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        """So a replayed program keeps no custom derivative."""
        with self._called_from(source_info_util.current().traceback):
            return self.jaxpr(*bodies.called(eqn, inputs))

    def jit(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        placed = list(map(self.placed, inputs, eqn.params["in_shardings"]))
        with jax.named_scope(f"jit({eqn.params['name']})"):
            results = self.inline(eqn, placed)
        return list(map(self.placed, results, eqn.params["out_shardings"]))

    def placed(self, value: Array, sharding: object) -> Array:
        """As a `jit` or a constraint with that sharding would leave it."""
        if not isinstance(sharding, NamedSharding):
            return value
        if sharding.memory_kind == "pinned_host":
            value = jax.device_put(value, jax.memory.Space.Host)
        elif sharding.memory_kind == "device" and jax.typeof(value).memory_space == jax.memory.Space.Host:
            value = jax.device_put(value, jax.memory.Space.Device)
        if (moved := self.sharding(sharding)) is None:
            return value
        place: Callable[..., Array] = (
            jax.sharding.reshard if moved.mesh.are_all_axes_explicit else jax.lax.with_sharding_constraint
        )
        return place(value, NamedSharding(moved.mesh.abstract_mesh, moved.spec))

    def scope(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        name = bodies.body_parameter(eqn)
        traced = self._traced(eqn.params[name], inputs)
        body = traced.jaxpr.replace(
            constvars=[],
            invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars],
            debug_info=traced.jaxpr.debug_info.with_unknown_names(),
        )
        changed = {name: core.ClosedJaxpr(body, ()) if isinstance(eqn.params[name], core.ClosedJaxpr) else body}
        if isinstance(flags := eqn.params.get("prevent_cse"), tuple):  # remat's, one for each operand
            changed["prevent_cse"] = (False,) * len(traced.consts) + flags
        return bind(eqn, [*traced.consts, *inputs], **changed)

    def run_state(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        if not all(eqn.params["is_initialized"]):
            raise bodies.UnknownBodyError(eqn)
        refs: list[Any] = list(map(jax.new_ref, inputs))
        self.inline(eqn, refs)
        return list(map(jax.freeze, refs))

    def scan(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        consts, start, stacked = bodies.scan_operands(eqn, inputs)

        def step(carry: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
            results = self._body(eqn.params["jaxpr"], [*consts, *carry, *items])
            return results[: len(start)], results[len(start) :]

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        end, collected = jax.lax.scan(step, start, stacked, **options)
        return [*end, *collected]

    def while_loop(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        test_consts, body_consts, start = bodies.while_operands(eqn, inputs)

        def goes_on(carry: list[Array]) -> Array:
            return self._body(eqn.params["cond_jaxpr"], [*test_consts, *carry])[0]

        def step(carry: list[Array]) -> list[Array]:
            return self._body(eqn.params["body_jaxpr"], [*body_consts, *carry])

        if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return self.loop(goes_on, step, start)

        def step_unfinished(carry: list[Array]) -> list[Array]:  # under vmap, each row has a test of its own
            going = goes_on(carry)
            return [
                jnp.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)
                for new, old in zip(step(carry), carry, strict=True)
            ]

        return self.loop(lambda carry: goes_on(carry).any(), step_unfinished, start)

    def loop(self, goes_on: Callable[[Carry], Array], step: Callable[[Carry], Carry], start: Carry) -> Carry:
        return jax.lax.while_loop(goes_on, step, start)

    def cond(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        def replayed(branch: AnyJaxpr) -> Callable[[], list[Array]]:
            return lambda: self._body(branch, inputs[1:])

        branches = list(map(replayed, eqn.params["branches"]))
        if platforms := eqn.params.get("branches_platforms"):
            by_name = {
                name: run for names, run in zip(platforms, branches, strict=True) for name in names or ["default"]
            }
            return list(jax.lax.platform_dependent(**by_name))
        return list(jax.lax.switch(inputs[0], branches))

    def shard_map(self, eqn: core.JaxprEqn, inputs: list[Array], **changed: object) -> list[Array]:
        options = {key: eqn.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
        # A plain set, as the traced one may lead back to the mesh that the user wrote.
        options |= {"axis_names": {*eqn.params["newly_manual_axes"]}, **changed}
        return list(jax.shard_map(lambda *shards: tuple(self._body(eqn.params["jaxpr"], shards)), **options)(*inputs))

    def _traced(self, jaxpr: AnyJaxpr, inputs: Sequence[object]) -> core.ClosedJaxpr:
        return jax.make_jaxpr(lambda *values: self._body(jaxpr, values))(*inputs)

    def _body(self, jaxpr: AnyJaxpr, inputs: Sequence[Array]) -> list[Array]:
        """Of an equation that stays, and so keeps the traceback of its call itself."""
        with self._called_from(None):
            return self.jaxpr(jaxpr, inputs)

    @contextmanager
    def _called_from(self, traceback: object) -> Iterator[None]:
        outer, self._caller = self._caller, traceback
        try:
            yield
        finally:
            self._caller = outer


class _Unchanged(Replay):
    def equation(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        return bind(eqn, inputs)


def evaluate(jaxpr: AnyJaxpr, inputs: Sequence[Array]) -> list[Array]:
    """Every equation as it is, with its own source lines and name scopes."""
    return _Unchanged().jaxpr(jaxpr, inputs)


def bind(eqn: core.JaxprEqn, inputs: Sequence[Array], **changed: object) -> list[Array]:
    """The equation as it is, but for the `changed` parameters."""
    results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(results) if eqn.primitive.multiple_results else [results]
