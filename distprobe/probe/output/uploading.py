"""A rank's side of a run at a URL: its spool, and the thread that uploads what it writes there."""

import threading
import time
from pathlib import Path

from distprobe.format.attempts import RankRecord
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder, create_folder
from distprobe.format.remote.store import Store, reaching
from distprobe.format.remote.urls import local_folder
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output.announcing import is_first_to_say

INTERVAL = 2.0
# How long the store may be out of reach before the job is told.
PATIENCE = 60.0


def open_spool(url: str, rank: int, run_id: str | None) -> RunFolder:
    """The spool of the run at `url`, with what `rank` needs of earlier attempts to join it."""
    try:
        with reaching(url) as store:
            root = local_folder(url, "spool")
            store.download("run.json", root / "run.json")
            folder = create_folder(root, run_id)
            # This also shows, before step 0, that the job may write there.
            store.upload("run.json", (root / "run.json").read_bytes())
            for attempt in store.listing("attempts", recursive=False):
                for name in (f"{attempt}/attempt.json", f"{attempt}/rank-{rank:05d}.json"):
                    if not (root / name).exists():
                        store.download(name, root / name)
    except InputError as error:
        raise ConfigError(f"run_dir: {error}") from None
    return folder


class Uploader:
    """It has a thread of its own, so that a store that is down delays not even the writer.

    It uploads all that the spool has of its rank, so also what an earlier attempt had to leave.
    """

    def __init__(
        self, url: str, folder: RunFolder, record: RankRecord, errors: ErrorReporter
    ) -> None:
        self._url, self._folder, self._record, self._errors = url, folder, record, errors
        self._store = Store(url)
        self._sent: dict[Path, bytes] = {}
        self._stopping = threading.Event()
        self._deadline = float("inf")
        self._complete = False
        self._thread = threading.Thread(target=self._run, name="distprobe-upload", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        reached = time.monotonic()
        while not self._complete and time.monotonic() < self._deadline:
            last = self._stopping.wait(INTERVAL)
            try:
                self._upload()
                reached, self._complete = time.monotonic(), last
            except OSError as error:
                if time.monotonic() - reached >= PATIENCE:
                    first = is_first_to_say(self._folder, self._record, "upload")
                    (self._errors.warn if first else self._errors.note)(
                        "upload",
                        f"cannot reach {self._url}, so files wait in {self._folder.root} until it "
                        f"answers: {error}",
                    )
                time.sleep(INTERVAL / 4)

    def _upload(self) -> None:
        root, own = self._folder.root, f"rank-{self._record.rank:05d}"
        # Read before the shards and sent after them, so that they count no row that is not there.
        patterns = ("*/attempt.json", f"*/{own}.*", f"*/*/{own}.*")
        paths = (path for pattern in patterns for path in self._folder.attempts.glob(pattern))
        records = {path: path.read_bytes() for path in paths}
        for pattern in (f"shards/*/{own}/*/*.parquet", f"tensors/*/*/{own}-*.safetensors"):
            for path in sorted(root.glob(pattern)):
                self._store.upload(path.relative_to(root).as_posix(), path.read_bytes())
                path.unlink()
        for path, content in records.items():
            if self._sent.get(path) != content:
                self._store.upload(path.relative_to(root).as_posix(), content)
                self._sent[path] = content

    def close(self, timeout: float) -> None:
        """Upload what is left, or say where it is."""
        self._deadline = time.monotonic() + timeout
        self._stopping.set()
        self._thread.join(timeout)
        if not self._complete:
            self._errors.warn(
                "upload left",
                f"{self._url} did not answer in {timeout:g} s; what it lacks is in "
                f"{self._folder.root}, and goes up when this rank next joins the run on this node",
            )
