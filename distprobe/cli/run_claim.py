"""A built-in workload's run folder, which it needs before it can know that the job will start."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from distprobe.format.atomic import atomic_path
from distprobe.format.attempts import read_attempts
from distprobe.format.errors import DistprobeError
from distprobe.format.folder import RunFolder

if TYPE_CHECKING:
    from distprobe.workload.world import World

_LATEST = Path("runs", "latest")


def pinned(path: Path | None) -> Path | None:
    """`runs/latest/...` as it is now, before this job's own folder becomes the latest."""
    return path.resolve() if path and _LATEST.name in path.parts else path


def _give_back(folder: RunFolder, previous: Path | None, world: "World") -> None:
    with suppress(OSError):
        # Another job may have started since.
        if _LATEST.resolve() == folder.root:
            if previous is None:
                _LATEST.unlink()
            else:
                with atomic_path(_LATEST) as link:
                    link.symlink_to(previous, target_is_directory=True)
    # Other ranks may still be reading the tokens in it.
    if world.size == 1:
        shutil.rmtree(folder.root, ignore_errors=True)


@contextmanager
def claimed_run(run_dir: str | None, world: "World", *, keep: bool) -> Iterator[RunFolder]:
    """The job's run, or a temporary one. A job that is refused leaves `runs/latest` as it was."""
    from distprobe.probe.output.rendezvous import join_run

    if not keep:
        with tempfile.TemporaryDirectory() as scratch:
            yield join_run(scratch)
        return
    previous = world.gather(_LATEST.readlink() if _LATEST.is_symlink() else None)[0]
    folder = join_run(run_dir)
    world.gather(None)
    try:
        yield folder
    except DistprobeError:
        if run_dir is None and not read_attempts(folder):
            _give_back(folder, previous, world)
        raise
