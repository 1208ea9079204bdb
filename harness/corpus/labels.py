"""Faults in the labels of a language model."""

import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from harness.corpus.case import case
from harness.corpus.loops import fit, own_loss
from harness.corpus.models import llama
from harness.corpus.samples import EOS, IGNORE, collate, sentences, text_batches


@case("huggingface/open-r1/pull/494", rule="masked_labels", says="end token")
def end_token_masked(faulty):
    """The end token is also the padding, and is masked with it, so the model never learns
    to stop."""

    def collator(rows):
        batch = collate(rows, pad=EOS)
        if faulty:
            batch["labels"][batch["input_ids"] == EOS] = IGNORE
        return batch

    return fit(llama(pad_token_id=EOS), text_batches(collate_fn=collator), own_loss)


@case("huggingface/trl/pull/1625", rule="masked_labels", says="padding is not masked")
def padding_in_loss(faulty):
    """The labels are a copy of the padded inputs, so the model is trained to predict padding."""

    def collator(rows):
        batch = collate(rows)
        return batch | {"labels": batch["input_ids"].clone()} if faulty else batch

    return fit(llama(), text_batches(collate_fn=collator), own_loss)


@case("huggingface/transformers/issues/27517", rule="misaligned_labels", says="not shifted")
def labels_not_shifted(faulty):
    """The labels are not shifted, so each position is trained to copy its own input."""

    def loss(model, batch):
        labels = batch.pop("labels")
        logits = model(**batch).logits
        if not faulty:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return fit(llama(), text_batches(), loss)


@case("huggingface/transformers/pull/37830", rule="misaligned_labels", says="twice")
def labels_shifted_twice(faulty):
    """The labels are shifted before a loss that shifts them again, so it predicts two ahead."""

    def loss(model, batch):
        labels = batch.pop("labels")
        logits = model(**batch).logits
        if faulty:
            logits, labels = logits[:, :-1].contiguous(), labels[:, 1:].contiguous()
        return model.loss_function(logits, labels, vocab_size=model.config.vocab_size)

    return fit(llama(), text_batches(), loss)


@case("QwenLM/Qwen3-ASR/pull/212", rule="masked_labels", says="left padding")
def prompt_mask_with_left_padding(faulty):
    """The prompt is masked by column in a left-padded batch, so shorter rows train on their
    prompt."""

    def collator(rows):
        batch = collate(rows, side="left")
        if faulty:
            batch["labels"][:, :5] = IGNORE
        else:
            batch["labels"][batch["attention_mask"].cumsum(1) <= 5] = IGNORE
        return batch

    return fit(llama(), text_batches(collate_fn=collator), own_loss)


@case("huggingface/trl/pull/3091", rule="masked_labels", says="no sample ends")
def end_token_never_added(faulty):
    """No end token is added to the samples, so the model never learns to stop."""
    return fit(llama(), text_batches(end=() if faulty else (EOS,)), own_loss)


@case("huggingface/trl/issues/6668", rule="masked_labels", says="every label")
def completion_truncated(faulty):
    """max_length cuts off every completion, so all labels are masked and the loss reads 0."""

    def collator(rows):
        batch = collate([row[: 10 if faulty else 32] for row in rows])
        batch["labels"][:, :12] = IGNORE
        return batch

    def loss(model, batch):
        count = (batch["labels"] != IGNORE).sum().clamp(min=1)
        return model(**batch, num_items_in_batch=count).loss

    return fit(llama(), text_batches(collate_fn=collator, shortest=14), loss)


@case("huggingface/transformers/pull/36607", world_size=2, rule="masked_labels", says="each cut")
def shift_after_sharding(faulty):
    """Labels are shifted after the sequence is split between ranks, so one is lost at each cut."""

    def loss(model, batch):
        ids = batch["input_ids"].chunk(2, 1)[dist.get_rank()]
        if faulty:
            return model(input_ids=ids, labels=ids).loss
        shifted = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE).chunk(2, 1)[dist.get_rank()]
        return model(input_ids=ids, labels=ids, shift_labels=shifted.contiguous()).loss

    batches = DataLoader(sentences(80, 14, 14), 8, collate_fn=collate)
    return fit(DistributedDataParallel(llama()), batches, loss)
