"""A gradient as msprobe's files describe it, and where those files lie."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Gradient:
    """One line of a grad_summary file. What is not known is None."""

    # Without wrappers' prefixes, and as msprobe writes it.
    name: str
    param_name: str
    shape: tuple[int, ...]
    max: float | None = None
    min: float | None = None
    norm: float | None = None
    md5: str | None = None
    # The shares of the elements in each interval, and then of zeros.
    shares: tuple[float, ...] | None = None
    compute_dtype: str | None = None
    # Reads `grad > 0`.
    directions: Callable[[], np.ndarray] | None = None


# One step: each rank's gradients, in the order of the model's parameters.
ByRank = dict[int, list[Gradient]]


def summary_path(root: Path, rank: int, step: int) -> Path:
    return root / f"rank{rank}" / f"grad_summary_{step}.csv"


def directions_path(root: Path, rank: int, step: int, param_name: str) -> Path:
    """The .npy file of a gradient's signs. A slash in its name does not make a subfolder."""
    stem = re.sub(r"[/\\%\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", param_name)
    return root / f"rank{rank}" / f"step{step}" / f"{stem}.npy"


def as_cell(name: str) -> str:
    """The name as a CSV cell, escaped so that a spreadsheet does not run it as a formula."""
    return f"'{name}" if re.match(r"'*[=+\-@\t\r]", name) else name


def from_cell(cell: str) -> str:
    return cell[1:] if re.match(r"'+[=+\-@\t\r]", cell) else cell


def write_csv(path: Path, lines: Iterable[Sequence[Any]]) -> None:
    """CSV as msprobe writes it: UTF-8 with a BOM, and CRLF."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(lines)
