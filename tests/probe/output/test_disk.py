"""`disk_budget`, the warning of a disk that will fill, and the room that is left to the job."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch

import distprobe
from distprobe import DistprobeWarning
from distprobe.format.attempts import RankRecord, read_rank
from distprobe.format.folder import RunFolder
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output import disk
from tests.probe.jobs import Toy, attach, batch, shards

GB = 10**9


def train(run_dir, steps, each_step=lambda step: None, **keys):
    """Trains with a file for each step, and with a spike in step 14."""
    model = Toy(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with attach(model, optimizer, run_dir, ["pulse", "params", "inputs"], **keys) as probe:
        for step in steps:
            each_step(step)
            model(batch(step) * (100 if step == 14 else 1)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            probe._session().output.writer.pause(None)


def steps_of(run_dir, kind, **filters):
    return sorted({row["step"] for row in shards(run_dir, kind=kind, **filters)})


def test_past_the_budget_only_the_pulse_and_events_are_written_also_after_a_restart(tmp_path):
    with pytest.warns(DistprobeWarning, match="capture thins, since the shards have taken 80%"):
        train(tmp_path, range(8), disk_budget="150kB")
    record = read_rank(RunFolder(tmp_path, ""), 0, 0)
    sizes = [path.stat().st_size for path in sorted(tmp_path.rglob("a0-*.parquet"))]
    last = record.thinned_from
    assert sum(sizes[:last]) < 120_000 <= sum(sizes[: last + 1]) < sum(sizes)
    assert record.bytes_written == sum(sizes)
    assert steps_of(tmp_path, "param") == list(range(last + 1))
    with pytest.warns(DistprobeWarning, match="capture thins"):
        train(tmp_path, range(8, 20), disk_budget="150kB", start_step=8)
    assert steps_of(tmp_path, "pulse") == steps_of(tmp_path, "logged") == list(range(20))
    assert steps_of(tmp_path, "param", attempt=1) == list(range(8, 17))
    assert any("disk_budget" in note for note in distprobe.open_run(tmp_path).diagnose().notes)


@pytest.mark.parametrize("reserve", ["5 GB", "50 inodes"])
def test_nothing_is_written_while_the_disk_is_nearly_full(tmp_path, monkeypatch, reserve):
    def fill(step):
        free = (4 if step in (2, 3) and "GB" in reserve else 50) * GB
        monkeypatch.setattr(shutil, "disk_usage", lambda _: (100 * GB, 100 * GB - free, free))
        files = 40 if step in (2, 3) and "inodes" in reserve else 500
        monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_files=1000, f_favail=files))

    with pytest.warns(DistprobeWarning) as caught:
        train(tmp_path, range(6), fill)
    assert any(f"less than {reserve} free" in str(warning.message) for warning in caught)
    assert steps_of(tmp_path, "pulse") == [0, 1, 4, 5]
    assert read_rank(RunFolder(tmp_path, ""), 0, 0).rows_dropped > 0


@pytest.mark.parametrize(
    ("budget", "size", "warns"), [(None, 10**7, True), (GB, 10**5, False), (None, 10**3, False)]
)
def test_one_rank_warns_early_of_a_rate_that_will_fill_the_disk(
    tmp_path, monkeypatch, recwarn, budget, size, warns
):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(disk, "time", clock)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (1000 * GB, 620 * GB, 380 * GB))
    folder = RunFolder(tmp_path, "")
    folder.attempt(0).mkdir(parents=True)
    records = [RankRecord(0, rank) for rank in range(3)]
    guards = [disk.DiskGuard(folder, r, ErrorReporter(r, True), budget, 100) for r in records]
    for clock.now in range(10, 100, 10):
        for guard in guards:
            guard.wrote(size)
    # 10 MB in 10 s on 100 ranks, with 360 GB free beyond the reserve.
    expected = "capture writes 8.64 TB a day, and at that rate fills the disk of"
    said = [str(warning.message) for warning in recwarn]
    assert [expected in text and "in 1.0 hours" in text for text in said] == [True] * warns
    assert [len(record.warnings) for record in records] == [warns] * 3
