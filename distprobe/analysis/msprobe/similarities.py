"""similarities.csv, as msprobe's comparison writes it: a line for each parameter."""

import codecs
from pathlib import Path

import pyarrow as pa

from distprobe.analysis.msprobe.gradient import as_cell, write_csv
from distprobe.format.atomic import atomic_path
from distprobe.format.errors import ConfigError, InputError


def _is_replaceable(path: Path) -> bool:
    """Whether `path` is free, or holds the similarities of an earlier comparison."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(8) == codecs.BOM_UTF8 + b"step,"


def write_similarities(shares: pa.Table, folder: Path) -> Path:
    """Write `Comparison.similarities` into `folder`, and return the file's path."""
    if not shares:
        raise InputError(
            "there is nothing for similarities.csv: the two sides have no directions in common; "
            "capture with probe.grads.directions=true, or at grad_level L1 or L2"
        )
    path = folder / "similarities.csv"
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file; --output takes a folder")
    if not _is_replaceable(path):
        raise ConfigError(f"{path} is in the way: move it, or choose another --output")
    # The totals have no name, and come last.
    lines: dict[tuple[bool, str], dict[int, float]] = {}
    for row in shares.to_pylist():
        key = (row["name"] is None, row["param_name"])
        lines.setdefault(key, {})[row["step"]] = row["similarity"]
    steps = sorted({step for own in lines.values() for step in own})
    body = (
        [as_cell(key[1]), *map(lines[key].get, steps)]
        for key in sorted(lines, key=lambda key: key[0])
    )
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as temporary:
        write_csv(temporary, [["step", *steps], *body])
    return path
