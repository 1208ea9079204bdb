"""Training keeps its bits, and the rows are true, on the device that DISTPROBE_TEST_DEVICE names.

Each job runs twice, with and without the probes. The rows are held to NumPy and to the CPU kernel,
on tensors from the run without them.
"""

import warnings
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from distprobe import DistprobeWarning
from tests.probe.jobs import assert_describes, attach, shards, whole
from tests.ranks import run_ranks
from tests.stats.oracle import DEVICE

KIND = torch.device(DEVICE).type
STEPS, WIDTH, WORDS = 6, 64, 101
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="set DISTPROBE_TEST_DEVICE=cuda")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.drop(self.out(gelu(mixed)))


class Transformer(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)
        self.recompute = recompute

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        return self.head(x)


def wrapped(model, style):
    if style == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if style == "fsdp2":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in [*model.layers, model]:
            fully_shard(module, mp_policy=policy)
    if style in ("compile", "compile_graphs"):
        return torch.compile(model, mode="reduce-overhead" if style == "compile_graphs" else None)
    return model


def train(style, run_dir):
    """Returns each step's loss and gradients, and the last weights."""
    torch.compiler.reset()
    torch.manual_seed(0)
    raw = Transformer(style == "checkpointing").to(DEVICE)
    raw = raw.bfloat16() if style == "bf16" else raw
    batches = torch.randint(WORDS, (STEPS, 4, 33), device=DEVICE)
    model = wrapped(raw, style)
    optimizer = torch.optim.AdamW(raw.parameters(), fused=style.endswith("fused") or None)
    scaler = torch.amp.GradScaler(KIND, 1024.0, enabled=style.startswith("scaler"))
    half = torch.float16 if scaler.is_enabled() else torch.bfloat16
    autocast = partial(torch.autocast, KIND, half, style == "autocast" or scaler.is_enabled())
    losses, gradients = [], []
    with ExitStack() as stack:
        if run_dir:
            stack.enter_context(attach(model, optimizer, run_dir, "health"))
        if style == "graphed_callables":
            model = torch.cuda.make_graphed_callables(model, (batches[0, :, :-1].clone(),))
        for tokens in batches:
            with autocast():
                logits = model(tokens[:, :-1].contiguous())
                loss = cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
            scaler.scale(loss).backward()
            scale = 1024.0 if scaler.is_enabled() else 1.0
            gradients.append({n: whole(p.grad).cpu() / scale for n, p in raw.named_parameters()})
            losses.append(loss.item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return losses, gradients, {name: whole(p).cpu() for name, p in raw.named_parameters()}


def twice(style, run_dir):
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    if style in ("ddp", "fsdp2"):
        dist.init_process_group("nccl" if KIND == "cuda" else "gloo")
    bare = train(style, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DistprobeWarning)
        probed = train(style, run_dir)
    return bare, probed, [str(w.message) for w in caught if w.category is DistprobeWarning]


EAGER = ["float32", "bf16", "autocast", "scaler", "scaler_fused", "checkpointing", "ddp", "fsdp2"]
GRAPHED = ["compile_graphs", "graphed_callables"]


@pytest.mark.parametrize(
    "style", [*EAGER, *(pytest.param(style, marks=needs_gpu) for style in ["compile", *GRAPHED])]
)
def test_training_keeps_its_bits_and_the_rows_are_true(style, tmp_path):
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo"}
    [(bare, probed, warned)] = run_ranks(twice, 1, style, tmp_path, process_group=False, env=env)
    losses, gradients, weights = bare
    assert probed[0] == losses
    torch.testing.assert_close(probed[1:], (gradients, weights), rtol=0, atol=0)
    assert style in GRAPHED or not warned, warned
    for kind in ("grad", "unclipped_grad"):
        rows = shards(tmp_path, kind=kind)
        found = sorted((row["step"], row["name"]) for row in rows)
        assert found == [(step, name) for step in range(STEPS) for name in sorted(weights)], warned
        for row in rows:
            assert_describes(row, gradients[row["step"]][row["name"]])
    if style in ("float32", "bf16", "autocast", "checkpointing", "ddp", "fsdp2"):
        # After the first steps they wait for each other. On one rank, they are the final ones.
        rows = shards(tmp_path, kind="local_grad")
        assert len(rows) == STEPS * len(weights), warned
        for row in rows:
            assert_describes(row, gradients[row["step"]][row["name"]])
    logged = [row["mean"] for row in shards(tmp_path, kind="logged", name="loss")]
    assert logged == pytest.approx(losses, rel=1e-6)
    steps = {row["step"] for row in shards(tmp_path, kind="activation", name="layers.1")}
    # What a graph replays cannot be hooked, and that has to be said.
    assert steps == set(range(STEPS)) or (style in GRAPHED and warned), steps
