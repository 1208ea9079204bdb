"""Times one more look at a live run, and how soon `distprobe watch` tells of a finding.

    python scripts/bench_look.py               # 10M rows against 100,000
    python scripts/bench_look.py --watch       # a real two-rank job, with a spike and a NaN

A look is `distprobe diagnose` in a process of its own, after every rank has written a few more
steps to a run that was diagnosed before.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from bench_merge import CLI, write_steps

from distprobe.format.attempts import read_ranks, write_rank
from distprobe.format.folder import RunFolder, create_folder

SHORT_ROWS = 100_000
# At most: a look at the long run against one at the short, and the seconds until a finding is told.
AGAINST_SHORT, LATENCY = 2.0, 15.0
JOB = """
import sys, time, torch
torch.distributed.init_process_group("gloo")
rank, spike, nan = torch.distributed.get_rank(), float(sys.argv[1]), float(sys.argv[2])
layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
torch.manual_seed(rank)
faults = {int(10 * spike): ("spike", 300), int(10 * nan): ("non_finite", float("nan"))}
for step in range(int(10 * nan) + 200):
    rule, scale = faults.get(step, ("", 1)) if rank == 1 else ("", 1)
    if rule:
        print(rule, time.time(), flush=True)
    model(torch.randn(32, 16) * scale).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.1)
torch.distributed.destroy_process_group()
"""


def add_steps(folder: RunFolder, args: argparse.Namespace, steps: range) -> None:
    for first in steps[:: args.steps_per_file]:
        write_steps(folder, args, range(first, min(first + args.steps_per_file, steps.stop)))
    for record in read_ranks(folder, 0):
        record.status, record.updated = "running", time.time() + 3600
        write_rank(folder, record)


def look(folder: RunFolder) -> tuple[float, float]:
    """The wall and CPU seconds of a look."""
    start = time.perf_counter()
    command = [sys.executable, *CLI, "diagnose", folder.root]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in (0, 1):
        sys.exit(f"diagnose exited with {code}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime


def looks(scratch: Path, args: argparse.Namespace) -> bool:
    runs = {}
    for rows in (SHORT_ROWS, args.rows):
        folder, n_steps = create_folder(scratch / str(rows)), rows // (args.ranks * args.tensors)
        add_steps(folder, args, range(n_steps))
        runs[rows] = folder, n_steps, look(folder), []
    # In turns, so that a busy spell of the machine falls on both.
    for turn in range(5):
        for folder, n_steps, _, later in runs.values():
            start = n_steps + turn * args.new_steps
            add_steps(folder, args, range(start, start + args.new_steps))
            later.append(look(folder))
    print("| rows | files | first look | one more look |\n|---|---|---|---|")
    medians = []
    for rows, (folder, _, first, later) in runs.items():
        medians.append([median(column) for column in zip(*later, strict=True)])
        cells = ("{:.1f} s, {:.1f} s of CPU".format(*times) for times in (first, medians[-1]))
        n_files = sum(1 for _ in folder.shards.rglob("*.parquet"))
        print(f"| {rows:,} | {n_files:,} | {' | '.join(cells)} |")
    wall, cpu = (long / short for short, long in zip(*medians, strict=True))
    print(f"\none more look: {wall:.2f}x the time, {cpu:.2f}x the CPU; target {AGAINST_SHORT:g}x")
    return wall <= AGAINST_SHORT


def latencies(scratch: Path, args: argparse.Namespace) -> bool:
    (scratch / "job.py").write_text(JOB)
    distprobe, text = [sys.executable, *CLI], {"stdout": subprocess.PIPE, "text": True}
    watch = subprocess.Popen([*distprobe, "watch", "run", "--json"], cwd=scratch, **text)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    script = ["job.py", str(args.after), str(args.after + 20)]
    job = [*distprobe, "run", f"+probe={args.probe}", "run_dir=run", "--", *torchrun, *script]
    printed = subprocess.run(job, cwd=scratch, stderr=subprocess.DEVNULL, check=True, **text).stdout
    events = map(json.loads, watch.communicate()[0].splitlines())
    findings = [event for event in events if event["event"] == "finding"]
    seconds = []
    for rule, planted in map(str.split, printed.splitlines()):
        delays = (each["time"] - float(planted) for each in findings if each["rule"] == rule)
        seconds.append(min((delay for delay in delays if delay > 0), default=float("inf")))
        print(f"{rule}: told {seconds[-1]:.1f} s after its step; target {LATENCY:g} s")
    return max(seconds) <= LATENCY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--steps-per-file", type=int, default=60)
    parser.add_argument("--new-steps", type=int, default=3)
    parser.add_argument("--watch", action="store_true", help="time `watch` on a real job")
    parser.add_argument("--probe", default="health", help="what that job captures")
    parser.add_argument("--after", type=float, default=20, help="the seconds before its spike")
    parser.set_defaults(layout="fsdp", local_grads=False)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-look-") as scratch:
        met = (latencies if args.watch else looks)(Path(scratch), args)
    sys.exit(0 if met else "missed the target")


if __name__ == "__main__":
    main()
