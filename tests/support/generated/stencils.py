"""A field on a grid, stepped in time with halos."""

from support.generated.text import Function, header, indented, mesh_argument, spec, spelt

_SHIFT = """
def shift(edge, axis, by):
    n = lax.axis_size(axis)
    return lax.ppermute(edge, axis, {pairs})
"""


def stencil(random, _kind, dtype, fresh):
    """The text, and the mesh."""
    sizes = random.choice([(2,), (3,), (4,), (8,), (2, 2), (2, 3), (4, 2), (2, 4)])
    mesh = dict(zip("xy", sizes, strict=False))
    axes = [*mesh, None][:2] if len(mesh) == 2 or random.random() < 0.7 else [None, "x"]
    shape = tuple(mesh.get(axis, 2) * random.choice([4, 5, 6]) for axis in axes)
    is_periodic, has_helper, width = random.random() < 0.6, random.random() < 0.4, random.choice([1, 1, 2])
    operator = Function()
    operator.add("rows, columns = u.shape")
    for dim, axis in enumerate(axes):
        _add_halo(operator, random, dim, axis, width, is_periodic=is_periodic, has_helper=has_helper)
    _add_weighted_sum(operator, random, width)
    solve, results = _solver(random, mesh, axes)
    mesh_line, argument = mesh_argument(random)
    at_rest = random.choice(["np.zeros", "np.ones"])
    inputs = [
        "random = np.random.default_rng(seed)",
        f"u = {at_rest}({shape}) if fresh else random.standard_normal({shape})",
        f"force = np.zeros({shape}) if fresh else random.standard_normal({shape})",
        "force[1, 1] = 1",
        "return u.astype(COMPUTE), force.astype(COMPUTE)",
    ]
    out_specs = ", ".join([spec(*axes), *["P()"] * results])
    check_vma = random.random() < 0.5
    text = f"""{header(mesh, dtype, fresh)}
IN_SPECS = ({spec(*axes)}, {spec(*axes)})
{mesh_line}
def make_inputs(size, seed=0, fresh=FRESH):
{indented(inputs)}
{_SHIFT.format(pairs=_pairs("by", is_periodic)) if has_helper else ""}
{operator.defined("operator", "u")}
{solve.defined("solve", "u, force")}
def fn(u, force):
    return jax.shard_map(solve, {argument}in_specs=IN_SPECS, out_specs=({out_specs},), check_vma={check_vma})(u, force)

def reference(u, force):
    return whole_solve(u, force)
"""
    return text, mesh


def _pairs(by, is_periodic):
    if is_periodic:
        return f"[(i, (i + {by}) % n) for i in range(n)]".replace("+ -", "- ")
    return f"[(i, i + {by}) for i in range(n) if 0 <= i + {by} < n]".replace("+ -", "- ")


def _add_halo(operator, random, dim, axis, width, *, is_periodic, has_helper):
    widths = [(0, 0), (0, 0)]
    widths[dim] = (width, width)
    padded = f'u = jnp.pad(u, {widths}, mode="{"wrap" if is_periodic else "constant"}")'
    if axis is None:
        operator.add(padded)
        return
    lines, skip = [] if has_helper else [f'n = lax.axis_size("{axis}")'], ":, " * dim
    edges = {
        ("before", 1): f"u[{skip}<<offset:-{width}:|-{width + 1}:-1|:{width}>>]",
        ("after", -1): f"u[{skip}<<offset::{width}|1:{width + 1}|-{width}:>>]",
    }
    is_named = random.random() < 0.4
    for (name, by), edge in edges.items():
        if is_named:
            lines.append(f"edge = {edge}")
        sent = "edge" if is_named else edge
        if has_helper:
            other = {"x": "y", "y": "x"}[axis]
            lines.append(f'{name} = shift({sent}, "<<axis:{axis}|{other}>>", <<swapped:{by}|{-by}>>)')
        else:
            lines.append(f'{name} = lax.ppermute({sent}, "{axis}", {_pairs(by, is_periodic)})')
    lines.append(f"u = jnp.concatenate([<<swapped:before, u, after|after, u, before|before, u, before>>], {dim})")
    operator.add("\n".join(lines), whole=padded)


def _add_weighted_sum(operator, random, width):
    cross = [(width, width), (0, width), (2 * width, width), (width, 0), (width, 2 * width)]
    corners = [(0, 0), (0, 2 * width), (2 * width, 0), (2 * width, 2 * width)]
    points = cross + corners * random.choice([0, 1])
    weights = [round(random.uniform(0.5, 1.5) / len(points), 3) for _ in points]
    if random.random() < 0.3:
        kernel = [[0.0] * (2 * width + 1) for _ in range(2 * width + 1)]
        for (row, column), weight in zip(points, weights, strict=True):
            kernel[row][column] = weight
        operator.add(f"""
            kernel = jnp.array({kernel}, u.dtype)
            return lax.conv(u[None, None], kernel[None, None], (1, 1), "VALID")[0, 0]
        """)
        return
    operator.add("total = 0")
    for (row, column), weight in zip(points, weights, strict=True):
        operator.add(f"total += {weight} * u[{row} : {row} + rows, {column} : {column} + columns]")
    operator.add("return total")


def _solver(random, mesh, axes):
    """With the number of scalars that it returns after the field."""
    solve, everywhere = Function(), spelt([*mesh])
    solve.add("apply = operator", whole="apply = whole_operator")
    if random.random() < 0.4:
        dim, axis = random.choice([(dim, axis) for dim, axis in enumerate(axes) if axis])
        index = f'lax.axis_index("{axis}")'
        solve.add(f"""
            length = u.shape[{dim}]
            place = <<offset:{index} * length|{index}|{index} * length + 1>> + jnp.arange(length)
            force = force * jnp.expand_dims(jnp.cos(place / 5), {1 - dim}).astype(COMPUTE)
        """)
    rate = "0.5"
    if random.random() < 0.3:
        solve.add(f"speed = lax.pmax(jnp.abs(u).max(), {everywhere})")
        rate = "(1 / (2 + speed))"
    change = random.choice(["apply(u) - u + force", "apply(u * u) / 4 - u + force", "apply(jnp.tanh(u)) + force"])
    solve.add(f"def advance(u):\n    return u + {rate} * ({change})")
    steps = random.choice([2, 3, 6])
    loops = [
        "u = advance(u)",
        "u = advance(advance(u))",
        f"u = lax.fori_loop(0, {steps}, lambda _, u: advance(u), u)",
        f"u = lax.while_loop(lambda s: s[0] < {steps}, lambda s: (s[0] + 1, advance(s[1])), (0, u))[1]",
    ]
    solve.add(random.choice(loops))
    scalars = {
        "energy": f"lax.psum(jnp.square(u.astype(WIDE)).sum(), {everywhere})",
        "mean": f"lax.pmean(u.astype(WIDE).mean(), {everywhere})",
        "residual": f"lax.pmax(jnp.abs(apply(u) - u).max(), {everywhere})",
    }
    names = random.sample(sorted(scalars), random.choice([0, 1, 2]))
    for name in names:
        solve.add(f"{name} = {scalars[name]}")
    solve.add(f"return ({', '.join(['u', *names])},)")
    return solve, len(names)
