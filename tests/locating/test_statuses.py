"""What is not finite is not right, and neither a near tie nor a device's own random stream is wrong."""

import textwrap

import pytest

from support.bugs import HEADER
from support.in_process import codes
from support.locating import REPORTS, TESTS, finding, measured


def report(name):
    return (TESTS / "diagnoses" / f"{name}.py").read_text()


def program(body):
    return HEADER + textwrap.dedent(body)


def test_a_nan_on_one_device_too_is_unchecked_until_its_line_is_mended(tmp_path):
    record = measured(report("nan_everywhere"), tmp_path)
    found = finding(record, "not_finite")
    assert (record["status"], found["source"]) == ("unchecked", f"w.py:{REPORTS['nan_everywhere']['line']}")
    mended = report("nan_everywhere").replace("axis=0", f"axis=0, {found['remedy']}")
    assert measured(mended, tmp_path / "after")["status"] == "ok"


MASKED = """
    def fn(x, w):
        unused = jnp.where(x > 0, jnp.log(x), 0)
        scores = jnp.where(jnp.arange(8) < WIDTH, x @ w + unused, -jnp.inf)  # mask
        return RESULT  # result
"""


def masked(width, result):
    return program(MASKED.replace("WIDTH", width).replace("RESULT", result))


def test_what_is_masked_out_on_the_way_is_no_alarm(tmp_path):
    record = measured(masked("3", "jax.nn.softmax(scores)"), tmp_path)
    assert (record["status"], record["not_finite"], codes(record)) == ("ok", None, set())


def test_a_row_that_is_all_masked_names_the_nan_and_the_infinity_behind_it(tmp_path):
    text = masked("jnp.arange(len(x))[:, None]", "jax.nn.softmax(scores)")
    record = measured(text, tmp_path)
    assert (record["status"], record["not_finite"]["count"]) == ("unchecked", 8)
    assert finding(record, "not_finite")["source_text"].endswith("# result")
    assert text.splitlines()[int(record["not_finite"]["infinity_source"][5:]) - 1].endswith("# mask")


@pytest.mark.parametrize(("expected", "status"), [("", "unchecked"), ("EXPECTED = ['not_finite']", "ok")])
def test_an_infinity_in_the_output_must_be_expected(expected, status, tmp_path):
    record = measured(masked("3", "scores") + expected, tmp_path)
    assert (record["status"], record["not_finite"]["value"]) == (status, "-inf")
    assert finding(record, "not_finite")["source_text"].endswith("# mask")


@pytest.mark.parametrize(
    ("body", "field", "value"),
    [
        (
            "fn = lambda x, w: jax.grad(lambda x: jnp.where(x > 0, jnp.log(jnp.abs(x) + x), 0).sum())(x)",
            "backward",
            True,
        ),
        ("fn = lambda x, w: jnp.exp(x.astype(jnp.float16) * 8)", "operation", "exp"),
        ("fn = lambda x, w: x + w\nmake_inputs = lambda size: (np.ones(size), np.float32('nan'))", "input", "w"),
    ],
)
def test_what_is_not_finite_is_followed_into_gradients_narrow_types_and_inputs(body, field, value, tmp_path):
    record = measured(program(body), tmp_path)
    assert (record["status"], record["not_finite"][field]) == ("unchecked", value)


def test_greedy_decoding_in_bfloat16_is_right(tmp_path):
    record = measured(report("greedy_near_tie"), tmp_path, size=1024)
    assert (record["status"], codes(record) & {"wrong_result"}) == ("ok", set())


# Both halves of the columns sum the same terms, in opposite orders.
TIED = """
    IN_SPECS = (P(None, "x"), P("x"))

    def make_inputs(size):
        rng = np.random.default_rng(0)
        half, w = rng.standard_normal((size, 32), dtype=np.float32), rng.standard_normal((64, 4), dtype=np.float32)
        return np.hstack([half, half[:, ::-1]]), np.hstack([w, w[::-1]])

    def fn(x, w):
        return choose(x @ w)

    VARIANTS = {"biased": {"fn": lambda x, w: choose((x @ w).at[:, 0].add(1))}}
"""


@pytest.mark.parametrize(
    ("choose", "biased"),
    [
        ("jnp.argmax(scores, 1)", "wrong"),
        ("jnp.argsort(scores)", "wrong"),
        # No longer positions, and every one of them moves with the ties.
        ("(10 * jnp.arange(8))[lax.top_k(scores, 3)[1]] + (scores[:, :1] > 4)", "unchecked"),
    ],
)
def test_a_choice_may_flip_at_a_near_tie_and_nowhere_else(choose, biased, tmp_path):
    text = program(TIED) + f"choose = lambda scores: {choose}"
    record = measured(text, tmp_path)
    assert (record["status"], record["excuse"]["kind"]) == ("ok", "near_tie")
    assert measured(text, tmp_path, "biased")["status"] == biased


def test_a_tie_between_equal_inputs_must_be_broken_as_on_one_device(tmp_path):
    body = """
        fn = lambda x, w: jnp.argmax(jnp.sign(x), 1)
        VARIANTS = {"last": {"fn": lambda x, w: 7 - jnp.argmax(jnp.sign(x)[:, ::-1], 1)}}
    """
    assert measured(program(body), tmp_path, "last")["status"] == "wrong"


def test_dropout_with_a_key_for_each_device_is_unchecked(tmp_path):
    record = measured(report("dropout_own_key"), tmp_path)
    assert (record["status"], record["excuse"]["kind"], codes(record)) == ("unchecked", "own_stream", set())
    assert "w.py:17" in record["reason"]


@pytest.mark.parametrize("devices", [1, 4])
def test_a_per_shard_with_its_own_keys_is_unchecked_beside_a_plain_fn(devices, tmp_path):
    body = """
        OUT_SPECS = P("x")
        noisy = lambda x, key: x + jax.random.uniform(key, x.shape)
        fn = lambda x, w: noisy(x, jax.random.key(0))
        per_shard = lambda x, w: noisy(x, jax.random.fold_in(jax.random.key(0), lax.axis_index("x")))
    """
    assert measured(program(body), tmp_path, "pmap", devices=devices)["status"] == "unchecked"


def test_own_keys_for_a_replicated_result_are_wrong(tmp_path):
    body = """
        noisy = lambda w: w + jax.random.uniform(jax.random.fold_in(jax.random.key(0), lax.axis_index("x")), w.shape)
        fn = lambda x, w: jax.shard_map(noisy, in_specs=P(), out_specs=P(), check_vma=False)(w)
    """
    record = measured(program(body), tmp_path)
    assert (record["status"], record["location"]["faults"][0]["cause"]) == ("wrong", "different_keys")


def test_a_key_that_is_folded_and_then_split_is_the_devices_own(tmp_path):
    body = """
        def noisy(x):
            mine = jax.random.fold_in(jax.random.key(0), lax.axis_index("x"))
            return x + jax.random.uniform(jax.random.split(mine)[0], x.shape)

        fn = lambda x, w: jax.shard_map(noisy, in_specs=P("x"), out_specs=P("x"))(x)
    """
    record = measured(program(body), tmp_path)
    assert (record["status"], record["excuse"]["kind"]) == ("unchecked", "own_stream")


@pytest.mark.parametrize(
    "choose", ["jnp.sign(gaps)", "gaps > 0", "jnp.round(gaps + 0.5).astype(jnp.int8)", "jnp.floor(gaps)"]
)
def test_a_sign_or_an_integer_may_round_the_other_way_and_excuses_no_other_element(choose, tmp_path):
    text = program(TIED) + textwrap.dedent(f"""
        def choose(scores):
            gaps = jnp.hstack([scores[:, 1:4] - scores[:, 5:], scores[:, :1]])
            return {choose}
    """)
    assert measured(text, tmp_path)["status"] in ("ok", "unchecked")
    assert measured(text, tmp_path, "biased")["status"] == "wrong"


@pytest.mark.parametrize(("mean", "status"), [("x.mean()", "ok"), ("x.mean() * jnp.nan", "unchecked")])
def test_beside_an_expected_nan_the_finite_rest_decides(mean, status, tmp_path):
    body = f"fn = lambda x, w: ({mean}, jnp.float32(jnp.nan))\nEXPECTED = ['not_finite']"
    assert measured(program(body), tmp_path)["status"] == status


def test_rounding_that_the_program_magnifies_is_no_fault_of_the_compiler(tmp_path):
    record = measured(program(TIED) + "choose = lambda scores: lax.bitcast_convert_type(scores, jnp.int32)", tmp_path)
    assert (record["status"], record["location"]) == ("unchecked", None)


@pytest.mark.parametrize(("times", "status"), [(-1, "unchecked"), (-2, "wrong")])
def test_an_eigenvector_may_have_either_sign_but_no_other_length(times, status, tmp_path):
    body = f"""
        fn = lambda x, w: jnp.linalg.eigh(x.T @ x)[1]
        VARIANTS = {{"other": {{"fn": lambda x, w: fn(x, w).at[:, 2].multiply({times})}}}}
    """
    assert measured(program(body), tmp_path, "other")["status"] == status
