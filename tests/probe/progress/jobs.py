"""Jobs whose phases take known times, because they sleep in them."""

import time

import torch
from torch import nn


class _Delay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spend, forward, backward):
        ctx.spend, ctx.backward_seconds = spend, backward
        spend(forward)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.spend(ctx.backward_seconds)
        return gradient, None, None, None


class Slow(nn.Module):
    """`spend(seconds)` keeps the host or the device busy."""

    def __init__(self, forward=0.0, backward=0.0, spend=time.sleep):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4), nn.Linear(4, 1)
        self.delays, self.spend = (forward, backward), spend

    def forward(self, tokens):
        return self.head(_Delay.apply(self.embedding(tokens), self.spend, *self.delays)).mean()


class SlowSGD(torch.optim.SGD):
    def __init__(self, model, seconds=0.0):
        super().__init__(model.parameters(), lr=0.01)
        self.seconds, self.spend = seconds, model.spend

    def step(self):
        self.spend(self.seconds)
        return super().step()


def tokens(device="cpu", samples=3):
    return torch.ones(samples, 5, dtype=torch.long, device=device)
