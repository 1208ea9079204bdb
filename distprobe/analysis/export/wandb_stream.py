"""Streams a run's curves and findings to a Weights & Biases run of their own."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distprobe.analysis.curves import Point
from distprobe.analysis.diagnose import Finding
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder

try:
    import wandb
except ImportError as error:
    raise ConfigError(
        f"--wandb needs the wandb package ({error}); run: pip install wandb"
    ) from None


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except wandb.Error as error:
        raise InputError(f"Weights & Biases refused: {error}") from None


class WandbStream:
    """`project` may be `entity/project`. wandb's own variables, such as WANDB_MODE, apply."""

    def __init__(self, project: str) -> None:
        entity, _, name = project.rpartition("/")
        # This process is not the job, so its console, code and machine are of no interest. It
        # may have the job's WANDB_RUN_ID, and must not write into that run.
        with _refusals():
            settings = wandb.Settings(
                console="off",
                silent=True,
                disable_git=True,
                x_disable_stats=True,
                x_disable_meta=True,
            )
            self._run = wandb.init(
                id=uuid.uuid4().hex[:12],
                project=name,
                entity=entity or None,
                job_type="distprobe",
                settings=settings,
            )
        # wandb's own step only ever rises, and a restarted job repeats steps.
        self._run.define_metric("*", step_metric="step")

    def begin(self, folder: RunFolder) -> None:
        self._run.name = folder.root.name
        self._run.config.update({"run_dir": str(folder.root)}, allow_val_change=True)

    def add(self, points: Sequence[Point], findings: Sequence[tuple[Finding, str]]) -> None:
        for point in points:
            self._run.log({"step": point.step, "attempt": point.attempt, **point.values})
        for finding, text in findings:
            step = {} if finding.step is None else {"step": finding.step}
            self._run.log({**step, f"findings/{finding.rule}": text})
            level = "ERROR" if finding.severity == "error" else "WARN"
            # W&B drops an alert that soon follows one of the same title.
            self._run.alert(text.partition(":")[0][:64], text[:4000], level)

    def close(self, status: int) -> None:
        self._run.finish(status)
