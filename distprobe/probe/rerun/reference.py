"""The `reference` probe: reruns modules and the optimizer in float64, and records the error."""

import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.format.wording import some
from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Call, HookSet, Wanted, autocast_dtype
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import Layout, is_dtensor
from distprobe.probe.model.optimizers import held_by
from distprobe.probe.model.wrappers import module_type, unwrap
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.rerun.call import CallRecorder, Replay, output_slots, random_state
from distprobe.probe.rerun.copies import COMPILED, is_ordinary
from distprobe.probe.rerun.float64 import CannotCheck
from distprobe.probe.rerun.graph import CallGradients
from distprobe.probe.rerun.hooks import OrderedHook
from distprobe.probe.rerun.optimizer import PendingStep, prepare_step, stepping
from distprobe.probe.rerun.tolerance import Verdict, judge, rerunning
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.update import Update

KIND = "reference"
# Appended to the slot of a result that the job's own hook or patch may have changed.
HOOKED = " (hooked)"


@dataclass(frozen=True)
class _Subject:
    """What rows are about: a module, or a parameter and its optimizer."""

    name: str
    type: str
    layout: Layout


@dataclass(eq=False)
class _OpenCall:
    """A module call that has begun and not ended."""

    module: nn.Module
    subject: _Subject
    # The exception that was being handled as it began.
    handling: BaseException | None
    recorder: CallRecorder | None = None
    # The parent module's call, and the function that records this call's output in it.
    parent: "tuple[_OpenCall, Callable[[Any], None]] | None" = None
    # The checked results and the random state after forward, for checking the job's hooks.
    verdicts: list[Verdict] = field(default_factory=list)
    random_state: Any = None


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_OpenCall] = []


def _compiled(model: Model) -> set[nn.Module]:
    """The modules that run as compiled code."""
    tops = [] if (root := model.root) is None else [root, *root.modules()]
    tops = [
        m for m in tops if isinstance(m, torch.jit.ScriptModule) or torch_private.is_compiled(m)
    ]
    return {module for top in tops for module in top.modules()}


class Reference(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._edges = HookSet()
        # For a module and a tag, the function that hooks the module.
        self._wanted: dict[tuple[weakref.ref[nn.Module], Hashable], Callable[..., OrderedHook]] = {}
        self._armed = False
        self._calls = _Calls()
        self._subjects: dict[str, _Subject] = {}
        self._compiled: set[str] = set()
        self._fired: set[str] = set()
        self._steps: dict[Update, list[PendingStep]] = {}
        self._unreported: dict[str, list[str]] = defaultdict(list)
        self._guarded = partial(context.errors.guarded, "check against references")

    # Hooks

    def plan(self) -> None:
        chosen = self.context.catalog.names(KIND)
        self._wanted, self._subjects, self._compiled = {}, {}, set()
        for key, model in self.context.catalog.models.items() if chosen else ():
            compiled = _compiled(model)
            selected = [module for name, module in model.modules.items() if name in chosen]
            below = {inner for module in set(selected) - compiled for inner in module.modules()}
            for name, module in model.modules.items():
                subject = _Subject(name, module_type(module), model.topology.local)
                self._subjects[name] = subject
                if name in chosen and module in compiled:
                    self._compiled.add(name)
                elif name in chosen:
                    self._want(unwrap(module), name, self._start, key, before=True, first=False)
                    self._want(unwrap(module), name, self._finish, key, before=False, first=True)
                # These two run before and after all of the job's own hooks. On a compiled block
                # they go on the wrapper, outside the compiled code.
                if module in below and (module not in compiled or unwrap(module) is not module):
                    self._want(module, name, self._enter, key, before=True, first=True)
                    self._want(module, name, self._leave, key, before=False, first=False)

    def _want(self, module: nn.Module, name: str, act: Any, key: str, **where: Any) -> None:
        listener = self._guarded(partial(act, key, name))
        self._wanted[weakref.ref(module), (name, key, act)] = partial(
            OrderedHook, listener=listener, armed=lambda: self._armed, **where
        )

    def prepare(self, kinds: frozenset[str]) -> None:
        self._armed = KIND in kinds
        # Taking a hook away from compiled code would make it compile again.
        if self._armed or not (torch_private.has_compiled() and self._wanted):
            self._install()

    def _install(self) -> None:
        wanted: Wanted = {}
        for (reference, tag), install in self._wanted.items() if self._armed else ():
            if (module := reference()) is not None:
                wanted[module, tag] = partial(install, module)
        self._edges.renew(wanted)
        for edge in self._edges.hooks.values():
            edge.keep_place()

    @contextmanager
    def _checking(self, name: str, running: _OpenCall | None = None) -> Iterator[None]:
        """Run the block hidden from autograd. If it raises CannotCheck, list `name` as skipped."""
        done = False
        try:
            with quietly():
                yield
            done = True
        except CannotCheck as reason:
            self._skip(name, str(reason))
        finally:
            if running is not None and not done:
                running.recorder = None

    def _enter(self, key: str, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if rerunning():
            raise CannotCheck(f"its code holds {name} in a closure, which cannot be copied")
        call = Call(torch.is_grad_enabled(), autocast_dtype())
        # Reentrant checkpointing sends the gradients through the recomputed calls.
        if not (torch_private.in_backward() or self.context.in_step(key, call)):
            return
        if KIND not in self.context.clock.kinds or torch_private.is_transformed():
            return
        stack = self._calls.stack
        running = _OpenCall(module, self._subjects[name], sys.exc_info()[1])
        if stack and (recorder := stack[-1].recorder) and not recorder.replay.registered:
            parent = stack[-1]
            with self._checking(parent.subject.name, parent):
                short = name.removeprefix(f"{parent.subject.name}.")
                running.parent = parent, recorder.enter_child(short, module, args, kwargs)
        stack.append(running)

    def _current(self, name: str) -> _OpenCall | None:
        stack = self._calls.stack
        return stack[-1] if stack and stack[-1].subject.name == name else None

    def _start(self, key: str, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if running := self._current(name):
            self._fired.add(name)
            with self._checking(name):
                running.recorder = CallRecorder(
                    module, args, kwargs, autocast_dtype(), self.context.rows.device_budget
                )

    def _finish(self, key: str, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not (running := self._current(name)) or not (recorder := running.recorder):
            return
        running.recorder = None
        replay, differentiated = recorder.replay, torch.is_grad_enabled()
        with self._checking(name):
            recorder.finish(output)
            if not torch_private.in_backward() and recorder.results:
                running.verdicts = judge(
                    lambda arithmetic: replay.rerun(arithmetic)[0],
                    recorder.results,
                    replay.trace(),
                )
                running.random_state = random_state()
                self._record(running.subject, running.verdicts, hooked=replay.patched)
            if differentiated and recorder.results:
                if recorder.no_backward:
                    self._skip(f"{name} (backward)", recorder.no_backward)
                else:
                    recorder.hook_gradients(
                        partial(self._backward, running.subject, replay), self._guarded
                    )

    def _leave(self, key: str, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if rerunning() or not (running := self._current(name)):
            return
        self._calls.stack.pop()
        failed = sys.exc_info()[1] is not running.handling
        if running.parent and running.parent[0].recorder:
            parent, tell = running.parent
            if failed:
                parent.recorder = None
            else:
                with self._checking(parent.subject.name, parent):
                    tell(output)
        if running.verdicts and not failed:
            with quietly():
                self._check_hooks(running, dict(output_slots(output)))

    def _check_hooks(self, running: _OpenCall, outputs: dict[str, Tensor]) -> None:
        """Check the outputs again if a forward hook changed them and drew no random number."""
        changed = [
            replace(verdict, actual=output.detach())
            for verdict in running.verdicts
            if (output := outputs.get(verdict.slot)) is not None
            and not is_dtensor(output)
            and is_ordinary(output)
            and output.shape == verdict.actual.shape
            and not torch.allclose(output, verdict.actual.to(output), 0, 0, equal_nan=True)
        ]
        if changed and random_state() == running.random_state:
            self._record(running.subject, changed, hooked=True)

    def _backward(self, subject: _Subject, replay: Replay, flow: CallGradients) -> None:
        if KIND not in self.context.clock.kinds:
            return
        name = f"{subject.name} (backward)"
        with self._checking(name):
            verdicts, trace = replay.judge_backward(flow)
            self._record(
                subject, verdicts, hooked=replay.patched, scale=self.context.clock.loss_scale
            )
            if trace.trusted:
                functions = ", ".join(sorted(trace.trusted))
                reason = f"the backward of {functions} cannot be derived from its forward"
                self._skip(name, f"{reason}, so it is only held against itself in float64")

    # The optimizer

    def before_update(self, update: Update) -> None:
        if KIND not in self.context.clock.kinds or update.optimizer is None:
            return
        selection, optimizer = self.context.catalog.planned[KIND], stepping(update.optimizer)
        if update.replayed is not None:
            self._skip(type(optimizer).__name__, "it steps inside a CUDA graph")
            return
        if update.storage.in_parts:
            self._skip(type(optimizer).__name__, "the trainer clips gradients inside its step")
            return
        held, steps = held_by(optimizer), self._steps.setdefault(update, [])
        budget = self.context.rows.device_budget
        for weight, group in update.groups.items():
            if id(weight.held()) in held and selection.takes(weight.name):
                with self._checking(type(optimizer).__name__):
                    if step := prepare_step(optimizer, weight, group, update.scale, budget):
                        steps.append(step)

    def after_update(self, update: Update) -> None:
        steps = self._steps.pop(update, [])[::-1]
        while steps:
            step, optimizer = steps.pop(), stepping(update.optimizer)
            subject = _Subject(
                step.weight.name, type(optimizer).__name__, step.weight.topology.local
            )
            with self._checking(subject.type):
                verdicts = step.judge(optimizer, self.context.clock.loss_scale is not None)
                self._record(subject, verdicts, torch_private.has_step_hooks(update.optimizer))

    # Rows and reasons

    def _record(
        self, subject: _Subject, verdicts: list[Verdict], hooked: bool, scale: Any = None
    ) -> None:
        for verdict in verdicts:
            ratio, index = verdict.worst()
            slot = verdict.slot + HOOKED * hooked
            item = Item(subject.name, None, subject.layout, slot, subject.type)
            self.context.rows.record(KIND, [item._replace(tensor=verdict.reference / (scale or 1))])
            error = item._replace(
                tensor=verdict.error() / (scale or 1),
                like=torch.empty_like(verdict.reference, dtype=verdict.dtype, device="meta"),
                extra={"error_ratio": ratio, "worst_index": index},
            )
            self.context.rows.record(
                "reference_error", [error], self.context.catalog.planned[KIND].copies
            )

    def _skip(self, name: str, reason: str) -> None:
        if self.context.rows.skip(name, reason):
            self._unreported[reason].append(name)

    def end(self) -> None:
        self._calls.stack.clear()
        self._steps.clear()
        if KIND in self.context.clock.kinds:
            for name in sorted(self._compiled):
                self._skip(name, COMPILED)
            if torch_private.has_compiled():
                for name in sorted(self.context.catalog.names(KIND) - self._fired):
                    if name.rpartition(".")[0] not in self._fired:
                        self._skip(name, "it ran in compiled code, or not at all")
        while self._unreported:
            reason, names = self._unreported.popitem()
            message = f"the reference probe skips {some(names)}: {reason}"
            self.context.errors.warn(f"reference {reason}", message)

    def close(self) -> None:
        self.end()
        self._armed = False
        self._edges.renew({})
