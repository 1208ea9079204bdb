"""Data that a small model can learn: labelled points, and sentences of varying length."""

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FEATURES, CLASSES, BATCH = 16, 4, 16
PAD, BOS, EOS, VOCABULARY = 0, 1, 2, 64
IGNORE = -100


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def points(count, seed=1):
    x = torch.randn(count, FEATURES, generator=seeded(seed))
    return TensorDataset(x, (x @ torch.randn(FEATURES, CLASSES, generator=seeded(0))).argmax(1))


def loader(dataset, batch_size=BATCH, **options):
    """Shuffles `dataset`, and splits it between the ranks if there are several."""
    if dist.is_initialized():
        return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset), **options)
    return DataLoader(dataset, batch_size, shuffle=True, generator=seeded(2), **options)


def point_batches(count=16, seed=1):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return loader(points(count * BATCH * ranks, seed))


def sentences(count, shortest=6, longest=20, end=(EOS,), seed=1):
    """Each word is one of three that can follow the word before it."""
    generator, words, result = seeded(seed), VOCABULARY - 3, []
    for length in torch.randint(shortest, longest + 1, (count,), generator=generator).tolist():
        word, sentence = int(torch.randint(words, (), generator=generator)), [BOS]
        for choice in torch.randint(3, (length,), generator=generator).tolist():
            word = (5 * word + choice) % words
            sentence.append(3 + word)
        result.append(torch.tensor([*sentence, *end]))
    return result


def collate(rows, pad=PAD, side="right"):
    ids = pad_sequence(rows, True, pad, side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORE)}


def text_batches(count=16, collate_fn=collate, **options):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return loader(sentences(count * 8 * ranks, **options), 8, collate_fn=collate_fn)
