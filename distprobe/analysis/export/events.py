"""The `tensorboard` export: an event file of scalars and histograms."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from distprobe.analysis.database import read_sql
from distprobe.analysis.reader import Reader
from distprobe.format.errors import ConfigError

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError as error:
    raise ConfigError(
        f"this format needs the tensorboard package ({error}); run: pip install tensorboard"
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
    for statistic in _SCALARS:
        _add_scalar(event, f"{kind}.{statistic}/{label}", row[statistic])
    if row["hist_exp"]:
        _add_histogram(event, f"{kind}.log2_abs/{label}", row["hist_exp"], row["hist_count"])


def _rows(run: Reader) -> Iterator[dict[str, Any]]:
    """The rows in order of step, a bounded number in memory at a time."""
    batches = run.sql(
        "SELECT min(step) AS first, max(step) AS last FROM ("
        f" SELECT step, sum(count(*)) OVER (ORDER BY step) // {_BATCH_ROWS} AS batch"
        " FROM latest GROUP BY step) GROUP BY batch ORDER BY batch"
    )
    for steps in batches.to_pylist():
        yield from run.sql(read_sql("export/events"), steps).to_pylist()


def write(run: Reader, folder: Path) -> list[str]:
    """One event for each step, taken from the last attempt that reached it."""
    found = run.sql("SELECT step, epoch(max(time)) AS time FROM latest_shards GROUP BY step")
    times = {row["step"]: row["time"] for row in found.to_pylist()}
    norms = defaultdict(list)
    for norm in run.sql(read_sql("grad_norm")).to_pylist():
        norms[norm["step"]].append(norm)
    start = min(filter(None, times.values()), default=0)
    with (folder / f"events.out.tfevents.{int(start)}.distprobe").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=start, file_version="brain.Event:2").SerializeToString())
        for step, rows in groupby(_rows(run), key=lambda row: row["step"]):
            event = Event(step=step, wall_time=times.get(step) or start)
            for norm in norms[step]:
                caveat = f" ({norm['caveat']})" if norm["caveat"] else ""
                _add_scalar(event, f"global/{norm['kind']}_norm{caveat}", norm["norm"])
            for row in rows:
                _add_row(event, row)
            writer.write(event.SerializeToString())
    return []
