"""The probe of a whole process, which `distprobe run` and `capture -- script` ask for.

It is attached before anyone knows whether the process will train, or as which rank. So it checks
its keys and joins the run only when the process first calls a model.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from distprobe.format.attempts import read_attempts
from distprobe.format.errors import ConfigError, DistprobeError, InputError
from distprobe.format.folder import RunFolder, open_folder
from distprobe.lifecycle.notes import leave_note
from distprobe.lifecycle.request import VARIABLE, Request, current_request
from distprobe.probe.attach import Probe, check_msprobe_dump
from distprobe.probe.errors import exception_texts
from distprobe.probe.launch import current_launch, in_own_process_group, is_loader_worker
from distprobe.probe.output.exiting import at_exit
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.rendezvous import join_run, withdraw_run
from distprobe.probe.patching import patch
from distprobe.probe.settings import Settings, parse_settings


class ProcessProbe(Probe):
    """Finds the process's models, as `attach()` with no model does, or else leaves no trace.

    With a `folder`, this process is the job itself: it has joined that run already, and records
    an attempt even if it trains nothing, unless its children have.
    """

    def __init__(self, request: Request, folder: RunFolder | None = None) -> None:
        self._request, self._given_folder = request, folder
        self._n_attempts = len(read_attempts(folder)) if folder else 0
        self._hook(None, [])

    def _is_replaced_by(self, *_: Any) -> bool:
        return False

    def _may_start(self) -> bool:
        if is_loader_worker():
            return False
        if os.getpid() == self._pid:
            return not self._request.inherited or in_own_process_group()
        if self._link.session is None and in_own_process_group():
            # The ranks were forked from a parent that only launches them.
            self._pid = os.getpid()
            return True
        return False

    def _parsed(self) -> Settings:
        return parse_settings(**self._request.keys)

    def _run_so_far(self) -> RunFolder | None:
        request = self._request
        path = request.keys["run_dir"] or (request.name and Path(request.runs, request.name))
        with suppress(InputError):
            return self._given_folder or (open_folder(path) if path else None)
        return None

    def _open_output(self) -> RankOutput:
        request = self._request
        # multiprocessing drops a child's exit handlers just before it calls the child's function.
        self._forget_exit()
        self._forget_exit = at_exit(self._close)
        self._settings = self._parsed()
        check_msprobe_dump(self._settings)
        self._folder = self._given_folder or join_run(
            request.keys["run_dir"], Path(request.runs), request.name
        )
        output = RankOutput(self._folder, self._settings)
        leave_note(request.notes, "joined", str(self._folder.root))
        if VARIABLE in os.environ:
            # An evaluation script that this rank starts must not pass for a restart of the job.
            os.environ[VARIABLE] = replace(request, inherited=True).encoded()
        return output

    def _owes_attempt(self, error: BaseException | None, silence: str | None) -> bool:
        folder, notes = self._given_folder, self._request.notes
        if isinstance(error, ConfigError):
            if folder and self._request.keys["run_dir"] is None:
                withdraw_run(folder, current_launch().world_size)
            return False
        if folder:
            # With several ranks, a new attempt is that of the others.
            alone = current_launch().world_size == 1
            return folder.root.exists() and not (
                alone and len(read_attempts(folder)) > self._n_attempts
            )
        if error is not None:
            leave_note(notes, "failed", *exception_texts(error))
        elif silence and self._may_start():
            leave_note(notes, "silent", silence)
        return error is not None and in_own_process_group() and self._may_start()

    def _close(self, error: BaseException | None = None, quiet: bool = False) -> None:
        if isinstance(error, ConfigError):
            leave_note(self._request.notes, "refused", str(error))
        super()._close(error, quiet)


def _print_ours_briefly(original: Callable[..., None], kind: Any, error: Any, trace: Any) -> None:
    if isinstance(error, DistprobeError):
        print(f"distprobe: {error}", file=sys.stderr)
    else:
        original(kind, error, trace)


def probe_this_process() -> None:
    """Attach as the environment asks. lifecycle/site/sitecustomize.py calls this."""
    if (request := current_request()) is not None:
        ProcessProbe(request)
        patch(sys, "excepthook", _print_ours_briefly)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def probed_script(request: Request) -> Iterator[None]:
    """Probe this process, and the processes that it starts, until the block ends."""
    folder = join_run(request.keys["run_dir"])
    request = replace(request, runs=str(folder.root.parent), name=folder.root.name)
    with _environment(request.variables()), ProcessProbe(request, folder):
        yield
