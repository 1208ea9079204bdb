"""Finds a job's model, weights and tokenizer, and checks that they belong together."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.format.errors import ConfigError, InputError
from distprobe.format.text import read_json
from distprobe.format.wording import some
from distprobe.workload.config import GptSizes, HfModel, ModelChoice, ModelSource, TargetModel
from distprobe.workload.data.tokenizer import Tokenizer, load_tokenizer
from distprobe.workload.hub import transformers_loading
from distprobe.workload.model.checkpoints import (
    TRAINER_STATE,
    WEIGHTS,
    TrainerState,
    checked_tokenizer,
    is_unchanged,
    latest_checkpoint,
    read_trainer_state,
)
from distprobe.workload.model.gpt import GPT

_CONTEXT_NAMES = ("context", "max_position_embeddings", "n_positions", "block_size", "max_seq_len")
_LISTED = 20
# BERT's checkpoints keep the next-sentence head, which a masked language model does not have.
_PRETRAINING_HEAD = re.compile(r"(^|\.)(pooler|seq_relationship)\.")
_CAUSAL_MARK = "_distprobe_causal"


@dataclass(frozen=True)
class ResolvedModel:
    """The model, checkpoint and tokenizer to load, once the checkpoint's own files were read."""

    model: ModelChoice
    checkpoint: Path | None
    # Only the built-in trainer's checkpoints have one.
    trainer_state: TrainerState | None
    tokenizer: Tokenizer | None
    allow_key_mismatch: bool


def _checkpoint(path: Path) -> Path:
    if path.name == WEIGHTS and (path.parent / TRAINER_STATE).is_file():
        return path.parent
    if (path / "run.json").is_file():
        if latest := latest_checkpoint(path / "checkpoints"):
            return latest
        # After an evaluation, runs/latest is its run, and still means the same weights.
        match read_json(path / "eval.json") if (path / "eval.json").is_file() else None:
            case {"checkpoint": str(evaluated)}:
                return Path(evaluated)
        raise InputError(f"the run {path} has no built-in checkpoint; give checkpoint=PATH")
    return latest_checkpoint(path) or path


def _tokenizer(
    given: str | None,
    model: ModelChoice,
    checkpoint: Path | None,
    trainer_state: TrainerState | None,
) -> Tokenizer | None:
    if checkpoint and trainer_state:
        own = checked_tokenizer(checkpoint, trainer_state)
        if given and not (other := load_tokenizer(given)).same_as(own):
            raise InputError(
                f"the tokenizer {given} (SHA-256 {other.sha256[:12]}) is not the one that "
                f"{checkpoint} was trained with ({own.sha256[:12]}); leave out tokenizer="
            )
        return own
    if given:
        return load_tokenizer(given)
    beside = checkpoint and (checkpoint if checkpoint.is_dir() else checkpoint.parent)
    if beside and any([*beside.glob("*.model"), *beside.glob("tokenizer.json")]):
        return load_tokenizer(beside)
    return load_tokenizer(model.path) if isinstance(model, HfModel) else None


def resolve_model(source: ModelSource) -> ResolvedModel:
    checkpoint = _checkpoint(source.checkpoint) if source.checkpoint else None
    trainer_state = read_trainer_state(checkpoint) if checkpoint else None
    model = source.model
    if isinstance(model, HfModel):
        model = HfModel(str(Path(model.path).expanduser()))
        with transformers_loading("model", model.path) as transformers:
            transformers.AutoConfig.from_pretrained(model.path, trust_remote_code=False)
    elif isinstance(model, GptSizes) and checkpoint:
        if trainer_state and trainer_state.gpt:
            model = trainer_state.gpt
        elif (checkpoint / "config.json").is_file():
            model = HfModel(str(checkpoint))
        elif trainer_state:
            raise ConfigError(f"{checkpoint} needs the model._target_ that it was trained with")
    tokenizer = _tokenizer(source.tokenizer, model, checkpoint, trainer_state)
    return ResolvedModel(model, checkpoint, trainer_state, tokenizer, source.allow_key_mismatch)


def _listed(names: Iterable[str]) -> str:
    return some(sorted(names), _LISTED)


def _check_keys(
    resolved: ResolvedModel,
    missing: Iterable[str],
    unexpected: Iterable[str],
    misshapen: Iterable[str],
) -> list[str]:
    """Raise if the keys do not fit the model. With `allow_key_mismatch`, return a note instead."""
    hub_path = resolved.model.path if isinstance(resolved.model, HfModel) else None
    path = resolved.checkpoint or hub_path
    if shapes := _listed(misshapen):
        raise InputError(f"{path} does not fit the model: {shapes}; check the model keys")
    kinds = {"missing": _listed(missing), "unexpected": _listed(unexpected)}
    found = "; ".join(f"{kind} keys: {names}" for kind, names in kinds.items() if names)
    if found and not resolved.allow_key_mismatch:
        raise InputError(
            f"{path} does not fit the model: {found}; "
            "check the model keys, or set allow_key_mismatch=true"
        )
    return [f"{path} was loaded with {found}"] if found else []


def _read_weights(resolved: ResolvedModel) -> dict[str, Tensor]:
    from distprobe.checkpoint import load_tensors

    assert resolved.checkpoint
    return load_tensors(
        resolved.checkpoint / WEIGHTS if resolved.trainer_state else resolved.checkpoint
    )


def _misshapen(name: str, saved: Iterable[int], wanted: Iterable[int]) -> str:
    return f"{name} is {list(saved)} and should be {list(wanted)}"


def _load_weights(model: nn.Module, resolved: ResolvedModel) -> list[str]:
    saved, wanted = _read_weights(resolved), model.state_dict(keep_vars=True)
    shared = saved.keys() & wanted.keys()
    loaded = {id(wanted[name]) for name in shared}
    notes = _check_keys(
        resolved,
        missing=[name for name, tensor in wanted.items() if id(tensor) not in loaded],
        unexpected=saved.keys() - shared,
        misshapen=[
            _misshapen(name, saved[name].shape, wanted[name].shape)
            for name in shared
            if saved[name].shape != wanted[name].shape
        ],
    )
    model.load_state_dict(saved, strict=False)
    return notes


def is_declared_causal(model: nn.Module) -> bool:
    """False for a Hugging Face model that was loaded as another class than a causal one."""
    return getattr(model, _CAUSAL_MARK, True)


def _hf_class(transformers: Any, config: Any, path: str) -> tuple[Any, bool]:
    """The class to load a Hugging Face model as, and whether it is a causal language model."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    masked = transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(config), None)
    names = config.architectures or []
    # BERT and BART have causal classes too, which take the weights and give a meaningless loss.
    is_encoder = masked or getattr(config, "is_encoder_decoder", False)
    if causal and (
        not is_encoder or getattr(config, "is_decoder", False) or causal.__name__ in names
    ):
        return causal, True
    saved_as = [getattr(transformers, name, None) for name in names]
    found = next(
        (cls for cls in saved_as if getattr(cls, "config_class", None) is type(config)),
        masked or transformers.MODEL_MAPPING.get(type(config), None),
    )
    if getattr(found, "main_input_name", None) != "input_ids":
        raise ConfigError(f"{path} is a {config.model_type}, which does not take tokens as input")
    return found, False


def _hf_model(
    path: str, resolved: ResolvedModel, dtype: torch.dtype
) -> tuple[nn.Module, list[str]]:
    with transformers_loading("model", path) as transformers:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        model_class, causal = _hf_class(transformers, config, path)
        version = tuple(int(part) for part in transformers.__version__.split(".")[:2])
        options = {"dtype" if version >= (4, 56) else "torch_dtype": dtype}
        # transformers knows each model's tied weights, old key names and stale buffers.
        model, report = model_class.from_pretrained(
            None if resolved.checkpoint else path,
            config=config,
            state_dict=_read_weights(resolved) if resolved.checkpoint else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    setattr(model, _CAUSAL_MARK, causal)
    misshapen = [k if isinstance(k, str) else _misshapen(*k) for k in report["mismatched_keys"]]
    unexpected = report["unexpected_keys"]
    if not causal:
        unexpected = [key for key in unexpected if not _PRETRAINING_HEAD.search(key)]
    return model, _check_keys(resolved, report["missing_keys"], unexpected, misshapen)


def _embedding_rows(model: nn.Module) -> int | None:
    if hasattr(model, "get_input_embeddings"):
        return len(model.get_input_embeddings().weight)  # type: ignore[operator]
    tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    return max(tables, default=None)


def load_model(
    resolved: ResolvedModel, tokenizer: Tokenizer, seed: int = 0, dtype: torch.dtype = torch.float32
) -> tuple[nn.Module, list[str]]:
    """The whole model on the CPU, the same on every rank, and any notes for the user."""
    torch.manual_seed(seed)
    if isinstance(resolved.model, HfModel):
        model, notes = _hf_model(resolved.model.path, resolved, dtype)
    else:
        if isinstance(resolved.model, TargetModel):
            model = resolved.model.build()
            if not isinstance(model, nn.Module):
                raise ConfigError(
                    f"model._target_={resolved.model.target} gave a {type(model).__name__}; "
                    "it must give a torch.nn.Module"
                )
        else:
            model = GPT(resolved.model, tokenizer.vocab_size, seed)
        model.to(dtype)
        notes = _load_weights(model, resolved) if resolved.checkpoint else []
    if (rows := _embedding_rows(model)) and rows < tokenizer.vocab_size:
        raise InputError(
            f"the tokenizer {tokenizer.path} has {tokenizer.vocab_size} pieces, and the model's "
            f"embedding has {rows} rows; give the model's own tokenizer"
        )
    checkpoint, trainer_state = resolved.checkpoint, resolved.trainer_state
    if checkpoint and trainer_state and not is_unchanged(checkpoint, trainer_state, WEIGHTS):
        notes.append(f"{checkpoint / WEIGHTS} has changed since the trainer saved it")
    return model, notes


def context_length(model: nn.Module) -> int | None:
    """The model's maximum sequence length, if its config or an attribute gives one."""
    holders = (getattr(model, "sizes", None), getattr(model, "config", None), model)
    values = (getattr(holder, name, None) for holder in holders for name in _CONTEXT_NAMES)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def logits_of(output: Any) -> Tensor:
    """The logits in a model's output, which may be a tensor, a tuple, a dict or a `ModelOutput`."""
    logits = output.get("logits") if isinstance(output, Mapping) else output
    logits = getattr(logits, "logits", logits)
    logits = logits[0] if isinstance(logits, tuple | list) and logits else logits
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(output).__name__}"
        raise ConfigError(f"the model returned {found}; it must give [batch, tokens, vocabulary]")
    return logits
