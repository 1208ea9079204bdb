"""A small language model, trained in ways that differ from each other in one thing."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import distprobe

WIDTH, VOCAB, BATCH = 16, 40, 8


class _Scaled(torch.autograd.Function):
    """The identity, with a gradient that is `factor` times too large."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


class Block(nn.Module):
    """The key's bias, or with `fused` a third of one bias, has a gradient of zero in theory."""

    def __init__(self, fused):
        super().__init__()
        self.fused, self.scale, self.wrong_gradient = fused, 1.0, 1.0
        self.norm = nn.LayerNorm(WIDTH)
        if fused:
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
            nn.init.zeros_(self.qkv.bias)
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
            nn.init.zeros_(self.k.bias)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm(x)
        q, k, v = self.qkv(h).chunk(3, -1) if self.fused else (self.q(h), self.k(h), self.v(h))
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        hidden = _Scaled.apply(self.up(x), self.wrong_gradient)
        return x + self.scale * self.down(F.relu(hidden))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Block(fused=index == 2) for index in range(3))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def _parallel(model, layout):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model), dist.get_rank(), dist.get_world_size()
    size = 2 if layout == "fsdp_tp" else 1
    mesh = init_device_mesh(
        "cpu", (dist.get_world_size() // size, size), mesh_dim_names=("dp", "tp")
    )
    for layer in model.layers if size > 1 else ():
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(layer, mesh["tp"], plan)
    for module in (*model.layers, model):
        # On torch 2.8, gloo sums where FSDP asks it to average.
        fully_shard(module, mesh=mesh["dp"]).set_force_sum_reduction_for_comms(True)
    return model, mesh["dp"].get_local_rank(), mesh["dp"].size()


def train(
    path,
    *,
    change=None,
    layout=None,
    n_steps=4,
    accumulate=1,
    divide=True,
    lr=0.01,
    fused=False,
    other_data_from=None,
    autocast=None,
    gradients=None,
    probes="all",
    **keys,
):
    """Train with AdamW, after `change(model)`. `gradients` collects each step's, in a list."""
    torch.manual_seed(0)
    model, rank, size = Model(), 0, 1
    if change:
        with torch.no_grad():
            change(model)
    if layout:
        model, rank, size = _parallel(model, layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=fused)
    keys = {"run_dir": path, "merge": False, "on_error": "raise", "histogram": False, **keys}
    with distprobe.attach(model, optimizer, probes=probes, **keys) as probe:
        for step in range(n_steps):
            seed = step + 1000 * (other_data_from is not None and step >= other_data_from)
            batch = torch.randint(VOCAB, (BATCH, 9), generator=torch.Generator().manual_seed(seed))
            for tokens in batch.chunk(size)[rank].chunk(accumulate):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    logits = model(tokens[:, :-1])
                loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
                (loss / accumulate if divide else loss).backward()
            if gradients is not None:
                gradients.append({name: _whole(p.grad) for name, p in model.named_parameters()})
            probe.log("loss", loss)
            optimizer.step()
            optimizer.zero_grad()
    return path


def _whole(gradient):
    if gradient is None:
        return None
    whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
    return whole.numpy().copy()
