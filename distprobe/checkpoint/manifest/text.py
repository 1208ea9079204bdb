"""A manifest as Markdown, and as lines for `sha256sum -c`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from distprobe.checkpoint.manifest.records import LIBRARIES, CheckpointRecord
from distprobe.format.version import library_versions

MARKDOWN_TITLE = "# Checkpoint manifest"


def checksum_lines(checkpoints: Sequence[CheckpointRecord]) -> str:
    """Paths are as they were given, so the check runs from the same folder."""
    lines = []
    for record in checkpoints:
        for file in record.files:
            path = str(Path(record.root, file.path))
            path = "./-" if path == "-" else path
            escaped = path.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
            mark = "\\" if escaped != path else ""
            lines.append(f"{mark}{file.sha256}  {escaped}\n")
    return "".join(lines)


def _text(value: object) -> str:
    """`value` as Markdown that shows it as it is. An underscore inside a word is no emphasis."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
    text = re.sub(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    return [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines, ""] if lines else []


def markdown(checkpoints: Sequence[CheckpointRecord]) -> str:
    versions = ", ".join(
        f"{name} {number}" for name, number in library_versions(*LIBRARIES).items()
    )
    lines = [
        MARKDOWN_TITLE,
        "",
        "A file's SHA-256 is that of its bytes. A tensor's is that of its elements, row-major and",
        f"little-endian, however it was sharded. Made with {_text(versions)}.",
        "",
    ]
    for record in checkpoints:
        state = "" if record.exists else " It does not exist."
        lines += [f"## {_text(record.label)}", "", f"Path: {_text(record.path)}.{state}", ""]
        lines += _table(
            ("problem", "file", "message"),
            ((problem.problem, problem.path, problem.message) for problem in record.problems),
        )
        lines += _table(
            ("file", "bytes", "SHA-256"), ((f.path, f"{f.size:,}", f.sha256) for f in record.files)
        )
        lines += _table(
            ("tensor", "file", "dtype", "shape", "NaN", "Inf", "L2", "fingerprint", "SHA-256"),
            (
                (
                    *(t.name, t.file, t.dtype, " x ".join(map(str, t.shape)) or "scalar"),
                    *(t.n_nan, t.n_inf, "" if t.l2 is None else f"{t.l2:.6g}"),
                    *(t.fingerprint, t.sha256),
                )
                for t in record.tensors
            ),
        )
    return "\n".join(lines)
