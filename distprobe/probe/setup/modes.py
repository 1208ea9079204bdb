"""Finds the modules that behave differently in training and evaluation, and reads their flags."""

import weakref
import zlib
from typing import Any

import torch
from torch import nn

from distprobe.probe.model.inspection import Model
from distprobe.probe.model.wrappers import module_type, unwrap
from distprobe.probe.setup.facts import Fact

_RATES = ("dropout", "attention_dropout", "dropout_p", "drop_prob")
_WATCHED = 16


def dropout_rate(module: nn.Module) -> float:
    keys = ("p", *_RATES) if "Drop" in type(module).__name__ else _RATES
    rates = (vars(module).get(key) for key in keys)
    return next((rate for rate in rates if type(rate) is float and 0 < rate <= 1), 0.0)


def _keeps_statistics(module: nn.Module) -> bool:
    return vars(module).get("track_running_stats") is True


def _described(modules: dict[str, nn.Module]) -> Fact:
    name, first = next(iter(modules.items()))
    return {
        "name": name,
        "type": module_type(first),
        "rate": dropout_rate(first),
        "dropouts": sum(dropout_rate(module) > 0 for module in modules.values()),
        "norms": sum(map(_keeps_statistics, modules.values())),
    }


def _sensitive(model: Model) -> dict[str, nn.Module]:
    modules = ((name, unwrap(module)) for name, module in model.modules.items())
    return {name: m for name, m in modules if dropout_rate(m) or _keeps_statistics(m)}


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, -1, -1)]


def asleep(model: Model) -> Fact | None:
    """The dropout and batch norms that are off, in a part that trains and is all in eval mode.

    A norm that alone is in eval mode was frozen on purpose, and so was a part with no gradient.
    """
    off = {name: module for name, module in _sensitive(model).items() if not module.training}
    if not off or model.inner is None:
        return None
    weighted = {parent for weight in model.parameters for parent in _parents(weight.name)}
    trained = {p for w in model.parameters if w.trainable() for p in _parents(w.name)}
    awake = {p for name, m in model.modules.items() if m.training for p in (name, *_parents(name))}
    awake |= {model.key} if model.inner.training else set()
    found, part = {}, None
    for name, module in off.items():
        block = next((parent for parent in _parents(name) if parent in weighted), "")
        if block in trained and block not in awake:
            found[name] = module
            if part is None:
                part = [parent for parent in _parents(name) if parent not in awake][-1]
    return {"model": model.name, "part": part or model.name} | _described(found) if found else None


def watched(model: Model) -> dict[str, "weakref.ref[nn.Module]"]:
    """A few of the modules whose mode matters, to be looked at on every step."""
    modules = list(_sensitive(model).items())
    return {name: weakref.ref(module) for name, module in modules[:: len(modules) // _WATCHED + 1]}


def is_frozen_norm(module: nn.Module | None) -> bool:
    """Whether it keeps statistics, and has weights of which none trains."""
    flags = [] if module is None else [p.requires_grad for p in module.parameters(recurse=False)]
    return module is not None and _keeps_statistics(module) and bool(flags) and not any(flags)


def awake(model: Model) -> Fact | None:
    """The dropout and batch norms that are on."""
    on = ((name, module) for name, module in _sensitive(model).items() if module.training)
    # With no momentum, the job is measuring the statistics anew, as after weight averaging.
    found = {name: module for name, module in on if vars(module).get("momentum", 0) is not None}
    return {"model": model.name} | _described(found) if found else None


def random_state() -> int:
    """A fingerprint of the generators that dropout draws from. Reading them draws nothing."""
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return zlib.crc32(b"".join(state.numpy().tobytes() for state in states))


def extremes(model: Model) -> list[Fact]:
    """The highest dropout rate and the highest momentum of a batch norm."""
    modules = _sensitive(model)
    rates = [(dropout_rate(module), name) for name, module in modules.items()]
    momenta = [(vars(m).get("momentum"), n) for n, m in modules.items() if _keeps_statistics(m)]
    found: dict[str, list[Any]] = {
        "dropout": rates,
        "momentum": [each for each in momenta if type(each[0]) is float],
    }
    return [
        {"setting": setting, "value": max(own)[0], "name": max(own)[1]}
        for setting, own in found.items()
        if own and max(own)[0]
    ]
