"""An output that writes nothing and warns of nothing until it is handed over to a real one."""

from typing import Any

from distprobe.format.attempts import RankRecord
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.launch import current_launch
from distprobe.probe.output.copies import Budget
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.recorder import Recorder
from distprobe.probe.settings import Settings

# What a session notes in its rank's record.
_NOTED = ("plan", "first_step", "last_step", "patterns", "aliases", "skipped", "tracebacks")


class _HeldWarnings(ErrorReporter):
    def __init__(self, record: RankRecord, raise_errors: bool) -> None:
        super().__init__(record, raise_errors)
        self.messages: dict[str, str] = {}

    def warn(self, topic: str, message: str) -> None:
        self.messages.setdefault(topic, message)


class _NoWriter:
    def step_ended(self) -> None:
        """The rows stay in the recorder."""

    def flush_soon(self, release: bool = False) -> None:
        """There is no file to write to."""


class HeldOutput(RankOutput):
    """It has no folder and no attempt."""

    errors: _HeldWarnings
    writer: Any

    def __init__(self, settings: Settings) -> None:
        self.launch = current_launch()
        self.record = RankRecord(0, self.launch.rank)
        self.errors = _HeldWarnings(self.record, settings.raise_errors)
        device = DeviceBudget(settings.device_budget, self.errors)
        budget = Budget(settings.tensors_budget, device, self.errors)
        self.recorder = Recorder(settings.stats, self.record, self.errors, budget)
        self.writer = _NoWriter()

    def hand_over(self, output: RankOutput) -> None:
        for name in _NOTED:
            setattr(output.record, name, getattr(self.record, name))
        output.record.inference = True
        output.record.rows_dropped += self.record.rows_dropped
        output.recorder.take_over(self.recorder)
        output.writer.flush_soon(release=True)
        for topic, message in self.errors.messages.items():
            output.errors.warn(topic, message)
