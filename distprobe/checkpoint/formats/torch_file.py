"""Reads the files that are built around a pickle.

`torch.save` writes a zip archive or, before torch 1.6, pickles and then storages. TorchScript uses
the same archive. `pickle.dump` and `np.save` of an object keep the data inside the pickle.
"""

import functools
import io
import re
from dataclasses import replace
from typing import Any

from distprobe.checkpoint.formats.numpy_file import (
    holds_floats,
    pickled_bytes,
    read_npy_header,
    stored_array,
)
from distprobe.checkpoint.formats.other_formats import is_compressed
from distprobe.checkpoint.formats.pickle_size import check_opcode_count
from distprobe.checkpoint.formats.pickled_tensors import find_tensors, not_understood, storage_dtype
from distprobe.checkpoint.formats.pickles import Placeholder, read_pickle
from distprobe.checkpoint.formats.section import FileSection, InMemory
from distprobe.checkpoint.formats.stored import ITEM_SIZES, ParsedFile, item_size, whole_number
from distprobe.checkpoint.formats.zip_file import (
    ZIP_MAGIC,
    Member,
    checksums,
    in_top_folder,
    list_members,
)
from distprobe.checkpoint.problems import (
    OverLimit,
    Unreadable,
    corrupt,
    parsing,
    truncated,
    unsupported,
)

# Protocol 2 and later name themselves. Earlier ones start with a container, a class or a literal.
_PICKLE_START = re.compile(rb"[\x80(c}\])]|[IFL]-?\d|[KMJGXUN].*\.$|[SV].*\np\d", re.S)
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def is_torch_file(section: FileSection) -> bool:
    head = section.peek(512)
    if head.startswith(ZIP_MAGIC):
        name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return name.endswith(b"/data.pkl")
    return head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def is_pickle(section: FileSection) -> bool:
    """True for a whole pickle of protocol 2 or later that starts a container or an object."""
    starts = re.match(
        rb"\x80([\x02\x03]|[\x04\x05]\x95.{4}\0{4})[}\](c\x8c]", section.peek(12), re.S
    )
    return bool(starts) and section.within(section.size - 1, 1).read() == b"."


def _storage_id(storage: Placeholder) -> tuple[str, str, int, Any]:
    """A storage's dtype, key and size in bytes, and the range of it that a legacy view takes."""
    (saved,) = storage.args or ()
    _, kind, key, _, numel, *view = saved
    if not isinstance(key, str | int):
        raise TypeError("a storage's key is not text")
    dtype = storage_dtype(kind)
    return dtype, str(key), whole_number(numel) * item_size(dtype), view[0] if view else None


def require_little_endian(members: dict[str, Member]) -> None:
    if "byteorder" in members and members["byteorder"].read() == b"big":
        raise unsupported("it was saved on a big-endian machine")


def _read_archived_pickle(members: dict[str, Member], name: str, named: set[str]) -> ParsedFile:
    """The tensors of `NAME.pkl`, whose storages are the members under `NAME/`."""

    def locate(storage: Placeholder) -> tuple[str, FileSection]:
        dtype, key, size, _ = _storage_id(storage)
        # TorchScript saves a storage once, even if both of its pickles use it.
        member = members.get(f"{name}/{key}") or members.get(f"constants/{key}" * ("." in key))
        if member is None:
            raise corrupt(f"the archive lacks the storage {name}/{key[:40]}")
        if size > (data := member.content()).size:
            raise corrupt(
                f"the storage {name}/{key[:40]} needs {size:,} bytes and has {data.size:,}"
            )
        return dtype, data

    pickle = members[f"{name}.pkl"]
    check_opcode_count(pickle.content())
    return find_tensors(read_pickle(io.BytesIO(pickle.read()), named), locate)


def read_torch_archive(listed: list[Member]) -> ParsedFile:
    """The tensors of a zip archive from `torch.save` or `torch.jit.save`."""
    members, named = in_top_folder(listed), set[str]()
    if "data.pkl" not in members:
        raise corrupt("the archive has no data.pkl, so torch.save did not write it")
    require_little_endian(members)
    parsed = _read_archived_pickle(members, "data", named)
    # Freezing a TorchScript module moves its weights here. Its code calls them CONSTANTS.c0 and on.
    if "constants.pkl" in members:
        constants = _read_archived_pickle(members, "constants", named)
        parsed.tensors += [replace(t, keys=(f"CONSTANTS.c{t.name}",)) for t in constants.tensors]
        parsed.unread += constants.unread
    return replace(parsed, checksums=checksums(listed), placeholders=not_understood(named))


def next_pickle(section: FileSection, named: set[str]) -> Any:
    """Read the pickle at the current position. If it runs off the end, the file is truncated."""
    check_opcode_count(section.rest())
    try:
        return read_pickle(section, named)
    except OverLimit:
        raise
    except Unreadable:
        if any(name.startswith("joblib.") for name in named):
            raise unsupported("joblib wrote it, with its arrays between the opcodes") from None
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


def _read_pickles(section: FileSection) -> ParsedFile:
    """The tensors of a legacy `torch.save` file, or of a plain pickle."""
    named, storages = set[str](), dict[str, FileSection]()
    root = next_pickle(section, named)
    if legacy := isinstance(root, int) and root == _LEGACY_MAGIC:
        root, storages = _legacy(section, named)

    @functools.cache
    def embedded(content: Any) -> tuple[str, FileSection]:
        """`pickle.dump` puts each storage in a legacy file of its own, inside the pickle."""
        inner = InMemory(pickled_bytes(content)).section()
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

    parsed = find_tensors(root, locate)
    if not legacy and (left := section.rest().size) > 1:
        parsed.unread.append((f"the last {left:,} bytes", "they follow the end of the pickle"))
    return replace(parsed, placeholders=not_understood(named), format=None if legacy else "pickle")


def read_torch_file(section: FileSection) -> ParsedFile:
    head = section.peek(512)
    with parsing("the saved object"):
        if head.startswith(ZIP_MAGIC):
            return read_torch_archive(list_members(section))
        if ZIP_MAGIC.startswith(head):
            raise truncated(f"it has only {section.size} bytes")
        if head[257:262] == b"ustar":
            raise unsupported("it is a tar archive")
        if is_compressed(head):
            raise unsupported("it is a compressed file")
        if _PICKLE_START.match(head):
            return _read_pickles(section)
    raise corrupt(f"it starts with {head[:12]!r}, which neither torch.save nor pickle writes")


def read_npy(section: FileSection) -> ParsedFile:
    """The array in a `.npy` file, or the tensors in the objects that it pickled."""
    with parsing("the array"):
        shape, fortran, dtype = read_npy_header(section)
        data = section.rest()
        if dtype.hasobject:
            parsed = _read_pickles(data)
            # `np.save(path, state_dict)` wraps the dict in an array of one element.
            tensors = [replace(t, keys=t.keys if shape else t.keys[1:]) for t in parsed.tensors]
            return replace(parsed, tensors=tensors, format=None)
        if dtype.name not in ITEM_SIZES:
            if holds_floats(dtype):
                raise unsupported(f"it holds an array of the dtype {str(dtype)[:60]}")
            return ParsedFile()
        big_endian = dtype.byteorder == ">"
        array = stored_array(dtype.name, shape, data, fortran=fortran, big_endian=big_endian)
        return ParsedFile([array])
