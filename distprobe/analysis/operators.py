"""Reads the rows of the `operators` probe, and puts an operator into words."""

import json
from collections.abc import Mapping
from typing import Any

from distprobe.analysis.reader import Reader
from distprobe.format.stalls.frames import short

Row = dict[str, Any]


def operators_of(run: Reader, attempt: int, step: int, rank: int, columns: str) -> list[Row]:
    """One rank's operators in the order in which they ran, each with the keys of its `detail`."""
    rows = run.sql(
        f"SELECT attempt, step, rank, first_rank, kind, name, slot, seq, detail, {columns} "
        "FROM shards WHERE kind = 'operator' AND attempt = ? AND step = ? AND rank = ? "
        "ORDER BY seq",
        [attempt, step, rank],
    )
    return [row | json.loads(row["detail"]) for row in rows.to_pylist()]


def operator_in_words(row: Mapping[str, Any]) -> str:
    """`torch.log at model.py:12 in blocks.1`, or `the backward of` such an operator."""
    what = f"the backward of {row['backward_of']}" if "backward_of" in row else row["operator"]
    line = f" at {short(row['source']).rpartition(' in ')[0]}" if row["source"] else ""
    return what + line + (f" in {row['name']}" if row["name"] != "(script)" else "")
