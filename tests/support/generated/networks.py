"""A small network: its forward pass, its loss, or a training step."""

import math

from support.generated import layers
from support.generated.text import Function, header, indented, mesh_argument, spec, spelt

_AXIS_NAMES = {"tensor": ["model", "tp"], "sequence": ["seq", "sp"], "expert": ["expert", "ep"], "pipeline": ["stage"]}
_TENSOR = [layers.megatron_mlp, layers.scattered_mlp, layers.row_parallel, layers.sharded_heads]
_SEQUENCE = [layers.sinusoids, layers.gathered_attention, layers.exchanged_heads, layers.ring_attention]
_SEQUENCE += [layers.token_shift, layers.running_sum]


class Network:
    def __init__(self, random, kind):
        self.random, self.kind = random, kind
        self.axis = None if kind == "data" else random.choice(_AXIS_NAMES[kind])
        self.data = random.choice(["data", "dp"]) if kind == "data" or random.random() < 0.5 else None
        if self.data and self.axis:
            self.mesh = dict(zip((self.data, self.axis), random.choice([(2, 2), (2, 3), (2, 4), (4, 2)]), strict=True))
        else:
            self.mesh = {self.data or self.axis: random.choice([2, 3, 4, 4, 8] if self.data else [2, 3, 4, 4])}
        self.dispatches = kind == "expert" and random.random() < 0.6
        self.batch_axes = [*filter(None, [self.data]), *[self.axis] * self.dispatches]
        self.sequence_axes = [self.axis] * (kind == "sequence")
        self.token_axes = [*self.batch_axes, *self.sequence_axes]
        unit = math.lcm(*self.mesh.values())
        self.width = unit * random.choice([2, 3] if unit < 4 else [1, 2])
        self.tokens = (
            math.prod(self.mesh[axis] for axis in self.batch_axes) * random.choice([2, 4]),
            self.mesh.get(self.axis, 2) * random.choice([2, 3]),
        )
        self.check_vma = random.random() < 0.5
        self.varies = False  # JAX takes `h` to vary along `axis`, though its copies are equal
        self.parameters, self.batch = {}, {}  # by name: how it is made, and the mesh axes of its dimensions
        self.forward = Function()
        self.add = self.forward.add

    def weight(self, *shape, over=()):
        return self._parameter("w", f"normal{shape} / {math.sqrt(self.width):.1f}", over)

    def bias(self, *shape, over=()):
        return self._parameter("b", f"learned{shape}", over)

    def activation(self):
        return self.random.choice(["jnp.tanh", "jax.nn.relu", "jax.nn.gelu", "jax.nn.silu"])

    def given(self, name, made):
        self.batch[name] = made, [self.batch_axes, self.sequence_axes]
        return f'batch["{name}"]'

    def _parameter(self, letter, made, over):
        name = f"{letter}{len(self.parameters)}"
        self.parameters[name] = made, list(over)
        return f'p["{name}"]'


def network(random, kind, dtype, fresh):
    """The text, and the mesh."""
    net = Network(random, kind)
    if kind == "data" and random.random() < 0.5:
        return _text(net, dtype, fresh, _step_by_hand(net))
    _embed(net)
    for layer in _layers(net):
        layer(net)
    ending = random.choice([_outputs, _loss_only, _step_outside, _step_inside])
    return _text(net, dtype, fresh, ending(net))


def _layers(net):
    random = net.random
    anywhere = [layers.dense, layers.adapter, *[layers.gathered_dense] * bool(net.data)]
    across = [layers.batch_norm, layers.scaled_by_largest] if net.token_axes else []
    own = {
        "data": [*across, layers.gathered_dense],
        "tensor": _TENSOR,
        "sequence": _SEQUENCE,
        "expert": [layers.dispatched_experts if net.dispatches else layers.local_experts],
        "pipeline": [layers.gpipe],
    }[net.kind]
    chosen = random.sample(own, min(len(own), random.choice([1, 2])))
    chosen += random.sample([*anywhere, *across], random.choice([0, 1, 1, 2]))
    random.shuffle(chosen)
    return chosen


def _embed(net):
    net.add("p = jax.tree.map(lambda w: w.astype(COMPUTE), p)")
    if net.kind != "tensor" or net.random.random() < 0.6:
        w, x = net.weight(3, net.width), net.given("x", f"normal{(*net.tokens, 3)}")
        net.add(f"h = {x}.astype(COMPUTE) @ {w}")
        return
    table, index = net.weight(2 * net.width, net.width, over=[net.axis]), f'lax.axis_index("{net.axis}")'
    ids = net.given("ids", f"random.integers({2 * net.width}, size={net.tokens}, dtype=np.int32)")
    net.add(f"""
        words = {table}.shape[0]
        ids = {ids} - <<offset:{index} * words|{index}|{index} * words - 1>>
        is_mine = (ids >= 0) & (ids < words)
        found = {table}[jnp.clip(ids, 0, words - 1)]
        h = lax.psum(jnp.where(is_mine[..., None], found, 0), "{net.axis}")
    """)


def _token_losses(net):
    if net.random.random() < 0.4:
        net.add(f"losses = jnp.square(h.astype(WIDE) - {net.given('y', f'normal{(*net.tokens, net.width)}')}).mean(-1)")
        return
    classes, axis = 2 * net.width, net.axis
    labels = net.given("labels", f"random.integers({classes}, size={net.tokens}, dtype=np.int32)")
    if net.kind != "tensor":
        net.add(f"""
            logits = (h @ {net.weight(net.width, classes)}).astype(WIDE)
            losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot({labels}, {classes})).sum(-1)
        """)
        return
    index = f'lax.axis_index("{axis}")'
    net.add(f"""
        logits = (h @ {net.weight(net.width, classes, over=[None, axis])}).astype(WIDE)
        top = lax.pmax(lax.stop_gradient(logits).max(-1), "{axis}")
        exponentials = lax.psum(jnp.exp(logits - top[..., None]).sum(-1), "{axis}")
        first = <<offset:{index} * logits.shape[-1]|{index}|({index} + 1) * logits.shape[-1]>>
        picked = lax.psum((logits * jax.nn.one_hot({labels} - first, logits.shape[-1])).sum(-1), "{axis}")
        losses = jnp.log(exponentials) + top - picked
    """)
    net.varies = False


def _loss(net):
    _token_losses(net)
    axes = spelt(net.token_axes)
    if not net.token_axes:
        net.add("loss = losses.mean()")
    elif net.random.random() < 0.5:
        net.add(f"loss = lax.pmean(losses.mean(), {axes})")
    else:
        mask = net.given("mask", f"(random.random({net.tokens}) < 0.7).astype(WIDE)")
        net.add(f"""
            total = lax.psum((losses * {mask}).sum(), {axes})
            count = lax.psum({mask}.sum(), {axes})
            loss = total / count
        """)
    if net.varies:
        net.add(f'loss = lax.pmean(loss, "{net.axis}")')
    net.add("return loss")


def _outputs(net):
    net.add("return h")
    net.check_vma &= not net.varies
    return _only_forward(spec(net.batch_axes, net.sequence_axes))


def _loss_only(net):
    _loss(net)
    return _only_forward("P()")


def _only_forward(out_specs):
    return f"""
IN_SPECS = (SPECS, BATCH)

def fn(p, batch):
    return jax.shard_map(forward, MESH_ARGUMENTin_specs=IN_SPECS, out_specs={out_specs}, CHECK_VMA)(p, batch)

def reference(p, batch):
    return whole_forward(p, batch)
"""


def _update(net, step):
    """Adds the optimizer's lines, from `grads` to the step's results."""
    rate = net.random.choice(["0.1", "0.1 * jnp.minimum(count / 10, 1).astype(WIDE)"])
    step.add(f"rate = {rate}")
    step.add("moments = jax.tree.map(lambda m, g: 0.9 * m + g, moments, grads)")
    change = net.random.choice(["m", "m / (jnp.abs(m) + 0.1)", "(m + 0.01 * w)"])
    step.add(f"p = jax.tree.map(lambda w, m: w - rate * {change}, p, moments)")
    step.add("return p, moments, count + 1, loss")


def _step_outside(net):
    _loss(net)
    step = Function()
    sharded = "jax.shard_map(forward, MESH_ARGUMENTin_specs=(SPECS, BATCH), out_specs=P(), CHECK_VMA)"
    step.add(f"loss_of = {sharded}", whole="loss_of = whole_forward")
    step.add("loss, grads = jax.value_and_grad(loss_of)(p, batch)")
    _update(net, step)
    return _with_step(step, "step")


def _step_inside(net):
    _loss(net)
    net.check_vma = True  # or JAX does not sum the gradients of replicated weights
    step = _differentiated()
    if net.random.random() < 0.6:
        by_axis = {}
        for name, (_, over) in net.parameters.items():
            by_axis.setdefault(next(filter(None, over), None), []).append(name)
        step.add("squares = 0")
        for axis, names in by_axis.items():
            own = f"sum(jnp.square(grads[name]).sum() for name in {names})"
            step.add(f'squares += lax.psum({own}, "{axis}")' if axis else f"squares += {own}")
        step.add(f"""
            scale = jnp.minimum(1, {net.random.choice([0.1, 10])} * lax.rsqrt(squares + 1e-9))
            grads = jax.tree.map(lambda g: g * scale, grads)
        """)
    _update(net, step)
    return _with_step(step, _mapped_step("SPECS"))


def _step_by_hand(net):
    """Each device differentiates its own loss, and the gradients are averaged or scattered afterwards."""
    net.add("p = jax.tree.map(lambda w: w.astype(COMPUTE), p)")
    net.add(f"h = {net.given('x', f'normal{(*net.tokens, net.width)}')}.astype(COMPUTE)")
    for _ in range(net.random.choice([1, 2])):
        layers.dense(net)
    _token_losses(net)
    net.add("return losses.mean()")
    net.check_vma, axis, step = False, net.data, _differentiated()
    step.add(f'loss = lax.pmean(loss, "{axis}")')
    if net.random.random() < 0.5:
        mean = [f'lax.pmean(grads, "{axis}")', f'jax.tree.map(lambda g: lax.psum(g, "{axis}") / n, grads)']
        step.add(f'n = lax.axis_size("{axis}")\ngrads = {net.random.choice(mean)}')
        _update(net, step)
        return _with_step(step, _mapped_step("SPECS"))
    index = f'lax.axis_index("{axis}")'
    step.add(f"""
        n = lax.axis_size("{axis}")
        new_p, new_moments = {{}}, {{}}
        for name, w in p.items():
            g = lax.psum_scatter(grads[name], "{axis}", scatter_dimension=0, tiled=True) / n
            new_moments[name] = 0.9 * moments[name] + g
            mine = lax.dynamic_slice_in_dim(w, <<offset:{index} * len(g)|0|{index} * len(g) + 1>>, len(g))
            new_p[name] = lax.all_gather(mine - 0.1 * new_moments[name], "{axis}", axis=0, tiled=True)
        return new_p, new_moments, count + 1, loss
    """)
    return _with_step(step, _mapped_step(spec(axis)), moments=spec(axis))


def _differentiated():
    step = Function()
    line = "loss, grads = jax.value_and_grad({})(p, batch)"
    step.add(line.format("forward"), whole=line.format("whole_forward"))
    return step


def _mapped_step(moments):
    return f"jax.shard_map(step, MESH_ARGUMENTin_specs=IN_SPECS, out_specs=(SPECS, {moments}, P(), P()), CHECK_VMA)"


def _with_step(step, called, moments="SPECS"):
    return f"""
IN_SPECS = (SPECS, {moments}, P(), BATCH)

{step.defined("step", "p, moments, count, batch")}
def fn(p, moments, count, batch):
    return {called}(p, moments, count, batch)

def reference(p, moments, count, batch):
    return whole_step(p, moments, count, batch)
"""


def _text(net, dtype, fresh, ending):
    def table(entries, column):
        return "{" + ", ".join(f'"{name}": {column(*entry)}' for name, entry in entries.items()) + "}"

    inputs = [
        "random = np.random.default_rng(seed)",
        "normal = lambda *shape: random.standard_normal(shape).astype(WIDE)",
        "learned = lambda *shape: np.zeros(shape, WIDE) if fresh else normal(*shape) / 4",
        f"p = {table(net.parameters, lambda made, _: made)}",
        f"batch = {table(net.batch, lambda made, _: made)}",
        "moments = {name: learned(*w.shape) for name, w in p.items()}",
        "return p, moments, np.int32(0 if fresh else 100), batch" if "moments" in ending else "return p, batch",
    ]
    mesh_line, argument = mesh_argument(net.random)
    ending = ending.replace("MESH_ARGUMENT", argument).replace("CHECK_VMA", f"check_vma={net.check_vma}")
    text = f"""{header(net.mesh, dtype, fresh)}
SPECS = {table(net.parameters, lambda _, over: spec(*over))}
BATCH = {table(net.batch, lambda _, over: spec(*over))}
{mesh_line}
def make_inputs(size, seed=0, fresh=FRESH):
{indented(inputs)}

{net.forward.defined("forward", "p, batch")}{ending}"""
    return text, net.mesh
