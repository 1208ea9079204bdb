"""Times `distprobe manifest` against `sha256sum` on one large checkpoint, and its peak memory.

Both read from the page cache. Exits 1 if distprobe is the slower, or takes 1 GB or more.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Run in a process of its own: a child's peak memory starts from its parent's.
WRITE = """
import sys, torch
from safetensors.torch import save_file
path, size = sys.argv[1], int(float(sys.argv[2]) * 1e9)
block = torch.randn(4096, 4096).bfloat16()
blocks = max(size // block.nbytes, 4)
# One tensor holds a quarter of the bytes, so that reading it whole would show.
tensors = {"embed.weight": block.repeat(blocks // 4, 1)}
tensors |= {f"layers.{n}.weight": block.roll(n, 0) for n in range(blocks - blocks // 4)}
(save_file if path.endswith(".safetensors") else torch.save)(tensors, path)
"""


def timed(*command: str | Path) -> tuple[float, float, str]:
    """A command's seconds, peak memory in GB and output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.03)
    parser.add_argument("--formats", nargs="+", default=["safetensors", "pt"])
    args = parser.parse_args()
    missed = False
    for suffix in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"model.{suffix}")
            timed(sys.executable, "-c", WRITE, path, str(args.gigabytes))
            baseline, _, line = timed("sha256sum", path)
            seconds, peak, text = timed(
                sys.executable, "-m", "distprobe", "manifest", path, "--json"
            )
            (file,) = json.loads(text)["checkpoints"][0]["files"]
        if file["sha256"] != line[:64]:
            sys.exit("the hashes differ")
        print(
            f"{suffix}: {file['size'] / 1e9:.2f} GB  sha256sum {baseline:.1f} s  "
            f"manifest {seconds:.1f} s ({seconds / baseline:.2f}x)  peak memory {peak:.2f} GB"
        )
        missed |= seconds > baseline or peak >= 1
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
