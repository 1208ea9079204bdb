"""Where things are in a run folder."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distprobe.format.atomic import write_json
from distprobe.format.errors import InputError
from distprobe.format.remote.mirror import mirror
from distprobe.format.remote.urls import as_url, url_of
from distprobe.format.text import read_json
from distprobe.format.version import FORMAT_VERSION, check_version


@dataclass(frozen=True)
class RunFolder:
    """The paths of one run. `root` is absolute, so a job may change its working folder."""

    root: Path
    run_id: str

    @property
    def attempts(self) -> Path:
        return self.root / "attempts"

    @property
    def shards(self) -> Path:
        return self.root / "shards"

    @property
    def summary(self) -> Path:
        return self.root / "summary.parquet"

    @property
    def checkpoint_table(self) -> Path:
        return self.root / "checkpoints.parquet"

    @property
    def manifests(self) -> Path:
        return self.root / "manifests"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def tensors(self) -> Path:
        return self.root / "tensors"

    @property
    def watched(self) -> Path:
        """`distprobe watch` keeps touching this file, to have the ranks write sooner."""
        return self.root / ".watched"

    def attempt(self, attempt: int) -> Path:
        return self.attempts / f"{attempt:04d}"

    def rank_shards(self, attempt: int, rank: int) -> Path:
        # No `key=value` in these names: readers would take it for a partition column.
        return self.shards / f"attempt-{attempt:04d}" / f"rank-{rank:05d}"

    def label(self, path: Path) -> str:
        """`path` as it is stored in the run: relative if it is inside, so the run can move."""
        path = path.resolve()
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)


def export_receipt(output: Path, form: str) -> Path:
    """The file in which an export names its run and lists what it wrote."""
    return output / f".distprobe-{form}.json"


def open_folder(path: str | Path) -> RunFolder:
    """The run at `path`. For one at a URL, that is its mirror, brought up to date."""
    if (url := as_url(path) or url_of(path)) is None:
        return _open_local(path)
    if (root := mirror(url)) is None:
        raise InputError(f"{url} has no run: it has no run.json; give the run_dir of a capture")
    return _open_local(root)


def _open_local(path: str | Path) -> RunFolder:
    root = Path(path).expanduser().resolve()
    marker = root / "run.json"
    if not root.exists():
        raise InputError(f"{path} does not exist; give the run_dir of a capture")
    if not marker.is_file():
        raise InputError(f"{path} is not a run: it has no run.json; give the run_dir of a capture")
    match read_json(marker):
        case {"format_version": int(version), **rest}:
            check_version(version, marker)
            if isinstance(rest.get("run_id"), str):
                return RunFolder(root, str(rest["run_id"]))
    raise InputError(f"{marker} is not distprobe's: it needs format_version and run_id")


def create_folder(path: str | Path, run_id: str | None = None) -> RunFolder:
    """The run at `path`, made if it is new. Any number of ranks may call this at once."""
    root = Path(path).expanduser()
    root.mkdir(parents=True, exist_ok=True)
    marker = {"format_version": FORMAT_VERSION, "run_id": run_id or uuid.uuid4().hex}
    with suppress(FileExistsError):
        write_json(root / "run.json", marker, overwrite=False)
    return _open_local(root)
