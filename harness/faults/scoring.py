"""Runs jobs on real ranks, and holds each diagnosis against what was planted."""

import contextlib
import gc
import io
import os
import traceback
import warnings

import torch.distributed as dist

from distprobe.cli import main
from harness.faults.healthy import HEALTHY
from harness.faults.planted import PLANTED
from harness.faults.training import WORLD_SIZE, train
from harness.ranks import run_ranks

JOBS = HEALTHY | PLANTED
# A healthy job must not even be warned of these.
_TIME_AND_MEMORY = ("slow_rank", "slow_loader", "memory_growth", "missing_rank")


def _train_all(names, root, attach):
    warnings.simplefilter("ignore")
    for name in names:
        train(JOBS[name], root / name, **attach)


def _train_to_the_death(name, root, attach):
    """Train in a child, so that the harness does not end the other ranks when one dies."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        dist.init_process_group("gloo")
        _train_all([name], root, attach)
    except RuntimeError:
        pass  # A collective lost its peer.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def capture(names, root, **attach):
    """Run the jobs `names`, each into the folder of its name under `root`."""
    if lasting := [name for name in names if not JOBS[name].fatal]:
        # Each `attach` scans the heap, and need not look through the libraries.
        run_ranks(_train_all, WORLD_SIZE, lasting, root, attach, timeout=900, prepare=gc.freeze)
    for name in names:
        if JOBS[name].fatal:
            run_ranks(_train_to_the_death, WORLD_SIZE, name, root, attach, process_group=False)
        if JOBS[name].resume_at:
            # Only the merge reads checkpoints.
            with contextlib.redirect_stdout(io.StringIO()):
                main(["merge", str(root / name)])


def misses(job, diagnosis):
    """What is wrong with `diagnosis`, as a list that is empty if nothing is."""
    expected, findings = job.expected, diagnosis.findings
    if diagnosis.failed:
        return [f"{each.rule} failed: {each.error}" for each in diagnosis.failed]
    if expected is None:
        wrong = (f for f in findings if f.severity == "error" or f.rule in _TIME_AND_MEMORY)
        return [f"false {each.severity} {each.rule}: {each.message}" for each in wrong]
    if not findings:
        return ["no finding"]
    first = findings[0]
    steps = expected.step if isinstance(expected.step, range) else [expected.step]
    right = {key: getattr(first, key) == value for key, value in vars(expected).items()}
    right["step"] = first.step in steps
    return [f"{key} is not {getattr(expected, key)}" for key, fine in right.items() if not fine]
