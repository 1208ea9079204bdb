"""Notices saves: torch.save, safetensors, DCP, and the libraries that save through them.

Scripts bind `torch.save` and `save_file` to names of their own, and send them to other processes,
so the functions that those call are watched in their place.
"""

import io
import os
import shutil
import threading
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from distprobe.probe.patching import patch
from distprobe.probe.step.events import SaveEvents, TrainerEvents
from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching

_DCP = "torch.distributed.checkpoint"
_DEEPSPEED = "deepspeed.runtime.engine:DeepSpeedEngine"
_ACCELERATOR = "accelerate.accelerator:Accelerator"


@dataclass
class _Parts:
    """What has been written within one call of a library's save function."""

    paths: list[Path] = field(default_factory=list)
    handed: list[Any] = field(default_factory=list)


class _Calls(threading.local):
    """What one thread is in the middle of."""

    parts: _Parts | None = None
    # What the first of two watched functions has learnt for the second.
    path: Path | None = None
    handed: list[Any] | None = None
    reads_state = False
    moves = False


def _local_path(target: Any) -> Path | None:
    """The path of a file name or of an open file. None for a buffer, or for a file's middle."""
    if not isinstance(target, str | bytes | os.PathLike):
        # NamedTemporaryFile wraps the file.
        file = getattr(target, "file", target)
        if not isinstance(file, io.BufferedWriter | io.BufferedRandom | io.FileIO):
            return None
        if file.closed or not file.seekable() or file.tell():
            return None
        # An open file's own name may be a number, or its folder's.
        link = Path(f"/proc/self/fd/{file.fileno()}")
        target = link.readlink() if link.is_symlink() else getattr(target, "name", None)
        if not isinstance(target, str | bytes | os.PathLike):
            return None
    name = os.fsdecode(target)
    # DCP writes each tensor with torch.save, on threads of its own.
    return None if "://" in name or name.endswith(".distcp") else Path(name).absolute()


def _dcp_path(writer: Any, checkpoint_id: Any = None) -> Path | None:
    return _local_path(checkpoint_id or getattr(writer, "path", None))


class Saving(Adapter):
    name = "saves"

    def __init__(self, events: TrainerEvents, rank: int) -> None:
        self._calls = _Calls()
        self._follows_renames = False
        # The folders that DCP's own thread is about to write.
        self._asynchronous: set[Path] = set()
        super().__init__(events, rank)

    def watchers(self) -> Mapping[Target, Watcher]:
        lightning = (
            f"{package}.trainer.trainer:Trainer.save_checkpoint"
            for package in ("lightning.pytorch", "pytorch_lightning")
        )
        executors = (
            f"{_DCP}._async_{kind.lower()}_executor:_{kind}BasedAsyncCheckpointExecutor.execute_save"
            for kind in ("Thread", "Process")
        )
        ray_storage = (
            f"ray.train.{package}.storage:StorageContext.persist_current_checkpoint"
            for package in ("v2._internal.execution", "_internal")
        )
        return {
            (nn.Module, "state_dict"): self._state_dict,
            (nn.Module, "__getstate__"): self._module_copied,
            "torch.serialization:_open_zipfile_writer": self._open_archive,
            "torch.serialization:_save": self._write_archive,
            "torch.serialization:_legacy_save": self._write,
            "safetensors.torch:_flatten_as_ptr|_flatten": self._flatten,
            "safetensors.torch:serialize_file": self._serialize,
            f"{_DCP}.state_dict_saver:_stateful_to_state_dict": self._dcp_state,
            f"{_DCP}.state_dict_saver:_save_state_dict": self._dcp_save,
            **dict.fromkeys(executors, self._dcp_async_save),
            "transformers.modeling_utils:PreTrainedModel.save_pretrained": self._save_pretrained,
            "peft.peft_model:PeftModel.save_pretrained": self._save_pretrained,
            "transformers.trainer:Trainer.save_model": self._trainer_save_model,
            f"{_ACCELERATOR}.save_model": self._accelerate_save_model,
            f"{_ACCELERATOR}.save_state": self._accelerate_save_state,
            f"{_DEEPSPEED}.save_checkpoint": self._deepspeed_checkpoint,
            f"{_DEEPSPEED}.save_16bit_model": self._deepspeed_16bit,
            "transformers.trainer:Trainer._save_checkpoint": self._reported_elsewhere,
            **dict.fromkeys(lightning, self._reported_elsewhere),
            **dict.fromkeys(ray_storage, self._ray_persist),
        }

    @property
    def _saves(self) -> SaveEvents | None:
        saves = self.events.saves
        return saves if saves is not None and saves.active else None

    # Copies of the weights that may be saved later

    def _state_dict(self, module: nn.Module, /, *_: Any, **__: Any) -> Watching:
        calls = self._calls
        if calls.reads_state or (saves := self._saves) is None:
            return
        saves.state_read(module, may_be_kept=calls.parts is None)
        calls.reads_state = True
        try:
            yield
        finally:
            calls.reads_state = False

    def _module_copied(self, module: nn.Module, /) -> Watching:
        if self._calls.parts is None and (saves := self._saves):
            saves.copied(module)
        yield

    # Single files, and DCP

    def _collect(self) -> Generator[None, Any, tuple[_Parts | None, Any]]:
        """Make all that the call writes one save. Returns its parts and the call's result.

        The parts are None if the call is itself a part of a save.
        """
        if self._calls.parts is not None or self._saves is None:
            return None, (yield)
        parts = self._calls.parts = _Parts()
        try:
            return parts, (yield)
        finally:
            self._calls.parts = None

    def _wrote(self, path: Path, handed: list[Any]) -> None:
        if (parts := self._calls.parts) is not None:
            parts.paths.append(path)
            parts.handed += handed
        elif handed and (saves := self._saves) and (path.is_file() or path.is_dir()):
            if saves.written(path, handed):
                self._follow_renames()

    def _save_to(self, path: Path | None, handed: Callable[[SaveEvents], list[Any]]) -> Watching:
        if path is not None and (saves := self._saves):
            tensors = handed(saves)
            yield from self._collect()
            self._wrote(path, tensors)

    def _open_archive(self, name_or_buffer: Any, *_: Any, **__: Any) -> Watching:
        self._calls.path = None
        self._calls.path = _local_path(name_or_buffer) if self._saves else None
        yield

    def _write_archive(self, obj: Any, *_: Any, **__: Any) -> Watching:
        path, self._calls.path = self._calls.path, None
        yield from self._save_to(path, lambda saves: saves.look_at(obj))

    def _write(self, obj: Any, f: Any, *_: Any, **__: Any) -> Watching:
        path = _local_path(f) if self._saves else None
        yield from self._save_to(path, lambda saves: saves.look_at(obj))

    def _note(self, state: Any) -> None:
        self._calls.handed = None
        if saves := self._saves:
            self._calls.handed = saves.look_at(state)

    def _take_noted(self) -> list[Any]:
        handed, self._calls.handed = self._calls.handed, None
        return handed or []

    def _flatten(self, tensors: Any, *_: Any, **__: Any) -> Watching:
        self._note(tensors)
        yield

    def _serialize(self, tensor_dict: Any, filename: Any, *_: Any, **__: Any) -> Watching:
        handed = self._take_noted()
        yield from self._save_to(_local_path(filename), lambda _: handed)

    def _dcp_state(self, *_: Any, **__: Any) -> Watching:
        self._note((yield))

    def _dcp_save(self, state_dict: Any, storage_writer: Any, *_: Any, **__: Any) -> Watching:
        path = _dcp_path(storage_writer)
        if path not in self._asynchronous:
            yield from self._save_to(path, lambda saves: saves.look_at(state_dict))

    def _dcp_async_save(
        self, *_: Any, storage_writer: Any = None, checkpoint_id: Any = None, **__: Any
    ) -> Watching:
        """The weights are read now, on the job's thread, and the files come later."""
        handed, path = self._take_noted(), _dcp_path(storage_writer, checkpoint_id)
        if path is None or not handed or (saves := self._saves) is None:
            return
        saves.began(path)
        if (parts := self._calls.parts) is not None:
            parts.paths.append(path)
            parts.handed += handed
        elif saves.written(path, handed):
            self._follow_renames()

        def done(future: Future[Any]) -> None:
            self._asynchronous.discard(path)
            if not future.cancelled() and future.exception() is None:
                saves.finished(path)

        self._asynchronous.add(path)
        future = yield
        future.add_done_callback(self.events.guarded("follow an asynchronous save", done))

    # Libraries that write several files. A rank that writes none still records its shards.

    def _report(self, parts: _Parts | None, folder: Any, *models: Any, whole: bool = False) -> None:
        """`whole` says that nothing else lies in `folder`."""
        if parts is None or (path := _local_path(folder)) is None or not (saves := self._saves):
            return
        inside = (part for part in parts.paths if part.is_relative_to(path))
        files = None if whole else [str(part.relative_to(path)) for part in inside]
        if saves.written(path, parts.handed, models, files):
            self._follow_renames()

    def _save_pretrained(self, model: Any, save_directory: Any, *_: Any, **__: Any) -> Watching:
        parts, _result = yield from self._collect()
        self._report(parts, save_directory, model)

    def _trainer_save_model(
        self, trainer: Any, output_dir: Any = None, *_: Any, **__: Any
    ) -> Watching:
        parts, _result = yield from self._collect()
        self._report(parts, output_dir or trainer.args.output_dir, trainer.model)

    def _accelerate_save_model(
        self, accelerator: Any, model: Any, save_directory: Any, *_: Any, **__: Any
    ) -> Watching:
        parts, _result = yield from self._collect()
        self._report(parts, save_directory, model)

    def _accelerate_save_state(self, accelerator: Any, *_: Any, **__: Any) -> Watching:
        parts, folder = yield from self._collect()
        self._report(parts, folder, *accelerator._models)

    def _deepspeed_checkpoint(
        self, engine: Any, save_dir: Any, tag: Any = None, *_: Any, **__: Any
    ) -> Watching:
        parts, _result = yield from self._collect()
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        self._report(parts, os.path.join(save_dir, name), engine.module, whole=True)  # noqa: PTH118

    def _deepspeed_16bit(
        self,
        engine: Any,
        save_dir: Any,
        save_filename: str = "pytorch_model.bin",
        *_: Any,
        **__: Any,
    ) -> Watching:
        parts, saved = yield from self._collect()
        if saved:
            self._report(parts, Path(save_dir, save_filename), engine.module, whole=True)

    def _reported_elsewhere(self, *_: Any, **__: Any) -> Watching:
        """The trainer's own adapter reports this checkpoint."""
        parts, _result = yield from self._collect()
        if parts is not None:
            self._follow_renames()

    # Renames, which are watched only from the first save on

    def _follow_renames(self) -> None:
        if not self._follows_renames:
            self._follows_renames = True
            for owner, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
                self.installed.callback(patch(owner, name, self._around(self._rename)))

    def _rename(self, src: Any, dst: Any, *_: Any, **options: Any) -> Watching:
        calls = self._calls
        if calls.moves or options.get("src_dir_fd") or options.get("dst_dir_fd"):
            return
        calls.moves = True
        try:
            # shutil.move may put the source inside `dst`, and returns where it is now.
            target = (yield) or dst
        finally:
            calls.moves = False
        if saves := self._saves:
            saves.moved(Path(os.fsdecode(src)), Path(os.fsdecode(target)))

    def _ray_persist(self, storage: Any, checkpoint: Any, *_: Any, **__: Any) -> Watching:
        """Ray Train copies a worker's temporary folder into one that all the workers fill."""
        kept = yield
        local = checkpoint.filesystem.type_name == kept.filesystem.type_name == "local"
        if local and (saves := self._saves):
            source = Path(checkpoint.path).absolute()
            for path in (*source.iterdir(), source):
                saves.moved(path, Path(kept.path, path.relative_to(source)))
