"""A user's own Hydra groups."""

import dataclasses
import shutil

import hydra
import pytest
from omegaconf import OmegaConf

from pipeline.config.config_text import as_sweep_file, config_text, literal
from support.command import write

ONE = "-cd conf workload=lm.py strategy=jit devices=2"
FILES = {
    "lm.py": "MESH = {'tensor': -1}\ndef build(mesh, seq=8, model=None, data=None, teacher=None, seed=0): ...",
    "typo.yaml": "model: smal",
    "conf/config.yaml": "{defaults: [model: small, data: wiki, _self_], seed: 7, model: {depth: 3}}",
    "conf/model/base.yaml": "{name: 125M, lr: 1e-5, tied: yes, dims: [1, 2], ff: '${model.width}', also: '${.lr}'}",
    "conf/model/small.yaml": "{defaults: [base, attention: plain, _self_], width: 64, text: 'a,\\${b} (c'}",
    "conf/model/large.yaml": "{defaults: [small, override attention: flash, _self_], width: 128, lr: 3e-4}",
    "conf/model/tiny.yaml": "{length: '${params.seq}', batch: '${size}', scale: '${oc.select:scale,1}'}",
    "conf/model/attention/plain.yaml": "{kind: plain}",
    "conf/model/attention/flash.yaml": "{kind: flash, block: '${..width}'}",
    "conf/data/wiki.yaml": "{vocab: '${model.width}', seed: '${oc.select:seed,0}'}",
    "conf/experiment/wide.yaml": "# @package _global_\ndefaults: [override /model: large]\nmodel: {width: 512}",
    "conf/experiment/deep.yaml": "# @package _global_\ndefaults: [override /model: large]\nmodel: {depth: 9}",
}


@pytest.fixture(autouse=True)
def repository(tmp_path):
    for name, content in FILES.items():
        write(tmp_path / name, content)


@pytest.mark.parametrize(
    "words",
    [
        "",
        "model=large model.width=32 +model.extra=0.5 model.dims=[3,4] seed=1",
        "model/attention=flash ~model.tied model.dims.0=5",
        "+experiment=wide +model@teacher=small teacher.width=16",
        "~data ~seed ~model/attention model.lr=1e-3",
    ],
)
def test_build_gets_what_the_users_own_hydra_program_would(points, tmp_path, words):
    with hydra.initialize_config_dir(str(tmp_path / "conf"), version_base="1.3"):
        theirs = OmegaConf.to_container(hydra.compose("config", words.split()), resolve=True)
    (point,) = points(f"{ONE} --config-name config {words}")
    assert point.arguments == theirs


@pytest.mark.parametrize(
    "way",
    [
        "+model=small,large",
        "model=[SMALL,large.yaml]",
        "{model: [small, large]}",
        "{grids: [{model: small}, {model: large}]}",
        "{hydra: {sweeper: {params: {+model: 'small,large'}}}}",
        "{include: [a, b]}",
    ],
)
def test_ways_to_sweep_a_group(points, tmp_path, way):
    write(tmp_path / "a.yaml", "defaults: [/model: small]")
    write(tmp_path / "b.yaml", "{include: a, model: large}")
    write(tmp_path / "my.yaml", way)
    found = points(f"{ONE} {'+sweep=my' if way[0] == '{' else way}")
    assert [point.params for point in found] == [{"model": "small"}, {"model": "large"}]
    assert [point.arguments["model"]["ff"] for point in found] == [64, 128]


def test_a_typed_choice_overrides_a_files_and_keeps_its_keys(points, tmp_path):
    write(tmp_path / "my.yaml", "{model: [small, tiny], model.width: [1k, 2k]}")
    found = points(f"{ONE} +sweep=my +model=large")
    assert [point.params for point in found] == [{"model": "large", "model.width": n} for n in (1000, 2000)]
    assert [point.arguments["model"]["attention"]["block"] for point in found] == [1000, 2000]


@pytest.mark.parametrize(
    ("words", "labels"),
    {
        "model/attention=plain,flash +model=small": [
            {"model": "small", "model/attention": name} for name in ("plain", "flash")
        ],
        "+experiment=wide,deep": [{"experiment": name, "model": "large"} for name in ("wide", "deep")],
        "+model=small params.model={width:1}": [{"model": "small", "model.width": 1}],
        "params.model.a=1,2": [{"model.a": 1}, {"model.a": 2}],
        "+model=small,large exclude={params.model:large}": [{"model": "small"}],
        "+model=small workload=lm.py,loss": [{"model": "small"}, {}],
    }.items(),
)
def test_a_point_is_called_after_what_was_chosen(points, words, labels):
    assert [point.params for point in points(f"{ONE} {words}")] == labels


def test_a_group_sees_each_points_own_value_of_an_axis(points):
    found = points(f"{ONE} +model=tiny params.seq=1k,2k size=4,8 +scale=1e-3,2")
    seen = {(point.params["seq"], point.size, point.params["scale"]): point.arguments["model"] for point in found}
    assert len(seen) == 8
    assert all(model == {"length": seq, "batch": size, "scale": scale} for (seq, size, scale), model in seen.items())


def test_a_built_in_group_works_alike(points):
    (point,) = points("workload=llm strategy=jit devices=2 +model=llama2_7b model.layers=2")
    assert (point.arguments["model"]["d_model"], point.arguments["model"]["layers"]) == (4096, 2)


@pytest.mark.parametrize("words", ["+model=gpt2 'out=${model}'", "+model.name=gpt2 'out=${model.name}'"])
def test_a_variable_may_be_named_like_a_group(typed, words):
    config = typed(f"workload=loss {words}").config
    assert (config.out, config.grids[0].params) == ("gpt2", {})


def test_the_stored_config_repeats_the_sweep_without_the_users_files(typed, points, tmp_path):
    line = f"{ONE} +model=small,large +data=wiki model.lr=1e-5,1.0 \"params.seq=2k,'2k'\" mesh.model=1,2"
    line += " env.A=010,null"
    config, expected = typed(line).config, points(line)
    write(tmp_path / "stored.yaml", as_sweep_file(literal(dataclasses.asdict(config))))
    write(tmp_path / "printed.yaml", config_text(config))
    assert {
        point.params["model"] for point in points("-cd conf +sweep=stored +model=base +data=wiki +model.width=1")
    } == {"base"}
    shutil.rmtree(tmp_path / "conf")
    assert repr(points("+sweep=stored")) == repr(points("+sweep=printed")) == repr(expected)
    assert {point.arguments["model"]["width"] for point in points("+sweep=stored model.width=5")} == {5}


@pytest.mark.parametrize(
    ("words", "sentence"),
    {
        "+model=smal": "unknown model 'smal'; did you mean 'small'?",
        "+model=small,lage": "unknown model 'lage'; did you mean 'large'?",
        "+modle=small": "did you mean 'model'?",
        "+model=small model.widht=1": "did you mean 'width'?",
        "+model=small model/attention=flsh": "did you mean 'flash'?",
        "+model=small params.model=large": "write model=large.",
        "+model=base": "cannot resolve model.ff",
        "+model=small +model.lr=???": "model.lr=VALUE.",
        "+model=small workload=loss": "params.model is no parameter of loss",
        "seq=1k": "unknown key 'seq'; did you mean 'params.seq'?",
        "tensor=2": "did you mean 'mesh.tensor'?",
        "NCCL_ALGO=Ring": "did you mean 'env.NCCL_ALGO'?",
        "--config-name config +model=smal": "unknown model 'smal'; did you mean 'small'?",
        "+sweep=typo +model=small": "unknown model 'smal' in typo.yaml",
        "+model=small,large exclude={params.model:larg}": "did you mean 'large'?",
        "grids={seq:1k}": "did you mean 'params.seq'?",
        "+model=small model.width=range(0,20000)": "above the limit of 10,000",
    }.items(),
)
def test_a_mistake_is_named(refusal, words, sentence):
    assert sentence in refusal(f"{ONE} {words}")


@pytest.mark.parametrize("words", ["+model=small", "+data=wiki"])
def test_a_forgotten_config_dir_is_named(refusal, words):
    assert "add --config-dir conf." in refusal(f"workload=lm.py {words}")


def test_a_groups_file_may_be_saved_as_on_windows(points, tmp_path):
    (tmp_path / "conf/model/Mine.YML").write_bytes("# größer\r\n# @package teacher\r\nwidth: 3\r\n".encode("utf-16"))
    (point,) = points(f"{ONE} +model=mine")
    assert point.arguments == {"teacher": {"width": 3}}
