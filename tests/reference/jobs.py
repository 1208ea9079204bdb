"""Small jobs under the reference probe, and modules with planted faults."""

import warnings
from dataclasses import dataclass

import pyarrow.parquet as pq
import torch
from torch import nn

import distprobe
from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class Lambda(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class RmsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, drops_term):
        scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        ctx.drops_term = drops_term
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, scale = ctx.saved_tensors
        unit, inner = x * scale, gradient.float() * weight
        if not ctx.drops_term:
            inner = inner - unit * (inner * unit).mean(-1, keepdim=True)
        return inner * scale, (gradient * unit).flatten(0, -2).sum(0), None


class Rms(nn.Module):
    def __init__(self, width, drops_term=False):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, width))
        self.drops_term = drops_term

    def forward(self, x):
        return RmsFunction.apply(x, self.weight, self.drops_term)


class RegisteredRms(Rms):
    pass


distprobe.register_reference(
    RegisteredRms, lambda m, x: distprobe.reference.rms_norm(x, weight=m.weight, eps=1e-6)
)


class Block(nn.Module):
    """Its input feeds the residual too, and the input of `gate` feeds `up`."""

    def __init__(self, norm, width=32):
        super().__init__()
        self.norm = norm
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def stack(*norms):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), *map(Block, norms))


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def loss_of(output):
    """A loss whose gradient is of ordinary size and differs from element to element."""
    outputs = output if isinstance(output, tuple) else (output,)
    return sum((y.float() * draw(*y.shape, seed=7)).sum() for y in outputs if torch.is_tensor(y))


def attach(model, optimizer, run_dir, probes="reference", **keys):
    keys = {"merge": False, "on_error": "raise", **keys}
    return distprobe.attach(model, optimizer, probes=probes, run_dir=run_dir, **keys)


@dataclass
class Outcome:
    run_dir: object
    errors: list
    skipped: dict

    @property
    def checked(self):
        return {(row["name"], row["slot"]) for row in self.errors}

    @property
    def wrong(self):
        return {(row["name"], row["slot"]) for row in self.errors if row["error_ratio"] > 1}

    def findings(self):
        found = distprobe.open_run(self.run_dir).diagnose().findings
        return [finding for finding in found if finding.rule == "wrong_result"]


def outcome(run_dir):
    files = sorted((run_dir / "shards").rglob("*.parquet"))
    rows = [row for file in files for row in pq.read_table(file).to_pylist()]
    skipped = {
        k: v for rank in read_ranks(open_folder(run_dir), 0) for k, v in rank.skipped.items()
    }
    return Outcome(run_dir, [row for row in rows if row["kind"] == "reference_error"], skipped)


def check(run_dir, model, *inputs, optimizer=None, autocast=None, loss=loss_of, **keys):
    """One step of `model` under the probe."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", distprobe.DistprobeWarning)
        with attach(model, optimizer, run_dir, **keys) as probe:
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                output = model(*inputs)
            loss(output).backward()
            probe.step() if optimizer is None else optimizer.step()
    return outcome(run_dir)


def check_one(run_dir, module, *inputs, **keys):
    """One step of a model whose only child, `it`, is `module`."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    return check(run_dir, Lambda(lambda m, *x: m.it(*x), it=module), *inputs, **keys)
