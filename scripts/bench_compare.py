"""Measures `compare`: its distances against the true ones, or its time and memory on long runs.

python scripts/bench_compare.py accuracy [--model distilgpt2]
python scripts/bench_compare.py scale [--tensors 1000] [--steps 10000]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distprobe
from distprobe.format.folder import create_folder
from distprobe.format.schema import SUMMARY
from distprobe.format.version import footer

TEXT = (
    "A training run on many ranks goes wrong in quiet ways. The loss is a little off after a change"
    " of layout, or a checkpoint loads as garbage. Each rank reduces each tensor to a small row,"
    " and the rows are merged afterwards, so that nobody has to keep the tensors themselves."
)
WITHIN, SHARE = 0.3, 0.95
MEMORY_GB = 4.0


def _step(name: str, run_dir: Path, in_bfloat16: bool) -> dict[tuple[str, str], np.ndarray]:
    """Capture one step, and return its gradients and its blocks' outputs in full."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    whole = {}
    for path, module in model.named_modules():
        module.register_forward_hook(
            lambda _, __, out, path=path: (
                whole.update({("activation", path): out.detach().float().numpy()})
                if isinstance(out, torch.Tensor)
                else None
            )
        )
    with distprobe.attach(model, optimizer, run_dir=run_dir, merge=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
    return whole | {("grad", path): p.grad.numpy() for path, p in model.named_parameters()}


def _norm(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).sum(dtype=np.float64)))


def accuracy(name: str, root: Path) -> bool:
    exact, rounded = _step(name, root / "a", False), _step(name, root / "b", True)
    comparison = distprobe.open_run(root / "a").compare(root / "b")
    distances, errors = [], []
    for row in comparison.tensors.to_pylist():
        if (key := (row["kind"], row["name"])) in exact:
            a, b = exact[key], rounded[key]
            distances.append(_norm(a - b) / max(_norm(a), _norm(b)))
            errors.append(abs(row["distance"] / distances[-1] - 1))
    share = np.mean(np.array(errors) <= WITHIN)
    print(f"{name}, float32 against bfloat16: {comparison.verdict}, {len(errors)} tensors")
    print(f"true distance: median {np.median(distances):.2%}, largest {max(distances):.2%}")
    print(f"error of the estimate: median {np.median(errors):.1%}, largest {max(errors):.1%}")
    print(f"within {WITHIN:.0%}: {share:.1%} of the tensors (target {SHARE:.0%})")
    return bool(share >= SHARE) and comparison.verdict == "close"


def _write_summary(path: Path, n_tensors: int, n_steps: int, noise: float) -> None:
    """A run whose shards are gone, with sketches that are `noise` away from a common draw."""
    folder, steps_at_once = create_folder(path), max(1, 32_768 // n_tensors)
    rng, size = np.random.default_rng(0), steps_at_once * n_tensors
    sketch = rng.standard_normal((size, 64), np.float32)
    sketch *= 1 + noise * rng.standard_normal((size, 64), np.float32)
    l2 = np.linalg.norm(sketch.astype(float), axis=1)
    constants = {"attempt": 0, "kind": "grad", "slot": "", "first_rank": 0, "layout": "global"}
    constants |= {"dtype": "float32", "compute_dtype": "float32", "global_shape": [64, 64]}
    constants |= {"numel": 4096, "n_nan": 0, "n_inf": 0, "n_ranks": 1, "n_calls": 1}
    constants |= {"complete": True, "fingerprint": f"{hash(noise):016x}"}
    columns = {f.name: pa.array([constants.get(f.name)] * size, f.type) for f in SUMMARY}
    columns |= {"l2": l2, "rms": l2 / 64, "seq": np.arange(size) % n_tensors}
    columns["name"] = [f"model.layers.{i}.mlp.up.weight" for i in range(n_tensors)] * steps_at_once
    columns["sketch"] = pa.ListArray.from_arrays(np.arange(size + 1) * 64, sketch.ravel())
    schema = SUMMARY.with_metadata(footer(folder.run_id))
    with pq.ParquetWriter(folder.summary, schema, use_dictionary=["name", "kind"]) as writer:
        for start in range(0, n_steps, steps_at_once):
            columns["step"] = start + np.arange(size) // n_tensors
            writer.write_table(pa.table(columns, schema).slice(0, (n_steps - start) * n_tensors))


def scale(n_tensors: int, n_steps: int, root: Path) -> bool:
    _write_summary(root / "a", n_tensors, n_steps, 0.0)
    _write_summary(root / "b", n_tensors, n_steps, 1e-6)
    start = time.perf_counter()
    command = [sys.executable, "-m", "distprobe", "compare", root / "a", root / "b"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(next(line for line in done.stdout.splitlines() if line.startswith("verdict")))
    print(
        f"{time.perf_counter() - start:.0f} s, {used.ru_utime + used.ru_stime:.0f} s of CPU,"
        f" {used.ru_maxrss / 1e6:.2f} GB at most (target {MEMORY_GB:.0f})"
    )
    return used.ru_maxrss / 1e6 < MEMORY_GB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("accuracy", "scale"))
    parser.add_argument("--model", default="distilgpt2", help="a hub id or a folder")
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        if args.what == "accuracy":
            return int(not accuracy(args.model, Path(root)))
        return int(not scale(args.tensors, args.steps, Path(root)))


if __name__ == "__main__":
    sys.exit(main())
