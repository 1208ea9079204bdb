"""TensorBoard's event files: the `tensorboard` export, and the stream of `distprobe watch`."""

import math
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

from distprobe.analysis.curves import MOST_STEPS, Point, global_norms, step_times, thin
from distprobe.analysis.database import read_sql
from distprobe.analysis.diagnose import Finding
from distprobe.analysis.export.places import check_outside_data
from distprobe.analysis.reader import Reader
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder

try:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError as error:
    raise ConfigError(
        f"event files need the tensorboard package ({error}); run: pip install tensorboard"
    ) from None

_SCALARS = ("rms", "abs_max", "l2", "mean", "non_finite")
_BATCH_ROWS = 50_000
_FLOAT32_MAX = 3.4028234663852886e38


def _add_scalar(event: Event, tag: str, value: float | None) -> None:
    if value is not None:
        fitted = math.copysign(math.inf, value) if abs(value) > _FLOAT32_MAX else value
        event.summary.value.add(tag=tag, simple_value=fitted)


def _add_histogram(event: Event, tag: str, exponents: list[int], counts: list[int]) -> None:
    """The run has counts by power of two and no signs, so the axis is log2 of the magnitude."""
    low, high = exponents[0], exponents[-1] + 1
    bins = dict(zip(exponents, counts, strict=True))
    histogram = event.summary.value.add(tag=tag).histo
    histogram.min, histogram.max, histogram.num = low, high, sum(counts)
    histogram.sum = sum((exponent + 0.5) * n for exponent, n in bins.items())
    histogram.sum_squares = sum((exponent + 0.5) ** 2 * n for exponent, n in bins.items())
    histogram.bucket_limit.extend(range(low + 1, high + 1))
    histogram.bucket.extend(bins.get(exponent, 0) for exponent in range(low, high))


def _add_row(event: Event, row: dict[str, Any]) -> None:
    kind, label = row["kind"], row["label"]
    if kind == "logged":
        _add_scalar(event, f"logged/{label}", row["mean"])
        if row["global_shape"] in ([], [1]):
            return
    # The gradients' pulse is scaled to give the exact norm, which makes its other sizes too small.
    is_scaled = kind == "pulse" and row["name"].endswith("grad")
    for statistic in ("l2", "non_finite") if is_scaled else _SCALARS:
        _add_scalar(event, f"{kind}.{statistic}/{label}", row[statistic])
    if row["hist_exp"]:
        _add_histogram(event, f"{kind}.log2_abs/{label}", row["hist_exp"], row["hist_count"])


def _rows(run: Reader) -> Iterator[dict[str, Any]]:
    """The rows in order of step, a bounded number in memory at a time."""
    batches = run.sql(
        "SELECT min(step) AS first, max(step) AS last FROM ("
        f" SELECT step, sum(count(*)) OVER (ORDER BY step) // {_BATCH_ROWS} AS batch"
        " FROM latest SEMI JOIN drawn USING (kind, step) GROUP BY step)"
        " GROUP BY batch ORDER BY batch"
    )
    for steps in batches.to_pylist():
        yield from run.sql(read_sql("export/events"), steps).to_pylist()


def _file_version(start: float) -> bytes:
    return bytes(Event(wall_time=start, file_version="brain.Event:2").SerializeToString())


def write(run: Reader, folder: Path, max_steps: int = MOST_STEPS) -> list[str]:
    """One event for each step that is drawn, taken from the last attempt that reached it."""
    is_thinned = thin(run, max_steps)
    times, norms = step_times(run), global_norms(run)
    start = min(filter(None, times.values()), default=0)
    with (folder / f"events.out.tfevents.{int(start)}.distprobe").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(_file_version(start))
        for step, rows in groupby(_rows(run), key=lambda row: row["step"]):
            event = Event(step=step, wall_time=times.get(step) or start)
            for tag, norm in norms[step].items():
                _add_scalar(event, tag, norm)
            for row in rows:
                _add_row(event, row)
            writer.write(event.SerializeToString())
    note = (
        f"thinned to about {max_steps:,} steps, with spikes and NaNs kept; --max-steps gives more"
    )
    return [note] if is_thinned else []


class EventStream:
    """Appends curves and findings to a new event file, in a folder of its own under `folder`."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"{folder} is a file; --tensorboard takes a folder")
        self._output = folder
        self._file: BinaryIO | None = None
        self._attempt: int | None = None

    def begin(self, folder: RunFolder) -> None:
        check_outside_data(folder, self._output, "--tensorboard")
        self.close(0)
        # TensorBoard takes each folder for a run, and would drop the points of the job's own file.
        place = self._output / f"distprobe-{folder.root.name}"
        place.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.distprobe"
        self._file, self._attempt = (place / name).open("xb"), None
        RecordWriter(self._file).write(_file_version(time.time()))
        self._file.flush()

    def _events(self, points: Sequence[Point]) -> Iterator[Event]:
        for point in points:
            event = Event(step=point.step, wall_time=point.time or time.time())
            if point.attempt != self._attempt:
                self._attempt = point.attempt
                # On this, TensorBoard forgets what it has from this step on.
                start = SessionLog(status=SessionLog.START)
                yield Event(step=event.step, wall_time=event.wall_time, session_log=start)
            for tag, value in point.values.items():
                _add_scalar(event, tag, value)
            yield event

    def add(self, points: Sequence[Point], findings: Sequence[tuple[Finding, str]]) -> None:
        assert self._file
        events = list(self._events(points))
        for finding, text in findings:
            # Indented, it is a block of code, in which no name is read as Markdown.
            summary = text_pb(f"findings/{finding.rule}", textwrap.indent(text, "    "))
            events.append(Event(step=finding.step or 0, wall_time=time.time(), summary=summary))
        for event in events:
            RecordWriter(self._file).write(event.SerializeToString())
        self._file.flush()

    def close(self, status: int) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
