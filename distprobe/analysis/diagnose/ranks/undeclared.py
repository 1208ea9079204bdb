"""`replica_drift` in a job that is parallel by hand, and says nowhere which ranks hold copies."""

import re
from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Row, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import likewise, over_ranks, tensor
from distprobe.format.wording import count, numbered

# Experts differ between ranks on purpose, even if one seed made them all.
_EXPERT = re.compile(r"expert|(^|[._])moe($|[._])", re.IGNORECASE)
_GRADIENTS_DIFFER = (
    "SELECT step FROM shards WHERE kind = 'grad' AND name = $name AND attempt = $attempt "
    "AND step <= $step GROUP BY step HAVING count(DISTINCT fingerprint) > 1 ORDER BY step"
)
_LEFT_OUT = (
    "the all-reduce of gradients leaves it out, as often under sequence parallelism",
    "only some ranks clip or scale it",
)
_NEVER_REDUCED = (
    "the model is not wrapped in DDP, and its gradients are never all-reduced",
    "each rank trains a model of its own on purpose",
)


def _module(row: Row) -> tuple[int, str]:
    return row["attempt"], row["name"].rpartition(".")[0]


def _role(row: Row) -> tuple[str | None, str]:
    return row["module_type"], row["name"].rpartition(".")[2]


def drift(context: RuleContext) -> Iterator[Finding]:
    rows = context.rows("ranks/undeclared") if context.n_unplaced and context.has_shards else []
    # The pieces of a split layer's bias all start as zeros.
    split = {_module(row) for row in rows if not row["starts_equal"]}
    replicas = [r for r in rows if _module(r) not in split and not _EXPERT.search(r["name"])]
    kept = [row for row in replicas if row["step"] is None and row["trained"]]
    # Weights that become equal again are being averaged, as in local SGD.
    parted = [row for row in replicas if row["step"] is not None and not row["rejoins"]]
    # Pieces that start as one constant look like replicas, unless their like are kept equal.
    roles = {_role(row) for row in kept}
    certain = [row for row in parted if kept and (not row["constant"] or _role(row) in roles)]
    # A normalisation layer is seldom split, so that is worth a warning.
    parted = certain or [row for row in parted if not kept or "Norm" in (row["module_type"] or "")]
    if not parted:
        return
    first: Row = {**parted[0], "kind": "param"}
    unsummed = context.run.sql(
        _GRADIENTS_DIFFER, {k: first[k] for k in ("attempt", "name", "step")}
    )
    others = f"{count(len(kept), 'other trained parameter')} stayed equal"
    yield finding(
        first | {"step": unsummed["step"][0].as_py()} if unsummed else first,
        "error" if certain else "warning",
        f"{tensor(first)} started equal on {numbered('rank', first['ranks'])} and now differs"
        + (", since its gradient is not the same on all" if unsummed else ""),
        f"it was equal at step {first['first_step']}, and differs in "
        f"{count(first['n_steps'], 'captured step')}",
        others if kept else "no trained parameter stayed equal",
        likewise(parted),
        causes=(_LEFT_OUT if kept else _NEVER_REDUCED) if unsummed else (),
        query=over_ranks(context, first, "host, fingerprint, l2"),
    )
