"""Times the merge on generated shards, against DuckDB copying the same files into one.

    python scripts/bench_merge.py      # 1,024 ranks x 300 tensors x 30 steps: 4 GB, twice

Each command runs in a process of its own, whose wall time and peak memory are printed. The same
is done at a tenth of the ranks, just before and just after.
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

# One tensor in six is an activation, which each rank has its own of. With --local-grads, one in
# three is an unreduced gradient. The rest are gradients, with so many ranks holding each piece.
REPLICAS = {"fsdp": lambda ranks: 1, "hsdp": lambda ranks: 2, "ddp": lambda ranks: ranks}
# At most: GB for any command, the merge against the copy, and against ten times a tenth's.
MEMORY, AGAINST_COPY, AGAINST_TENTH = 4.0, 2.0, 1.2
NUMEL, BINS, BUCKETS = 16_384, 18, 64
CLI = ["-m", "distprobe"]
COPY = (
    "import duckdb, sys; duckdb.sql('SET enable_progress_bar = false');"
    "duckdb.read_parquet(sys.argv[1]).write_parquet(sys.argv[2])"
)
SPLIT = (
    "import sys; from distprobe.cli.commands.merge import merge_run;"
    "sys.exit(merge_run(sys.argv[1], rank=int(sys.argv[2]), world_size=2))"
)


def lists(values: np.ndarray) -> pa.Array:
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
        "hist_exp": lists(np.tile(np.arange(-4 - BINS, -4, dtype=np.int16), (rows, 1))),
        "hist_count": lists(random.multinomial(NUMEL - BINS, shares, rows) + 1),
        "fingerprint": pa.array([digits[i : i + 16] for i in range(0, len(digits), 16)]),
        "sketch": lists(sketch),
    }


def write_steps(folder: RunFolder, args: argparse.Namespace, steps: range) -> None:
    """One file for each rank, and its record."""
    n_replicas = REPLICAS[args.layout](args.ranks)
    n_shards, rows = args.ranks // n_replicas, args.tensors * len(steps)
    tensor = np.tile(np.arange(args.tensors), len(steps))
    n_outputs, n_unreduced = args.tensors // 6, args.tensors // 3 * args.local_grads
    output, local = tensor < n_outputs, tensor < n_outputs + n_unreduced
    layers = np.where(output | ~local, tensor, tensor + n_unreduced)
    names = [f"layers.{i}" + ".weight" * (i >= n_outputs) for i in layers.tolist()]
    same = {"attempt": 0, "slot": "", "call": 0, "first_rank": 0, "dp_size": args.ranks}
    same |= {"module_type": "Linear", "dtype": "float32", "compute_dtype": "bfloat16"}
    columns = {name: pa.repeat(value, rows) for name, value in same.items()} | {
        "step": np.repeat(steps, args.tensors),
        "seq": tensor,
        "name": pa.array(names),
        "kind": pa.array(np.select([output, local], ["activation", "local_grad"], "grad")),
        "reduce_scale": pa.array(np.full(rows, 1 / args.ranks), mask=output | ~local),
        "layout": pa.array(np.where(local, "local", "global")),
        "shape": lists(np.tile([NUMEL // 128, 128], (rows, 1))),
        "global_shape": lists(np.where(local[:, None], 1, [n_shards, 1]) * [NUMEL // 128, 128]),
        "n_shards": pa.array(np.full(rows, n_shards), mask=local),
        "n_replicas": pa.array(np.full(rows, n_replicas), mask=local),
    }
    write_attempt(folder, AttemptRecord(0, args.ranks))
    for rank in range(args.ranks):
        own = {
            **{field.name: pa.nulls(rows, field.type) for field in SHARDS},
            **columns,
            **_statistics([0, steps[0], rank % n_shards], rows),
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


def generated(root: Path, args: argparse.Namespace) -> RunFolder:
    folder = create_folder(root)
    write_steps(folder, args, range(args.steps))
    return folder


def copy_and_merge(folder: RunFolder) -> dict[str, tuple[float, float]]:
    target = folder.root.with_suffix(".parquet")
    copy = measure(["-c", COPY, folder.shards / "**/*.parquet", target])
    target.unlink()
    folder.summary.unlink(missing_ok=True)
    return {"DuckDB's copy": copy, "`merge`": measure([*CLI, "merge", folder.root])}


def the_rest(folder: RunFolder, args: argparse.Namespace) -> dict[str, tuple[float, float]]:
    alone, root = pq.read_table(folder.summary), folder.root
    folder.summary.unlink()
    found = {"`merge` on two ranks": measure(*(["-c", SPLIT, root, rank] for rank in (0, 1)))}
    assert pq.read_table(folder.summary).equals(alone), "two ranks made another summary"
    for command, runs in (("show", 1), ("diagnose", 1), ("compare", 2)):
        found[f"`{command}`"] = measure([*CLI, command, *[root] * runs])
    write_steps(folder, args, range(args.steps, args.steps + 2))
    found["`merge` after two more steps"] = measure([*CLI, "merge", root])
    return found | {"`--help`": measure([*CLI, "--help"])}


def benchmark(scratch: Path, args: argparse.Namespace) -> list[str]:
    """Print the table, and return the targets that were missed."""
    fewer = argparse.Namespace(**vars(args) | {"ranks": max(args.ranks // 20 * 2, 2)})
    whole, tenth = generated(scratch / "whole", args), generated(scratch / "tenth", fewer)
    size = sum(path.stat().st_size for path in whole.shards.rglob("*.parquet"))
    rows = args.ranks * args.tensors * args.steps
    print(f"{rows:,} rows, {size / 1e9:.2f} GB, {args.layout}\n", flush=True)
    before, large, after = map(copy_and_merge, (tenth, whole, tenth))
    small = {name: np.mean([before[name], after[name]], 0) for name in before}
    large, small = large | the_rest(whole, args), small | the_rest(tenth, fewer)
    print(f"| | {args.ranks:,} ranks | {fewer.ranks:,} ranks |\n|---|---|---|")
    for name in large:
        cells = ("{:.2f} s, {:.2f} GB".format(*table[name]) for table in (large, small))
        print(f"| {name} | {' | '.join(cells)} |")
    merge = large["`merge`"][0]
    against_copy = merge / large["DuckDB's copy"][0]
    growth, times = merge / small["`merge`"][0], args.ranks / fewer.ranks
    print(
        f"\n`merge`: {against_copy:.2f}x the copy; {growth:.1f}x as long for {times:.0f}x the rows"
    )
    missed = {
        "memory": max(peak for name, (_, peak) in large.items() if "`" in name) > MEMORY,
        "the time against the copy": against_copy > AGAINST_COPY,
        "linear growth": growth > AGAINST_TENTH * times,
        "a second for --help and show": max(small["`show`"][0], small["`--help`"][0]) > 1,
    }
    return [target for target, miss in missed.items() if miss]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--layout", choices=REPLICAS, default="fsdp")
    parser.add_argument("--local-grads", action="store_true", help="add unreduced gradients")
    with tempfile.TemporaryDirectory(prefix="bench-merge-") as scratch:
        missed = benchmark(Path(scratch), parser.parse_args())
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
