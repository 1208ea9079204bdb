"""Checks of a readable checkpoint: NaN and Inf, empty adapters, prefixes and missing weights."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from distprobe.checkpoint.manifest.records import CheckpointRecord, TensorRecord
from distprobe.checkpoint.problems import Problem
from distprobe.checkpoint.read.contents import Contents
from distprobe.checkpoint.read.roles import (
    is_named_like_weights,
    is_optimizer_moment,
    is_state_file,
)
from distprobe.format.names import unwrapped
from distprobe.format.wording import count

# An attention mask blocks with -inf. A bound, an observer's range and a best score start at ±inf.
_BOUND = r"(min|max|low|high|lower|upper|lo|hi|lb|ub|bounds?|limits?|range|thresh(old)?s?|best)"
_NAMED_AS_BOUND = re.compile(rf"(.*_)?{_BOUND}(_(vals?|values?|\d+))?|.*mask(?!_(tok|emb)).*", re.I)
_NAMED_AS_SMALL_BOUND = re.compile(rf"_?{_BOUND}_.*", re.I)
_NAMED_AS_SCORE = re.compile(
    r"(^|[._])(best|loss|score|metric|ppl|perplexity)(_|$)|(^|\.)best\.", re.I
)
# The factor that starts at zero. For an embedding that is A.
_ZERO_FACTOR = re.compile(r"(^|[._])(lora[._](B|b|up)|lora_embedding_A)(\.|$)")
_ADAPTER_FILE = re.compile(r"adapter|lora(?![a-z])", re.I)


def _is_scalar_state(tensor: TensorRecord) -> bool:
    """True for a number that a trainer keeps beside the weights, such as its best score."""
    return tensor.weight is None and tensor.numel == 1 and "exp_avg" not in tensor.name


def _may_be_infinite(tensor: TensorRecord) -> bool:
    """Whether the tensor's name or values show it to be a mask, a bound or a score."""
    last = tensor.name.rpartition(".")[2]
    if _is_scalar_state(tensor):
        return True
    if tensor.l2 == 0 and len(tensor.shape) > 1 and 1 < tensor.n_inf < tensor.numel:
        return True
    if is_optimizer_moment(tensor.name) or last in ("weight", "bias"):
        return False
    return bool(
        _NAMED_AS_BOUND.fullmatch(last)
        or (len(tensor.shape) <= 1 and _NAMED_AS_SMALL_BOUND.fullmatch(last))
        or (tensor.numel == 1 and _NAMED_AS_SCORE.search(tensor.name))
    )


def expected_infinities(record: CheckpointRecord) -> list[TensorRecord]:
    """The tensors whose infinities are taken as intended."""
    return [t for t in record.tensors if t.n_inf and not t.n_nan and _may_be_infinite(t)]


def non_finite(contents: Contents, record: CheckpointRecord) -> Iterator[Problem]:
    arrays = {(tensor.file, tensor.name) for tensor in contents.tensors if tensor.from_numpy}
    for tensor in record.tensors:
        if tensor.tied_to or not (tensor.n_nan or (tensor.n_inf and not _may_be_infinite(tensor))):
            continue
        # Metrics and predictions that are saved beside a model may well hold NaN.
        is_data = (
            (tensor.file, tensor.name) in arrays
            and tensor.weight is None
            and not is_optimizer_moment(tensor.name)
            and not tensor.name.endswith(("weight", "bias", "kernel"))
            and not (
                contents.formats[tensor.file] != "torch" and is_named_like_weights(tensor.file)
            )
        )
        found = (
            f"{tensor.name} holds {tensor.n_nan:,} NaN and {tensor.n_inf:,} Inf in "
            f"{count(tensor.numel, 'element')}"
        )
        if is_data or _is_scalar_state(tensor):
            message = f"{found}; it does not seem to be a weight or optimizer state"
            yield Problem("non_finite", tensor.file, message, tensor.name, "warning")
        else:
            message = f"{found}; go back to an earlier checkpoint"
            yield Problem("non_finite", tensor.file, message, tensor.name)


def wrapped_names(contents: Contents, record: CheckpointRecord) -> Iterator[Problem]:
    weights = {(tensor.file, tensor.name) for tensor in record.tensors if tensor.weight}
    wrapped = defaultdict(list)
    for tensor in contents.tensors:
        if (tensor.file, tensor.name) in weights and unwrapped(tensor.keys[-1]) != tensor.keys[-1]:
            wrapped[tensor.part].append(tensor)
    for first, *others in wrapped.values():
        message = (
            f"a wrapper's prefix is in {count(1 + len(others), 'name')}, such as {first.keys[-1]}, "
            "so a load with strict=False would skip them; save the unwrapped model's state_dict"
        )
        yield Problem("wrapped_names", first.file, message, first.name, "warning")


def adapters(contents: Contents, record: CheckpointRecord) -> Iterator[Problem]:
    faulty = {problem.path for problem in record.problems}
    filled = {tensor.file for tensor in record.tensors if tensor.numel}
    for file, kind in contents.formats.items():
        path = PurePosixPath(file)
        if kind in ("safetensors", "torch", "pickle") and file not in filled | faulty:
            configured = (contents.root / path.with_name("adapter_config.json")).is_file()
            if _ADAPTER_FILE.search(path.name) or (configured and kind == "safetensors"):
                message = (
                    "the adapter has no tensors, or only empty ones; gather its parameters on the "
                    "rank that saves, and save the PEFT model itself, unwrapped"
                )
                yield Problem("empty_adapter", file, message)
    factors: dict[str, list[TensorRecord]] = defaultdict(list)
    for tensor in record.tensors:
        if tensor.weight and tensor.numel and _ZERO_FACTOR.search(tensor.weight):
            factors[tensor.part].append(tensor)
    for found in factors.values():
        if all(t.min == t.max == 0 and not t.n_nan and not t.n_inf for t in found):
            message = (
                f"every LoRA B matrix ({len(found):,}) is zero, so the adapter changes nothing; "
                "check that it was trained, and saved after that"
            )
            yield Problem("untrained_adapter", found[0].file, message)


def _wants_weights(contents: Contents, file: str) -> bool:
    name = PurePosixPath(file).name
    keys = contents.json_keys.get(file, ())
    return name == "adapter_config.json" or (name == "config.json" and "architectures" in keys)


def absent_weights(contents: Contents, record: CheckpointRecord) -> Iterator[Problem]:
    """Folders that describe a model and hold none, and checkpoints with nothing in them."""
    if any(problem.severity == "error" for problem in record.problems):
        return
    if not contents.files:
        yield Problem("missing_file", ".", "the folder has no files; check the path and the save")
        return
    with_tensors = {tensor.file for tensor in record.tensors} | {p.path for p in record.problems}
    holders = [
        PurePosixPath(file)
        for file in contents.files
        if (
            file in with_tensors
            or contents.formats.get(file) in ("safetensors", "torch", "dcp")
            or file.endswith(".bin")
        )
        and not is_state_file(PurePosixPath(file).name)
        and not file.endswith("training_args.bin")
    ]
    for file in contents.files if contents.path.is_dir() else ():
        folder = PurePosixPath(file).parent
        if _wants_weights(contents, file) and not any(h.is_relative_to(folder) for h in holders):
            wanted = "adapter_model" if "adapter_" in PurePosixPath(file).name else "model"
            message = f"{file} describes a model, and no weights lie beside it; restore them"
            yield Problem("missing_file", str(folder / f"{wanted}.safetensors"), message)
