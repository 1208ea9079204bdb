"""Tells a model's weights from the rest of a checkpoint, and names them as the model does."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from distprobe.checkpoint.formats.stored import StoredTensor
from distprobe.format.names import unwrapped

# Keys that hold a state dict, the likeliest first.
STATE_DICT_KEYS = (
    *("state_dict", "model", "model_state_dict", "model_state", "module", "net", "network"),
    *("model_weights", "weights", "params"),
)
# Prefixes that a wrapper, a task head or a trainer adds to a model's own names.
_GENERIC_PREFIXES = frozenset(
    {*STATE_DICT_KEYS, "app", "base_model", "transformer", "_forward_module", ""}
)
_STATE = re.compile(
    r"(?<![a-z])(optim|optimi[sz]er|ema|swa|rng|random_state|scheduler|scaler)s?(?![a-z])", re.I
)
_STATE_KEY = re.compile(
    r"opt(_\w+)?|\w+_opt|callbacks|loops|hyper_parameters|param_groups|grads?|gradients|momentum"
    r"|shadow\w*|averag\w+|exp_avg\w*|frozen_param_fragments",
    re.I,
)
_MOMENT = re.compile(r"(^|[./])(exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer)$")
_TOKEN_TABLE = re.compile(
    r"(^|_)(wte|shared|embed_in|embed_tokens|emb|embed|embeddings?|embedding_table|tok|tokens?)$"
)
_OTHER_TABLE = re.compile(r"pos|type|patch|segment|time|class|label|speaker|cls|mask")
_STANDARD_FILE = re.compile(r"((pytorch_|adapter_)?model|consolidated|weights)\.\w+|\.metadata")
_WEIGHT_FILE = re.compile(r"model|weight|param|checkpoint|ckpt|state_dict|adapter", re.I)
_QUANT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")


def is_named_like_weights(file: str) -> bool:
    """Whether a file's own name says that it holds a model or its training state."""
    name = file.rpartition("/")[2]
    return bool(_WEIGHT_FILE.search(name) or _STATE.search(name))


def is_optimizer_moment(name: str) -> bool:
    return bool(_MOMENT.search(name))


def mark_packed(tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    """Mark the 4-bit weights of bitsandbytes that are kept in a float dtype, as FSDP needs."""
    states = ((tensor.part, _QUANT_STATE.fullmatch(tensor.name)) for tensor in tensors)
    packed = {(part, found[1]) for part, found in states if found}
    return [
        replace(tensor, packed=True)
        if (tensor.part, tensor.name) in packed and "float" in tensor.dtype
        else tensor
        for tensor in tensors
    ]


def is_state_file(file: str) -> bool:
    """Whether a file's name, or a folder's, says that it holds training state or EMA weights."""
    return bool(_STATE.search(file))


def is_weight_average(file: str) -> bool:
    return any(word.lower() in ("ema", "swa") for word in _STATE.findall(file))


def is_state_key(key: str) -> bool:
    return bool(_STATE.search(key) or _STATE_KEY.fullmatch(key))


def is_generic_prefix(prefix: str) -> bool:
    """True for a prefix such as `model.` or `state_dict.`, which could precede any model."""
    return all(part in _GENERIC_PREFIXES for part in prefix.split("."))


def is_standard_file(part: str) -> bool:
    """Whether loaders look for a model's weights under this name."""
    return bool(_STANDARD_FILE.fullmatch(part))


def is_token_table(name: str) -> bool:
    """Whether `name` is a usual name for the token embedding, such as `wte.weight`."""
    module = name.removesuffix(".weight").rpartition(".")[2].lower()
    return bool(_TOKEN_TABLE.search(module)) and not _OTHER_TABLE.search(module)


def prefixes(name: str) -> list[str]:
    """The prefixes of `name` that a wrapper could have added, shortest first, from ''."""
    found, parts = [""], name.split(".")[:-1]
    for depth, part in enumerate(parts[:6]):
        # A number is a layer's index, except as the first part, where it may be a pipeline stage.
        if depth and part.isdigit():
            break
        found.append(f"{found[-1]}{part}.")
    return found


def _weights(
    paths: dict[int, tuple[str, ...]], averages: bool = False
) -> dict[int, tuple[str, ...]]:
    """Pick the weights among one container's tensors, and drop outer keys such as `state_dict`."""
    direct = {number: keys for number, keys in paths.items() if len(keys) == 1}
    nested: dict[str, dict[int, tuple[str, ...]]] = defaultdict(dict)
    for number, keys in paths.items():
        if len(keys) > 1 and (
            "." in keys[0] or not is_state_key(keys[0]) or (averages and is_weight_average(keys[0]))
        ):
            nested[keys[0]][number] = keys[1:]
    models = [
        key
        for key, below in nested.items()
        if any(keys[-1].endswith(("weight", "bias")) for keys in below.values())
    ]
    holder = next((key for key in STATE_DICT_KEYS if key in nested), None)
    if holder is None and len(models or nested) == 1:
        (holder,) = models or nested
    # If this level is itself a state dict, a dict inside it is a weight, such as a quantised one.
    own = any("." in key or key in ("weight", "bias") for (key,) in direct.values())
    if holder is None or own or (direct and holder not in (*STATE_DICT_KEYS, *models)):
        return direct | {number: paths[number] for below in nested.values() for number in below}
    others = {number: paths[number] for key in models if key != holder for number in nested[key]}
    return _weights(nested[holder]) | others


def weight_keys(tensors: Sequence[StoredTensor]) -> list[str | None]:
    """For each tensor its name in the model, or None if it is no weight or buffer.

    If nothing else is there, EMA weights or a file named like training state count as weights.
    NumPy arrays count only where torch's tensors hold no model, since beside one they are
    usually metrics or random state.
    """
    own = _weight_keys(tensors, with_arrays=False)
    holders = {tensor.part for tensor, key in zip(tensors, own, strict=True) if key is not None}
    if all(map(is_state_file, holders)) and any(tensor.from_numpy for tensor in tensors):
        return _weight_keys(tensors, with_arrays=True)
    return own


def _weight_keys(tensors: Sequence[StoredTensor], *, with_arrays: bool) -> list[str | None]:
    parts: dict[str, dict[int, tuple[str, ...]]] = defaultdict(dict)
    for number, tensor in enumerate(tensors):
        if tensor.from_numpy and not with_arrays:
            continue
        if not _MOMENT.search(tensor.name) and not tensor.name.startswith("optimizer."):
            parts[tensor.part][number] = tensor.keys
    found = {part: _weights(paths) for part, paths in parts.items()}
    if not any(found.values()):
        found = {part: _weights(paths, averages=True) for part, paths in parts.items()}
    chosen = [part for part in found if found[part] and not is_state_file(part)] or list(found)
    keys: list[str | None] = [None] * len(tensors)
    for part in chosen:
        names = {n: unwrapped(".".join(map(unwrapped, path))) for n, path in found[part].items()}
        # If `module.w` and `w` both exist, `module` is a real submodule, so the names are kept.
        distinct = len(set(names.values())) == len(names)
        for number, name in names.items():
            keys[number] = name if distinct else tensors[number].name
    return keys
