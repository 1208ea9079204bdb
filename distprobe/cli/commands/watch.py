"""`distprobe watch`: follows a run while its job lasts, and tells of each new finding."""

import argparse
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

from distprobe.analysis.curves import Point
from distprobe.analysis.diagnose import Finding
from distprobe.analysis.follow import Follower, Look
from distprobe.cli.diagnose_text import add_threshold_flag, as_text, exit_status, read_thresholds
from distprobe.cli.output import console
from distprobe.cli.watching.lines import JsonLines, Lines, finding_json
from distprobe.cli.watching.notify import Notifier
from distprobe.cli.watching.progress import Progress
from distprobe.cli.watching.screen import Screen
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder, open_folder
from distprobe.format.remote.mirror import mirror
from distprobe.format.remote.urls import as_url

_POLL = 0.2
# A rank that dies changes no file, so the run is looked at this often in any case.
_IDLE_LOOK = 10.0


class Stream(Protocol):
    """Another tool that gets the curves, and the findings with their text."""

    def begin(self, folder: RunFolder) -> None: ...
    def add(self, points: Sequence[Point], findings: Sequence[tuple[Finding, str]]) -> None: ...
    def close(self, status: int) -> None: ...


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, which need not exist yet")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    parser.add_argument(
        "--exec",
        metavar="COMMAND",
        help="a shell command that gets each new finding as JSON on its standard input",
    )
    parser.add_argument(
        "--tensorboard", metavar="DIR", type=Path, help="stream curves and findings to this folder"
    )
    parser.add_argument(
        "--wandb", metavar="PROJECT", help="stream them to a new run in this W&B project"
    )
    parser.add_argument(
        "--wait",
        metavar="SECONDS",
        type=_seconds,
        default=60,
        help="how long after a job has failed or been stopped to wait for its restart (60)",
    )
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=_seconds,
        default=1,
        help="the least time between two looks at the run (1)",
    )
    add_threshold_flag(parser)


def _open_streams(args: argparse.Namespace) -> Iterator[Stream]:
    # Imported here, since they need optional packages.
    if args.tensorboard is not None:
        from distprobe.analysis.export.events import EventStream

        yield EventStream(args.tensorboard.expanduser())
    if args.wandb is not None:
        from distprobe.analysis.export.wandb_stream import WandbStream

        yield WandbStream(args.wandb)


def _await_run(path: str, view: Lines) -> RunFolder:
    if url := as_url(path):
        if mirror(url) is None:
            view.waiting(f"waiting for a job to start the run {path}")
        while mirror(url) is None:
            time.sleep(_IDLE_LOOK / 5)
        return open_folder(url)
    root = Path(path).expanduser()
    if root.exists() and not root.is_dir():
        raise InputError(f"{path} is a file; give the run_dir of a capture")
    if not (root / "run.json").exists():
        view.waiting(f"waiting for a job to start the run {path}")
    while not (root / "run.json").exists():
        time.sleep(_POLL)
    return open_folder(path)


def _is_replaced(folder: RunFolder) -> bool:
    """Whether the run has been deleted, as it is when a job is refused or is started afresh."""
    try:
        return open_folder(folder.root) != folder
    except (InputError, OSError):
        return folder.root.parent.is_dir() and not (folder.root / "run.json").exists()


class _Watch:
    """Passes each look at one run on to the view, the streams and the user's command."""

    def __init__(
        self,
        args: argparse.Namespace,
        follower: Follower,
        view: Lines,
        streams: list[Stream],
        notifier: Notifier | None,
    ) -> None:
        self._args, self._follower, self._view = args, follower, view
        self._streams, self._notifier = streams, notifier
        self._progress = Progress()
        self._warned: set[str] = set()
        self._awaited: set[int | None] = set()
        self._looked: float | None = None

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._view.warning(text)

    def _tell(self, look: Look) -> None:
        root = self._follower.folder.root
        self._progress.update(look)
        for finding in look.new_findings:
            if self._notifier:
                self._notifier.send(finding_json(finding, root))
            self._view.finding(finding, root)
        for warning in look.warnings:
            self._warn_once(warning)
        for news in self._notifier.take_news() if self._notifier else ():
            self._view.warning(news)
        self._view.progress(look, self._progress)
        texts = [(finding, as_text(finding, root)) for finding in look.new_findings]
        for stream in self._streams:
            try:
                stream.add(look.new_points, texts)
            except (InputError, OSError) as error:
                self._warn_once(f"some curves were not streamed: {error}")

    def _look(self, *, last: bool) -> Look | None:
        """None if the run cannot be read just now. A file system's faults usually pass."""
        try:
            look = self._follower.look(last=last)
        except (InputError, OSError) as error:
            if not _is_replaced(self._follower.folder):
                if self._looked is None or time.monotonic() - self._looked > self._args.wait:
                    raise
                self._warn_once(f"{error}; trying again")
            return None
        self._looked = time.monotonic()
        self._tell(look)
        return look

    def _patience(self, look: Look) -> float:
        """The seconds for which to go on waiting. It is 0 once the job is over."""
        if look.is_live:
            return math.inf
        left = min(self._args.wait, look.heard + self._args.wait - time.time())
        if look.has_finished or left <= 0:
            return 0
        if look.attempt not in self._awaited:
            self._awaited.add(look.attempt)
            self._view.waiting(f"the job has stopped; waiting {left:.0f} s for a restart")
        return left

    def _has_changed(self) -> bool:
        # Opening the mirror of a run at a URL is what fetches its new files.
        return _is_replaced(self._follower.folder) or self._follower.may_have_news()

    def until_the_end(self) -> Look | None:
        """The last look at the run, or None if it is deleted first."""
        while not _is_replaced(self._follower.folder):
            look = self._look(last=False)
            if look and not self._patience(look):
                # A restart may have come while this look was taken.
                if (look := self._look(last=True)) and not self._patience(look):
                    return look
            deadline = time.monotonic() + min(_IDLE_LOOK, self._patience(look) if look else 0)
            time.sleep(self._args.interval)
            while time.monotonic() < deadline and not self._has_changed():
                time.sleep(_POLL)
        return None


def _view(args: argparse.Namespace) -> Lines:
    if args.json:
        return JsonLines()
    return Screen(args.run) if sys.stdout.isatty() and not console().is_dumb_terminal else Lines()


def run(args: argparse.Namespace) -> int:
    thresholds = read_thresholds(args)
    for flag in ("exec", "wandb"):
        if getattr(args, flag) is not None and not getattr(args, flag).strip():
            raise ConfigError(f"--{flag} is empty")
    view, notifier = _view(args), Notifier(args.exec) if args.exec else None
    streams: list[Stream] = []
    status, look = 2, None
    with ExitStack() as stack:
        if notifier:
            stack.callback(notifier.close, wait=False)
        stack.callback(view.close)
        for stream in _open_streams(args):
            streams.append(stream)
            stack.callback(lambda own: own.close(status), stream)
        while look is None:
            folder = _await_run(args.run, view)
            for stream in streams:
                stream.begin(folder)
            with closing(Follower(folder, thresholds, in_full=bool(streams))) as follower:
                look = _Watch(args, follower, view, streams, notifier).until_the_end()
        status = exit_status(look.diagnosis)
        view.close()
        if notifier:
            notifier.close(wait=True)
            for news in notifier.take_news():
                view.warning(news)
        view.end(look.diagnosis, folder.root, status)
    return status
