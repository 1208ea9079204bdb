"""Reads a folder that torch.distributed.checkpoint wrote."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from distprobe.checkpoint.formats.pickled_tensors import not_understood, short_name
from distprobe.checkpoint.formats.pickles import attributes
from distprobe.checkpoint.formats.section import FileSection, InMemory, open_section
from distprobe.checkpoint.formats.stored import (
    Block,
    ParsedFile,
    Shape,
    StoredTensor,
    as_shape,
    in_one_block,
    item_size,
    whole_number,
)
from distprobe.checkpoint.formats.torch_file import next_pickle, read_torch_file
from distprobe.checkpoint.problems import (
    Problem,
    collect_problems,
    corrupt,
    parsing,
    truncated,
    unsupported,
)
from distprobe.format.wording import count, some

# With `use_collectives=False`, each rank writes its own `__N.metadata`.
METADATA = re.compile(r"(__\d+)?\.metadata")


@dataclass(frozen=True)
class _Item:
    """One `torch.save` record in a .distcp file: a chunk of a tensor, or any other object."""

    name: str
    origin: Shape | None
    offset: int
    length: int
    transformed: bool


@dataclass
class _Metadata:
    """The tensors that `.metadata` lists, their chunks' shapes, and the records in each file."""

    tensors: dict[str, StoredTensor]
    chunks: dict[tuple[str, Shape], Shape]
    items: dict[str, list[_Item]]
    # Each entry's path through the nested dicts that were saved.
    keys: dict[str, tuple[str, ...]]


def _text(value: Any) -> str:
    if not isinstance(value, str | int):
        raise TypeError("a name is not text")
    return str(value)


def _add_metadata(plan: _Metadata, root: Any) -> None:
    metadata = attributes(root)
    paths = metadata.get("planner_data")
    for name, entry in metadata["state_dict_metadata"].items():
        keys = paths.get(name, (name,)) if isinstance(paths, dict) else (name,)
        plan.keys[name := _text(name)] = tuple(map(_text, keys))
        if short_name(entry) != "TensorStorageMetadata":
            continue
        fields = attributes(entry)
        state = fields["properties"].state
        dtype = short_name(state["dtype"] if isinstance(state, dict) else state[0])
        item_size(dtype)
        tensor = in_one_block(dtype, as_shape(fields["size"]), InMemory(b""), 0)
        plan.tensors[name] = replace(tensor, keys=plan.keys[name], blocks=())
        for chunk in map(attributes, fields["chunks"]):
            origin, shape = as_shape(chunk["offsets"]), as_shape(chunk["sizes"])
            ends = zip(origin, shape, tensor.shape, strict=True)
            if any(start + size > end for start, size, end in ends) and 0 not in shape:
                raise corrupt(f"a chunk of {name[:200]} lies outside its shape")
            if 0 not in shape:
                plan.chunks[name, origin] = shape
    for index, stored in metadata["storage_data"].items():
        key, info = attributes(index), attributes(stored)
        start = None if key.get("offset") is None else as_shape(key["offset"])
        extent = whole_number(info["offset"]), whole_number(info["length"])
        item = _Item(_text(key["fqn"]), start, *extent, bool(info.get("transform_descriptors")))
        plan.items[_text(info["relative_path"])].append(item)


def _read_items(
    section: FileSection, items: list[_Item], plan: _Metadata, parsed: ParsedFile, file: str
) -> dict[tuple[str, Shape], Block]:
    """The chunks in one .distcp file. Tensors inside its other objects are added to `parsed`."""
    if (end := max(item.offset + item.length for item in items)) > section.size:
        raise truncated(f"the metadata describes {end:,} bytes and the file has {section.size:,}")
    blocks = {}
    for item in items:
        if item.transformed:
            raise unsupported("a stream extension compressed or encoded it")
        record = read_torch_file(section.within(item.offset, item.length))
        parsed.checksums += record.checksums
        parsed.placeholders |= record.placeholders
        parsed.unread += record.unread
        if item.name not in plan.tensors:
            outer = plan.keys.get(item.name, (item.name,))
            parsed.tensors += [
                replace(t, keys=(*outer, *t.keys), file=file) for t in record.tensors
            ]
        if item.origin is None or (item.name, item.origin) not in plan.chunks:
            continue
        expected = plan.tensors[item.name].dtype, plan.chunks[item.name, item.origin]
        if [(tensor.dtype, tensor.shape) for tensor in record.tensors] != [expected]:
            raise corrupt(f"its chunk of {item.name[:200]} is not the one that the metadata lists")
        blocks[item.name, item.origin] = replace(record.tensors[0].blocks[0], origin=item.origin)
    return blocks


def read_dcp(metadata: list[str], files: Mapping[str, Path]) -> ParsedFile:
    """The tensors of one DCP folder. A path in the metadata is opened only if it is in `files`."""
    parsed, plan = ParsedFile(), _Metadata({}, {}, defaultdict(list), {})
    folder, named = PurePosixPath(metadata[0]).parent, set[str]()
    for name in metadata:
        with collect_problems(parsed.problems, name), open_section(files[name]) as section:
            root = next_pickle(section, named)
            with parsing("DCP's metadata"):
                _add_metadata(plan, root)
    # The metadata always records the path that it was saved to.
    # Every index holds a path and an enum, which early releases of Python 3.11 pickle as a getattr.
    usual = ("pathlib", "builtins.getattr")
    parsed.placeholders = {name for name in not_understood(named) if not name.startswith(usual)}
    if parsed.problems:
        return parsed

    blocks: dict[str, dict[Shape, tuple[Block, str]]] = defaultdict(dict)
    for relative, items in sorted(plan.items.items()):
        if (file := str(folder / relative)) not in files:
            held = some(sorted({item.name for item in items}))
            message = f"{metadata[0]} names this file for {held}, and it is not there; restore it"
            parsed.problems.append(Problem("missing_file", file, message))
            continue
        with collect_problems(parsed.problems, file), open_section(files[file]) as section:
            for (name, origin), block in _read_items(section, items, plan, parsed, file).items():
                blocks[name].setdefault(origin, (block, file))

    explained = bool(parsed.problems)
    for name, tensor in plan.tensors.items():
        found = [blocks[name][origin] for origin in sorted(blocks[name])]
        held_count = sum(math.prod(block.shape) for block, _ in found)
        if held_count == math.prod(tensor.shape):
            file = found[0][1] if found else metadata[0]
            parsed.tensors.append(replace(tensor, blocks=tuple(b for b, _ in found), file=file))
        elif not explained:
            message = (
                f"the chunks of {name} hold {count(held_count, 'element')} and its shape is "
                f"{list(tensor.shape)}; save it again, on every rank"
            )
            parsed.problems.append(Problem("index_mismatch", metadata[0], message, name))
    return parsed
