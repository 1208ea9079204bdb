"""One rank's place in a run: its attempt, its record, its writer, and the merge at the end."""

import os
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from distprobe.format.attempts import AttemptRecord, RankRecord, read_ranks
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder
from distprobe.format.libraries import library_versions
from distprobe.format.ranges import parse_ranges
from distprobe.probe.copies import Budget
from distprobe.probe.faults import Faults
from distprobe.probe.launch import current_launch, slurm_facts
from distprobe.probe.recorder import Recorder
from distprobe.probe.rendezvous import join_attempt
from distprobe.probe.settings import Settings
from distprobe.probe.termination import before_termination
from distprobe.probe.writer import Writer

# torchrun sends SIGKILL 30 s after SIGTERM.
_TERMINATION_TIMEOUT = 10.0


def _run_command(arguments: list[str], stream: int) -> None:
    """Run `distprobe` in a process of its own: DuckDB's threads and memory stay out of the job."""
    sys.stdout.flush()
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "distprobe", *arguments]
    subprocess.run(command, stdout=stream, env=environment, check=False)


class Output:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder = folder
        self.launch = current_launch()
        self._merge = settings.merge
        self._msprobe = settings.msprobe
        ranks = [str(selection.ranks) for selection in settings.selections] or "all"
        attempt = AttemptRecord(
            attempt=0,
            world_size=self.launch.world_size,
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            command=sys.argv,
            config=dict(settings.config),
            versions=library_versions("torch", "numpy", "numba", "pyarrow"),
            ranks=str(parse_ranges(ranks, "ranks")),
            flight_recorder=bool(settings.flight.steps),
            slurm=slurm_facts(),
        )
        try:
            number = join_attempt(folder, attempt, self.launch)
            self.record = RankRecord(number, self.launch.rank, socket.gethostname(), os.getpid())
            self.faults = Faults(self.record, settings.raise_errors)
            budget = Budget(settings.tensors_budget, self.faults)
            self.recorder = Recorder(settings.stats, self.record, self.faults, budget)
            self.writer = Writer(folder, self.record, self.recorder, self.faults, settings.flight)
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

    def shown_path(self) -> str:
        """The run's folder as one would type it here."""
        with suppress(ValueError, OSError):
            relative = str(self.folder.root.relative_to(Path.cwd()))
            return f"./{relative}" if relative.startswith("-") else relative
        return str(self.folder.root)

    def merge_if_last(self, stream: int) -> None:
        """Merge if every other rank is done, printing to the file descriptor `stream`."""
        run = self.shown_path()
        commands = [] if self._merge is False else [["merge", run]]
        if self._msprobe is not None:
            dump_path = str(self._msprobe.dump_path)
            commands.append(["export", run, "--format", "msprobe", "--output", dump_path])
        if self.record.status != "finished":
            commands[:1] = [["diagnose", run]] if self._merge is not False else commands[:1]
        elif commands and (self._merge or self._on_one_node()):
            for command in commands if self._is_last() else ():
                _run_command(command, stream)
            return
        elif self.launch.rank != 0:
            return
        for command in commands:
            print(f"distprobe: next, run: distprobe {shlex.join(command)}", file=sys.stderr)

    def _is_last(self) -> bool:
        ranks = read_ranks(self.folder, self.record.attempt)
        if not ranks or any(rank.status == "running" for rank in ranks):
            return False
        try:
            # Ranks that finish together all find the others done. One of them gets this file.
            (self.folder.attempt(self.record.attempt) / f".merged-{len(ranks)}").touch(
                exist_ok=False
            )
        except OSError:
            return False
        return True

    def _on_one_node(self) -> bool:
        if self.launch.one_node is not None:
            return self.launch.one_node
        hosts = [rank.host for rank in read_ranks(self.folder, self.record.attempt)]
        return hosts == [self.record.host] * self.launch.world_size
