"""Diagnoses of the real four-rank jobs in harness/faults/. `-k JOB` runs that job alone."""

import shlex
import shutil
from dataclasses import replace
from functools import cache

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import distprobe
from distprobe.analysis.diagnose.rules import RULES
from distprobe.cli import main
from harness.faults import flow, setup
from harness.faults.scoring import JOBS, capture, misses

# The first test waits for all the jobs, which takes minutes on a busy machine.
pytestmark = pytest.mark.timeout(1500)

# These take long and add little to the others. The script runs them.
LEFT_OUT = {"gpt_ddp", "warm_up_and_decay", "unfrozen_later", "bf16_autocast", "long_gpt_cosine"}
LEFT_OUT |= {"no_zero_grad_clipped", "bad_labels", "faulty_rank", "layers_share_seed"}
LEFT_OUT |= {"slow_module_ddp", "slow_rank_loader_fsdp", "leak_fsdp"}
PLANTED = {name: job for name, job in JOBS.items() if job.expected and name not in LEFT_OUT}
HEALTHY = [name for name, job in JOBS.items() if not job.expected and name not in LEFT_OUT]


@pytest.fixture(scope="module")
def folder_of(request, tmp_path_factory):
    """Gives a job's run folder, and runs the job if it has not run yet."""
    root = tmp_path_factory.mktemp("jobs")

    def folder_of(name):
        if not (root / name).exists():
            capture([name], root)
        return root / name

    # Starting ranks takes longer than most jobs, so the selected tests' jobs share one start.
    selected = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.params["name"] for item in selected if hasattr(item, "callspec")]
    capture(list(dict.fromkeys(names)), root)
    return folder_of


@cache
def diagnosed(path):
    run = distprobe.open_run(path)
    return run, run.diagnose()


def thinned(source, target, keep):
    """The run as a narrower selection would have left it."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("summary.parquet", "rank-*.json"))
    for record in source.glob("attempts/*/rank-*.json"):
        text = record.read_text().replace('"rows_written"', '"rows_before_thinning"')
        (target / record.relative_to(source)).write_text(text)
    for shard in target.glob("shards/**/*.parquet"):
        pq.write_table(pq.ParquetFile(shard).read().filter(keep), shard)
    return distprobe.open_run(target)


def test_every_rule_has_a_planted_fault():
    planted = {job.expected.rule for job in PLANTED.values()}
    planted |= {rule for rule, _ in flow.FAULTS.values()}
    planted |= {rule for rule, *_ in setup.FAULTS.values()}
    assert planted == {rule.name for rule in RULES} - {"wrong_result"}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_the_first_finding_and_its_query_shows_rows(folder_of, name):
    run, diagnosis = diagnosed(folder_of(name))
    assert misses(PLANTED[name], diagnosis) == []
    first = diagnosis.findings[0]
    assert first.evidence and first.causes
    assert run.sql(first.query).num_rows > 0


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_has_no_error(folder_of, name):
    assert misses(JOBS[name], diagnosed(folder_of(name))[1]) == []


def test_under_a_quarter_of_the_healthy_jobs_have_a_warning(folder_of):
    findings = [diagnosed(folder_of(name))[1].findings for name in HEALTHY]
    assert sum(map(len, findings)) < len(HEALTHY) / 4


@pytest.mark.parametrize(
    ("name", "consequence"),
    [
        ("bypassed_ddp", "replica_drift"),
        ("replaced_head", "stale_grads"),
        ("no_zero_grad", "bad_reduction"),
        ("stale_checkpoint", "bad_resume"),
    ],
)
def test_what_follows_from_a_fault_is_folded_under_it(folder_of, name, consequence):
    (only,) = diagnosed(folder_of(name))[1].findings
    assert consequence in [each.rule for each in only.consequences]


def test_a_hang_gives_every_ranks_stack_and_last_tensor(folder_of):
    evidence = diagnosed(folder_of("hung_rank"))[1].findings[0].evidence
    assert evidence[0].startswith("rank 1: step 8, in the forward pass of layers.1.0: ")
    assert evidence[0].endswith(" in stick")
    assert "rank 1 (terminated): step 8, the output of layers.0" in evidence
    assert any("): step 8, the unreduced gradient of layers.0.0." in line for line in evidence)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("slow_module_fsdp", ["is slow in the forward pass, at planted.py:", "in _sleep"]),
        ("slow_rank_loader_ddp", ["is slow between steps", "in _sleep"]),
        ("longer_batches", ["only has longer batches, 32 samples against 8"]),
        ("slow_loader", ["waiting for its data loader", "in _sleep"]),
        ("leak_ddp", ["host memory of rank 1 grows by 6.", " MB a step", "loss tensor is kept"]),
    ],
)
def test_a_finding_about_time_or_memory_names_the_cause(folder_of, name, phrases):
    first = diagnosed(folder_of(name))[1].findings[0]
    assert [phrase for phrase in phrases if phrase not in first.message + first.causes[0]] == []


def test_the_printed_command_runs(folder_of, capsys):
    assert main(["diagnose", str(folder_of("bit_flip"))]) == 1
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  look")]
    assert main(shlex.split(line)[2:]) == 0
    fingerprints = [line.split()[-2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert [fingerprints.count(each) for each in fingerprints] == [3, 3, 1, 3]


@pytest.mark.parametrize("name", ["nan_in_forward", "bad_device", "one_data_seed", "detach"])
def test_the_default_probes_are_enough_for_these_faults(folder_of, tmp_path, name):
    keep = pc.field("kind").isin(["grad", "activation"])
    diagnosis = thinned(folder_of(name), tmp_path / "run", keep).diagnose()
    job = PLANTED[name]
    if job.expected.kind == "input":
        # With no inputs captured, the batch first shows in the first block's output.
        job = replace(job, expected=replace(job.expected, kind="activation", name="blocks.0"))
    assert misses(job, diagnosis) == []
    assert distprobe.Skipped("replica_drift", "params") in diagnosis.skipped


def test_stale_gradients_are_found_when_no_two_captured_steps_are_adjacent(folder_of, tmp_path):
    run = thinned(folder_of("no_zero_grad"), tmp_path / "run", pc.field("step").isin([0, 5, 10]))
    assert [(each.rule, each.step) for each in run.diagnose().findings] == [("stale_grads", 5)]


@pytest.mark.parametrize("name", ["nan_in_batch", "bit_flip", "bad_batch", "unnormalised_rank"])
def test_the_summary_alone_is_enough_for_these_faults(folder_of, tmp_path, name):
    diagnosed(folder_of(name))
    shutil.copytree(folder_of(name), tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "shards")
    diagnosis = distprobe.open_run(tmp_path / "run").diagnose()
    assert misses(PLANTED[name], diagnosis) == []
    assert "shards" in {each.rule: each.needs for each in diagnosis.skipped}["bad_reduction"]
