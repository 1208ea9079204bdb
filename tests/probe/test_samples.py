"""The samples probe keeps each sample's loss and index, and a finding names the odd one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import distprobe
from harness.cuda_stand_in import StandIn

SAMPLES = "SELECT * FROM shards WHERE kind = 'sample' ORDER BY step, seq"


def attach(model, optimizer, folder, probes="samples", **keys):
    return distprobe.attach(model, optimizer, probes, run_dir=folder, on_error="raise", **keys)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_sample_has_its_own_loss_labels_and_index(workers, tmp_path):
    torch.manual_seed(0)
    ids = torch.randint(0, 50, (24, 9))
    labels = ids.masked_fill(torch.arange(9) < torch.randint(0, 6, (24, 1)), -100)
    data = TensorDataset(ids, labels, torch.arange(24))
    model, expected = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer, tmp_path):
        # Fetched ahead, as trainers do.
        batches = list(DataLoader(data, 4, shuffle=True, num_workers=workers))
        for n, (ids, labels, indices) in enumerate(batches):
            logits, targets = model(ids)[:, :-1], labels[:, 1:]
            F.cross_entropy(logits.float().flatten(0, 1), targets.flatten()).backward()
            losses = [F.cross_entropy(*one).item() for one in zip(logits, targets, strict=True)]
            counts = (targets >= 0).sum(1).tolist()
            expected.append((n // 2, n % 2, pytest.approx(losses), counts, indices.tolist()))
            if n % 2:
                optimizer.step()
    columns = ("step", "micro_batch", "sample_losses", "sample_labels", "sample_indices")
    rows = distprobe.open_run(tmp_path).sql(SAMPLES).to_pylist()
    assert [tuple(row[column] for column in columns) for row in rows] == expected


def test_every_other_common_loss_is_read(tmp_path):
    model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.rand(5, 2)
    functions = {
        "mse_loss": F.mse_loss,
        "smooth_l1_loss": lambda a, b: F.smooth_l1_loss(a, b, beta=0.1),
        "huber_loss": lambda a, b: F.huber_loss(a, b, delta=0.2),
        "binary_cross_entropy_with_logits": F.binary_cross_entropy_with_logits,
        "binary_cross_entropy": lambda a, b: F.binary_cross_entropy(a.sigmoid(), b),
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with attach(model, optimizer, tmp_path):
        for function in functions.values():
            function(model(x), y).backward()
        optimizer.step()
    rows = distprobe.open_run(tmp_path).sql(SAMPLES).to_pylist()
    assert {row["name"]: row["sample_losses"] for row in rows} == {
        name: pytest.approx([function(*one).item() for one in zip(model(x), y, strict=True)])
        for name, function in functions.items()
    }


def regress(folder, spoil, probes="monitor", **keys):
    torch.manual_seed(0)
    x, y = torch.randn(128, 8), torch.randn(128, 1)
    order = torch.randperm(128).tolist()
    spoil(x, y, order)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with attach(model, optimizer, folder, probes, **keys):
        for n, (inputs, targets) in enumerate(DataLoader(TensorDataset(x, y), 4, sampler=order)):
            F.mse_loss(model(inputs), targets).backward()
            if n % 2:
                optimizer.step()
                optimizer.zero_grad()
    return distprobe.open_run(folder), order


@pytest.mark.parametrize(("value", "rule"), [(300.0, "spike"), (torch.nan, "non_finite")])
def test_a_finding_names_the_one_bad_sample(value, rule, tmp_path):
    run, order = regress(tmp_path, lambda x, y, order: y[order[13 * 8 + 6]].fill_(value))
    first = run.diagnose().findings[0]
    assert (first.rule, first.step, first.ranks) == (rule, 13, (0,))
    place = f"sample 2 (data-set index {order[13 * 8 + 6]}) of micro-batch 1 on rank 0"
    assert first.message.endswith(place)


def test_a_spike_of_the_whole_batch_blames_no_sample(tmp_path):
    def shift(x, y, order):
        y[order[104:112]] += 300

    first = regress(tmp_path, shift)[0].diagnose().findings[0]
    assert (first.rule, first.step) == ("spike", 13)
    assert "sample" not in first.message
    assert any(line.startswith("no sample stands out") for line in first.evidence)


def test_the_flight_recorder_keeps_the_labels(tmp_path):
    run, _ = regress(
        tmp_path, lambda x, y, order: y[order[110]].fill_(torch.nan), "health", flight=2
    )
    labels = run.tensor("mse_loss", step=13, kind="labels", call=1)
    assert np.isnan(labels).flatten().tolist() == [False, False, True, False]


def test_no_hook_waits_for_a_late_device(tmp_path):
    with StandIn() as gpu:
        model, x, y = nn.Linear(3, 4), torch.randn(5, 3), torch.arange(5) % 4
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        with attach(model, optimizer, tmp_path, merge=False):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            gpu.keep_up()
    assert not gpu.violations, gpu.violations[0]
    (row,) = distprobe.open_run(tmp_path).sql(SAMPLES).to_pylist()
    expected = F.cross_entropy(model(x), y, reduction="none").tolist()
    assert row["sample_losses"] == pytest.approx(expected)
