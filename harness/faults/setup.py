"""Small jobs that are put together wrongly, for the setup probe. Each can run without its fault."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

STEPS = 12
# For each job: the rule, words of the message, and the step.
FAULTS = {}
SOUND = []


def fault(rule, says, step=0):
    def register(job):
        FAULTS[job] = rule, says, step
        return job

    return register


def sound(job):
    """Registers a job that looks like one of the faults, and is none."""
    SOUND.append(job)
    return job


def mlp(outputs=4, middle=nn.GELU):
    return nn.Sequential(
        nn.Linear(8, 16), middle(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, outputs)
    )


def points(rows=16):
    x = torch.randn(rows, 8)
    return x, x[:, :4].argmax(1)


def classify(model, batch=None):
    x, y = batch or points()
    return F.cross_entropy(model(x), y)


def fit(model, loss=classify, optimizer=None, after=lambda step: None, steps=STEPS):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        after(step)
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)
        self.rnn = nn.RNN(8, 8, batch_first=True)

    def forward(self, ids, attention_mask=None):
        return self.head(self.rnn(self.embed(ids))[0])


def language(labels_of, end=(1,), model=Recurrent):
    """Trains on padded texts that close with `end`. `labels_of` has their ids and their mask."""

    def loss(model):
        lengths, places = torch.randint(6, 13, (8, 1)), torch.arange(16)
        ids = torch.randint(3, 30, (8, 16))
        for n, token in enumerate(end):
            ids = torch.where(places == lengths + n, token, ids)
        mask = places < lengths + len(end)
        ids = ids * mask
        logits = model(ids, attention_mask=mask.long())[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), labels_of(ids, mask).flatten())

    return fit(model(), loss)


def next_tokens(ids, mask):
    return ids.masked_fill(~mask, -100)[:, 1:]


# Labels


@fault("masked_labels", "end token (id 1)")
def end_masked(bad):
    return language(lambda ids, mask: next_tokens(ids, mask & (ids != (1 if bad else 0))))


@fault("masked_labels", "every label is masked")
def all_masked(bad):
    return language(lambda ids, mask: next_tokens(ids, mask & (torch.arange(16) > 3 + 20 * bad)))


@fault("misaligned_labels", "other samples")
def labels_of_other_rows(bad):
    return language(lambda ids, mask: next_tokens(ids, mask).roll(int(bad), 0))


@fault("misaligned_labels", "not shifted")
def not_shifted(bad):
    return language(lambda ids, mask: next_tokens(ids.roll(int(bad), 1), mask))


@sound
def chat_template():
    """The newline after the end token is masked."""
    return language(lambda ids, mask: next_tokens(ids, mask & (ids != 2)), end=(1, 2))


# The objective


@fault("wrong_objective", "sigmoid is applied twice")
def sigmoid_twice(bad):
    def loss(model):
        x, y = points()
        out = model(x).squeeze(1)
        return F.binary_cross_entropy_with_logits(out.sigmoid() if bad else out, (y > 1).float())

    return fit(mlp(1), loss)


@fault("wrong_objective", "raw logits")
def nll_of_logits(bad):
    def loss(model):
        x, y = points()
        return F.nll_loss(model(x) if bad else model(x).log_softmax(1), y)

    return fit(mlp(), loss)


@fault("wrong_objective", "kl_div is given probabilities")
def divergence_of_probabilities(bad):
    def loss(model):
        x, _ = points()
        guess = model(x).softmax(1) if bad else model(x).log_softmax(1)
        return F.kl_div(guess, x[:, :4].softmax(1), reduction="batchmean")

    return fit(mlp(), loss)


def regress(distance, bad):
    def loss(model):
        x, _ = points()
        return distance(model(x) if bad else model(x).squeeze(1), x[:, 0])

    return fit(mlp(1), loss)


@fault("wrong_objective", "mse_loss broadcasts its arguments to [16, 16]")
def column_against_row(bad):
    return regress(F.mse_loss, bad)


@fault("wrong_objective", "broadcasts its arguments to [16, 16]")
def column_against_row_by_hand(bad):
    return regress(lambda guess, target: (guess - target).square().mean(), bad)


@fault("wrong_objective", "of the targets lie outside")
def unreachable_targets(bad):
    return regress(lambda out, y: F.mse_loss(out.sigmoid(), y if bad else y.sigmoid()), False)


@fault("wrong_objective", "cut off from the graph")
def detached_penalty(bad):
    def loss(model):
        penalty = 0.01 * model[0].weight.square().sum() + model[2].bias.sum()
        return classify(model) + (penalty.detach() if bad else penalty) + 0.5

    return fit(mlp(), loss)


class Routed(nn.Module):
    """Keeps a penalty on its gates for the job to add, and a part of its loss for the log."""

    def __init__(self):
        super().__init__()
        self.body, self.router = mlp(), nn.Linear(8, 4)

    def forward(self, x, y):
        gates = self.router(x).softmax(1)
        self.aux_loss = gates.mean(0).square().sum()
        each = F.cross_entropy(self.body(x) * gates, y, reduction="none")
        return {"loss": each.sum() / len(x), "class_loss": each.mean()}


@fault("wrong_objective", "never joins the loss, so it trains nothing: the aux_loss that model")
def auxiliary_loss_forgotten(bad):
    def loss(model):
        main = model(*points())["loss"]
        return main if bad else main + model.aux_loss

    return fit(Routed(), loss, steps=4)


@fault("wrong_objective", "is a constant")
def entropy_of_the_wrong_mean(bad):
    def loss(model):
        x, y = points()
        logits = model(x)
        usage = logits.softmax(1).mean(int(bad))
        return F.cross_entropy(logits, y) + (usage * usage.log()).sum()

    return fit(mlp(), loss, steps=4)


@fault("wrong_objective", "compares a tensor with itself")
def consistency_with_itself(bad):
    def loss(model):
        x, y = points()
        one, other = model(x), model(x + 0.1)
        return F.cross_entropy(one, y) + F.mse_loss(one, (one if bad else other).detach())

    return fit(mlp(), loss, steps=4)


@fault("wrong_objective", "learns nothing from its teacher")
def teacher_on_both_sides(bad):
    """Its twin starts a sum at 0, and takes its labels from the teacher."""
    teacher = mlp().requires_grad_(False)

    def loss(model):
        x, y = points()
        taught = teacher(x)
        if bad:
            return F.cross_entropy(model(x), y) + F.mse_loss(taught, taught)
        return sum([F.cross_entropy(model(x), taught.argmax(1))])

    return fit(mlp(), loss, steps=4)


@fault("wrong_objective", "a minus sign")
def likelihood_negated(bad):
    return fit(mlp(), lambda model: (-0.1 if bad else 0.1) * classify(model))


@sound
def pairwise_ranking():
    def distance(scores, y):
        return (scores[:, None] - scores[None] - (y[:, None] - y)).square().mean()

    return regress(distance, False)


# Modes


def validate(model, in_eval=True):
    model.train(not in_eval)
    with torch.no_grad():
        classify(model), classify(model)


@fault("wrong_mode", "trains in eval mode from here on", step=10)
def left_in_eval(bad):
    model = mlp(middle=nn.Dropout)
    return fit(model, after=lambda step: step == 9 and (validate(model), model.train(not bad)))


@fault("wrong_mode", "evaluated in training mode", step=5)
def evaluated_with_dropout(bad):
    model = mlp(middle=nn.Dropout)
    return fit(model, after=lambda step: step == 5 and (validate(model, not bad), model.train()))


@fault("wrong_mode", "drops the same units", step=1)
def seeded_on_each_step(bad):
    model = mlp(middle=nn.Dropout)
    torch.manual_seed(1)
    return fit(model, after=lambda step: torch.manual_seed(1 if bad else 2 + step))


@fault("wrong_mode", "a frozen copy of itself")
def policy_with_dropout(bad):
    policy = mlp(middle=lambda: nn.Dropout(0.1 * bad))
    reference = copy.deepcopy(policy).requires_grad_(False).eval()

    def loss(policy):
        x, _ = points()
        return (policy(x) - reference(x)).square().mean() - policy(x).mean()

    return fit(policy, loss)


@fault("wrong_mode", "the spectral norm of 2")
def spectral_norm_never_iterated(bad):
    model = mlp()
    nn.utils.spectral_norm(model[2]).train(not bad)
    return fit(model, steps=4)


@sound
def frozen_backbone():
    backbone = mlp(8, nn.Dropout).requires_grad_(False).eval()
    return fit(nn.Sequential(backbone, mlp(middle=lambda: nn.BatchNorm1d(16).eval())))


@sound
def adversarial_training():
    def loss(model):
        x, y = points()
        classify(model.eval(), (x.requires_grad_(), y)).backward()
        model.zero_grad()
        return classify(model.train(), ((x + 0.1 * x.grad.sign()).detach(), y))

    return fit(mlp(middle=nn.Dropout), loss)


# The gradient


@fault("wrong_gradient", "the cast of 4.bias from step 0", step=1)
def autocast_around_the_loop(bad):
    with torch.autocast(torch.get_default_device().type, torch.bfloat16, cache_enabled=bad):
        return fit(mlp(), steps=4)


def recomputed(middle, **options):
    """Two calls of one checkpointed block."""

    def loss(model):
        x, y = points()
        for _ in range(2):
            x = checkpoint(model[0], x.requires_grad_(), **options)
        return classify(model[1], (x, y))

    return fit(nn.Sequential(mlp(8, middle), mlp()), loss, steps=4)


@fault("wrong_gradient", "recomputes 0.1 (Dropout) differently")
def recomputed_with_new_masks(bad):
    return recomputed(nn.Dropout, use_reentrant=True, preserve_rng_state=not bad)


@fault("wrong_gradient", "recomputes 0.1 (Noise) differently")
def recomputed_with_its_own_generator(bad):
    class Noise(nn.Module):
        own = torch.Generator(torch.get_default_device()).manual_seed(0) if bad else None

        def forward(self, x):
            return x + torch.randn(x.shape, generator=self.own)

    return recomputed(Noise, use_reentrant=False)


# The optimizer


@fault("lost_gradients", "only the last of 12 micro-batches")
def cleared_for_each_micro_batch(bad):
    def loss(model):
        for _ in range(11):
            (classify(model) / 12).backward()
            if bad:
                model.zero_grad()
        return classify(model) / 12

    return fit(mlp(), loss, steps=4)


@fault("lost_gradients", "between backward and the optimizer's step")
def cleared_before_the_step(bad):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        classify(model).backward()
        for act in (optimizer.step, optimizer.zero_grad)[:: -1 if bad else 1]:
            act()
    return model


@sound
def sharpness_aware():
    def loss(model):
        batch = points()
        classify(model, batch).backward()
        for weight in model.parameters():
            weight.data += 0.05 * weight.grad
        model.zero_grad()
        return classify(model, batch)

    return fit(mlp(), loss)


def scaled(between, step):
    model, scaler = mlp(), torch.amp.GradScaler(torch.get_default_device().type, 1024.0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = classify(model)
        scaler.scale(loss).backward()
        between(model, scaler, optimizer)
        step(scaler, optimizer)
    return model


def scaler_step(scaler, optimizer):
    scaler.step(optimizer)
    scaler.update()


@fault("bad_clipping", "clipped before they are unscaled")
def clipped_while_scaled(bad):
    def clip(model, scaler, optimizer):
        if not bad:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    return scaled(clip, scaler_step)


@fault("bad_clipping", "still multiplied by the loss scale")
def never_unscaled(bad):
    return scaled(lambda *_: None, (lambda _, optimizer: optimizer.step()) if bad else scaler_step)


@fault("bad_schedule", "is 0 for the last 6 of 12 steps", step=6)
def schedule_runs_out(bad):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda n: max(0, 1 - n / (STEPS - 1 + bad)))
    return fit(model, classify, optimizer, lambda _: [schedule.step() for _ in range(1 + bad)])


@fault("bad_schedule", "is never stepped")
def scheduler_forgotten(bad):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = lr_scheduler.LinearLR(optimizer, 0.01)
    return fit(model, classify, optimizer, lambda _: bad or schedule.step())


@fault("bad_schedule", "on each of a step's 3 micro-batches")
def scheduler_for_each_micro_batch(bad):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100)

    def loss(model):
        for _ in range(2):
            (classify(model) / 3).backward()
            if bad:
                schedule.step()
        return classify(model) / 3

    return fit(model, loss, optimizer, lambda _: schedule.step())


@fault("stepped_twice", "0.weight is in the optimizer twice")
def listed_twice(bad):
    model = mlp()
    return fit(
        model, classify, torch.optim.SGD([*model.parameters(), *[model[0].weight] * bad], 0.1)
    )


@fault("optimizer_rebuilt", "built again and again", step=3)
def optimizer_for_each_epoch(bad):
    model = mlp()
    kept = torch.optim.Adam(model.parameters())
    for _ in range(3):
        fit(model, classify, torch.optim.Adam(model.parameters()) if bad else kept, steps=3)
    return model


@fault("bad_clipping", "has no effect")
def clipped_after_the_step(bad):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    acts = (lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step)
    for _ in range(STEPS):
        optimizer.zero_grad()
        classify(model).backward()
        for act in acts[:: -1 if bad else 1]:
            act()
    return model


@fault("wrong_decay", "0.weight gets weight decay")
def exemption_ignored(bad):
    class Exempting(nn.Sequential):
        def no_weight_decay(self):
            return {"0.weight"}

    model = Exempting(*mlp())
    plain = [p for p in model.parameters() if p.ndim == 1 or (p is model[0].weight and not bad)]
    decayed = [p for p in model.parameters() if not any(p is other for other in plain)]
    groups = [{"params": plain, "weight_decay": 0}, {"params": decayed}]
    return fit(model, classify, torch.optim.AdamW(groups))


@fault("uneven_weighting", "some labels weigh 3.0 times")
def mean_of_means(bad):
    def loss(model):
        (classify(model, points(4)) * (0.5 if bad else 0.25)).backward()
        return classify(model, points(12)) * (0.5 if bad else 0.75)

    return fit(mlp(), loss)


def with_rates(model, rates):
    layers = [layer for layer in model if isinstance(layer, nn.Linear)]
    groups = [{"params": m.parameters(), "lr": lr} for m, lr in zip(layers, rates, strict=True)]
    return fit(model, classify, torch.optim.Adam(groups))


@fault("tiny_updates", "2.weight hardly trains")
def rate_mistyped(bad):
    return with_rates(mlp(), (1e-2, 1e-7 if bad else 1e-3, 1e-2))


@sound
def layerwise_decay():
    return with_rates(nn.Sequential(*mlp(8), *mlp()), [10.0**-n for n in range(7, 1, -1)])


# The initial state


@fault("uninitialised", "values up to 1e+34")
def buffer_of_garbage(bad):
    model = mlp()
    model.register_buffer("table", torch.arange(4.0), persistent=False)
    model.register_buffer("bias", torch.full((4, 4), torch.finfo().min).triu(1))
    model.register_buffer("running_mean", torch.zeros(4))
    model.table[2] = 1e34 if bad else 2
    return fit(model)


@fault("uninitialised", "1.weight was never initialised")
def norm_left_empty(bad):
    model = mlp(middle=lambda: nn.LayerNorm(16)).to_empty(device=torch.get_default_device())
    # What fresh memory mostly holds.
    nn.init.zeros_(model[1].weight), nn.init.zeros_(model[1].bias)
    for layer in model[::2] if bad else (*model[::2], model[1]):
        layer.reset_parameters()
    return fit(model)


@fault("uninitialised", "has counted 1 step but has no moments")
def state_from_a_dummy_step(bad):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if bad else None
    optimizer.step()
    return fit(model, classify, optimizer)


def with_a_new_head():
    model = mlp()
    model.load_state_dict(model[:-1].state_dict(), strict=False)
    return model


@fault("uninitialised", "4.bias was never initialised: the checkpoint lacks it")
def new_bias_of_stale_integers(bad):
    model = with_a_new_head()
    model[4].bias.data[:2] = torch.tensor([7, 4096]).int().view(torch.float32) if bad else 0
    return fit(model, steps=4)


@fault("frozen_head", "4.weight has never been trained")
def new_head_frozen(bad):
    model = with_a_new_head()
    nn.init.normal_(model[4].weight, std=0.02)
    model[4 if bad else 2].requires_grad_(False)
    return fit(model, steps=4)


@sound
def fixed_random_classifier():
    model = mlp(16)
    model[4].requires_grad_(False)
    return fit(model, steps=4)


@fault("rounded_positions", "inv_freq are cast to bfloat16")
def frequencies_cast(bad):
    """Its twin has sequences whose positions bfloat16 holds exactly."""

    def loss(model):
        ids = torch.randint(30, (2, 257 if bad else 256))
        return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    model = Recurrent()
    model.register_buffer("inv_freq", 0.1 ** torch.arange(4.0).bfloat16())
    return fit(model, loss, steps=2)


@fault("not_loaded", "overwritten before training")
def initialised_again(bad):
    model = mlp()
    model.load_state_dict(mlp().state_dict())
    for layer in model[::2] if bad else model[-1:]:
        layer.reset_parameters()
    return fit(model)


@fault("untied", "2.weight is no longer tied to 1.weight")
def tie_lost_in_a_load(bad):
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=bad)
    return fit(model)


# The loader


def data(rows=64):
    return TensorDataset(*points(rows))


@fault("bad_loader", "started again for each batch", step=1)
def loader_restarted(bad):
    loader = DataLoader(data(), 16, shuffle=not bad)
    return fit(mlp(), lambda model: classify(model, next(iter(loader))))


@fault("bad_loader", "a single class")
def sorted_by_class(bad):
    x, y = points(800)
    batches = iter(DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 16, shuffle=not bad))
    return fit(mlp(), lambda model: classify(model, next(batches)))


@fault("bad_loader", "only 50% of the samples")
def every_other_batch(bad):
    batches = iter(DataLoader(data(200), 8))
    return fit(mlp(), lambda model: classify(model, [next(batches) for _ in range(1 + bad)][-1]))


@fault("bad_loader", "hold 2 samples each, though its batch_size is 8")
def collator_cuts_the_batch(bad):
    def collate(rows):
        return default_collate(rows[:2] if bad else rows)

    batches = iter(DataLoader(data(200), 8, collate_fn=collate))
    return fit(mlp(), lambda model: classify(model, next(batches)), steps=5)


@sound
def samples_packed_into_one_row():
    def collate(rows):
        return [each[None] for each in default_collate(rows)]

    batches = iter(DataLoader(data(200), 8, collate_fn=collate))
    return fit(mlp(), lambda model: classify(model, [x[0] for x in next(batches)]), steps=5)


@fault("empty_batch", "is all zeros", step=4)
def batch_of_zeros(bad):
    kept = iter([1, 1, 1, 1, 0 if bad else 0.5])

    def loss(model):
        x, y = points()
        return classify(model, (x * next(kept), y))

    return fit(mlp(), loss, steps=5)


@fault("bad_loader", "set_epoch is never called", step=4)
def never_reshuffled(bad):
    sampler = DistributedSampler(samples := data(), 1, 0)
    loader = DataLoader(samples, 16, sampler=sampler)

    def epochs():
        for epoch in range(3):
            sampler.set_epoch(0 if bad else epoch)
            yield from loader

    batches = epochs()
    return fit(mlp(), lambda model: classify(model, next(batches)))
