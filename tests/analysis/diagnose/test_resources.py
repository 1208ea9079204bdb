"""The rules about time and memory, on rows whose numbers are known."""

import pytest

import distprobe
from distprobe.analysis.diagnose import rules
from tests.analysis.runs import row, write_run
from tests.analysis.timed import timed_rows


@pytest.fixture
def found(tmp_path, monkeypatch):
    own = (rules.SLOW_RANK, rules.SLOW_LOADER, rules.MEMORY_GROWTH)
    monkeypatch.setattr("distprobe.analysis.diagnose.RULES", own)

    def found(n_ranks, change, more=()):
        write_run(tmp_path, [*timed_rows(n_ranks, 48, change), *more])
        diagnosis = distprobe.open_run(tmp_path).diagnose()
        assert diagnosis.failed == ()
        return [(each.step, each.ranks, each.message) for each in diagnosis.findings]

    return found


def test_one_of_two_ranks_is_named_with_its_host_phase_and_cost_after_it_has_recovered(
    found, tmp_path
):
    slow = {"backward_seconds": 1.56, "sampled_phase": "backward", "sampled_line": "/a/b.py:3 in f"}
    message = "rank 1 on node1 is slow in the backward pass, at b.py:3 in f; that costs the job 50%"
    findings = found(2, lambda rank, step: slow if rank == 1 and 10 <= step < 25 else {})
    assert findings == [(10, (1,), f"{message} of its time")]
    evidence = distprobe.open_run(tmp_path).diagnose().findings[0].evidence
    assert evidence[1] == "they wait for 960 ms in a step of 1.9 s"


@pytest.mark.parametrize(("forward", "longer_only"), [(0.6, True), (3.0, False)])
def test_longer_batches_are_the_cause_only_if_they_account_for_the_time(
    found, forward, longer_only
):
    slow = {"forward_seconds": forward, "tokens": 2048}
    ((_, ranks, message),) = found(4, lambda rank, step: slow if rank == 2 else {})
    assert (ranks, "2,048 tokens against 1,024" in message) == ((2,), longer_only)


HEALTHY = {
    "stages that differ": lambda rank, step: (
        {"first_rank": rank // 2 * 2} | ({"forward_seconds": 0.9} if rank > 1 else {})
    ),
    "ranks that take turns": lambda rank, step: (
        {"forward_seconds": 0.9} if step % 4 == rank else {}
    ),
    "too few cores": lambda rank, step: (
        {"host": "one", "cpu_wait_seconds": 0.5 * (rank == 0)}
        | ({"forward_seconds": 0.8} if rank == 0 else {})
    ),
    "a save every tenth step": lambda rank, step: {"data_seconds": 20.0} if step % 10 == 9 else {},
    "a cache that fills": lambda rank, step: {"host_bytes": 10**8 * min(step, 30)},
    "memory that is given back": lambda rank, step: {"host_bytes": 10**8 * (step % 7)},
    "growth that lasts for years": lambda rank, step: (
        {"host_bytes": 10**7 * step} | {"host_free_bytes": 10**15}
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_these_are_no_faults(found, name):
    assert found(4, HEALTHY[name]) == []


def test_a_loader_whose_workers_deliver_in_bursts_starves_the_job(found):
    def change(rank, step):
        wait = 3.8 if step % 4 == 3 else 0.0
        return {"data_seconds": wait, "loader_seconds": wait}

    message = "the whole job spends 50% of its time waiting for its data loader"
    assert found(2, change) == [(3, (0, 1), message)]


@pytest.mark.parametrize(
    ("rates", "live_losses", "blamed"),
    [((2, 2), 1, []), ((2, 2), 48, [(0, 1)]), ((2, 4), 1, [(1,)]), ((9, 9), 1, [(0, 1)])],
)
def test_early_growth_must_be_more_than_the_probes_own_buffers_take(
    found, rates, live_losses, blamed
):
    def change(rank, step):
        return {"host_bytes": rates[rank] * 10**6 * step, "live_losses": live_losses}

    gradients = [row(None, rank=n % 2, name=f"w{n // 2}") for n in range(4000)]
    assert [ranks for _, ranks, _ in found(2, change, more=gradients)] == blamed


def test_a_device_runs_out_when_its_peak_reaches_its_size(found):
    def change(rank, step):
        used = 10**10 + 10**7 * step * (rank == 1)
        sizes = {"device_bytes": used, "device_peak_bytes": used + 2 * 10**10}
        return sizes | {"device_total_bytes": 8 * 10**10}

    message = "the device memory of rank 1 grows by 10 MB a step, and will run out near step 5,000"
    assert found(2, change) == [(12, (1,), message)]


def test_the_ranks_of_one_host_use_up_its_memory_together(found):
    def change(rank, step):
        free = 10**11 - 2 * 10**7 * step if step % 10 == 0 else None
        return {"host": "one", "host_bytes": 10**7 * step, "host_free_bytes": free}

    message = "the host memory of ranks 0-1 grows by 10 MB a step, and will run out near step 5,000"
    assert found(2, change) == [(12, (0, 1), message)]
