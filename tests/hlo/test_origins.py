"""The source, stack and scope of collectives and buffers, and the shares of a merged collective."""

import importlib.util
import os
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline
from pipeline import ownership, resources
from pipeline.analysis.senders import traffic_by_line
from pipeline.engine.profiling import line_times
from pipeline.engine.traces import Operation
from pipeline.frontends.workload.source import FrozenSource, edited_files
from pipeline.hlo.collectives import read_collectives
from pipeline.hlo.flow import Flow
from pipeline.hlo.module import parse_module
from pipeline.hlo.peak import temporaries_at_peak
from pipeline.hlo.scopes import scope_in
from pipeline.hlo.sources import Sources
from pipeline.results import copies
from pipeline.results.origins import shared_scope
from pipeline.results.records import sent_bytes
from support.in_process import opened
from support.records import make_collective, make_record

MODEL = """
import jax
import jax.numpy as jnp

def project(x, w, name):
    with jax.named_scope(name):
        return jnp.einsum("bd,df->bf", x, w)  # helper

def loss(w, x):
    with jax.named_scope("block_0"):
        h = jnp.tanh(project(x, w["up"], "up"))  # up
        h = project(h, w["down"], "down")  # down
    return jnp.sum(h**2)

def step(w, x):
    return jax.grad(loss)(w, x)  # start

def running_total(x):
    with jax.named_scope("total"):
        return jnp.cumsum(x, axis=0)  # cumsum

def two_totals(x):
    first = running_total(x)  # first
    return running_total(jnp.tanh(first[:, :32]))  # second
"""


def line(mark, text=MODEL, name="zoo/model.py"):
    return f"{name}:{next(number for number, row in enumerate(text.splitlines(), 1) if mark in row)}"


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


@pytest.fixture
def model(tmp_path):
    spec = importlib.util.spec_from_file_location("zoo_model", written(tmp_path / "site-packages/zoo/model.py", MODEL))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def placed(shape, *spec):
    mesh = Mesh(np.array(jax.devices()[:4]), ("x",))
    return jax.device_put(np.random.default_rng(0).normal(size=shape).astype("float32"), NamedSharding(mesh, P(*spec)))


def gradient_step(model):
    return model.step, {"up": placed((16, 32)), "down": placed((32, 48))}, placed((8, 16), "x")


def test_each_projection_has_its_own_line_and_its_share_of_the_merged_sum(model):
    record = pipeline.check(*gradient_step(model)).record
    assert [c["source"] for c in record["collectives"]] == [line("# down")]
    rows = [(row["source"], row["scope"], row["sent_bytes"]) for row in record["traffic"]]
    assert rows == [(line("# down"), "block_0/down", 32 * 48 * 6), (line("# up"), "block_0/up", 16 * 32 * 6)]
    caller, *stack = record["collectives"][0]["stack"][-4:]  # before those come the test runner's
    assert caller.startswith("test_origins.py:")
    assert stack == [line("# start"), line("# down"), line("# helper")]


def test_the_time_of_a_merged_collective_follows_its_shares(model):
    step, *arguments = gradient_step(model)
    text = jax.jit(step).lower(*arguments).compile().as_text()
    program = parse_module(text)
    (total,) = (i for i in program.computations[program.entry].instructions.values() if i.opcode == "all-reduce")
    operation = Operation(**dict.fromkeys(Operation._fields, "") | {"module": "jit_step", "name": total.name})
    times = line_times({operation: 1.0}, text, ownership.is_installed_model)
    assert [(each["source"], each["time_s"]) for each in times] == [(line("# down"), 0.75), (line("# up"), 0.25)]


def test_sums_that_are_written_by_hand_keep_their_own_lines():
    def body(a, b):
        a, b = jnp.sin(a), jnp.cos(b)
        first = jax.lax.psum(a, "x")
        second = jax.lax.psum(b, "x")
        return jnp.exp(first), jnp.exp(second)

    a, b = placed((8,), "x"), placed((16,), "x")
    mapped = jax.jit(jax.shard_map(body, mesh=a.sharding.mesh, in_specs=P("x"), out_specs=P()))
    found = read_collectives(mapped.lower(a, b).compile().as_text(), {"x": 4}, __file__.__eq__)
    start = body.__code__.co_firstlineno
    rows = [(row["source"], row["sent_bytes"]) for row in traffic_by_line(make_record(collectives=found))]
    assert rows == [(f"test_origins.py:{start + 3}", 24), (f"test_origins.py:{start + 2}", 12)]


def test_a_finding_in_installed_code_has_its_text_stack_and_scope(model):
    findings = pipeline.check(model.running_total, placed((256, 64), "x")).record["findings"]
    (finding,) = (each for each in findings if each["code"] == "full_gather")
    assert (finding["source"], finding["scope"]) == (line("# cumsum"), "total")
    assert finding["stack"][-1] == finding["source"]
    assert finding["source_text"].endswith("# cumsum")


def test_a_shared_helper_can_be_expected_by_its_own_line(tmp_path):
    text = f"{MODEL}\nfn, IN_SPECS = two_totals, (jax.P('x'),)\nmake_inputs = lambda size: (jnp.ones((size, 64)),)\n"
    path = written(tmp_path / "totals.py", f"{text}EXPECTED = [{line('# cumsum', name='totals.py')!r}]\n")
    with opened(path, tmp_path / "copies") as measure:
        findings = [each for each in measure(256, plan=True)["jit"]["findings"] if each["code"] == "full_gather"]
    assert line("# first", name="totals.py") in {each["source"] for each in findings}
    assert all(each["expected"] for each in findings)


def test_llm_charges_its_gradients_and_attention_to_their_own_lines(tmp_path):
    text = (resources.JOBS / "llm.py").read_text()
    with opened(resources.JOBS / "llm.py", tmp_path, remat=False, seq=64) as measure:
        record = measure(8, plan=True)["jit"]
    assert sum(row["sent_bytes"] for row in record["traffic"]) == sent_bytes(record)
    sums = {row["source"]: row["sent_bytes"] for row in record["traffic"] if row["kind"] == "all-reduce"}
    assert {sums[line(f'h @ w["{name}"]', text, "llm.py")] for name in ("up", "gate", "down")} == {2 * 64 * 192 * 6}
    assert sums.get(line("jax.lax.rsqrt", text, "llm.py"), 0) < 0.01 * sum(sums.values())
    assert record["memory"]["at_peak"][0]["source"] == line("jax.nn.dot_product_attention(", text, "llm.py")


def test_a_matmul_that_lost_its_line_is_charged_to_what_takes_it():
    program = parse_module(
        textwrap.dedent("""\
        HloModule m
        FileNames
        1 "/home/me/model.py"
        FileLocations
        1 {file_name_id=1 line=10}
        2 {file_name_id=1 line=20}
        StackFrames
        1 {file_location_id=1 parent_frame_id=1}
        2 {file_location_id=2 parent_frame_id=1}
        ENTRY %main (p: f32[64,8]) -> f32[64] {
          %p = f32[64,8]{1,0} parameter(0)
          %rotated = f32[64,8]{1,0} sine(%p), metadata={op_name="jit(f)/sin" stack_frame_id=1}
          %scores = f32[64,64]{1,0} custom-call(%rotated, %rotated), custom_call_target="__cublas$gemm"
          ROOT %most = f32[64]{0} reduce(%scores), metadata={op_name="jit(f)/reduce_max" stack_frame_id=2}
        }""")
    )
    found = temporaries_at_peak(program, Flow(program, {}, {}), Sources(program, lambda _: True))
    assert {each.shape: each.origin["source"] for each in found} == {
        "f32[64,8]": "model.py:10",
        "f32[64,64]": "model.py:20",
    }


def test_a_framework_has_the_line_only_where_no_model_calls_it(tmp_path):
    scope = {}
    file = str(tmp_path / "site-packages/keras/layers.py")
    exec(compile("import jax\ndef call(x):\n    return jax.numpy.cumsum(x, axis=0)", file, "exec"), scope)
    x = placed((64, 8), "x")
    for fn, start in [(scope["call"], "keras/layers.py:3"), (lambda x: scope["call"](x), "test_origins.py:")]:
        assert pipeline.check(fn, x).record["collectives"][0]["source"].startswith(start)


@pytest.mark.parametrize(
    ("op_name", "scope"),
    [
        ("jit(f)/transpose(jvp(Model))/decoder/while/body/checkpoint/mlp/wo/dot_general", "Model/decoder/mlp/wo"),
        ("jit(f)/jvp()/shard_map/while/body/closed_call/btd,dhk->bthk/dot_general", None),
        ("jit(f)/body/cond/branch_1_fun/vmap(jit(_where))/head/select_n", "body/head"),
        ("jit(f)/block/(reduce_sum:transpose(jvp())/up/dot_general)", "block"),
        ("params['a/b']", None),
        ("", None),
    ],
)
def test_a_scope_has_only_the_names_that_the_model_gave(op_name, scope):
    assert scope_in(op_name) == scope


@pytest.mark.parametrize(
    ("scopes", "shared"),
    [
        (["block_0/up", "block_1/up"], "block_*/up"),
        (["block_*/up", "block_1/up"], "block_*/up"),
        (["attention/query", "attention/quant"], "attention/*"),
        (["up", "down"], None),
        (["up", None], None),
    ],
)
def test_a_row_of_several_scopes_shows_what_they_share(scopes, shared):
    assert shared_scope(scopes) == shared


@pytest.mark.parametrize(
    ("file", "source", "counts"),
    [
        ("/home/me/loss.py", "loss.py:7", True),
        ("/env/site-packages/maxtext/layers/moe.py", "maxtext/layers/moe.py:7", True),
        ("/env/site-packages/flax/linen/linear.py", "flax/linen/linear.py:7", False),
        ("/env/site-packages/jax/_src/api.py", "jax/_src/api.py:7", False),
        (textwrap.__file__, "textwrap.py:7", False),
        (str(resources.PACKAGE / "ops/mapping.py"), "mapping.py:7", False),
    ],
)
def test_whose_lines_count(file, source, counts, tmp_path):
    assert ownership.place(file, 7).endswith(source)
    assert ownership.UsersFiles()(file) is counts
    assert FrozenSource(tmp_path / "w.py", tmp_path).is_user_file(file) is (counts and "site-packages" in file)


def copied(folder, *places):
    collectives = [make_collective(source=ownership.place(str(file), number)) for file, number in places]
    step = {"name": "step", "source": None, "call": 1, "others": [], "note": None}
    copies.copy_named_files(make_record(collectives=collectives, step=step), folder)


def old(path):
    os.utime(path, (0, 0))
    return path


def test_named_files_are_quoted_from_the_folder_alone(tmp_path):
    installed = written(tmp_path / "site-packages/quoted_zoo/net.py", "installed = 1\n")
    own = old(written(tmp_path / "code/net.py", "own = 1\n"))
    own.chmod(0o600)
    folder = tmp_path / "source"
    copied(folder, (installed, 1), (own, 1))
    assert edited_files(own.with_name("train.py"), folder) == []
    installed.unlink()
    own.unlink()
    assert [copies.quoted_line(folder, at) for at in ("quoted_zoo/net.py:1", "net.py:1", "net.py:2")] == [
        "installed = 1",
        "own = 1",
        None,
    ]
    assert [path.stat().st_mode & 0o077 for path in folder.glob("*/*/net.py")] == [0]


def test_a_line_is_not_quoted_from_the_wrong_file(tmp_path):
    first, second = (old(written(tmp_path / name / "same_name.py", f"{name} = 1\n")) for name in "ab")
    edited_since_the_start = written(tmp_path / "edited_late.py", "new = 1\n")
    copied(tmp_path / "source", (first, 1), (second, 1), (edited_since_the_start, 1))
    assert len(list(Path(tmp_path, "source").rglob("*.py"))) == 2
    assert [copies.quoted_line(tmp_path / "source", at) for at in ("same_name.py:1", "edited_late.py:1")] == [None] * 2


def test_a_gather_that_a_constraint_asks_for_has_the_constraint_s_stack():
    x = placed((256, 64), "x")

    def replicated(x):
        with jax.named_scope("head"):
            return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P()))

    def fn(x):
        return jnp.tanh(replicated(jnp.sin(x)))

    mesh, start = x.sharding.mesh, replicated.__code__.co_firstlineno
    (gather,) = pipeline.check(fn, x).record["collectives"]
    assert (gather["source"], gather["scope"]) == (f"test_origins.py:{start + 2}", "head")
    assert gather["stack"][-2:] == [f"test_origins.py:{start + 5}", gather["source"]]
