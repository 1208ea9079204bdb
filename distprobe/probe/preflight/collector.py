"""Keeps a selected step's first call of each trained model, and checks it before the update."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, Wanted, outputs
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.surroundings import has_weights
from distprobe.probe.model.wrappers import called_children
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.preflight.checks import Experiments, Result
from distprobe.probe.preflight.evaluation import dropout_in_eval
from distprobe.probe.preflight.roles import find_causal, main_input
from distprobe.probe.preflight.sandbox import Sandbox
from distprobe.probe.preflight.targets import Target, targets_under
from distprobe.probe.rerun.float64 import CannotCheck
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.update import Update

KIND = "preflight"
# How many children are checked, in a job that calls them and not the model itself.
_MAX_PARTS = 4


def _whole_call(args: Any, kwargs: Any) -> Any:
    return args, kwargs


def _note_use(sandbox: Sandbox, gradient: Tensor | None) -> None:
    if gradient is not None:
        with quietly():
            sandbox.used = gradient.any(2)


class Preflight(Collector):
    """The reruns wait for the update: the loss has then shown the targets and freed its graph."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hooks = HookSet()
        # For each model's key, the calls that were kept, or the reason why one could not be.
        self._calls: dict[str, dict[str, Sandbox | str]] = {}
        self._targets: list[Target] | None = None
        # The kept calls that have yet to return.
        self._open: dict[tuple[str, str], Sandbox] = {}
        self._checked = False

    def prepare(self, kinds: frozenset[str]) -> None:
        hooks: Wanted = {}
        for key, model in self.context.catalog.models.items():
            if KIND in kinds and (root := model.root) is not None:
                parts = [(n, m) for n, m in called_children(key, root) if any(m.children())]
                for name, module in [(key, root), *parts[: 4 * _MAX_PARTS]]:
                    saw = self.context.errors.guarded("keep a call", partial(self._saw, key, name))
                    hooks[module, name] = partial(
                        ModuleHook, module, saw, _whole_call, before=True, eager_only=True
                    )
                    left = self.context.errors.guarded(
                        "keep a call", partial(self._left, key, name)
                    )
                    hooks[module, (name, "exit")] = partial(
                        ModuleHook, module, left, outputs, eager_only=True
                    )
        # Taking a hook away from compiled code would make it compile again.
        if hooks or not torch_private.has_compiled():
            self._hooks.renew(hooks)

    def _saw(self, key: str, name: str, call: Call, given: Callable[[], Any]) -> None:
        context = self.context
        if not (call.grad_enabled and context.in_step(key, call) and KIND in context.clock.kinds):
            return
        if self._targets is not None or self._checked or torch_private.is_transformed():
            return
        calls, model = self._calls.setdefault(key, {}), context.catalog.models[key]
        if key in calls or name in calls or len(calls) >= _MAX_PARTS:
            return
        module: nn.Module | None = model.root if name == key else model.modules.get(name)
        if module is None or not has_weights(module):
            return
        try:
            if model.units or model.stage is not None:
                kind = "sharded by FSDP" if model.units else "a stage of a pipeline"
                raise CannotCheck(f"it is {kind}, so a rerun would need the other ranks")
            with quietly():
                calls[name] = self._open[key, name] = Sandbox(name, module, *given())
        except CannotCheck as reason:
            calls[name] = str(reason)

    def _left(self, key: str, name: str, call: Call, found: Callable[[], Found]) -> None:
        if (sandbox := self._open.pop((key, name), None)) is None:
            return
        for _, output in found()[:1]:
            if type(output) is Tensor and output.dim() == 3 and output.requires_grad:
                output.register_hook(
                    self.context.errors.guarded("keep a call", partial(_note_use, sandbox))
                )

    def backward(self, loss: Tensor) -> None:
        if self._calls and self._targets is None:
            with quietly():
                self._targets = targets_under(loss)

    def before_update(self, update: Update) -> None:
        catalog = self.context.catalog
        if KIND not in self.context.clock.kinds or self._checked:
            return
        self._checked = True
        for key in sorted(catalog.trained - catalog.resting or catalog.models):
            unseen = "no call of it was seen outside compiled code"
            for name, call in (self._calls.pop(key, None) or {key: unseen}).items():
                with quietly():
                    self._check(catalog.models[key], name or "model", call)
        self._calls.clear()

    def _checks(self, call: Sandbox) -> list[tuple[str, Callable[[], Iterator[Result]]]]:
        targets = self._targets or ()
        causal, main = find_causal(call.inputs, targets), main_input(call.inputs)
        if (slot := causal.slot if causal else main) is None:
            raise CannotCheck("no input of it has a dimension of samples and another")
        checks = Experiments(call, slot, causal).checks()
        # With a target for each position, the labels say which positions count.
        n_positions = call.inputs[slot].shape[:2].numel()
        if any(target.values.numel() % n_positions == 0 for target in targets):
            del checks["pooling"]
        checks["evaluation"] = partial(dropout_in_eval, call)
        found = list(checks.items())
        if causal and causal.axis == 1 and main not in (None, slot):
            # An encoder's input has padding of its own.
            found.append(("padding", Experiments(call, str(main), None).checks()["padding"]))
        return found

    def _check(self, model: Model, name: str, call: Sandbox | str) -> None:
        try:
            if isinstance(call, str):
                raise CannotCheck(call)
            checks = self._checks(call)
        except CannotCheck as reason:
            self._row(model, name, "all", None, {"skipped": str(reason)})
            self.context.errors.warn(f"preflight {name}", f"preflight skips {name}: {reason}")
            return
        for check, run in checks:
            try:
                for result in run():
                    self._result(model, result)
            except CannotCheck as reason:
                self._row(model, name, check, None, {"skipped": str(reason)})

    def _result(self, model: Model, result: Result) -> None:
        slot = f"inputs.{result.facts['input']}" if result.check == "inputs" else result.check
        facts = {"change": result.change, **result.facts}
        self._row(model, result.at.module, slot, result.at.module_type, facts)

    def _row(
        self, model: Model, name: str, slot: str, kind: str | None, facts: dict[str, Any]
    ) -> None:
        like, extra = torch.empty(0, device="meta"), {"detail": json.dumps(facts)}
        item = Item(name, None, model.topology.local, slot, kind, like=like, extra=extra)
        self.context.rows.record(KIND, [item])

    def end(self) -> None:
        self._calls.clear()
        self._open.clear()
        self._targets, self._checked = None, False

    def close(self) -> None:
        self.end()
        self._hooks.renew({})
