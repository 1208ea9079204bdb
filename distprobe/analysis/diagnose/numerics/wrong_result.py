"""`wrong_result`: a kernel or a device computes something else than its float64 reference."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import likewise, on_ranks, over_ranks
from distprobe.format.wording import numbered

_HOOKED = " (hooked)"
_DEVICE = (
    "a faulty device: run `workload=ops` on that host, or leave it out",
    "another device, driver or library version than on the other ranks",
)
_CODE = (
    "a bug in a custom kernel, backward or optimizer",
    "a kernel that computes in a narrower dtype than it takes and returns",
    "a difference that is meant: say so with register_reference, or exclude the name",
)
_HOOK = ("a hook or a replaced forward changes it; if that is meant, exclude the name",)


def _stage(row: Row) -> str:
    if row["slot"].startswith("grad."):
        return "backward"
    return "forward" if row["slot"].startswith("output") or "." in row["slot"] else "optimizer step"


def _what(row: Row) -> str:
    """The start of a message: `the backward of norm (RMSNorm) gives a gradient for weight that`."""
    slot, stage = row["slot"].removesuffix(_HOOKED), _stage(row)
    result = {
        "backward": f"a gradient for {slot.removeprefix('grad.')}",
        "forward": "an output" if slot == "output" else f"a result, {slot},",
    }.get(stage, "a weight" if slot == "param" else f"a state, {slot},")
    return f"the {stage} of {row['name']} ({row['module_type']}) gives {result} that"


def _inside(inner: Row, outer: Row) -> bool:
    """True if `inner` is a child module whose error also shows in its parent `outer`.

    That happens because a registered reference covers a module's children as well.
    """
    below = inner["name"].startswith(f"{outer['name']}.") and _stage(inner) == _stage(outer)
    return below and inner["step"] <= outer["step"] and set(outer["ranks"]) <= set(inner["ranks"])


def _evidence(row: Row, alike: list[Row]) -> Iterator[str]:
    if row["wrong"] and row["n_bad"]:
        yield f"it is not finite at {row['worst_index']}, where the float64 reference is"
    elif row["wrong"]:
        yield (
            f"on rank {row['rank']}, element {row['worst_index']} is off by "
            f"{row['error_ratio']:.3g} times what {row['dtype']} explains; "
            f"the largest error is {row['abs_max']:.3g}"
        )
    else:
        yield "every rank had the same inputs, and each is within the tolerance"
    if others := [slot for slot in row["slots"] if slot != row["slot"]]:
        yield f"also off: {', '.join(others)}"
    clean = row["n_ranks"] - len(row["ranks"])
    yield f"seen at {numbered('step', row['steps'])}" + (
        f"; right on {clean} of {row['n_ranks']} ranks" if clean else ""
    )
    yield likewise(alike)


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if not context.has_shards or "reference_error" not in context.kinds:
        return
    records = [each.record for each in context.coverage if each.record]
    same_inputs = [record.attempt for record in records if record.config.get("workload") == "ops"]
    rows = context.rows("numerics/wrong_result", limits, same_inputs=same_inputs)
    groups: dict[Any, list[Row]] = defaultdict(list)
    for row in rows:
        if not any(_inside(other, row) for other in rows):
            # One kernel that is wrong in every layer is one finding.
            kernel = row["name"] if row["attempt"] in same_inputs else row["module_type"]
            groups[kernel, frozenset(row["ranks"]), row["wrong"]].append(row)
    for alike in groups.values():
        row = alike[0]
        everywhere = len(row["ranks"]) == row["n_ranks"]
        meant = everywhere and all(slot.endswith(_HOOKED) for slot in row["slots"])
        fault = "is wrong" if row["wrong"] else "differs from the other ranks'"
        hosts = ", ".join(row["hosts"][:4]) + ", ..." * (len(row["hosts"]) > 4)
        yield finding(
            row,
            "warning" if meant else "error",
            f"{_what(row)} {fault}{on_ranks(row['ranks'])} ({hosts})",
            *_evidence(row, alike),
            causes=_HOOK if meant else _CODE if everywhere and row["wrong"] else _DEVICE,
            query=over_ranks(context, row, "host, error_ratio, worst_index, abs_max, fingerprint"),
        )


WRONG_RESULT = Rule(
    "wrong_result",
    _find,
    needs=("reference", "shards"),
    causes=_CODE,
    explains=("non_finite", "replica_drift", "not_updated", "no_gradient", *SYMPTOMS),
    limits={"ratio": 1},
)
