"""One rank's place in a run: its attempt, its record and its writer."""

import os
import socket
import sys
from datetime import datetime, timezone

from distprobe.format.attempts import AttemptRecord, RankRecord
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder
from distprobe.format.ranges import parse_ranges
from distprobe.format.remote.urls import url_of
from distprobe.format.version import library_versions
from distprobe.probe.errors import ErrorReporter, exception_texts
from distprobe.probe.launch import current_launch, slurm_facts
from distprobe.probe.output.aborting import before_abort
from distprobe.probe.output.copies import Budget
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.output.disk import DiskGuard
from distprobe.probe.output.ray_workers import save_between_tasks
from distprobe.probe.output.recorder import Recorder
from distprobe.probe.output.rendezvous import join_attempt, withdraw_run
from distprobe.probe.output.termination import before_termination
from distprobe.probe.output.uploading import Uploader
from distprobe.probe.output.writer import Writer
from distprobe.probe.settings import Settings

# torchrun sends SIGKILL 30 s after SIGTERM.
_TERMINATION_TIMEOUT = 10.0
_UPLOAD_TIMEOUT = 60.0


class RankOutput:
    """Joins the launch's attempt, and holds everything that this rank writes to it."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder = folder
        self._unnamed = settings.run_dir is None
        self.launch = current_launch()
        ranks = [str(selection.ranks) for selection in settings.selections] or "all"
        selected = parse_ranges(ranks, "ranks")
        attempt = AttemptRecord(
            attempt=0,
            world_size=self.launch.world_size,
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            command=list(map(str, sys.argv)),
            config=dict(settings.config),
            versions=library_versions("torch", "numpy", "numba", "pyarrow"),
            ranks=str(selected),
            flight_recorder=bool(settings.flight.steps),
            slurm=slurm_facts(),
        )
        try:
            number = join_attempt(folder, attempt, self.launch)
            self.record = RankRecord(number, self.launch.rank, socket.gethostname(), os.getpid())
            self.errors = ErrorReporter(self.record, settings.raise_errors)
            device = DeviceBudget(settings.device_budget, self.errors)
            budget = Budget(settings.tensors_budget, device, self.errors)
            self.recorder = Recorder(settings.stats, self.record, self.errors, budget)
            n_ranks = sum(rank in selected for rank in range(self.launch.world_size))
            disk = DiskGuard(folder, self.record, self.errors, settings.disk_budget, n_ranks or 1)
            self.writer = Writer(
                folder, self.record, self.recorder, self.errors, settings.flight, disk
            )
        except OSError as error:
            raise ConfigError(f"cannot write to run_dir {folder.root}: {error.strerror}") from None
        url = url_of(folder.root)
        self._uploader = Uploader(url, folder, self.record, self.errors) if url else None
        self._forget_signal = before_termination(self._terminated)
        self._forget_abort = self.errors.guarded("watch for an abort", before_abort)(self._aborted)
        self._forget_ray = save_between_tasks(self.writer, self.errors)

    def _finish_uploads(self, timeout: float) -> None:
        if self._uploader is not None:
            self._uploader.close(timeout)

    def _terminated(self) -> None:
        self.record.status = "terminated"
        self.writer.close(_TERMINATION_TIMEOUT)
        self._finish_uploads(_TERMINATION_TIMEOUT)

    def _aborted(self) -> None:
        self.record.aborted = True
        self.writer.flush(release=True)
        self._finish_uploads(_TERMINATION_TIMEOUT)

    def close(self, status: str, error: BaseException | None = None) -> bool:
        """Write everything out. Returns False if the disk did not answer in time.

        `error` is what ended a job that failed.
        """
        if error is not None:
            self.record.exception, self.record.exception_traceback = exception_texts(error)
        self.record.status = status
        answered = self.writer.close()
        self._finish_uploads(_UPLOAD_TIMEOUT)
        self._forget_signal()
        if self._forget_abort is not None:
            self._forget_abort()
        self._forget_ray()
        if lost := self.record.rows_dropped:
            self.errors.warn("dropped in all", f"{lost} rows were dropped in all")
        if answered and self._unnamed and isinstance(error, ConfigError):
            withdraw_run(self.folder, self.launch.world_size)
        return answered
