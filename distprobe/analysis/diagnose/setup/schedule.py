"""`bad_schedule`: a learning rate that moves too fast, or that its scheduler never moves."""

from collections.abc import Iterator
from statistics import median_low

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import NOT_LEARNING, about, facts, grouped, needs_setup
from distprobe.analysis.diagnose.wording import over_steps
from distprobe.format.wording import count

# The step, the severity, the message, the evidence and the likely cause.
Verdict = tuple[int, str, str, str, str]
_TOO_FAST = (
    "the scheduler is stepped more often than its length allows for: for each process, "
    "micro-batch or batch, where it counts steps or epochs"
)
_TOO_SELDOM = "it counts steps, and is stepped once an epoch"
_STEPS = 10


def _pace(scheduler: Row) -> float:
    """How often it is stepped for each of the job's steps."""
    moved = scheduler.get("position", 0) - scheduler.get("started_at", 0)
    return float(moved / max(1, scheduler["updates"] - 1))


def _runs_out(rate: Row, schedulers: list[Row], limits: Limits) -> Verdict | None:
    since, pace = rate["low_since"], max(map(_pace, schedulers), default=0)
    paced = (
        f"; its scheduler takes {pace:.3g} steps for each of the optimizer's" if pace > 1.2 else ""
    )
    if since is not None:
        idle, steps = (rate["last_step"] - start + 1 for start in (since, rate["step"]))
        # A steep decay may be meant to spend its last part near 0, but not at 0.
        share = limits["share"] * (2 if rate["last"] else 1)
        if idle >= max(5, share * steps):
            low = "under 0.1% of its peak" if rate["last"] else "0"
            message = f"the learning rate is {low} for the last {idle:,} of {steps:,} steps"
            seen = f"it peaked at {rate['peak']:.3g}, and is now {rate['last']:.3g}{paced}"
            return (
                since,
                "error" if rate["alone"] and not rate["last"] else "warning",
                f"{message}: the schedule ran out early",
                seen,
                _TOO_FAST,
            )
    for each in schedulers if len(schedulers) == 1 else ():
        if "overran" in each and each["position"] > 1.25 * each["period"] + 1:
            message = "the learning rate rises again, since its cosine schedule ran out early"
            seen = f"{each['type']} has T_max={each['period']}, and took {each['position']:,} steps"
            return each["overran"], "warning", message, seen, _TOO_FAST
    return None


def _stands_still(rate: Row, schedulers: list[Row], epochs: int) -> Verdict | None:
    if rate["updates"] < _STEPS or not schedulers:
        return None
    name, held = schedulers[0]["type"], f"{rate['last']:.3g} for {count(rate['updates'], 'step')}"
    warming = rate["peak"] < 0.5 * (rate["base"] or 0)
    if not rate["changes"] and rate["alone"] and any(each["changes"] > 1 for each in schedulers):
        message = f"{name} sets the rate of another optimizer than the one that trains"
        cause = "the optimizer was built again after the scheduler"
        return rate["step"], "warning", message, f"the rate stays at {held}", cause
    unmoved = rate["base"] is not None and not any(each.get("position") for each in schedulers)
    # One that counts epochs has its first step only after the first of them.
    if (
        not rate["changes"]
        and unmoved
        and (not rate["last"] or epochs > 2 or (warming and epochs != 1))
    ):
        message = f"the scheduler, a {name}, is never stepped, so the learning rate stays at {held}"
        seen = f"the optimizer was given a rate of {rate['base']:.3g}"
        severity = "warning" if rate["last"] else "error"
        return rate["step"], severity, message, seen, "nothing calls scheduler.step()"
    if rate["changes"] and rate.get("starts_at_zero", 0) >= 5 and max(map(_pace, schedulers)) < 0.5:
        idle = count(rate["starts_at_zero"], "step")
        message = f"the scheduler is stepped too seldom, so the rate is 0 for the first {idle}"
        seen = f"{name} takes {max(map(_pace, schedulers)):.2g} steps for each of the optimizer's"
        return rate["step"], "warning", message, seen, _TOO_SELDOM
    rising = rate["last"] == rate["peak"] > rate["first"]
    if rising and rate["peak"] < 0.25 * (rate["base"] or 0) and rate["ended"]:
        if (pace := max(map(_pace, schedulers))) < 0.5:
            message = "the scheduler is stepped too seldom, so the warm-up never ends"
            seen = (
                f"at {pace:.2g} of the optimizer's pace, the rate reached only {rate['peak']:.3g}"
            )
            return (
                rate["step"],
                "warning",
                message,
                seen,
                _TOO_SELDOM,
            )
    return None


def _per_micro_batch(rate: Row, schedulers: list[Row], passes: int, ranks: int) -> Verdict | None:
    # Accelerate steps a scheduler once for each process. A schedule whose length counts
    # micro-batches is still decaying when the job ends.
    if passes < 2 or passes == ranks or rate["updates"] < _STEPS or rate["last"] < rate["peak"]:
        return None
    for each in schedulers if rate["changes"] and rate["alone"] else ():
        if round(_pace(each)) == passes:
            message = (
                f"the scheduler is stepped on each of a step's {passes} micro-batches, so its "
                f"warm-up and schedule pass {passes} times too fast"
            )
            seen = f"{each['type']} took {each['position']:,} steps in {rate['updates']:,} updates"
            cause = "step it with the optimizer, unless its length counts micro-batches"
            return rate["step"], "warning", message, seen, cause
    return None


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    schedulers, loaders = (grouped(facts(context, k), "rank") for k in ("scheduler", "loader"))
    ended = bool(context.coverage) and not context.coverage[-1].unfinished
    updates = facts(context, "update")
    alone = all(update["optimizers"] == 1 for update in updates)
    passes = median_low([update["passes"] for update in updates] or [0])
    ranks = len(context.coverage[-1].ranks) if context.coverage else 0
    found = []
    for rank, rates in grouped(facts(context, "rate"), "rank").items():
        epochs = max((loader["epochs"] for loader in loaders[rank]), default=0)
        for rate in rates:
            rate |= {"alone": alone and len(rates) == 1, "ended": ended}
            verdict = _runs_out(rate, schedulers[rank], limits)
            verdict = verdict or _per_micro_batch(rate, schedulers[rank], passes, ranks)
            if verdict := verdict or _stands_still(rate, schedulers[rank], epochs):
                found.append((rate | {"step": verdict[0]}, verdict))
    if found:
        first, (_, severity, message, seen, cause) = found[0]
        tensor = {"kind": "update", "name": first["name"] or "model"}
        query = over_steps(first | tensor, "lr, l2")
        rows = [rate for rate, _ in found]
        yield about(rows, tensor, severity, message, seen, causes=(cause,), query=query)


BAD_SCHEDULE = Rule(
    "bad_schedule",
    _find,
    needs=needs_setup,
    causes=(),
    explains=NOT_LEARNING,
    limits={"share": 0.2},
)
