"""The built-in trainer, on one rank and in each layout."""

import gc
import hashlib
import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import distprobe
from distprobe import capture, merge
from distprobe.format.errors import ConfigError
from distprobe.workload.world import choose_device
from tests.ranks import run_ranks
from tests.workload.jobs import FROZEN, SMALL, jsonl, refusal, run, sentences

LAYOUTS = ["ddp", "fsdp", "hsdp", "tp", "fsdp_tp"]


class NoProbe:
    """Stands where the probe would be, so that a job runs with no hook at all."""

    attempt = 0

    def __init__(self, *args, **keys):
        self.log = self.checkpoint = lambda *args: None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False


def four_rank_jobs(root, tokens):
    for layout in LAYOUTS:
        job = [*SMALL, f"data.path={tokens}", f"parallel={layout}"]
        run(*job, "+probe=all", "train.save_every=2", f"run_dir={root}/{layout}")
        with mock.patch.object(distprobe, "attach", NoProbe):
            run(*job, f"run_dir={root}/{layout}-bare")
        halfway = f"checkpoint={root}/{layout}/checkpoints/step-000002"
        run(*job, halfway, "+probe=grads", f"run_dir={root}/{layout}-resumed")
    selection = ["ranks=0,3", "steps=2-6:2", "include=layers.1", "train.max_steps=8"]
    run(*SMALL, f"data.path={tokens}", "parallel=fsdp", *selection, f"run_dir={root}/selected")


def three_rank_jobs(root, tokens):
    """Three ranks divide neither the batch, the heads nor any weight."""
    for layout in ["ddp", "fsdp", "tp"]:
        job = [*SMALL, f"data.path={tokens}", f"parallel={layout}", "+probe=grads"]
        halfway = f"checkpoint={root}/fsdp_tp/checkpoints/step-000002"
        run(*job, halfway, f"run_dir={root}/{layout}-three")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, token_folder):
    root = tmp_path_factory.mktemp("layouts")
    run(*SMALL, f"data.path={token_folder}", "+probe=[grads,params]", f"run_dir={root}/alone")
    run_ranks(four_rank_jobs, 4, root, token_folder, prepare=gc.freeze)
    run_ranks(three_rank_jobs, 3, root, token_folder, prepare=gc.freeze)
    return root


def weights_file(run_dir, step=4):
    return run_dir / "checkpoints" / f"step-{step:06d}" / "model.safetensors"


def summary(run_dir, kind):
    rows = distprobe.open_run(run_dir).summary(kind=kind).to_pylist()
    return {(row["step"], row["name"]): row for row in rows}


def assert_same_training(run_dir, alone, steps):
    ours, theirs = summary(run_dir, "grad"), summary(alone, "grad")
    assert ours.keys() == {key for key in theirs if key[0] in steps}
    for key, row in ours.items():
        distance = np.linalg.norm(np.subtract(row["sketch"], theirs[key]["sketch"]))
        assert row["complete"] and distance < 1e-3 * row["l2"], key
    losses = summary(alone, "logged")
    for key, row in summary(run_dir, "logged").items():
        assert row["mean"] == pytest.approx(losses[key]["mean"], rel=1e-5)
    expected = load_file(weights_file(alone))
    for name, weight in load_file(weights_file(run_dir)).items():
        np.testing.assert_allclose(weight, expected[name], atol=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_bit_identical_with_every_probe_and_with_none(runs, layout):
    probed, bare = weights_file(runs / layout), weights_file(runs / f"{layout}-bare")
    assert probed.read_bytes() == bare.read_bytes()
    assert probed.read_bytes() != weights_file(runs / layout, 2).read_bytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_does_not_depend_on_layout_or_world_size(runs, layout):
    initial, alone = summary(runs / layout, "param"), summary(runs / "alone", "param")
    assert all(
        initial[key]["fingerprint"] == row["fingerprint"]
        for key, row in alone.items()
        if key[0] == 0
    )
    assert_same_training(runs / layout, runs / "alone", range(4))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resumed_job_ends_on_the_same_bits(runs, layout):
    resumed = runs / f"{layout}-resumed"
    assert weights_file(resumed).read_bytes() == weights_file(runs / layout).read_bytes()
    assert {step for step, _ in summary(resumed, "grad")} == {2, 3}


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp"])
def test_a_job_resumes_at_another_world_size_with_uneven_splits(runs, layout):
    assert_same_training(runs / f"{layout}-three", runs / "alone", range(2, 4))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_checkpoint_holds_the_live_weights(runs, layout):
    assert merge.main([f"run_dir={runs / layout}"]) == 0
    table = pd.read_parquet(runs / layout / "checkpoints.parquet")
    assert table.matches_live.tolist() == [True] * 2 * len(load_file(weights_file(runs / layout)))


def test_a_selection_writes_its_rows_and_no_others(runs):
    rows = pd.read_parquet(runs / "selected" / "shards")
    rows = rows[~rows.kind.isin(["logged", "saved_param"])]
    parameters = [n for n in load_file(weights_file(runs / "alone")) if n.startswith("layers.1.")]
    modules = {name.rsplit(".", depth)[0] for name in parameters for depth in (1, 2)}
    tensors = [*(("activation", name) for name in modules), *(("grad", n) for n in parameters)]
    expected = [
        (rank, step, *tensor) for rank in (0, 3) for step in (2, 4, 6) for tensor in tensors
    ]
    assert sorted(zip(rows["rank"], rows.step, rows.kind, rows.name, strict=True)) == sorted(
        expected
    )
    assert not any(row["complete"] for row in summary(runs / "selected", "grad").values())


def test_the_loss_falls(checkpoint):
    losses = summary(checkpoint.parent.parent, "logged")
    assert len(losses) == 150
    assert losses[149, "loss"]["mean"] < losses[0, "loss"]["mean"] / 3


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_running_twice_into_one_folder_loses_nothing(tmp_path, corpus):
    job = [*SMALL, f"data.path={corpus}", f"run_dir={tmp_path}"]
    run(*job)
    before = files_of(tmp_path)
    run(*job, "train.seed=1")
    assert files_of(tmp_path).items() > before.items()
    names = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert names == ["step-000004", "step-000004-attempt-0001"]
    assert merge.main([f"run_dir={tmp_path}"]) == 0
    table = pd.read_parquet(tmp_path / "checkpoints.parquet")
    assert set(table.attempt) == {0, 1} and table.matches_live.all()


def test_a_restarted_job_resumes_its_own_last_checkpoint(tmp_path, token_folder, monkeypatch):
    job = [*SMALL, f"data.path={token_folder}", f"run_dir={tmp_path}"]
    run(*job, "train.max_steps=2")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run(*job)
    rows = pd.read_parquet(tmp_path / "shards")
    assert set(zip(rows.attempt, rows.step, strict=True)) == {(0, 0), (0, 1), (1, 2), (1, 3)}


def test_runs_latest_stands_for_the_last_weights(tmp_path, token_folder, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(*SMALL, f"data.path={token_folder}", "train.max_steps=2")
    job = [*SMALL, f"data.path={token_folder}", "checkpoint=runs/latest"]
    refusal(capture.main, capsys, *job, "include=typo")
    assert len(list(tmp_path.glob("runs/2*"))) == 1
    run(*job, "workload=eval")
    run(*job)
    assert set(pd.read_parquet("runs/latest/shards").step) == {2, 3}


def test_a_checkpoint_records_the_chain_to_its_tokenizer(checkpoint):
    def sha256(name):
        return hashlib.sha256((checkpoint / name).read_bytes()).hexdigest()

    recorded = json.loads((checkpoint / "trainer.json").read_text())["sha256"]
    assert recorded == {n: sha256(n) for n in ("model.safetensors", "optimizer.npz", "tokens.json")}
    manifest = json.loads((checkpoint / "tokens.json").read_text())
    assert manifest["tokenizer"]["sha256"] == {"tokenizer.model": sha256("tokenizer.model")}


def test_a_resume_that_cannot_be_exact_is_refused(tmp_path, checkpoint, token_folder, capsys):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    job = [*SMALL, f"checkpoint={copy}", f"run_dir={tmp_path}/run"]
    assert "finished 150 steps" in refusal(capture.main, capsys, *job)
    job.append("train.max_steps=151")
    assert "trained on other data" in refusal(capture.main, capsys, *job)
    (copy / "optimizer.npz").write_bytes((checkpoint / "optimizer.npz").read_bytes()[:999])
    assert "optimizer.npz" in refusal(capture.main, capsys, *job, f"data.path={token_folder}")


def test_new_data_is_read_from_its_start(tmp_path, checkpoint):
    (tmp_path / "new.jsonl").write_text(jsonl(sentences(seed=1)), encoding="utf-8")
    new = [f"data.path={tmp_path}/new.jsonl", "train.max_steps=151", f"run_dir={tmp_path}"]
    run(*SMALL, f"checkpoint={checkpoint}", *new)
    record = json.loads((tmp_path / "checkpoints/step-000151/trainer.json").read_text())
    assert record["progress"]["cursor"]["position"] == 7


def test_version_1_tokens_and_checkpoints_still_resume(tmp_path):
    frozen = [f"checkpoint={FROZEN}/v1/checkpoint", f"data.path={FROZEN}/v1/tokens"]
    run(*SMALL, *frozen, "train.lr=0.03", "train.max_steps=42", f"run_dir={tmp_path}")
    losses = [row["mean"] for _, row in sorted(summary(tmp_path, "logged").items())]
    # Steps 40 and 41 of the unbroken job that saved the checkpoint.
    assert losses == pytest.approx([0.547608, 0.540986], rel=1e-4)


def test_a_hugging_face_model_trains_and_its_checkpoint_loads_there(tmp_path, token_folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=320, n_positions=16, n_embd=8, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    model = [
        f"model.path={tmp_path}/gpt2",
        f"tokenizer={token_folder}",
        f"data.path={token_folder}",
    ]
    run(*model, "parallel=fsdp", "train.max_steps=2", "merge=false", f"run_dir={tmp_path}/run")
    saved = weights_file(tmp_path / "run", 2)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(saved.parent)
    assert np.array_equal(
        loaded.lm_head.weight.detach(), load_file(saved)["transformer.wte.weight"]
    )
    assert (0, "transformer.h.1") in summary(tmp_path / "run", "activation")


def test_more_ranks_than_gpus_run_on_the_cpu_unless_gpus_are_asked_for(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(
        ConfigError, match=r"8 ranks and has 2 GPUs.*--nproc_per_node=2.*device=cpu"
    ):
        choose_device("cuda")
    assert choose_device("auto").type == "cpu"
    assert "all run on the CPU; use --nproc_per_node=2" in capsys.readouterr().err
    assert choose_device("cpu").type == "cpu"
