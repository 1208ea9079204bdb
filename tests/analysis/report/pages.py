"""Runs with known faults, and the numbers that their reports hold."""

import base64
import json
import re
import zlib

import numpy as np

from distprobe.cli import main
from tests.analysis.runs import row, sharded, write_run

HOSTILE = '</script><img src=x onerror="window.ran=1"><b>&amp;%{x}{{7*7}}<!--'
LAYERS = [f"layers.{i}" for i in range(11)]
BASE = np.random.default_rng(0).normal(size=16)


def activation(step, rank, layer):
    return np.random.default_rng([step, rank, layer]).normal(1, 0.05, 16) * (1 + layer)


def gradient(step, layer):
    return np.random.default_rng([step, layer]).normal(1, 0.05, 16) * 1e-3 / (1 + layer)


def training_rows(*, broken):
    """Three ranks, twelve steps. If `broken`, rank 1 is 1,000 times off in layers.4 at step 5,
    and rank 2 has a NaN in layers.7 at step 11, which then reaches every gradient."""
    rows = []
    for step in range(12):
        for rank in range(3):
            own = {"step": step, "rank": rank, "dp_rank": rank, "dp_size": 3}
            for layer, name in enumerate([*LAYERS, HOSTILE]):
                values = activation(step, rank, layer)
                if broken and (step, rank, layer) == (5, 1, 4):
                    values *= 1000
                if broken and (step, rank) == (11, 2) and layer >= 7:
                    values[0] = np.nan
                if (step, layer) != (2, 0):
                    rows.append(row(values, kind="activation", name=name, seq=layer, **own))
            loss = np.float64(5 - 0.1 * step + 0.01 * rank)
            rows.append(row(loss, kind="logged", name="loss", seq=20, **own))
        for layer, name in enumerate(LAYERS):
            values = gradient(step, layer) * (np.nan if broken and step == 11 else 1)
            rows += sharded(values, replicas=3, step=step, name=f"{name}.weight", seq=50 - layer)
    return rows


def report(path, rows, **options):
    """Write a run and its report, and return the report's path."""
    write_run(path, rows, **options)
    assert main(["report", str(path)]) == 0
    return path / "report.html"


def unpack(value):
    if list(value) != ["packed"]:
        return value
    planes = np.frombuffer(zlib.decompress(base64.b64decode(value["packed"])), np.uint8)
    return planes.reshape(8, -1).T.copy().view("<f8").ravel()


def data_of(page):
    """The data that is embedded in a report, with its arrays unpacked."""
    found = re.search(r'<script id="data"[^>]*>(.*?)</script>', page.read_text("utf-8"))
    return json.loads(found[1], object_hook=unpack)


def cells_of(grids, kind):
    """One kind's grid, and its cells as rows by columns."""
    grid = next(grid for grid in grids if grid["kind"] == kind)
    return grid, {key: all_.reshape(-1, len(grid["first"])) for key, all_ in grid["cells"].items()}
