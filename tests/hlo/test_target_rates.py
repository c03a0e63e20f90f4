import dataclasses
import json
import subprocess
import sys

import pytest
import yaml

from pipeline.cost import predict
from pipeline.errors import UsageError
from pipeline.resources import CONF
from pipeline.targets import builtin_target, parse_target
from support.records import make_collective, make_record, make_results


def timed(size, seconds, **overrides):
    bandwidth = {"kind": "all-reduce", "message_bytes": size}
    collectives = [make_collective(alone=True)]
    return make_record(size=size, seconds=seconds, noise=0, bandwidth=bandwidth, collectives=collectives, **overrides)


@pytest.mark.parametrize("file", sorted((CONF / "target").glob("*.yaml")), ids=lambda file: file.stem)
def test_a_builtin_target_reads_as_yaml_would_read_it(file):
    target = builtin_target(file.stem)
    assert target == parse_target(yaml.safe_load(file.read_text()))
    assert target.predicts == (target.platform == "gpu")


def test_a_builtin_target_needs_no_config_library():
    code = "import sys; from pipeline.targets import builtin_target as get; get('h100'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"yaml", "hydra", "omegaconf", "submitit", "jax"}.isdisjoint(loaded)


def test_a_file_without_rates_plans_without_a_time_and_refuses_links():
    text = (CONF / "target" / "h100.yaml").read_text()
    values = yaml.safe_load(text[: text.index("peak_tflops")])
    assert predict("", parse_target(values)) is None
    with pytest.raises(UsageError, match="lacks peak_tflops"):
        parse_target(values | {"network_bandwidth": 25e9})
    with pytest.raises(UsageError, match="target=h100"):
        builtin_target("cpu", network_bandwidth=25e9)


@pytest.mark.parametrize("typed", [25e9, "25e9", "25G", "25GB", "25 GB/s", "25gb", "200Gb/s", "200Gbps", "200 Gbit/s"])
def test_a_bandwidth_is_in_bytes_unless_it_says_bits(typed):
    assert builtin_target("h100", network_bandwidth=typed).network_bandwidth == 25e9


@pytest.mark.parametrize("typed", [0, -1e9, 50, "fast", "1e999", True, [1e9]])
def test_a_bandwidth_that_is_none_is_refused(typed):
    with pytest.raises(UsageError, match="node_bandwidth must be bytes a second"):
        builtin_target("h100", node_bandwidth=typed)


def test_measured_times_are_kept_once_their_folder_is_gone(tmp_path):
    points = [timed(4096, 2), timed(64, 1), timed(64, 3, env={"NCCL_ALGO": "Tree"}), timed(8, 9, status="wrong")]
    (tmp_path / "results.json").write_text(json.dumps(make_results([*points, timed(64, 5, nodes=2)])))
    target = builtin_target("h100", measured=str(tmp_path))
    (tmp_path / "results.json").unlink()
    assert [(curve["nodes"], curve["message_bytes"], curve["time_s"]) for curve in target.measured["curves"]] == [
        (1, [64, 4096], [1, 2]),
        (2, [64], [5]),
    ]
    assert parse_target(json.loads(json.dumps(dataclasses.asdict(target)))) == target


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no results.json"),
        ("{", "does not hold"),
        ("[]", "does not hold"),
        (make_results([make_record(status="planned")]), "is a plan"),
        (make_results([make_record()]), "no point that timed a collective"),
        (make_results([timed(64, 1)]) | {"format": 99}, "format 99"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "results.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UsageError, match=cause):
        builtin_target("h100", measured=str(tmp_path))
    with pytest.raises(UsageError, match="No such file"):
        builtin_target("h100", measured=str(tmp_path / "absent"))
