"""A small GPT, with no dropout and no state but its weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distprobe.workload.config import GptSizes


class Attention(nn.Module):
    def __init__(self, sizes: GptSizes) -> None:
        super().__init__()
        self.head_dim = sizes.dim // sizes.n_heads
        # No biases: a key bias has a gradient of pure rounding noise, which Adam scales up.
        self.q = nn.Linear(sizes.dim, sizes.dim, bias=False)
        self.k = nn.Linear(sizes.dim, sizes.dim, bias=False)
        self.v = nn.Linear(sizes.dim, sizes.dim, bias=False)
        self.out = nn.Linear(sizes.dim, sizes.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # Under tensor parallelism a rank has only some of the heads, hence the -1.
        q, k, v = (
            linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, 4 * dim, bias=False)
        self.down = nn.Linear(4 * dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, sizes: GptSizes) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(sizes.dim)
        self.attn = Attention(sizes)
        self.mlp_norm = nn.LayerNorm(sizes.dim)
        self.mlp = MLP(sizes.dim)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """Token ids to logits. Its initial weights depend on the sizes and `seed` alone."""

    def __init__(self, sizes: GptSizes, vocab_size: int, seed: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.embed_tokens = nn.Embedding(vocab_size, sizes.dim)
        self.embed_positions = nn.Embedding(sizes.context, sizes.dim)
        self.layers = nn.ModuleList(Block(sizes) for _ in range(sizes.n_layers))
        self.norm = nn.LayerNorm(sizes.dim)
        self.head = nn.Linear(sizes.dim, vocab_size, bias=False)
        generator = torch.Generator().manual_seed(seed)
        for weight in self.parameters():
            if weight.ndim == 2:
                # By width: at GPT-2's fixed 0.02, so narrow a model's attention barely learns.
                nn.init.normal_(weight, std=0.5 * weight.shape[1] ** -0.5, generator=generator)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embed_tokens(tokens) + self.embed_positions(positions)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))
