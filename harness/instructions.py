"""Compiles the Triton kernel with no GPU, and counts the instructions in its loops."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from distprobe.stats import StatsOptions
from distprobe.stats.gpu import kernel, launch, tiles

# The most instructions for each element of a float32, bfloat16 or float16 tensor.
DENSE_TARGET, STRIDED_TARGET = 64, 110


class Counts(NamedTuple):
    dense: float  # instructions for each element
    strided: float
    atomics: int  # in those loops
    registers: int
    spilled: int  # bytes


def compiled(dtype: torch.dtype, capability: int, scaled: bool = False, **options):
    constants = launch.constants(launch.Variant(None, dtype, scaled, StatsOptions(**options)))
    types = {"n_boxes": "i32", "host_inverse": "fp32"} | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "i64") for name in kernel.reduce_parts.arg_names}
    source = triton.compiler.ASTSource(kernel.reduce_parts, signature, constants)
    return triton.compile(source, GPUTarget("cuda", capability, 32), launch.COMPILER)


def count(dtype: torch.dtype, capability: int = 90) -> Counts:
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled(dtype, capability).asm["cubin"])
        command = [tools / "cuobjdump", "-sass", "-res-usage", file.name]
        text = subprocess.check_output(command, text=True, env={"PATH": str(tools)})
    code = {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)}
    loops = []
    for end, line in code.items():
        if (jump := re.match(r"@.*BRA.*0x([0-9a-f]+)", line)) and int(jump[1], 16) < end:
            body = [line for at, line in code.items() if int(jump[1], 16) <= at <= end]
            # Only the loops that add up values both convert them to float64 and multiply them.
            if all(any(name in line for line in body) for name in ("F2F.F64.F32", "DFMA")):
                loops.append(body)
    dense, step, tile = loops
    rows, steps = tiles.ROWS.value, tiles.ROWS.value // tiles.STEP.value
    usage = {name: int(number) for name, number in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", text)}
    return Counts(
        len(dense) / rows,
        (len(tile) + (steps - 1) * len(step)) / rows,
        sum(bool(re.search(r"\b(ATOM|REDG?\.)", line)) for line in dense + tile),
        usage["REG"],
        usage["STACK"] + usage["LOCAL"],
    )
