"""The `inputs` probe: a model's arguments, or the batch that a trainer gives it."""

import random

import numpy as np
import torch
from torch import Tensor

from distprobe.probe.hooks.modules import Found
from distprobe.probe.hooks.tensors import readable
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import local_values
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Context


def random_state() -> dict[str, Tensor]:
    """The state of each global generator. Reading it draws nothing and waits for no device."""
    _, key, position, *_ = np.random.get_state()
    states = {
        "cpu": torch.get_rng_state(),
        "python": torch.tensor(random.getstate()[1], device="cpu"),
        "numpy": torch.from_numpy(np.append(np.asarray(key, np.int64), position)),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def record_inputs(context: Context, model: Model, found: Found) -> None:
    """The flight recorder also keeps the random state, which it takes to run the pass again."""
    items = [
        Item(model.name, local_values(tensor), model.batch_layout(tensor), slot, model.type_name)
        for slot, tensor in readable(found)
    ]
    context.rows.record("input", items)
    if context.settings.flight.steps:
        states = [Item(model.name, v, model.topology.local, k) for k, v in random_state().items()]
        context.rows.keep("random_state", states)
