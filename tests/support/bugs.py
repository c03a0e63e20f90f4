"""Wrong programs, after mistakes that people report. The line at fault is marked."""

import textwrap
from dataclasses import dataclass

HEADER = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"), P())


def make_inputs(size):
    rng = np.random.default_rng(0)
    return rng.standard_normal((size, 8), dtype=np.float32), rng.standard_normal((8, 8), dtype=np.float32) / 3

"""
TWO_AXES = 'MESH = {"data": -1, "model": 2}\n'


@dataclass(frozen=True)
class Bug:
    cause: str | None
    body: str
    strategy: str = "shard_map"
    # Where the remedy is no edit of the text: what to replace, and with what; {} stands for the remedy's code.
    by_hand: tuple[str, str] | None = None
    after: str = "ok"

    @property
    def text(self):
        return HEADER + textwrap.dedent(self.body)


BUGS = {
    "gradient_summed_twice": Bug(
        "summed_twice",
        """
        def fn(x, w):
            return w - 0.1 * jax.grad(lambda w: jnp.sum(jnp.tanh(x @ w)))(w)

        def per_shard(x, w):
            slope = jax.grad(lambda w: jnp.sum(jnp.tanh(x @ w)))(w)
            slope = lax.psum(slope, "x")  # fault
            return w - 0.1 * slope
        """,
    ),
    "pmean_of_summed_gradient_in_a_training_loop": Bug(
        "summed_twice",
        """
        def loss(w, x):
            return jnp.mean(jax.nn.relu(x @ w) ** 2)

        def fn(x, w):
            return lax.scan(lambda w, _: (w - 0.1 * jax.grad(loss)(w, x), None), w, length=5)[0]

        def per_shard(x, w):
            def step(w, _):
                slope = lax.pmean(jax.grad(loss)(w, x), "x")  # fault
                return w - 0.1 * slope, None
            return lax.scan(step, w, length=5)[0]
        """,
    ),
    "pmap_sums_means": Bug(
        "wrong_reduction",
        """
        def fn(x, w):
            return jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w)))(w)

        def per_shard(x, w):
            return lax.psum(fn(x, w), "x")  # fault
        """,
        strategy="pmap",
    ),
    "pmap_forgets_the_mean": Bug(
        "false_replica",
        """
        def fn(x, w):
            return jnp.mean(x @ w, axis=0)

        def per_shard(x, w):
            return jnp.mean(x @ w, axis=0)  # fault
        """,
        strategy="pmap",
    ),
    "pmap_never_averages_its_gradients": Bug(
        "missing_reduction",
        """
        def loss(layers, x):
            for layer in layers:
                x = jnp.tanh(x @ layer["w"] + layer["b"])
            return jnp.mean(x**2)

        def per_shard(x, w):
            layers = [{"w": w, "b": w[0]}, {"w": w.T, "b": w[1]}]
            slopes = jax.grad(loss)(layers, x)
            return jax.tree.map(lambda w, g: w - g / jnp.sqrt(g * g + 1e-4), layers, slopes)  # fault

        def fn(x, w):
            layers = [{"w": w, "b": w[0]}, {"w": w.T, "b": w[1]}]
            gradient = jax.grad(lambda layers: loss(layers, x))
            return jax.tree.map(lambda w, g: w - g / jnp.sqrt(g * g + 1e-4), layers, gradient(layers))
        """,
        strategy="pmap",
    ),
    "masked_loss_under_grad": Bug(
        "mean_of_means",
        """
        def fn(x, w):
            keep = x[:, 0] > 0
            return jax.value_and_grad(lambda w: jnp.sum(jnp.tanh(x @ w).sum(1) * keep) / jnp.sum(keep))(w)

        def per_shard(x, w):
            keep = x[:, 0] > 0
            def loss(w):
                return jnp.sum(jnp.tanh(x @ w).sum(1) * keep) / jnp.sum(keep)  # fault
            return lax.pmean(jax.value_and_grad(loss)(w), "x")
        """,
        strategy="pmap",
    ),
    "causal_mask_from_local_positions": Bug(
        "local_index",
        """
        OUT_SPECS = P("x")

        def attend(q, k, positions):
            scores = jnp.where(positions[:, None] >= jnp.arange(len(k)), q @ k.T, -jnp.inf)
            return jax.nn.softmax(scores) @ k

        def fn(x, w):
            return attend(x @ w, x, jnp.arange(len(x)))

        def per_shard(x, w):
            positions = jnp.arange(x.shape[0])  # fault
            return attend(x @ w, lax.all_gather(x, "x", tiled=True), positions)
        """,
    ),
    "argmax_over_a_split_vocabulary": Bug(
        "local_index",
        """
        def fn(x, w):
            return jnp.argmax(w @ x.T, axis=1)

        def per_shard(x, w):
            logits = w @ x.T
            best = jnp.argmax(logits, axis=1)  # fault
            top = logits.max(1)
            return lax.pmax(jnp.where(top == lax.pmax(top, "x"), best, -1), "x")
        """,
    ),
    "one_key_for_all": Bug(
        "same_key",
        """
        OUT_SPECS = P("x")

        def fn(x, w):
            return x @ w * jax.random.bernoulli(jax.random.key(3), 0.8, x.shape)

        def per_shard(x, w):
            return x @ w * jax.random.bernoulli(jax.random.key(3), 0.8, x.shape)  # fault
        """,
        after="unchecked",
    ),
    "key_folded_along_one_axis_of_two": Bug(
        "same_key",
        TWO_AXES
        + textwrap.dedent("""
        IN_SPECS = (P("data", "model"), P())

        def noisy(x):
            key = jax.random.fold_in(jax.random.key(0), lax.axis_index("data"))
            return x + jax.random.normal(key, x.shape)  # fault

        def fn(x, w):
            return jax.shard_map(noisy, in_specs=IN_SPECS[0], out_specs=IN_SPECS[0])(x) @ w
        """),
        strategy="jit",
        after="unchecked",
    ),
    "own_keys_hide_no_other_fault": Bug(
        "wrong_reduction",
        """
        def local(x, w):
            key = jax.random.fold_in(jax.random.key(0), lax.axis_index("x"))
            return lax.psum(jnp.mean(x @ w * jax.random.bernoulli(key, 0.9, x.shape), 0), "x")  # fault

        def fn(x, w):
            return jax.shard_map(local, in_specs=IN_SPECS, out_specs=P())(x, w)
        """,
        strategy="jit",
        after="unchecked",
    ),
    "norm_over_a_split_width": Bug(
        "missing_reduction",
        TWO_AXES
        + textwrap.dedent("""
        IN_SPECS = (P("data", "model"), P())

        @jax.jit
        def norm(x):
            square = jnp.mean(x * x, axis=-1, keepdims=True)  # fault
            return x * lax.rsqrt(square + 1e-6)

        def fn(x, w):
            return jax.shard_map(norm, in_specs=IN_SPECS[0], out_specs=IN_SPECS[0])(x) @ w
        """),
        strategy="jit",
    ),
    "sum_over_the_other_axis": Bug(
        "wrong_axis",
        TWO_AXES
        + textwrap.dedent("""
        IN_SPECS = (P("data", "model"), P("model"))

        def layer(x, w):
            return jnp.tanh(lax.psum(x @ w, "data"))  # fault

        def fn(x, w):
            return jax.shard_map(layer, in_specs=IN_SPECS, out_specs=P("data"), check_vma=False)(x, w)
        """),
        strategy="jit",
    ),
    "halo_from_the_wrong_side": Bug(
        "wrong_direction",
        """
        OUT_SPECS = P("x")

        def fn(x, w):
            return x - jnp.roll(x, 1, 0)

        def per_shard(x, w):
            n = lax.axis_size("x")
            halo = lax.ppermute(x[-1:], "x", [(i, (i - 1) % n) for i in range(n)])  # fault
            return x - jnp.concatenate([halo, x[:-1]])
        """,
    ),
    "each_device_stops_by_itself": Bug(
        "missing_reduction",
        """
        def local(x):
            def goes_on(x):
                worst = jnp.max(jnp.abs(x))  # fault
                return worst > 0.01
            return lax.while_loop(goes_on, lambda x: 0.9 * x, x)

        def fn(x, w):
            return jax.shard_map(local, in_specs=P("x"), out_specs=P("x"), check_vma=False)(x)
        """,
        strategy="jit",
    ),
    "clipping_by_a_local_norm_in_a_cond": Bug(
        "missing_reduction",
        """
        def local(x, w):
            def clipped():
                squares = jnp.sum(x**2)  # fault
                return x / jnp.sqrt(squares)
            return lax.cond(w[0, 0] < 100, clipped, lambda: x)

        def fn(x, w):
            return jax.shard_map(local, in_specs=IN_SPECS, out_specs=P("x"))(x, w)
        """,
        strategy="jit",
    ),
    "divided_by_the_local_batch": Bug(
        "local_length",
        """
        def fn(x, w):
            return jnp.mean(x @ w, 0)

        def per_shard(x, w):
            total = lax.psum(jnp.sum(x @ w, 0), "x")
            return total / x.shape[0]  # fault
        """,
    ),
    "cumsum_of_each_block": Bug(
        "along_split_axis",
        """
        OUT_SPECS = P("x")

        def fn(x, w):
            return jnp.cumsum((x @ w).astype(jnp.bfloat16), axis=0)

        def per_shard(x, w):
            y = (x @ w).astype(jnp.bfloat16)
            return jnp.cumsum(y, axis=0)  # fault
        """,
    ),
    "variance_of_each_block": Bug(
        "missing_reduction",
        """
        def fn(x, w):
            return x.var(0)

        def per_shard(x, w):
            spread = jnp.var(x, 0)  # fault
            return lax.pmean(spread, "x")
        """,
        by_hand=("jnp.var(x, 0)", 'jnp.mean((x - lax.pmean(x.mean(0), "x")) ** 2, 0)'),
    ),
    "norm_of_each_block": Bug(
        "missing_reduction",
        """
        def length(x):
            return jnp.linalg.norm(x)  # fault

        def fn(x, w):
            return jax.shard_map(lambda x: x * length(x) / length(x @ w), in_specs=P("x"), out_specs=P("x"))(x)
        """,
        strategy="jit",
    ),
    "gram_matrix_of_each_block": Bug(
        "missing_reduction",
        """
        def local(x):
            for _ in range(3):
                gram = x.T @ x  # fault
                x = x + x @ (-gram / 200 + gram @ gram / 1e5)
            return x

        def fn(x, w):
            return jax.shard_map(local, in_specs=P("x"), out_specs=P("x"))(x)
        """,
        strategy="jit",
    ),
    "loss_summed_in_a_training_step": Bug(
        "wrong_reduction",
        """
        def loss(w, x):
            return lax.psum(jnp.mean(jnp.tanh(x @ w)), "x")  # fault

        def fn(x, w):
            return jax.value_and_grad(jax.shard_map(loss, in_specs=(P(), P("x")), out_specs=P()))(w, x)
        """,
        strategy="jit",
    ),
    "offset_of_the_next_shard": Bug(
        "wrong_offset",
        """
        def fn(x, w):
            return jnp.cos(jnp.arange(len(x))) @ x

        def per_shard(x, w):
            start = (lax.axis_index("x") + 1) * len(x)  # fault
            return lax.psum(jnp.cos(start + jnp.arange(len(x))) @ x, "x")
        """,
        by_hand=('(lax.axis_index("x") + 1)', 'lax.axis_index("x")'),
    ),
    "sum_of_means_scattered": Bug(
        "wrong_scale",
        """
        OUT_SPECS = P("x")

        def fn(x, w):
            return x.T @ x / len(x)

        def per_shard(x, w):
            return lax.psum_scatter(x.T @ x / len(x), "x", tiled=True)  # fault
        """,
    ),
    "out_specs_in_the_other_order": Bug(
        "wrong_spec",
        TWO_AXES
        + textwrap.dedent("""
        IN_SPECS = (P(("data", "model")), P())

        def fn(x, w):
            return jax.shard_map(jnp.matmul, in_specs=IN_SPECS, out_specs=P(("model", "data")))(x, w)  # fault
        """),
        strategy="jit",
        by_hand=('P(("model", "data"))', "{}"),
    ),
    "blocks_returned_as_a_replica": Bug(
        "wrong_spec",
        """
        def fn(x, w):
            return jax.shard_map(jnp.matmul, in_specs=IN_SPECS, out_specs=P(), check_vma=False)(x, w)  # fault
        """,
        strategy="jit",
        by_hand=("out_specs=P()", "out_specs={}"),
    ),
    "written_for_four_devices_only": Bug(
        "wrong_reduction",
        """
        def reference(x, w):
            return np.asarray(x).sum(0)

        def fn(x, w):
            return x.sum(0)

        def per_shard(x, w):
            return lax.pmean(x.reshape(2, 8, 8).sum((0, 1)), "x")  # fault
        """,
    ),
    "bfloat16_row_parallel_without_its_sum": Bug(
        "missing_reduction",
        """
        IN_SPECS = (P(None, "x"), P("x"))

        def layer(x, w):
            hidden = jnp.where(x > 0, x, 0) @ w  # fault
            return jnp.where(hidden > 0, hidden, 0)

        def fn(x, w):
            x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
            return jax.shard_map(layer, in_specs=IN_SPECS, out_specs=P(), check_vma=False)(x, w)
        """,
        strategy="jit",
    ),
    "embedding_split_by_vocabulary": Bug(
        "wrong_reduction",
        """
        def lookup(table, ids):
            local = ids - lax.axis_index("x") * len(table)
            mine = (local >= 0) & (local < len(table))
            rows = jnp.where(mine[:, None], table[jnp.clip(local, 0, len(table) - 1)], 0)
            return lax.pmean(rows, "x")  # fault

        def fn(x, w):
            ids = (jnp.abs(w).ravel() * 1000).astype(int) % len(x)
            return jax.shard_map(lookup, in_specs=(P("x"), P()), out_specs=P())(x, ids)
        """,
        strategy="jit",
    ),
    "update_past_the_end_in_a_loop": Bug(
        "compiler",
        """
        def fn(x, w):
            def step(cache, position):
                cache = jnp.sin(cache)
                return lax.dynamic_update_slice(cache, w[:1], (position, 0)), None  # fault
            return lax.scan(step, x, len(x) - 2 + jnp.arange(4))[0]
        """,
        strategy="jit",
    ),
}
