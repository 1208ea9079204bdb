"""Small models whose outputs see what they should not, and healthy ones that look as if they did.

Each job is a function of `bad`. It returns a model, and a function that gives a batch's loss.
"""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH = 24, 16
# For each faulty job, the rule that must come first and the module that it must name.
FAULTS = {}
HEALTHY = []


def fault(rule, name):
    def add(job):
        FAULTS[job] = (rule, name)
        return job

    return add


def healthy(job):
    HEALTHY.append(job)
    return job


def tokens(rows=6, length=11):
    return torch.randint(1, VOCAB, (rows, length))


def padded(rows=6, length=11):
    real = torch.arange(length) < torch.linspace(4, length, rows)[:, None]
    return tokens(rows, length) * real, real


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, allowed):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, allowed, 0.1 * self.training)
        return self.out(mixed[:, 0])


class Transformer(nn.Module):
    """`allow(ids, **inputs)` says which positions each position attends to."""

    def __init__(self, allow, after=None, place=lambda ids: torch.arange(ids.shape[1])):
        super().__init__()
        self.embed, self.pos = nn.Embedding(VOCAB, WIDTH), nn.Embedding(16, WIDTH)
        self.attention, self.after = Attention(), after or nn.Identity()
        self.head = nn.Linear(WIDTH, VOCAB)
        self.allow, self.place = allow, place

    def forward(self, ids, **inputs):
        x = self.embed(ids) + self.pos(self.place(ids).to(ids.device))
        allowed = self.allow(ids, **inputs).to(ids.device)
        return self.head(self.after(x + self.attention(x, allowed)))


def causal(ids, ahead=0, **_):
    return torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril(ahead)


def next_token(model, **inputs):
    ids = tokens().to(model.head.weight.device)
    return F.cross_entropy(model(ids[:, :-1], **inputs).flatten(0, 1), ids[:, 1:].flatten())


def classify(logits):
    return F.cross_entropy(logits, torch.arange(len(logits)) % 3)


@fault("future_leak", "attention")
def mask_off_by_one(bad):
    return Transformer(lambda ids: causal(ids, int(bad))), next_token


@fault("future_leak", "attention")
def leak_behind_a_zero_projection(bad):
    model = Transformer(lambda ids: causal(ids) | bad)
    nn.init.zeros_(model.attention.out.weight)
    return model, next_token


@fault("future_leak", "1")
def forecast_padded_on_both_sides(bad):
    model = nn.Sequential(
        nn.ConstantPad1d((0, 0) if bad else (2, 0), 0), nn.Conv1d(2, 2, 3, 1, int(bad))
    )

    def loss(model):
        series = torch.randn(4, 2, 13)
        return F.mse_loss(model(series[..., :-1]), series[..., 1:])

    return model, loss


class Encoder(nn.Module):
    def __init__(self, batch_first=True, mask=lambda real: ~real):
        super().__init__()
        self.embed, self.mask = nn.Embedding(VOCAB, WIDTH, padding_idx=0), mask
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=batch_first)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, ids, attention_mask=None):
        hidden = None if attention_mask is None else self.mask(attention_mask)
        return self.head(self.layer(self.embed(ids), src_key_padding_mask=hidden)[:, 0])


@fault("sample_leak", "layer.self_attn")
def batch_first_forgotten(bad):
    return Encoder(batch_first=not bad), lambda model: classify(model(tokens()))


@fault("sample_leak", "1")
def softmax_over_the_batch(bad):
    model = nn.Sequential(nn.Linear(5, 8), nn.Softmax(0 if bad else 1), nn.Linear(8, 3))
    return model, lambda model: classify(model(torch.randn(6, 5)))


@fault("padding_leak", "layer.self_attn")
def padding_mask_added_as_numbers(bad):
    model = Encoder(mask=lambda real: real.float() if bad else ~real)
    return model, lambda model: classify(model(*padded()))


@fault("padding_leak", "layer.self_attn")
def padding_mask_not_passed(bad):
    return Encoder(), lambda model: classify(model(*padded()[: 1 if bad else 2]))


@fault("document_leak", "attention")
def packed_without_a_block_mask(bad):
    def allow(ids, position_ids):
        document = (position_ids == 0).cumsum(1)
        return causal(ids) & ((document[:, None, :, None] == document[:, None, None]) | bad)

    positions = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4, 5]).expand(6, -1)
    return Transformer(allow), lambda model: next_token(model, position_ids=positions)


@fault("ignored_positions", "attention")
def encoding_indexed_by_the_batch(bad):
    def place(ids):
        return torch.arange(len(ids))[:, None] if bad else torch.arange(ids.shape[1])

    return Transformer(causal, place=place), next_token


@fault("ignored_input", "model")
def condition_dropped(bad):
    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.time = nn.Linear(5, 3), nn.Linear(1, 3)
            nn.init.zeros_(self.time.weight)

        def forward(self, x, t):
            return self.body(x) + self.time(torch.ones_like(t) if bad else t)

    return Denoiser(), lambda model: classify(model(torch.randn(6, 5), torch.rand(6, 1)))


@fault("future_leak", "attention")
def leak_under_a_loss_written_by_hand(bad):
    def loss(model):
        ids = tokens()
        scores = model(ids[:, :-1]).log_softmax(-1).gather(2, ids[:, 1:, None])
        return -(scores[..., 0] * (torch.arange(10) >= 4)).mean()

    # A prefix with no weight in the loss may see ahead.
    return Transformer(lambda ids: causal(ids) | (torch.arange(10) < (10 if bad else 5))), loss


@fault("wrong_mask", "attention")
def block_mask_replaced(bad):
    blocks = torch.block_diag(*[torch.ones(5, 5)] * 2).tril().bool()
    model = Transformer(lambda ids, mask: causal(ids) if bad else mask)
    return model, lambda model: next_token(model, mask=blocks)


@fault("wrong_mask", "attention")
def mask_hides_every_other_token(bad):
    return Transformer(lambda ids: causal(ids) & (causal(ids).T | (not bad))), next_token


@fault("padding_leak", "model")
def pooled_over_the_padding(bad):
    def loss(model):
        ids, real = padded()
        states = model(ids, attention_mask=real)
        return classify((states if bad else states * real[..., None]).mean(1))

    return Transformer(lambda ids, attention_mask: attention_mask[:, None, None]), loss


@fault("padding_leak", "body.decoder.layers.0.multihead_attn")
def cross_attention_without_its_mask(bad):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.pos = nn.Embedding(VOCAB, WIDTH), nn.Parameter(torch.randn(11, WIDTH))
            self.body = nn.Transformer(WIDTH, 2, 1, 1, 32, batch_first=True)
            self.head = nn.Linear(WIDTH, VOCAB)

        def forward(self, src, tgt, src_padding):
            masks = {"tgt_mask": ~causal(tgt), "src_key_padding_mask": src_padding}
            masks["memory_key_padding_mask"] = None if bad else src_padding
            both = (self.embed(ids) + self.pos[: ids.shape[1]] for ids in (src, tgt))
            return self.head(self.body(*both, **masks))

    def loss(model):
        (src, real), tgt = padded(), tokens(6, 8)
        return F.cross_entropy(model(src, tgt[:, :-1], ~real).transpose(1, 2), tgt[:, 1:])

    return Translator(), loss


@healthy
def batch_norm(_):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(*layers), lambda model: classify(model(torch.randn(6, 3, 5, 5)))


@healthy
def masked_language_model(_):
    def loss(model):
        ids, hidden = tokens(), torch.rand(6, 11) < 0.3
        logits = model(ids * ~hidden).flatten(0, 1)
        return F.cross_entropy(logits, ids.masked_fill(~hidden, -100).flatten())

    return Transformer(lambda ids: causal(ids) | True), loss


@healthy
def prefix_language_model(_):
    def loss(model):
        ids = tokens()
        targets = ids[:, 1:].masked_fill(torch.arange(10) < 4, -100)
        return F.cross_entropy(model(ids[:, :-1]).transpose(1, 2), targets)

    return Transformer(lambda ids: causal(ids) | (torch.arange(10) < 5)), loss


@healthy
def experts_with_a_capacity(_):
    class Switch(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.work = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            chosen = F.one_hot(self.gate(x).argmax(-1).flatten(), 2)
            kept = ((chosen.cumsum(0) * chosen).sum(1) <= 12).view(*x.shape[:2], 1)
            return x + kept * self.work(x) * self.gate(x).softmax(-1).amax(-1, keepdim=True)

    return Transformer(causal, after=Switch()), next_token


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(VOCAB, WIDTH), nn.LSTM(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0]).flatten(0, 1)


@healthy
def language_model_with_time_first(_):
    def loss(model):
        ids = tokens(11, 6)
        return F.cross_entropy(model(ids[:-1]), ids[1:].flatten())

    return Recurrent(), loss


@healthy
def tagger_with_time_first(_):
    return Recurrent(), lambda model: classify(model(tokens(11, 6)))


@healthy
def graph_convolution(_):
    class Nodes(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(5, 3)

        def forward(self, x, adjacency):
            return self.linear(adjacency @ x)

    return Nodes(), lambda model: classify(model(torch.randn(6, 5), torch.rand(6, 6)))


@fault("dropout_in_eval", "after")
def dropout_whatever_the_mode(bad):
    class Functional(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.1, bad or self.training)

    return Transformer(causal, after=Functional()), next_token


@healthy
def small_weights_between_new_batch_norms(_):
    layers = [layer for _ in range(12) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8))]
    for linear in layers[::2]:
        nn.init.normal_(linear.weight, std=0.02)
    return nn.Sequential(*layers), lambda model: classify(model(torch.randn(6, 8)))
