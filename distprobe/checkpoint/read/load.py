"""Loads a checkpoint's weights into memory."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from distprobe.checkpoint.formats.stored import StoredTensor
from distprobe.checkpoint.problems import Problem, collect_problems
from distprobe.checkpoint.read.contents import Contents, open_checkpoint
from distprobe.checkpoint.read.roles import is_standard_file, is_state_file, weight_keys
from distprobe.format.errors import DistprobeWarning, InputError
from distprobe.format.wording import some

if TYPE_CHECKING:
    import torch

_LOADED_FIRST = ("safetensors", "torch", "dcp")


def _one_model(path: Path, parts: dict[str, dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """The weights that a loader would take from a folder that may hold several sets."""
    depth = min(part.count("/") for part in parts)
    chosen = [part for part in parts if part.count("/") == depth]
    if standard := [part for part in chosen if is_standard_file(part)]:
        chosen = [min(standard, key=lambda part: ("adapter" in part, ".safetensors" not in part))]
    weights: dict[str, StoredTensor] = {}
    for part in chosen:
        if shared := weights.keys() & parts[part].keys():
            # With a file for each rank, a tensor that is not sharded is in all of them.
            if any("*" in name for name in chosen):
                continue
            raise InputError(
                f"{path} holds several sets of weights: {min(shared)} is in both "
                f"{weights[min(shared)].file} and {parts[part][min(shared)].file}; give one of them"
            )
        weights |= parts[part]
    return weights


def _prevents_loading(problem: Problem, contents: Contents) -> bool:
    """False for a fault that leaves the weights whole, such as an unread copy in another format."""
    if is_state_file(problem.path):
        return False
    if problem.severity == "error":
        return True
    native = contents.formats.get(problem.path) in _LOADED_FIRST
    return native and problem.path not in contents.partly_read


def load_tensors(path: str | Path) -> dict[str, "torch.Tensor"]:
    """The weights and buffers in any supported format, under the unwrapped model's names."""
    from distprobe.checkpoint.read.stream import read_whole

    contents = open_checkpoint(Path(path).expanduser())
    parts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor, key in zip(contents.tensors, weight_keys(contents.tensors), strict=True):
        if key is not None:
            parts[tensor.part][key] = tensor
    faults = [p for p in contents.problems if not parts or _prevents_loading(p, contents)]
    if faults:
        raise InputError(f"cannot load {path}: {faults[0]}")
    if not parts:
        raise InputError(
            f"{path} holds no weights; give a safetensors or torch.save file, or a folder of them"
        )
    native = {t.part for t in contents.tensors if contents.formats.get(t.file) in _LOADED_FIRST}
    # A GGUF or exported copy beside a model is not part of it.
    parts = {part: found for part, found in parts.items() if part in native} or parts
    weights = _one_model(contents.path, parts)
    if pieces := [key for key, tensor in weights.items() if tensor.place]:
        raise InputError(
            f"{path} holds only some ranks' pieces of {some(pieces)}; "
            "give a folder with every rank's file"
        )
    files = {tensor.file for tensor in weights.values()}
    for note in [*contents.notes, *map(str, contents.problems)]:
        if note.partition(": ")[0] in files:
            warnings.warn(note, DistprobeWarning, stacklevel=2)
    loaded, failures = {}, list[Problem]()
    for tensor in weights.values():
        with collect_problems(failures, tensor.file):
            if tensor.identity not in loaded:
                loaded[tensor.identity] = read_whole(tensor)
        if failures:
            raise InputError(f"cannot load {path}: {failures[0]}")
    return {key: loaded[tensor.identity] for key, tensor in weights.items()}
