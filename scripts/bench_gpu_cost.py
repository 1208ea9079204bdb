"""Counts what the GPU path costs, with or without a GPU.

    python scripts/bench_gpu_cost.py [instructions] [launches] [--device cuda] [--check]

`instructions` compiles the kernel for sm_90 with the installed Triton, and counts its loops.
`launches` trains a Llama with the 291 tensors of an 8B one, but so narrow that only the host's
work is left. With no GPU, all runs but the kernel itself and Triton's call to the driver.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from unittest import mock

import torch

import distprobe
from distprobe.probe.step import waiting
from distprobe.stats import meter
from distprobe.stats.gpu import check, launch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness import instructions

# The most launches, and milliseconds of Python, for each step.
TARGETS = {"health": (150, 25.0), "monitor": (40, 5.0)}
WARM_UP, ROUNDS = 12, 21

Figure = tuple[str, float, float]  # what it is, its value, and the most that it may be


def instruction_counts() -> Iterator[Figure]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        counts, name = instructions.count(dtype), str(dtype).removeprefix("torch.")
        yield f"{name}, instructions an element", counts.dense, instructions.DENSE_TARGET
        yield f"{name}, the same if strided", counts.strided, instructions.STRIDED_TARGET
        yield f"{name}, atomics in the loops", counts.atomics, 0
        yield f"{name}, bytes spilled", counts.spilled, 0


def narrow_llama(device: str) -> tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], float]]:
    """The model, its optimizer, and a function that takes a step and returns its CPU seconds."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=32, vocab_size=64, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(config.vocab_size, (1, 8), device=device)

    def step() -> float:
        began = time.thread_time()
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return time.thread_time() - began

    return model, optimizer, step


@cache
def _twin(device: str) -> Callable[[], float]:
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    return narrow_llama(device)[2]


def bare_step(device: str) -> float:
    """A step of the twin. It has a process of its own, since a probe watches the whole process."""
    return _twin(device)()


class _NoKernel:
    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *_, **__: None


def launch_counts(device: str) -> Iterator[Figure]:
    if device == "cpu":
        # The probes' own float64 numbers lie on the host in any job.
        meter._takes_triton = lambda tensor: tensor.dtype is not torch.float64
        check.passes = lambda _: True
        mock.patch("distprobe.stats.gpu.kernel.reduce_parts", _NoKernel()).start()
    launches, real = [0], launch.launch

    def counted(*arguments: object) -> object:
        launches[0] += 1
        return real(*arguments)

    launch.launch = counted
    # Backward then runs on this thread, whose time is the one that is read.
    torch.autograd.set_multithreading_enabled(False)
    twin = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    for preset, (most_launches, most_time) in TARGETS.items():
        model, optimizer, probed = narrow_llama(device)
        with (
            tempfile.TemporaryDirectory() as run_dir,
            distprobe.attach(model, optimizer, preset, run_dir=run_dir, merge=False),
        ):
            rounds = []
            for _ in range(WARM_UP + ROUNDS):
                launches[0] = 0
                rounds.append((probed() - twin.submit(bare_step, device).result(), launches[0]))
            # Only small tensors wait to share a launch, and in this model all are small.
            with mock.patch.object(waiting, "MAX_WAITING_BYTES", 0):
                launches[0] = 0
                probed()
        seconds, counts = map(statistics.median, zip(*rounds[WARM_UP:], strict=True))
        yield f"`{preset}`, launches a step", counts, most_launches
        yield f"`{preset}`, the same if no tensor is small", launches[0], most_launches
        yield f"`{preset}`, ms of Python a step", 1000 * seconds, most_time
    twin.shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="instructions, launches or both (the default)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    args = parser.parse_args()
    parts = {"instructions": instruction_counts, "launches": lambda: launch_counts(args.device)}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(parts)}")
    torch.set_num_threads(1)
    print("| count | value | target |\n|---|---|---|")
    missed = False
    for name in args.parts or parts:
        for label, value, target in parts[name]():
            miss = value > target
            print(f"| {label} | {value:.4g} | {target:g}{', missed' * miss} |", flush=True)
            missed |= miss
    return int(args.check and missed)


if __name__ == "__main__":
    sys.exit(main())
