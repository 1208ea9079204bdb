"""Faults in the state that training starts from."""

import functools
import itertools

import torch
from torch import nn

from harness.corpus.case import case
from harness.corpus.loops import adamw, fit, next_token, own_loss
from harness.corpus.models import WIDTH, Decoder, Rotary, llama, mlp
from harness.corpus.samples import point_batches, text_batches


@functools.cache
def pretrained():
    """The weights of a trained decoder. They are made before any job is captured."""
    return fit(Decoder(), text_batches(60, seed=7), next_token).state_dict()


@case("pytorch/torchtitan/pull/1371", tensor="inv_freq|rotary", rule="uninitialised")
def rotary_buffer_empty(faulty):
    """The rotary frequencies are in no checkpoint, and nothing computes them after to_empty."""
    with torch.device("meta"):
        model = Decoder()
    model.to_empty(device="cpu").load_state_dict(pretrained())
    for module in model.modules():
        if isinstance(module, Rotary):
            # Fresh pages hold zeros. Writing them makes the job repeatable.
            module.inv_freq.copy_(0 if faulty else module.frequencies())
    return fit(model, text_batches(), next_token)


@case("pytorch/torchtitan/issues/2252", tensor="lm_head|embed_tokens", rule="untied")
def tie_broken(faulty):
    """to_empty gives the tied embedding and head a tensor each, so they train apart."""
    with torch.device("meta"):
        model = llama(tie_word_embeddings=True)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    if not faulty:
        model.lm_head.weight = model.model.embed_tokens.weight
    for weight in model.parameters():
        nn.init.normal_(weight, *((0, 0.02) if weight.ndim > 1 else (1, 0)))
    return fit(model, text_batches(), own_loss)


@case("huggingface/transformers/issues/46620", rule="not_loaded", says="overwritten")
def initialised_after_loading(faulty):
    """The initialiser runs after the checkpoint is loaded, so training starts from random
    weights."""

    def initialise(module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(0, 0.02)

    model = Decoder().apply(initialise)
    model.load_state_dict(pretrained())
    if faulty:
        model.apply(initialise)
    return fit(model, text_batches(), next_token)


@case("yangyiliu21/ntire2023_ITBdehaze/issues/8", rule="not_loaded", says="not loaded")
def strict_false(faulty):
    """The checkpoint's keys start with `module.`, and strict=False hides that none is loaded."""
    saved = {f"module.{key}": value for key, value in pretrained().items()}
    if not faulty:
        saved = {key.removeprefix("module."): value for key, value in saved.items()}
    model = Decoder()
    model.load_state_dict(saved, strict=False)
    return fit(model, text_batches(), next_token)


@case("huggingface/transformers/pull/35913", tensor="gain", rule="uninitialised")
def new_weight_uninitialised(faulty):
    """A weight that the checkpoint lacks is never initialised, so it holds whatever was in
    memory."""

    class WithGain(Decoder):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.empty(WIDTH))
            self.norm.register_forward_hook(lambda module, args, output: output * self.gain)

    model = WithGain()
    model.load_state_dict(pretrained(), strict=False)
    # Stale integers read as floats. Writing them makes the job repeatable.
    stale = torch.randint(0x5000_0000, (WIDTH,), dtype=torch.int32) * (torch.rand(WIDTH) < 0.5)
    model.gain.data.copy_(stale.view(torch.float32) if faulty else 1)
    return fit(model, text_batches(), next_token)


def attempt(saved, restored, start, end):
    """Restore the parts `restored` from `saved`, train from step `start` to `end`, and save."""
    model = mlp()
    optimizer = adamw(model, 1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 24)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for name in restored:
        parts[name].load_state_dict(saved[name])
    for group, rate in zip(optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = rate
    batches = itertools.islice(point_batches(24), start, end)
    fit(model, batches, optimizer=optimizer, scheduler=scheduler)
    saved.update({name: part.state_dict() for name, part in parts.items()})
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@case("NVIDIA-NeMo/Automodel/issues/763", step=12, rule="bad_resume", says="scheduler")
def resume_without_scheduler(faulty):
    """A resumed job does not load its scheduler, so the learning rate starts again from step 0."""
    saved = {}
    yield attempt(saved, [], 0, 12)
    yield attempt(saved, ["model", "optimizer", *([] if faulty else ["scheduler"])], 12, 24)


# With no optimizer state, nothing in the job says that its first step is the thirteenth.
@case(
    "CodefyUI/CodefyUI/pull/147",
    step=range(0, 13, 12),
    rule="bad_resume",
    says="not its optimizer state",
)
def resume_without_optimizer(faulty):
    """A resumed job builds a new optimizer, so Adam's moments and step count are lost."""
    saved = {}
    yield attempt(saved, [], 0, 12)
    yield attempt(saved, ["model", "scheduler", *([] if faulty else ["optimizer"])], 12, 24)
