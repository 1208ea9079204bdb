"""One rank's place in a run: its attempt, its record, its writer, and the merge at the end."""

import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from shlex import quote

from distprobe.format.attempts import AttemptRecord, RankRecord, read_ranks
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder
from distprobe.format.ranges import parse_ranges
from distprobe.probe.faults import Faults
from distprobe.probe.launch import current_launch, slurm_facts
from distprobe.probe.recorder import Recorder
from distprobe.probe.rendezvous import join_attempt
from distprobe.probe.settings import Settings
from distprobe.probe.termination import before_termination
from distprobe.probe.writer import Writer

# torchrun sends SIGKILL 30 s after SIGTERM.
_TERMINATION_TIMEOUT = 10.0


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("distprobe", "torch", "numpy", "numba", "pyarrow"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


class Output:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder = folder
        self.launch = current_launch()
        self._merge = settings.merge
        ranks = [str(selection.ranks) for selection in settings.selections] or "all"
        attempt = AttemptRecord(
            attempt=0,
            world_size=self.launch.world_size,
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            command=sys.argv,
            config=dict(settings.config),
            versions=_versions(),
            ranks=str(parse_ranges(ranks, "ranks")),
            slurm=slurm_facts(),
        )
        try:
            number = join_attempt(folder, attempt, self.launch)
            self.record = RankRecord(number, self.launch.rank, socket.gethostname(), os.getpid())
            self.faults = Faults(self.record, settings.raise_errors)
            self.recorder = Recorder(settings.stats, self.record, self.faults)
            self.writer = Writer(folder, self.record, self.recorder, self.faults)
        except OSError as error:
            raise ConfigError(f"cannot write to run_dir {folder.root}: {error.strerror}") from None
        self._forget_signal = before_termination(self._terminated)

    def _terminated(self) -> None:
        self.record.status = "terminated"
        self.writer.close(_TERMINATION_TIMEOUT)

    def close(self, status: str) -> bool:
        """Write everything out. Returns whether the disk answered."""
        self.record.status = status
        answered = self.writer.close()
        self._forget_signal()
        if lost := self.record.rows_dropped:
            self.faults.warn("dropped in all", f"{lost} rows were dropped in all")
        return answered

    def merge_if_last(self, stream: int) -> None:
        """Merge if every other rank is done, printing to the file descriptor `stream`."""
        shown = self.folder.root
        with suppress(ValueError, OSError):
            shown = shown.relative_to(Path.cwd())
        if self._merge is False:
            return
        if self.record.status != "finished" or not (self._merge or self._on_one_node()):
            if self.launch.rank == 0 or self.record.status != "finished":
                command = "merge" if self.record.status == "finished" else "diagnose"
                print(
                    f"distprobe: next, run: distprobe {command} {quote(str(shown))}",
                    file=sys.stderr,
                )
            return
        ranks = read_ranks(self.folder, self.record.attempt)
        if not ranks or any(rank.status == "running" for rank in ranks):
            return
        try:
            # Ranks that finish together all find the others done. One of them gets this file.
            (self.folder.attempt(self.record.attempt) / f".merged-{len(ranks)}").touch(
                exist_ok=False
            )
        except OSError:
            return
        sys.stdout.flush()
        # In a process of its own: DuckDB's threads and memory stay out of the job.
        package = str(Path(__file__).parents[2])
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package]))
        command = [sys.executable, "-m", "distprobe", "merge", "--", str(shown)]
        subprocess.run(command, stdout=stream, env={**os.environ, "PYTHONPATH": paths}, check=False)

    def _on_one_node(self) -> bool:
        if self.launch.one_node is not None:
            return self.launch.one_node
        hosts = [rank.host for rank in read_ranks(self.folder, self.record.attempt)]
        return hosts == [self.record.host] * self.launch.world_size
