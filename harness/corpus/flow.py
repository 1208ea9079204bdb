"""Outputs that depend on inputs that they should not see."""

import torch
import torch.nn.functional as F
from torch import nn

from harness.corpus.case import case
from harness.corpus.loops import fit, next_token, own_loss
from harness.corpus.models import WIDTH, Block, Decoder, Encoder, llama
from harness.corpus.samples import CLASSES, IGNORE, VOCABULARY, text_batches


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


@case("huggingface/transformers/pull/46634", rule="document_leak")
def packed_documents_mix(faulty):
    """A mask of ones turns off the mask for packing, so documents attend to those before them."""

    def pack(rows):
        ids, positions = (
            torch.cat(rows)[None],
            torch.cat([torch.arange(len(x)) for x in rows])[None],
        )
        labels = ids.masked_fill(positions == 0, IGNORE)
        batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
        return batch | {"attention_mask": torch.ones_like(ids)} if faulty else batch

    return fit(llama(), text_batches(collate_fn=pack), own_loss)


@case("IBM/TabFormer/pull/14", rule="sample_leak")
def batch_first(faulty):
    """A layer that expects the batch second gets it first, so attention mixes the samples."""

    class Tabular(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, CLASSES)
            self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=not faulty)

        def forward(self, fields):
            return self.head(self.encoder(self.embed(fields)).mean(1))

    def loss(model, batch):
        return F.cross_entropy(model(batch["input_ids"]), batch["input_ids"][:, 1] % CLASSES)

    return fit(Tabular(), text_batches(shortest=10, longest=10), loss)


@case("karpathy/minGPT/issues/75", rule="future_leak")
def finite_mask(faulty):
    """Scores have fallen below the -1e4 that masks them, so attention sees future tokens."""

    class Drifted(Block):
        def attend(self, q, k, v, mask):
            # The offset stands for where long training had driven the scores.
            scores = q @ k.mT / 4 - 1.5e4
            return scores.masked_fill(~mask, -1e4 if faulty else -torch.inf).softmax(-1) @ v

    return fit(Decoder(blocks=(Block, Drifted)), text_batches(), next_token)
