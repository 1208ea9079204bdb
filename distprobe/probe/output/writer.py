"""The background thread that turns rows into Parquet shards, and keeps the rank's record."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distprobe.format.atomic import atomic_path
from distprobe.format.attempts import RankRecord, write_rank
from distprobe.format.folder import RunFolder
from distprobe.format.schema import SHARDS, parquet_options
from distprobe.format.version import footer
from distprobe.probe.errors import ErrorReporter, exception_texts
from distprobe.probe.output.announcing import FirstNonFinite
from distprobe.probe.output.copies import write_tensors
from distprobe.probe.output.disk import DiskGuard
from distprobe.probe.output.events import BEFORE, Events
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
# The seconds to sleep before each further try of a write that raised an OSError.
RETRY_PAUSES = (0.05, 0.5)
_TICK = 1.0
# How long the last flush waits for rows that are still on the GPU.
_LAST_PATIENCE = 5.0
# With so many rows waiting, the writer converts them without delay.
_BUSY_ROWS = 2_500
# Arrow's own allocator would add tens of MB to the job's peak memory.
_PARQUET = parquet_options(SHARDS) | {"memory_pool": pa.system_memory_pool()}


def _retried(write: Callable[[], None]) -> None:
    """Call `write`, and again after a pause if it fails: network file systems have brief faults."""
    for pause in RETRY_PAUSES:
        with suppress(OSError):
            return write()
        time.sleep(pause)
    return write()


class Writer:
    """Owns all of a rank's file access once the job runs, so a slow disk delays no step."""

    def __init__(
        self,
        folder: RunFolder,
        record: RankRecord,
        recorder: Recorder,
        errors: ErrorReporter,
        flight: FlightOptions,
        disk: DiskGuard | None = None,
    ) -> None:
        self._folder = folder
        self._record = record
        self._recorder = recorder
        self._errors = errors
        self._flight = FlightRecorder(flight) if flight.steps else None
        self._when_thinned = replace(flight, steps=BEFORE)
        self._disk = disk or DiskGuard(folder, record, errors, budget=None, n_ranks=1)
        self._events = Events(errors)
        self._first_non_finite = FirstNonFinite(folder, record)
        self._release_wanted = False
        self._tables: list[pa.Table] = []
        self._n_files = 0
        self._file_id = uuid.uuid4().hex[:8]
        # The checkpoints that have `saved_param` rows, as the run names them.
        self.checkpoints: set[str] = set()
        self._non_finite: set[tuple[str, str]] = set()
        self._started = self._flushed = time.monotonic()
        self._watched = 0
        self._alerted = float("-inf")
        self._wake = threading.Event()
        self._flush_wanted = False
        self._stopping = False
        # While the job is paused, the fields that the record on disk has in place of its own.
        self._ending: dict[str, Any] | None = None
        self._saved = threading.Event()
        self._saved.set()
        # Called on every tick, for other file access. It returns True to have the next tick sooner.
        self.chore: Callable[[], bool] = lambda: False
        self._tick = _TICK
        self._thread = threading.Thread(target=self._run, name="distprobe-writer", daemon=True)
        _retried(self._write_record)
        if record.attempt:
            self._thin_if_due()
        self._thread.start()

    def step_ended(self) -> None:
        """Take note of the step's rows, and wake the thread if they cannot wait."""
        self._recorder.seal()
        self._ending = None
        if self._flight or self._recorder.n_rows + self._recorder.n_sampled >= _BUSY_ROWS:
            self._wake.set()

    def flush_soon(self, release: bool = False) -> None:
        """Write without waiting for the interval. With `release`, empty the flight recorder too."""
        self._release_wanted |= release
        self._flush_wanted = True
        self._wake.set()

    @property
    def paused(self) -> bool:
        """Whether `pause` was called, and no step has ended since."""
        return self._ending is not None

    def pause(self, error: BaseException | None) -> None:
        """Write all rows now, and record the rank as ended until another step ends.

        This is for a process that may be killed at any time from now on, with its work done.
        """
        ending = {"status": "finished" if error is None else "failed"}
        if error is not None:
            ending["exception"], ending["exception_traceback"] = exception_texts(error)
        self._ending = ending
        self.flush()

    def flush(self, release: bool = False) -> None:
        """`flush_soon`, and wait some seconds for the rows and the record to be written."""
        self._release_wanted |= release
        self._saved = saved = threading.Event()
        self._wake.set()
        saved.wait(_LAST_PATIENCE)

    def close(self, timeout: float | None = None) -> bool:
        """Write what is left. Returns whether that was done in time."""
        timeout = CLOSE_TIMEOUT if timeout is None else timeout
        self._stopping = True
        self._wake.set()
        self._thread.join(timeout)
        if self._thread.is_alive():
            self._errors.warn("stuck", f"{self._folder.root} did not answer in {timeout:g} s")
            self._drop_unwritten()
        return not self._thread.is_alive()

    def _drop_unwritten(self) -> None:
        if lost := self._recorder.n_rows + sum(map(len, self._tables)):
            self._recorder.drop(lost, "the job ended before they could be computed and written")

    def _run(self) -> None:
        while not self._stopping:
            self._wake.wait(self._tick)
            self._wake.clear()
            if not self._stopping:
                self._attempt("write rows", self._write_if_due)
        # Each part stands alone, so that the record says how the job ended whatever else fails.
        self._attempt("write rows", lambda: self._collect(seal=True))
        self._attempt("write rows", lambda: self._write_shard(last=True))
        self._attempt("report a NaN", lambda: self._first_non_finite.say(last=True))
        self._attempt("answer distprobe steer", self._do_chore)
        self._drop_unwritten()
        self._attempt("write the rank's record", lambda: _retried(self._write_record))

    def _write_if_due(self) -> None:
        saved, wanted, self._flush_wanted = self._saved, self._flush_wanted, False
        wanted = wanted or not saved.is_set()
        now = time.monotonic()
        interval = min(max((now - self._started) / 10, FIRST_INTERVAL), LAST_INTERVAL)
        if FIRST_INTERVAL - _TICK <= now - self._flushed < interval - _TICK and self._is_watched():
            interval = FIRST_INTERVAL
        due = wanted or now - self._flushed >= interval - _TICK
        if self._collect(seal=due) and now - self._alerted >= interval:
            due, self._alerted = True, now
        if due or sum(map(len, self._tables)) >= FILE_ROWS:
            self._write_shard(last=False)
        self._first_non_finite.say(last=False)
        self._attempt("answer distprobe steer", self._do_chore)
        if due:
            self._flushed = now
            self._attempt("write the rank's record", lambda: _retried(self._write_record))
        saved.set()

    def _is_watched(self) -> bool:
        """Whether `watch` has looked since this last asked. The pulse writes its events at once."""
        with suppress(OSError):
            if "pulse" not in self._record.plan:
                before, self._watched = self._watched, self._folder.watched.stat().st_mtime_ns
                return self._watched != before
        return False

    def _attempt(self, doing: str, action: Callable[[], object]) -> bool:
        """Call `action`, and report whatever it raises, since nothing may end this thread."""
        try:
            action()
        except BaseException as error:
            self._errors.report_later(doing, error)
            return False
        return True

    def _do_chore(self) -> None:
        self._tick = _TICK / 20 if self.chore() else _TICK

    def _collect(self, seal: bool) -> bool:
        """Take the recorder's rows. Returns whether they hold a new NaN, Inf or spike."""
        known = len(self._non_finite)
        alarms: list[bool] = []
        # When a job dies, the steps that the flight recorder holds are the ones of interest.
        release = self._release_wanted or self._record.status in ("failed", "terminated")
        self._release_wanted = False
        patience = _LAST_PATIENCE if self._stopping else _TICK if seal else 0.0
        # Converting costs about as much for one step as for many, so rows gather until it pays.
        least = 0 if seal or release or self._flight else _BUSY_ROWS

        def collect() -> None:
            left = max(deadline - time.monotonic(), 0)
            for rows in self._convert(self._recorder.take(seal or release, left, least)):
                if self._flight is None:
                    self._accept([rows])
                    continue
                for part in rows.by_step():
                    passed, broke = self._flight.admit(part)
                    self._accept(passed)
                    alarms.append(broke)

        def follow_pulse() -> None:
            batches = []
            for sample in self._recorder.take_samples(max(deadline - time.monotonic(), 0)):
                passed, event = self._events.admit(sample)
                batches += passed
                alarms.append(event)
            self._accept(self._convert(batches + (self._events.release() if release else [])))
            if seal or release or any(alarms) or self._events.n_rows >= _BUSY_ROWS:
                self._accept(self._convert(self._events.take_pulse()))

        deadline = time.monotonic() + patience
        self._attempt("follow the pulse", follow_pulse)
        if any(alarms):
            # The loss and the other rows of those steps go into the same file.
            least = 0
        self._attempt("fetch rows from the device", collect)
        # A NaN in a loss that has just come must not be told of before the output that made it.
        self._attempt("follow the pulse", follow_pulse)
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
        tables = [rows.table for rows in finished if len(rows.table)]
        self._tables += tables
        for table in tables:
            saved = table["slot"].filter(pc.equal(table["kind"], "saved_param"))
            self.checkpoints.update(saved.unique().to_pylist())
            self._first_non_finite.look_at(table)
            counts = pc.add(table["n_nan"], table["n_inf"])
            if pc.max(counts).as_py():
                bad = table.select(["kind", "name"]).filter(pc.greater(counts, 0))
                self._non_finite.update(zip(*bad.to_pydict().values(), strict=True))

        def write() -> None:
            self._recorder.budget.written += write_tensors(self._folder, tensors)

        tensors = [piece for rows in finished for piece in rows.tensors]
        if tensors and self._disk.has_room(sum(tensor.nbytes for _, tensor in tensors)):
            self._attempt("write whole tensors", lambda: _retried(write))

    def _write_shard(self, last: bool) -> None:
        """Write the converted rows as one file. If that fails, they wait for the next flush."""
        if not self._tables:
            return
        record, n_rows = self._record, sum(map(len, self._tables))
        # Every try has the same name, so a rename that only seemed to fail doubles no row.
        name = f"a{record.attempt}-r{record.rank}-{self._n_files:06d}-{self._file_id}.parquet"
        group = f"{self._n_files // FILES_PER_FOLDER:03d}"
        path = self._folder.rank_shards(record.attempt, record.rank) / group / name

        def write() -> None:
            # A run that was deleted or unmounted is not made again without its run.json.
            self._folder.shards.stat()
            table = pa.concat_tables(self._tables)
            table = table.replace_schema_metadata(footer(self._folder.run_id))
            # In memory first: each small write to a Python file would take the GIL from the job.
            pq.write_table(table, stream := pa.BufferOutputStream(), **_PARQUET)
            if not self._disk.has_room((encoded := stream.getvalue()).size):
                self._recorder.drop(n_rows, None)
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as temporary:
                temporary.write_bytes(encoded)
            self._n_files += 1
            record.rows_written += n_rows
            self._disk.wrote(encoded.size)

        if self._attempt("write a shard", lambda: _retried(write)):
            self._thin_if_due()
        elif last or n_rows >= FILE_ROWS:
            self._recorder.drop(n_rows, f"{self._folder.shards} cannot be written")
        else:
            return
        self._tables, self._file_id = [], uuid.uuid4().hex[:8]

    def _thin_if_due(self) -> None:
        """Past the disk budget, the rows of tensors go through a flight recorder."""
        if self._flight is None and not self._stopping and self._disk.must_thin():
            self._flight = FlightRecorder(self._when_thinned)
            self._record.thinned_from = self._record.last_step or 0

    def _write_record(self) -> None:
        self._record.updated = time.time()
        ending = self._ending if self._record.status == "running" else None
        write_rank(self._folder, replace(self._record, **ending or {}))
