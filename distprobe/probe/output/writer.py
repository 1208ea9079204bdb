"""The background thread that turns rows into Parquet shards, and keeps the rank's record."""

import threading
import time
import uuid
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distprobe.format.atomic import atomic_path
from distprobe.format.attempts import RankRecord, write_rank
from distprobe.format.folder import RunFolder
from distprobe.format.schema import SHARDS, parquet_options
from distprobe.format.version import footer
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output.copies import write_tensors
from distprobe.probe.output.flight import FlightRecorder
from distprobe.probe.output.recorder import Recorder
from distprobe.probe.output.rows import Batch, Finished, finish
from distprobe.probe.settings import FlightOptions

# A file is closed after a tenth of the job's age, within these limits, or at this many rows.
FIRST_INTERVAL, LAST_INTERVAL = 10.0, 60.0
FILE_ROWS = 50_000
FILES_PER_FOLDER = 1000
# How long the end of the job waits for a disk that does not answer.
CLOSE_TIMEOUT = 30.0
_TICK = 1.0
# How long the last flush waits for a device.
_LAST_PATIENCE = 5.0
# With so many rows waiting, the writer converts them without delay.
_BUSY_ROWS = 10_000
_PARQUET = parquet_options(SHARDS)


class Writer:
    """Owns all of a rank's file access once the job runs, so a slow disk delays no step."""

    def __init__(
        self,
        folder: RunFolder,
        record: RankRecord,
        recorder: Recorder,
        errors: ErrorReporter,
        flight: FlightOptions,
    ) -> None:
        self._folder = folder
        self._record = record
        self._recorder = recorder
        self._errors = errors
        self._flight = FlightRecorder(flight) if flight.steps else None
        self._release_wanted = False
        self._tables: list[pa.Table] = []
        self._n_files = 0
        self._non_finite: set[tuple[str, str]] = set()
        self._started = self._flushed = time.monotonic()
        self._alerted = float("-inf")
        self._wake = threading.Event()
        self._flush_wanted = False
        self._stopping = False
        # Other file access, done on every tick. It returns whether it needs the next one sooner.
        self.chore: Callable[[], bool] = lambda: False
        self._tick = _TICK
        self._thread = threading.Thread(target=self._run, name="distprobe-writer", daemon=True)
        self._write_record()
        self._thread.start()

    def step_ended(self) -> None:
        self._recorder.seal()
        if self._flight or self._recorder.n_rows >= _BUSY_ROWS:
            self._wake.set()

    def flush_soon(self, release: bool = False) -> None:
        """Write without waiting for the interval. `release`: what the flight recorder holds too."""
        self._release_wanted |= release
        self._flush_wanted = True
        self._wake.set()

    def close(self, timeout: float | None = None) -> bool:
        """Write what is left. Returns whether that was done in time."""
        timeout = CLOSE_TIMEOUT if timeout is None else timeout
        self._stopping = True
        self._wake.set()
        self._thread.join(timeout)
        if self._thread.is_alive():
            self._errors.warn("stuck", f"{self._folder.root} did not answer in {timeout:g} s")
            lost = self._recorder.n_rows + sum(map(len, self._tables))
            self._recorder.drop(lost, "the job ended before they could be written")
        return not self._thread.is_alive()

    def _run(self) -> None:
        stopping = False
        while not stopping:
            self._wake.wait(self._tick)
            self._wake.clear()
            stopping, wanted, self._flush_wanted = self._stopping, self._flush_wanted, False
            now = time.monotonic()
            interval = min(max((now - self._started) / 10, FIRST_INTERVAL), LAST_INTERVAL)
            due = stopping or wanted or now - self._flushed >= interval - _TICK
            if self._collect(seal=due) and now - self._alerted >= interval:
                due, self._alerted = True, now
            if due or sum(map(len, self._tables)) >= FILE_ROWS:
                self._write_shard()
            self._attempt("answer distprobe steer", self._do_chore)
            if stopping and self._recorder.n_rows:
                self._recorder.drop(
                    self._recorder.n_rows, "the job ended before they could be read"
                )
            if due:
                self._flushed = now
                self._attempt("write the rank's record", self._write_record)

    def _attempt(self, doing: str, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            self._errors.report_later(doing, error)
            return False
        return True

    def _do_chore(self) -> None:
        self._tick = _TICK / 20 if self.chore() else _TICK

    def _collect(self, seal: bool) -> bool:
        """Take the recorder's rows. Returns whether they show a breakage that is new."""
        known, alarms = len(self._non_finite), []
        # A job that dies is a breakage too.
        release = self._release_wanted or self._record.status in ("failed", "terminated")
        self._release_wanted = False
        patience = _LAST_PATIENCE if self._stopping else _TICK if seal else 0.0
        # Converting costs about as much for one step as for many, so rows gather until it pays.
        least = 0 if seal or release or self._flight else _BUSY_ROWS

        def collect() -> None:
            for rows in self._convert(self._recorder.take(seal or release, patience, least)):
                if self._flight is None:
                    self._accept([rows])
                    continue
                for part in rows.by_step():
                    passed, broke = self._flight.admit(part)
                    self._accept(passed)
                    alarms.append(broke)

        self._attempt("fetch rows from the device", collect)
        if self._flight and release:
            self._accept(self._flight.release())
        return any(alarms) or len(self._non_finite) > known

    def _convert(self, batches: list[Batch]) -> list[Finished]:
        try:
            return [finish(batches, self._record)] if batches else []
        except Exception as error:
            if len(batches) > 1:
                # One odd row must not cost the other steps theirs.
                return [rows for batch in batches for rows in self._convert([batch])]
            self._recorder.drop(len(batches[0].rows), "they could not be converted")
            self._errors.report_later("convert rows", error)
            return []

    def _accept(self, finished: list[Finished]) -> None:
        for table in (rows.table for rows in finished if len(rows.table)):
            self._tables.append(table)
            counts = pc.add(table["n_nan"], table["n_inf"])
            if pc.max(counts).as_py():
                bad = table.select(["kind", "name"]).filter(pc.greater(counts, 0))
                self._non_finite.update(zip(*bad.to_pydict().values(), strict=True))

        def write() -> None:
            self._recorder.budget.written += write_tensors(self._folder, tensors)

        if tensors := [piece for rows in finished for piece in rows.tensors]:
            self._attempt("write whole tensors", write)

    def _write_shard(self) -> None:
        if not self._tables:
            return
        record = self._record
        table = pa.concat_tables(self._tables).replace_schema_metadata(footer(self._folder.run_id))
        group = f"{self._n_files // FILES_PER_FOLDER:03d}"
        name = (
            f"a{record.attempt}-r{record.rank}-{self._n_files:06d}-{uuid.uuid4().hex[:8]}.parquet"
        )
        path = self._folder.rank_shards(record.attempt, record.rank) / group / name

        def write() -> None:
            # A run that was deleted or unmounted is not made again without its run.json.
            self._folder.shards.stat()
            path.parent.mkdir(parents=True, exist_ok=True)
            # In memory first: each small write to a Python file would take the GIL from the job.
            pq.write_table(table.combine_chunks(), encoded := pa.BufferOutputStream(), **_PARQUET)
            with atomic_path(path) as temporary:
                temporary.write_bytes(encoded.getvalue())

        if self._attempt("write a shard", write):
            self._n_files += 1
            record.rows_written += len(table)
        else:
            self._recorder.drop(len(table), f"{self._folder.shards} cannot be written")
        self._tables = []

    def _write_record(self) -> None:
        self._record.updated = time.time()
        write_rank(self._folder, self._record)
