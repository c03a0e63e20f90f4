"""Write up to 1,024 rows into the middle of a table whose rows are sharded over the devices.

The update is small, but XLA may gather the whole table onto every device to apply it: with a traced start always, and
on CPU for a static slice too. `ops` lets each device write the rows that it holds, in place, and sends nothing.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from pipeline import ops

COLUMNS = 64
IN_SPECS = (P("x"), P(), P())
OUT_SPECS = P("x")
DONATE = (0,)


def make_inputs(size):
    table_key, rows_key = jax.random.split(jax.random.key(0))
    table = jax.random.normal(table_key, (size, COLUMNS))
    rows = jax.random.normal(rows_key, (min(1024, (size + 1) // 2), COLUMNS))
    return table, rows, jnp.int32(middle(table, rows).start)


def middle(table, rows):
    """Where the rows go: across a border between shards, for an even number of devices."""
    start = (len(table) - len(rows)) // 2
    return slice(start, start + len(rows))


def fn(table, rows, start):
    return table.at[middle(table, rows)].set(rows)


def lax_scatter(table, rows, start):
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(1,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,)
    )
    return lax.scatter(table, start + jnp.arange(len(rows))[:, None], rows, numbers)


def traced_start(table, rows, start):
    return lax.dynamic_update_slice_in_dim(table, rows, start, axis=0)


def ops_at(table, rows, start):
    return ops.at(table, sharding=P("x"))[middle(table, rows)].set(rows)


def ops_update_slice(table, rows, start):
    return ops.update_slice(table, rows, start, sharding=P("x"))


VARIANTS = {
    "lax_scatter": {"fn": lax_scatter},
    "traced_start": {"fn": traced_start},
    "ops_at": {"fn": ops_at},
    "ops_update_slice": {"fn": ops_update_slice},
}
