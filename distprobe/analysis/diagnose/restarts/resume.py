"""`bad_resume`: a restarted job whose weights or optimizer state are not where it left off."""

import math
from collections.abc import Iterator
from statistics import median

import numpy as np

from distprobe.analysis.database import literal
from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.restarts.resume_points import (
    ResumePoint,
    Snapshot,
    apart,
    changed,
    distance,
    pairs,
    relative,
    resume_points,
    step_of,
)
from distprobe.analysis.diagnose.wording import likewise, tensor
from distprobe.format.wording import count

_WEIGHTS = (
    "the weights were not loaded, or load_state_dict(strict=False) matched too few names",
    "another checkpoint was loaded, or one that was saved in a lower precision",
)
_STATE = (
    "the optimizer's state was not saved or not loaded",
    "the optimizer was built again after loading",
)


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


def _counted_anew(point: ResumePoint, limits: Limits) -> Iterator[Finding]:
    """Finds an attempt that counts from step 0 although it loaded trained weights."""
    new, initial = point.first("param"), point.initial()
    for kind in ("saved_param", "param") if step_of(new) == 0 else ():
        for attempt, step in point.earlier(kind)[:-4:-1]:
            gap = apart(new, point.at(kind, attempt, step))
            if step > 0 and (gap < 0.5 * apart(new, initial) if initial else gap == 0):
                adam = any(row["eps"] for row in point.first("grad").values())
                restored = any(fact["steps"] for fact in point.facts("moments", point.attempt))
                fresh = adam and point.facts("optimizer", point.attempt) and not restored
                lost = "not its optimizer state, so it " if fresh else ""
                yield _found(
                    next(iter(new.values())),
                    "error" if adam or point.earlier("optimizer_state") else "warning",
                    f"attempt {point.attempt} has the weights from about step {step} of attempt "
                    f"{attempt}, but {lost}starts again at step 0",
                    f"they are {gap:.2g} of their norm from those, and no optimizer state gave it "
                    "a later step",
                    causes=(*_STATE, "the optimizer has no state; then set start_step"),
                )
                return


def _wrong_weights(
    point: ResumePoint, step: int, limits: Limits
) -> tuple[list[tuple[Row, Row]], bool]:
    """The weights that are not where the parent left them, and whether that is known exactly."""
    new, old = point.first("param"), point.before("param", step)
    if step == point.start:
        if step_of(old) == step:
            return changed(new, old), True
        if saves := [save for save in point.saves(point.parent, step - 1) if pairs(new, save)]:
            return min((changed(new, save) for save in saves), key=len), True
        updates = point.at("update", point.parent, step - 1) if step_of(old) == step - 1 else {}
        due = {
            key: row
            | {"sketch": np.add(row["sketch"], updates[key]["sketch"]).tolist(), "step": step}
            for key, row in old.items()
            if row["sketch"] and updates.get(key, {}).get("sketch")
        }
        if due:
            return [
                (a, b) for a, b in pairs(new, due) if a["sketch"] and relative(a, b) > 1e-4
            ], True
    if (moved := changed(new, old)) and apart(new, point.initial()) == 0:
        return moved, False
    # Weights move on, and after a restart not bit for bit, but no faster than they did.
    older, wrong = point.before("param", step, back=1), []
    for a, b in moved:
        c = older.get((a["name"], a["slot"], a["first_rank"]))
        if c and a["numel"] >= 64 and (pace := distance(b, c) / (b["step"] - c["step"])):
            reach = limits["factor"] * pace * (step - b["step"] + step - point.start)
            wrong += [(a, b)] if distance(a, b) > reach and relative(a, b) > 1e-3 else []
    return wrong if 4 * len(wrong) >= sum(a["numel"] >= 64 for a, _ in moved) else [], False


def _weights(point: ResumePoint, limits: Limits) -> Iterator[Finding]:
    """Finds weights that are not those which the earlier attempt had at this step."""
    new = point.first("param")
    if (step := step_of(new)) is None:
        return
    # Jobs number a checkpoint by the step that made it, or by the next.
    for kind, due in (("param", step), ("saved_param", step - 1)):
        for attempt, near in point.earlier(kind):
            old = point.at(kind, attempt, near) if abs(near - due) <= 1 else {}
            if pairs(new, old) and not changed(new, old):
                return
    wrong, exact = _wrong_weights(point, step, limits)
    if not wrong:
        return
    a, b = max(wrong, key=lambda pair: (pair[0]["numel"] >= 64, relative(*pair)))
    reset = apart(new, point.initial()) == 0
    yield _found(
        a,
        "error" if reset or relative(a, b) > (0.01 if exact else 0.5) else "warning",
        f"attempt {point.attempt} does not resume with the weights that attempt {point.parent} had",
        f"{tensor(a)} is {relative(a, b):.2g} of its norm from what it was at step {b['step']}",
        "the weights are those of step 0" if reset else "",
        likewise([a, *(row for row, _ in wrong)]),
        causes=_WEIGHTS,
    )


def _angle(state: Snapshot, grads: Snapshot) -> float:
    """The median of 1 - cos(momentum, gradient). It is 0 on a fresh optimizer's first step."""
    angles = []
    for (name, slot, stage), row in state.items():
        a, b = row["sketch"], grads.get((name, "", stage), {}).get("sketch")
        if slot in ("exp_avg", "momentum_buffer") and a and b and row["numel"] >= 16:
            if norms := math.hypot(*a) * math.hypot(*b):
                angles.append(1 - float(np.dot(a, b)) / norms)
    return median(angles) if angles else math.nan


def _state(point: ResumePoint, limits: Limits) -> Iterator[Finding]:
    """Finds optimizer state that was reset, or that is not the earlier attempt's."""
    new = point.first("optimizer_state")
    if (step := step_of(new)) is None or not (old := point.before("optimizer_state", step)):
        return
    last = next(iter(old.values()))
    gap, both = step - last["step"], pairs(new, old)
    squares = [(a, b) for a, b in both if a["slot"] in ("exp_avg_sq", "square_avg") and b["mean"]]
    kept = median(a["mean"] / b["mean"] for a, b in squares) if squares else 1
    grads, old_grads = (
        point.at("grad", point.attempt, step),
        point.at("grad", last["attempt"], last["step"]),
    )
    # A second moment loses at most a tenth of itself in a step.
    if kept < 0.6 * 0.9**gap:
        row, line = (
            squares[0][0],
            f"second moments are {kept:.2g} times those of step {last['step']}",
        )
    elif 1000 * max(_angle(new, grads), 1e-9) < _angle(old, old_grads):
        row, line = next(iter(new.values())), "momentum holds this step's gradient and no other"
    elif not gap and step == point.start and apart(new, old) > 0.01 + 10 * apart(grads, old_grads):
        row = max(both, key=lambda pair: distance(*pair))[0]
        line = f"with the same gradients, it is {apart(new, old):.2g} of its norm from the earlier"
    else:
        return
    message = f"attempt {point.attempt} does not resume with the optimizer state of attempt "
    yield _found(row, "error", message + str(last["attempt"]), line, causes=_STATE)


def _schedule(point: ResumePoint, limits: Limits) -> Iterator[Finding]:
    """Finds a scheduler that counts from its start again, at the rate that it first gave."""
    for new in point.facts("scheduler", point.attempt):
        earlier = (f for n in range(point.attempt) for f in point.facts("scheduler", n))
        old = next((f for f in earlier if f["type"] == new["type"] and f["changes"]), None)
        if old is None or "position" not in old or "position" not in new:
            continue
        pace = (old["position"] - old["started_at"]) / max(1, old["last_step"] - old["step"])
        due = old["started_at"] + int(pace * (new["step"] - old["step"]))
        again = new["started_at"] <= old["started_at"] and math.isclose(new["first"], old["first"])
        if again and due > new["started_at"] + 2:
            names = (rate["name"] for rate in point.facts("rate", point.attempt))
            name = next(names, None) or "model"
            yield _found(
                new | {"kind": "update", "name": name, "attempt": point.attempt},
                "warning",
                f"attempt {point.attempt} does not resume its scheduler, so the learning rate "
                "starts again from the beginning",
                f"its {new['type']} has counted {count(new['started_at'], 'step')}, where about "
                f"{due:,} were due",
                f"the rate is {new['first']:.3g}, as after step {old['step']}",
                causes=("the scheduler's state was not saved or not loaded",),
            )
            return


def _overlap(point: ResumePoint, limits: Limits) -> Iterator[Finding]:
    """For a step that both attempts ran, finds another learning rate or another update."""
    new, old = point.at("grad", point.attempt, point.start), point.before("grad", point.start)
    if step_of(old) != point.start:
        return
    for key, row in new.items():
        rates = row["lr"], old.get(key, row)["lr"]
        if None not in rates and not math.isclose(*rates, rel_tol=1e-3):
            yield _found(
                row,
                "warning",
                f"attempt {point.attempt} runs step {point.start} at another learning rate",
                f"it is {rates[0]:.3g}, and was {rates[1]:.3g}",
                causes=(
                    "the scheduler's state was not restored",
                    "the rate was changed on purpose",
                ),
            )
            return
    after = point.at("grad", point.attempt, point.start + 1)
    old_after = point.before("grad", point.start + 1)
    if step_of(old_after) == point.start + 1 and apart(new, old) == 0:
        if (gap := apart(after, old_after)) > 0.01 and "optimizer_state" not in point.context.kinds:
            yield _found(
                next(iter(new.values())),
                "warning",
                f"attempt {point.attempt} repeats step {point.start} exactly, but not its update",
                f"the next step's gradients are {gap:.2g} of their norm from the earlier ones",
                causes=_STATE,
            )


def _loss(point: ResumePoint, limits: Limits) -> Iterator[Finding]:
    """For a run with no weights captured, finds a loss that jumped back up on resuming."""
    if "param" in point.context.kinds:
        return
    rows = point.context.rows("restarts/losses", attempt=point.attempt, step=point.start)
    history = [row["mean"] for row in rows if row["attempt"] < point.attempt]
    if len(history) < 5 or rows[-1]["attempt"] != point.attempt:
        return
    now, recent = rows[-1]["mean"], median(history[-3:])
    noise = median(map(abs, np.diff(history[-10:], 2)))
    if now - recent > max((history[0] - recent) / 2, 2 * limits["factor"] * noise, abs(now) / 100):
        yield _found(
            rows[-1],
            "warning",
            f"attempt {point.attempt} resumes with a loss of {now:.4g}, up from {recent:.4g}",
            f"over {count(len(history), 'step')} before, it had come from {history[0]:.4g}",
            causes=(*_WEIGHTS, "the data or the loss has changed; the params probe would tell"),
        )


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if len(context.coverage) < 2:
        return
    for point in resume_points(context):
        checks = (_weights, _state, _schedule, _overlap, _loss) if point.start else (_counted_anew,)
        found = [each for check in checks for each in check(point, limits)]
        yield from sorted(found, key=lambda each: each.severity)[:1]


BAD_RESUME = Rule(
    "bad_resume",
    _find,
    needs=lambda context: context.lacks(("params", "optimizer")) if context.coverage[1:] else [],
    causes=(),
    explains=("replayed_data", *SYMPTOMS),
    limits={"factor": 3},
)
