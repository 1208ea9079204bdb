"""How ranks agree on the run folder and the attempt, with no collective.

Two things tell the ranks of one launch from those of another. The job key is a hash of the
launcher's environment: every rank can compute it, but a later launch may have the same. The nonce
is the first value that any rank proposed to the launcher's store: it is unique, but a rank may be
unable to reach the store. So ranks go by the nonce where they have one, and otherwise join the
newest folder or attempt that has their job key and no record of their rank.
"""

import hashlib
import itertools
import os
import shutil
import socket
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from distprobe.format.atomic import locked
from distprobe.format.attempts import AttemptRecord, rank_path, read_attempts, write_attempt
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder, create_folder
from distprobe.format.remote.urls import as_url
from distprobe.lifecycle.latest import RUNS, make_latest, new_run_name, restore_latest
from distprobe.probe import torch_private
from distprobe.probe.launch import Launch, current_launch, in_process_group, restart_count
from distprobe.probe.output.uploading import open_spool

# The seconds to sleep before each try of the store. No try starts after `_STORE_PATIENCE` seconds.
STORE_PAUSES = (0.0, 0.1, 0.5)
_STORE_PATIENCE = 5.0
_JOB_VARIABLES = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
)
_unnamed_runs = itertools.count()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _job_key(key: str) -> str:
    return _digest(key, *map(os.environ.get, _JOB_VARIABLES))


def _store() -> "dist.Store | None":
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=30))
    return torch_private.default_store() if in_process_group() else None


def _agree(key: str, proposal: str, launch: Launch) -> str | None:
    """The first `proposal` that any rank made for `key`, or None if no store answers."""
    if launch.world_size == 1 and "TORCHELASTIC_USE_AGENT_STORE" not in os.environ:
        return proposal
    deadline = time.monotonic() + _STORE_PATIENCE
    for pause in STORE_PAUSES:
        time.sleep(pause)
        with suppress(RuntimeError, OSError, KeyError, ValueError):
            if (store := _store()) is None:
                return None
            return store.compare_set(f"distprobe/{key}", "", proposal).decode()
        if time.monotonic() > deadline:
            break
    return None


def _held_an_earlier_job(root: Path, launch: Launch) -> bool:
    return not restart_count() and any(root.glob(f"attempts/*/rank-{launch.rank:05d}.json"))


def _made(root: Path) -> Path:
    """Make a new run's folder. The one rank that succeeds points runs/latest to it."""
    with suppress(FileExistsError):
        root.mkdir(parents=True)
        make_latest(root)
    return root


def _unnamed_root(runs: Path, name: str | None, launch: Launch) -> Path:
    """The job's folder under `runs`."""
    key = f"folder/{next(_unnamed_runs)}"
    if name is not None:
        # Each node may have a `distprobe run` of its own, and so its own name.
        return _made(runs / (_agree(key, name, launch) or name))
    # A name ends in the job key, and then in a nonce unless its maker could not reach the store.
    job = _job_key(f"{key}/{launch.world_size}")[:6]
    agreed = _agree(key, new_run_name(job + uuid.uuid4().hex[:6]), launch)
    if agreed and (runs / agreed).exists():
        return runs / agreed
    runs.mkdir(parents=True, exist_ok=True)
    with locked(runs / job):
        newest = max(runs.glob(f"*-{job}" if agreed else f"*-{job}*"), default=None)
        if newest and launch.world_size > 1 and not _held_an_earlier_job(newest, launch):
            return newest
        return _made(runs / (agreed or new_run_name(job)))


def _shared_run_id(launch: Launch) -> str:
    """An id for nodes with no shared disk, which each make a folder. A requeue keeps it."""
    job = os.environ.get("SLURM_JOB_ID") or _agree("run", uuid.uuid4().hex, launch)
    return _digest(job or _job_key("run"), os.environ.get("SLURM_CLUSTER_NAME"))


def join_run(
    run_dir: str | os.PathLike[str] | None, runs: Path = RUNS, name: str | None = None
) -> RunFolder:
    """Open or make the job's run folder, and check that it can be written.

    With no `run_dir` it is a new one in `runs`, for which this rank may propose a `name`.
    """
    launch = current_launch()
    root = runs if run_dir is None else Path(run_dir)
    try:
        if run_dir is None:
            root = _unnamed_root(runs, name, launch)
        run_id = None if launch.one_node else _shared_run_id(launch)
        if run_dir is not None and (url := as_url(run_dir)):
            folder = open_spool(url, launch.rank, run_id)
        else:
            folder = create_folder(root, run_id)
        for part in (folder.attempts, folder.shards):
            part.mkdir(exist_ok=True)
            tempfile.NamedTemporaryFile(dir=part, prefix=".", suffix=".tmp").close()
    except OSError as error:
        reason = "it is a file" if root.is_file() else error.strerror
        raise ConfigError(
            f"cannot write to run_dir {root} on {socket.gethostname()}: {reason}; "
            "choose a folder that can be written"
        ) from None
    return folder


def withdraw_run(folder: RunFolder, world_size: int) -> None:
    """Undo `join_run(None)` for a job that was refused, unless the run already has rows."""
    if any(folder.shards.rglob("*.parquet")) or not restore_latest(folder.root):
        return
    names = {path.name for path in folder.root.iterdir() if not path.name.startswith(".")}
    # Other ranks may still be using the folder, and a script may have saved files of its own there.
    if world_size == 1 and names <= {"run.json", "attempts", "shards", "tokens"}:
        shutil.rmtree(folder.root, ignore_errors=True)


def _same_launch(one: str, other: str) -> bool:
    """Whether two tokens, each `JOB-NONCE` or only `JOB-`, can be those of one launch."""
    return bool(one and other) and (one.startswith(other) or other.startswith(one))


def join_attempt(folder: RunFolder, record: AttemptRecord, launch: Launch) -> int:
    """The number of this launch's attempt, which is recorded if this rank is the first."""
    # torchrun's restart count can differ between nodes. There, a rank knows of a restart by
    # finding its own record in the attempt.
    key = f"launch/{launch.world_size}/{restart_count() if launch.one_node else ''}"
    job = _job_key(key)[:12]
    token = _agree(key, f"{job}-{uuid.uuid4().hex}", launch) or f"{job}-"

    def is_ours(attempt: AttemptRecord | None) -> bool:
        if attempt is None or not _same_launch(attempt.launch, token):
            return False
        return not rank_path(folder, attempt.attempt, launch.rank).exists()

    earlier = read_attempts(folder)
    latest = next((each for each in reversed(earlier) if _same_launch(each.launch, token)), None)
    if latest is not None and is_ours(latest):
        return latest.attempt
    number = earlier[-1].attempt + 1 if earlier else 0 if launch.one_node else restart_count()
    while not is_ours(write_attempt(folder, replace(record, attempt=number, launch=token))):
        number += 1
    return number
