"""Measures what the `monitor` preset writes in a day, and runs a long job under it.

    python scripts/bench_monitor.py disk
    python scripts/bench_monitor.py long [--steps 20000] [--ranks 2]

`disk` scales the shards of a narrow Llama with an 8B Llama's 291 tensors to 64 ranks and a step a
second. `long` trains a healthy job, diagnoses it, and then plants a spike and a NaN in it.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import psutil
import torch
import torch.distributed as dist
from bench_job import print_table

import distprobe
from distprobe.format.selection import parse_selections
from distprobe.probe.output import writer
from harness.faults.tasks import GPT
from harness.ranks import run_ranks

RANKS, STEPS_A_DAY, TARGET_BYTES = 64, 86_400, 20e9
# A job that is ten minutes old closes a file once a minute.
STEPS_A_FILE = 60
PARTS = 5
# The steps after the healthy ones at which the faults come, clear of the full steps.
SPIKE_AFTER, NAN_AFTER, FAULTY_BLOCK = 30, 70, "blocks.1"


def flush(probe: distprobe.Probe) -> None:
    probe._session().output.writer.pause(None)


def file_sizes(root: Path) -> list[int]:
    """The bytes of a file of ordinary steps, and of one that has four full steps as well."""
    from transformers import LlamaConfig, LlamaForCausalLM

    # Files end where `flush` says, however slow this machine is.
    writer.FIRST_INTERVAL = writer.LAST_INTERVAL = writer._LAST_PATIENCE = 3600.0
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=32, vocab_size=512, use_cache=False, **sizes)
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    first = 2000 - 2 * STEPS_A_FILE
    keys = {"run_dir": root, "start_step": first, "merge": False, "on_error": "raise"}
    with distprobe.attach(model, optimizer, "monitor", **keys) as probe:
        for step in range(3 * STEPS_A_FILE):
            tokens = torch.randint(config.vocab_size, (2, 16))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if (step + 1) % STEPS_A_FILE == 0:
                flush(probe)
    return [path.stat().st_size for path in sorted(root.rglob("a0-*.parquet"))[1:3]]


def disk(args: argparse.Namespace, root: Path) -> bool:
    ordinary, with_full = file_sizes(root)
    pulse, full = ordinary / STEPS_A_FILE, (with_full - ordinary) / 4
    schedule = next(each for each in parse_selections("monitor", {}) if each.probe == "grads")
    n_full = sum(schedule.takes_step(step, 0) for step in range(STEPS_A_DAY))
    parts = {"every step": (pulse, STEPS_A_DAY), "full steps": (full, n_full)}
    total = sum(size * steps for size, steps in parts.values()) * RANKS
    rows = [
        [name, f"{size:,.0f}", f"{steps:,}", f"{size * steps * RANKS / 1e9:.1f}", ""]
        for name, (size, steps) in parts.items()
    ]
    verdict = f"{TARGET_BYTES / 1e9:.0f}{', missed' * (total > TARGET_BYTES)}"
    header = ["", "bytes a rank and step", "steps on the first day", "GB a day", "target"]
    print_table(header, [*rows, ["in all", "", "", f"{total / 1e9:.1f}", verdict]])
    return total > TARGET_BYTES


def train(root: Path, steps: int) -> list[int]:
    """Returns the resident bytes after each fifth of the healthy steps."""
    rank, last_rank, memory = dist.get_rank(), dist.get_world_size() - 1, []
    torch.manual_seed(0)
    model, generator = GPT.build(), torch.Generator().manual_seed(rank)
    faults = {steps + SPIKE_AFTER: 20.0, steps + NAN_AFTER: torch.nan} if rank == last_rank else {}
    block = model.get_submodule(FAULTY_BLOCK)
    block.register_forward_hook(lambda _, __, output: output * faults.get(step, 1))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    keys = {"run_dir": root / "NaN", "merge": False, "on_error": "raise"}
    copies = {steps: "healthy", steps + NAN_AFTER: "spike"}
    with distprobe.attach(wrapped, optimizer, "monitor", **keys) as probe:
        for step in range(steps + NAN_AFTER + 5):
            if step in copies:
                flush(probe)
                dist.barrier()
                if rank == 0:
                    shutil.copytree(probe.run_dir, root / copies[step])
                dist.barrier()
            *inputs, labels = GPT.sample(generator, 8)
            logits = wrapped(*inputs)
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step < steps and (step + 1) % (steps // PARTS) == 0:
                memory.append(psutil.Process().memory_info().rss)
    return memory


def long(args: argparse.Namespace, root: Path) -> bool:
    memory = run_ranks(train, args.ranks, root, args.steps, timeout=7200)[0]
    header = [f"{args.steps * (n + 1) // PARTS:,} steps" for n in range(PARTS)]
    print_table(["resident MB after", *header], [["rank 0", *(f"{m / 1e6:.0f}" for m in memory)]])
    missed = memory[-1] > 1.02 * memory[PARTS // 2]
    planted = {"spike": ("spike", SPIKE_AFTER), "NaN": ("non_finite", NAN_AFTER)}
    rows = []
    for name in ("healthy", *planted):
        diagnosis = distprobe.open_run(root / name).diagnose()
        found = [(f.rule, f.step, f.ranks, f.name) for f in diagnosis.findings]
        if name in planted:
            rule, after = planted[name]
            right = (rule, args.steps + after, (args.ranks - 1,), FAULTY_BLOCK) in found
        else:
            right = diagnosis.ok and len(found) <= 1
        missed |= not right
        said = "; ".join(f"{f.rule} at step {f.step}: {f.message}" for f in diagnosis.findings)
        rows.append([name, said or "no findings", "met" if right else "missed"])
    print()
    print_table(["run", "diagnosis", "target"], rows)
    return missed


def main() -> int:
    tables = {table.__name__: table for table in (disk, long)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--steps", type=int, default=20_000, help="the healthy steps of `long`")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    args = parser.parse_args()
    if args.steps < PARTS or args.ranks < 1:
        parser.error(f"--steps must be at least {PARTS}, and --ranks at least 1")
    with tempfile.TemporaryDirectory(prefix="bench-monitor-") as scratch:
        return int(tables[args.table](args, Path(scratch)) and args.check)


if __name__ == "__main__":
    sys.exit(main())
