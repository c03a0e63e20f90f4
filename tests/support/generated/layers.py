"""Layers that take `h` of shape (batch, sequence, width) to the same shape, by the way in which they are sharded."""

from support.generated.text import spelt


def dense(net):
    w, b = net.weight(net.width, net.width), net.bias(net.width)
    net.add(f"h = h + {net.activation()}(h @ {w} + {b})")


def gathered_dense(net):
    dim = net.random.choice([0, 1])
    w = net.weight(net.width, net.width, over=[None] * dim + [net.data])
    net.add(f"""
        w = lax.all_gather({w}, "{net.data}", axis={dim}, tiled=True)
        h = h + {net.activation()}(h @ w)
    """)
    net.check_vma &= net.data in net.token_axes


def adapter(net):
    down, up = net.weight(net.width, 2), net.bias(2, net.width)
    net.add(f"h = h + h @ {down} @ {up}")


def batch_norm(net):
    axes, shift = spelt(net.token_axes), net.bias(net.width)
    if net.random.random() < 0.5:
        net.add(f"""
            mean = lax.pmean(h.mean((0, 1)), {axes})
            variance = lax.pmean(jnp.square(h - mean).mean((0, 1)), {axes})
        """)
    else:
        net.add(f"""
            count = h.shape[0] * h.shape[1] * lax.axis_size({axes})
            total = h.sum((0, 1))
            mean = lax.psum(total, {axes}) / count
            squares = jnp.square(h - mean).sum((0, 1))
            variance = lax.psum(squares, {axes}) / count
        """)
    net.add(f"h = (h - mean) * lax.rsqrt(variance + 1e-3) + {shift}")


def scaled_by_largest(net):
    net.add(f"""
        largest = lax.pmax(lax.stop_gradient(jnp.abs(h).max()), {spelt(net.token_axes)})
        h = 3 * h / (largest + 1)
    """)


def megatron_mlp(net):
    axis, hidden = net.axis, 2 * net.width
    up, b = net.weight(net.width, hidden, over=[None, axis]), net.bias(hidden, over=[axis])
    down, after = net.weight(hidden, net.width, over=[axis]), net.bias(net.width)
    net.add(f"hidden = {net.activation()}(h @ {up} + {b})")
    if net.random.random() < 0.4:
        net.add(f"""
            square = lax.pmean(jnp.square(hidden).mean(-1, keepdims=True), "{axis}")
            hidden = hidden * lax.rsqrt(square + 1e-3)
        """)
    if net.random.random() < 0.5:
        net.add(f"""h = h + lax.psum(hidden @ {down}, "{axis}") + {after}""")
    else:
        net.add(f"""
            part = hidden @ {down}
            out = lax.psum(part, "{axis}")
            h = h + out + {after}
        """)


def scattered_mlp(net):
    axis, dim = net.axis, net.random.choice([1, 2])
    up, down = net.weight(net.width, net.width, over=[None, axis]), net.weight(net.width, net.width, over=[axis])
    net.add(f"""
        hidden = {net.activation()}(h @ {up})
        piece = lax.psum_scatter(hidden @ {down}, "{axis}", scatter_dimension={dim}, tiled=True)
        piece = {net.activation()}(piece)
        h = h + lax.all_gather(piece, "{axis}", axis={dim}, tiled=True)
    """)
    net.varies = True


def row_parallel(net):
    axis, w = net.axis, net.weight(net.width, net.width, over=[net.axis])
    net.add(f"""
        rows = {w}.shape[0]
        start = <<offset:lax.axis_index("{axis}") * rows|lax.axis_index("{axis}")|lax.axis_index("{axis}") * rows + 1>>
        mine = lax.dynamic_slice_in_dim(h, start, rows, axis=2)
        h = h + {net.activation()}(lax.psum(mine @ {w}, "{axis}"))
    """)


def sharded_heads(net):
    axis, heads = net.axis, net.mesh[net.axis]
    qkv, out = net.weight(net.width, 3, heads, 2, over=[None, None, axis]), net.weight(heads, 2, net.width, over=[axis])
    net.add(f"""
        q, k, v = jnp.einsum("btd,dchk->cbhtk", h, {qkv})
        weights = jax.nn.softmax(q @ k.swapaxes(-1, -2))
        h = h + lax.psum(jnp.einsum("bhtk,hkd->btd", weights @ v, {out}), "{axis}")
    """)


def _positions(net):
    index = f'lax.axis_index("{net.axis}")'
    net.add(f"""
        length = h.shape[1]
        positions = <<offset:{index} * length|{index}|0 * length|({index} + 1) * length>> + jnp.arange(length)
    """)


def sinusoids(net):
    _positions(net)
    net.add(f"h = h + jnp.sin(positions[:, None] / jnp.arange(1, {net.width + 1})).astype(COMPUTE)")


def gathered_attention(net):
    axis, key, value = net.axis, net.weight(net.width, net.width), net.weight(net.width, net.width)
    _positions(net)
    net.add(f"""
        k = lax.all_gather(h @ {key}, "{axis}", axis=1, tiled=True)
        v = lax.all_gather(h @ {value}, "{axis}", axis=1, tiled=True)
        seen = positions[:, None] >= jnp.arange(k.shape[1])
        scores = jnp.where(seen, h @ k.swapaxes(1, 2) / {net.width}, -1e9)
        h = h + jax.nn.softmax(scores) @ v
    """)


def exchanged_heads(net):
    axis, w = net.axis, net.weight(net.width, net.mesh[net.axis], 2)
    net.add(f"""
        q = jnp.einsum("btd,dhk->bthk", h, {w})
        q = lax.all_to_all(q, "{axis}", 2, 1, tiled=True)
        weights = jax.nn.softmax(jnp.einsum("bthk,bshk->bhts", q, q))
        mixed = jnp.einsum("bhts,bshk->bthk", weights, q)
        mixed = lax.all_to_all(mixed, "{axis}", 1, 2, tiled=True)
        h = h + jnp.einsum("bthk,dhk->btd", mixed, {w})
    """)


def ring_attention(net):
    axis, w = net.axis, net.weight(net.width, net.width)
    start = f"""
        n = lax.axis_size("{axis}")
        block = jnp.tanh(h @ {w})
        def visit(state, _):
            block, total, weight = state
            scores = jnp.exp(jnp.tanh(h) @ block.swapaxes(1, 2) / {net.width})
            total = total + scores @ block
            weight = weight + scores.sum(-1, keepdims=True)
            block = lax.ppermute(block, "{axis}", [(i, (i + <<offset:1|2>>) % n) for i in range(n)])
            return (block, total, weight), None
        state = (block, jnp.zeros_like(h), jnp.zeros_like(h[..., :1]))
    """
    loops = ["state = lax.scan(visit, state, length=n)[0]", "for _ in range(n):\n    state = visit(state, None)[0]"]
    net.add(start, whole=f"block = jnp.tanh(h @ {w})")
    net.add(net.random.choice(loops), whole=f"scores = jnp.tanh(h) @ block.swapaxes(1, 2) / {net.width}")
    net.add("h = h + state[1] / state[2]", whole="h = h + jax.nn.softmax(scores) @ block")


def token_shift(net):
    axis, mix = net.axis, net.bias(net.width)
    net.add(
        f"""
        n = lax.axis_size("{axis}")
        edge = h[:, <<offset:-1:|-2:-1|:1>>]
        before = lax.ppermute(edge, "{axis}", [(i, i + 1) for i in range(n - 1)])
        shifted = jnp.concatenate([before, h[:, :-1]], 1)
        """,
        whole="shifted = jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1]",
    )
    net.add(f"h = h + {mix} * shifted")


def running_sum(net):
    net.add(
        f"""
        sums = jnp.cumsum(h, 1)
        totals = lax.all_gather(sums[:, -1:], "{net.axis}", axis=1, tiled=True)
        earlier = jnp.arange(totals.shape[1]) <<offset:<|<=>> lax.axis_index("{net.axis}")
        sums = sums + jnp.where(earlier[:, None], totals, 0).sum(1, keepdims=True)
        """,
        whole="sums = jnp.cumsum(h, 1)",
    )
    net.add("h = h + jnp.tanh(sums / 4)")


def _gates(net):
    """Returns the experts' weights."""
    experts = net.mesh[net.axis] * net.random.choice([1, 2])
    net.add(f"""
        tokens = h.reshape(-1, {net.width})
        gates = jax.nn.softmax(tokens @ {net.weight(net.width, experts)})
    """)
    if net.random.random() < 0.5:
        net.add(f"gates = gates * jax.nn.one_hot(gates.argmax(-1), {experts}, dtype=COMPUTE)")
    return net.weight(experts, net.width, net.width, over=[net.axis])


def dispatched_experts(net):
    axis, w = net.axis, _gates(net)
    net.add(f"""
        sent = jnp.einsum("ne,nd->end", (gates > 0).astype(COMPUTE), tokens)
        received = lax.all_to_all(sent, "{axis}", 0, 1, tiled=True)
        out = {net.activation()}(jnp.einsum("end,edf->enf", received, {w}))
        back = lax.all_to_all(out, "{axis}", 1, 0, tiled=True)
        h = h + jnp.einsum("ne,end->nd", gates, back).reshape(h.shape)
    """)


def local_experts(net):
    axis, w = net.axis, _gates(net)
    index = f'lax.axis_index("{axis}")'
    net.add(f"""
        held = {w}.shape[0]
        mine = lax.dynamic_slice_in_dim(gates, <<offset:{index} * held|0|({index} + 1) * held>>, held, axis=1)
        out = {net.activation()}(jnp.einsum("nd,edf->enf", tokens, {w}))
        h = h + lax.psum(jnp.einsum("ne,enf->nf", mine, out), "{axis}").reshape(h.shape)
    """)


def gpipe(net):
    axis, stages = net.axis, net.mesh[net.axis]
    layers = net.weight(stages * net.random.choice([1, 2]), net.width, net.width, over=[axis])
    stage = f"lax.scan(lambda a, w: (a + {net.activation()}(a @ w) / 2, None), {{}}, {layers})[0]"
    pairs = net.random.choice(["(i, (i + 1) % n) for i in range(n)", "(i, i + 1) for i in range(n - 1)"])
    net.add(
        f"""
        n = lax.axis_size("{axis}")
        me = lax.axis_index("{axis}")
        micro = h.reshape(2, -1, *h.shape[1:])
        def tick(held, t):
            fed = jnp.where(me == <<offset:0|1>>, micro[jnp.minimum(<<offset:t|t + 1>>, 1)], held)
            out = {stage.format("fed")}
            passed = lax.ppermute(out, "{axis}", [{pairs}])
            return passed, out
        empty = lax.pcast(jnp.zeros_like(micro[0]), "{axis}", to="varying")
        outs = lax.scan(tick, empty, jnp.arange(n + 1))[1]
        done = outs[<<offset:-2:|:2>>]
        last = jnp.where(me == <<offset:n - 1|n - 2>>, done, 0)
        h = lax.psum(last, "{axis}").reshape(h.shape)
        """,
        whole=f"h = {stage.format('h')}",
    )
