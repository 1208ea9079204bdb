"""Counts what the GPU path costs, with or without a GPU.

    python scripts/bench_gpu_cost.py [instructions] [launches] [--device cuda] [--check]

`instructions` compiles the kernel for sm_90 with the installed Triton, and counts its loops.
`launches` trains a Llama with the 291 tensors of an 8B one, but so narrow that only the host's
work is left. With no GPU, all runs but the kernel itself and Triton's call to the driver.
Only so many bytes wait to share a launch, so it also counts with that limit and the model shrunk
alike, and with a limit of nothing.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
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
# `monitor` takes full steps at first, and again from step 50.
WARM_UP, ROUNDS = 12, 35
NARROW = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
# Llama 3 8B and a batch of 8,192 tokens, with each dimension a 256th of its size. Its matrices and
# its blocks' outputs have a 32,768th of the bytes that they would have in bfloat16.
LIKE_8B = {"hidden_size": 16, "intermediate_size": 56, "vocab_size": 501}
LIKE_8B |= {"num_attention_heads": 4, "num_key_value_heads": 1}
LIKE_8B_TOKENS, SHRUNK_BY = 32, 256**2 // 2
# The bytes that may wait in that model.
ROOMS = {
    "at an 8B model's sizes in bfloat16": waiting.MAX_WAITING_BYTES // SHRUNK_BY,
    "at an 8B model's sizes in float32": waiting.MAX_WAITING_BYTES // SHRUNK_BY // 2,
    "if no tensor can wait": 0,
}

Figure = tuple[str, float, float]  # what it is, its value, and the most that it may be


def instruction_counts() -> Iterator[Figure]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        counts, name = instructions.count(dtype), str(dtype).removeprefix("torch.")
        yield f"{name}, instructions an element", counts.dense, instructions.DENSE_TARGET
        yield f"{name}, the same if strided", counts.strided, instructions.STRIDED_TARGET
        yield f"{name}, atomics in the loops", counts.atomics, 0
        yield f"{name}, bytes spilled", counts.spilled, 0


def narrow_llama(
    device: str, sizes: dict[str, int] = NARROW, n_tokens: int = 8
) -> tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], float]]:
    """The model, its optimizer, and a function that takes a step and returns its CPU seconds."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(num_hidden_layers=32, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(config.vocab_size, (1, n_tokens), device=device)

    def step() -> float:
        began = time.thread_time()
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return time.thread_time() - began

    return model, optimizer, step


@contextmanager
def on_one_core() -> Iterator[None]:
    """The cores of a shared machine differ in speed, so the job and its twin take turns on one."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@cache
def _twin(device: str) -> Callable[[], float]:
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    return narrow_llama(device)[2]


def bare_step(device: str) -> float:
    """A step of the twin. It has a process of its own, since a probe watches the whole process."""
    with on_one_core():
        return _twin(device)()


class _NoKernel:
    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *_, **__: None


def without_kernel() -> None:
    # The probes' own float64 numbers lie on the host in any job.
    meter._takes_triton = lambda tensor: tensor.dtype is not torch.float64
    check.passes = lambda _: True
    mock.patch("distprobe.stats.gpu.kernel.reduce_parts", _NoKernel()).start()


@contextmanager
def probed(preset: str, *model: Any) -> Iterator[Callable[[], float]]:
    """The step of a `narrow_llama` under this preset, once the first steps are over."""
    *job, step = narrow_llama(*model)
    with (
        tempfile.TemporaryDirectory() as run_dir,
        distprobe.attach(*job, preset, run_dir=run_dir, merge=False, on_error="raise"),
    ):
        for _ in range(WARM_UP):
            step()
        yield step


def launches_in(step: Callable[[], float]) -> int:
    with mock.patch.object(launch, "launch", wraps=launch.launch) as counted:
        step()
    return counted.call_count


def launch_counts(device: str) -> Iterator[Figure]:
    if device == "cpu":
        without_kernel()
    # Backward then runs on this thread, whose time is the one that is read.
    torch.autograd.set_multithreading_enabled(False)
    twin = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    for preset, (most_launches, most_time) in TARGETS.items():
        with probed(preset, device) as step:
            rounds = []
            for _ in range(ROUNDS):
                bare = twin.submit(bare_step, device).result()
                with on_one_core():
                    rounds.append((1000 * bare, 1000 * (step() - bare)))
            yield f"`{preset}`, launches a step", launches_in(step), most_launches
        for case, room in ROOMS.items():
            with (
                mock.patch.object(waiting, "MAX_WAITING_BYTES", room),
                probed(preset, device, LIKE_8B, LIKE_8B_TOKENS) as step,
            ):
                yield f"`{preset}`, the same {case}", launches_in(step), most_launches
        bare, added = map(statistics.median, zip(*rounds, strict=True))
        yield f"`{preset}`, ms of Python added to a step of {bare:.0f} ms", added, most_time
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
