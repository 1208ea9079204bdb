"""Command lines and config files, as users write them."""

import io
import sys

import pytest
import yaml

from distprobe import capture, generate, merge, tokens
from distprobe.cli.config.compose import compose_config, group_options
from distprobe.cli.config.sections import build
from distprobe.format.selection import PRESETS, PROBES
from distprobe.workload.config import JobConfig
from tests.workload.jobs import SAVED_AS, SMALL, refusal

ENTRYPOINTS = [capture, merge, generate, tokens]


def composed(capsys, *arguments):
    assert capture.main(["--cfg", "job", *map(str, arguments)]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_every_probe_and_preset_has_a_file():
    assert set(group_options("capture")["probe"]) == {*PROBES, *PRESETS}


@pytest.mark.parametrize(
    ("arguments", "probes"),
    [
        ([], ["grads", "activations"]),
        (["+probe=grads"], ["grads"]),
        (["probe=health"], ["health"]),
        (["+probe=[params, grads]"], ["params", "grads"]),
        (["probe=params,grads"], ["params", "grads"]),
        (["+probe=params", "+probe=grads"], ["params", "grads"]),
        (["workload=ops"], ["reference"]),
        (["workload=eval"], ["activations"]),
        (["workload=eval", "eval.backward=true"], ["grads", "activations"]),
        (["msprobe_config=config.json"], []),
        (["msprobe_config=config.json", "+probe=[grads,activations]"], ["grads", "activations"]),
        (["probe.grads.steps=3"], ["grads", "activations"]),
        (["+probe=health", "probe.grads.steps=3"], ["health", "grads"]),
    ],
)
def test_probes_are_chosen_in_any_spelling(arguments, probes):
    assert list(compose_config("capture", arguments).get("probe", [])) == probes


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("ranks=0,1", "0,1"),
        ("steps=0-:10", "0-:10"),
        ("steps=010", "010"),
        ("steps=[0-3,7]", ["0-3", "7"]),
        ("run_dir=runs/é ü", "runs/é ü"),
        ("run_dir=1.10", "1.10"),
        ("run_dir='a,b'", "a,b"),
        ("run_dir=it's\\", "it's\\"),
        ("run_dir=runs/${oc.env:NO_SUCH_VARIABLE,x}", "runs/x"),
        ("checkpoint=epoch=1-step=9.ckpt", "epoch=1-step=9.ckpt"),
        ("include=layers.[0-3]", "layers.[0-3]"),
        ("include=[0-3]", "[0-3]"),
        ("include=[qk]_proj.[wb]", "[qk]_proj.[wb]"),
        ("include=*.{q,k}", "*.{q,k}"),
        (r"include=re:.*\.(q|k)\.\w{1,9}$", r"re:.*\.(q|k)\.\w{1,9}$"),
        ("include=[layers.[0-1], *.{q,k},'a,b']", ["layers.[0-1]", "*.{q,k}", "a,b"]),
        ("bounds=-1,0,1e-3", [-1, 0, 0.001]),
        ("+sketch=0", 0),
        ("++histogram=false", False),
    ],
)
def test_values_arrive_as_they_were_typed(argument, value):
    assert compose_config("capture", [argument])[argument.lstrip("+").split("=")[0]] == value


@pytest.mark.parametrize(
    "text", ["1e3", "true", "a, b: [c", 'say "x"', "${x} \\${y}", "a\nb", "???"]
)
def test_a_prompt_is_always_text(text):
    assert compose_config("generate", [f"prompt={text}"])["prompt"] == text


def test_numbers_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("STEPS", "1e3")
    config = compose_config("capture", ["train.max_steps=${oc.env:STEPS}", "eval.backward='True'"])
    job = build(JobConfig, config)
    assert (job.train.max_steps, job.eval.backward) == (1000, True)


def test_output_survives_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert capture.main(["--cfg", "job", "run_dir=é"]) == 0
    assert b"run_dir: \\xe9" in sys.stdout.buffer.getvalue()


CONFIG = """\
probe: [grads, params]
steps: 010
ranks: 10:20
run_dir: runs/é
histogram: no
train:
  lr: 1e-4
  max_steps: 010
"""


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_config_file_reads_as_a_clean_one_does(tmp_path, capsys, variant):
    (tmp_path / "mine.yaml").write_bytes(SAVED_AS[variant](CONFIG))
    config = composed(capsys, "--config-dir", tmp_path, "--config-name", "mine", "train.seed=3")
    assert list(config["probe"]) == ["grads", "params"]
    assert [config[key] for key in ("steps", "ranks", "run_dir")] == ["010", "10:20", "runs/é"]
    assert config["histogram"] is False
    assert config["train"] == composed(capsys)["train"] | {"lr": 1e-4, "max_steps": 10, "seed": 3}


@pytest.mark.parametrize(
    "defaults",
    [
        "[capture, {override probe: [updates]}, {override model: wide}, _self_]",
        "[{probe: updates}, {model: wide}]",
    ],
)
def test_a_config_folder_adds_group_options(tmp_path, capsys, defaults):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/wide.yaml").write_text("defaults: [gpt, _self_]\ndim: 512", "utf-16")
    (tmp_path / "mine.yaml").write_text(f"defaults: {defaults}\nparallel: tp")
    config = composed(capsys, "--config-dir", tmp_path, "--config-name", "mine.yaml")
    assert (list(config["probe"]), config["parallel"]) == (["updates"], "tp")
    assert (config["model"]["dim"], config["model"]["n_heads"]) == (512, 8)


def test_a_printed_config_reads_back_as_itself(tmp_path, capsys):
    config = composed(capsys, "+probe=params", "probe.params.steps=1-5", "model.path=gpt2")
    (tmp_path / "capture.yaml").write_text(yaml.safe_dump(config))
    assert composed(capsys, "--config-dir", tmp_path) == config
    assert list(composed(capsys, "--config-dir", tmp_path, "probe=grads")["probe"]) == ["grads"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", "did you mean 'steps'"),
        ("steps: 10:20", "cannot read '10:20'"),
        ("train:\n  max_step: 3", "did you mean 'train.max_steps'"),
        ("sketch: 0\ninclude: *.weight", "line 2: not valid YAML"),
        ("steps: 1\nsteps: 2", "line 2"),
        ("steps=1", "'key: value'"),
        ("a: &a [*a]", "not a YAML config"),
        ("defaults: [nothing]", "nothing"),
        ("run_dir: ${nothing}", "run_dir"),
    ],
)
def test_a_bad_config_file_is_one_message(tmp_path, capsys, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert message in refusal(capture.main, capsys, "--config-name", tmp_path / "bad")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stpes=3", "did you mean 'steps'"),
        ("+stpes=3", "did you mean 'steps'"),
        ("max_steps=3", "did you mean 'train.max_steps'"),
        ("model.n_layer=3", "did you mean 'model.n_layers'"),
        ("probes=grads", "did you mean 'probe'"),
        ("probe.grads.stpes=3", "did you mean 'steps'"),
        ("+probe=gards", "did you mean 'grads'"),
        ("probe=[]", "choose from"),
        ("parallel=fdsp", "did you mean 'fsdp'"),
        ("workload=evl", "did you mean 'eval'"),
        ("steps=6-2", "runs backward"),
        ("ranks=1", "world size is 1"),
        ("include=re:(", "not a valid pattern"),
        ("train.max_steps=0", "at least 1"),
        ("train.lr=fast", "must be a number"),
        ("train=3", "is a section"),
        ("model.dim=30", "multiple of model.n_heads"),
        ("model=hf", "needs model.path"),
        ("data.path=nowhere.txt", "does not exist"),
        ("checkpoint=nowhere", "does not exist"),
        ("run_dir=", "has no value"),
        ("run_dir=/dev/null/run", "cannot write to run_dir"),
        ("hydra.run.dir=x", "no effect"),
        ("--steps 3", "key=value"),
        ("sketch=0 train.py", "a script after --"),
        ("sketch=0 --", "nothing follows"),
        ("-- nowhere.py", "does not exist"),
        ("-- python train.py", "starts with 'python'"),
        ("-- -m nowhere.train", "no module named 'nowhere'"),
        ("parallel=fsdp -- -m json.tool", "for the built-in workloads"),
        ("--config-name nowhere", "no such YAML file"),
    ],
)
def test_bad_configuration_is_one_message_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(capture.main, capsys, *arguments.split())
    assert not list(tmp_path.iterdir())


def test_a_misspelt_pattern_stops_the_job_before_step_0(tmp_path, capsys):
    error = refusal(capture.main, capsys, *SMALL, "include=layer.*", f"run_dir={tmp_path}")
    assert "did you mean 'layers.*'" in error
    assert not list(tmp_path.rglob("*.parquet"))


def test_stopping_on_a_nan_exits_1_with_its_message(tmp_path, capsys):
    job = [*SMALL, "stop_on_nan=true", "train.lr=1e30", f"run_dir={tmp_path}"]
    assert capture.main(job) == 1
    assert "stop_on_nan" in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()


def test_a_batch_too_small_for_the_ranks_is_refused_before_they_meet(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert "batch_size=8 or more" in refusal(capture.main, capsys, "train.batch_size=4")


def test_listing_names_leaves_no_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        capture.main([*SMALL, "list_names=true"])
    assert not stop.value.code and "layers.1.mlp.up.weight" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("entrypoint", ENTRYPOINTS)
def test_help_lists_every_key(entrypoint, capsys):
    assert entrypoint.main(["--help"]) == 0
    text = capsys.readouterr().out
    assert all(key in text for key in compose_config(entrypoint.__name__.rpartition(".")[2]))


@pytest.mark.parametrize("entrypoint", ENTRYPOINTS)
def test_each_entrypoint_refuses_an_unknown_key(entrypoint, capsys):
    assert "unknown key 'typo'" in refusal(entrypoint.main, capsys, "+typo=1")
