"""The usual losses and the usual training loop."""

import torch
import torch.nn.functional as F


def classify(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y)


def own_loss(model, batch):
    return model(**batch).loss


def next_token(model, batch, reduction="mean"):
    logits = model(batch["input_ids"], batch["attention_mask"])[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits.float(), batch["labels"][:, 1:].flatten(), reduction=reduction)


def adamw(model, lr=3e-3, **options):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, **options)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def fit(model, batches, loss=classify, optimizer=None, scheduler=None, clip=None):
    optimizer = optimizer or adamw(model)
    for batch in batches:
        loss(model, batch).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        update(optimizer)
        if scheduler:
            scheduler.step()
    return model


def epochs(batches, count):
    for _ in range(count):
        yield from batches


def windows(batches, size):
    """Groups micro-batches as they are loaded. The last group may be short."""
    window = []
    for batch in batches:
        window.append(batch)
        if len(window) == size:
            yield window
            window = []
    if window:
        yield window


def evaluate(model, batches, loss=classify):
    model.eval()
    with torch.no_grad():
        return torch.stack([loss(model, batch) for batch in batches]).mean()
