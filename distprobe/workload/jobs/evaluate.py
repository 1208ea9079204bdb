"""`workload=eval`: a checkpoint's loss and activation scale on evenly spaced windows."""

import math
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from distprobe.format.atomic import write_json
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder
from distprobe.workload.config import DataConfig, EvalConfig, GptSizes, HfModel, JobConfig
from distprobe.workload.data.batches import gather, sliding_windows, spaced_starts
from distprobe.workload.data.corpus import Split, corpus_splits
from distprobe.workload.data.corpus_files import CorpusFiles
from distprobe.workload.data.token_files import is_token_folder, map_tokens, read_manifest
from distprobe.workload.jobs.block_scales import merge_scales, recording_block_scales
from distprobe.workload.jobs.prepare import Attach, choose_window, prepare_tokens, token_losses
from distprobe.workload.model.causality import why_not_causal
from distprobe.workload.model.loading import ResolvedModel, load_model, resolve_model
from distprobe.workload.model.parallel import MeshShape, parallelize, plan_mesh
from distprobe.workload.records import FORMAT_VERSION, finite_or_none
from distprobe.workload.world import World

if TYPE_CHECKING:
    from distprobe import Probe


@dataclass(frozen=True)
class _Evaluator:
    model: nn.Module
    tokens: np.ndarray
    window: int
    batch_size: int
    mesh_shape: MeshShape
    world: World

    def losses(self, starts: np.ndarray) -> torch.Tensor:
        return token_losses(self.model, gather(self.tokens, starts, self.window), self.world.device)

    def inputs(self, starts: np.ndarray) -> torch.Tensor:
        return gather(self.tokens, starts, self.window)[0].to(self.world.device)

    def run_without_loss(self, starts: np.ndarray) -> None:
        inputs, config = (
            self.inputs(starts),
            getattr(getattr(self.model, "module", self.model), "config", None),
        )
        if getattr(config, "is_encoder_decoder", False):
            self.model(inputs, decoder_input_ids=inputs)
        else:
            self.model(inputs)

    def gather(self, value: Any) -> list[Any]:
        """`value` from one rank of each tensor-parallel group, whose ranks all hold the same."""
        return self.world.gather(value)[:: self.mesh_shape.tp]


def _eval_split(data: DataConfig, files: CorpusFiles) -> dict[str, Split]:
    """All of a single corpus, or the validation split of one that has splits."""
    splits = corpus_splits(data, files, hold_out=data.path is None)
    return {"val": splits.get("val") or splits.get("test") or splits["train"]}


def _evaluate_windows(
    evaluator: _Evaluator, starts: np.ndarray, probe: "Probe", *, backward: bool, causal: bool
) -> dict[str, Any]:
    mesh_shape, total = evaluator.mesh_shape, 0.0
    # Every rank has work in every step, as FSDP needs: a short last batch joins the one before.
    edges = [*range(0, len(starts) - mesh_shape.dp_size + 1, evaluator.batch_size), len(starts)]
    with recording_block_scales(evaluator.model) as scales, torch.set_grad_enabled(backward):
        for low, high in pairwise(edges):
            mine = mesh_shape.local_batch(starts[low:high], evaluator.world.rank)
            if causal:
                losses = evaluator.losses(mine)
                total += losses.detach().double().sum().item()
                loss = losses.sum() * (mesh_shape.dp_size / ((high - low) * evaluator.window))
                probe.log("loss", loss)
                if backward:
                    loss.backward()
            else:
                evaluator.run_without_loss(mine)
            probe.step()
            evaluator.model.zero_grad()
    by_rank = evaluator.gather(scales)
    names = dict.fromkeys(name for seen in by_rank for name in seen)
    mean = sum(evaluator.gather(total)) / (len(starts) * evaluator.window)
    return {
        "causal": causal,
        "loss": finite_or_none(mean) if causal else None,
        "blocks": [
            {"name": name, **asdict(merge_scales(seen[name] for seen in by_rank if name in seen))}
            for name in names
        ],
    }


def _sliding_perplexity(evaluator: _Evaluator, stride: int) -> dict[str, Any]:
    starts, scored = sliding_windows(len(evaluator.tokens), evaluator.window, stride)
    # Windows that score nothing fill the last batch, so that all ranks make the same calls.
    padding = (0, -len(starts) % evaluator.mesh_shape.dp_size)
    starts, scored, total = np.pad(starts, padding), np.pad(scored, padding), 0.0
    mine = evaluator.mesh_shape.local_batch(np.arange(len(starts)), evaluator.world.rank)
    with torch.no_grad():
        for rows in np.array_split(mine, math.ceil(len(starts) / evaluator.batch_size)):
            losses = evaluator.losses(starts[rows]).double().cpu().numpy()
            total += losses[
                np.arange(evaluator.window) >= evaluator.window - scored[rows, None]
            ].sum()
    loss = float(sum(evaluator.gather(total)) / scored.sum())
    return {
        "perplexity": finite_or_none(torch.tensor(loss, dtype=torch.float64).exp().item()),
        "loss": finite_or_none(loss),
        "targets": int(scored.sum()),
        "stride": stride,
    }


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.6g}"


def _report(result: dict[str, Any]) -> str:
    width = max(map(len, ["block", *(block["name"] for block in result["blocks"])]))
    row = f"{{:{width}}}  {{:>12}}  {{:>12}}  {{:>12}}  {{:>12}}".format
    lines = [row("block", "elements", "finite", "rms", "abs max")]
    for b in result["blocks"]:
        figures = f"{b['numel']:,}", f"{b['finite']:,}", _figure(b["rms"]), _figure(b["abs_max"])
        lines.append(row(b["name"], *figures))
    lines.append(
        f"loss {_figure(result['loss'])}"
        if result["causal"]
        else "no loss: the model is not causal"
    )
    if whole := result["sliding"]:
        lines.append(
            f"perplexity {_figure(whole['perplexity'])} over {whole['targets']:,} targets, "
            f"stride {whole['stride']}"
        )
    return "\n".join(lines)


def _check_model(resolved: ResolvedModel, data: DataConfig) -> list[str]:
    is_new = isinstance(resolved.model, GptSizes) and not resolved.checkpoint
    if not (resolved.tokenizer or is_new or is_token_folder(data.path)):
        raise ConfigError("the model comes with no tokenizer; give one with tokenizer=PATH")
    if isinstance(resolved.model, HfModel) or resolved.checkpoint:
        return []
    return ["no checkpoint was given: these are the model's initial weights"]


def _plan_windows(config: EvalConfig, n_tokens: int, window: int, dp_size: int) -> np.ndarray:
    if window < 1:
        raise InputError(f"the data has {n_tokens} token, and a loss needs 2; give more text")
    if config.stride and config.stride > window:
        raise ConfigError(f"eval.stride={config.stride} skips tokens; it can be {window} at most")
    starts = spaced_starts(n_tokens, window, config.windows)
    if len(starts) < dp_size:
        advice = "raise eval.windows" if config.windows < dp_size else "lower data.window"
        raise ConfigError(
            f"each of {dp_size} data-parallel ranks needs a window, and {n_tokens} tokens give "
            f"{len(starts)} of {window}; {advice}, or use fewer ranks"
        )
    return starts


def _note_if_not_causal(evaluator: _Evaluator, starts: np.ndarray) -> str | None:
    """All ranks test the same window, and give one answer."""
    reasons = evaluator.world.gather(
        why_not_causal(evaluator.model, evaluator.inputs(starts[:1])[0])
    )
    # After a forward with no backward, FSDP leaves the root's parameters gathered.
    if isinstance(evaluator.model, FSDPModule):
        evaluator.model.reshard()
    if (reason := next(filter(None, reasons), None)) is None:
        return None
    return (
        f"the model is not causal ({reason}), so it has no next-token loss, perplexity or "
        "backward pass; only its activation scales are measured"
    )


def run_eval(job: JobConfig, folder: RunFolder, attach: Attach, world: World) -> None:
    config, mesh_shape, resolved = job.eval, plan_mesh(job.parallel, world.size), resolve_model(job)
    notes = _check_model(resolved, job.data)
    source, tokenizer = prepare_tokens(
        job.data, _eval_split, resolved.tokenizer, folder.root, world
    )
    splits = read_manifest(source).splits
    split = next(name for name in ("val", "test", *splits) if name in splits)
    tokens = map_tokens(source, split)[: job.data.max_tokens]
    model, loading = load_model(resolved, tokenizer, job.train.seed, getattr(torch, config.dtype))
    window = min(choose_window(job.data.window, model), len(tokens) - 1)
    starts = _plan_windows(config, len(tokens), window, mesh_shape.dp_size)
    if not config.backward:
        model.requires_grad_(False)
    wrapped = parallelize(model.eval(), mesh_shape, world)
    evaluator = _Evaluator(
        wrapped, tokens, window, max(config.batch_size, mesh_shape.dp_size), mesh_shape, world
    )
    if not_causal := _note_if_not_causal(evaluator, starts):
        notes.append(not_causal)
    causal = not_causal is None
    backward = config.backward and causal

    with attach(wrapped) as probe:
        for line in [*notes, *loading]:
            world.say(line)
        world.say(
            f"evaluating {len(starts)} windows of {window} from {len(tokens):,} tokens, "
            f"{'with' if backward else 'no'} backward pass, {config.dtype}, {mesh_shape}"
        )
        scores = _evaluate_windows(evaluator, starts, probe, backward=backward, causal=causal)
    stride = config.stride or max(window // 2, 1)
    result = {
        "format_version": FORMAT_VERSION,
        "checkpoint": resolved.checkpoint and resolved.checkpoint.absolute(),
        "tokenizer_sha256": tokenizer.sha256,
        "dtype": config.dtype,
        "tokens": len(tokens),
        "window": window,
        "starts": starts.tolist(),
        **scores,
        "sliding": _sliding_perplexity(evaluator, stride) if config.perplexity and causal else None,
        "notes": [*notes, *loading],
    }
    if world.rank == 0:
        # The attempt's copy outlives a later evaluation into the same run.
        for parent in (folder.attempt(probe.attempt), folder.root):
            write_json(parent / "eval.json", result)
    world.say(f"{_report(result)}\nwrote {folder.root / 'eval.json'}")
