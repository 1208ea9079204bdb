"""Follows a NaN or Inf back to the operator that made it, or says how to capture that."""

import re
import shlex
from dataclasses import replace

from distprobe.analysis.diagnose.context import Row, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import tensor
from distprobe.analysis.operators import operator_in_words, operators_of
from distprobe.format.wording import count

# The kinds of row whose values an operator of the same step has computed.
_COMPUTED = ("activation", "logged", "activation_grad", "local_grad", "unclipped_grad", "grad")
# These put -inf into a mask on purpose.
_MASKING = re.compile(r"masked_fill|full|fill|scalar_tensor|where|tri[ul]|attention")


def _made_by(row: Row, bad: dict[int, Row], column: str) -> Row:
    """The first operator in the unbroken chain of results that brought `column` into `row`."""
    while earlier := [bad[n] for n in row["inputs"] if n in bad and bad[n][column]]:
        row = earlier[0]
    return row


def first_operators(context: RuleContext, first: Row) -> list[Row]:
    """The operator whose result first held what the tensor `first` holds.

    If it made a NaN out of an Inf, the operator that made the Inf comes before it.
    """
    if "operator" not in context.kinds or first["rank"] is None or first["kind"] not in _COMPUTED:
        return []
    attempt, step, rank = (first[key] for key in ("attempt", "step", "rank"))
    rows = operators_of(context.run, attempt, step, rank, "n_nan, n_inf, numel, min, max")
    bad = {row["number"]: row for row in rows if row["n_nan"] or row["n_inf"]}
    column = "n_nan" if first["n_nan"] else "n_inf"
    # The loss gets its row at the end of the step, and comes out of forward.
    before = [
        row
        for row in bad.values()
        if row[column] and row["seq"] < first["seq"] and ("backward_of" in row) == first["is_grad"]
    ]
    if not before:
        return []
    if first["kind"] == "logged" or first["is_reduced_grad"]:
        # Later operators may only have worked on the loss or the gradients, as clipping does.
        before = [row for row in before if row["numel"] == first["numel"]][:1] or before
    origin = _made_by(before[-1], bad, column)
    overflow = _made_by(origin, bad, "n_inf")
    chain = (
        [origin]
        if overflow is origin or _MASKING.search(overflow["operator"])
        else [overflow, origin]
    )
    by_number = {row["number"]: row for row in rows}
    return [
        row | {"given": [by_number[n] for n in row["inputs"] if n in by_number]} for row in chain
    ]


def _holds(row: Row) -> str:
    return "NaN" if row["n_nan"] else "Inf"


def with_operators(found: Finding, made: list[Row], first: Row, where: str) -> Finding:
    """`found`, which is about the tensor `first`, as a finding about the operator that began it."""
    origin, evidence = made[0], []
    for row in made:
        inner = f", in its {row['operator']}," if "backward_of" in row else ""
        amount = f"{row['n_nan'] or row['n_inf']:,} {_holds(row)}"
        evidence.append(
            f"{operator_in_words(row)}{inner} gives {amount} among {count(row['numel'], 'value')}"
        )
    for given in origin["given"]:
        if given["min"] is not None:
            masked = f" and {given['n_inf']:,} Inf" if given["n_inf"] else ""
            evidence.append(
                f"{operator_in_words(given)} had given it values from {given['min']:.3g} to "
                f"{given['max']:.3g}{masked}"
            )
    if min(origin["inputs"], default=0) < 0:
        evidence.append("it may only pass it on from an operator that was not captured")
    return replace(
        found,
        kind="operator",
        name=origin["name"],
        slot=origin["slot"],
        message=f"first {_holds(origin)} from {operator_in_words(origin)}{where}",
        evidence=(
            *evidence,
            f"it reaches {tensor(first)}",
            *found.evidence,
        ),
        causes=(
            "its input is outside its domain, or it overflows: clamp it, or use a stable form",
            "a masked or unused result still has a gradient, so guard the input and not the output",
        )[: 2 if "backward_of" in origin else 1],
        query="SELECT seq, name, slot, min, max, n_nan, n_inf FROM latest_shards WHERE step = "
        f"{origin['step']} AND rank = {origin['rank']} AND seq BETWEEN {origin['seq'] - 5} AND "
        f"{origin['seq'] + 5} ORDER BY seq",
    )


def capture_command(context: RuleContext, first: Row) -> str:
    """The command that runs the job again, with the operators of this step and rank captured."""
    if first["kind"] not in _COMPUTED:
        return ""
    keys = f"'+probe=[health,operators]' steps={first['step']}"
    if first["rank"] is not None and not first["is_reduced_grad"]:
        keys += f" probe.operators.ranks={first['rank']}"
    records = (each.record for each in context.coverage if each.attempt == first["attempt"])
    command = next((record.config.get("command") for record in records if record), None)
    is_command = isinstance(command, list) and all(isinstance(word, str) for word in command)
    return f"distprobe run {keys} -- {shlex.join(command or ()) if is_command else 'YOUR COMMAND'}"
