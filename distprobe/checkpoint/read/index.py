"""Checks sharded checkpoints against their index file and the numbers in their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from distprobe.checkpoint.problems import Problem, corrupt
from distprobe.format.text import read_json
from distprobe.format.wording import count, some

MAX_JSON = 100_000_000
_NUMBERED = re.compile(r"-(\d{5})-of-(\d{5})(?=\.[^/]*$)")


def is_index(name: str) -> bool:
    return bool(re.search(r"\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json$", name))


def weight_map(path: Path) -> dict[str, str]:
    """The shard that an index gives for each tensor."""
    if path.stat().st_size > MAX_JSON:
        raise corrupt(f"the index has over {MAX_JSON:,} bytes")
    match read_json(path):
        case {"weight_map": dict(shards)} if all(isinstance(s, str) for s in shards.values()):
            return shards
    raise corrupt("the index has no weight_map from tensors to files")


def shard_set(file: str) -> str:
    """`model.safetensors` for `model-00001-of-00003.safetensors`."""
    return _NUMBERED.sub("", file)


def by_shard(index: str, shards: Mapping[str, str]) -> dict[str, set[str]]:
    """The tensors that an index lists for each file, named relative to the checkpoint."""
    listed = defaultdict(set)
    for tensor, shard in shards.items():
        listed[shard].add(tensor)
    return {str(PurePosixPath(index).parent / shard): names for shard, names in listed.items()}


def index_problems(
    index: str, listed: dict[str, set[str]], files: Mapping[str, Path], held: dict[str, set[str]]
) -> Iterator[Problem]:
    """Where an index and its shards disagree. `held` has the tensor names of each file read."""
    everywhere = set().union(*listed.values())
    for shard, names in sorted(listed.items()):
        if shard not in files:
            message = f"{index} names this shard for {some(sorted(names))}, and it is not there"
            yield Problem("missing_file", shard, f"{message}; restore it")
        elif shard in held:
            remedy = "the index and the shards may come from different saves"
            for name in sorted(names - held[shard]):
                message = f"{index} puts {name} in this shard, which lacks it; {remedy}"
                yield Problem("index_mismatch", shard, message, name)
            for name in sorted(held[shard] - everywhere):
                message = f"it holds {name}, which {index} does not list; {remedy}"
                yield Problem("index_mismatch", shard, message, name)


def numbering_problems(files: Mapping[str, Path], indexed: set[str]) -> Iterator[Problem]:
    """The missing shards and index of `-00001-of-00003` files that no index lists."""
    sets = defaultdict(list)
    for file in files:
        # DCP's Hugging Face writer numbers by rank, and a rank may have nothing for a file.
        found = _NUMBERED.search(file)
        if found and file not in indexed and not PurePosixPath(file).name.startswith("shard-"):
            sets[file[: found.start()], int(found[2]), file[found.end() :]].append(int(found[1]))
    for (stem, total, suffix), numbers in sets.items():
        if suffix not in (".safetensors", ".bin", ".pt", ".pth", ".gguf"):
            continue
        first = min(1, *numbers)
        absent = sorted(set(range(first, first + total)) - set(numbers))
        names = [f"{stem}-{number:05d}-of-{total:05d}{suffix}" for number in absent]
        if names:
            message = f"{count(total, 'shard')} were saved, and {some(names)} cannot be found"
            yield Problem("missing_file", names[0], f"{message}; restore them")
        # llama.cpp finds the parts of a split model by their numbers.
        configured = suffix != ".gguf" and str(PurePosixPath(stem).parent / "config.json") in files
        if configured and not any(f.startswith(f"{stem}{suffix}.index") for f in files):
            message = "the shards beside config.json have no index, so they will not load"
            yield Problem("missing_file", f"{stem}{suffix}.index.json", f"{message}; restore it")
