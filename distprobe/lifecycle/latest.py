"""The names of runs that were given no `run_dir`, and the link `runs/latest`."""

import time
from contextlib import suppress
from pathlib import Path

from distprobe.format.atomic import atomic_path

RUNS = Path("runs")
LATEST = RUNS / "latest"
# In a run, the target that the link had before, so that any rank can put it back.
_PREVIOUS = ".previous"


def new_run_name(suffix: str) -> str:
    """A folder name that sorts by the time at which the run started."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{suffix}"


def _point(link: Path, target: str) -> None:
    with atomic_path(link) as temporary:
        temporary.symlink_to(target, target_is_directory=True)


def make_latest(root: Path) -> None:
    """Point the `latest` beside `root` to it, unless that is a file or folder of the user's."""
    link = root.with_name(LATEST.name)
    with suppress(OSError):
        (root / _PREVIOUS).write_bytes(bytes(link.readlink()) if link.is_symlink() else b"")
        if link.is_symlink() or not link.exists():
            _point(link, root.name)


def restore_latest(root: Path) -> bool:
    """Undo `make_latest(root)`. Returns False if that was never called."""
    link = root.with_name(LATEST.name)
    try:
        previous = (root / _PREVIOUS).read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return False
    with suppress(OSError):
        # Another job may have started since.
        if link.readlink() == Path(root.name):
            if previous:
                _point(link, previous)
            else:
                link.unlink()
    return True
