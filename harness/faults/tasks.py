"""Tiny models, each with data that it can learn."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH, WIDTH = 256, 12, 32


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]
    # Given a generator and a size, the model's arguments and then the labels.
    sample: Callable[[torch.Generator, int], tuple]


class Block(nn.Module):
    """Pre-norm attention and a feed-forward layer. The key's bias has no true gradient."""

    def __init__(self, feed_forward):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = feed_forward()

    def forward(self, x, mask):
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        weights = (q @ k.mT / 8**0.5 + mask).softmax(-1).to(v.dtype)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def _mlp():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Experts(nn.Module):
    """Top-1 routing. One expert is rarely chosen and one never is."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(_mlp() for _ in range(4))
        self.router.bias.data = torch.tensor([0, 0, -0.35, -30])

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (chosen := choice == number).any():
                out[chosen] = expert(x[chosen]) * weight[chosen, None]
        return out


class Transformer(nn.Module):
    """A GPT whose head is tied to its embedding, and which is given a mask of -inf."""

    def __init__(self, feed_forward=_mlp):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block(feed_forward) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)
        self.call_block = nn.Module.__call__

    def forward(self, ids, mask):
        x = self.tokens(ids) + self.places(torch.arange(LENGTH))
        for block in self.blocks:
            x = self.call_block(block, x, mask)
        return self.head(self.norm(x))


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, whose B starts at zero."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_a, self.lora_b = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x))


def _lora():
    model = Transformer().requires_grad_(False)
    for block in model.blocks:
        block.q, block.v = Adapted(block.q), Adapted(block.v)
    model.norm.requires_grad_(True)
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


def _cnn():
    """Each convolution's bias comes before a BatchNorm, so its gradient is noise."""
    stages = [
        nn.Sequential(nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for n in (3, 8)
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))


class Stack(nn.Module):
    """Layers in a row, with no normalisation."""

    def __init__(self, depth=3, activation=nn.ReLU, outputs=4):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), activation()) for _ in range(depth))
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(WIDTH, outputs)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Gated(nn.Module):
    """Residual branches and a head that all start at zero."""

    def __init__(self):
        super().__init__()
        self.branches, self.gates = nn.ModuleList([_mlp(), _mlp()]), nn.Parameter(torch.zeros(2))
        self.head = nn.Linear(WIDTH, 4)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        for branch, gate in zip(self.branches, self.gates, strict=True):
            x = x + gate * branch(x)
        return self.head(x)


def _ids(generator, size):
    """Counting, over a small part of the vocabulary, so that most embedding rows lie idle."""
    start = torch.randint(24, (size, 1), generator=generator)
    strides = 1 + (torch.rand(size, LENGTH + 1, generator=generator) < 0.1)
    ids = (start + strides.cumsum(1)) % 24
    return ids[:, :-1], ids[:, 1:]


def _masked_ids(generator, size):
    ids, labels = _ids(generator, size)
    return ids, torch.full((size, 1, LENGTH, LENGTH), -torch.inf).triu(1), labels


def _vectors(generator, size):
    labels = torch.randint(4, (size,), generator=generator)
    return torch.randn(size, WIDTH, generator=generator) + 2 * F.one_hot(labels, WIDTH), labels


def _images(generator, size):
    labels = torch.randint(4, (size,), generator=generator)
    tint = F.one_hot(labels, 4)[:, :3, None, None]
    return torch.randn(size, 3, 6, 6, generator=generator) + tint, labels


GPT = Task(Transformer, _masked_ids)
MOE = Task(lambda: Transformer(Experts), _masked_ids)
LORA = Task(_lora, _masked_ids)
LSTM = Task(Recurrent, _ids)
CNN = Task(_cnn, _images)
MLP = Task(Stack, _vectors)
GATED = Task(Gated, _vectors)
SIGMOIDS = Task(lambda: Stack(8, nn.Sigmoid), _vectors)
STAGE = Task(lambda: Stack(1, nn.Tanh, WIDTH), _vectors)
