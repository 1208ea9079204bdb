"""The `msprobe` export: the files that msprobe's gradient probe writes."""

import errno
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from distprobe.analysis.msprobe.captured import captured_gradients
from distprobe.analysis.msprobe.gradient import (
    ByRank,
    Gradient,
    as_cell,
    directions_path,
    summary_path,
    write_csv,
)
from distprobe.analysis.reader import Reader
from distprobe.format.attempts import read_attempts, read_ranks
from distprobe.format.errors import InputError

_UNKNOWN = (
    "some cells are empty: a sharded gradient needs every rank that holds a piece "
    '("rank": [] in msprobe\'s config), and one that is not yet reduced has no statistics'
)
_NO_MD5 = "a sharded gradient has no MD5, unless it is saved whole with probe.grads.tensors=true"
_NO_SIGN = "where a gradient holds Inf, its max and min are empty: only directions tell the sign"
_NO_DIRECTIONS = (
    "some gradients have no direction file; capture with probe.grads.directions=true, "
    "on every rank that holds a piece and within tensors_budget"
)
_LONG_NAME = "some names are too long for a file, and have no direction file"


@dataclass(frozen=True)
class _Form:
    """The columns that one attempt's files have."""

    level: str
    bounds: Sequence[float]

    def header(self) -> list[str]:
        intervals = [f"({low}, {high}]" for low, high in pairwise(["-inf", *self.bounds])]
        intervals += [f"({high}, inf)" for high in self.bounds[-1:]]
        own = {"L0": ["MD5"], "L1": [], "L2": [*intervals, "=0"]}[self.level]
        return ["param_name", *own, "max", "min", "norm", "shape"]

    def line(self, gradient: Gradient) -> list[Any]:
        shares = gradient.shares or [None] * (len(self.header()) - 5)
        own = {"L0": [gradient.md5], "L1": [], "L2": shares}[self.level]
        figures = (gradient.max, gradient.min, gradient.norm, list(gradient.shape))
        return [as_cell(gradient.param_name), *own, *figures]


def _form(run: Reader, attempt: int) -> _Form:
    """The level that was asked for, or else the one that shows what was captured."""
    plans = (record.plan.get("grads") for record in read_ranks(run.folder, attempt))
    options = next(filter(None, plans), {}).get("options", {})
    config = next((a.config for a in read_attempts(run.folder) if a.attempt == attempt), {})
    found = run.sql(
        "SELECT bounds FROM summary WHERE attempt = ? AND kind = 'grad' AND bounds != [] LIMIT 1",
        [attempt],
    )["bounds"].to_pylist()
    counted = found[0] if found else config.get("bounds") or []
    # msprobe prints each bound as its config wrote it: 1 is not 1.0.
    written = config.get("msprobe_bounds") or []
    if len(written) != len(counted):
        written = [int(x) if float(x).is_integer() and abs(x) < 1e16 else x for x in counted]
    implied = "L0" if options.get("md5") else "L2" if written else "L1"
    return _Form(options.get("grad_level") or implied, written)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _write_directions(folder: Path, step: int, by_rank: ByRank) -> set[str]:
    notes, written = set(), dict[int, Path]()
    for rank, gradients in by_rank.items():
        for gradient in gradients:
            if gradient.directions is None:
                notes.add(_NO_DIRECTIONS)
                continue
            path = directions_path(folder, rank, step, gradient.param_name)
            path.parent.mkdir(exist_ok=True)
            try:
                if id(gradient) in written:
                    _link(written[id(gradient)], path)
                else:
                    np.save(path, gradient.directions(), allow_pickle=False)
                    written[id(gradient)] = path
            except OSError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
                notes.add(_LONG_NAME)
    return notes


def _lacks(gradient: Gradient, form: _Form) -> str | None:
    if gradient.norm is None:
        return _UNKNOWN
    if gradient.max is None and gradient.norm:
        return _NO_SIGN
    return _NO_MD5 if form.level == "L0" and gradient.md5 is None else None


def write(run: Reader, folder: Path) -> list[str]:
    """Write a folder for each rank, with each step from the last attempt that reached it."""
    found = run.sql("SELECT DISTINCT attempt, step FROM latest WHERE kind = 'grad'").to_pylist()
    if not found:
        raise InputError(f"{run.folder.root} has no gradients to export; capture with +probe=grads")
    notes: set[str] = set()
    for attempt in sorted({row["attempt"] for row in found}):
        form = _form(run, attempt)
        steps = {row["step"]: attempt for row in found if row["attempt"] == attempt}
        for step, by_rank in captured_gradients(run, steps, hashed=form.level == "L0"):
            for rank, gradients in by_rank.items():
                path = summary_path(folder, rank, step)
                path.parent.mkdir(exist_ok=True)
                write_csv(path, [form.header(), *map(form.line, gradients)])
                notes.update(filter(None, (_lacks(gradient, form) for gradient in gradients)))
            if form.level != "L0":
                notes |= _write_directions(folder, step, by_rank)
    return sorted(notes)
