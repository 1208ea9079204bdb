"""What the last rank to close does: it merges a small run, and leaves a large one for later.

`close()` can come in the middle of a script, with the other ranks waiting at its next barrier, so
it takes on only what needs a few seconds.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from distprobe.format.attempts import RankRecord, read_ranks
from distprobe.format.remote.urls import url_of
from distprobe.lifecycle.commands import (
    claim_closing,
    closing_commands,
    print_commands,
    run_command,
)
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.settings import Settings

# The largest run that `close()` merges, and the most bytes of checkpoints that it checks.
MAX_ROWS = 100_000
MAX_FILES = 500
MAX_BYTES = 32_000_000
MAX_CHECKPOINT_BYTES = 200_000_000
# On a slow disk even that may take long, so the merge is stopped after this many seconds.
TIMEOUT = 20.0


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, _, names in os.walk(path):
        yield from (Path(folder, name) for name in names)


def _within(paths: Iterable[Path], max_bytes: int) -> bool:
    """Whether the files at or under `paths` are few and small. The listing stops at the limit."""
    size = 0
    for count, file in enumerate(file for path in paths for file in _files(path)):
        size += file.stat().st_size if file.exists() else 0
        if count >= MAX_FILES or size > max_bytes:
            return False
    return True


def _is_small(output: RankOutput, ranks: Sequence[RankRecord]) -> bool:
    folder = output.folder
    few_rows = sum(rank.rows_written for rank in ranks) <= MAX_ROWS
    return few_rows and _within([folder.shards, folder.summary], MAX_BYTES)


def _run_what_is_quick(
    output: RankOutput, ranks: Sequence[RankRecord], commands: list[list[str]], stream: int
) -> list[list[str]]:
    """Run the commands as far as a few seconds allow, and return those that are left."""
    if not _is_small(output, ranks):
        return commands
    saved = [output.folder.root / label for label in output.writer.checkpoints]
    left, deadline = [], time.monotonic() + TIMEOUT
    for command in commands:
        quick = command
        if command[0] == "merge" and not _within(saved, MAX_CHECKPOINT_BYTES):
            quick = [*command, "--no-checkpoints"]
        elif command[0] == "export" and not _within([output.folder.tensors], MAX_CHECKPOINT_BYTES):
            left.append(command)
            continue
        if not run_command(quick, stream, deadline - time.monotonic()) or quick != command:
            left.append(command)
    return left


def _run_all(commands: list[list[str]], stream: int, pid: int) -> None:
    # A forked child inherits the exit handlers.
    if os.getpid() == pid:
        for command in commands:
            run_command(command, stream)


def merge_if_last(output: RankOutput, settings: Settings, stream: int) -> None:
    """Merge if every other rank has ended, printing to the file descriptor `stream`."""
    launch, record = output.launch, output.record
    finished = record.status == "finished"
    dump = settings.msprobe.dump_path if settings.msprobe else None
    commands = closing_commands(
        output.folder, finished=finished, merge=settings.merge is not False, msprobe_dump=dump
    )
    if not commands:
        return
    if url_of(output.folder.root):
        # The shards have left this node, and the job should not wait for them to be fetched.
        if launch.rank == 0:
            print_commands(commands)
        return
    ranks: list[RankRecord] = []
    if finished and (settings.merge or launch.one_node is not False):
        ranks = read_ranks(output.folder, record.attempt)
    on_one_node = launch.one_node or [r.host for r in ranks] == [record.host] * launch.world_size
    if not finished or not (settings.merge or on_one_node):
        if not finished or launch.rank == 0:
            print_commands(commands)
    elif claim_closing(output.folder, ranks):
        left = _run_what_is_quick(output, ranks, commands, stream)
        if not settings.merge:
            print_commands(left, "this run is too large to finish inside the job; ")
        elif not threading.main_thread().is_alive():
            # Python is already exiting, and would not call a new exit handler.
            _run_all(left, stream, os.getpid())
        elif left:
            atexit.register(_run_all, left, stream, os.getpid())
