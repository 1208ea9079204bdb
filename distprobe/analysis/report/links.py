"""Which pictures show a finding."""

from collections.abc import Collection
from typing import Any

from distprobe.analysis.diagnose.findings import Finding

# The kind and name of each tensor that is drawn.
Drawn = Collection[tuple[str | None, str | None]]

# The picture that shows a rule best. For a rule that is not here, it is the layers' heatmap.
_BEST = {
    "replica_drift": "ranks",
    "unsynced_grads": "ranks",
    "duplicate_data": "ranks",
    "outlier_rank": "ranks",
    "missing_rank": "stacks",
    "slow_rank": "timing",
    "slow_loader": "timing",
    "memory_growth": "memory",
    "underflow": "tensor",
    "overflow_risk": "tensor",
    "growth": "tensor",
    "stale_grads": "tensor",
    "replayed_data": "tensor",
    "bad_resume": "tensor",
    "checkpoint_mismatch": "checkpoints",
}
_STATISTICS = {"overflow_risk": "abs_max", "not_updated": "zeros"}
_RELATIVE = ("spike", "growth")
# The rules that look for a sample behind their finding.
_BY_SAMPLE = ("spike", "non_finite")


def pictures_of(finding: Finding, drawn: Drawn, others: Collection[str]) -> list[str]:
    """The pictures that have something of `finding`, best first.

    `others` names those that the page has beyond the tensors' own, such as "ranks" and "stacks".
    """
    has_kind = any(kind == finding.kind for kind, _ in drawn)
    best = "operators" if finding.kind == "operator" else _BEST.get(finding.rule, "layers")
    if best in ("timing", "memory"):
        return [best if best in others else "curves"]
    offered = {
        "stacks": best == "stacks" and best in others,
        "operators": finding.kind == "operator" and "operators" in others,
        "layers": has_kind,
        "ranks": "ranks" in others and (bool(finding.ranks) or best in ("ranks", "stacks")),
        "samples": finding.rule in _BY_SAMPLE and "samples" in others,
        "tensor": (finding.kind, finding.name) in drawn,
        "kept": has_kind and finding.step is not None and "kept" in others,
        "checkpoints": best == "checkpoints",
        "coverage": finding.rule == "missing_rank",
    }
    found = sorted((name for name, has in offered.items() if has), key=lambda name: name != best)
    return found or ["curves"]


def view_of(finding: Finding) -> dict[str, Any]:
    """What web/findings.js needs to turn the pictures to `finding`."""
    place = ("rule", "step", "ranks", "kind", "name", "slot", "first_rank")
    return {
        **{key: getattr(finding, key) for key in place},
        "statistic": finding.statistic or _STATISTICS.get(finding.rule, "rms"),
        "relative": finding.rule in _RELATIVE,
    }
