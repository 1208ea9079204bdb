"""Reads what `torch.save` writes: a zip archive or, before torch 1.6, pickles and then storages."""

import functools
import io
import zipfile
from typing import Any

from distprobe.checkpoint.formats.pickled_tensors import find_tensors, not_understood, storage_dtype
from distprobe.checkpoint.formats.pickles import Placeholder, read_pickle
from distprobe.checkpoint.formats.section import FileSection
from distprobe.checkpoint.formats.stored import ParsedFile, item_size, whole_number
from distprobe.checkpoint.formats.zip_file import ZIP_MAGIC, checksums, list_members, read_member
from distprobe.checkpoint.problems import Unreadable, corrupt, parsing, truncated, unsupported

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def is_torch_file(section: FileSection) -> bool:
    head = section.peek(512)
    if head.startswith(ZIP_MAGIC):
        name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return name.endswith(b"/data.pkl")
    return head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def _storage_id(storage: Placeholder) -> tuple[str, str, int, Any]:
    """A storage's dtype, key and size in bytes, and the range of it that a legacy view takes."""
    (saved,) = storage.args or ()
    _, kind, key, _, numel, *view = saved
    if not isinstance(key, str | int):
        raise TypeError("a storage's key is not text")
    dtype = storage_dtype(kind)
    return dtype, str(key), whole_number(numel) * item_size(dtype), view[0] if view else None


def _read_zip(section: FileSection, named: set[str]) -> ParsedFile:
    listed = list_members(section)
    # Every member lies in one folder, named after the file as it was first saved.
    members = {info.filename.partition("/")[2]: (data, info) for data, info in listed}
    if "data.pkl" not in members:
        raise corrupt("the archive has no data.pkl, so torch.save did not write it")
    if "byteorder" in members and read_member(*members["byteorder"]) == b"big":
        raise unsupported("it was saved on a big-endian machine")

    def locate(storage: Placeholder) -> tuple[str, FileSection]:
        dtype, key, size, _ = _storage_id(storage)
        if f"data/{key}" not in members:
            raise corrupt(f"the archive lacks the storage data/{key[:40]}")
        data, info = members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED:
            raise unsupported("its tensors were compressed after torch.save wrote them")
        if size > data.size:
            raise corrupt(f"the storage data/{key[:40]} needs {size:,} bytes and has {data.size:,}")
        return dtype, data

    root = read_pickle(io.BytesIO(read_member(*members["data.pkl"])), named)
    return ParsedFile(find_tensors(root, locate), checksums(listed))


def next_pickle(section: FileSection, named: set[str]) -> Any:
    """Read the pickle at the current position. If it runs off the end, the file is truncated."""
    try:
        return read_pickle(section, named)
    except Unreadable:
        if section.tell() < section.size:
            raise
        raise truncated(f"it ends at {section.size:,} bytes, inside a pickle") from None


def _storage_ids(root: Any) -> dict[str, tuple[str, int]]:
    """The dtype and size of every storage under `root`, in a tensor or not."""
    ids, seen, pending = {}, set(), [root]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Placeholder):
            pending += [value.args, value.state, value.items]
            if value.name == "persistent id" and value.args and value.args[0][0] == "storage":
                dtype, key, size, _ = _storage_id(value)
                ids[key] = dtype, size
    return ids


def _legacy(section: FileSection, named: set[str]) -> tuple[Any, dict[str, FileSection]]:
    """The object and the storages that follow the legacy format's magic number."""
    _, system, root, keys = (next_pickle(section, named) for _ in range(4))
    if not system.get("little_endian", True):
        raise unsupported("it was saved on a big-endian machine")
    ids, storages, end = _storage_ids(root), {}, section.tell()
    for key in keys:
        if not isinstance(key, str):
            raise TypeError("a storage's key is not text")
        storages[key] = section.within(end + 8, ids[key][1])
        end += 8 + ids[key][1]
    if end > section.size:
        raise truncated(f"its storages need {end:,} bytes and the file has {section.size:,}")
    return root, storages


def _read_pickles(section: FileSection, named: set[str]) -> ParsedFile:
    root, storages = next_pickle(section, named), dict[str, FileSection]()
    if isinstance(root, int) and root == _LEGACY_MAGIC:
        root, storages = _legacy(section, named)

    @functools.cache
    def embedded(content: Any) -> tuple[str, FileSection]:
        """`pickle.dump` puts each storage in a legacy file of its own, inside the pickle."""
        data = content if isinstance(content, bytes) else content.args[0].encode("latin-1")
        inner = FileSection(io.BytesIO(data), data, 0, len(data))
        next_pickle(inner, named)
        storage, found = _legacy(inner, named)
        dtype, key, _, _ = _storage_id(storage)
        return dtype, found[key]

    def locate(storage: Placeholder) -> tuple[str, FileSection]:
        match storage:
            case Placeholder(
                "torch.storage._load_from_bytes", [bytes() | Placeholder() as content]
            ):
                return embedded(content)
        dtype, key, _, view = _storage_id(storage)
        skipped = whole_number(view[1]) * item_size(dtype) if view else 0
        return dtype, storages[key].within(skipped, storages[key].size - skipped)

    return ParsedFile(find_tensors(root, locate))


def read_torch_file(section: FileSection) -> ParsedFile:
    head, named = section.peek(512), set[str]()
    with parsing("the saved object"):
        if head.startswith(ZIP_MAGIC):
            parsed = _read_zip(section, named)
        elif ZIP_MAGIC.startswith(head):
            raise truncated(f"it has only {section.size} bytes")
        elif head.startswith((b"\x80", b"(", b"c", b"}")):
            parsed = _read_pickles(section, named)
        elif head[257:262] == b"ustar":
            raise unsupported("it is a tar archive")
        else:
            raise corrupt(f"it starts with {head[:12]!r}, which torch.save never writes")
    parsed.placeholders = not_understood(named)
    return parsed
