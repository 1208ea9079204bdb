"""Times the merge on generated shards, against DuckDB copying the same files into one.

    python scripts/bench_merge.py                 # 1,024 ranks x 300 tensors x 30 steps, 3 GB
    python scripts/bench_merge.py --ranks 102     # a tenth of that

Each command runs in a process of its own, whose wall time and peak memory are printed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.format.attempts import AttemptRecord, RankRecord, write_attempt, write_rank
from distprobe.format.folder import RunFolder, create_folder
from distprobe.format.schema import SHARDS
from distprobe.format.version import footer

# One tensor in six is an activation, which each rank has its own of. The rest are gradients, and
# this many ranks hold each piece of one.
REPLICAS = {"fsdp": lambda ranks: 1, "hsdp": lambda ranks: 2, "ddp": lambda ranks: ranks}
NUMEL, BINS, BUCKETS = 16_384, 18, 64
COPY = (
    "import duckdb, sys; duckdb.sql('SET enable_progress_bar = false');"
    "duckdb.read_parquet(sys.argv[1]).write_parquet(sys.argv[2])"
)
SPLIT = (
    "import sys; from distprobe.cli.merge import merge_run;"
    "sys.exit(merge_run(sys.argv[1], rank=int(sys.argv[2]), world_size=2))"
)


def _lists(values: np.ndarray) -> pa.Array:
    offsets = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, values.ravel())


def _statistics(seed: list[int], rows: int) -> dict[str, object]:
    """What rows of normal values would hold, with as little that compresses."""
    random = np.random.default_rng(seed)
    std = 0.01 * (1 + 0.01 * random.standard_normal(rows))
    mean = std * random.standard_normal(rows) / NUMEL**0.5
    low, high = (sign * std * random.uniform(3.5, 4.5, rows) for sign in (-1, 1))
    rms = np.hypot(std, mean)
    shares = 0.5 ** np.arange(BINS, 0, -1)
    digits = random.bytes(8 * rows).hex()
    sketch = random.standard_normal((rows, BUCKETS), np.float32) * np.float32(0.16)
    return {
        **dict.fromkeys(("n_nan", "n_inf", "n_zero"), np.zeros(rows, np.int64)),
        **{"numel": np.full(rows, NUMEL), "n_neg": random.binomial(NUMEL, 0.5, rows)},
        **{"min": low, "max": high, "abs_max": np.maximum(-low, high), "mean": mean, "std": std},
        **{"abs_mean": 0.8 * std, "rms": rms, "l2": rms * NUMEL**0.5},
        "hist_exp": _lists(np.tile(np.arange(-4 - BINS, -4, dtype=np.int16), (rows, 1))),
        "hist_count": _lists(random.multinomial(NUMEL - BINS, shares, rows) + 1),
        "fingerprint": pa.array([digits[i : i + 16] for i in range(0, len(digits), 16)]),
        "sketch": _lists(sketch),
    }


def write_steps(folder: RunFolder, args: argparse.Namespace, steps: range, seed: int = 0) -> None:
    """One file for each rank, and its record."""
    n_replicas = REPLICAS[args.layout](args.ranks)
    n_shards, rows = args.ranks // n_replicas, args.tensors * len(steps)
    tensor = np.tile(np.arange(args.tensors), len(steps))
    local = tensor < args.tensors // 6
    names = [
        f"layers.{i}" if own else f"layers.{i}.weight" for i, own in zip(tensor, local, strict=True)
    ]
    same = {"attempt": 0, "slot": "", "call": 0, "first_rank": 0, "dp_size": args.ranks}
    same |= {"module_type": "Linear", "dtype": "float32", "compute_dtype": "bfloat16"}
    columns = {name: pa.repeat(value, rows) for name, value in same.items()} | {
        "step": np.repeat(steps, args.tensors),
        "seq": tensor,
        "name": pa.array(names),
        "kind": pa.array(np.where(local, "activation", "grad")),
        "layout": pa.array(np.where(local, "local", "global")),
        "shape": _lists(np.tile([NUMEL // 128, 128], (rows, 1))),
        "global_shape": _lists(np.where(local[:, None], 1, [n_shards, 1]) * [NUMEL // 128, 128]),
        "n_shards": pa.array(np.full(rows, n_shards), mask=local),
        "n_replicas": pa.array(np.full(rows, n_replicas), mask=local),
    }
    write_attempt(folder, AttemptRecord(0, args.ranks))
    for rank in range(args.ranks):
        own = {
            **{field.name: pa.nulls(rows, field.type) for field in SHARDS},
            **columns,
            **_statistics([seed, steps[0], rank % n_shards], rows),
            **dict.fromkeys(("rank", "dp_rank"), np.full(rows, rank)),
            "host": pa.repeat(f"node{rank // 8}", rows),
            "time": np.arange(rows) * 997 + rank,
            "shard": pa.array(np.full(rows, rank % n_shards), mask=local),
        }
        table = pa.table(own).cast(SHARDS).replace_schema_metadata(footer(folder.run_id))
        folder.rank_shards(0, rank).mkdir(parents=True, exist_ok=True)
        pq.write_table(
            table,
            folder.rank_shards(0, rank) / f"{steps[0]:06d}.parquet",
            compression="zstd",
        )
        written = args.tensors * steps.stop
        write_rank(folder, RankRecord(0, rank, status="finished", rows_written=written))


def measure(*commands: list[object]) -> tuple[float, float]:
    """Run Python commands side by side. Returns the seconds, and the most that one held in GB."""
    start, peak = time.perf_counter(), 0
    children = [
        subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
        for command in commands
    ]
    for child in children:
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode not in (0, 1):
            sys.exit(f"{child.args} exited with {child.returncode}")
        peak = max(peak, usage.ru_maxrss)
    return time.perf_counter() - start, peak * 1024 / 1e9


def benchmark(scratch: Path, args: argparse.Namespace) -> None:
    folder = create_folder(scratch / "run")
    write_steps(folder, args, range(args.steps))
    size = sum(path.stat().st_size for path in folder.shards.rglob("*.parquet"))
    rows = args.ranks * args.tensors * args.steps
    print(f"{rows:,} rows, {size / 1e9:.2f} GB, {args.layout}, {pa.cpu_count()} cores\n")
    print("| command | seconds | against the copy | peak GB |\n|---|---|---|---|")
    copy = measure(["-c", COPY, folder.shards / "**/*.parquet", scratch / "copy.parquet"])
    (scratch / "copy.parquet").unlink()

    def report(title: str, result: tuple[float, float]) -> None:
        print(
            f"| {title} | {result[0]:.2f} | {result[0] / copy[0]:.2f} | {result[1]:.2f} |",
            flush=True,
        )

    cli = ["-m", "distprobe"]
    report("DuckDB's copy", copy)
    report("`merge`", measure([*cli, "merge", folder.root]))
    if args.split:
        alone = pq.read_table(folder.summary)
        folder.summary.unlink()
        report("`merge` on two ranks", measure(*(["-c", SPLIT, folder.root, r] for r in (0, 1))))
        assert pq.read_table(folder.summary).equals(alone), "two ranks made another summary"
    report("`show`", measure([*cli, "show", folder.root]))
    write_steps(folder, args, range(args.steps, args.steps + 2))
    report("`merge` after 2 more steps", measure([*cli, "merge", folder.root]))
    for command in args.also:
        runs = [folder.root] * (2 if command == "compare" else 1)
        report(f"`{command}`", measure([*cli, command, *runs]))
    report("`--help`", measure([*cli, "--help"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--layout", choices=REPLICAS, default="fsdp")
    parser.add_argument("--split", action="store_true", help="also merge on two ranks")
    parser.add_argument("--also", nargs="*", default=[], choices=["diagnose", "compare", "report"])
    with tempfile.TemporaryDirectory(prefix="bench-merge-") as scratch:
        benchmark(Path(scratch), parser.parse_args())


if __name__ == "__main__":
    main()
