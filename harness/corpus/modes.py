"""Modules that run in the wrong mode."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.corpus.case import case
from harness.corpus.loops import adamw, evaluate, fit, next_token, own_loss
from harness.corpus.models import Block, Decoder, llama, mlp
from harness.corpus.samples import point_batches, text_batches


@case("Lightning-AI/pytorch-lightning/issues/20105", rule="wrong_mode", says="eval mode")
def loaded_in_eval(faulty):
    """A loaded model is in eval mode and nothing calls train(), so it trains without dropout."""

    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = llama(attention_dropout=0.1).eval()

        def forward(self, **batch):
            return self.model(**batch)

    return fit(Task() if faulty else Task().train(), text_batches(), own_loss)


@case("Lightning-AI/pytorch-lightning/issues/20216", step=8, rule="wrong_mode", says="eval mode")
def left_in_eval(faulty):
    """The model stays in eval mode after validation, so dropout and BatchNorm stop training."""
    model, batches = mlp(dropout=0.2, norm=nn.BatchNorm1d), point_batches(8)
    optimizer = adamw(model)
    for _ in range(3):
        fit(model, batches, optimizer=optimizer)
        evaluate(model, point_batches(2, seed=5))
        if not faulty:
            model.train()
    return model


@case(
    "Lightning-AI/pytorch-lightning/issues/2551",
    step=8,
    tensor="norm",
    rule="wrong_mode",
    says="frozen",
)
def frozen_batchnorm_thawed(faulty):
    """train() after validation puts a frozen BatchNorm back in training mode, so its
    statistics move."""
    model, batches = mlp(norm=nn.BatchNorm1d), point_batches(8)
    model[:2].requires_grad_(False)
    model.norm.eval()
    optimizer = adamw(model)
    for _ in range(3):
        fit(model, batches, optimizer=optimizer)
        evaluate(model, point_batches(2, seed=5))
        model.train()
        if not faulty:
            model.norm.eval()
    return model


@case("huggingface/trl/issues/3500", rule="wrong_mode", says="dropout")
def dropout_in_policy(faulty):
    """Dropout is on in the policy, so its KL from an identical reference model is only noise."""
    policy = Decoder(dropout=0.1 if faulty else 0.0)
    reference = copy.deepcopy(policy).requires_grad_(False).eval()

    def loss(policy, batch):
        with torch.no_grad():
            before = -next_token(reference, batch, "none").view(8, -1)
        now = -next_token(policy, batch, "none").view(8, -1)
        reward = (batch["input_ids"] % 2).float().mean(1, keepdim=True)
        advantage = (reward - reward.mean()) / reward.std()
        kl = (before - now).exp() - (before - now) - 1
        return (0.1 * kl - advantage * (now - now.detach()).exp()).mean()

    return fit(policy, text_batches(), loss, adamw(policy, 1e-3))


@case("pytorch/pytorch/issues/51800", tensor="hidden", rule="wrong_mode", says="spectral norm")
def spectral_norm_in_eval(faulty):
    """A new spectral norm first runs in eval mode, without its power iteration, so it
    scales wrongly."""
    critic, generator = mlp(1), mlp(16)
    nn.utils.spectral_norm(critic.hidden)
    if not faulty:
        with torch.no_grad():
            for x, _ in point_batches(8):
                critic(x)
    critic.requires_grad_(False).eval()

    def loss(generator, batch):
        return F.softplus(-critic(generator(batch[0]))).mean()

    return fit(generator, point_batches(), loss)


@case(
    "huggingface/transformers/pull/33844", step=range(7), tensor=r"blocks\.", rule="dropout_in_eval"
)
def dropout_in_eval(faulty):
    """Attention applies its dropout in eval mode too, so validation losses are random and
    too high."""

    class Dropping(Block):
        def attend(self, q, k, v, mask):
            rate = 0.1 if faulty or self.training else 0.0
            return F.scaled_dot_product_attention(q, k, v, mask, rate)

    model, losses = Decoder(blocks=(Dropping, Dropping)), []
    optimizer = adamw(model)
    for epoch in range(3):
        fit(model.train(), text_batches(6, seed=10 + epoch), next_token, optimizer)
        losses.append(evaluate(model, text_batches(2, seed=5), next_token))
    return torch.stack(losses)


@case("allenai/OLMo-core/pull/828", tensor=r"blocks\.", rule="wrong_gradient", says="recomputes")
def recomputed_dropout(faulty):
    """Checkpointing recomputes dropout with new masks, so the gradient is not that of the loss."""

    class Recomputed(Block):
        def forward(self, x, mask):
            options = {"use_reentrant": False, "preserve_rng_state": not faulty}
            return checkpoint(super().forward, x, mask, **options)

    return fit(Decoder(0.1, (Recomputed, Recomputed)), text_batches(), next_token)
