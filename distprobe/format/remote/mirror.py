"""A reader's local copy of a run at a URL, which is brought up to date when it is opened."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from distprobe.format.remote.store import Store, reaching
from distprobe.format.remote.urls import local_folder, local_path, url_of

# What a mirror leaves out: each reader makes its own summary, for the cost of what is new.
_NOT_MIRRORED = ("summary.parquet",)
# A process that keeps opening a run spends at most this share of its time listing it.
_LISTING_SHARE, _LEAST_PAUSE = 0.2, 1.0
_fresh_until: dict[Path, float] = {}


def mirror(url: str) -> Path | None:
    """A local copy of the run at `url`, or None if there is no run. Only new files are fetched."""
    root, began = local_path(url, "mirror"), time.monotonic()
    if began < _fresh_until.get(root, 0) and (root / "run.json").exists():
        return root
    with reaching(url) as store:
        if "run.json" not in store.listing(recursive=False):
            shutil.rmtree(root, ignore_errors=True)
            return None
        _drop_if_replaced(store, root)
        local_folder(url, "mirror")
        # The records first, so that the rows that they count as written are among the shards.
        for folder in ("attempts", "shards", "tensors", "manifests", ""):
            for name, info in store.listing(folder, recursive=bool(folder)).items():
                if info.is_file and name not in _NOT_MIRRORED:
                    _fetch_if_changed(store, name, info, root / name)
        (root / "shards").mkdir(exist_ok=True)
    now = time.monotonic()
    _fresh_until[root] = now + max(_LEAST_PAUSE, min(now - began, 60) / _LISTING_SHARE)
    return root


def _drop_if_replaced(store: Store, root: Path) -> None:
    """Empty the mirror of a run that has been deleted, and has another in its place."""
    marker = root / "run.json"
    if marker.exists():
        before, stat = marker.read_bytes(), marker.stat()
        store.download("run.json", marker)
        if marker.read_bytes() != before:
            shutil.rmtree(root)
        else:
            os.utime(marker, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def _fetch_if_changed(store: Store, name: str, info: Any, target: Path) -> None:
    changed = info.mtime_ns or 0
    with suppress(FileNotFoundError):
        if ((stat := target.stat()).st_size, stat.st_mtime_ns) == (info.size, changed):
            return
    if store.download(name, target):
        os.utime(target, ns=(changed, changed))


def publish(root: Path, paths: list[Path]) -> None:
    """Upload these files of a mirror, if `root` is one."""
    if (url := url_of(root)) is not None:
        with reaching(url) as store:
            for path in filter(Path.is_file, paths):
                store.upload(path.relative_to(root).as_posix(), path.read_bytes())
