"""`distprobe run`: runs any command with its training processes probed, and then merges the run."""

import argparse
import os
import shutil
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from distprobe.cli.probe_request import add_config_flags, make_request, typed_keys
from distprobe.format.attempts import (
    AttemptRecord,
    RankRecord,
    read_attempts,
    read_ranks,
    write_attempt,
    write_rank,
)
from distprobe.format.errors import ConfigError, DistprobeError
from distprobe.format.folder import RunFolder, create_folder, open_folder
from distprobe.format.remote.store import reaching
from distprobe.format.remote.urls import as_url
from distprobe.lifecycle.child import exit_like, run_child
from distprobe.lifecycle.commands import (
    claim_closing,
    closing_commands,
    print_commands,
    run_command,
)
from distprobe.lifecycle.latest import make_latest, new_run_name
from distprobe.lifecycle.notes import read_notes
from distprobe.lifecycle.request import Request

_USAGE = "distprobe run [key=value ...] -- COMMAND ..."
_NO_TORCH = (
    "no Python process under the command imported torch with distprobe's variables set. A command "
    "that replaces PYTHONPATH, or runs python -I or -E, a container or ssh, drops them: put "
    "`distprobe run` inside it, or pass on what `distprobe env` prints"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument("keys", nargs="*", metavar="key=value", help="what to capture")
    add_config_flags(parser)


def _check_command(command: Sequence[str]) -> None:
    if not command:
        raise ConfigError(f"no command follows --; write {_USAGE}")
    if shutil.which(command[0]) is None:
        is_script = command[0].endswith(".py") or command[0] == "-m"
        hint = f"; for a script, write -- python {command[0]}" if is_script else ""
        raise ConfigError(f"{command[0]} is not a program that can be run{hint}")


def _last_attempt(root: Path) -> int:
    """The number of the newest attempt of the run at `root`, or -1 if there is none."""
    with suppress(DistprobeError, OSError):
        return max((each.attempt for each in read_attempts(open_folder(root))), default=-1)
    return -1


def _record_nothing_captured(
    root: Path, request: Request, command: Sequence[str], status: int
) -> None:
    """Leave an attempt with no rows, so that `diagnose` says why and does not read an older job."""
    assert request.notes
    folder = create_folder(root)
    folder.shards.mkdir(exist_ok=True)
    rank = RankRecord(_last_attempt(root) + 1, 0, socket.gethostname(), os.getpid(), "finished")
    if status:
        ended = f"signal {-status}" if status < 0 else f"exit status {status}"
        rank.status, rank.exception = "failed", f"{ended} from {command[0]}"
        for exception, traceback in read_notes(request.notes, "failed")[:1]:
            rank.exception, rank.exception_traceback = exception, traceback
        why = "nothing was captured: the command failed before it had called a model"
    else:
        # A launcher imports torch too, and ends after its workers.
        silent = read_notes(request.notes, "silent")
        why = silent[0][0] if silent else f"nothing was captured: {_NO_TORCH}"
        rank.warnings.append(why)
    rank.updated = time.time()
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    attempt = AttemptRecord(rank.attempt, 1, uuid.uuid4().hex, started, list(command))
    if write_attempt(folder, attempt) == attempt:
        write_rank(folder, rank)
    if request.keys["run_dir"] is None:
        make_latest(folder.root)
    print(f"distprobe: {why}", file=sys.stderr)


def _close(folder: RunFolder, finished: bool) -> None:
    """Merge a run whose job has finished, or say what to run next."""
    attempt = read_attempts(folder)[-1]
    ranks, here = read_ranks(folder, attempt.attempt), socket.gethostname()
    commands = closing_commands(folder, finished=finished, merge=True, msprobe_dump=None)
    # Under srun each node may have a `distprobe run` of its own, and the last to end merges.
    waiting = len(ranks) < attempt.world_size or any(
        rank.status == "running" and rank.host != here for rank in ranks
    )
    if not finished or (waiting and any(rank.rank == 0 and rank.host == here for rank in ranks)):
        print_commands(commands)
    elif not waiting and claim_closing(folder, [replace(r, status="finished") for r in ranks]):
        for command in commands:
            # The command's standard output is its own.
            run_command(command, stream=2)


def _run_into_url(url: str, request: Request, command: Sequence[str], merge: bool) -> int:
    """The ranks upload their own files, and the merge is left to a reader."""
    assert request.notes
    with reaching(url) as store:
        store.listing(recursive=False)
    status, stopped = run_child(command, {**os.environ, **request.variables()})
    if not read_notes(request.notes, "joined"):
        silent = read_notes(request.notes, "silent")
        if not (status or read_notes(request.notes, "refused")):
            why = silent[0][0] if silent else f"nothing was captured: {_NO_TORCH}"
            print(f"distprobe: {why}", file=sys.stderr)
    elif merge:
        print_commands([["diagnose" if status or stopped else "merge", url]])
    return status


def run(args: argparse.Namespace) -> int:
    command = args.after_dashes
    _check_command(command)
    request = make_request(typed_keys(args, args.keys), {"command": command})
    merge, lists_names = request.keys["merge"], request.keys["list_names"]
    with tempfile.TemporaryDirectory(prefix="distprobe-") as notes:
        # The merge is done here, once the ranks have given up their devices.
        keys = (
            request.keys | {"merge": False} | ({"run_dir": f"{notes}/run"} if lists_names else {})
        )
        request = replace(request, keys=keys, name=new_run_name(uuid.uuid4().hex[:6]), notes=notes)
        if url := as_url(request.keys["run_dir"] or ""):
            return exit_like(_run_into_url(url, request, command, merge is not False))
        proposed = Path(request.keys["run_dir"] or Path(request.runs, str(request.name)))
        before = _last_attempt(proposed)
        status, stopped = run_child(command, {**os.environ, **request.variables()})
        roots = {Path(path) for (path,) in read_notes(notes, "joined")}
        roots |= {proposed.resolve()} if _last_attempt(proposed) > before else set()
        try:
            if read_notes(notes, "refused") or lists_names:
                pass
            elif not roots:
                _record_nothing_captured(proposed, request, command, status)
            elif merge is not False:
                for root in sorted(roots):
                    _close(open_folder(root), status == 0 and not stopped)
        except (DistprobeError, OSError, KeyboardInterrupt) as error:
            print(f"distprobe: could not close the run: {error!s}", file=sys.stderr)
    return exit_like(status)
