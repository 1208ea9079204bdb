"""Sizes and times the report on two generated runs, each with one spike and one NaN planted.

    python scripts/bench_report.py                  # both runs
    python scripts/bench_report.py wide --keep DIR  # one, whose run and report stay in DIR

The statistics are noisy, which is the worst case for the file's size. Exits 1 past 20 MB.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from bench_merge import CLI, lists, measure

from distprobe.format.attempts import AttemptRecord, RankRecord, write_attempt, write_rank
from distprobe.format.folder import RunFolder, create_folder
from distprobe.format.schema import SHARDS
from distprobe.format.version import footer

# Ranks, tensors and steps.
RUNS = {"wide": (1024, 12, 400), "long": (1, 1000, 10_000)}
NUMEL, BINS, FILE_ROWS = 1 << 20, 12, 100_000


def _rows(size: tuple[int, int, int], rank: int, steps: range) -> pa.Table:
    n_ranks, n_tensors, n_steps = size
    step, tensor = np.repeat(steps, n_tensors), np.tile(np.arange(n_tensors), len(steps))
    random, rows = np.random.default_rng([rank, steps[0]]), len(step)
    here = (rank == n_ranks * 5 // 7) & (tensor == n_tensors * 3 // 7)
    rms = 1e-3 * 1.5 ** (tensor % 7) * random.lognormal(0, 0.1, rows)
    rms[here & (step == n_steps * 3 // 7)] *= 1e4
    low, high, mean = (rms * random.normal(centre, 0.1, rows) for centre in (-4, 4, 0))
    top = np.floor(np.log2(4 * rms)).astype(np.int16)
    same = {"attempt": 0, "rank": rank, "slot": "", "call": 0, "first_rank": 0, "n_inf": 0}
    same |= {"kind": "activation", "layout": "local", "dtype": "float32", "numel": NUMEL}
    columns = {
        **{field.name: pa.nulls(rows, field.type) for field in SHARDS},
        **{name: pa.repeat(value, rows) for name, value in same.items()},
        **dict.fromkeys(("shape", "global_shape"), lists(np.full((rows, 1), NUMEL))),
        "name": pa.array([f"layers.{i}" for i in range(n_tensors)]).take(tensor),
        **{"step": step, "seq": tensor, "n_nan": 1 * (here & (step == n_steps * 6 // 7))},
        "n_zero": random.integers(0, 1000, rows),
        "n_neg": random.integers(NUMEL // 3, NUMEL // 2, rows),
        **{"min": low, "max": high, "abs_max": np.maximum(-low, high), "mean": mean, "rms": rms},
        **{"std": np.sqrt(rms**2 - mean**2), "abs_mean": 0.8 * rms, "l2": rms * NUMEL**0.5},
        "hist_exp": lists(top[:, None] + np.arange(1 - BINS, 1, dtype=np.int16)),
        "hist_count": lists(random.integers(128, 256, (rows, BINS)) << np.arange(BINS)),
    }
    return pa.table(columns).cast(SHARDS)


def generate(folder: RunFolder, size: tuple[int, int, int]) -> None:
    n_ranks, n_tensors, n_steps = size
    write_attempt(folder, AttemptRecord(0, n_ranks))
    stride = FILE_ROWS // n_tensors
    for rank in range(n_ranks):
        folder.rank_shards(0, rank).mkdir(parents=True)
        for start in range(0, n_steps, stride):
            table = _rows(size, rank, range(start, min(n_steps, start + stride)))
            path = folder.rank_shards(0, rank) / f"{start:06d}.parquet"
            pq.write_table(table.replace_schema_metadata(footer(folder.run_id)), path)
        write_rank(folder, RankRecord(0, rank, status="finished", rows_written=n_tensors * n_steps))


def benchmark(root: Path, size: tuple[int, int, int]) -> float:
    """Print a line of the table, and return the report's megabytes."""
    if not root.exists():
        generate(create_folder(root), size)
    costs = [measure([*CLI, command, root]) for command in ("merge", "diagnose", "report")]
    megabytes = (root / "report.html").stat().st_size / 1e6
    cells = [*(f"{n:,}" for n in size), f"{megabytes:.1f} MB"]
    cells += ["{:.0f} s, {:.1f} GB".format(*cost) for cost in costs]
    print(f"| {' | '.join(cells)} |", flush=True)
    return megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", nargs="?", choices=RUNS, help="only this run")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to keep the runs")
    args = parser.parse_args()
    print("| ranks | tensors | steps | the page | merge | diagnose | report |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory(prefix="bench-report-") as scratch:
        names = [args.run] if args.run else RUNS
        sizes = [benchmark(Path(args.keep or scratch, name), RUNS[name]) for name in names]
    sys.exit(max(sizes) > 20)


if __name__ == "__main__":
    main()
