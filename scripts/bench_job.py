"""Times whole training jobs with distprobe and with its peers, and follows their memory.

    python scripts/bench_job.py overhead [--model llama|gpt|small] [--device cuda]
    python scripts/bench_job.py peers [--model gpt|small] [--device cuda] [--cache DIR]
    python scripts/bench_job.py memory [--device cuda]

Each tool trains the same model in a process of its own, and they take turns, a step at a time.
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bench_tools import TOOLS, add_cache_flag, interpreter

# The most that distprobe may add to a model's step, and the most of each peer's time it may take.
OVERHEAD_TARGETS = {
    "gpt": {"default": 0.03, "idle": 0.003, "timing": 0.003},
    "llama": {"health": 0.08, "pulse": 0.02},
}
PEER_TARGETS = {"nvdlfw": 1 / 2, "monitor": 1 / 2, "wandb": 1 / 15, "l2": 1 / 15}
SMALL_PEER_TARGETS = PEER_TARGETS | {"nvdlfw": 1 / 15}
ROUNDS = {"llama": 20, "gpt": 10, "small": 40}
WARM_UP = 2
# Seconds in which distprobe's writer closes two files.
STRETCH = 18.0
MEMORY_STEPS = 10_000


class Trainer:
    """A bench_trainer.py process."""

    def __init__(self, tool: str, model: str, args: argparse.Namespace, folder: Path) -> None:
        folder.mkdir()
        self.tool, self._log = tool, folder / "log"
        python = interpreter(TOOLS[tool].requirement, args.cache)
        script = Path(__file__).resolve().with_name("bench_trainer.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with self._log.open("w") as log:
            command = [python, script, tool, model, args.device]
            self.process = subprocess.Popen(command, cwd=folder, stderr=log, **pipes)

    def ask(self, steps: int) -> None:
        with suppress(BrokenPipeError):  # `answer` says why
            print(steps, file=self.process.stdin)

    def answer(self) -> dict[str, float]:
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{TOOLS[self.tool].label} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)

    def train(self, steps: int) -> dict[str, float]:
        self.ask(steps)
        return self.answer()

    def finish(self) -> dict[str, float]:
        self.process.stdin.close()
        ending = self.answer()
        found, expected = ending["recorded"], ending["tensors"] if TOOLS[self.tool].passes else 0
        if found != expected:
            sys.exit(f"{TOOLS[self.tool].label} recorded {found} gradients, not {expected}")
        self.process.wait()
        return ending


@contextmanager
def trainers(tools: list[str], model: str, args: argparse.Namespace) -> Iterator[list[Trainer]]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-job-")))
        started = []
        for tool in tools:
            started.append(Trainer(tool, model, args, scratch / tool))
            stack.callback(started[-1].process.wait)
            stack.callback(started[-1].process.kill)
        yield started


class Cost(NamedTuple):
    """What a tool adds to a step, in seconds, and to the process's peak memory, in bytes."""

    wall: float
    wall_error: float
    hooks: float
    background: float
    memory: float

    @property
    def work(self) -> float:
        return self.hooks + self.background


def writers_seconds(team: list[Trainer], turns: dict[str, list[dict]]) -> dict[str, float]:
    """The time a step of each tool's own threads.

    Part of their work goes by the clock, so it is measured while the job runs without a pause.
    """
    begun = {}
    for trainer in team:
        if before := trainer.train(0)["background"]:
            pace = statistics.mean(turn["wall"] for turn in turns[trainer.tool])
            begun[trainer] = (before, math.ceil(STRETCH / pace))
            trainer.ask(begun[trainer][1])
    return {
        trainer.tool: (trainer.answer()["background"] - before) / steps
        for trainer, (before, steps) in begun.items()
    }


def race(tools: list[str], args: argparse.Namespace) -> tuple[dict[str, Cost], float, dict]:
    """Each tool's cost, the seconds of a step with none, and the model's sizes."""
    rounds = args.rounds or ROUNDS[args.model]
    with trainers(["none", *tools], args.model, args) as team:
        for trainer in team:
            trainer.ask(WARM_UP)
        for trainer in team:
            trainer.answer()
        turns = {trainer.tool: [] for trainer in team}
        for number in range(rounds):
            for trainer in random.Random(number).sample(team, len(team)):
                turns[trainer.tool].append(trainer.train(1))
        background = writers_seconds(team, turns)
        peaks = {trainer.tool: trainer.train(0)["peak"] for trainer in team}
        for trainer in team:
            trainer.process.stdin.close()
        endings = {trainer.tool: trainer.finish() for trainer in team}

    def added(tool: str, key: str) -> list[float]:
        return [a[key] - b[key] for a, b in zip(turns[tool], turns["none"], strict=True)]

    # Means, since a median would hide the steps that write a file or collect garbage.
    costs = {
        tool: Cost(
            statistics.mean(added(tool, "wall")),
            statistics.stdev(added(tool, "wall")) / rounds**0.5,
            statistics.mean(added(tool, "hooks")),
            background.get(tool, 0.0),
            peaks[tool] - peaks["none"],
        )
        for tool in tools
    }
    # CPU time against CPU time, so that a busy machine cannot flatter a tool.
    clock = "cpu" if args.device == "cpu" else "wall"
    step, sizes = statistics.mean(turn[clock] for turn in turns["none"]), endings["none"]
    print(
        f"{args.model}: {sizes['tensors']:,} parameters of {sizes['elements']:,} elements, "
        f"{step * 1e3:.0f} ms a step on {args.device}, {rounds} rounds\n"
    )
    return costs, step, sizes


def charged(cost: Cost, device: str) -> float:
    # On a GPU, hooks only launch work, and the step's time alone shows what that takes.
    return cost.work if device == "cpu" else cost.wall


def columns(cost: Cost, step: float) -> list[str]:
    return [
        f"{cost.wall / step:+.1%} ± {cost.wall_error / step:.1%}",
        *(f"{seconds * 1e3:.2f} ms" for seconds in (cost.hooks, cost.background)),
    ]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def overhead(args: argparse.Namespace) -> bool:
    costs, step, _ = race(["health", "pulse", "default", "timing", "idle", "control"], args)
    rows, missed = [], False
    for tool, cost in costs.items():
        share = charged(cost, args.device) / step
        target = OVERHEAD_TARGETS.get(args.model, {}).get(tool)
        missed |= (miss := target is not None and share > target)
        verdict = f"{target:.1%}{', missed' * miss}" if target else ""
        added = f"{cost.memory / 1e6:+.0f} MB"
        rows.append([TOOLS[tool].label, *columns(cost, step), f"{share:.2%}", verdict, added])
    print_table(["", "step time", "hooks", "writer", "of the step", "target", "peak memory"], rows)
    return missed


def peers(args: argparse.Namespace) -> bool:
    for tool in PEER_TARGETS:
        interpreter(TOOLS[tool].requirement, args.cache)
    costs, step, sizes = race(["grads", *PEER_TARGETS], args)
    gpt = args.model == "gpt"
    unit = "ns an element" if gpt else "µs a tensor"
    per = 1e9 / sizes["elements"] if gpt else 1e6 / sizes["tensors"]
    each = {tool: charged(cost, args.device) / TOOLS[tool].passes for tool, cost in costs.items()}
    targets = PEER_TARGETS if gpt else SMALL_PEER_TARGETS
    rows, missed = [], False
    for tool, cost in costs.items():
        ratio, target = each[tool] / each["grads"], targets.get(tool)
        missed |= (miss := target is not None and ratio * target < 1)
        verdict = f"{1 / target:.0f}x{', missed' * miss}" if target else ""
        figures = [f"{each[tool] * per:.2f}" if gpt else f"{each[tool] * per:.0f}", f"{ratio:.1f}x"]
        rows.append([TOOLS[tool].label, *columns(cost, step), *figures, verdict])
    print_table(["", "step time", "hooks", "writer", unit, "against distprobe", "target"], rows)
    return missed


def memory(args: argparse.Namespace) -> bool:
    parts = 5
    with trainers(["none", "default"], "tiny", args) as team:
        peaks = {
            trainer.tool: [trainer.train(MEMORY_STEPS // parts)["peak"] for _ in range(parts)]
            for trainer in team
        }
        for trainer in team:
            trainer.finish()
    print_table(
        ["peak MB after", *(f"{MEMORY_STEPS * (n + 1) // parts:,} steps" for n in range(parts))],
        [[TOOLS[tool].label, *(f"{peak / 1e6:.0f}" for peak in peaks[tool])] for tool in peaks],
    )
    # The writer's buffers take the first thousands of steps to fill.
    return peaks["default"][-1] > 1.02 * peaks["default"][parts // 2]


def main() -> int:
    tables = {table.__name__: table for table in (overhead, peers, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--model", choices=ROUNDS, default="gpt")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, help="steps that each tool takes")
    add_cache_flag(parser)
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 2:
        parser.error("--rounds must be at least 2")
    return int(tables[args.table](args) and args.check)


if __name__ == "__main__":
    sys.exit(main())
