"""Which dimensions belong together, and what a layout makes of that. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

from pipeline.layouts import Layout
from pipeline.layouts.anatomy import Traces
from pipeline.layouts.candidates import mesh_shapes
from pipeline.program.meshes import abstract_mesh


def shapes(**named):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in named.items()}


def anatomy_of(fn, *arguments, donate=()):
    return Traces(fn).at(arguments, abstract_mesh({}), donate)


def classes_of(fn, **named):
    """The inputs' dimensions, as sets of words such as x0."""
    classes = {}
    for name, number in anatomy_of(lambda a: fn(**a), shapes(**named)).classes.by_name.items():
        if name.startswith("a["):
            classes.setdefault(number, set()).add(name[3:].replace("']:", ""))
    return sorted(" ".join(sorted(each)) for each in classes.values() if len(each) > 1)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))

WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "custom gradients": lambda f: lambda x, w: f(doubled(x), jax.nn.relu(w)),
    "cond": lambda f: lambda x, w: jax.lax.cond(x.sum() > 0, f, lambda x, w: -f(x, w), x, w),
    "while": lambda f: lambda x, w: jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y + f(x, w), jnp.ones((4, 8))),
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda y, _: (y + f(x, w), None), jnp.ones((4, 8)), length=2)[0],
    "reshape": lambda f: lambda x, w: f(x.reshape(2, 2, 1, 6).reshape(4, 6), w.T.T),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_classes_pass_through(wrap):
    found = classes_of(lambda x, w, y: wrap(jnp.matmul)(x, w) + y, x=(4, 6), w=(6, 8), y=(4, 8))
    assert found == ["w0 x1", "w1 y1", "x0 y0"]


def convolved(x, k, y):
    return y + jax.lax.conv_general_dilated(x, k, (2,), "SAME", dimension_numbers=("NHC", "HIO", "NHC"))


@pytest.mark.parametrize(
    ("fn", "named", "expected"),
    [
        (lambda t, i, y: t[i.astype(int)] + y, {"t": (9, 6), "i": (4,), "y": (4, 6)}, ["i0 y0", "t1 y1"]),
        (lambda t, i, y: t.at[i.astype(int)].add(y), {"t": (9, 6), "i": (4,), "y": (4, 6)}, ["i0 y0", "t1 y1"]),
        (convolved, {"x": (2, 8, 4), "k": (3, 4, 6), "y": (2, 4, 6)}, ["k1 x2", "k2 y2", "x0 y0", "x1 y1"]),
        (lambda x, y: x.reshape(4, 2, 3) + y, {"x": (4, 6), "y": (4, 2, 3)}, ["x0 y0", "x1 y1"]),
        (lambda x, y: jnp.fft.fft(x) + y, {"x": (4, 6), "y": (4, 6)}, ["x0 y0"]),
        (lambda x, y: jnp.fft.irfft(jnp.fft.rfft(x)) + y, {"x": (4, 6), "y": (4, 6)}, ["x0 y0", "x1 y1"]),
        (lambda x, y: jax.pure_callback(abs, x, x) + y, {"x": (4, 6), "y": (4, 6)}, []),
        (lambda x, w: jax.lax.scan(lambda x, w: (x * w, None), x, w)[0], {"x": (4,), "w": (3, 4)}, ["w1 x0"]),
    ],
    ids=["gather", "scatter", "convolution", "parted", "fft", "fft and back", "unknown", "stacked"],
)
def test_the_rules(fn, named, expected):
    assert classes_of(fn, **named) == expected


def test_every_class_has_a_name():
    classes = anatomy_of(lambda x: jax.lax.top_k(x, 2)[1].sum(), *shapes(x=(4, 6)).values()).classes
    assert sorted(classes.names) == list(range(classes.count))


def step(params, moments, x):
    gradients = jax.grad(lambda p: jnp.sum(jnp.tanh(x @ p["up"]) @ p["down"] * x))(params)
    moments = jax.tree.map(jnp.add, moments, gradients)
    return jax.tree.map(jnp.subtract, params, moments), moments


def specs_under(layout, batch=8, hidden=32):
    params = shapes(up=(16, hidden), down=(hidden, 16))
    params, moments, x = layout.apply(step).shardings(params, params, *shapes(x=(batch, 16)).values())
    return params["up"].spec, params["down"].spec, moments["up"].spec, x.spec


BATCH, HIDDEN = {"x": ["x:0"]}, {"y": ["params['up']:1"]}


@pytest.mark.parametrize(
    ("split", "store", "expected"),
    [
        (BATCH, {}, (P(), P(), P(), P("x"))),
        (BATCH, {"x": "weights"}, (P("x"), P(None, "x"), P("x"), P("x"))),
        (BATCH, {"x": "optimizer"}, (P(), P(), P("x"), P("x"))),
        (BATCH | HIDDEN, {"x": "weights"}, (P("x", "y"), P("y", "x"), P("x", "y"), P("x"))),
    ],
    ids=["data", "fsdp", "split optimiser", "fsdp and tensor"],
)
def test_the_usual_layouts_are_lists_of_classes(split, store, expected):
    assert specs_under(Layout({"x": -1, "y": 2}, split, store)) == expected


def test_an_axis_takes_its_next_class_where_the_first_does_not_divide():
    layout = Layout({"x": -1}, {"x": ["x:0", "x:1"]})
    assert [specs_under(layout, batch)[-1] for batch in (8, 3, 1)] == [P("x"), P(None, "x"), P(None, "x")]


def test_repeated_layers_share_a_name_and_neighbours_alternate():
    def chain(weights, x):
        for weight in weights:
            x = x @ weight
        return x

    arguments = [*shapes(a=(8, 8)).values()] * 8, *shapes(x=(4, 8)).values()
    weights, _ = Layout({"x": -1}, {"x": ["weights[0]:1"]}).apply(chain).shardings(*arguments)
    assert [each.spec for each in weights[:7]] == [P(None, "x"), P("x")] * 3 + [P(None, "x")]


def test_state_is_matched_by_structure_and_a_lone_array_needs_a_reason():
    params = shapes(up=(16, 32), down=(32, 16))
    assert anatomy_of(step, params, params, *shapes(x=(8, 16)).values()).state == {0: 0, 1: 1, 2: 2, 3: 3}
    (cube,) = shapes(x=(4, 4)).values()
    transform = lambda x: jnp.fft.fft2(x).real  # noqa: E731
    assert [anatomy_of(transform, cube, donate=donate).state for donate in ((), (0,))] == [{}, {0: 0}]


@pytest.mark.parametrize("devices", [1, 6, 8, 24, 64, 1024])
def test_every_mesh_has_all_devices_and_no_axis_straddles_nodes(devices):
    found = mesh_shapes(devices, 8)
    assert found[0] == (devices,)
    assert {int(jnp.prod(jnp.array(shape))) for shape in found} == {devices}
    assert devices < 8 or all(8 % shape[-1] == 0 or shape[-1] % 8 == 0 for shape in found)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout({"x": -1}, {"z": ["x:0"]}), "no axis 'z'"),
        (lambda: Layout({"x": -1}, store={"x": "all"}), "not 'all'"),
        (lambda: specs_under(Layout({"x": -1}, {"x": ["params['upp']:1"]})), r"did you mean .*'up'"),
        (lambda: Layout({"x": -1, "y": 3}).apply(step), "does not fit 8 devices"),
    ],
)
def test_a_mistake_in_a_layout_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
