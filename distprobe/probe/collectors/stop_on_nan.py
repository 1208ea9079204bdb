"""What it takes to run a step again: the random state, and stopping before the weights are lost."""

import random

import numpy as np
import torch
from torch import Tensor

from distprobe.format.errors import NonFiniteError
from distprobe.format.wording import shell_path
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector, Update
from distprobe.stats import Meter, Piece, StatsOptions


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


class StopOnNan(Collector):
    """Ends the job when a gradient is not finite, before the optimizer applies it."""

    def before_update(self, update: Update) -> None:
        session = self.session
        # GradScaler skips such a step itself.
        if not session.settings.keys.stop_on_nan or session.loss_scale is not None:
            return
        placed = [(weight, weight.gradient()) for weight in update.groups if weight.trainable()]
        gradients = [(weight.name, found[0]) for weight, found in placed if found is not None]
        if not gradients:
            return
        meter = Meter(StatsOptions(histogram=False, sketch=0))
        with quietly():
            meter.add([Piece(gradient) for _, gradient in gradients])
        columns = meter.take().columns()
        counts = columns["n_nan"].to_numpy() + columns["n_inf"].to_numpy()
        if not counts.any():
            return
        for model in session.catalog.models if session.settings.flight.steps else ():
            values = [(weight, weight.value()) for weight in model.parameters]
            items = [Item(w.name, *value, "", w.module_type) for w, value in values if value]
            session.output.recorder.keep(session.current_step(), "param", items)
        session.output.writer.flush_soon(release=True)
        name = gradients[np.flatnonzero(counts)[-1]][0]
        step, rank = session.current_step().number, session.output.record.rank
        raise NonFiniteError(
            f"step {step}, rank {rank}: the gradient of {name} is not finite, so stop_on_nan ends "
            "the job before the update; to find where it began, run: "
            f"distprobe diagnose {shell_path(session.output.folder.root)}"
        )
