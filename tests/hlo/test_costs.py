import csv
import statistics

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from pipeline.cost import Group, Rates, collective_seconds, predict
from pipeline.targets import builtin_target
from support.h100 import h100_devices
from support.programs import REPOSITORY, collectives_of, compile_on, mesh_of

H100 = builtin_target("h100")
RATES = Rates.of(H100)
MIB = 2**20


def published(table):
    with (REPOSITORY / "benchmarks" / "published" / f"{table}.csv").open(newline="") as file:
        return [row | {"target": row["gpu"][:4].lower()} for row in csv.DictReader(file)]


def program(*lines, devices=16, others=""):
    return "\n  ".join([f"HloModule m, num_partitions={devices}\n{others}\nENTRY %main () -> () {{", *lines]) + "\n}"


def matmul(m, n, k, name="c"):
    return (
        f"%a = bf16[{m},{k}] parameter(0)",
        f"%b = bf16[{k},{n}] parameter(1)",
        f"%{name} = bf16[{m},{n}] dot(%a, %b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
    )


def reduction(name="s", groups="[2,8]<=[16]", blocks="false"):
    settings = f'backend_config={{"collective_backend_config":{{"is_sync":{blocks}}}}}'
    start = f"%{name} = f32[{16 * MIB}] all-reduce-start(%a), replica_groups={groups}, {settings}"
    return start, f"%{name}.done = f32[{16 * MIB}] all-reduce-done(%{name})"


def planned(fn, *shapes, dtype="float32"):
    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return predict(compile_on(mesh_of(h100_devices(1), x=1), fn, inputs, P()).as_text(), H100)


def seconds_of(kind, predicted):
    return sum(line["time_s"] for line in predicted["lines"] if line["kind"] == kind)


@pytest.mark.parametrize("name", ["a100", "h100", "h200", "b200"])
def test_a_card_reproduces_its_published_matmuls_and_collectives(name):
    target, errors = builtin_target(name, sustained_share=1), {"matmul": [], "collectives": []}
    for row in published("matmul"):
        if row["target"] == name and row["quantity"] == "matmul_bf16" and "vLLM" in row["shape_or_note"]:
            predicted = predict(program(*matmul(*row["shape_or_note"].split()[1].rstrip(";").split("x"))), target)
            errors["matmul"].append(predicted["time_s"] * float(row["value"]) * 1e12 / predicted["flops"] - 1)
    for row in published("collectives"):
        if row["target"] == name and "EFA" not in row["network"]:  # a slower network than the default
            kind, group = row["collective"].replace("_", "-"), Group(int(row["gpus"]), int(row["nodes"]))
            seconds = collective_seconds(Rates.of(target), kind, int(row["size_bytes"]), group)
            errors["collectives"].append(seconds * 1e6 / float(row["time_us"]) - 1)
    assert max(statistics.mean(map(abs, each)) for each in errors.values()) < 0.15


def test_the_schedule_decides_what_communication_is_hidden():
    (start, done), work = reduction(), matmul(8192, 8192, 8192)
    hidden, waited = predict(program(start, *work, done), H100), predict(program(start, done, *work), H100)
    blocking = predict(program(reduction(blocks="true")[0], *work, done), H100)
    alone_s = collective_seconds(RATES, "all-reduce", 64 * MIB, Group(8))
    assert [each["exposed_s"] for each in (waited, blocking, hidden)] == pytest.approx(
        [alone_s, alone_s, alone_s * H100.collective_cores / H100.core_count]
    )
    for each in (hidden, waited):
        assert each["communication_s"] == pytest.approx(alone_s)
        assert each["time_s"] == pytest.approx(each["compute_s"] + each["exposed_s"])
        assert each["time_s"] == pytest.approx(sum(each["limits_s"].values()))
        assert sum(line["time_s"] for line in each["lines"]) == pytest.approx(each["compute_s"] + alone_s)


def test_collectives_in_flight_wait_for_one_another():
    first, second = reduction("first"), reduction("second")
    predicted = predict(program(first[0], second[0], second[1], *matmul(8192, 8192, 8192), first[1]), H100)
    assert predicted["exposed_s"] == pytest.approx(predicted["communication_s"])


@pytest.mark.parametrize(
    ("groups", "gpus_per_node", "link"),
    [("[2,8]<=[16]", 8, "node"), ("[2,8]<=[16]", 4, "network"), ("[8,2]<=[2,8]T(1,0)", 8, "network")],
)
def test_only_the_link_that_a_group_crosses_counts(groups, gpus_per_node, link):
    text = program(*reduction(groups=groups))
    usual, slow = (
        predict(text, target, gpus_per_node=gpus_per_node)
        for target in (H100, builtin_target("h100", network_bandwidth=5e9))
    )
    assert usual["limits_s"][link] == usual["time_s"]
    assert slow["time_s"] > 5 * usual["time_s"] if link == "network" else slow == usual


def test_measured_times_replace_the_model_on_their_own_links():
    curve = {"kind": "all-gather", "devices": 4, "nodes": 1, "message_bytes": [MIB, 3 * MIB], "time_s": [1, 2]}
    rates = Rates.of(builtin_target("h100", measured={"folder": "f", "device_kind": "k", "curves": [curve]}))
    times = [collective_seconds(rates, "all-gather", size * MIB, Group(4)) for size in (1, 2, 3, 300)]
    assert times[:3] == pytest.approx([1, 1.5, 2])
    assert 20 * times[2] < times[3] < 100 * times[2]
    assert collective_seconds(rates, "all-reduce", MIB, Group(8)) > 1
    assert collective_seconds(rates, "all-gather", MIB, Group(8, nodes=2)) == pytest.approx(1)
    apart = "all-gather", MIB, Group(2, nodes=2)
    assert collective_seconds(rates, *apart) == collective_seconds(RATES, *apart)


def test_the_dispatch_of_a_measured_call_is_not_charged_to_a_collective():
    def curve(kind, group, extra_s):
        sizes = [2**power for power in range(12, 31, 3)]
        times = [collective_seconds(RATES, kind, size, group) + extra_s for size in sizes]
        return {"kind": kind, "devices": group.devices, "nodes": group.nodes, "message_bytes": sizes, "time_s": times}

    curves = [curve("all-reduce", Group(8), 100e-6), curve("all-reduce", Group(16, 2), 100e-6 + 70e-6)]
    rates = Rates.of(builtin_target("h100", measured={"folder": "f", "device_kind": "k", "curves": curves}))
    for group, latency_s in ((Group(8), 0), (Group(16, 2), 70e-6)):
        ours, usual = (collective_seconds(each, "all-reduce", 2**18, group) for each in (rates, RATES))
        assert ours == pytest.approx(usual + latency_s)


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ('%k = f32[8] custom-call(%a), custom_call_target="__gpu$xla.gpu.triton"', "__gpu$xla.gpu.triton"),
        ("%k = f32[8] some-later-operation(%a)", "some-later-operation"),
        ("%k = f32[8] all-shuffle(%a), replica_groups={{0,1}}", "all-shuffle"),
        ("%k = c64[8] fft(%a)", "fft of an unknown form"),
        ("%k = f32[8]{0:S(5)} tanh(%a)", "host"),
    ],
)
def test_what_has_no_model_is_named_and_makes_the_time_a_bound(line, what):
    whole, partial = (predict(program(*matmul(64, 64, 64), *more), H100) for more in ((), (line,)))
    assert (whole["lower_bound"], whole["unmodelled"], partial["lower_bound"]) == (False, [], True)
    assert [what in each["what"] for each in partial["unmodelled"]] == [True]
    assert partial["time_s"] > whole["time_s"]


def test_a_loop_counts_its_turns_or_else_is_named():
    def counted(x):
        return jax.lax.fori_loop(0, 50, lambda _, y: y @ y, x)

    def uncounted(x):
        return jax.lax.while_loop(lambda y: y[0, 0] < 1, lambda y: y @ y, x)

    known, unknown = (planned(fn, (2048, 2048)) for fn in (counted, uncounted))
    assert (known["flops"], unknown["flops"]) == pytest.approx((50 * 2 * 2048**3, 2 * 2048**3), rel=1e-3)
    assert (known["lower_bound"], unknown["lower_bound"]) == (False, True)


def test_a_matmul_runs_at_the_rate_of_its_precision():
    precisions = {"default": "tf32", "highest": "f32", "BF16_BF16_F32": "16bit"}
    for precision, unit in precisions.items():
        predicted = planned(lambda x, chosen=precision: jnp.dot(x, x, precision=chosen), (8192, 8192))
        assert seconds_of("matmul", predicted) == pytest.approx(2 * 8192**3 / RATES.flops[unit], rel=0.05)
        assert 0.5 < predicted["utilization"] < 1


def test_a_kernel_pays_only_for_the_rows_that_it_touches():
    def update(x):
        return jax.lax.fori_loop(0, 100, lambda i, y: y.at[i].set(y[i + 1] * 2), x)

    copy_s = 2 * 4 * 2**28 / RATES.memory_bandwidth
    assert planned(lambda x: jnp.tanh(x) + 1, (2**14, 2**14))["time_s"] == pytest.approx(copy_s, rel=0.03)
    assert planned(update, (2**14, 2**14))["limits_s"]["memory"] == pytest.approx(copy_s, rel=0.05)  # of the input


def test_convolutions_transforms_and_sorts_have_models():
    def loss(images, kernel):
        return jnp.sum(jax.lax.conv(images, kernel, (2, 2), "SAME") ** 2)

    convolved = planned(jax.grad(loss, (0, 1)), (32, 128, 56, 56), (256, 128, 3, 3))
    assert convolved["flops"] == pytest.approx(3 * 2 * 32 * 28 * 28 * 256 * 128 * 9, rel=0.01)
    others = planned(lambda x: (jnp.fft.fft2(x.astype("complex64")), jax.lax.sort(x)), (4096, 4096))
    one_pass_s = 2 * 4 * 4096**2 / RATES.memory_bandwidth
    assert seconds_of("fft", others) == pytest.approx(4 * one_pass_s, rel=0.05)
    assert one_pass_s < seconds_of("sort", others) < 10 * one_pass_s
    assert not convolved["lower_bound"] and not others["lower_bound"]


def test_cudnn_attention_is_planned_split_and_at_its_published_rates():
    def loss(query, key):
        return jax.nn.dot_product_attention(query, key, key, is_causal=True, implementation="cudnn").sum()

    mesh, spec = mesh_of(h100_devices(4), data=2, heads=2), P("data", None, "heads")
    inputs = [jax.ShapeDtypeStruct((4, 4096, 2 * heads, 128), "bfloat16") for heads in (64, 8)]
    compiled = compile_on(mesh, jax.grad(loss), inputs, spec, spec)
    predicted = predict(compiled.as_text(), builtin_target("h100", sustained_share=1))
    forward = 2 * 2 * 64 * 4096**2 * 128
    assert collectives_of(compiled, mesh) == []
    assert seconds_of("attention", predicted) == pytest.approx(forward / 615e12 + 2.5 * forward / 474e12, rel=0.05)
    with pytest.raises((RuntimeError, SystemError)):  # outside a plan, JAX still asks the real library
        jax.eval_shape(loss, *inputs)
