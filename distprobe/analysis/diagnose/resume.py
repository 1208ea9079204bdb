"""`bad_resume`: an attempt that does not go on from where the ones before it were."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from distprobe.analysis.database import literal
from distprobe.analysis.diagnose.case import SYMPTOMS, Case, Limits, Row, Rule, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import count, likewise, tensor

# The rows of one kind at one step, by name, slot and stage.
Snapshot = dict[tuple[str, str, int], Row]

_WEIGHTS = (
    "the weights were not loaded, or load_state_dict(strict=False) matched too few names",
    "another checkpoint was loaded, or one that was saved in a lower precision",
)
_STATE = (
    "the optimizer's state was not saved or not loaded",
    "the optimizer was built again after loading",
)


@dataclass(frozen=True)
class Seam:
    """Where an attempt begins."""

    case: Case
    attempt: int
    start: int
    # The steps that have rows, by kind and attempt.
    steps: dict[str, dict[int, list[int]]]

    def at(self, kind: str, attempt: int, step: int) -> Snapshot:
        if step not in self.steps[kind].get(attempt, ()):
            return {}
        rows = self.case.rows("snapshot", kind=kind, attempt=attempt, step=step)
        saved = kind == "saved_param"
        return {(row["name"], "" if saved else row["slot"], row["first_rank"]): row for row in rows}

    def first(self, kind: str) -> Snapshot:
        """This attempt's first rows of `kind`."""
        return self.at(kind, self.attempt, min(self.steps[kind].get(self.attempt, [-1])))

    def earlier(self, kind: str) -> list[tuple[int, int]]:
        """The steps and attempts of earlier rows of `kind`, in order."""
        held = self.steps[kind].items()
        return sorted((step, a) for a, steps in held if a < self.attempt for step in steps)

    def before(self, kind: str, step: int, back: int = 0) -> Snapshot:
        """The earlier attempts' last rows up to `step`, or those `back` captured steps before."""
        latest = dict(place for place in self.earlier(kind) if place[0] <= step)
        steps = list(latest)[::-1][back:]
        return self.at(kind, latest[steps[0]], steps[0]) if steps else {}


def _step(snapshot: Snapshot) -> int | None:
    return next((row["step"] for row in snapshot.values()), None)


def _pairs(new: Snapshot, old: Snapshot) -> list[tuple[Row, Row]]:
    """The tensors that both hold whole. A rank's own tensors compare only at one world size."""
    pairs = [(row, old[key]) for key, row in new.items() if key in old]
    return [
        (a, b)
        for a, b in pairs
        if a["fingerprint"] and b["fingerprint"] and a["numel"] == b["numel"]
        if "local" not in (a["layout"], b["layout"]) or a["n_ranks"] == b["n_ranks"]
    ]


def _distance(a: Row, b: Row) -> float:
    """How far apart two tensors are, or without sketches the least that they can be."""
    if a["sketch"] and b["sketch"] and len(a["sketch"]) == len(b["sketch"]):
        return math.dist(a["sketch"], b["sketch"])
    return abs(a["l2"] - b["l2"])


def _relative(a: Row, b: Row) -> float:
    return _distance(a, b) / (max(a["l2"], b["l2"]) or 1)


def _apart(new: Snapshot, old: Snapshot) -> float:
    """The distance over all tensors, as a share of their norm. NaN if they have none in common."""
    pairs = _pairs(new, old)
    norm = math.hypot(*(max(a["l2"], b["l2"]) for a, b in pairs))
    return math.hypot(*(_distance(a, b) for a, b in pairs)) / norm if norm else math.nan


def _found(row: Row, severity: str, message: str, *lines: str, causes: tuple[str, ...]) -> Finding:
    return finding(
        row,
        severity,
        message,
        *lines,
        causes=causes,
        query="SELECT attempt, step, kind, slot, l2, lr, fingerprint FROM summary WHERE name = "
        f"{literal(row['name'])} AND kind IN ('{row['kind']}', 'saved_param') AND step BETWEEN "
        f"{max(0, row['step'] - 10)} AND {row['step'] + 2} ORDER BY slot, attempt, step",
    )


def _counted_anew(seam: Seam, limits: Limits) -> Iterator[Finding]:
    """At step 0 an attempt is a new start, unless it holds weights that were already trained."""
    new, initial = seam.first("param"), seam.before("param", 0)
    for kind in ("saved_param", "param"):
        for step, attempt in seam.earlier(kind)[:-4:-1]:
            distance = _apart(new, seam.at(kind, attempt, step))
            if _step(new) == 0 < step and (
                distance < 0.5 * _apart(new, initial) if initial else distance == 0
            ):
                adam = any(row["eps"] for row in seam.first("grad").values())
                yield _found(
                    next(iter(new.values())),
                    "error" if adam or seam.earlier("optimizer_state") else "warning",
                    f"attempt {seam.attempt} has the weights from about step {step} of attempt "
                    f"{attempt}, but starts again at step 0",
                    f"they are {distance:.2g} of their norm from those, and no optimizer state "
                    "gave it a later step",
                    causes=(*_STATE, "the optimizer has no state; then set start_step"),
                )
                return


def _weights(seam: Seam, limits: Limits) -> Iterator[Finding]:
    new = seam.first("param")
    if (step := _step(new)) is None:
        return
    # Jobs number a checkpoint by the step that made it, or by the next.
    near = [
        seam.at(kind, attempt, s)
        for kind, due in (("param", step), ("saved_param", step - 1))
        for s, attempt in seam.earlier(kind)
        if abs(s - due) <= 1
    ]
    for pairs in (_pairs(new, old) for old in near):
        if pairs and all(a["fingerprint"] == b["fingerprint"] for a, b in pairs):
            return
    saved, old = seam.before("saved_param", step - 1), seam.before("param", step)
    exact = step == seam.start and step in (_step(old), (_step(saved) or -2) + 1)
    if exact:
        old = old if _step(old) == step else saved
        wrong = [(a, b) for a, b in _pairs(new, old) if a["fingerprint"] != b["fingerprint"]]
    else:
        # Weights move on, and after a restart not bit for bit, but no faster than they did.
        older = seam.before("param", step, back=1)
        wrong = []
        for a, b in _pairs(new, old):
            c = older.get((a["name"], a["slot"], a["first_rank"]))
            if c and a["numel"] >= 256 and (speed := _distance(b, c) / (b["step"] - c["step"])):
                steps = step - b["step"] + step - seam.start
                if _distance(a, b) > limits["factor"] * speed * steps and _relative(a, b) > 1e-3:
                    wrong.append((a, b))
        if len(wrong) < sum(row["numel"] >= 256 for row in new.values()) / 4:
            return
    if not wrong:
        return
    a, b = max(wrong, key=lambda pair: _relative(*pair))
    reset = _apart(new, seam.before("param", 0)) == 0
    yield _found(
        a,
        "error" if reset or _relative(a, b) > (0.01 if exact else 0.5) else "warning",
        f"attempt {seam.attempt} does not resume with the weights that attempt {b['attempt']} had",
        f"{tensor(a)} is {_relative(a, b):.2g} of its norm from what it was at step {b['step']}",
        "the weights are those of step 0" if reset else "",
        likewise([a, *(row for row, _ in wrong)]),
        causes=_WEIGHTS,
    )


def _angle(state: Snapshot, grads: Snapshot) -> float:
    """1 - cos between momentum and gradient, which is 0 when momentum has seen no other."""
    angles = []
    for (name, slot, stage), row in state.items():
        a, b = row["sketch"], grads.get((name, "", stage), {}).get("sketch")
        if slot in ("exp_avg", "momentum_buffer") and a and b and row["numel"] >= 16:
            if norms := math.hypot(*a) * math.hypot(*b):
                angles.append(1 - float(np.dot(a, b)) / norms)
    return median(angles) if angles else math.nan


def _state(seam: Seam, limits: Limits) -> Iterator[Finding]:
    new = seam.first("optimizer_state")
    if (step := _step(new)) is None or not (old := seam.before("optimizer_state", step)):
        return
    last = next(iter(old.values()))
    gap, pairs = step - last["step"], _pairs(new, old)
    squares = [(a, b) for a, b in pairs if a["slot"] in ("exp_avg_sq", "square_avg") and b["mean"]]
    kept = median(a["mean"] / b["mean"] for a, b in squares) if squares else 1
    grads, old_grads = (
        seam.at("grad", seam.attempt, step),
        seam.at("grad", last["attempt"], last["step"]),
    )
    # A second moment loses at most a tenth of itself in a step.
    if kept < 0.6 * 0.9**gap:
        row, line = (
            squares[0][0],
            f"second moments are {kept:.2g} times those of step {last['step']}",
        )
    elif 1000 * max(_angle(new, grads), 1e-9) < _angle(old, old_grads):
        row, line = next(iter(new.values())), "momentum holds this step's gradient and no other"
    elif not gap and step == seam.start and _apart(new, old) > 0.01 + 10 * _apart(grads, old_grads):
        row = max(pairs, key=lambda pair: _distance(*pair))[0]
        line = f"with the same gradients, it is {_apart(new, old):.2g} of its norm from the earlier"
    else:
        return
    message = f"attempt {seam.attempt} does not resume with the optimizer state of attempt "
    yield _found(row, "error", message + str(last["attempt"]), line, causes=_STATE)


def _overlap(seam: Seam, limits: Limits) -> Iterator[Finding]:
    """What the gradients alone show, where a step was run twice."""
    new, old = seam.at("grad", seam.attempt, seam.start), seam.before("grad", seam.start)
    if _step(old) != seam.start:
        return
    for key, row in new.items():
        rates = row["lr"], old.get(key, {}).get("lr")
        if None not in rates and not math.isclose(*rates, rel_tol=1e-3):
            yield _found(
                row,
                "warning",
                f"attempt {seam.attempt} runs step {seam.start} at another learning rate",
                f"it is {rates[0]:.3g}, and was {rates[1]:.3g}",
                causes=(
                    "the scheduler's state was not restored",
                    "the rate was changed on purpose",
                ),
            )
            return
    after = seam.at("grad", seam.attempt, seam.start + 1)
    old_after = seam.before("grad", seam.start + 1)
    if _step(old_after) == seam.start + 1 and _apart(new, old) == 0:
        if (
            distance := _apart(after, old_after)
        ) > 0.01 and "optimizer_state" not in seam.case.kinds:
            yield _found(
                next(iter(new.values())),
                "warning",
                f"attempt {seam.attempt} repeats step {seam.start} exactly, but not its update",
                f"the next step's gradients are {distance:.2g} of their norm from the earlier ones",
                causes=_STATE,
            )


def _loss(seam: Seam, limits: Limits) -> Iterator[Finding]:
    """With no weights captured, a loss that is back where it began."""
    if "param" in seam.case.kinds:
        return
    rows = seam.case.rows("losses", attempt=seam.attempt, step=seam.start)
    history = [row["mean"] for row in rows if row["attempt"] < seam.attempt]
    if len(history) < 5 or rows[-1]["attempt"] != seam.attempt:
        return
    now, recent = rows[-1]["mean"], median(history[-3:])
    noise = median(map(abs, np.diff(history[-10:], 2)))
    if now - recent > max((history[0] - recent) / 2, 2 * limits["factor"] * noise, abs(now) / 100):
        yield _found(
            rows[-1],
            "warning",
            f"attempt {seam.attempt} resumes with a loss of {now:.4g}, up from {recent:.4g}",
            f"over {count(len(history), 'step')} before, it had come from {history[0]:.4g}",
            causes=(*_WEIGHTS, "the data or the loss has changed; the params probe would tell"),
        )


def _find(case: Case, limits: Limits) -> Iterator[Finding]:
    if len(case.coverage) < 2:
        return
    steps: dict[str, dict[int, list[int]]] = defaultdict(dict)
    query = "SELECT kind, attempt, list(DISTINCT step) AS steps FROM summary GROUP BY ALL"
    for row in case.run.sql(query).to_pylist():
        steps[row["kind"]][row["attempt"]] = row["steps"]
    for attempt in case.coverage[1:]:
        starts = [record.first_step for record in attempt.records if record.first_step is not None]
        starts += [min(own[attempt.attempt]) for own in steps.values() if attempt.attempt in own]
        if starts:
            seam = Seam(case, attempt.attempt, min(starts), steps)
            checks = (_weights, _state, _overlap, _loss) if seam.start else (_counted_anew,)
            found = [each for check in checks for each in check(seam, limits)]
            yield from sorted(found, key=lambda each: each.severity)[:1]


BAD_RESUME = Rule(
    "bad_resume",
    _find,
    needs=lambda case: case.lacks(("params", "optimizer")) if case.coverage[1:] else [],
    causes=(),
    explains=("replayed_data", *SYMPTOMS),
    limits={"factor": 3},
)
