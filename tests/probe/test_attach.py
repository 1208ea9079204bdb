"""`attach` and `Probe` on one process: selection, step numbers, bad arguments, leaving no trace."""

import copy
import io
import json
import os
import pickletools
import random
import re
import zipfile

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import TorchDispatchMode

import distprobe
from distprobe import ConfigError, DistprobeWarning
from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from tests.probe.jobs import Toy, attach, batch, shards, train


@pytest.fixture
def job():
    model = Toy(depth=12)
    return model, torch.optim.Adam(model.parameters())


def steps(run_dir, **filters):
    return [row["step"] for row in shards(run_dir, **filters)]


def test_selection_writes_those_rows_and_no_others(tmp_path, job):
    keys = {"steps": "2-6:2", "include": "layers.1", "exclude": "*.bias"}
    with attach(*job, tmp_path, ["grads", "activations"], **keys):
        train(*job, 8)
    parts = ("norm", "up", "down")
    names = [("grad", f"layers.1.{part}.weight") for part in parts]
    names += [("activation", name) for name in ("layers.1", *(f"layers.1.{p}" for p in parts))]
    found = [(row["step"], row["kind"], row["name"]) for row in shards(tmp_path)]
    assert sorted(found) == sorted((step, *name) for step in (2, 4, 6) for name in names)


def test_a_probe_can_have_its_own_selection(tmp_path, job):
    probes = {"grads": {"steps": 1}, "params": None}
    with attach(*job, tmp_path, probes, steps=[0, 2], include="head.bias"):
        train(*job, 3)
    assert (steps(tmp_path, kind="grad"), steps(tmp_path, kind="param")) == ([1], [0, 2])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Toy(), ["layers.0", "layers.1"]),
        (nn.Sequential(nn.Linear(5, 2), nn.ReLU()), ["0", "1"]),
        (nn.Sequential(Toy(), nn.ReLU()), ["0.layers.0", "0.layers.1"]),
        (nn.Linear(5, 2), ["model"]),
    ],
)
def test_activations_default_to_the_repeated_blocks_or_the_children(tmp_path, model, expected):
    with attach(model, None, tmp_path, "activations") as probe:
        model(batch(0))
        probe.step()
    assert [row["name"] for row in shards(tmp_path)] == expected


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **(kwargs or {}))


def test_an_idle_step_runs_no_operation_and_has_no_parameter_hook(tmp_path, job, monkeypatch):
    def operations():
        with Counting() as counting:
            train(*job, 1)
        return counting.count

    train(*job, 1)
    expected = operations()
    with attach(*job, tmp_path, steps=2):
        train(*job, 1)
        # Otherwise our own operations would hide from the count.
        monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
        assert operations() == expected
        assert not any(parameter._backward_hooks for parameter in job[0].parameters())


def test_no_random_number_is_drawn(tmp_path, job):
    before = torch.get_rng_state(), random.getstate()
    with attach(*job, tmp_path, flight=2):
        train(*job)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_a_value_belongs_to_its_step_wherever_in_the_loop_it_is_logged(tmp_path, job):
    model, optimizer = job
    with attach(*job, tmp_path, steps=1) as probe:
        for step in range(3):
            probe.log("top", step + 0.1)
            model(batch(step)).sum().backward()
            probe.log("middle", torch.tensor(step + 0.5))
            optimizer.step()
            probe.log("bottom", step)
    for name, offset in (("top", 0.1), ("middle", 0.5), ("bottom", 0)):
        found = [(row["step"], row["mean"]) for row in shards(tmp_path, name=name)]
        assert found == [(step, pytest.approx(step + offset, rel=1e-12)) for step in range(3)]


def test_step_ends_a_step_once_with_or_without_an_optimizer(tmp_path, job):
    model, optimizer = job
    with attach(model, None, tmp_path, "grads", include="head.bias") as probe:
        for _ in range(2):
            train(model, optimizer, 1)
            probe.step()
    assert steps(tmp_path) == [0, 1]


def test_a_restored_optimizer_gives_the_first_step(tmp_path, job):
    model, optimizer = job
    train(model, optimizer, 3)
    fresh = torch.optim.Adam(model.parameters())
    with attach(model, fresh, tmp_path, "grads", include="head.bias"):
        fresh.load_state_dict(optimizer.state_dict())
        train(model, fresh)
    assert steps(tmp_path) == [3, 4]


def test_the_step_that_creates_optimizer_state_for_a_checkpoint_is_no_step(tmp_path, job):
    with attach(*job, tmp_path, "grads", include="head.bias"):
        get_optimizer_state_dict(*job)
        train(*job)
    assert steps(tmp_path) == [0, 1]


def test_a_second_run_in_a_folder_is_a_new_attempt_that_loses_nothing(tmp_path):
    def run(**keys):
        model = Toy()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with attach(model, optimizer, tmp_path, "grads", include="head.bias", **keys) as probe:
            train(model, optimizer, 1)
        return probe.attempt

    assert run() == 0
    with pytest.warns(DistprobeWarning, match="attempt 1 counts its steps from 0"):
        assert run() == 1
    assert run(start_step=7) == 2
    assert [(row["attempt"], row["step"]) for row in shards(tmp_path)] == [(0, 0), (1, 0), (2, 7)]


def test_a_run_with_no_name_gets_a_new_folder_and_becomes_the_latest(tmp_path, job, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = []
    for _ in range(2):
        with attach(*job, None) as probe:
            folders.append(probe.run_dir)
    assert folders[0] != folders[1] == (tmp_path / "runs/latest").resolve()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"probes": "grad"}, "unknown probe 'grad'; did you mean 'grads'?"),
        ({"probes": {"grads": {"step": 1}}}, "'probe.grads.step'; did you mean 'steps'?"),
        ({"stepz": 1}, "unknown key 'stepz'; did you mean 'steps'?"),
        ({"steps": "5-2"}, "runs backward"),
        ({"ranks": "0-3"}, "names rank 3, but the world size is 1"),
        ({"include": "layer.*"}, "did you mean 'layers.*'"),
        ({"include": "up"}, "did you mean '*.up'?"),
        ({"exclude": "haed"}, "exclude 'haed' matches none of 76 parameters"),
        ({"include": "re:("}, "not a valid pattern"),
        ({"sketch": -1}, "sketch is -1"),
        ({"bounds": [1, 0]}, "bounds"),
        ({"merge": "later"}, "it takes auto or true or false"),
        ({"tensors_budget": "lots"}, "a size such as 500MB"),
        ({"dp_group": [1]}, "must hold this rank"),
        ({"model": [1]}, "model is a list"),
        ({"optimizer": "adam"}, "optimizer is a str"),
    ],
)
def test_a_wrong_argument_is_one_message_and_leaves_nothing(tmp_path, job, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        distprobe.attach(**{"model": job[0], "run_dir": tmp_path / "run", **keys})
    assert not (tmp_path / "run").exists()


def test_an_unwritable_folder_is_refused(tmp_path, job):
    (tmp_path / "file").write_text("mine")
    for run_dir in (tmp_path / "file", tmp_path / "file/run"):
        with pytest.raises(ConfigError, match="cannot write to run_dir"):
            attach(*job, run_dir)
    assert (tmp_path / "file").read_text() == "mine"


def test_list_names_prints_what_would_be_captured_and_stops(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        attach(Toy(), None, tmp_path, ["grads", "activations"], include="head", list_names=True)
    lines = ["grads: 2 names", "  head.weight", "  head.bias", "activations: 1 name", "  head"]
    assert (stop.value.code, capsys.readouterr().out.splitlines()) == (0, lines)


def test_steps_that_never_came_are_warned_of(tmp_path, job):
    with (
        pytest.warns(DistprobeWarning, match="steps=50 selects none of the steps that ran, 0-1"),
        attach(*job, tmp_path, steps=50),
    ):
        train(*job)


def hooks_in(model):
    tables = [table for m in model.modules() for key, table in vars(m).items() if "hooks" in key]
    tables += [parameter._backward_hooks for parameter in model.parameters()]
    return sum(
        len(table) + len(getattr(table, "__dict__", ())) for table in tables if table is not None
    )


def test_copies_of_a_probed_model_hold_nothing_of_ours(tmp_path, job):
    model, optimizer = job
    model.head.register_forward_hook(print)
    with attach(model, optimizer, tmp_path):
        train(model, optimizer, 1)
        twin = copy.deepcopy(model)
        torch.save(model, saved := io.BytesIO())
        twin(batch(0))
    with zipfile.ZipFile(saved) as archive:
        texts = {str(arg) for _, arg, _ in pickletools.genops(archive.read("archive/data.pkl"))}
    assert not any("distprobe" in text for text in texts)
    saved.seek(0)
    assert hooks_in(twin) == hooks_in(torch.load(saved, weights_only=False)) == 1
    assert set(steps(tmp_path)) == {0}


def test_close_leaves_no_hook_or_patch(tmp_path, job):
    def patched():
        hooks = optimizer_module._global_optimizer_pre_hooks
        return torch.amp.GradScaler.step, torch.optim.Optimizer.add_param_group, len(hooks)

    before = patched()
    for model in (job[0], None):
        with attach(model, None, tmp_path, start_step=0) as probe:
            train(job[0], torch.optim.SGD(job[0].parameters(), lr=0.1))
            assert hooks_in(job[0]) and patched() != before
        probe.close()
        probe.log("late", 1.0)
        assert (hooks_in(job[0]), patched()) == (0, before)


def test_a_forked_worker_that_runs_the_model_writes_nothing(tmp_path, job):
    threads = torch.get_num_threads()
    with attach(*job, tmp_path, "activations", include="head") as probe:
        torch.set_num_threads(1)
        if (child := os.fork()) == 0:
            job[0](batch(0))
            probe.close()
            os._exit(0)
        torch.set_num_threads(threads)
        assert os.waitpid(child, 0)[1] == 0
        assert read_ranks(open_folder(tmp_path), 0)[0].status == "running"
        train(*job, 1)
    assert steps(tmp_path) == [0]


def test_an_odd_tensor_warns_once_and_is_counted_unless_errors_are_asked_for(tmp_path, job):
    odd = torch.empty(2, device="meta")
    with (
        pytest.warns(DistprobeWarning) as caught,
        attach(*job, tmp_path, "grads", on_error="warn") as probe,
    ):
        for _ in range(3):
            probe.log("odd", odd)
            train(*job, 1)
    assert sum("could not read" in str(warning.message) for warning in caught) == 1
    assert set(steps(tmp_path, kind="grad")) == {0, 1, 2}
    assert read_ranks(open_folder(tmp_path), 0)[0].rows_dropped == 3
    with pytest.raises(distprobe.InputError), attach(*job, tmp_path) as probe:
        probe.log("odd", odd)


def test_the_records_say_what_was_planned_and_how_it_ended(tmp_path, job):
    with pytest.raises(KeyError), attach(*job, tmp_path, "grads", steps="0-:2", config={"a": 1}):
        train(*job, 3)
        raise KeyError
    (record,) = read_ranks(open_folder(tmp_path), 0)
    assert (record.status, record.last_step, record.rows_written) == ("failed", 2, 2 * 77)
    assert record.plan["grads"]["steps"] == "0-:2"
    attempt = json.loads((tmp_path / "attempts/0000/attempt.json").read_text())
    assert (attempt["config"]["a"], attempt["versions"]["torch"]) == (1, torch.__version__)


def test_the_job_ends_by_merging_and_saying_where_its_files_are(tmp_path, job, capfd):
    with distprobe.attach(*job, run_dir=tmp_path):
        train(*job, 1)
    assert (tmp_path / "summary.parquet").exists()
    assert str(tmp_path) in capfd.readouterr().out
