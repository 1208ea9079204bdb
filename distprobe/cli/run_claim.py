"""A built-in workload's run folder, which it needs before it can know that the job will start."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from distprobe.format.attempts import read_attempts
from distprobe.format.errors import ConfigError, DistprobeError
from distprobe.format.folder import RunFolder
from distprobe.format.remote.urls import as_url
from distprobe.lifecycle.latest import LATEST

if TYPE_CHECKING:
    from distprobe.workload.world import World


def pinned(path: Path | None) -> Path | None:
    """`runs/latest/...` as it is now, before this job's own folder becomes the latest."""
    return path.resolve() if path and LATEST.name in path.parts else path


@contextmanager
def claimed_run(run_dir: str | None, world: "World", *, keep: bool) -> Iterator[RunFolder]:
    """The job's run, or a temporary one. A job that is refused leaves `runs/latest` as it was."""
    from distprobe.probe.output.rendezvous import join_run, withdraw_run

    if not keep:
        with tempfile.TemporaryDirectory() as scratch:
            yield join_run(scratch)
        return
    if run_dir is not None and as_url(run_dir):
        raise ConfigError(
            "the built-in workloads keep their checkpoints in run_dir, so it must be a folder; "
            "a URL is for your own script or command"
        )
    folder = join_run(run_dir)
    world.gather(None)
    try:
        yield folder
    except DistprobeError as error:
        if run_dir is None and (isinstance(error, ConfigError) or not read_attempts(folder)):
            withdraw_run(folder, world.size)
        raise
