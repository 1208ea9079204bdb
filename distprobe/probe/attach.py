"""`attach` and the `Probe` that it returns."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import nn
from typing_extensions import Unpack

from distprobe.format.attach_config import AttachKeys
from distprobe.format.attempts import read_attempts, read_ranks
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder
from distprobe.format.msprobe import check_dump_path
from distprobe.probe.collectors.scopes import check_scope
from distprobe.probe.discovery.successors import Successors
from distprobe.probe.discovery.watch import Discovery
from distprobe.probe.journal import Journal
from distprobe.probe.launch import current_launch, is_loader_worker, restart_count
from distprobe.probe.link import TrainerLink
from distprobe.probe.model.inspection import inspect_model
from distprobe.probe.model.matching import list_names, require_matches
from distprobe.probe.model.optimizers import innermost
from distprobe.probe.model.surroundings import ModuleRegistry
from distprobe.probe.model.wrappers import unwrap
from distprobe.probe.output.closing import merge_if_last
from distprobe.probe.output.exiting import at_exit
from distprobe.probe.output.held import HeldOutput
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.rendezvous import join_run
from distprobe.probe.session import Session
from distprobe.probe.settings import Settings, parse_settings
from distprobe.probe.setup.history import History
from distprobe.probe.trainers import ADAPTERS
from distprobe.probe.trainers.plain import PlainTorch

# The probes of this process that have not been closed, oldest first.
_open: list["Probe"] = []


class Probe:
    """A rank's hooks and its writer. `attach` makes one."""

    def __init__(
        self, settings: Settings, models: dict[str, nn.Module] | None, optimizers: list[Any]
    ) -> None:
        self._settings = settings
        self._folder = join_run(settings.run_dir)
        self._hook(models, optimizers)

    def _hook(self, models: dict[str, nn.Module] | None, optimizers: list[Any]) -> None:
        self._pid = os.getpid()
        self._closed = False
        self._discovers = models is None
        # On one rank, a given model's wrappers say nothing about its layout.
        self._registry = ModuleRegistry(scan=self._discovers or current_launch().world_size > 1)
        self._discovery = None
        if self._discovers:
            self._discovery = Discovery(
                self._session, self._registry, self._may_start, self._parsed
            )
        finder = self._discovery or Successors(
            self._session, self._registry, is_newest=lambda: _open[-1] is self
        )
        self._link = TrainerLink(finder)
        self._adapters = [adapter(self._link, rank) for rank, adapter in enumerate(ADAPTERS)]
        self._history = History(self._link.guarded)
        _open.append(self)
        self._forget_exit = at_exit(self._close)
        try:
            for optimizer in optimizers:
                self._session().catalog.add_optimizer(optimizer)
            if models is not None:
                self._session().catalog.add_models(models)
        except BaseException as error:
            self._close(error, quiet=True)
            raise

    def _may_start(self) -> bool:
        """Whether this process may join the run. A forked child inherits the hooks, and may not."""
        return os.getpid() == self._pid and not is_loader_worker()

    def _is_active(self) -> bool:
        return not self._closed and (self._link.session is not None or self._may_start())

    def _parsed(self) -> Settings:
        return self._settings

    def _run_so_far(self) -> RunFolder | None:
        """The run that this process would join, if it exists."""
        return self._folder

    def _inference_to_write(self, error: BaseException | None) -> HeldOutput | None:
        """An evaluation that follows a training job must not pass for a restart of it."""
        if self._discovery is None or (held := self._discovery.inference.held) is None:
            return None
        if self._link.session is not None or isinstance(error, ConfigError):
            return None
        if (folder := self._run_so_far()) is not None:
            ranks = (r for each in read_attempts(folder) for r in read_ranks(folder, each.attempt))
            if any(rank.first_step is not None and not rank.inference for rank in ranks):
                self._discovery.inference.excuse = ", and the run holds a training job already"
                return None
        return held

    def _open_output(self) -> RankOutput:
        return RankOutput(self._folder, self._settings)

    def _owes_attempt(self, error: BaseException | None, silence: str | None) -> bool:
        """Whether a probe that closes with no model found still records how its job ended."""
        return True

    def _session(self) -> Session:
        # A script learns its rank only once it runs, so the attempt is joined on first use.
        if (session := self._link.session) is None:
            output = self._open_output()
            session = Session(self._settings, output, self._registry, self._discovers)
            session.setup.history = self._history
            self._journal = Journal(session)
            if seconds := self._settings.keys.stall_seconds:
                session.progress.watch_for_stalls(seconds)
            self._link.started(session)
            if not self._closed:
                self._adapters.append(PlainTorch(self._link, len(ADAPTERS)))
        return session

    def _is_replaced_by(self, settings: Settings, models: dict[str, nn.Module] | None) -> bool:
        """Whether the job has dropped all its models, or is making the same call once more."""
        if self._discovers:
            return models is None and settings == self._settings
        if (session := self._link.session) is None:
            return False
        alive = {k: m.inner for k, m in session.catalog.models.items() if not m.is_gone}
        given = {key: unwrap(module) for key, module in (models or {}).items()}
        return not alive or (alive == given and settings == self._settings)

    @property
    def run_dir(self) -> Path:
        """The run's folder."""
        return self._folder.root

    @property
    def attempt(self) -> int:
        """Which attempt of the run this is, from 0."""
        return self._session().output.record.attempt

    def log(self, name: str, value: Any) -> None:
        """Record a tensor or number under the current step, whatever the selection.

        After `optimizer.step()` that is still the step that it ended, unless `name` was logged
        before that update as well: then the loop has come round, and the next step has begun.
        """
        if self._is_active():
            self._session().errors.guarded(f"log {name!r}", self._journal.log)(str(name), value)

    def checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Record the weights that were just saved to `path`. Call it on every rank."""
        if self._is_active():
            errors, saves = self._session().errors, self._link.saves
            assert saves is not None
            errors.guarded("record a checkpoint", saves.checkpoint)(path)

    def scope(
        self, module: nn.Module, name: str, tensors: bool = False
    ) -> AbstractContextManager[None]:
        """Within the block, record `module`'s inputs, outputs and their gradients under `name`.

        The backward may come after the block. With `tensors`, the whole tensors are saved too.
        """
        check_scope(module, name, tensors)
        if not self._is_active():
            return nullcontext()
        return self._session().scopes.open(module, name, tensors)

    def step(self) -> None:
        """End the current step, in a job that has no optimizer."""
        if self._is_active():
            session = self._session()
            session.errors.guarded("end a step", session.end_by_hand)()

    def close(self) -> None:
        """Remove every hook, write what is left, and merge if this rank is the last."""
        self._close()

    def _close(self, error: BaseException | None = None, quiet: bool = False) -> None:
        """Close, recording that the job failed with `error` if there is one."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        self._forget_exit()
        _open.remove(self)
        self._registry.close()
        self._history.close()
        for adapter in self._adapters:
            adapter.close()
        silence = None
        if self._discovery is not None:
            self._discovery.close()
            if (inference := self._inference_to_write(error)) is not None:
                inference.hand_over(self._session().output)
            else:
                silence = self._discovery.explain_silence()
        if self._link.session is None and not self._owes_attempt(error, silence):
            return
        session, status = self._session(), "finished" if error is None else "failed"
        quiet = quiet or isinstance(error, ConfigError)
        try:
            session.progress.stop_watching(error)
            session.close(warn=status == "finished")
            if silence and status == "finished":
                session.errors.warn("silence", silence)
        finally:
            answered = session.output.close(status, error)
        session.errors.raise_deferred()
        if answered and not (quiet or silence or self._settings.keys.list_names):
            # A script's standard output is its own.
            merge = session.errors.guarded("merge", merge_if_last)
            merge(session.output, self._settings, 2 if self._discovers else 1)

    def __enter__(self) -> "Probe":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        fine = isinstance(error, SystemExit) and not error.code
        self._close(None if fine else error)


def _named_models(model: Any) -> dict[str, nn.Module] | None:
    if model is None or isinstance(model, nn.Module):
        return None if model is None else {"": model}
    if isinstance(model, Mapping) and model:
        if all(isinstance(module, nn.Module) for module in model.values()):
            return {str(key): module for key, module in model.items()}
    raise ConfigError(
        f"model is a {type(model).__name__}; attach takes a torch.nn.Module or a dict of them"
    )


def _optimizer_list(optimizer: Any) -> list[Any]:
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [innermost(member) for member in given if member is not None]
    for member in optimizers:
        is_megatron_chain = hasattr(member, "chained_optimizers")
        if not (isinstance(member, torch.optim.Optimizer) or is_megatron_chain):
            raise ConfigError(
                f"optimizer is a {type(member).__name__}; attach takes a torch.optim.Optimizer or "
                "a list of them. With any other, leave it out and call probe.step()"
            )
    return optimizers


def check_msprobe_dump(settings: Settings) -> None:
    """Refuse a `dump_path` that holds another job's files."""
    # A job that restarts with no run_dir goes back to a run that has no name yet.
    if settings.msprobe and not (restart_count() or settings.keys.list_names):
        check_dump_path(settings.msprobe.dump_path, settings.run_dir)


def attach(
    model: nn.Module | Mapping[str, nn.Module] | None = None,
    optimizer: Any = None,
    probes: Any = None,
    **keys: Unpack[AttachKeys],
) -> Probe:
    """Hook `model` on this rank, and return the `Probe` that writes its rows.

    `model` may be a dict of models, whose keys prefix the names, and `optimizer` a list. With no
    model, both are found as the job uses them. `probes` is a name, a list of names, or a mapping
    from names to their own `steps`, `ranks`, `include`, `exclude` and options. The default is
    `grads` and `activations`.

    The other keys are `run_dir`, `steps`, `ranks`, `include`, `exclude`, `start_step`,
    `histogram`, `sketch`, `bounds`, `merge`, `list_names`, `msprobe_config`, `on_error`,
    `tensors_budget`, `device_budget`, `disk_budget`, `flight`, `flight_after`, `flight_spike`,
    `stop_on_nan`, `stall_seconds`, `log_backward` and `config`, and for trainers that shard by hand
    `dp_group`, `tp_group`, `shard_dims` and `first_rank`. A wrong one raises `ConfigError`, before
    anything is hooked or written.
    """
    settings = parse_settings(probes=probes, **keys)
    check_msprobe_dump(settings)
    models, optimizers = _named_models(model), _optimizer_list(optimizer)
    if models is not None:
        launch = current_launch()
        seen = [
            inspect_model(k, module, None, settings.declared, launch)
            for k, module in models.items()
        ]
        if all(one.topology.whole_model for one in seen):
            require_matches(settings.selections, seen)
        if settings.keys.list_names:
            list_names(settings.selections, seen, launch.rank)
    # A notebook's cell that runs again, or the next trial of a sweep, ends the earlier probe.
    for earlier in [probe for probe in _open if probe._is_replaced_by(settings, models)]:
        earlier.close()
    return Probe(settings, models, optimizers)


def check_keys(probes: Any, keys: Mapping[str, Any]) -> None:
    """Refuse wrong arguments for a later `attach`, before the job knows how many ranks it has."""
    parse_settings(probes, **{**keys, "ranks": "all"})
