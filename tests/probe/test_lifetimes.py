"""What the job drops is freed and has no more rows; sweeps and repeated `attach` calls work."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import distprobe
from distprobe import DistprobeWarning
from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from tests.probe.jobs import Toy, assert_describes, attach, batch, shards, summary, train
from tests.ranks import run_ranks


@pytest.fixture
def no_collector():
    """Objects must go the moment that the job drops them, as they would without a probe."""
    # The first optimizer imports torch.compile, which leaves a cycle through its caller's frame.
    torch.optim.Adam(Toy().parameters())
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def fold(seed, wrap=lambda model: model):
    raw = Toy(seed)
    model = wrap(raw)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, 4)
    return [weakref.ref(each) for each in (raw, raw.head, optimizer, next(model.parameters()))]


@pytest.mark.parametrize("probes", ["all", "reference"])
def test_each_fold_of_a_sweep_is_freed_at_once_and_has_rows_only_while_it_trains(
    tmp_path, no_collector, probes
):
    with attach(None, None, tmp_path, ["params", "grads", probes]):
        for seed in range(3):
            assert [alive for reference in fold(seed) if (alive := reference()) is not None] == []
    for kind, name in (("param", "head.bias"), ("grad", "head.bias"), ("logged", "loss")):
        found = [(r["step"], r["name"]) for r in shards(tmp_path, kind=kind)]
        prefixes = ["", "Toy.", "Toy_2."]
        expected = [(step, prefixes[step // 4] + name) for step in range(12)]
        assert [row for row in found if row[1].endswith(name)] == expected


def test_a_fold_that_lingers_in_a_cycle_has_no_more_rows_and_is_not_accused(tmp_path, no_collector):
    with attach(None, None, tmp_path, "health"):
        for seed in range(2):
            model = Toy(seed)
            model.cycle = [model]
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(6):
                optimizer.zero_grad()
                model(batch(step)).square().mean().backward()
                optimizer.step()
    assert {row["step"] for row in shards(tmp_path, name="head.bias")} == set(range(6))
    assert [finding.rule for finding in distprobe.open_run(tmp_path).diagnose().findings] == []


def test_a_model_that_trains_again_after_another_has_rows_again(tmp_path):
    with attach(None, None, tmp_path, ["params", "grads"], include="re:.*head.bias"):
        first = Toy()
        optimizer = torch.optim.Adam(first.parameters())
        train(first, optimizer, 2)
        second = Toy(1)
        train(second, torch.optim.Adam(second.parameters()), 2)
        train(first, optimizer, 2)
    for kind in ("param", "grad"):
        assert [row["step"] for row in shards(tmp_path, kind=kind, name="head.bias")] == [
            0,
            1,
            4,
            5,
        ]


def test_a_copy_that_replaces_the_given_model_takes_its_names(tmp_path):
    model = Toy()
    with pytest.warns(DistprobeWarning, match="dropped the Toy"), attach(model, None, tmp_path):
        train(model, torch.optim.SGD(model.parameters(), lr=0.1))
        model = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train(model, optimizer)
        weight = model.head.weight.detach().clone()
        train(model, optimizer, 1)
    assert [row["step"] for row in shards(tmp_path, kind="grad", name="head.bias")] == [*range(5)]
    assert_describes(*shards(tmp_path, kind="param", name="head.weight", step=4), weight)


@pytest.mark.parametrize("new_model", [False, True])
def test_a_notebook_cell_that_runs_twice_leaves_one_probe_open(tmp_path, new_model):
    model = Toy()
    for _ in range(2):
        model = Toy() if new_model else model
        probe = attach(model, None, tmp_path, "grads", include="head.bias", start_step=0)
        train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert read_ranks(open_folder(tmp_path), 0)[0].status == "finished"
    probe.close()
    assert [(row["attempt"], row["step"]) for row in shards(tmp_path)] == [
        *((0, 0), (0, 1), (1, 0), (1, 1))
    ]


def test_two_probes_that_differ_both_record_and_close_in_any_order(tmp_path):
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    probes = [
        attach(model, None, tmp_path / n, n, include="head.bias") for n in ("grads", "params")
    ]
    for probe in probes:
        train(model, optimizer, 1)
        probe.close()
    assert [row["step"] for row in shards(tmp_path / "grads", name="head.bias")] == [0]
    assert [row["step"] for row in shards(tmp_path / "params", name="head.bias")] == [0, 1]


def frozen_heap(run_dir, when):
    """The probe is given the bare model, or none, and must find DDP around it."""
    probe = attach(None, None, run_dir) if when == "script" else None
    raw = Toy()
    probe = attach(raw, None, run_dir) if when == "attach first" else probe
    model = DistributedDataParallel(raw)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gc.freeze()
    with probe or attach(raw, None, run_dir):
        model(batch(0, dist.get_rank())).sum().backward()
        optimizer.step()
    gc.unfreeze()
    return raw.head.weight.grad


def distributed_jobs(root):
    gradients = {w: frozen_heap(root / w, w) for w in ("script", "attach first", "freeze first")}
    wrappers = {
        "ddp": DistributedDataParallel,
        "fsdp2": fully_shard,
        "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    }
    alive = {}
    for name, wrap in wrappers.items():
        with attach(None, None, root / name):
            references = fold(0, wrap)
            # These wrappers hold their models in cycles.
            gc.collect()
            alive[name] = sum(reference() is not None for reference in references)
        references = fold(0, wrap)
        gc.collect()
        alive[name] -= sum(reference() is not None for reference in references)
    return gradients, alive


def test_a_frozen_heap_hides_no_wrapper_and_wrapped_models_are_freed(tmp_path):
    gradients, kept_by_us = run_ranks(distributed_jobs, 2, tmp_path)[0]
    assert kept_by_us == {"ddp": 0, "fsdp2": 0, "fsdp1": 0}
    for when, gradient in gradients.items():
        assert_describes(summary(tmp_path / when)[0, "grad", "head.weight", "", 0], gradient)


def test_a_module_in_a_scope_is_freed(tmp_path, no_collector):
    model, spare = Toy(), nn.Linear(5, 1)
    with attach(model, None, tmp_path) as probe:
        with probe.scope(spare, "spare"):
            output = spare(batch(0))
        reference = weakref.ref(spare)
        del spare
        assert reference() is None and output.requires_grad
        probe.step()
