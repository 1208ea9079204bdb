"""Healthy jobs whose losses, data or models could be mistaken for a fault."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from harness.corpus.case import healthy
from harness.corpus.loops import (
    adamw,
    classify,
    epochs,
    evaluate,
    fit,
    next_token,
    own_loss,
    update,
)
from harness.corpus.models import WIDTH, Decoder, Encoder, Mixture, balancing_loss, llama, mlp
from harness.corpus.samples import (
    BOS,
    CLASSES,
    EOS,
    FEATURES,
    IGNORE,
    PAD,
    VOCABULARY,
    collate,
    loader,
    point_batches,
    points,
    sentences,
    text_batches,
)
from harness.corpus.state import pretrained


@healthy()
def gan():
    generator, critic = mlp(FEATURES), mlp(1)
    for_generator, for_critic = adamw(generator, 1e-3), adamw(critic, 1e-3)
    for real, _ in point_batches(30):
        fake = generator(torch.randn_like(real))
        for_critic.zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        for_generator.step()


@healthy()
def wasserstein_gan_with_penalty():
    generator, critic = mlp(FEATURES), mlp(1)
    for_generator, for_critic = adamw(generator, 1e-3), adamw(critic, 1e-3)
    for index, (real, _) in enumerate(point_batches(36)):
        fake = generator(torch.randn_like(real)).detach()
        between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        for_critic.zero_grad()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
        for_critic.step()
        if index % 3 == 2:
            (-critic(generator(torch.randn_like(real))).mean()).backward()
            update(for_generator)


@healthy()
def distillation():
    teacher = Decoder().eval()
    teacher.load_state_dict(pretrained())

    def loss(student, batch):
        inputs = batch["input_ids"], batch["attention_mask"]
        real = batch["attention_mask"].bool()
        with torch.no_grad():
            taught = F.softmax(teacher(*inputs)[real] / 2, -1)
        guess = F.log_softmax(student(*inputs)[real] / 2, -1)
        return F.kl_div(guess, taught, reduction="batchmean")

    fit(Decoder(dropout=0.1), text_batches(20), loss)


@healthy()
def mean_teacher():
    student = mlp(dropout=0.1)
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    teacher = torch.optim.swa_utils.AveragedModel(student, multi_avg_fn=average).eval()
    optimizer = adamw(student)
    for x, y in point_batches(24):
        with torch.no_grad():
            target = teacher(x + 0.1 * torch.randn_like(x)).softmax(-1)
        logits = student(x)
        (F.cross_entropy(logits, y) + F.mse_loss(logits.softmax(-1), target)).backward()
        update(optimizer)
        teacher.update_parameters(student)


@healthy()
def ppo_epochs():
    model = mlp(CLASSES + 1)
    optimizer = adamw(model, 1e-3)
    for states, best in loader(points(4 * 64), 64):
        with torch.no_grad():
            output = model(states)
            old = torch.distributions.Categorical(logits=output[:, 1:])
            actions = old.sample()
            rewards = (actions == best).float()
            advantages, before = rewards - output[:, 0], old.log_prob(actions)
        for rows in epochs(torch.arange(64).chunk(4), 3):
            output = model(states[rows])
            now = torch.distributions.Categorical(logits=output[:, 1:])
            ratio = (now.log_prob(actions[rows]) - before[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
            (F.mse_loss(output[:, 0], rewards[rows]) - gain.mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            update(optimizer)


@healthy()
def preference_pairs():
    policy = Decoder()
    policy.load_state_dict(pretrained())
    reference = copy.deepcopy(policy).eval()

    def loss(policy, batch):
        with torch.no_grad():
            before = next_token(reference, batch, "none").view(8, -1).sum(1)
        chosen, rejected = (before - next_token(policy, batch, "none").view(8, -1).sum(1)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    fit(policy, text_batches(), loss, adamw(policy, 3e-4))


@healthy()
def masked_prompts():
    def collator(rows):
        batch = collate(rows)
        for labels, row in zip(batch["labels"], rows, strict=True):
            labels[: 3 * len(row) // 4] = IGNORE
        return batch

    fit(llama(), text_batches(collate_fn=collator), own_loss)


@healthy()
def left_padded_with_end_token():
    batches = text_batches(collate_fn=lambda rows: collate(rows, EOS, "left"))
    fit(llama(pad_token_id=EOS, tie_word_embeddings=True), batches, own_loss)


@healthy()
def pretraining_on_a_stream():
    """Documents are joined and cut into rows, and attention crosses their ends on purpose."""
    text = torch.cat(sentences(400))
    rows = list(text[: 160 * 24].view(160, 24))
    fit(llama(), loader(rows, 8), lambda model, ids: model(input_ids=ids, labels=ids).loss)


@healthy()
def masked_language_model():
    def loss(model, batch):
        hidden = (torch.rand(batch["input_ids"].shape) < 0.2) & (batch["input_ids"] > EOS)
        logits = model(batch["input_ids"].masked_fill(hidden, BOS), batch["attention_mask"])
        return F.cross_entropy(logits.mT, batch["input_ids"].masked_fill(~hidden, IGNORE))

    fit(Encoder(dropout=0.1), text_batches(20), loss)


@healthy()
def token_tagging():
    def loss(model, batch):
        tags = (batch["input_ids"] % 5).masked_fill(batch["input_ids"] <= EOS, IGNORE)
        logits = model(batch["input_ids"], batch["attention_mask"])
        return F.cross_entropy(logits.flatten(0, 1), tags.flatten())

    fit(Encoder(outputs=5), text_batches(20), loss)


@healthy()
def time_major_lstm():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(VOCABULARY, WIDTH, PAD), nn.LSTM(WIDTH, WIDTH)
            self.head = nn.Linear(WIDTH, VOCABULARY)

        def forward(self, ids):
            return F.log_softmax(self.head(self.lstm(self.embed(ids))[0]), -1)

    def loss(model, batch):
        ids = batch["input_ids"].T
        return F.nll_loss(model(ids[:-1]).flatten(0, 1), ids[1:].flatten(), ignore_index=PAD)

    fit(Recurrent(), text_batches(20), loss, clip=0.25)


@healthy()
def smoothing_and_mixup():
    def loss(model, batch):
        x, y = batch[0], F.one_hot(batch[1], CLASSES).float()
        share = float(torch.rand(()))
        logits = model(x.lerp(x.flip(0), share))
        return F.cross_entropy(logits, y.lerp(y.flip(0), share), label_smoothing=0.1)

    fit(mlp(), point_batches(24), loss)


@healthy()
def focal_and_dice_losses():
    def loss(model, batch):
        chances, truth = model(batch[0]).softmax(-1), F.one_hot(batch[1], CLASSES)
        right = (chances * truth).sum(-1)
        dice = 1 - 2 * (chances * truth).sum() / (chances.sum() + truth.sum())
        return dice - ((1 - right) ** 2 * right.log()).mean()

    fit(mlp(), point_batches(24), loss)


@healthy()
def sigmoid_and_binary_loss():
    def loss(model, batch):
        return F.binary_cross_entropy(model(batch[0]), (batch[0][:, :6] > 1).float())

    fit(mlp(6).append(nn.Sigmoid()), point_batches(24), loss)


@healthy()
def contrastive_views():
    def loss(model, batch):
        views = (batch[0] + 0.2 * torch.randn_like(batch[0]) for _ in range(2))
        a, b = (F.normalize(model(view)) for view in views)
        return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)))

    fit(mlp(8, norm=nn.BatchNorm1d), point_batches(24), loss)


@healthy()
def variational_autoencoder():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(8), mlp(FEATURES, inputs=4)

        def forward(self, x):
            mean, log_std = self.encoder(x).chunk(2, -1)
            rebuilt = self.decoder(mean + log_std.exp() * torch.randn_like(mean))
            kl = (mean.square() + (2 * log_std).exp() - 1 - 2 * log_std).sum() / 2
            return F.mse_loss(rebuilt, x, reduction="sum") + kl

    fit(Autoencoder(), point_batches(24), lambda model, batch: model(batch[0]))


@healthy()
def diffusion_with_zero_output():
    model = mlp(FEATURES, inputs=FEATURES + 1)
    nn.init.zeros_(model.head.weight)
    nn.init.zeros_(model.head.bias)

    def loss(model, batch):
        time, noise = torch.rand(len(batch[0]), 1), torch.randn_like(batch[0])
        return F.mse_loss(model(torch.cat([batch[0].lerp(noise, time), time], 1)), noise)

    fit(model, point_batches(30), loss)


@healthy()
def balanced_experts():
    def loss(model, batch):
        logits, scores = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + 0.01 * balancing_loss(scores)

    fit(Mixture(), point_batches(24), loss)


@healthy()
def oversampled_rare_class():
    data = points(200)
    weights = torch.where(data.tensors[1] == 0, 8.0, 1.0)
    sampler = torch.utils.data.WeightedRandomSampler(weights, 400)
    fit(mlp(), torch.utils.data.DataLoader(data, 16, sampler=sampler))


@healthy()
def one_batch_overfitted():
    fit(Decoder(), [next(iter(text_batches(1)))] * 60, next_token)


@healthy()
def full_batch_regression():
    x = points(128).tensors[0]
    target = 50 + 10 * x[:, :1] * x[:, 1:2]
    fit(mlp(1), [x] * 40, lambda model, x: F.huber_loss(model(x), target))


@healthy()
def cross_validation():
    for fold in range(3):
        model = fit(mlp(dropout=0.1), point_batches(10, seed=1 + fold))
        evaluate(model, point_batches(2, seed=9))


@healthy()
def adversarial_training():
    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(classify(model.eval(), (x, batch[1])), x)
        return classify(model.train(), (batch[0] + 0.05 * slope.sign(), batch[1]))

    fit(mlp(dropout=0.1), point_batches(20), loss)
