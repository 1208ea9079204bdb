"""Captures fewer steps while plain torch stands in for a kernel, since it is far slower."""

from distprobe.format.attempts import RankRecord
from distprobe.probe.errors import ErrorReporter
from distprobe.stats import fallback

# The chunks that plain torch may read: at first, and then for each step that the job takes. They
# are counted rather than timed, so that ranks with the same tensors leave out the same steps.
AT_FIRST, EACH_STEP = 20_000, 4


class Ration:
    def __init__(self, record: RankRecord, errors: ErrorReporter) -> None:
        self._record, self._errors = record, errors
        self._allowed = fallback.chunks + AT_FIRST
        self._noted = 0

    def note(self) -> None:
        """Keep the warning of each kernel that was given up in the run. It has been printed."""
        while self._noted < len(fallback.reasons):
            self._record.warnings.append(fallback.reasons[self._noted])
            self._noted += 1

    def grant(self, step: int, kinds: frozenset[str]) -> frozenset[str]:
        """The kinds that the step which now begins may capture: all that it asks for, or none."""
        self.note()
        self._allowed += EACH_STEP
        if fallback.chunks < self._allowed or not kinds:
            return kinds
        self._errors.warn(
            "ration",
            f"from step {step} on, most selected steps are left out, since plain torch reads the "
            "tensors and would slow the job; mend the kernel as the earlier warning says, or "
            "select fewer names",
        )
        return frozenset()
