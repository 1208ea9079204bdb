"""Describes a model as training finds it: its buffers, and what became of its loads and ties."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.wrappers import join_name, module_type
from distprobe.probe.setup.facts import Fact
from distprobe.probe.setup.history import Past, sample_of
from distprobe.stats.transfer import upload

# Buffers of one name in like modules are filled alike, so the first of each stands for all.
_MOST_BUFFERS, _MOST_ELEMENTS = 32, 2**20
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
# No initialiser gives a smaller value than this, but for 0.
_MINUTE = 1e-20
Pasts = Mapping[nn.Module, Past]


def _pasts(model: Model, pasts: Pasts) -> Iterator[tuple[str, nn.Module, Past]]:
    modules = {} if model.outermost is None else dict.fromkeys(model.outermost.modules())
    names = {module: name for name, module in model.modules.items()}
    for module, past in list(pasts.items()):
        if module in modules:
            yield names.get(module, model.key), module, past


def _values(buffer: Tensor) -> Fact:
    flat = buffer.detach().reshape(-1)
    values = flat[:: -(-len(flat) // _MOST_ELEMENTS) | 1].double()
    finite = torch.where(values.isfinite(), values, 0)
    return {
        "abs_max": finite.abs().max(),
        "nan": values.isnan().sum(),
        "nonzero": (values != 0).sum(),
        "subnormal": ((values != 0) & (values.abs() < _SMALLEST_NORMAL)).sum(),
        "minute": ((values != 0) & (values.abs() < _MINUTE)).sum(),
        # A mask has two values, and a constant one.
        "between": ((values != values.min()) & (values != values.max())).sum(),
    }


def buffers(model: Model, pasts: Pasts) -> Iterator[Fact]:
    emptied: dict[int, bool] = {}
    for _, module, past in _pasts(model, pasts):
        for name, buffer in module.named_buffers() if past.emptied else ():
            if torch_private.is_plain(buffer) and (mark := (past.emptied or {}).get(name)):
                now = torch_private.write_mark(buffer)
                emptied[id(buffer)] = now is not None and now[:2] == mark[:2]
    seen: set[tuple[str, str]] = set()
    for weight in model.buffers:
        buffer, kind = weight.held(), (weight.module_type, weight.attribute)
        if kind in seen or len(seen) >= _MOST_BUFFERS or not torch_private.is_plain(buffer):
            continue
        if buffer.numel() and (buffer.element_size() > 1 or buffer.dtype == torch.bool):
            seen.add(kind)
            yield {
                "name": weight.name,
                "module_type": weight.module_type,
                "numel": buffer.numel(),
                "is_float": buffer.is_floating_point() or buffer.is_complex(),
                "dtype": str(buffer.dtype).removeprefix("torch."),
                "saved": weight.is_saved(),
                "emptied": id(buffer) in emptied,
                "unwritten": emptied.get(id(buffer), False),
            } | _values(buffer.abs() if buffer.is_complex() else buffer)


def _renamed(missing: list[str], unexpected: list[str]) -> list[tuple[str, str]]:
    """The pairs of a missing and an unexpected key that differ only by a wrapper's prefix."""

    def tails(key: str) -> list[str]:
        parts = key.split(".")
        return [".".join(parts[start:]) for start in range(1, len(parts))]

    wanted, given = set(missing), set(unexpected)
    longer = [(tail, key) for key in unexpected for tail in tails(key) if tail in wanted]
    order = {key: n for n, key in enumerate(missing)}
    longer.sort(key=lambda pair: order[pair[0]])
    return longer or [(key, tail) for key in missing for tail in tails(key) if tail in given]


def _unfilled(model: Model, pasts: Pasts) -> Iterator[tuple[str, Past, dict[str, Any], list[str]]]:
    """Each loaded part, its parameters, and the names of those that no load of any part filled."""
    found = list(_pasts(model, pasts))
    filled = {
        id(parameter)
        for _, module, past in found
        if past.missing is not None
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if name not in past.missing
    }
    for prefix, module, past in found:
        parameters = dict(module.named_parameters())
        missing = [
            n for n, p in parameters.items() if n in (past.missing or ()) and id(p) not in filled
        ]
        yield prefix, past, parameters, missing


def _is_readable(tensor: Any) -> bool:
    plain = torch_private.is_plain(tensor) and tensor.is_floating_point()
    return bool(plain and tensor.numel() and tensor.untyped_storage().size())


def _new_parameters(model: Model, pasts: Pasts) -> dict[str, Any]:
    """What a load of most of the model left out. A load of adapters alone leaves out far more."""
    return {
        join_name(prefix, name): parameters[name]
        for prefix, _, parameters, missing in _unfilled(model, pasts)
        if 2 * len(missing) < len(parameters)
        for name in missing
    }


def left_out(model: Model, pasts: Pasts) -> Iterator[Fact]:
    """The values of one of each kind of parameter that the checkpoint lacks."""
    new = _new_parameters(model, pasts).items()
    kinds = {re.sub(r"\d+", "", name): (name, parameter) for name, parameter in reversed(new)}
    for name, parameter in reversed(kinds.values()):
        if _is_readable(parameter):
            yield {"name": name} | _values(parameter)


def frozen_head(model: Model, pasts: Pasts) -> Iterator[Fact]:
    """The last linear layer, if it is frozen in a model of which something else trains."""
    linear = (w for w in reversed(model.parameters) if w.module_type == "Linear")
    head = next((weight for weight in linear if weight.attribute == "weight"), None)
    trained = [weight.held() for weight in model.parameters if weight.trainable()]
    if head is None or head.trainable() or not trained:
        return
    if _is_readable(values := head.held()) and values.ndim == 2 and values.numel() > 1:
        rows = values.detach()[: max(1, _MOST_ELEMENTS // values.shape[1])].float()
        yield {
            "name": head.name,
            "fan_in": values.shape[1],
            "abs_max": rows.abs().max(),
            "std": rows.std(),
            "left_out": any(each is values for each in _new_parameters(model, pasts).values()),
            "loaded": any(past.missing is not None for _, _, past in _pasts(model, pasts)),
            "matrices_train": any(each.ndim > 1 for each in trained),
        }


def spectral_fit(module: nn.Module) -> Tensor | None:
    """For a spectral norm, the cosine between u and W v. One power iteration makes it 1."""
    u = torch_private.own_tensor(module, "weight_u", is_buffer=True)
    if u is None or "Transpose" in type(module).__name__:
        return None
    v, weight = (getattr(module, name, None) for name in ("weight_v", "weight_orig"))
    if not all(map(_is_readable, (u, v, weight))) or weight is None or v is None:
        return None
    if len(weight) != len(u) or weight.numel() != len(u) * len(v):
        return None
    image = (weight.detach().float().reshape(len(u), -1) * v).sum(1)
    return (image * u).sum().abs() / image.norm()


def loads(model: Model, pasts: Pasts) -> Iterator[Fact]:
    """The loads that left parameters out, unless a load of the part that holds them made up."""
    for prefix, past, parameters, missing in _unfilled(model, pasts):
        if missing:
            renamed = _renamed(missing, past.unexpected)
            key, given = renamed[0] if renamed else (missing[0], next(iter(past.unexpected), None))
            yield {
                "name": join_name(prefix, key),
                "key": key,
                "given": given,
                "parameters": len(parameters),
                "missing": len(missing),
                "unexpected": len(past.unexpected),
                "renamed": len(renamed),
                "emptied": past.emptied is not None,
            }


def emptied(model: Model, pasts: Pasts) -> Iterator[Fact]:
    """The parts that `to_empty` gave new memory, and some of what their loads left out."""
    for prefix, _, past in _pasts(model, pasts):
        if past.emptied is not None:
            missing = sorted(past.missing or ())[:_MOST_BUFFERS]
            yield {"part": prefix, "missing": [join_name(prefix, key) for key in missing]}


def overwritten(model: Model, pasts: Pasts) -> Iterator[Fact]:
    """How far some loaded matrices now are from what was loaded, as a share of its norm."""
    for prefix, module, past in _pasts(model, pasts):
        parameters, moved = dict(module.named_parameters()), {}
        for name, (shape, then) in past.samples.items():
            now = sample_of(parameter := parameters.get(name))
            if now is not None and parameter is not None and parameter.shape == shape:
                if then.is_cpu or then.device == now.device:
                    then = upload(then, now.device) if then.is_cpu else then
                    moved[join_name(prefix, name)] = (now - then).norm() / then.norm()
        past.samples = {}
        if moved:
            yield {"names": list(moved)} | {f"{n}.moved": v for n, v in enumerate(moved.values())}


def _embeddings(module: Any) -> list[str]:
    """The names of the two matrices that a transformers model's configuration says are one."""
    config = vars(module).get("config")
    ties = getattr(module, "_tied_weights_keys", None)
    if not (ties and getattr(config, "tie_word_embeddings", False)):
        return []
    ends = (module.get_input_embeddings(), module.get_output_embeddings())
    # An adapter's wrapper makes a copy on purpose.
    if not (isinstance(ends[0], nn.Embedding) and type(ends[1]) is nn.Linear):
        return []
    names = {part: name for name, part in module.named_modules()}
    return [f"{names[end]}.weight" for end in ends if end in names]


def broken_ties(model: Model, pasts: Pasts) -> Iterator[Fact]:
    if model.inner is None or model.stage is not None:
        return
    groups = [
        (prefix, module, names, "to_empty" if past.emptied is not None else "load_state_dict")
        for prefix, module, past in _pasts(model, pasts)
        for names in past.tied or ()
    ]
    for prefix, module in {model.key: model.inner, **model.modules}.items():
        if hasattr(type(module), "get_output_embeddings"):
            groups.append((prefix, module, _embeddings(module), module_type(module)))
    known = {weight.name for weight in model.parameters}
    for prefix, _, names, since in groups:
        # A name that is still tied is an alias, and no parameter of its own.
        apart = [full for name in names if (full := join_name(prefix, name)) in known]
        if len(apart) > 1:
            yield {"name": apart[1], "other": apart[0], "since": since}
            return
