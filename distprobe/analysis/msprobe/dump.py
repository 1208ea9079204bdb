"""Reads a folder that msprobe's gradient probe wrote."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from distprobe.analysis.msprobe.gradient import ByRank, Gradient, directions_path, from_cell
from distprobe.format.errors import InputError
from distprobe.format.names import unwrapped
from distprobe.format.text import read_text

_COLUMNS = ("param_name", "max", "min", "norm", "shape")
_SHAPE = re.compile(r"[\[(]\s*((?:[0-9]{1,18}\s*(?:,\s*|(?=[\])])))*)[\])]")


@dataclass(frozen=True)
class Dump:
    """msprobe's dump_path, or one rank's folder in it."""

    root: Path
    # For each step, each rank's grad_summary file.
    summaries: dict[int, dict[int, Path]]


def find_dump(path: str | Path) -> Dump | None:
    """The dump at `path`, or None if that is a run or holds no file of the gradient probe."""
    root = Path(path).expanduser().resolve()
    if (root / "run.json").exists():
        return None
    summaries: dict[int, dict[int, Path]] = defaultdict(dict)
    for file in (*root.glob("grad_summary_*.csv"), *root.glob("rank*/grad_summary_*.csv")):
        rank = re.fullmatch(r"rank([0-9]{1,9})", file.parent.name)
        step = re.fullmatch(r"grad_summary_([0-9]{1,18})", file.stem)
        if step and (rank or file.parent == root):
            summaries[int(step[1])][int(rank[1]) if rank else 0] = file
    return Dump(root, dict(summaries)) if summaries else None


def _read_directions(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    try:
        # Mapping refuses pickled objects, and a header that claims more than the file holds.
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, SyntaxError, OverflowError, RecursionError, MemoryError):
        raise InputError(f"{path} is damaged, or not an array of bool; dump it again") from None
    if array.dtype != bool or array.shape != shape:
        raise InputError(
            f"{path} holds {array.dtype} {list(array.shape)}; expected bool {list(shape)}, "
            "as its grad_summary file says"
        )
    return np.asarray(array)


def _gradient(line: dict[str, str], steps_folder: Path, files: set[str]) -> Gradient:
    sizes = _SHAPE.fullmatch(line["shape"].strip())
    if not sizes:
        raise ValueError(f"the shape {line['shape'][:40]!r} is not like [8, 4]")
    shape = tuple(map(int, re.findall("[0-9]+", sizes[1])))
    if math.prod(shape) >= 2**62:
        raise ValueError(f"no tensor has the shape {line['shape'][:40]}")
    high, low, norm = (float(line[key]) if line[key] else None for key in ("max", "min", "norm"))
    name = from_cell(line["param_name"])
    file = directions_path(steps_folder, 0, 0, name).name
    directions = partial(_read_directions, steps_folder / file, shape) if file in files else None
    md5 = line.get("MD5") or None
    return Gradient(unwrapped(name), name, shape, high, low, norm, md5, directions=directions)


def _precision(gradients: list[Gradient]) -> str:
    """The narrowest dtype that holds every extreme. The files do not name theirs."""
    extremes = [x for g in gradients for x in (g.max, g.min) if x and math.isfinite(x)]
    mantissas = np.frexp(np.array(extremes))[0]
    for dtype, bits in (("bfloat16", 8), ("float16", 11)):
        if len(extremes) >= 4 and not (mantissas * 2**bits % 1).any():
            return dtype
    return "float32"


def _read_summary(path: Path, step: int) -> list[Gradient]:
    steps_folder = path.parent / f"step{step}"
    files = {file.name for file in steps_folder.glob("*.npy")}
    lines = csv.DictReader(io.StringIO(read_text(path)))
    gradients = []
    try:
        if missing := [column for column in _COLUMNS if column not in (lines.fieldnames or ())]:
            raise ValueError(f"it has no column {missing[0]!r}")
        for line in lines:
            if None in line.values():
                raise ValueError("the line is cut short")
            gradients.append(_gradient(line, steps_folder, files))
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"{path}, line {max(lines.line_num, 1)}: {error}; expected msprobe's grad_summary file"
        ) from None
    dtype = _precision(gradients)
    return [replace(gradient, compute_dtype=dtype) for gradient in gradients]


def dumped_gradients(dump: Dump, steps: Iterable[int]) -> Iterator[tuple[int, ByRank]]:
    """Each of `steps`, in order."""
    for step in sorted(steps):
        files = dump.summaries[step]
        yield step, {rank: _read_summary(files[rank], step) for rank in sorted(files)}
