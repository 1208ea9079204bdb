"""How ranks agree on the run folder and the attempt, without waiting for each other.

The first rank to propose a value to the launcher's store sets it for all. That gives the ranks a
launch token, and on disk they join the attempt that carries it.
"""

import hashlib
import itertools
import os
import socket
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from distprobe.format.atomic import atomic_path
from distprobe.format.attempts import AttemptRecord, rank_path, read_attempts, write_attempt
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder, create_folder
from distprobe.probe import torch_private
from distprobe.probe.launch import Launch, current_launch, in_process_group, restart_count

_unnamed_runs = itertools.count()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _store() -> "dist.Store | None":
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=30))
    return torch_private.default_store() if in_process_group() else None


def _agree(key: str, proposal: str, launch: Launch) -> str:
    """The first `proposal` that any rank of this job made for `key`."""
    if launch.world_size == 1 and "TORCHELASTIC_USE_AGENT_STORE" not in os.environ:
        return proposal
    with suppress(RuntimeError, KeyError, ValueError):
        if (store := _store()) is not None:
            return store.compare_set(f"distprobe/{key}", "", proposal).decode()
    # With no store yet, the ranks still share their launcher's environment.
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
    return f"job-{_digest(key, *map(os.environ.get, names))[:12]}"


def _point_latest_to(root: Path) -> None:
    latest = root.parent / "latest"
    if latest.is_symlink() or not latest.exists():
        with suppress(OSError), atomic_path(latest) as temporary:
            temporary.symlink_to(root.name, target_is_directory=True)


def join_run(run_dir: str | os.PathLike[str] | None) -> RunFolder:
    """Open or make the job's run folder, and check that it can be written."""
    launch = current_launch()
    if run_dir is None:
        proposal = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        root = Path("runs", _agree(f"folder/{next(_unnamed_runs)}", proposal, launch))
    else:
        root = Path(run_dir)
    run_id = None
    if not launch.one_node:
        # Nodes with no shared disk each make a folder, and a requeue may bring in a new node.
        job = os.environ.get("SLURM_JOB_ID") or _agree("run", uuid.uuid4().hex, launch)
        run_id = _digest(job, os.environ.get("SLURM_CLUSTER_NAME"))
    try:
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
    if run_dir is None:
        _point_latest_to(folder.root)
    return folder


def join_attempt(folder: RunFolder, record: AttemptRecord, launch: Launch) -> int:
    """The number of this launch's attempt, which is recorded if this rank is the first."""
    # torchrun's restart count can differ between nodes. There, a rank knows of a restart by
    # finding its own record in the attempt.
    key = f"launch/{launch.world_size}/{restart_count() if launch.one_node else ''}"
    token = _agree(key, uuid.uuid4().hex, launch)

    def is_ours(attempt: AttemptRecord | None) -> bool:
        if attempt is None or attempt.launch != token:
            return False
        return not rank_path(folder, attempt.attempt, launch.rank).exists()

    earlier = read_attempts(folder)
    latest = next((attempt for attempt in reversed(earlier) if attempt.launch == token), None)
    if latest is not None and is_ours(latest):
        return latest.attempt
    number = earlier[-1].attempt + 1 if earlier else 0 if launch.one_node else restart_count()
    while not is_ours(write_attempt(folder, replace(record, attempt=number, launch=token))):
        number += 1
    return number
