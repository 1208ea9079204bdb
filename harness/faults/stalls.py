"""Four-rank jobs that hang, each written as a user's script would be, and healthy ones that pause.

Each rank's job runs in a forked child, so that many share one start. A line that a finding
must name ends in a comment with the fault's name.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import distprobe
from distprobe.format.folder import open_folder
from distprobe.format.stalls.dumps import read_dumps
from distprobe.probe.progress import watchdog
from harness.ranks import run_ranks

WORLD_SIZE, AT, RANK = 4, 4, 1
STALL_SECONDS = 0.6
# Linux's PR_SET_PDEATHSIG.
_DIE_WITH_PARENT = 1


def line_of(fault):
    """The frame that a finding gives for the line that is marked with `fault`."""
    lines = Path(__file__).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {fault}")]
    return f"stalls.py:{number} in "


@dataclass(frozen=True)
class Expected:
    """The only finding's step and ranks, and what its message must hold."""

    step: int
    ranks: tuple[int, ...]
    phrases: tuple[str, ...]


def _expected(*phrases, line, step=AT, ranks=(RANK,)):
    return Expected(step, ranks, (*phrases, *([line_of(line)] if line else [])))


# What follows a step's update counts as the next step's.
EXPECTED = {
    "stuck_loader": _expected("never arrived", "in its data loader", line="stuck_loader"),
    "skipped_exchange": _expected("skipped experts", "all_to_all", line="skipped_exchange"),
    "most_skip": _expected("skipped experts", line="skipped_exchange", ranks=(0, 2, 3)),
    "skipped_metric": _expected("skipped the all_reduce", line="metric", step=AT + 1),
    "other_size": _expected("another size: Float[12]", "Float[4]", line="metric", step=AT + 1),
    "other_collective": _expected(
        "another collective: broadcast", line="other_collective", step=AT + 1
    ),
    "branch": _expected("took another branch and skipped blocks.1", "stalls.py:", line=None),
    "killed": _expected("died, and never arrived at all_to_all", line="skipped_exchange"),
    "held_gil": _expected("never arrived", "holds the GIL", line="held_gil"),
}
# In these healthy jobs, the other ranks wait for one that has long work of its own.
PAUSES = ("long_save", "long_compile", "long_evaluation")


def misses(name, diagnosis):
    """What is wrong with `diagnosis`, as a list that is empty if nothing is."""
    findings, expected = diagnosis.findings, EXPECTED.get(name)
    if diagnosis.failed or len(findings) != (expected is not None):
        return [f"found {[each.message for each in findings]}, failed {diagnosis.failed}"]
    return [
        f"{found.severity} at step {found.step}, ranks {found.ranks}: {found.message}"
        for found in findings
        if (found.severity, found.step, found.ranks) != ("error", expected.step, expected.ranks)
        or not all(phrase in found.message for phrase in expected.phrases)
    ]


@dataclass
class Fault:
    name: str
    step: int = 0

    def strikes(self, name, ranks=(RANK,)):
        return (name, self.step) == (self.name, AT) and dist.get_rank() in ranks


class Samples:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return AT + 3

    def __getitem__(self, step):
        self.fault.step = step
        if self.fault.strikes("stuck_loader"):
            time.sleep(600)  # stuck_loader
        return torch.randn(4, 8)


class Exchange(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.group = dist.new_group()

    def forward(self, x):
        sent, received = x.detach(), torch.empty_like(x)
        dist.all_to_all_single(received, sent, group=self.group)  # skipped_exchange
        return super().forward(x + received)


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.experts = Exchange()

    def forward(self, x):
        fault = self.fault
        for number, block in enumerate(self.blocks):
            if not (number == 1 and fault.strikes("branch")):
                x = block(x)
        if fault.strikes("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault.strikes("held_gil"):
            ctypes.PyDLL(None).sleep(600)  # held_gil
        if not (fault.strikes("skipped_exchange") or fault.strikes("most_skip", (0, 2, 3))):
            x = self.experts(x)
        return x.square().mean()


class SlowToPickle:
    def __reduce__(self):
        time.sleep(600)


def _pause(fault, model, folder):
    if fault.strikes("long_save"):
        torch.save(SlowToPickle(), folder / "slow.pt")
    if fault.strikes("long_compile"):
        torch.compile(lambda x: x + 1, backend=lambda *_: time.sleep(600))(torch.ones(1))
    while fault.strikes("long_evaluation"):
        with torch.no_grad():
            model.fault = Fault("")
            model.experts = nn.Identity()
            model(torch.ones(8))
        time.sleep(0.05)


def _train(name, layout, folder):
    fault = Fault(name)
    torch.manual_seed(0)
    model = wrapped = Model(fault)
    if layout == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        for unit in (*model.blocks, model):
            fully_shard(unit)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # The faults strike in a step that nothing captures.
    keys = {"steps": 0, "merge": False, "stall_seconds": STALL_SECONDS, "run_dir": folder}
    with distprobe.attach(wrapped, optimizer, "timing", **keys):
        for batch in DataLoader(Samples(fault), batch_size=None):
            wrapped(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            _pause(fault, model, folder)
            counts = torch.ones(12 if fault.strikes("other_size") else 4)
            if fault.strikes("other_collective"):
                dist.broadcast(counts, 0)  # other_collective
            # gloo would abort a rank that came here while the others reduce their gradients.
            if not fault.strikes("skipped_metric") and name != "branch":
                dist.all_reduce(counts)  # metric


def _run_rank(name, layout, folder):
    warnings.simplefilter("ignore")
    # However slow the steps are on a busy machine, the dump comes soon.
    watchdog.STALL_STEPS = 0
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    place = {"rank": int(os.environ["RANK"]), "world_size": WORLD_SIZE}
    dist.init_process_group("gloo", store=dist.PrefixStore(folder.name, store), **place)
    # A collective that has lost its peer raises this.
    with contextlib.suppress(RuntimeError):
        _train(name, layout, folder)


def _has_stopped(folder, rank, name):
    """Whether the rank has ended, or has written a dump at the fault that is still current."""
    if (folder / f"exited-{rank}").exists() or (name, rank) == ("long_evaluation", RANK):
        return True
    dumps = read_dumps(open_folder(folder), 0, rank) if (folder / "run.json").exists() else []
    for dump in dumps:
        if name in PAUSES:
            waits = dump.step == AT + 1 and any(not each.finished for each in dump.collectives)
            there = any(f.endswith(" in _pause") for f in dump.stack) if rank == RANK else waits
        else:
            there = dump.reason == "gil" or (dump.step or 0) >= AT
        if there and not dump.ended:
            return True
    return False


def _watch(folder, name, reap):
    """The run's diagnosis while it hangs. A hang has a minute to be explained."""
    deadline = time.monotonic() + 60
    while True:
        reap()
        if all(_has_stopped(folder, rank, name) for rank in range(WORLD_SIZE)):
            diagnosis = diagnose(folder)
            if name in PAUSES or not misses(name, diagnosis) or time.monotonic() > deadline:
                return diagnosis
        assert time.monotonic() < deadline + 60, f"the ranks of {folder.name} wrote no dumps"
        time.sleep(0.1)


def _supervise(name, layout, folder):
    """Run this rank's job in a child, and kill it once rank 0 has diagnosed the run."""
    rank, diagnosis = int(os.environ["RANK"]), None
    if not (child := os.fork()):
        try:
            ctypes.CDLL(None).prctl(_DIE_WITH_PARENT, signal.SIGKILL)
            _run_rank(name, layout, folder)
        finally:
            os._exit(0)
    exited, looked = folder / f"exited-{rank}", folder / "looked"

    def reap():
        if not exited.exists() and os.waitpid(child, os.WNOHANG)[0]:
            exited.touch()

    if rank == 0:
        diagnosis = _watch(folder, name, reap)
        looked.touch()
    while not looked.exists():
        reap()
        time.sleep(0.05)
    if not exited.exists():
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return diagnosis


def _supervise_all(jobs, root):
    return {job: _supervise(*job, root / "-".join(job)) for job in jobs}


def _warm_up():
    """Do once what each job's first step would, and keep `attach` from scanning the libraries."""
    for module in ("torch.distributed.tensor.debug", "torch.fx.experimental.symbolic_shapes"):
        importlib.import_module(module)
    torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    torch.ones(1, device="meta").add(1)
    distprobe.tensor_stats(torch.ones(1))
    gc.freeze()


def diagnose(folder):
    return distprobe.open_run(folder).diagnose()


def capture(jobs, root):
    """Run each job, given as a fault and a layout, and diagnose it while it hangs.

    Then its ranks are killed. Returns the diagnoses by job.
    """
    settings = {"process_group": False, "prepare": _warm_up, "timeout": 900}
    return run_ranks(_supervise_all, WORLD_SIZE, jobs, root, **settings)[0]
