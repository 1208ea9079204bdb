"""`distprobe.generate`: checks a model and its prompts, and reports what it writes."""

import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distprobe.format.atomic import atomic_path, write_json
from distprobe.format.digest import sha256_of
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.names import WEIGHT_SUFFIXES
from distprobe.workload.config import GenerateConfig, GptSizes, HfModel
from distprobe.workload.data.data_files import data_file, read_records
from distprobe.workload.data.json_records import Field
from distprobe.workload.data.text_records import TextRecord, whole_records
from distprobe.workload.data.token_files import MANIFEST
from distprobe.workload.data.tokenizer import Tokenizer
from distprobe.workload.hub import local_folder
from distprobe.workload.model.causality import why_not_causal
from distprobe.workload.model.loading import (
    ResolvedModel,
    context_length,
    load_model,
    resolve_model,
)
from distprobe.workload.model.sampling import (
    TextGenerator,
    continue_ids,
    greedy,
    next_logits,
    sampler,
)
from distprobe.workload.records import FORMAT_VERSION, finite_or_none
from distprobe.workload.world import choose_device

_STOPS = {
    "eos": "EOS",
    "token_limit": "the token limit",
    "context_limit": "the context limit",
    "non_finite": "logits that are not finite",
}


def _read_prompts(job: GenerateConfig) -> list[TextRecord]:
    if job.prompt_file is None:
        if re.search("[\ud800-\udfff]", str(job.prompt)):
            raise InputError("the prompt is not valid UTF-8; check the terminal's encoding")
        return [TextRecord(str(job.prompt), "the prompt")]
    parts = read_records(data_file(job.prompt_file), Field(job.prompt_field, "prompt_field"))
    if prompts := list(whole_records(parts)):
        return prompts
    raise InputError(f"{job.prompt_file} holds no prompts; write one on each line")


def _encode_prompt(prompt: TextRecord, tokenizer: Tokenizer, context: int | None) -> list[int]:
    ids = tokenizer.encode([prompt.text])[0]
    if not ids:
        raise InputError(f"{prompt.where} is empty; give some text")
    if (back := tokenizer.decode(ids)) != prompt.text:
        raise InputError(
            f"{prompt.where} does not round-trip: the tokenizer turns {prompt.text[:80]!r} into "
            f"{back[:80]!r}; write it as the tokenizer does"
        )
    ids = tokenizer.prefix + ids
    if context and len(ids) >= context:
        raise InputError(
            f"{prompt.where} does not fit: it has {len(ids)} tokens, and the model's context of "
            f"{context} must hold a new one too; shorten it"
        )
    return ids


def _continuation(
    lm: TextGenerator, prompt: str, ids: list[int], choose: Callable[[Tensor], int]
) -> dict[str, Any]:
    new, stop = continue_ids(lm, ids, choose)
    # Pieces decode differently alone, so the prompt's are decoded with them.
    text = lm.tokenizer.decode(ids[len(lm.tokenizer.prefix) :] + new)
    kept = text.startswith(prompt)
    continuation = text[len(prompt) :] if kept else lm.tokenizer.decode(new)
    return {
        "text": text,
        "continuation": continuation,
        "ids": new,
        "stop": stop,
        "prefix_kept": kept,
        "replacement_characters": continuation.count("\ufffd"),
    }


def _sample(lm: TextGenerator, job: GenerateConfig, prompt: str, ids: list[int]) -> dict[str, Any]:
    probabilities = next_logits(lm, ids)[0].softmax(0)[: lm.tokenizer.vocab_size]
    top = probabilities.topk(min(job.top_pieces, len(probabilities)))
    draw = sampler(job.temperature, job.top_k, job.top_p, job.seed)
    return {
        "prompt": prompt,
        "prompt_ids": ids,
        "next_pieces": [
            {"id": i, "piece": lm.tokenizer.piece(i), "probability": finite_or_none(probability)}
            for probability, i in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ],
        "greedy": _continuation(lm, prompt, ids, greedy),
        "sample": _continuation(lm, prompt, ids, draw),
    }


def _weight_hashes(resolved: ResolvedModel) -> dict[str, str]:
    path = resolved.checkpoint
    if path is None and isinstance(resolved.model, HfModel):
        path = local_folder(resolved.model.path)
    if path is None:
        return {}
    files = [p for p in sorted(path.glob("*")) if p.suffix in WEIGHT_SUFFIXES]
    return {str(file): sha256_of(file) for file in (files if path.is_dir() else [path])}


def _checks(resolved: ResolvedModel, lm: TextGenerator) -> list[str]:
    """Lines that say which checks loading passed, and warn if config and tokenizer ids differ."""
    lines = [f"checked: the model has a row for each of {lm.tokenizer.vocab_size} pieces"]
    if resolved.trainer_state:
        chain = "checkpoint -> token manifest -> tokenizer"
        return [*lines, f"checked: {chain}, by hash, vocabulary size and special ids"]
    for name in ("eos", "bos"):
        ours = lm.tokenizer.special_ids[name]
        theirs = getattr(getattr(lm.model, "config", None), f"{name}_token_id", None)
        if ours is not None and theirs is not None:
            agree = ours in theirs if isinstance(theirs, list) else ours == theirs
            lines.append(
                f"checked: the model and the tokenizer agree that {name} is {ours}"
                if agree
                else f"warning: {name} is {theirs} for the model and {ours} for the tokenizer"
            )
    return lines


def _escape_controls(text: str) -> str:
    """`text` with the control characters that a terminal would obey spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def _sample_text(sample: dict[str, Any]) -> str:
    pieces = (f"{p['piece']!r} {p['probability'] or 0:.3f}" for p in sample["next_pieces"])
    lines = [f"prompt: {sample['prompt']}", f"next: {', '.join(pieces)}"]
    for name in ("greedy", "sample"):
        result = sample[name]
        facts = [f"{len(result['ids'])} tokens", f"stopped at {_STOPS[result['stop']]}"]
        if result["replacement_characters"]:
            facts.append(f"warning: {result['replacement_characters']} replacement characters")
        if not result["prefix_kept"]:
            facts.append("warning: the prompt was not kept")
        lines += [f"{name} ({', '.join(facts)}):", result["text"]]
    return _escape_controls("\n".join(lines))


def _output_folder(output: Path | None) -> Path:
    folder = output or Path("samples", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write to output {folder}: {error.strerror}") from None
    return folder


def _require_causal(lm: TextGenerator) -> None:
    ids = torch.arange(min(8, lm.context or 8), device=lm.device) * (lm.tokenizer.vocab_size // 8)
    if reason := why_not_causal(lm.model, ids):
        raise ConfigError(
            f"the model is not a causal language model ({reason}), so it cannot continue a "
            "prompt; workload=eval shows its activation scales"
        )


def run_generate(job: GenerateConfig) -> None:
    if isinstance(job.model, GptSizes) and not job.checkpoint:
        raise ConfigError("give checkpoint=PATH, or model=hf model.path=PATH")
    prompts, resolved = _read_prompts(job), resolve_model(job)
    if (tokenizer := resolved.tokenizer) is None:
        raise ConfigError("the model comes with no tokenizer; give one with tokenizer=PATH")
    model, notes = load_model(resolved, tokenizer)
    device = choose_device(job.device, local_ranks=1)
    context = min(filter(None, [job.context, context_length(model)]), default=None)
    lm = TextGenerator(model.to(device).eval(), tokenizer, device, context, job.max_new_tokens)
    _require_causal(lm)
    encoded = [_encode_prompt(prompt, tokenizer, context) for prompt in prompts]
    folder = _output_folder(job.output)

    hashes = _weight_hashes(resolved)
    checks = [*_checks(resolved, lm), *(f"warning: {note}" for note in notes)]
    head = [f"weights: {path} (SHA-256 {digest})" for path, digest in hashes.items()]
    head.append(f"tokenizer: {tokenizer.path} (SHA-256 {tokenizer.sha256})")
    parts, samples = ["\n".join([*head, *checks])], []
    print(parts[0], flush=True)
    for prompt, ids in zip(prompts, encoded, strict=True):
        samples.append(_sample(lm, job, prompt.text, ids))
        parts.append(_sample_text(samples[-1]))
        print(f"\n{parts[-1]}", flush=True)

    settings = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    report = {
        "format_version": FORMAT_VERSION,
        "checkpoint": {"path": resolved.checkpoint, "sha256": hashes},
        "tokenizer": {"path": tokenizer.path, "sha256": tokenizer.sha256},
        "token_manifest_sha256": resolved.trainer_state.sha256[MANIFEST]
        if resolved.trainer_state
        else None,
        "checks": checks,
        "settings": {name: getattr(job, name) for name in settings} | {"context": context},
        "samples": samples,
    }
    write_json(folder / "samples.json", report)
    with atomic_path(folder / "samples.txt") as temporary:
        temporary.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"\nwrote {folder / 'samples.json'} and samples.txt")
