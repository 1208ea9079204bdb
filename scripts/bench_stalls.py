"""Times the diagnosis of a hang on many ranks, from dumps as large as a real job's.

    python scripts/bench_stalls.py [--ranks 1024] [--check]

One rank is stuck in its loader. The others wait in NCCL, in three process groups each.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import distprobe
from distprobe.format.attempts import AttemptRecord, RankRecord, write_attempt, write_rank
from distprobe.format.folder import create_folder
from distprobe.format.ranges import format_numbers
from distprobe.format.stalls.dumps import Collective, Dump, dumps_path, write_dumps

TARGET_SECONDS = 10.0
_TORCH = "/env/lib/python3.12/site-packages/torch"


def dump_of(rank: int, world_size: int, stuck: bool) -> Dump:
    node = rank // 8
    groups = {
        "0": range(world_size),
        f"tp{node}": range(8 * node, min(8 * node + 8, world_size)),
        f"dp{rank % 8}": range(rank % 8, world_size, 8),
    }
    line = "/job/train.py:90 in step"
    collectives = [
        Collective(group, number, "nccl:all_reduce", "BFloat16[8, 4096]", 32768, line, number < 16)
        for number in range(16 if stuck else 32)
        for group in groups
    ]
    calls = [f"{_TORCH}/nn/modules/module.py:{n} in _call_impl" for n in range(60)]
    last = f"{_TORCH}/utils/data/dataloader.py:1 in _get_data" if stuck else "/job/a.py:1 in log"
    return Dump(
        "stall",
        time.time(),
        [line, *calls, last],
        idle_seconds=30.0,
        step=100,
        phase="data",
        threads={f"thread {n}": calls[:8] for n in range(4)},
        collectives=collectives,
        groups={name: format_numbers(ranks) for name, ranks in groups.items()},
    )


def write_hang(root: Path, world_size: int, stuck: int) -> None:
    folder = create_folder(root)
    write_attempt(folder, AttemptRecord(0, world_size))
    for rank in range(world_size):
        write_rank(folder, RankRecord(0, rank, f"node{rank // 8}", updated=time.time() + 3600))
        write_dumps(dumps_path(folder, 0, rank), [dump_of(rank, world_size, rank == stuck)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--check", action="store_true", help="exit 1 if the target is missed")
    args = parser.parse_args()
    if args.ranks < 2:
        parser.error("--ranks must be at least 2")
    stuck = args.ranks * 2 // 3
    with tempfile.TemporaryDirectory(prefix="bench-stalls-") as scratch:
        write_hang(Path(scratch), args.ranks, stuck)
        size = sum(path.stat().st_size for path in Path(scratch).glob("attempts/*/stacks/*"))
        began, cpu = time.perf_counter(), time.process_time()
        findings = distprobe.open_run(scratch).diagnose().findings
        wall, cpu = time.perf_counter() - began, time.process_time() - cpu
    if [finding.ranks for finding in findings] != [(stuck,)]:
        sys.exit(f"rank {stuck} is stuck, but diagnose found {findings}")
    missed = wall > TARGET_SECONDS
    print("| ranks | dumps | `diagnose` | CPU time | target |\n|---|---|---|---|---|")
    verdict = f"{TARGET_SECONDS:g} s{', missed' * missed}"
    print(f"| {args.ranks:,} | {size / 1e6:.0f} MB | {wall:.1f} s | {cpu:.1f} s | {verdict} |")
    return int(missed and args.check)


if __name__ == "__main__":
    sys.exit(main())
