"""Saves are noticed with no call, and each file gets the verdict that its making deserves."""

import copy
import gc
import io
import os
import pickle
import shutil
import tempfile
import threading
import warnings
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn, save

from distprobe import attach, open_run
from distprobe.probe.saves import history
from distprobe.stats import Meter
from tests.probe.saves.results import findings, merged, verdicts

NAMES = 9


class Job:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def train(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.randn(4, 8)).square().mean().backward()
            self.optimizer.step()

    def copy(self):
        return copy.deepcopy(self.model.state_dict())


@contextmanager
def probed(root, **keys):
    job = Job()
    options = {"probes": "grads", "merge": False, "on_error": "raise"} | keys
    with (
        attach(job.model, job.optimizer, run_dir=root / "run", **options) as job.probe,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield job


def test_every_way_to_write_the_live_weights_matches(tmp_path):
    with probed(tmp_path) as job:
        job.train(3)
        state = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
        save(state | {"loss": torch.tensor(0.5)}, tmp_path / "bound.pt")
        torch.save(state, str(tmp_path / "legacy.pt"), _use_new_zipfile_serialization=False)
        torch.save(job.model, tmp_path / "module.pt")
        torch.save(job.copy(), tmp_path / "cloned.pt")
        with (tmp_path / "opened.pt").open("wb") as file:
            torch.save(state, file)
        save_file(state["model"], tmp_path / "file.safetensors")
        save_model(job.model, str(tmp_path / "model.safetensors"))
        dcp.save(state, checkpoint_id=tmp_path / "dcp")
        upload = dcp.async_save(state, checkpoint_id=tmp_path / "async")
        job.train(2)
        upload.result()
    status, run = merged(tmp_path)
    written = {path.name for path in tmp_path.iterdir()} - {"run"}
    assert len(written) == 9
    assert verdicts(run, tmp_path) == {name: {(True, "Sequential", 2)} for name in written}
    assert len(run.checkpoints(is_weight=True)) == 9 * NAMES
    assert len(run.shards(kind="saved_param")) == 9 * NAMES
    assert (status, findings(run), run.diagnose().notes) == (0, [], ())


def test_a_save_is_followed_through_its_renames(tmp_path):
    with probed(tmp_path) as job:
        temporary = tmp_path / "tmp"
        for step in range(3):
            job.train()
            if step:
                (tmp_path / "last.pt").replace(tmp_path / "previous.pt")
            torch.save(job.model.state_dict(), temporary)
            os.replace(temporary, tmp_path / "last.pt")  # noqa: PTH105
            if not step:
                first = job.copy()
        # The same temporary name, in the same step, for other weights.
        torch.save(first, temporary)
        temporary.rename(tmp_path / "best.pt")
        job.train()
        dcp.save({"model": job.model.state_dict()}, checkpoint_id=tmp_path / "partial/weights")
        (tmp_path / "partial").rename(tmp_path / "done")
        with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False) as file:
            torch.save(job.model.state_dict(), file)
        shutil.move(file.name, tmp_path / "done/moved.pt")
    status, run = merged(tmp_path)
    found = verdicts(run, tmp_path)
    assert (None, "Sequential", 0) in found.pop("best.pt")
    steps = {"previous.pt": 1, "last.pt": 2, "done/weights": 3, "done/moved.pt": 3}
    assert found == {name: {(True, "Sequential", step)} for name, step in steps.items()}
    overwritten = {row["unmatched"] for row in run.checkpoints(step=0).to_pylist()}
    assert overwritten == {"the job saved to this path again later"}
    assert (status, findings(run), run.diagnose().notes) == (0, [], ())


def test_an_average_and_a_best_copy_are_named_and_no_error(tmp_path, capsys):
    with probed(tmp_path) as job:
        ema = torch.optim.swa_utils.AveragedModel(job.model)
        for step in range(6):
            job.train()
            ema.update_parameters(job.model)
            if step == 1:
                best = job.copy()
            if step == 3:
                best_module = copy.deepcopy(job.model)
        torch.save(best, tmp_path / "best.pt")
        torch.save({k: v.clone() for k, v in best_module.state_dict().items()}, tmp_path / "b.pt")
        torch.save(ema.state_dict(), tmp_path / "model.pt")
        torch.save({"model": job.model.state_dict(), "ema": ema.state_dict()}, tmp_path / "all.pt")
        torch.save({"model": job.model.state_dict(), "best": best}, tmp_path / "two.pt")
    status, run = merged(tmp_path)
    assert verdicts(run, tmp_path) == {
        "best.pt": {(None, "Sequential", 1)},
        "b.pt": {(None, "Sequential", 3)},
        "model.pt": {(True, "AveragedModel", 5)},
        "all.pt": {(True, "Sequential", 5), (True, "AveragedModel", 5)},
        "two.pt": {(True, "Sequential", 5), (None, "Sequential", 1)},
    }
    assert (status, findings(run)) == (0, [])
    said = " ".join(capsys.readouterr().out.split())
    assert "best.pt (step 5) holds Sequential's weights of step 1" in said
    assert "model.pt (step 5) holds AveragedModel's weights of step 5" in said


@pytest.mark.parametrize("kept", ["in memory", "on disk"])
def test_best_weights_that_were_loaded_back_keep_their_step(tmp_path, capsys, kept):
    with probed(tmp_path) as job:
        job.train(2)
        if kept == "in memory":
            best = job.copy()
        else:
            torch.save(job.model, tmp_path / "best.pt")
            best = torch.load(tmp_path / "best.pt", weights_only=False).state_dict()
        job.train(2)
        job.model.load_state_dict(best)
        torch.save(job.model.state_dict(), tmp_path / "final.pt")
    assert verdicts(merged(tmp_path)[1], tmp_path)["final.pt"] == {(True, "Sequential", 1)}
    assert "(step 3) holds Sequential's weights of step 1" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize("loads", [True, False])
def test_a_resume_is_held_to_the_save_that_it_is_nearest_to(tmp_path, loads):
    with probed(tmp_path, probes="params") as job:
        job.train(3)
        state = job.copy()
        torch.save({"model": state, "optimizer": job.optimizer.state_dict()}, tmp_path / "m.pt")
        for name in ("a.pt", "z.pt"):
            job.model.load_state_dict({k: v * 0.9 for k, v in job.copy().items()})
            torch.save(job.model.state_dict(), tmp_path / name)
    with probed(tmp_path, probes="params") as job:
        job.optimizer.load_state_dict(torch.load(tmp_path / "m.pt")["optimizer"])
        if loads:
            job.model.load_state_dict(state)
        job.train(2)
    rules = [found.rule for found in merged(tmp_path)[1].diagnose().findings]
    assert ("bad_resume" in rules) != loads


def test_weights_from_before_training_are_a_mismatch(tmp_path):
    stale = Job().copy()
    with probed(tmp_path) as job:
        job.train(4)
        torch.save({"model": stale}, tmp_path / "stale.pt")
    status, run = merged(tmp_path)
    (found,) = findings(run)
    assert (status, found.rule, found.severity, found.step) == (
        1,
        "checkpoint_mismatch",
        "error",
        3,
    )
    assert "stale.pt holds the weights from before training" in found.message
    wrong = run.checkpoints(matches_live=False, weights_step=-1)["live_name"].to_pylist()
    assert sorted(wrong) == sorted(name for name, _ in job.model.named_parameters())


@pytest.mark.parametrize("dated", [True, False])
def test_a_mix_of_steps_is_a_mismatch(tmp_path, dated):
    with probed(tmp_path) as job:
        job.train(2)
        old = job.copy()["2.weight"] if dated else job.model[2].weight.detach().clone()
        job.train(2)
        torch.save(job.copy() | {"2.weight": old}, tmp_path / "mix.pt")
    status, run = merged(tmp_path)
    (wrong,) = run.checkpoints(matches_live=False).to_pylist()
    assert (status, wrong["tensor"], wrong["weights_step"]) == (1, "2.weight", 1 if dated else None)
    (found,) = findings(run)
    assert (found.rule, "a mix of steps" in found.message) == ("checkpoint_mismatch", dated)


def test_a_file_that_changed_in_every_tensor_is_a_mismatch(tmp_path):
    with probed(tmp_path) as job:
        job.train()
        save_file(job.model.state_dict(), tmp_path / "a.safetensors")
    save_file({k: v + 1 for k, v in job.copy().items()}, tmp_path / "a.safetensors")
    assert verdicts(merged(tmp_path)[1], tmp_path) == {
        "a.safetensors": {(False, "Sequential", None)}
    }


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda v: v * 0.99, "an average"), (lambda v: v.char(), "the file holds int8")],
)
def test_weights_that_cannot_be_told_are_a_warning_that_counts_no_state(tmp_path, change, reason):
    with probed(tmp_path) as job:
        job.model[0].requires_grad_(False)
        job.train(2)
        trained = {
            k: change(v.detach()) for k, v in job.model.named_parameters() if v.requires_grad
        }
        state = {"model": job.model.state_dict() | trained, "optimizer": job.optimizer.state_dict()}
        torch.save(state, tmp_path / "a.pt")
    status, run = merged(tmp_path)
    (found,) = findings(run)
    assert (status, found.rule, found.severity) == (0, "unchecked_weights", "warning")
    assert found.message.startswith(f"4 of the {NAMES} weights")
    assert reason in found.evidence[0]


@pytest.mark.parametrize("turn", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_cast_or_transposed_export_matches_unless_it_is_stale_or_changed(tmp_path, dtype, turn):
    def export(state):
        floats = {k: v.to(dtype) for k, v in state.items() if v.is_floating_point()}
        return state | {k: v.t().contiguous() if turn else v for k, v in floats.items()}

    with probed(tmp_path) as job:
        first = job.copy()
        job.train(2)
        best = job.copy()
        job.train(2)
        save_file(last := export(job.copy()), tmp_path / "last.safetensors")
        torch.save(last | {"2.weight": last["2.weight"] * 2}, tmp_path / "changed.pt")
        torch.save(export(first), tmp_path / "first.pt")
        job.model.load_state_dict(best)
        torch.save(export(job.copy()), tmp_path / "best.pt")
    _, run = merged(tmp_path)
    found = verdicts(run, tmp_path)
    assert found["last.safetensors"] == {(True, "Sequential", 3)}
    assert found["best.pt"] == {(True, "Sequential", 1)}
    assert True not in {matches for matches, *_ in found["first.pt"]}
    rows = run.checkpoints(checkpoint=str(tmp_path / "changed.pt")).to_pylist()
    # A narrower copy has no earlier fingerprints, which tell a change from an average. A wider one
    # is turned back only if its norm agrees.
    known = dtype is torch.float32 or (dtype is torch.float64 and not turn)
    assert {row["tensor"]: row["matches_live"] for row in rows if not row["matches_live"]} == {
        "2.weight": False if known else None
    }


def test_the_merge_says_that_a_save_with_a_second_copy_of_the_weights_matches(tmp_path, capsys):
    with probed(tmp_path) as job:
        job.train(2)
        torch.save({"model": job.model.state_dict(), "spare": job.copy()}, tmp_path / "a.pt")
    _, run = merged(tmp_path)
    assert verdicts(run, tmp_path) == {"a.pt": {(True, "Sequential", 1), (None, "Sequential", 1)}}
    assert "a.pt matches the live weights" in " ".join(capsys.readouterr().out.split())


def test_a_save_on_another_thread_reads_no_live_weight_and_is_dated(tmp_path):
    with probed(tmp_path) as job:
        job.train(2)
        thread = threading.Thread(target=torch.save, args=(job.copy(), tmp_path / "a.pt"))
        job.train(2)
        thread.start()
        thread.join()
    status, run = merged(tmp_path)
    assert set(run.shards(kind="saved_param")["fingerprint"].to_pylist()) == {None}
    assert verdicts(run, tmp_path) == {"a.pt": {(None, "Sequential", 1)}}
    assert (status, findings(run)) == (0, [])


def test_an_asynchronous_save_under_way_is_not_called_damaged(tmp_path):
    written, go_on = threading.Event(), threading.Event()

    class Slow(dcp.FileSystemWriter):
        def finish(self, *args, **kwargs):
            written.set()
            go_on.wait(60)
            super().finish(*args, **kwargs)

    with probed(tmp_path) as job:
        job.train()
        upload = dcp.async_save(job.model.state_dict(), storage_writer=Slow(tmp_path / "a"))
        assert written.wait(60)
    try:
        status, run = merged(tmp_path)
    finally:
        go_on.set()
        upload.result()
    assert (status, [found.rule for found in findings(run)]) == (0, ["unchecked_weights"])
    assert verdicts(merged(tmp_path)[1], tmp_path) == {"a": {(True, "Sequential", 0)}}


def test_a_save_without_weights_reads_nothing(tmp_path, monkeypatch):
    with probed(tmp_path, steps="0") as job:
        job.train(2)
        state, read = job.model.state_dict(), []
        monkeypatch.setattr(Meter, "add", lambda _, batch: read.append(batch))
        torch.save({"batch": torch.rand(8, 6), "step": 3}, tmp_path / "batch.pt")
        torch.save(job.optimizer.state_dict(), tmp_path / "optimizer.pt")
        torch.save(nn.Linear(3, 5).state_dict(), tmp_path / "unrelated.pt")
        torch.save(state, io.BytesIO())
        torch.save(state, os.devnull)
        with pytest.raises(AttributeError):
            torch.save(state | {"f": lambda: 0}, tmp_path / "failed.pt")
        monkeypatch.undo()
    assert (read, len(open_run(tmp_path / "run").shards(kind="saved_param"))) == ([], 0)


def test_a_state_dict_in_every_step_is_read_only_now_and_then(tmp_path, monkeypatch):
    taken, take = [], history.History.take
    monkeypatch.setattr(history.History, "take", lambda *a: (taken.append(a[1]), take(*a)))
    with probed(tmp_path, steps="0") as job:
        for _ in range(120):
            job.train()
            job.model.state_dict()
    assert taken == [*range(-1, 32), 49, 99]


def test_a_save_that_the_job_reports_too_is_listed_once(tmp_path):
    (tmp_path / "folder").mkdir()
    with probed(tmp_path) as job:
        job.train()
        for saved, reported in (("a.pt", "a.pt"), ("folder/b.pt", "folder")):
            torch.save(job.model.state_dict(), tmp_path / saved)
            job.probe.checkpoint(tmp_path / reported)
        dcp.save(job.model.state_dict(), checkpoint_id=tmp_path / "tmp")
        job.probe.checkpoint((tmp_path / "tmp").rename(tmp_path / "dcp"))
        # As when another rank reports the file before this one has written it.
        job.probe.checkpoint(tmp_path / "late.pt")
        torch.save(job.model.state_dict(), tmp_path / "late.tmp")
        (tmp_path / "late.tmp").rename(tmp_path / "late.pt")
    _, run = merged(tmp_path)
    assert verdicts(run, tmp_path) == {
        k: {(True, "Sequential", 0)} for k in ("a.pt", "folder", "dcp", "late.pt")
    }
    assert (len(run.checkpoints()), run.diagnose().notes) == (4 * NAMES, ())


def test_files_and_objects_are_as_without_a_probe(tmp_path):
    def work(job, folder):
        folder.mkdir()
        job.train(2)
        ema = copy.deepcopy(job.model)
        torch.save({"model": job.model.state_dict(), "ema": ema.state_dict()}, folder / "a.pt")
        save_file(job.model.state_dict(), folder / "a.safetensors")
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        ema = weakref.ref(ema)
        gc.collect()
        assert ema() is None
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    replace, plain = os.replace, work(Job(), tmp_path / "plain")
    with probed(tmp_path) as job:
        assert work(job, tmp_path / "probed") == plain
    assert os.replace is replace
