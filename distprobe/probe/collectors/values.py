"""`params` and `buffers`, as the step's forward uses them."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import HookSet, ModuleHook, Wanted
from distprobe.probe.model import quantized
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import item_of
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.update import Update

# Four-bit codes take eight times their size as float32.
_DECODED = 8


class Values(Collector):
    """Reads the weights as a step starts.

    A job's own pre-hook may gather a module's weights from the ranks that updated them. So the
    replicas under such a hook are read once that module has run.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hooks = HookSet()
        # The name of the module that each such weight waits for, and the weights that wait now.
        self._gathered_by: dict[Weight, str] = {}
        self._waiting: dict[str, list[Weight]] = {}

    def plan(self) -> None:
        context = self.context
        self._gathered_by = {}
        hooks: Wanted = {}
        for weight in context.catalog.weights("param"):
            if weight.fsdp is not None or weight.current or (weight.layout.n_replicas or 1) == 1:
                continue
            modules, name = context.catalog.models[weight.model].modules, weight.name
            while name := name.rpartition(".")[0]:
                if (module := modules.get(name)) is not None and torch_private.is_prehooked(module):
                    self._gathered_by[weight] = name
                    listener = context.errors.guarded("capture values", partial(self._ran, name))
                    hooks[module, name] = partial(
                        ModuleHook, module, listener, prepend=True, eager_only=True
                    )
                    break
        self._hooks.renew(hooks)

    def join(self, model: Model) -> None:
        for kind in ("param", "buffer"):
            now: list[Weight] = []
            for weight in self.context.weights(kind):
                if weight.model == model.key:
                    name = self._gathered_by.get(weight)
                    (self._waiting.setdefault(name, []) if name else now).append(weight)
            self._record(kind, now)

    def _ran(self, name: str, *_: Any) -> None:
        if name in self._waiting:
            self._record("param", self._waiting.pop(name))

    def before_update(self, update: Update) -> None:
        self.end()

    def end(self) -> None:
        """Read the weights of the modules that did not run."""
        for name in list(self._waiting):
            self._ran(name)

    def close(self) -> None:
        self._hooks.renew({})

    def _record(self, kind: str, weights: Iterable[Weight]) -> None:
        items = []
        for weight in weights:
            if (stored := weight.value()) is None:
                continue
            if not quantized.is_quantized(weight, stored[0]):
                items.append(item_of(weight, stored))
                continue
            if not self.context.rows.device_budget.allows(
                stored[0], _DECODED * stored[0].nbytes, "large quantised weights are not read"
            ):
                continue
            with quietly():
                values, slot = quantized.decode(weight, stored)
            # Recorded at once, so that there is never a decoded copy of the whole model.
            items.append(item_of(weight, values, slot))
            self.context.rows.record(kind, items)
            items = []
        self.context.rows.record(kind, items)
