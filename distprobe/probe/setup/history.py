"""What a job does before its first step: it builds loaders and schedulers, and loads weights."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from distprobe.probe import torch_private
from distprobe.probe.patching import patch, patch_on_import
from distprobe.probe.setup.loaders import LoaderTally

Guard = Callable[[str, Callable[..., Any]], Callable[..., Any]]
_NEXT = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
_LOAD_REPORT = "transformers.modeling_utils:log_state_dict_report"

_SAMPLED, _VALUES = 8, 64


@dataclass
class Past:
    """What has been done to the tensors of one module. Names are relative to that module."""

    # For each buffer that `to_empty` made, what `write_mark` said of it then.
    emptied: dict[str, Any] | None = None
    # The keys that no load has had, and those of the last load that fitted nothing.
    missing: set[str] | None = None
    unexpected: list[str] = field(default_factory=list)
    # The groups of names that shared one parameter before the first such call.
    tied: list[list[str]] | None = None
    # The shape and a few values of some of the matrices that the last load filled.
    samples: dict[str, tuple[torch.Size, Tensor]] = field(default_factory=dict)


def sample_of(parameter: Any) -> Tensor | None:
    """A few of a matrix's values, if it is a plain one that lies whole on this rank."""
    if not torch_private.is_plain(parameter) or not parameter.is_floating_point():
        return None
    if parameter.ndim < 2 or not parameter.numel() or not parameter.untyped_storage().size():
        return None
    return parameter.detach()[0].flatten()[:_VALUES].to(torch.float32, copy=True)


def _tied(module: nn.Module) -> list[list[str]]:
    names = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]


class History:
    """Watches from the moment that a probe is attached, which may be long before it has a session.

    It keeps nothing of the job alive.
    """

    def __init__(self, guarded: Guard) -> None:
        self.modules: weakref.WeakKeyDictionary[nn.Module, Past] = weakref.WeakKeyDictionary()
        self.schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        # The loader that gave the latest batch, until a backward pass has been told of it.
        self.latest: LoaderTally | None = None
        # Whether a step has begun. From then on the weights are meant to leave what was loaded.
        self.training = False
        # How often the job has clipped gradients by their norm.
        self.clips = 0
        self._loaders: weakref.WeakKeyDictionary[Any, LoaderTally] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, LoaderTally] = weakref.WeakKeyDictionary()
        self._call = guarded("follow the job's set-up", lambda act, *args: act(*args))
        self._installed = ExitStack()
        for owner, name, around in (
            (nn.Module, "to_empty", self._to_empty),
            (nn.Module, "load_state_dict", self._load),
            (LRScheduler, "__init__", self._scheduler),
            (DataLoader, "__iter__", self._iterate),
            (nn.utils, "clip_grad_norm_", self._clip),
        ):
            self._installed.callback(patch(owner, name, around))
        for target, around in ((_NEXT, self._next), (_LOAD_REPORT, self._report)):
            self._installed.callback(patch_on_import(target, around, lambda _: None))

    def close(self) -> None:
        self._installed.close()

    # Weights

    def _past(self, module: nn.Module) -> Past:
        past = self.modules.setdefault(module, Past())
        if past.tied is None:
            past.tied = _tied(module)
        return past

    def _to_empty(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._call(self._past, module)
        result = original(module, *args, **kwargs)
        self._call(self._emptied, module, kwargs.get("recurse", True))
        return result

    def _emptied(self, module: nn.Module, recurse: bool) -> None:
        buffers = module.named_buffers(recurse=recurse)
        plain = ((name, buffer) for name, buffer in buffers if torch_private.is_plain(buffer))
        self._past(module).emptied = {name: torch_private.write_mark(b) for name, b in plain}

    def _load(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._call(self._past, module)
        result = original(module, *args, **kwargs)
        self._call(self._loaded, module, result)
        return result

    def _report(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "model" in kwargs:
            self._call(self._loaded, kwargs["model"], kwargs.get("loading_info", kwargs))
        return original(*args, **kwargs)

    def _loaded(self, module: nn.Module, result: Any) -> None:
        missing, unexpected = (
            result.get(key, ()) if isinstance(result, Mapping) else getattr(result, key)
            for key in ("missing_keys", "unexpected_keys")
        )
        past = self._past(module)
        past.missing = set(missing) if past.missing is None else past.missing & set(missing)
        past.unexpected = sorted(unexpected) or past.unexpected
        if not self.training:
            left_out = set(missing)
            filled = [
                (n, p) for n, p in module.named_parameters() if p.ndim > 1 and n not in left_out
            ]
            # A part that is loaded again has been overwritten on purpose.
            parts = set(module.modules())
            for other, earlier in list(self.modules.items()):
                if other in parts or any(part is module for part in other.modules()):
                    earlier.samples = {}
            for name, parameter in filled[:: len(filled) // _SAMPLED + 1]:
                if (values := sample_of(parameter)) is not None:
                    past.samples[name] = parameter.shape, values

    # Schedulers, clipping and loaders

    def _scheduler(self, original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self._call(self.schedulers.add, scheduler)

    def _clip(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.clips += 1
        return original(*args, **kwargs)

    def _iterate(self, original: Any, loader: Any, /) -> Any:
        iterator = original(loader)
        self._call(self._epoch_begins, loader, iterator)
        return iterator

    def _epoch_begins(self, loader: Any, iterator: Any) -> None:
        if (tally := self._loaders.get(loader)) is None:
            tally = self._loaders[loader] = LoaderTally(loader)
        self._iterators[iterator] = tally
        tally.epoch_begins(loader)

    def _next(self, original: Any, iterator: Any, /) -> Any:
        if (tally := self._iterators.get(iterator)) is None:
            return original(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            tally.finished += 1
            raise
        self.latest = tally
        self._call(tally.gave, batch)
        return batch
