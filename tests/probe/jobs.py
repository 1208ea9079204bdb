"""A toy model, and the float64 NumPy figures that rows are held to."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import distprobe

WIDTH = 6


class Block(nn.Module):
    def __init__(self, hidden=20):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Toy(nn.Module):
    """Its widths leave uneven and empty shards on four ranks."""

    def __init__(self, seed=0, depth=2):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Linear(5, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def batch(step, rank=0):
    return torch.randn(4, 8, 5, generator=torch.Generator().manual_seed(100 * step + rank))


def attach(model, optimizer, run_dir, probes="all", **keys):
    """A probe whose own faults fail the test."""
    keys = {"merge": False, "on_error": "raise", **keys}
    return distprobe.attach(model, optimizer, probes=probes, run_dir=run_dir, **keys)


def train(model, optimizer, steps=2, rank=0, first=0):
    for step in range(first, first + steps):
        model(batch(step, rank)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(tensor):
    """A copy of all of `tensor`, gathered if it is sharded."""
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().clone()


def bits(model):
    return [whole(p).flatten().view(torch.uint8).numpy().tobytes() for p in model.parameters()]


def shards(run_dir, **filters):
    """The rows as pyarrow reads them straight from the folder, in order of execution.

    Rows of a loss that the probe worked out itself are given only to a `kind` or `name` filter.
    """
    import pyarrow.parquet as pq

    rows = pq.read_table(f"{run_dir}/shards").to_pylist()
    if not filters.keys() & {"kind", "name"}:
        rows = [row for row in rows if not (row["kind"] == "logged" and row["module_type"])]
    rows = [row for row in rows if all(row[key] == value for key, value in filters.items())]
    return sorted(rows, key=lambda row: (row["attempt"], row["step"], row["rank"], row["seq"]))


def summary(run_dir):
    """The summary's rows of tensors, by their keys."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", distprobe.DistprobeWarning)
        rows = distprobe.open_run(run_dir).summary().to_pylist()
    rows = [row for row in rows if row["kind"] != "timing"]
    return {(r["step"], r["kind"], r["name"], r["slot"], r["first_rank"]): r for r in rows}


def assert_describes(row, *tensors):
    """`row` has the statistics of `tensors` pooled, and if there is one, its hashes."""
    label = f"{row['kind']} {row['name']} {row['slot']} at step {row['step']}"
    values = np.concatenate([t.detach().double().flatten().numpy() for t in tensors])
    finite = values[np.isfinite(values)]
    exponents, counts = np.unique(np.frexp(finite[finite != 0])[1] - 1, return_counts=True)
    exact = {
        "numel": values.size,
        "n_nan": np.isnan(values).sum(),
        "n_inf": np.isinf(values).sum(),
        "n_zero": (finite == 0).sum(),
        "n_neg": (finite < 0).sum(),
        "min": finite.min() if finite.size else None,
        "max": finite.max() if finite.size else None,
        "hist_exp": exponents.tolist(),
        "hist_count": counts.tolist(),
    }
    assert {key: row[key] for key in exact} == exact, label
    if finite.size:
        rms = np.sqrt(np.mean(finite**2))
        moments = {
            "mean": finite.mean(),
            "abs_mean": np.abs(finite).mean(),
            "std": finite.std(),
            "rms": rms,
            "l2": np.linalg.norm(finite),
        }
        found = {key: row[key] for key in moments}
        assert found == pytest.approx(moments, rel=1e-5, abs=1e-7 * rms), label
    if len(tensors) == 1:
        assert row["fingerprint"] == distprobe.tensor_stats(tensors[0]).fingerprint, label
        assert_sketches(row["sketch"], tensors[0], label)


def assert_sketches(sketch, tensor, label=""):
    stats = distprobe.tensor_stats(tensor)
    np.testing.assert_allclose(sketch, stats.sketch, atol=1e-5 * (stats.l2 or 0), err_msg=label)
