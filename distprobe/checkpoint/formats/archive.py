"""Reads the zip archives that hold tensors: `torch.save`, TorchScript, `.pt2` and `.npz`."""

import json
import re
from dataclasses import replace
from typing import Any

from distprobe.checkpoint.formats.numpy_file import NPY_MAGIC
from distprobe.checkpoint.formats.other_formats import unread_format
from distprobe.checkpoint.formats.pickled_tensors import dense_view
from distprobe.checkpoint.formats.section import FileSection
from distprobe.checkpoint.formats.stored import ParsedFile
from distprobe.checkpoint.formats.torch_file import (
    is_torch_file,
    read_npy,
    read_torch_archive,
    read_torch_file,
    require_little_endian,
)
from distprobe.checkpoint.formats.zip_file import (
    ZIP_MAGIC,
    Member,
    checksums,
    in_top_folder,
    list_members,
)
from distprobe.checkpoint.problems import Unreadable, corrupt, parsing, truncated, unsupported

# An archive with no members is only its closing record.
_EMPTY_ZIP = b"PK\x05\x06"
# torch.export's own numbering, from `ScalarType` in its serialisation schema.
_EXPORT_DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32"), 1)),
    **dict(enumerate(("float64", "complex32", "complex64", "complex128", "bool", "bfloat16"), 8)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"), 28)),
    **dict(enumerate(("float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"), 32)),
}
_EXPORT_CONFIG = re.compile(r"(data/(?:weights|constants))/(.+)_(?:weights|constants)_config\.json")
# What an exported program was traced with. It is no part of the model.
_EXAMPLE_INPUTS = re.compile(r"(^|/)(data/sample_inputs/|serialized_example_inputs)")
# Where exported programs kept their weights before torch 2.9.
_WHOLE_STATE_DICT = re.compile(
    r"(^|/)(data/(weights|constants)/model(\.pt)?|serialized_(state_dict|constants)\.\w+)$"
)


def is_archive(section: FileSection) -> bool:
    return section.peek(4) in (ZIP_MAGIC, _EMPTY_ZIP)


def _add_nested(parsed: ParsedFile, nested: ParsedFile, keys: tuple[str, ...]) -> None:
    """Add what one member holds, under `keys`. The outer archive's checksum covers its bytes."""
    parsed.tensors += [replace(tensor, keys=(*keys, *tensor.keys)) for tensor in nested.tensors]
    parsed.placeholders |= nested.placeholders
    parsed.unread += nested.unread


def _read_exported_tensor(entry: Any, member: Member) -> ParsedFile:
    """One weight or constant of an exported program: raw bytes, or what `torch.save` wrote."""
    data = member.content()
    if entry["use_pickle"]:
        if not is_torch_file(data):
            raise unsupported("it is a custom object")
        return read_torch_file(data)
    meta = entry["tensor_meta"]
    if meta["dtype"] not in _EXPORT_DTYPES:
        raise unsupported(f"it has the unknown dtype number {str(meta['dtype'])[:20]}")
    shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    if not data.size and 0 not in shape:
        raise unsupported("it was exported as a fake tensor, with no data")
    first = meta["storage_offset"]["as_int"]
    return ParsedFile([dense_view(_EXPORT_DTYPES[meta["dtype"]], data, first, shape, strides)])


def _read_exported_tensors(members: dict[str, Member], parsed: ParsedFile) -> set[str]:
    """Add the tensors that a `.pt2` archive's configs list, and return the members used."""
    used = set()
    for config in filter(None, map(_EXPORT_CONFIG.fullmatch, members)):
        folder, model = config.groups()
        for name, entry in json.loads(members[config[0]].read())["config"].items():
            path = f"{folder}/{entry['path_name'][:1000]}"
            if path not in members:
                raise corrupt(f"the archive lacks {path}, which holds {name[:200]}")
            used.add(members[path].name)
            with parsed.skipping_unsupported(name):
                keys = (name,) if model == "model" else (model, name)
                _add_nested(parsed, _read_exported_tensor(entry, members[path]), keys)
    return used


def _read_member(member: Member, parsed: ParsedFile) -> None:
    """Read a member by its content, or note it as unread if it looks like weights."""
    if not member.is_readable:
        if member.name.endswith(".npy") or unread_format(member.name, b"", member.info.file_size):
            raise unsupported("it is encrypted, or compressed by another method than deflate")
        return
    data = member.content()
    head = data.peek(512)
    if head.startswith(NPY_MAGIC) or member.name.endswith(".npy"):
        parsed.format = parsed.format or "numpy"
        _add_nested(parsed, read_npy(data), (member.name.removesuffix(".npy"),))
    elif is_torch_file(data) and not member.is_deflated:
        parsed.format = parsed.format or "torch"
        keys = () if _WHOLE_STATE_DICT.search(member.name) else (member.name,)
        _add_nested(parsed, read_torch_file(data), keys)
    elif kind := unread_format(member.name, head, data.size):
        raise unsupported(f"it is {kind}")


def read_archive(section: FileSection) -> ParsedFile:
    """Read a zip archive as what its members show it to be."""
    if section.size < 4 and ZIP_MAGIC.startswith(section.peek(4)):
        raise truncated(f"it has only {section.size} bytes")
    if not is_archive(section):
        raise corrupt(f"it starts with {section.peek(12)!r}, and is no zip archive")
    with parsing("the archive"):
        listed = list_members(section)
        members = in_top_folder(listed)
        if "data.pkl" in members and {"version", ".data/version"} & members.keys():
            return replace(read_torch_archive(listed), format="torch")
        parsed, used = ParsedFile(checksums=checksums(listed)), set()
        if "archive_format" in members:
            require_little_endian(members)
            parsed.format, used = "pt2", _read_exported_tensors(members, parsed)
        for member in listed:
            if member.name in used or _EXAMPLE_INPUTS.search(member.name):
                continue
            try:
                with parsed.skipping_unsupported(member.name):
                    _read_member(member, parsed)
            except Unreadable as error:
                raise Unreadable(error.problem, f"in {member.name[:200]}, {error}") from None
    return parsed
