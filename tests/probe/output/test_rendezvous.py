"""Ranks find one folder, id and attempt. They take turns in this process, around a real store."""

import errno
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from distprobe import ConfigError
from distprobe.format import atomic
from distprobe.format.attempts import AttemptRecord, RankRecord, write_attempt, write_rank
from distprobe.format.folder import create_folder
from distprobe.probe.launch import current_launch
from distprobe.probe.output import rendezvous
from tests.probe.jobs import Toy, attach, train


class Job:
    """One launch of three ranks, always with the same environment."""

    def __init__(self, monkeypatch, nodes=1):
        self.monkeypatch, self.store, self.nodes = monkeypatch, dist.HashStore(), nodes

    def join(self, rank, run_dir=None, failures=0):
        """Join as `rank`, whose first `failures` calls to the store raise."""
        calls = itertools.count()

        def store():
            if next(calls) < failures:
                raise dist.DistNetworkError("connection reset")
            return self.store

        variables = {"RANK": rank, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3 // self.nodes}
        for name, value in {**variables, "MASTER_PORT": 29500}.items():
            self.monkeypatch.setenv(name, str(value))
        self.monkeypatch.setattr(rendezvous, "_store", store)
        self.monkeypatch.setattr(rendezvous, "_unnamed_runs", itertools.count())
        folder = rendezvous.join_run(run_dir)
        attempt = rendezvous.join_attempt(folder, AttemptRecord(0, 3), current_launch())
        write_rank(folder, RankRecord(attempt, rank))
        return folder.root, folder.run_id, attempt


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rendezvous, "STORE_PAUSES", (0, 0, 0))
    # Every rank arrives in another second.
    seconds = itertools.count()
    monkeypatch.setattr(time, "strftime", lambda _: f"20000101-{next(seconds):06d}")


CUT_OFF = [set(ranks) for size in range(4) for ranks in itertools.combinations(range(3), size)]


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("run_dir", [None, "named"])
def test_ranks_cut_off_from_the_store_join_their_own_launch(monkeypatch, run_dir, nodes):
    places = []
    for cut_off in CUT_OFF:
        job = Job(monkeypatch, nodes)
        (place,) = {job.join(rank, run_dir, 99 * (rank in cut_off)) for rank in range(3)}
        places.append(place)
    roots, _, attempts = zip(*places, strict=True)
    if run_dir:
        assert (len(set(roots)), attempts) == (1, tuple(range(8)))
    else:
        assert (len(set(roots)), set(attempts)) == (8, {0})
        assert Path("runs/latest").resolve() == roots[-1]
        assert len(list(Path("runs").iterdir())) == 9


def test_a_passing_store_error_leaves_nodes_with_no_shared_disk_one_id(monkeypatch):
    job = Job(monkeypatch, nodes=3)
    assert len({job.join(rank, f"node{rank}", failures=rank)[1:] for rank in range(3)}) == 1


def test_a_rank_that_missed_an_earlier_launch_does_not_join_it(monkeypatch):
    assert Job(monkeypatch).join(0, "run")[2] == 0
    assert Job(monkeypatch).join(1, "run")[2] == 1


def test_an_elastic_restart_keeps_the_folder_and_starts_an_attempt(monkeypatch):
    job = Job(monkeypatch)
    (first,) = {job.join(rank) for rank in range(3)}
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert {job.join(rank, failures=99 * (rank == 0)) for rank in range(3)} == {(*first[:2], 1)}


@pytest.fixture
def no_hard_links(monkeypatch):
    """A mount that has no hard links, and whose renames are slow."""
    replace = Path.replace

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def slow(source, target):
        time.sleep(0.01 * (threading.get_native_id() % 8))
        return replace(source, target)

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(Path, "replace", slow)


def test_without_hard_links_the_first_writer_still_wins(no_hard_links):
    start = threading.Barrier(8)

    def arrive(number):
        start.wait()
        folder = create_folder("run")
        return folder.run_id, write_attempt(folder, AttemptRecord(0, 8, str(number))).launch

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(arrive, range(8)))) == 1
    assert not list(Path("run").rglob(".*"))


def test_a_lock_that_a_killed_rank_left_stops_nobody(no_hard_links, monkeypatch):
    monkeypatch.setattr(atomic, "LOCK_TIMEOUT", 0.05)
    Path("run/.run.json.lock").mkdir(parents=True)
    assert create_folder("run", "id").run_id == "id"
    assert [path.name for path in Path("run").iterdir()] == ["run.json"]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_job_refused_at_its_first_forward_leaves_runs_as_it_was(earlier):
    def job(**keys):
        with attach(None, None, None, "grads", **keys):
            model = Toy()
            train(model, torch.optim.SGD(model.parameters(), 0.1))

    def listing():
        return {path.name: path.resolve() for path in Path().glob("runs/*")}

    for _ in range(earlier):
        job()
    before = listing()
    with pytest.raises(ConfigError, match="matches none"):
        job(include="absent")
    assert listing() == before and len(before) == 2 * earlier
