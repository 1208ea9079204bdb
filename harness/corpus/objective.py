"""Faults in what is minimised."""

import torch
import torch.nn.functional as F
from torch import nn

from harness.corpus.case import case
from harness.corpus.loops import adamw, classify, epochs, fit, next_token, update, windows
from harness.corpus.models import Decoder, Mixture, balancing_loss, mlp
from harness.corpus.samples import IGNORE, collate, loader, point_batches, sentences


@case("bkitano/llama-from-scratch/issues/5", rule="wrong_objective", says="softmax")
def softmax_twice(faulty):
    """The model ends in a softmax, and cross_entropy applies another."""
    model = mlp()
    if faulty:
        model.add_module("softmax", nn.Softmax(-1))
    return fit(model, point_batches())


@case("huggingface/blog/pull/2414", rule="uneven_weighting", says="its own labels")
def mean_of_means(faulty):
    """Each micro-batch's loss is a mean over its own tokens, so short ones count for too much."""
    model = Decoder()
    optimizer = adamw(model)
    for window in windows(loader(sentences(80, 3, 40), 2, collate_fn=collate), 4):
        tokens = sum((batch["labels"][:, 1:] != IGNORE).sum() for batch in window)
        for batch in window:
            loss = (
                next_token(model, batch) / 4 if faulty else next_token(model, batch, "sum") / tokens
            )
            loss.backward()
        update(optimizer)
    return model


@case("huggingface/trl/issues/2617", rule="uneven_weighting", says="not divided")
def accumulation_not_divided(faulty):
    """The micro-batches' mean losses are summed and not averaged, so gradients are 4 times
    too large."""
    model = mlp()
    optimizer = adamw(model)
    for window in windows(point_batches(48), 4):
        for batch in window:
            loss = classify(model, batch)
            (loss if faulty else loss / 4).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        update(optimizer)
    return model


@case(
    "huggingface/transformers/pull/38872", step=2, rule="uneven_weighting", says="2 micro-batches"
)
def short_last_window(faulty):
    """An epoch's last step has 2 micro-batches but is divided by 4, so its gradient is halved."""
    model, batches = mlp(), point_batches(10)
    optimizer = adamw(model)
    for _ in range(4):
        for window in windows(batches, 4):
            for batch in window:
                (classify(model, batch) / (4 if faulty else len(window))).backward()
            update(optimizer)
    return model


@case("NVIDIA-NeMo/Automodel/issues/1408", rule="wrong_objective", says="never joins")
def auxiliary_loss_detached(faulty):
    """The load-balancing loss is computed but never joins the graph, so it gives no gradient."""

    class WithLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, output, loss):
            return output.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, torch.ones(())

    def loss(model, batch):
        logits, scores = model(batch[0])
        attached = WithLoss.apply(logits, 0.1 * balancing_loss(scores))
        return F.cross_entropy(logits if faulty else attached, batch[1])

    return fit(Mixture(), point_batches(), loss)


@case(
    "labmlai/annotated_deep_learning_paper_implementations/issues/66",
    rule="wrong_objective",
    says="teacher",
)
def teacher_against_itself(faulty):
    """The distillation term compares the teacher with itself, so the student learns nothing
    from it."""
    teacher = mlp().requires_grad_(False).eval()

    def loss(student, batch):
        x, y = batch
        with torch.no_grad():
            taught = teacher(x)
        logits = student(x)
        guess = F.log_softmax((taught if faulty else logits) / 2, -1)
        soft = F.kl_div(guess, F.softmax(taught / 2, -1), reduction="batchmean")
        return 4 * soft + 0.5 * F.cross_entropy(logits, y)

    return fit(mlp(), point_batches(), loss)


@case("huggingface/transformers/issues/28093", rule="wrong_objective", says="a constant")
def balancing_loss_constant(faulty):
    """The load-balancing loss averages over the wrong axis, so it is a constant and
    balances nothing."""

    def loss(model, batch):
        logits, scores = model(batch[0])
        weights, chosen = scores.topk(2)
        used = F.one_hot(chosen, 4).amax(1).float().mean(-1)
        wrong = 16 * (used * weights.softmax(-1).mean(-1)).mean()
        return F.cross_entropy(logits, batch[1]) + 0.1 * (
            wrong if faulty else balancing_loss(scores)
        )

    return fit(Mixture(), epochs(point_batches(8), 2), loss)


@case("pytorch/pytorch/issues/16045", rule="wrong_objective", says="broadcasts")
def mse_broadcast(faulty):
    """Predictions of shape (n, 1) meet targets of shape (n,), so each is compared with
    every target."""

    def loss(model, batch):
        predictions = model(batch[0])
        return F.mse_loss(predictions if faulty else predictions.squeeze(1), batch[0][:, :4].sum(1))

    return fit(mlp(1), point_batches(), loss)


@case("microsoft/ProDA/issues/43", rule="wrong_objective", says="kl_div")
def kl_of_probabilities(faulty):
    """kl_div is given probabilities where it expects log-probabilities."""
    teacher = mlp().requires_grad_(False).eval()

    def loss(student, batch):
        with torch.no_grad():
            taught = F.softmax(teacher(batch[0]), 1)
        logits = student(batch[0])
        guess = F.softmax(logits, 1) if faulty else F.log_softmax(logits, 1)
        return F.cross_entropy(logits, batch[1]) + F.kl_div(guess, taught, reduction="none").mean()

    return fit(mlp(), point_batches(), loss)


@case("huggingface/transformers/issues/40052", rule="uneven_weighting", says="twice")
def accumulation_divided_twice(faulty):
    """Trainer and engine both divide the loss by the micro-batches, so gradients are 4
    times too small."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def backward(loss):
        (loss / 4).backward()

    for window in windows(point_batches(48), 4):
        for batch in window:
            loss = classify(model, batch)
            backward(loss / 4 if faulty else loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        update(optimizer)
    return model
