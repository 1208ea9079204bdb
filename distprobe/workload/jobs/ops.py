"""`workload=ops`: the same fused operations on every rank, as a health check before a long job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

import distprobe
from distprobe.format.attempts import read_ranks
from distprobe.format.errors import ConfigError
from distprobe.format.folder import open_folder
from distprobe.format.typed import Limits
from distprobe.format.wording import count, shell_path
from distprobe.workload.config import Count, Seed
from distprobe.workload.jobs.ops_cases import OpCase, cases
from distprobe.workload.jobs.prepare import Attach
from distprobe.workload.world import World


@dataclass(frozen=True)
class OpsConfig:
    dtypes: tuple[Literal["float32", "bfloat16", "float16", "float64"], ...]
    size: Annotated[int, Limits(32, 2**14)]
    steps: Count
    seed: Seed

    def __post_init__(self) -> None:
        if self.size % 32:
            raise ConfigError(f"ops.size must be a multiple of 32, not {self.size}")
        if not self.dtypes:
            raise ConfigError("ops.dtypes is empty; give some, as in ops.dtypes=[float32,bfloat16]")


class Operation(nn.Module):
    def __init__(self, case: OpCase, dtype: torch.dtype) -> None:
        super().__init__()
        self.fused, self.reference, self.shapes, self.dtype = (
            case.fused,
            case.reference,
            case.shapes,
            dtype,
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.fused(*inputs)


distprobe.register_reference(Operation, lambda module, *inputs: module.reference(*inputs))


class _Suite(nn.Module):
    """A module for each operation and dtype, and a parameter for AdamW in each dtype."""

    def __init__(self, config: OpsConfig, device: torch.device) -> None:
        super().__init__()
        # Drawn on the CPU, whose generator gives the same numbers on every machine.
        self._generator, self._device = torch.Generator().manual_seed(config.seed), device
        for name in config.dtypes:
            dtype = getattr(torch, name)
            for operation, case in cases(config.size).items():
                self.add_module(f"{operation}_{name}", Operation(case, dtype))
            weight = nn.Parameter(self._draw((config.size, config.size), dtype))
            self.register_parameter(f"adamw_{name}", weight)

    def _draw(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Sums of integers, since the last bits of randn depend on the processor.
        terms = torch.randint(-(2**20), 2**20, (3, *shape), generator=self._generator)
        return (terms.sum(0) / 2**20).to(self._device, dtype)

    def forward(self) -> None:
        for operation in self.children():
            assert isinstance(operation, Operation)
            inputs = [self._draw(s, operation.dtype).requires_grad_() for s in operation.shapes]
            gradient = None
            # Twice, which tells a kernel that is not deterministic from a rank that is off.
            for _ in range(2):
                output = operation(*inputs)
                gradient = self._draw(output.shape, output.dtype) if gradient is None else gradient
                output.backward(gradient)
        for weight in self.parameters():
            weight.grad = self._draw(weight.shape, weight.dtype)


def _report(run_dir: Path, attempt: int, world: World) -> int:
    run, records = distprobe.open_run(run_dir), read_ranks(open_folder(run_dir), attempt)
    (checked,) = run.sql(
        "SELECT count(DISTINCT name) AS names, count(DISTINCT rank) AS ranks, max(error_ratio) AS "
        "worst FROM shards WHERE kind = 'reference_error' AND attempt = $attempt",
        {"attempt": attempt},
    ).to_pylist()
    found = [f for root in run.diagnose().findings for f in (root, *root.consequences)]
    wrong = [f for f in found if f.rule == "wrong_result" and f.attempt == attempt]
    for finding in wrong:
        world.say(f"WRONG: {finding.message}")
    unchecked = {name: why for record in records for name, why in record.skipped.items()}
    for name, why in unchecked.items():
        world.say(f"UNCHECKED: {name}: {why}")
    ranks = count(checked["ranks"], "rank")
    if wrong or unchecked or not checked["names"]:
        world.say(
            f"{checked['names']} operations were checked on {ranks}; "
            f"next, run: distprobe diagnose {shell_path(run_dir)}"
        )
        return 1
    world.say(
        f"{checked['names']} operations are right on {ranks}; "
        f"the worst error is {checked['worst']:.0%} of its tolerance"
    )
    return 0


def run_ops(config: OpsConfig, attach: Attach, world: World) -> int:
    """Returns the exit status, the same on every rank. `attach` must choose the reference probe."""
    suite = _Suite(config, world.device)
    # The usual eps is 0 in float16.
    optimizer = torch.optim.AdamW(suite.parameters(), lr=0.1, eps=1e-4, fused=True)
    with attach(suite, optimizer) as probe:
        for _ in range(config.steps):
            suite()
            optimizer.step()
    # Every rank's rows are on disk once all have come this far.
    world.gather(None)
    return world.on_first_rank(lambda: _report(probe.run_dir, probe.attempt, world))
