"""The export formats, and how their files reach a folder without replacing anyone else's.

A format is a module with `write(run, folder) -> list[str]`. It fills an empty folder and returns
notes for the user.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distprobe.analysis.export import json_files
from distprobe.analysis.export.places import check_outside_data
from distprobe.analysis.msprobe import export as msprobe_export
from distprobe.analysis.reader import Reader
from distprobe.format.atomic import write_json
from distprobe.format.digest import sha256_of
from distprobe.format.errors import ConfigError, InputError, suggest
from distprobe.format.folder import export_receipt
from distprobe.format.text import read_json
from distprobe.format.version import check_version


def _write_events(run: Reader, folder: Path, **options: int) -> list[str]:
    # Imported here, since it needs the optional tensorboard package.
    from distprobe.analysis.export.events import write

    return write(run, folder, **options)


FORMATS: dict[str, Callable[..., list[str]]] = {
    "json": json_files.write,
    "msprobe": msprobe_export.write,
    "tensorboard": _write_events,
}
_RECEIPT_VERSION = 1


@dataclass(frozen=True)
class Exported:
    """The files that an export wrote, relative to its folder."""

    files: list[str]
    notes: list[str]


def _hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}


def _unchanged(path: Path, sha256: object) -> bool:
    return path.is_file() and not path.is_symlink() and sha256_of(path) == sha256


def _earlier_files(receipt: Path, run_id: str) -> set[str]:
    """The files that the last export to this folder wrote, and that nobody has changed since."""
    if not receipt.exists():
        return set()
    match read_json(receipt):
        case {"format_version": int(version), "run_id": owner, "files": dict(files)}:
            check_version(version, receipt, _RECEIPT_VERSION)
        case _:
            raise InputError(f"{receipt} is not distprobe's; choose another --output")
    folder = receipt.parent.resolve()
    kept = {
        name
        for name, sha256 in files.items()
        if (folder / name).resolve().is_relative_to(folder) and _unchanged(folder / name, sha256)
    }
    if kept and owner != run_id:
        raise ConfigError(
            f"{receipt.parent} holds the export of another run; give each run its own --output"
        )
    return kept


def _check_free(output: Path, files: dict[str, str], earlier: set[str]) -> None:
    for name, sha256 in files.items():
        path = output / name
        taken = [p for p in path.parents if p.exists() and not p.is_dir()]
        if (path.exists() or path.is_symlink()) and name not in earlier:
            taken += [] if _unchanged(path, sha256) else [path]
        if taken:
            raise ConfigError(
                f"{taken[0]} is in the way, and is not as an export left it; nothing was"
                " written: move it, or choose another --output"
            )


def export_run(run: Reader, form: str, output: Path, max_steps: int | None = None) -> Exported:
    """Write `run` under `output`, in place of an earlier export of it in that format."""
    if form not in FORMATS:
        remedy = suggest(form, FORMATS) or f"; choose from {', '.join(sorted(FORMATS))}"
        raise ConfigError(f"unknown format {form!r}{remedy}")
    options = {} if max_steps is None else {"max_steps": max_steps}
    if options and form != "tensorboard":
        raise ConfigError(f"--max-steps is for tensorboard; {form} is data, and has every step")
    if max_steps is not None and not 0 < max_steps < 2**62:
        raise ConfigError(f"--max-steps is {max_steps}; it takes a positive number, such as 1000")
    if output.exists() and not output.is_dir():
        raise ConfigError(f"{output} is a file; --output takes a folder")
    check_outside_data(run.folder, output)
    receipt = export_receipt(output, form)
    earlier, is_new = _earlier_files(receipt, run.folder.run_id), not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".", suffix=".tmp", dir=output) as scratch:
            notes = FORMATS[form](run, Path(scratch), **options)
            files = _hashes(Path(scratch))
            _check_free(output, files, earlier)
            for name in files:
                (output / name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).replace(output / name)
    except BaseException:
        if is_new:
            with suppress(OSError):
                output.rmdir()
        raise
    for name in earlier - set(files):
        (output / name).unlink()
    listing = {"format_version": _RECEIPT_VERSION, "run_id": run.folder.run_id, "files": files}
    write_json(receipt, listing)
    return Exported(list(files), notes)
