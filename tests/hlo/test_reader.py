"""The reader on written-out programs, for structures that a compiler seldom makes on demand."""

import collections
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.hlo.collectives import read_collectives

GROUPS = "channel_id=1, replica_groups={{0,1},{2,3}}, use_global_device_ids=true"
PAIRS = "source_target_pairs={{0,2},{2,0},{1,3},{3,1}}"
# Frames 1 to 3 are lines 10 to 30 of model.py. Frame 4 is a library called from frame 2; frame 5 has no user above it.
HEADER = """HloModule jit_f, is_scheduled=true, num_partitions=4

FileNames
1 "/home/me/model.py"
2 "/site-packages/library.py"

FileLocations
1 {file_name_id=1 function_name_id=1 line=10 end_line=11 column=1 end_column=2}
2 {file_name_id=1 function_name_id=1 line=20 end_line=21 column=1 end_column=2}
3 {file_name_id=1 function_name_id=1 line=30 end_line=31 column=1 end_column=2}
4 {file_name_id=2 function_name_id=1 line=99 end_line=99 column=1 end_column=2}

StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=2 parent_frame_id=2}
3 {file_location_id=3 parent_frame_id=2}
4 {file_location_id=4 parent_frame_id=3}
5 {file_location_id=4 parent_frame_id=1}

"""


def computation(name, *lines):
    body = [f"  {line}" for line in ("%p = f32[8]{0} parameter(0)", *lines)]
    return "\n".join([f"%{name} (p: f32[8]) -> f32[8] {{", *body[:-1], f"  ROOT {body[-1].strip()}", "}\n\n"])


def read(*lines, before="", header=HEADER, mesh=None):
    text = f"{header}{before}ENTRY {computation('main', *lines)}"
    return read_collectives(text, mesh or {"x": 2, "y": 2}, lambda file: file.startswith("/home/me/"))


def frame(number):
    return f"metadata={{stack_frame_id={number}}}"


def loop(name, body, trips, condition="empty"):
    known = "" if trips is None else f', backend_config={{"known_trip_count":{{"n":"{trips}"}}}}'
    return f"%{name} = f32[8]{{0}} while(%p), condition=%{condition}, body=%{body}{known}"


REDUCE = f"%r = f32[8]{{0}} all-reduce(%p), {GROUPS}"
GATHER = f"%g = f32[16]{{0}} all-gather(%p), {GROUPS}"


def test_a_whole_record():
    assert read(f"{GATHER}, dimensions={{0}}, {frame(2)}") == [
        {
            "kind": "all-gather",
            "result_bytes": 64,
            "result_shapes": [[16]],
            "group_size": 2,
            "mesh_axes": ["y"],
            "executions": 1,
            "in_loop": False,
            "per_iteration": None,
            "counted": None,
            "alone": True,
            "sent_bytes": 32,
            "source": "model.py:20",
            "stack": ["model.py:10", "model.py:20"],
            "scope": None,
            "parts": [],
            "pattern": None,
            "use": None,
            "part_of_input": None,
            "rebuilds_axis": False,
            "excess": None,
            "needed": None,
        }
    ]


@pytest.mark.parametrize(
    ("kind", "shape", "devices", "results"),
    [
        ("all-reduce", "f32[8]{0}", GROUPS, [[8]]),
        ("all-reduce", "(f32[8]{0}, f32[2]{0})", GROUPS, [[8], [2]]),
        ("all-reduce", "((f32[8]{0}, f32[2]{0}), (f32[8]{0}, f32[2]{0}))", GROUPS, [[8], [2]]),
        ("all-gather", "(f32[8]{0}, f32[16]{0})", GROUPS, [[16]]),
        ("all-gather", "((f32[8]{0}, f32[1]{0}), (f32[16]{0}, f32[2]{0}))", GROUPS, [[16], [2]]),
        ("reduce-scatter", "((f32[8]{0}), f32[4]{0})", GROUPS, [[4]]),
        ("all-to-all", "((f32[8]{0}), f32[8]{0}, u32[])", GROUPS, [[8]]),
        ("collective-broadcast", "((f32[8]{0}), f32[8]{0})", GROUPS, [[8]]),
        ("collective-permute", "(f32[8]{0}, f32[8]{0}, u32[], u32[])", PAIRS, [[8]]),
    ],
)
def test_an_asynchronous_collective_counts_once_with_its_result_alone(kind, shape, devices, results):
    [found] = read(
        f"%s = {shape} {kind}-start(%p), {devices}",
        f"%u = {shape} {kind}-update(%s), {devices}",
        f"%d = f32[8]{{0}} {kind}-done(%u), {devices}",
    )
    assert (found["kind"], found["result_shapes"], found["group_size"]) == (kind, results, 2)
    assert found["result_bytes"] == 4 * sum(length for [length] in results)


@pytest.mark.parametrize(
    "lines",
    [
        ["%c = f32[8]{0} fusion(%p), kind=kCustom, calls=%inner"],
        ["%c = f32[8]{0} call(%p), to_apply=%inner, control-predecessors={%inner}"],
        [
            "%s = ((f32[8]{0}), f32[8]{0}) async-start(%p), calls=%inner",
            "%u = ((f32[8]{0}), f32[8]{0}) async-update(%s), calls=%inner",
            "%d = f32[8]{0} async-done(%u), calls=%inner",
        ],
        ["%s = ((f32[8]{0}), f32[8]{0}) fusion-start(%p), calls=%inner", "%d = f32[8]{0} fusion-done(%s)"],
        ["%s = ((f32[8]{0}), f32[8]{0}) call-start(%p), to_apply=%inner", "%d = f32[8]{0} call-done(%s)"],
    ],
    ids=["fusion", "command buffer", "async", "async fusion", "async call"],
)
def test_a_wrapped_collective_counts_once(lines):
    [found] = read(*lines, before=computation("inner", REDUCE))
    assert (found["kind"], found["result_bytes"], found["executions"], found["in_loop"]) == ("all-reduce", 32, 1, False)


@pytest.mark.parametrize("pairs", ["{{0,1},{1,2}}", '"{{0,1},{1,2}}"'])
def test_a_send_and_its_recv_are_one_transfer(pairs):
    ends = f"channel_id=1, frontend_attributes={{_xla_send_recv_source_target_pairs={pairs}}}"
    recv = f"%r = (f32[8]{{0}}, u32[], token[]) recv(%t), {ends}"
    [found] = read(
        recv,
        f"%s = (f32[8]{{0}}, u32[], token[]) send(%p, %t), {ends}",
        f"%rd = (f32[8]{{0}}, token[]) recv-done(%r), {ends}",
        f"%sd = token[] send-done(%s), {ends}",
    )
    assert (found["kind"], found["group_size"], found["sent_bytes"]) == ("send", 3, 32)
    assert [c["kind"] for c in read(recv)] == ["recv"]


def test_a_send_to_the_host_is_no_collective():
    assert read("%s = (f32[8]{0}, u32[], token[]) send(%p, %t), channel_id=1, is_host_transfer=true") == []


@pytest.mark.parametrize(
    ("opcode", "devices", "size", "axes", "sent"),
    [
        ("all-reduce", "channel_id=1, replica_groups={}, use_global_device_ids=true", 4, ["x", "y"], 48),
        ("all-reduce", "channel_id=1, replica_groups={{0}}", 4, ["x", "y"], 48),  # replica 0, in every partition
        ("all-to-all", "channel_id=1, replica_groups={{0},{1},{2},{3}}", 1, [], 0),
        (
            "all-to-all",
            "replica_groups=mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}, dimensions={0}",
            2,
            ["x"],
            16,
        ),
        ("collective-permute", PAIRS, 2, ["x"], 32),
        ("collective-permute", "source_target_pairs={{0,0},{1,1},{2,3}}", 2, ["y"], 32),
        ("collective-permute", "source_target_pairs={{0,0},{1,1}}", 1, [], 0),
        ("collective-permute", "source_target_pairs={}", 1, [], 0),
        ("all-reduce", "replica_groups=torus<2,2>", None, None, None),
        ("all-reduce", "channel_id=1", None, None, None),
        ("ragged-all-to-all", GROUPS, 2, ["y"], 16),
        ("all-shuffle", GROUPS, 2, ["y"], None),
    ],
)
def test_groups_and_what_is_unknown(opcode, devices, size, axes, sent):
    [found] = read(f"%c = f32[8]{{0}} {opcode}(%p), {devices}")
    assert (found["kind"], found["group_size"], found["mesh_axes"], found["sent_bytes"]) == (opcode, size, axes, sent)


def test_an_unknown_type_leaves_the_whole_size_unknown():
    [found] = read(f"%c = (f32[8]{{0}}, posit16[8]{{0}}) all-reduce(%p, %p), {GROUPS}")
    assert (found["result_bytes"], found["sent_bytes"], found["result_shapes"]) == (None, None, [[8], [8]])


def test_axes_are_unknown_on_a_mesh_of_another_size():
    [found] = read(REDUCE, mesh={"x": 8})
    assert (found["group_size"], found["mesh_axes"]) == (2, None)


def test_text_that_is_not_a_program_does_not_pass_for_a_quiet_one():
    with pytest.raises(ValueError, match="no ENTRY"):
        read_collectives("module @jit_f {}", {"x": 1}, bool)


FRAGMENTS = [
    " all-reduce(%p)",
    ", replica_groups={{0}}",
    " stack_frame_id=3",
    "), body=%inner",
    '\\"',
    "\\\\",
    *"'{}()",
]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_names_and_metadata_cannot_pose_as_structure(name):
    metadata = f'metadata={{op_name="{name}" stack_frame_id=1}}'
    lines = [
        f"%all-reduce.1 = f32[8]{{0}} negate(%p), {metadata}",
        f"%c = f32[8]{{0}} call(%p), to_apply=%inner, {metadata}",
    ]
    (plain,) = read(f"{REDUCE}, {frame(1)}")
    assert read(*lines, before=computation("inner", f"{REDUCE}, {metadata}")) == [plain | {"alone": False}]


@st.composite
def call_graphs(draw):
    """For each computation, the calls that it makes to earlier ones: (trips, or None for a plain call; body; test)."""
    graph = [[]]
    for count in range(1, draw(st.integers(1, 5))):
        earlier = st.integers(0, count - 1)
        calls = draw(st.lists(st.tuples(st.none() | st.integers(0, 3), earlier, earlier), max_size=2))
        graph.append([(draw(st.none() | st.integers(0, 3)), count - 1, 0), *calls])
    return graph


@given(call_graphs())
def test_executions_are_those_of_running_the_program(graph):
    runs = collections.Counter()

    def run(index):
        runs[index] += 1
        for trips, body, condition in graph[index]:
            for callee in [body] if trips is None else [condition, body] * trips + [condition]:
                run(callee)

    def text(index):
        calls = [
            f"%k{n} = f32[8]{{0}} call(%p), to_apply=%c{body}"
            if trips is None
            else loop(f"k{n}", f"c{body}", trips, f"c{condition}")
            for n, (trips, body, condition) in enumerate(graph[index])
        ]
        return computation(f"c{index}", *calls, REDUCE)

    run(len(graph) - 1)
    found = read(
        f"%c = f32[8]{{0}} call(%p), to_apply=%c{len(graph) - 1}", before="".join(map(text, range(len(graph))))
    )
    assert [c["executions"] for c in found] == [runs[index] for index in range(len(graph))]


@pytest.mark.parametrize(
    ("lines", "executions", "in_loop"),
    [
        ([loop("w", "inner", None)], None, True),
        ([loop("w", "counted", None)], None, True),
        ([loop("w", "branching", 5)], None, True),
        ([loop("w", "branching", 0)], 0, True),
        ([loop("w", "inner", 2), "%c = f32[8]{0} call(%p), to_apply=%inner"], 3, True),
        ([loop("w", "inner", None), "%c = f32[8]{0} call(%p), to_apply=%inner"], None, True),
        (["%c = f32[8]{0} conditional(%p, %p, %p), true_computation=%inner, false_computation=%empty"], None, False),
        (["%c = f32[8]{0} custom-call(%p), called_computations={%inner}"], None, False),
        ([], None, False),
    ],
)
def test_counts_that_depend_on_data_are_unknown(lines, executions, in_loop):
    callers = {
        "counted": loop("w", "inner", 3),
        "branching": "%c = f32[8]{0} conditional(%p, %p, %p), branch_computations={%empty, %inner}",
    }
    used = [computation(name, line) for name, line in callers.items() if f"%{name}" in "".join(lines)]
    [found] = read(*lines, before="".join([computation("empty"), computation("inner", REDUCE), *used]))
    assert (found["executions"], found["in_loop"]) == (executions, in_loop)


PRODUCER = f"%a = f32[8]{{0}} negate(%p), {frame(1)}"
CONSUMER = f"%b = f32[16]{{0}} negate(%g), {frame(3)}"


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ([f"{GATHER}, {frame(4)}"], 20),
        ([f"{GATHER}, {frame(5)}", CONSUMER], 30),
        ([PRODUCER, GATHER.replace("%p", "%a"), CONSUMER], 30),
        ([PRODUCER, GATHER.replace("%p", "%a").replace("all-gather", "all-reduce"), CONSUMER], 10),
        ([PRODUCER, "%c = f32[8]{0} copy(%a)", GATHER.replace("%p", "%c")], 10),
        ([GATHER, "%c = f32[16]{0} copy(%g)", f"%far = f32[16]{{0}} negate(%c), {frame(1)}", CONSUMER], 30),
        ([GATHER, f"%f = f32[16]{{0}} fusion(%g), calls=%fused, {frame(3)}"], 20),
        ([f"%k = f32[8]{{0}} constant({{...}}), {frame(1)}", GATHER.replace("%p", "%k")], None),
        ([PRODUCER, GATHER], None),
    ],
    ids=[
        "library",
        "no-user",
        "consumer",
        "reduction",
        "producer",
        "nearest",
        "inside-fusion",
        "constant",
        "unrelated",
    ],
)
def test_the_source_is_the_nearest_line_of_the_users(lines, line):
    fused = computation("fused", f"%n = f32[8]{{0}} negate(%p), {frame(2)}", f"%m = f32[8]{{0}} abs(%n), {frame(3)}")
    [found] = read(*lines, before=fused)
    assert found["source"] == (f"model.py:{line}" if line else None)


@pytest.mark.parametrize(("own", "consumers", "line"), [(1, [CONSUMER], 30), (1, [], 10), (2, [CONSUMER], 20)])
def test_an_implicit_gather_labelled_as_its_operand_is_put_down_to_its_consumer(own, consumers, line):
    gather = f'{GATHER.replace("%p", "%a")}, frontend_attributes={{is_spmd_generated="true"}}, {frame(own)}'
    assert read(PRODUCER, gather, *consumers)[0]["source"] == f"model.py:{line}"


def test_a_loop_lends_its_line_to_a_body_that_has_none():
    [found] = read(f"{loop('w', 'inner', 2)}, {frame(3)}", before=computation("inner", REDUCE))
    assert found["source"] == "model.py:30"


def test_frames_are_followed_should_xla_print_their_true_parents():
    header = HEADER
    for printed in (1, 2, 3):
        header = header.replace(f"parent_frame_id={printed}", f"parent_frame_id={printed - 1}")
    assert read(f"{GATHER}, {frame(4)}", header=header)[0]["source"] == "model.py:20"


def test_reading_needs_no_jax():
    modules = "pipeline.hlo.collectives, pipeline.hlo.traffic, pipeline.targets as target"
    code = f"import sys, {modules}; target.installed_cuda_version(); print('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
