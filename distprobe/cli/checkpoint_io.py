"""What `manifest`, `verify` and `diff` share: `label=path` arguments, sizes and warnings."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal

from distprobe.checkpoint.manifest.records import CheckpointRecord
from distprobe.cli.output import printable
from distprobe.format.errors import ConfigError
from distprobe.format.wording import count

# Lightning names its files `epoch=1-step=9.ckpt`.
_LIGHTNING_NAME = re.compile(r"\w+=-?\d[^/]*\.ckpt")


def labelled(argument: str) -> tuple[Path, str]:
    """The path and the label in `path` or `label=path`. A path that exists is never split."""
    label, equals, path = argument.partition("=")
    if (
        not (equals and label)
        or "/" in label
        or os.path.lexists(argument)
        or (_LIGHTNING_NAME.fullmatch(argument) and not os.path.lexists(path))
    ):
        label = path = argument
    if not path:
        raise ConfigError(f"{argument!r} names no path; give PATH or LABEL=PATH")
    return Path(os.path.expanduser(path)), label  # noqa: PTH111 (Path's raises for `~nobody`)


def extent(record: CheckpointRecord) -> str:
    """`3 files, 76 tensors, 1.2 GB`."""
    size = decimal(sum(file.size for file in record.files))
    return f"{count(len(record.files), 'file')}, {count(len(record.tensors), 'tensor')}, {size}"


def warn(notes: Iterable[str], label: str = "") -> None:
    """Notes start with their file's name, in which the path of a file given alone ends."""
    for note in notes:
        note = note.removeprefix(f"{Path(label).name}: ") if label else note
        where = f"{label}: " if label else ""
        print(printable(f"warning: {where}{note}"), file=sys.stderr)
