"""Times a Llama's training step on one GPU, with and without each set of probes.

    python scripts/bench_gpu_job.py [--device cuda] [--layers 32] [--width 2048] [--tokens 8192]

The model has 1.75B float32 weights by default, and needs 60 GB with its optimizer and activations.
It trains under bfloat16 autocast, with fused AdamW and clipping.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import distprobe

SETTINGS = {
    "attached, on a step that is not captured": {"steps": [10**9]},
    "`monitor`": {"probes": "monitor", "start_step": 10**6 + 100},
    "`grads` and `activations` at every step": {},
    "`health` at every step": {"probes": "health"},
}


def timed(step: Callable[[], None], device: torch.device, steps: int) -> tuple[float, int]:
    """The mean seconds of a step, and the peak of device memory, once the job has warmed up."""
    on_gpu = device.type == "cuda"
    for _ in range(2 * steps):
        step()
    torch.get_device_module(device).synchronize()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / steps, on_gpu and torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", type=torch.device)
    for name, default in {"layers": 32, "width": 2048, "tokens": 8192, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if args.device.index is not None:
        torch.get_device_module(args.device).set_device(args.device)
    config = LlamaConfig(
        num_hidden_layers=args.layers,
        hidden_size=args.width,
        intermediate_size=args.width * 43 // 16,
        num_attention_heads=max(args.width // 128, 1),
        use_cache=False,
    )
    with args.device:
        model = LlamaForCausalLM(config)
        batches = torch.randint(config.vocab_size, (256, 4, args.tokens // 4))
    optimizer, taken = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), [0]

    def step() -> None:
        tokens = batches[taken[0] % len(batches)]
        taken[0] += 1
        with torch.autocast(args.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    bare, probed = [timed(step, args.device, args.steps)], {}
    for label, keys in SETTINGS.items():
        with (
            tempfile.TemporaryDirectory() as run_dir,
            distprobe.attach(model, optimizer, run_dir=run_dir, merge=False, **keys),
        ):
            probed[label] = timed(step, args.device, args.steps)
    bare.append(timed(step, args.device, args.steps))
    seconds, peak = statistics.mean(each[0] for each in bare), bare[0][1]
    print("| Llama | step | added | device memory added |\n|---|---|---|---|")
    print(
        f"| no probe, before and after | {bare[0][0] * 1e3:.0f} and {bare[1][0] * 1e3:.0f} ms | | |"
    )
    for label, (ours, our_peak) in probed.items():
        added = f"{ours / seconds - 1:+.1%} | {(our_peak - peak) / 2**20:.0f} MiB"
        print(f"| {label} | {ours * 1e3:.0f} ms | {added} |")


if __name__ == "__main__":
    main()
