"""`distprobe manifest`: hash checkpoints, file by file and tensor by tensor."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from distprobe.checkpoint.manifest.hashing import hash_checkpoint
from distprobe.checkpoint.manifest.records import CheckpointRecord, is_manifest, manifest_json
from distprobe.checkpoint.manifest.text import MARKDOWN_TITLE, checksum_lines, markdown
from distprobe.checkpoint.read.contents import open_checkpoint
from distprobe.cli.checkpoint_io import extent, labelled, warn
from distprobe.cli.output import print_table, say
from distprobe.format.atomic import atomic_path
from distprobe.format.errors import ConfigError
from distprobe.format.names import WEIGHT_SUFFIXES

_FORMATS = {"json": manifest_json, "markdown": markdown, "sha256sum": checksum_lines}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="[LABEL=]PATH", help="any file or folder")
    parser.add_argument("-o", "--output", type=Path, metavar="F", help="the file to write")
    parser.add_argument(
        "--format",
        choices=_FORMATS,
        help="default: markdown for .md, sha256sum for .sha256 and SHA256SUMS, otherwise json",
    )
    parser.add_argument("--json", action="store_true", help="print the manifest")


def _format_of(output: Path) -> str:
    if re.search(r"\.(md|markdown)$", output.name, re.I):
        return "markdown"
    return "sha256sum" if re.search(r"(^|\.)sha256(sums?)?(\.txt)?$", output.name, re.I) else "json"


def _is_replaceable(output: Path) -> bool:
    """Whether `output` is empty, or a manifest in one of its forms."""
    with output.open("rb") as file:
        head = file.read(128)
    ours = re.match(rb"\\?[0-9a-f]{64}  ", head) or head.startswith(MARKDOWN_TITLE.encode())
    return bool(not head or ours or is_manifest(output))


def _prepare(output: Path, inputs: Sequence[Path]) -> None:
    """Fail before the hashing, not after it."""
    if output.is_dir():
        raise ConfigError(f"--output {output} is a folder; name a file, such as manifest.json")
    target = output.parent.resolve() / output.name
    hashed = any(
        target.is_relative_to(path.resolve()) or output.resolve() == path.resolve()
        for path in inputs
    )
    precious = hashed or output.suffix in WEIGHT_SUFFIXES
    if precious and output.is_file() and not _is_replaceable(output):
        raise ConfigError(f"--output {output} would overwrite a checkpoint's file; name another")
    with suppress(OSError):
        output.parent.mkdir(parents=True, exist_ok=True)
    if not (_is_stream(output) or (output.parent.is_dir() and os.access(output.parent, os.W_OK))):
        raise ConfigError(f"cannot write {output}; give --output in a folder that you may write to")


def _is_stream(output: Path) -> bool:
    """A device, a pipe or an open descriptor must be written to, not replaced."""
    named = str(output).startswith(("/dev/fd/", "/dev/std"))
    return output.exists() and (named or not output.is_file())


def _write(output: Path, data: bytes) -> None:
    if _is_stream(output):
        output.write_bytes(data)
        return
    with atomic_path(output) as temporary:
        temporary.write_bytes(data)


def _record(path: Path, label: str, output: Path | None) -> tuple[CheckpointRecord, bool]:
    """A checkpoint's record, and whether it is damaged."""
    if not os.path.lexists(path):
        warn([f"{path} does not exist, and is recorded as such"])
        return CheckpointRecord(label, str(path), exists=False), False
    contents = open_checkpoint(path, without=[output] if output else [])
    record = hash_checkpoint(contents, label)
    warn([*contents.notes, *(f"{p} ({p.problem})" for p in record.problems)], label)
    return record, any(problem.severity == "error" for problem in record.problems)


def _print(records: Sequence[CheckpointRecord], output: Path | None) -> None:
    for record in records:
        say(f"{record.label}: {extent(record) if record.exists else 'does not exist'}", "bold")
        if record.files and not output:
            rows = [(file.sha256, f"{file.size:,}", file.path) for file in record.files]
            print_table(("sha256", "bytes", "file"), rows, right=["bytes"])
    say(f"wrote {output}" if output else "nothing was written; add --output manifest.json")


def run(args: argparse.Namespace) -> int:
    inputs = list(dict.fromkeys(map(labelled, args.paths)))
    labels = [label for _, label in inputs]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise ConfigError(f"the label {repeated[0]!r} names two paths; give each its own")
    if args.json and not args.output and args.format not in (None, "json"):
        raise ConfigError(f"--json and --format {args.format} both print; add --output F")
    output = args.output and args.output.expanduser()
    if output:
        _prepare(output, [path for path, _ in inputs])
    records, damaged = zip(*(_record(path, label, output) for path, label in inputs), strict=True)
    if output:
        text = _FORMATS[args.format or _format_of(output)](records)
        _write(output, text.encode(errors="surrogateescape"))
    if args.json or (args.format and not output):
        text = _FORMATS["json" if args.json else args.format](records)
        if text.isascii():
            sys.stdout.write(text)
        else:
            sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    elif not (output and _is_stream(output)):
        _print(records, output)
    return int(any(damaged))
