"""Times the statistics kernel against torch, as ratios within one interleaved run.

python scripts/bench_kernel.py [--device cuda] [--threads 1] [--elements 16777216] [--check]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distprobe.stats import Meter, Piece, Region, StatsOptions

FULL, LEAN = StatsOptions(), StatsOptions(histogram=False, sketch=0)
SMALL, MANY = 768, 2000


class Case(NamedTuple):
    label: str
    run: Callable[[], object]
    against: str
    target: float | None = None  # the most that the ratio may be
    share: float = 1.0  # of the baseline's elements


def rows(batch: list[Piece], options: StatsOptions = FULL) -> object:
    meter = Meter(options)
    meter.add(batch)
    return meter.take().columns()


def queued(batch: list[Piece], options: StatsOptions = FULL) -> None:
    """What a GPU is given to do. The host reads the results later, on another thread."""
    Meter(options).add(batch)


def one_by_one(batch: list[Piece]) -> None:
    """What hooks cost the training thread. The writer's thread makes the columns."""
    meter = Meter(FULL)
    for piece in batch:
        meter.add([piece])


def five_reductions(*tensors: Tensor) -> None:
    for x in tensors:
        x.min().item(), x.max().item(), x.mean().item(), x.norm().item(), x.std().item()


def masked_rms(x: Tensor) -> None:
    finite = x[x.isfinite()]
    finite.square().mean().sqrt().item(), finite.abs().max().item()


def gradients(device: str) -> list[Tensor]:
    """Of a six-layer language model with 16M weights, or on a GPU with 730M."""
    width = 384 if device == "cpu" else 3072
    with torch.device(device):
        blocks = [
            nn.TransformerEncoderLayer(width, 6, 4 * width, 0.0, norm_first=True) for _ in range(6)
        ]
        model = nn.Sequential(nn.Embedding(8000, width), *blocks, nn.Linear(width, 8000))
    tokens = torch.randint(8000, (129,), device=device)
    nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]).backward()
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def columns_of(x: Tensor, width: int, first: int) -> Piece:
    """`x` as one of eight shards cut along the last dimension."""
    height = len(x) // width
    region = Region((height, 8 * width), (((0, height),), ((first, width),)))
    return Piece(x[: height * width].view(height, width), region)


def cases(x: Tensor, grads: list[Tensor], small: list[Piece], device: str) -> list[Case]:
    full, lean, turned = (6.0, 3.5, 6.0) if device == "cpu" else (2.0, 2.0, None)
    on_cpu = {"five reductions": 1.0, "masked rms": 0.1, "small": 1.0} if device == "cpu" else {}
    read = rows if device == "cpu" else queued

    def row(
        label: str, piece: Piece, target: float | None = full, options: StatsOptions = FULL
    ) -> Case:
        return Case(
            label, partial(read, [piece], options), "sum", target, piece.tensor.numel() / len(x)
        )

    halves = {"bf16": x.bfloat16(), "fp16": x.half()}
    spoiled = x.clone()
    spoiled[::100] = torch.nan
    view = torch.cat([x, x]).view(-1, 1024)[:, 512:]
    whole = row("full row, fp32", Piece(x), min(full, 2.5))
    all_grads = partial(read, [Piece(grad) for grad in grads])
    label, share = f"a transformer's {len(grads)} gradients", sum(map(torch.numel, grads)) / len(x)
    return [
        whole,
        *(row(f"full row, {name}", Piece(half)) for name, half in halves.items()),
        row("no histogram or sketch, fp32", Piece(x), lean, LEAN),
        *(
            row(f"no histogram or sketch, {n}", Piece(half), lean, LEAN)
            for n, half in halves.items()
        ),
        Case(label, all_grads, "sum", full, share),
        Case(label, all_grads, "norms", None, share),
        row("fp16 with a loss scale", Piece(halves["fp16"], scale=1024.0)),
        row("1% NaN", Piece(spoiled)),
        row("shard of 512 columns", columns_of(x, 512, 512)),
        row("shard of 512 columns, as a view", columns_of(x, 512, 512)._replace(tensor=view)),
        row("shard of 48 columns", columns_of(x, 48, 48)),
        row("shard of 50 columns, unaligned", columns_of(x, 50, 50), None),
        row("shard of 8 columns", columns_of(x, 8, 8), None),
        row("transposed", Piece(x.view(-1, 4096).T), turned),
        row("channels last", Piece(x.view(-1, 8, 8, 64).permute(0, 3, 1, 2)), turned),
        row("over 32 exponents", Piece(x**4), None),
        row("fp8", Piece(x.to(torch.float8_e4m3fn)), None),
        row("float64", Piece(x.double()), None),
        *(
            whole._replace(against=name, target=on_cpu.get(name))
            for name in ("five reductions", "masked rms")
        ),
        Case(
            f"{SMALL} elements, in a hook", partial(one_by_one, small), "small", on_cpu.get("small")
        ),
        Case(f"{SMALL} elements, batched, with columns", partial(rows, small), "small"),
    ]


def seconds(run: Callable[[], object], device: str) -> float:
    if device == "cpu":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The device is kept busy while the host queues the work, as it is in a training step.
    square = torch.ones(8192, 8192, dtype=torch.bfloat16, device=device)
    square @ square @ square
    first.record()
    run()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--elements", type=int, help="default: 2**24, and 2**28 on a GPU")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    args = parser.parse_args()
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no GPU here; use --device cpu")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    elements = args.elements or (2**24 if args.device == "cpu" else 2**28)
    if args.device != "cpu":
        torch.cuda.set_device(torch.device(args.device).index or 0)
    x, grads = torch.randn(-(-elements // 4096) * 4096, device=args.device), gradients(args.device)
    small = [torch.randn(SMALL, device=args.device) for _ in range(MANY)]
    baselines = {
        "sum": ("`torch.sum` of fp32", x.sum),
        "norms": ("`torch._foreach_norm`", partial(torch._foreach_norm, grads)),
        "five reductions": ("min, max, mean, norm and std", partial(five_reductions, x)),
        "masked rms": ("isfinite, select, rms and abs-max", partial(masked_rms, x)),
        "small": ("five reductions with `.item()`", partial(five_reductions, *small)),
    }
    print(f"{len(x):,} elements, {args.device}, threads: {args.threads}, torch {torch.__version__}")
    print("\n| case | time | against | its time | ratio | target |\n|---|---|---|---|---|---|")
    missed = 0
    for case in cases(x, grads, [Piece(tensor) for tensor in small], args.device):
        name, baseline = baselines[case.against]
        case.run()  # compiles
        baseline()
        shares = case.share, case.share if case.against == "norms" else 1.0
        pairs = [
            (seconds(case.run, args.device) / shares[0], seconds(baseline, args.device) / shares[1])
            for _ in range(args.rounds)
        ]
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        per, unit = (1e6 / MANY, "µs") if case.against == "small" else (1e9 / len(x), "ns")
        ours, theirs = (
            f"{statistics.median(t) * per:.3g} {unit}" for t in zip(*pairs, strict=True)
        )
        miss = case.target is not None and ratio > case.target
        target = "" if case.target is None else f"{case.target:g}x{', missed' * miss}"
        print(
            f"| {case.label} | {ours} | {name} | {theirs} | {ratio:.2g}x | {target} |", flush=True
        )
        missed += miss
    return int(args.check and missed > 0)


if __name__ == "__main__":
    sys.exit(main())
