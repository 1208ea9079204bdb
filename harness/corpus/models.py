"""The small models that the jobs train."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

from harness.corpus.samples import BOS, CLASSES, EOS, FEATURES, PAD, VOCABULARY

WIDTH = 32


def mlp(outputs=CLASSES, dropout=0.0, norm=nn.LayerNorm, inputs=FEATURES):
    layers = OrderedDict(
        stem=nn.Linear(inputs, WIDTH),
        norm=norm(WIDTH),
        act=nn.GELU(),
        drop=nn.Dropout(dropout),
        hidden=nn.Linear(WIDTH, WIDTH),
        act2=nn.GELU(),
        head=nn.Linear(WIDTH, outputs),
    )
    return nn.Sequential(layers)


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2}
    tokens = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    config = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, **sizes, **tokens, **config}
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **config))


class Rotary(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.register_buffer("inv_freq", self.frequencies(), persistent=False)

    def frequencies(self):
        return 10000 ** -(torch.arange(0, self.size, 2) / self.size)

    def forward(self, x):
        angles = torch.arange(x.shape[-2]).to(self.inv_freq)[:, None] * self.inv_freq
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.rotary, self.drop = Rotary(WIDTH // 2), nn.Dropout(dropout)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def attend(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(self.rotary(q), self.rotary(k), v, mask)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(self.norm2(x)))


class Decoder(nn.Module):
    """A language model that returns logits."""

    def __init__(self, dropout=0.0, blocks=(Block, Block), outputs=VOCABULARY):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block(dropout) for block in blocks)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, outputs, bias=False)

    def mask(self, attention_mask):
        length = attention_mask.shape[1]
        return torch.ones(length, length).tril().bool() & attention_mask[:, None, None].bool()

    def forward(self, input_ids, attention_mask):
        x, mask = self.embed(input_ids), self.mask(attention_mask)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


class Encoder(Decoder):
    """The same layers, with attention in both directions."""

    def mask(self, attention_mask):
        return attention_mask[:, None, None].bool()


class Mixture(nn.Module):
    """A classifier that sends each sample to two of four experts. It returns the router's
    logits too."""

    def __init__(self):
        super().__init__()
        self.stem, self.router = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = F.gelu(self.stem(x))
        scores = self.router(x)
        weights, chosen = scores.softmax(-1).topk(2)
        gates = torch.zeros_like(scores).scatter(1, chosen, weights)
        mixed = sum(gates[:, [i]] * F.gelu(expert(x)) for i, expert in enumerate(self.experts))
        return self.head(x + mixed), scores


def balancing_loss(scores):
    load = F.one_hot(scores.topk(2).indices, 4).float().mean((0, 1))
    return 4 * (load * scores.softmax(-1).mean(0)).sum()


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_A = nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))
