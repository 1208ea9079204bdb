"""Opens a checkpoint: reads the header of each file, and checks that the files fit together."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from distprobe.checkpoint.formats.dcp import METADATA, read_dcp
from distprobe.checkpoint.formats.section import open_section
from distprobe.checkpoint.formats.stored import Checksum, ParsedFile, StoredTensor
from distprobe.checkpoint.problems import (
    Problem,
    collect_problems,
    corrupt,
    parsing,
    truncated,
    unsupported,
)
from distprobe.checkpoint.read import index, readers
from distprobe.checkpoint.read.listing import list_files
from distprobe.checkpoint.read.pieces import join_pieces
from distprobe.checkpoint.read.roles import mark_packed
from distprobe.checkpoint.read.zero import join_partitions
from distprobe.format.errors import InputError
from distprobe.format.text import read_text
from distprobe.format.wording import count, some


@dataclass
class Contents:
    """A checkpoint's files, where its tensors lie, and what is wrong with its structure."""

    path: Path
    root: Path
    files: dict[str, Path]
    formats: dict[str, str] = field(default_factory=dict)
    json_keys: dict[str, list[str]] = field(default_factory=dict)
    tensors: list[StoredTensor] = field(default_factory=list)
    checksums: list[Checksum] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The files that were opened, although some of what they hold is unsupported.
    partly_read: set[str] = field(default_factory=set)


def _json_keys(path: Path) -> list[str] | None:
    try:
        text = read_text(path)
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and "\n" in text[: error.pos]:
            return None  # JSON Lines
        cut = error.msg.startswith("Unterminated") or not text.rstrip().endswith(("}", "]"))
        fault = truncated if cut and text.lstrip().startswith(("{", "[")) else corrupt
        raise fault(f"line {error.lineno} is not valid JSON ({error.msg})") from None
    except (InputError, ValueError, RecursionError):
        raise corrupt("it is not JSON text, or is nested too deeply") from None
    return sorted(value) if isinstance(value, dict) else None


def _read_file(contents: Contents, name: str) -> ParsedFile | None:
    path = contents.files[name]
    with open_section(path) as section:
        readers.reject_failed_download(name, section)
        if name.endswith(".distcp") or METADATA.fullmatch(path.name):
            contents.formats[name] = "dcp"
            return None
        # macOS leaves `._model.pt` beside `model.pt` on other systems' disks.
        if path.name.startswith("._") and section.peek(4) == b"\x00\x05\x16\x07":
            return None
        if reader := readers.choose_reader(name, section):
            contents.formats[name] = reader.format
            parsed = readers.parse_file(reader, name, section)
            contents.formats[name] = parsed.format or reader.format
            return parsed
        if name.lower().endswith(".json") and section.size <= index.MAX_JSON:
            contents.formats[name] = "json"
            if (keys := _json_keys(path)) is not None:
                contents.json_keys[name] = keys
    return None


def _add_parsed_file(contents: Contents, parsed: ParsedFile, file: str, part: str) -> None:
    seen: Counter[str] = Counter()
    for tensor in parsed.tensors:
        keys = tensor.keys or ("tensor",)
        # {"a.b": x} and {"a": {"b": y}} give one name, as do the keys 1 and "1".
        while seen[name := ".".join(keys)]:
            seen[name] += 1
            keys = (*keys[:-1], f"{keys[-1]}#{seen[name]}")
        seen[name] += 1
        contents.tensors.append(replace(tensor, keys=keys, file=tensor.file or file, part=part))
    contents.checksums += parsed.checksums
    contents.problems += parsed.problems
    by_reason = defaultdict(list)
    for name, reason in dict.fromkeys(parsed.unread):
        by_reason[reason].append(name)
    for reason, unread in by_reason.items():
        contents.partly_read.add(file)
        message = f"{some(unread)} could not be checked: {reason}"
        contents.problems.append(Problem("unsupported", file, message, severity="warning"))
    if parsed.placeholders:
        names = some(sorted(parsed.placeholders), 5)
        contents.notes.append(f"{file}: kept as inert placeholders, and never run: {names}")


def _read_dcp_folders(contents: Contents) -> None:
    folders = defaultdict(list)
    for name in contents.files:
        if name.endswith(".distcp") or METADATA.fullmatch(PurePosixPath(name).name):
            folders[PurePosixPath(name).parent].append(name)
    faulty = {problem.path for problem in contents.problems}
    for folder, names in folders.items():
        main = str(folder / ".metadata")
        metadata = [main] if main in names else [n for n in names if n.endswith(".metadata")]
        if not contents.path.is_dir() and not metadata:
            contents.problems.append(
                unsupported("it was given without its DCP folder").at(names[0])
            )
        elif not metadata and main not in faulty:
            message = "the DCP folder has no .metadata, so the save did not finish; use another"
            contents.problems.append(Problem("missing_file", main, message))
        elif metadata and not faulty.intersection(metadata):
            parsed = read_dcp(metadata, contents.files)
            parsed.problems = [p for p in parsed.problems if p.path not in faulty]
            with collect_problems(contents.problems, metadata[0]):
                readers.check_claimed_size(
                    parsed, sum(contents.files[name].stat().st_size for name in names)
                )
                _add_parsed_file(contents, parsed, metadata[0], main)


def _check_shard_sets(contents: Contents, held: dict[str, set[str]]) -> None:
    faulty = {problem.path for problem in contents.problems}
    found: list[Problem] = []
    parts = {}
    for name in contents.files:
        if index.is_index(name) and name not in faulty:
            with collect_problems(found, name), parsing("the index"):
                listed = index.by_shard(name, index.weight_map(contents.files[name]))
                found += index.index_problems(name, listed, contents.files, held)
                parts.update(dict.fromkeys(listed, name.replace(".index", "")[: -len(".json")]))
    if contents.path.is_dir():
        found += index.numbering_problems(contents.files, set(parts))
    contents.problems += [problem for problem in found if problem.path not in faulty]
    contents.tensors = [
        replace(tensor, part=parts[tensor.file]) if tensor.file in parts else tensor
        for tensor in contents.tensors
    ]


def open_checkpoint(path: Path, without: Collection[Path] = ()) -> Contents:
    """Read the headers of all files at `path` but `without`. Damage is listed in `problems`."""
    listing, left_out = list_files(path), {file.resolve() for file in without}
    files = {
        name: file
        for name, file in sorted(listing.files.items())
        if not left_out or file.resolve() not in left_out
    }
    contents = Contents(path, listing.root, files, problems=listing.problems)
    held, zero_indexes = {}, {}
    for name in files:
        with collect_problems(contents.problems, name):
            if parsed := _read_file(contents, name):
                held[name] = {tensor.name for tensor in parsed.tensors}
                _add_parsed_file(contents, parsed, name, index.shard_set(name))
                if parsed.zero_index:
                    zero_indexes[name] = parsed.zero_index
    _read_dcp_folders(contents)
    _check_shard_sets(contents, held)
    contents.tensors = mark_packed(join_pieces(join_partitions(contents.tensors, zero_indexes)))
    if pieces := [tensor for tensor in contents.tensors if tensor.place]:
        contents.notes.append(
            f"{pieces[0].file}: {count(len(pieces), 'tensor')}, such as {pieces[0].name}, hold one "
            "rank's piece only; give a folder with every rank's file to read them whole"
        )
    return contents
