"""Faults of range and rounding."""

import torch

from harness.corpus.case import case
from harness.corpus.loops import adamw, classify, fit, next_token, update
from harness.corpus.models import Block, Decoder, mlp
from harness.corpus.samples import collate, point_batches, sentences, text_batches
from harness.corpus.state import pretrained


@case("NVIDIA-NeMo/Automodel/pull/2379", rule="not_updated", says="rounding")
def adamw_in_bfloat16(faulty):
    """AdamW updates bfloat16 weights directly, so most small updates are lost to rounding."""
    model = Decoder()
    model.load_state_dict(pretrained())
    if faulty:
        for weight in model.parameters():
            weight.data = weight.data.bfloat16()

    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return next_token(model, batch)

    return fit(model, text_batches(), loss, adamw(model, 2e-5))


@case("huggingface/transformers/issues/12225", tensor="blocks\\.1", rule="non_finite", says="Inf")
def float16_overflow(faulty):
    """A model with large activations runs in float16, where one layer's output overflows."""
    model = Decoder()
    with torch.no_grad():
        model.blocks[1].mlp[0].weight *= 400
        model.blocks[1].mlp[2].weight *= 1000
    optimizer, scaler = adamw(model), torch.amp.GradScaler("cpu", enabled=faulty)
    for batch in text_batches(10):
        with torch.autocast("cpu", torch.float16, enabled=faulty):
            loss = next_token(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@case("pytorch/pytorch/issues/41508", step=5, tensor="blocks\\.0", rule="non_finite", says="NaN")
def fully_masked_row(faulty):
    """Padding and a local window mask a whole row of attention, whose softmax is then NaN."""

    class Local(Block):
        def attend(self, q, k, v, mask):
            mask = mask.triu(-3)
            if not faulty:
                mask = mask | torch.eye(mask.shape[-1], dtype=torch.bool)
            return (q @ k.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v

    rows = sentences(96, 12, 14)
    rows[42] = rows[42][:5]
    batches = torch.utils.data.DataLoader(rows, 8, collate_fn=collate)
    return fit(Decoder(blocks=(Local, Local)), batches, next_token)


@case("huggingface/transformers/issues/29496", tensor="inv_freq|rotary", rule="rounded_positions")
def rotary_in_bfloat16(faulty):
    """The rotary frequencies are cast to bfloat16, so positions past 256 are rounded together."""
    model = Decoder()
    if faulty:
        for block in model.blocks:
            block.rotary.bfloat16()

    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return next_token(model, batch)

    batches = torch.utils.data.DataLoader(sentences(16, 400, 400), 2, collate_fn=collate)
    return fit(model, batches, loss)


@case("X-GenGroup/Flow-Factory/pull/186", step=range(2), rule="wrong_gradient", says="the cast")
def stale_autocast_cache(faulty):
    """One autocast region spans the whole loop, so forwards keep using the first step's
    cast weights."""
    model = mlp()
    optimizer = adamw(model)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=faulty):
        for batch in point_batches():
            classify(model, batch).backward()
            update(optimizer)
    return model
