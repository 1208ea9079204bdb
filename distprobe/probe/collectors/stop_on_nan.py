"""`stop_on_nan`: ends the job when a gradient is not finite, before the optimizer applies it."""

import numpy as np

from distprobe.format.errors import NonFiniteError
from distprobe.format.wording import shell_path
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.update import Update
from distprobe.stats import Meter, Piece, StatsOptions


class StopOnNan(Collector):
    """It guards every step, rank and parameter, whatever the selection."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.every_step = context.settings.keys.stop_on_nan

    def before_update(self, update: Update) -> None:
        context = self.context
        # A loss scaler skips such a step itself.
        if not self.every_step or context.clock.loss_scale is not None:
            return
        placed = [(w, update.storage.gradient(w)) for w in update.groups if w.trainable()]
        gradients = [(weight, found) for weight, found in placed if found is not None]
        if not gradients:
            return
        meter = Meter(StatsOptions(histogram=False, sketch=0))
        with quietly():
            meter.add([Piece(tensor) for _, (tensor, _) in gradients])
        columns = meter.take().columns()
        counts = columns["n_nan"].to_numpy() + columns["n_inf"].to_numpy()
        if not counts.any():
            return
        # The run must show why it ended, even if this step, rank or parameter is not selected.
        recorded = set(context.weights("grad"))
        unseen = [each for each in reversed(gradients) if each[0] not in recorded]
        context.rows.record("grad", [update.item(*each) for each in unseen], keep=())
        if context.settings.flight.steps:
            for model in context.catalog.models.values():
                values = [(weight, weight.value()) for weight in model.parameters]
                items = [Item(w.name, *value, "", w.module_type) for w, value in values if value]
                context.rows.keep("param", items)
        context.rows.flush(release=True)
        name = gradients[np.flatnonzero(counts)[-1]][0].name
        raise NonFiniteError(
            f"step {context.clock.step.number}, rank {context.rows.rank}: the gradient of {name} "
            "is not finite, so stop_on_nan ends the job before the update; to find where it began, "
            f"run: distprobe diagnose {shell_path(context.rows.run_dir)}"
        )
