"""One step as a sequence of phases, each of which begins at a mark of the step's clock."""

from collections import defaultdict
from typing import Any

from distprobe.probe.progress.clocks import StepClock

# A step that never ends must not gather marks without limit.
MAX_MARKS = 20_000
PHASES = ("data", "forward", "backward", "optimizer", "evaluation", "wait")


class Timeline:
    """A step runs from the end of the update before it to the end of its own.

    Whatever lies between two passes is `data` until the next phase shows it to be something else.
    `wait` and `loader` interrupt a phase, which then goes on.
    """

    def __init__(
        self, clock: StepClock, phase: str, start: Any = None, splits_waits: bool = True
    ) -> None:
        self.clock, self.phase, self.splits_waits = clock, phase, splits_waits
        # A timeline that begins with a pass has missed the wait for that pass's batch.
        self._whole = phase == "data"
        self._labels = [phase]
        self.marks = [clock.mark() if start is None else start]
        self._lost = self.marks[0] is None
        # Where the current phase began among the marks, and the last evaluation that led to it.
        self._since, self._evaluated_from = 0, -1
        self.interruption = ""
        self._saw_forward = phase == "forward"
        self._hid_forward = False
        self.n_waits = 0

    def _add(self, label: str) -> None:
        if not self._lost:
            mark = self.clock.mark()
            self._lost = mark is None or len(self.marks) >= MAX_MARKS
            if mark is not None:
                self.marks.append(mark)
                self._labels.append(label)

    def enter(self, phase: str) -> None:
        if phase == self.phase and not self.interruption:
            return
        if self.phase == "data" and phase in ("backward", "optimizer"):
            # No batch was fetched for these: the gap was spent on clipping, or between stages.
            self._hid_forward |= not self._saw_forward
            for n in range(self._since, len(self._labels)):
                self._labels[n] = phase if self._labels[n] == "data" else self._labels[n]
        if phase == "forward" or not self._saw_forward:
            self.clock.follow_stream()
        self._saw_forward |= phase == "forward"
        self.phase, self.interruption, self._evaluated_from = phase, "", -1
        self._since = len(self._labels)
        self._add(phase)

    def evaluation_starts(self) -> None:
        """All from a gap's first pass without gradients to its last one is one evaluation."""
        if self.phase != "data" or self._lost:
            return
        if self._evaluated_from < 0:
            self._evaluated_from = len(self._labels)
            self._add("evaluation")
        else:
            self.clock.recycle(self.marks[self._evaluated_from + 1 :])
            del self.marks[self._evaluated_from + 1 :], self._labels[self._evaluated_from + 1 :]
        self.phase = "evaluation"

    def evaluation_ends(self) -> None:
        if self.phase == "evaluation":
            self.phase, self._since = "data", len(self._labels)
            self._add("data")

    def interrupt(self, label: str) -> bool:
        """Returns whether `resume` must follow."""
        if self.interruption or self.phase == "evaluation":
            return False
        self.n_waits += label == "wait"
        if label == "wait" and not self.splits_waits:
            return False
        self.interruption = label
        self._add(label)
        return True

    def resume(self) -> None:
        if self.interruption:
            self.interruption = ""
            self._add(self.phase)

    def end(self) -> Any:
        """Take the last mark, and return it for the next step to start from."""
        self._hid_forward |= not self._saw_forward
        self._add("")
        return None if self._lost else self.marks[-1]

    @property
    def is_ready(self) -> bool:
        return self._lost or self.clock.is_ready(self.marks[-1])

    def columns(self) -> dict[str, float]:
        """The row's times, without those that are not known. The timeline must be ready."""
        spans = None if self._lost else self.clock.spans(self.marks)
        if spans is None:
            return {}
        seconds: dict[str, float] = defaultdict(float, dict.fromkeys(PHASES, 0.0))
        for label, span in zip(self._labels, spans, strict=False):
            seconds[label] += span
        seconds["data"] += seconds.get("loader", 0.0)
        seconds["step"] = sum(spans)
        unknown = set() if self._whole else {"step", "data", "loader", "evaluation"}
        if self._hid_forward:
            # No hook saw the forward pass, as in a compiled function, so it lies in some gap.
            unknown |= {"data", "forward", "backward"}
            unknown |= set() if "backward" in self._labels else {"optimizer"}
        if not self.splits_waits:
            unknown.add("wait")
        return {f"{key}_seconds": value for key, value in seconds.items() if key not in unknown}
