import shutil
from pathlib import Path

import pytest

from pipeline.resources import JOBS


@pytest.mark.parametrize(
    "line",
    [
        "devices=2,3",
        "-m devices=2,3",
        "devices=[2,3] --multirun",
        "plan 'devices=[2, 3]'",
        "+devices=range(2,4)",
        "++DEVICES=2,3",
        "\"devices='2,3'\"",
        "+most=3 'devices=[2,${most}]'",
        "hydra.mode=MULTIRUN hydra.sweeper.params.devices=2,3",
    ],
)
def test_spellings_of_an_axis(typed, line):
    composed = typed(line)
    assert [grid.devices for grid in composed.config.grids] == [[2, 3]]
    assert composed.notes == []


def test_values_of_the_other_keys(typed):
    config = typed(
        "Scaling=WEAK processes=1,per_node timing={samples:1k} timing.budget_s=500ms timeout_s=10min detach=yes "
        "fail_on=Full_Gather,wont_fit min_difference=10% device_memory=40GiB tracking.uri=None out=007 "
        "target=H100 target.device_memory_size=40e9 target.memory_fraction=0.9"
    ).config
    (grid,) = config.grids
    assert (grid.scaling, grid.processes) == ("weak", [1, "per_node"])
    assert (grid.timing.samples, grid.timing.budget_s, grid.timeout_s) == (1000, 0.5, 600)
    assert (config.detach, config.fail_on, config.min_difference) == (True, ["full_gather", "wont_fit"], 0.1)
    assert (config.device_memory, config.tracking.uri, config.out) == (40 * 2**30, "none", "007")
    assert (config.target.name, config.target.limit_bytes) == ("h100", 36 * 10**9)


def test_slurm_settings_keep_their_text(typed):
    cluster = typed(
        "hydra/launcher=submitit_slurm cluster.time=1:30:00 cluster.partition=a,b cluster.env.Path=x=1,y "
        r"cluster.sbatch.requeue=true 'cluster.setup=[module load cuda, export A=\${B}]'"
    ).config.cluster
    assert (cluster.kind, cluster.time, cluster.partition) == ("slurm", "1:30:00", "a,b")
    assert (cluster.env, cluster.sbatch) == ({"Path": "x=1,y"}, {"requeue": True})
    assert cluster.setup == ["module load cuda", "export A=${B}"]


@pytest.mark.parametrize(
    "line",
    [
        "'xla_flags={base: null, Fast: \"--xla_a=1 --xla_b=x,y\"}'",
        "\"xla_flags={base:'',Fast:['--xla_a=1','--xla_b=x,y']}\"",
        "xla_flags.base= '+xla_flags.Fast=--xla_a=1 --xla_b=x,y' xla_flags.z=--z ~xla_flags.z",
    ],
)
def test_spellings_of_xla_flags(typed, line):
    assert typed(line).config.grids[0].xla_flags == {"base": "", "Fast": "--xla_a=1 --xla_b=x,y"}


def test_interpolation(typed, monkeypatch):
    monkeypatch.setenv("STUDY", "a b")
    config = typed("workload=loss size=1k 'out=${hydra:runtime.cwd}/${oc.env:STUDY}/${workload}-${size}'").config
    assert config.out == f"{Path.cwd()}/a b/loss-1k"


@pytest.mark.parametrize("form", ['"workload={}"', "\"workload=['{}']\"", '"workload=~/{}"', '"workload=./{}"'])
def test_a_path_may_hold_spaces_accents_commas_and_brackets(typed, tmp_path, monkeypatch, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "dé jà").mkdir()
    path = shutil.copy(JOBS / "loss.py", tmp_path / "dé jà" / "my, (v2).py")
    assert typed(form.format("dé jà/my, (v2).py")).config.grids[0].workload == [str(path)]


def test_a_bare_name_is_the_built_in_first_and_says_so(typed, tmp_path):
    for name in ("loss.py", "mine.py"):
        (tmp_path / name).touch()
    composed = typed("workload=loss,mine")
    assert composed.config.grids[0].workload == [str(JOBS / "loss.py"), str(tmp_path / "mine.py")]
    assert composed.notes == [f"workload=loss is the built-in one; write loss.py for {tmp_path / 'loss.py'}."]


def test_the_last_of_two_values_counts_and_says_so(typed):
    composed = typed("devices=1 devices=2")
    assert composed.config.grids[0].devices == [2]
    assert composed.notes == ["devices is given more than once, so only the last counts: devices=2."]


def test_a_tilde_goes_back_to_the_default(typed):
    config = typed("+sweep=transformer_7b ~target ~devices ~strategy").config
    assert (config.target.name, config.grids[0].devices, config.grids[0].strategy) == ("cpu", [1, 2, 4], None)


@pytest.mark.parametrize(
    ("line", "sentence"),
    {
        "+devcies=2": "unknown key 'devcies'; did you mean 'devices'?",
        "samples=3": "did you mean 'timing.samples'?",
        "partition=gpu": "did you mean 'cluster.partition'?",
        "timing.sample=3": "did you mean 'timing.samples'?",
        "zzz=1": "choose from workload, strategy,",
        "exclude.devices=1": "write exclude='{devices: VALUE}'.",
        "cluster.partition=gpu": "add cluster=slurm.",
        "hydra.launcher.timeout_min=3": "did you mean 'cluster.time'?",
        "size=1.5": "size=1.5 is not a positive whole number.",
        "size=0": "size=0 is not a positive whole number.",
        "devices=-1": "devices=-1 is not a positive whole number.",
        "devices=": "devices= has no value",
        "size=???": "add size=VALUE.",
        "processes=per_gpu": "processes=per_gpu is not known",
        "scaling=strong,weak": "not an axis",
        "target=a100,h100": "not an axis",
        "target=h10": "did you mean 'h100'?",
        "timing=3": "needs a key, such as timing.samples.",
        "~hydra.mode": "~hydra.mode cannot apply",
        "'tracking=${workload}'": "needs a key, such as tracking.uri.",
        "fail_on=fullgather": "did you mean 'full_gather'?",
        "min_difference=5": "0.05 or 5%",
        "xla_flags=--xla_a=1": "must give each set of flags a name",
        "xla_flags.a=xla_a=1": "not a flag",
        "xla_flags.a=--xla_a,--xla_b": "part them with spaces",
        "'out=${nope}'": "cannot resolve out: Interpolation key 'nope' not found.",
        "'out=${SCRATCH}/a'": "write ${oc.env:SCRATCH}",
        "+sweep=qiuck": "unknown sweep 'qiuck'; did you mean 'quick'?",
        "+sweep=my.py": "did you mean 'workload=my.py'?",
        "+sweep=./loss.yaml": "does not exist; did you mean the built-in 'loss'?",
        "workload=los": "unknown workload 'los'; did you mean 'loss'?",
        "workload=nope.py": "the workload file nope.py does not exist.",
        "workload=./": "is a folder",
        "workload=~nobody-at-all/a.py": "does not exist",
        f"workload={'a' * 300}.py": "does not exist",
        "devices=2": "no workload is given",
        "pln": "did you mean 'plan'?",
        "quick": "did you mean '+sweep=quick'?",
        "my.py": "did you mean 'workload=my.py'?",
        "devices=1, 2": "part values with commas",
        "exclude={devices:1,2}": "must be a mapping",
        "timeout-s=1": "did you mean 'timeout_s'?",
        "devices=1 2 4": "part values with commas",
        "--devices 2": "without dashes, as devices=2.",
        "--multi-run": "did you mean '--multirun'?",
        "--dry-run": "use the verb `plan`",
        "\N{EN DASH}m": "typographic dash",
        "--cfg": "needs the word 'job'",
        "--resolve": "goes with --cfg job",
        "resume somewhere --cfg job": "not for `resume`",
        "--config-dir nowhere": "needs a folder",
        "--config-name nothing": "does not exist",
    }.items(),
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_fix(refusal, line, sentence):
    assert sentence in refusal(line)


def test_a_variable_stays_welcome_when_what_read_it_is_overridden(typed):
    assert typed("+n=1 'size=${n}' size=2").config.grids[0].size == [2]
    assert typed("+n=1 'size=${n}' ~size").config.grids[0].size == [4096]
