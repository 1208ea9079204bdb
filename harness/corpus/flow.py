"""Outputs that depend on inputs that they should not see."""

import torch
import torch.nn.functional as F

from harness.corpus.case import case
from harness.corpus.loops import fit, next_token
from harness.corpus.models import Block, Decoder, Encoder
from harness.corpus.samples import CLASSES, text_batches


def classify_sentence(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"])[:, 0]
    return F.cross_entropy(logits, batch["input_ids"][:, 1] % CLASSES)


@case("huggingface/transformers/issues/48745", rule="future_leak")
def no_causal_mask(faulty):
    """The decoder gets a mask for padding only, so each position sees the token that it
    predicts."""
    return fit(Encoder() if faulty else Decoder(), text_batches(), next_token)


@case("DaoyuanLi2816/Molecule-Generator/pull/22", rule="padding_leak")
def padding_attended(faulty):
    """The padding mask never reaches attention, so a sample's output depends on its padding."""

    class Unmasked(Encoder):
        def mask(self, attention_mask):
            return None

    model = (Unmasked if faulty else Encoder)(outputs=CLASSES)
    return fit(model, text_batches(), classify_sentence)


@case("huggingface/transformers/issues/31673", tensor="blocks\\.1", rule="future_leak")
def sliding_window_leak(faulty):
    """A sliding window is multiplied into an additive mask, which erases its causal part."""

    class Sliding(Block):
        def attend(self, q, k, v, mask):
            lowest = torch.finfo(q.dtype).min
            additive = torch.zeros(mask.shape).masked_fill(~mask, lowest)
            distant = torch.ones_like(additive).tril(-8)
            additive = additive * distant if faulty else additive.masked_fill(distant > 0, lowest)
            return super().attend(q, k, v, additive)

    return fit(Decoder(blocks=(Block, Sliding)), text_batches(), next_token)
