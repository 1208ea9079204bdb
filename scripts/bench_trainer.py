"""One training job under one tool, which takes its steps when bench_job.py asks for them.

It runs in the tool's own environment, in an empty folder. Each line of input is a number of
steps, and is answered with a line of JSON. At the end of input it reports what the tool recorded.
"""

import functools
import gc
import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from bench_tools import TOOLS, Job
from torch import Tensor, nn

from distprobe.workload.config import GptSizes
from distprobe.workload.model.gpt import GPT


class Stopwatch:
    """Adds up the CPU time of a tool's calls, which nest, and of garbage collection."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._thread = threading.local()

    def start(self) -> None:
        depth = self._thread.depth = getattr(self._thread, "depth", 0) + 1
        if depth == 1:
            self._thread.since = time.thread_time()

    def stop(self) -> None:
        self._thread.depth -= 1
        if self._thread.depth == 0:
            self.seconds += time.thread_time() - self._thread.since

    def timed(self, function: Callable) -> Callable:
        def call(*args, **kwargs):
            self.start()
            try:
                return function(*args, **kwargs)
            finally:
                self.stop()

        return call

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        yield
        self.start()

    def time_hooks(self) -> None:
        """Time every tensor hook and forward hook that is registered from now on."""

        def timing(register: Callable) -> Callable:
            return lambda owner, hook, **options: register(owner, self.timed(hook), **options)

        Tensor.register_hook = timing(Tensor.register_hook)
        nn.Module.register_forward_hook = timing(nn.Module.register_forward_hook)
        nn.Module.register_forward_pre_hook = timing(nn.Module.register_forward_pre_hook)

    def time_backward_callbacks(self) -> None:
        """Time what a hook asks autograd to call at the end of backward."""
        engine = torch.autograd.Variable._execution_engine
        torch.autograd.Variable._execution_engine = SimpleNamespace(
            run_backward=engine.run_backward,
            is_checkpoint_valid=engine.is_checkpoint_valid,
            queue_callback=lambda callback: engine.queue_callback(self.timed(callback)),
        )

    def time_patches(self) -> None:
        """Time what a tool wraps around `backward` and `zero_grad`. Call it before tools start."""

        def untimed(function: Callable) -> Callable:
            def call(*args, **kwargs):
                with self.paused():
                    return function(*args, **kwargs)

            return call

        Tensor.backward = self.timed(Tensor.backward)
        torch.autograd.backward = untimed(torch.autograd.backward)
        torch.optim.Optimizer.zero_grad = untimed(torch.optim.Optimizer.zero_grad)

    def time_collections(self) -> None:
        # What a tool keeps alive makes the job's own allocations start collections.
        def on_collection(phase: str, _: dict) -> None:
            if threading.current_thread() is threading.main_thread():
                self.start() if phase == "start" else self.stop()

        gc.callbacks.append(on_collection)


WATCH = Stopwatch()


class AdamW(torch.optim.AdamW):
    """Tools hook or wrap `step`, so the whole call is timed, less the update itself."""

    def step(self) -> None:
        with WATCH.paused():
            super().step()


class SmallBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        pairs = [(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(10)]
        super().__init__(*(layer for pair in pairs for layer in pair))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def language_model(sizes: GptSizes, vocab: int, device: str) -> tuple[nn.Module, Callable]:
    model = GPT(sizes, vocab, seed=0).to(device)

    def loss() -> Tensor:
        tokens = torch.randint(vocab, (8, sizes.context + 1), device=device)
        logits = model(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return model, loss


def small_tensors(device: str) -> tuple[nn.Module, Callable]:
    model = nn.Sequential(*(SmallBlock(32) for _ in range(50))).to(device)
    return model, lambda: model(torch.randn(128, 32, device=device)).square().mean()


def llama(device: str) -> tuple[nn.Module, Callable]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = LlamaConfig(num_hidden_layers=8, vocab_size=8000, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).to(device)

    def loss() -> Tensor:
        tokens = torch.randint(config.vocab_size, (4, 128), device=device)
        return model(input_ids=tokens, labels=tokens).loss

    return model, loss


MODELS = {
    "llama": llama,
    "gpt": functools.partial(language_model, GptSizes(6, 6, 384, 128), 8000),
    "small": small_tensors,
    "tiny": functools.partial(language_model, GptSizes(2, 2, 16, 8), 64),
}


def background_seconds() -> float:
    """The CPU time of the threads that Python code has started."""
    threads = [t for t in threading.enumerate()[1:] if not t.name.startswith("Dummy")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads)


def main(tool: str, model_name: str, device: str) -> None:
    # Tools print as they like, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    wait = functools.partial(torch.cuda.synchronize, device) if "cuda" in device else lambda: None
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, loss = MODELS[model_name](device)
    optimizer = AdamW(model.parameters(), lr=3e-4)
    WATCH.time_hooks()
    WATCH.time_backward_callbacks()
    WATCH.time_patches()
    WATCH.time_collections()
    running = TOOLS[tool].start(Job(model, optimizer, WATCH.timed))

    def update() -> None:
        optimizer.step()
        running.after_update()

    for line in sys.stdin:
        began, cpu, hooks = time.perf_counter(), time.thread_time(), WATCH.seconds
        for _ in range(int(line)):
            loss().backward()
            WATCH.timed(update)()
            WATCH.timed(optimizer.zero_grad)()
        wait()
        turn = {
            "wall": time.perf_counter() - began,
            "cpu": time.thread_time() - cpu,
            "hooks": WATCH.seconds - hooks,
            "background": background_seconds(),
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
        print(json.dumps(turn), file=answers)
    running.stop()
    ending = {
        "recorded": running.recorded(),
        "tensors": len(list(model.parameters())),
        "elements": sum(weight.numel() for weight in model.parameters()),
    }
    print(json.dumps(ending), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
