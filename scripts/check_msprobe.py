"""Runs msprobe 1.1.0 and distprobe on one DDP job, at each level, and compares their files.

It installs msprobe under --cache, in an environment of its own with the torch of this one.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from bench_tools import TOOLS, add_cache_flag, interpreter

LEVELS = ("L0", "L1", "L2")
RANKS, STEPS = 2, (0, 2, 3)
# The two jobs differ in their data, so that their directions do too.
SEEDS = (0, 1)
FLOAT32_ROUNDING = 1e-6


def train(tool: str, root: Path) -> None:
    """One rank of the job, once for each level and seed. `tool` is all that differs."""
    import torch
    from torch import nn

    torch.distributed.init_process_group("gloo")
    for level in LEVELS:
        for seed in SEEDS:
            torch.manual_seed(0)
            layers = [nn.Embedding(50, 16), nn.Linear(16, 32), nn.ReLU(), nn.LayerNorm(32)]
            model = nn.Sequential(*layers, nn.Linear(32, 50))
            model[1].bias.requires_grad_(False)
            model = nn.parallel.DistributedDataParallel(model)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            finish = _watch(tool, root / f"{tool}-{level}-{seed}", model, optimizer)
            torch.manual_seed(100 * seed + torch.distributed.get_rank())
            for _ in range(max(STEPS) + 2):
                tokens = torch.randint(50, (24,))
                nn.functional.cross_entropy(model(tokens), tokens, reduction="sum").backward()
                optimizer.step()
                optimizer.zero_grad()
            finish()
            torch.distributed.barrier()


def _watch(tool: str, dump: Path, model, optimizer):
    """Start `tool` on the model, and return what stops it."""
    config = str(dump.with_suffix(".json"))
    if tool == "distprobe":
        import distprobe

        run_dir = dump.with_suffix(".run")
        return distprobe.attach(model, optimizer, msprobe_config=config, run_dir=run_dir).close
    from msprobe.pytorch import PrecisionDebugger
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    PrecisionDebugger(config).monitor(model)

    def stop() -> None:
        # msprobe is made for one model in a process, and has no way to stop.
        _global_optimizer_pre_hooks.clear()
        PrecisionDebugger._instance = None

    return stop


def _run(*command: object, allowed: tuple[int, ...] = (0,)) -> None:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode not in allowed:
        sys.exit(
            f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}"
        )


def _lines(path: Path) -> list[list[str]]:
    return list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))


def _files(dump: Path) -> list[Path]:
    return sorted(path.relative_to(dump) for path in dump.glob("rank*/**/*") if path.is_file())


def compare_dumps(theirs: Path, ours: Path) -> tuple[list[str], float]:
    """What differs between two folders, and the largest relative difference of a norm."""
    if _files(theirs) != _files(ours) or len(_files(ours)) < RANKS * len(STEPS):
        return [f"{ours.name} has other files than {theirs.name}"], 0.0
    problems, largest = [], 0.0
    for name in _files(ours):
        expected, found = (theirs / name).read_bytes(), (ours / name).read_bytes()
        if name.suffix == ".csv":
            # Everything but the norms must be equal to the byte.
            for x, y in zip(_lines(theirs / name)[1:], _lines(ours / name)[1:], strict=False):
                largest = max(largest, abs(float(y[-2]) / float(x[-2]) - 1))
                found = found.replace(f",{y[-2]},".encode(), f",{x[-2]},".encode())
        if found != expected:
            problems.append(f"{ours.name}/{name} differs")
    return problems + [f"a norm is off by {largest:.1e}"] * (largest > FLOAT32_ROUNDING), largest


def compare_similarities(python: str, root: Path) -> list[str]:
    """msprobe's comparison of our export, against ours of the runs and of its own folders."""
    a, b = (root / f"distprobe-L1-{seed}" for seed in SEEDS)
    code = (
        "import sys; from msprobe.core.grad_probe.grad_compare import GradComparator;"
        "GradComparator.compare_distributed(*sys.argv[1:])"
    )
    _run(python, "-c", code, a, b, root / "similar")
    expected = (root / "similar/rank0/similarities.csv").read_bytes()
    shares = np.array([line[1:] for line in _lines(root / "similar/rank0/similarities.csv")[1:]])
    problems = ["the two jobs do not differ"] * bool(shares.astype(float).min() == 1)
    for label, sides in {
        "two runs": (a.with_suffix(".run"), b.with_suffix(".run")),
        "a run and msprobe's folder": (a.with_suffix(".run"), root / "msprobe-L1-1"),
        "two of msprobe's folders": (root / "msprobe-L1-0", root / "msprobe-L1-1"),
    }.items():
        _run(sys.executable, "-m", "distprobe", "compare", *sides, "--output", root, allowed=(1,))
        same = (root / "similarities.csv").read_bytes() == expected
        print(f"similarities.csv of {label}: {'equal to' if same else 'NOT'} GradComparator's")
        problems += [f"similarities.csv of {label} differs"] * (not same)
    return problems


def check(python: str, root: Path) -> list[str]:
    for tool, executable in (("msprobe", python), ("distprobe", sys.executable)):
        for level in LEVELS:
            for seed in SEEDS:
                dump = root / f"{tool}-{level}-{seed}"
                task = {"grad_level": level, "param_list": [], "bounds": [-1, -0.1, 0, 0.1, 1.0]}
                config = {"task": "grad_probe", "dump_path": str(dump), "grad_probe": task}
                config |= {"rank": [], "step": [0, "2-3"]}
                dump.with_suffix(".json").write_text(json.dumps(config))
        launch = ("-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={RANKS}")
        _run(executable, *launch, __file__, "--train", tool, "--keep", root)
    problems = []
    for level in LEVELS:
        for seed in SEEDS:
            theirs, ours = (root / f"{tool}-{level}-{seed}" for tool in ("msprobe", "distprobe"))
            found, largest = compare_dumps(theirs, ours)
            verdict = "DIFFERENT" if found else "equal"
            print(
                f"{level}, job {seed}: {len(_files(ours))} files {verdict}, norms to {largest:.1e}"
            )
            problems += found
    return problems + compare_similarities(python, root)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cache_flag(parser)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the files in")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.train, args.keep)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.keep or Path(scratch, "check")).resolve()
        root.mkdir(parents=True)
        problems = check(interpreter(TOOLS["l2"].requirement, args.cache), root)
    print("\n".join(problems) or "distprobe and msprobe agree")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
