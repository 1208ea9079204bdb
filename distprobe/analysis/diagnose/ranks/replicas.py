"""`replica_drift` and `unsynced_grads`: copies of one tensor that are not equal."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.ranks import undeclared
from distprobe.analysis.diagnose.wording import likewise, over_ranks, tensor
from distprobe.format.wording import count, numbered

_ACROSS_TP = (
    "sequence parallelism, with no sum of this gradient over the tensor-parallel group",
    "tensor-parallel ranks that were given different batches or dropout seeds",
)
_BEHIND = (
    "a sharded optimizer's weight that is gathered after its module has run, or never",
    "a rank that skipped the optimizer's step alone",
)
_ZEROS = (
    "a transfer between devices that delivered zeros",
    "a rank that clears or skips its gradients alone, as after an overflow that only it saw",
)


def is_local_sgd(context: RuleContext) -> bool:
    """Whether the ranks train apart for a few steps and then average their weights."""
    return bool(context.rows("ranks/averaged"))


def _first(context: RuleContext, *kinds: str) -> list[Row]:
    """The tensors of these kinds whose replicas differ, at the first step where any do.

    The first row also says how far apart they are, and whether tensor-parallel ranks differ.
    """
    rows = context.rows("ranks/disagreements", kinds=list(kinds))
    if rows:
        rows[0] |= context.rows("ranks/copies", rows[0])[0]
        rows[0]["across_tp"] |= rows[0]["dp_size"] == 1
    return rows


def _finding(
    context: RuleContext, rows: list[Row], *evidence: str, causes: tuple[str, ...] = ()
) -> Finding:
    first = rows[0]
    ranks, distance = numbered("rank", first["ranks"]), first["distance"]
    minority = 2 * len(first["ranks"]) < first["n_ranks"]
    size = "their fingerprints differ"
    if distance is not None:
        size += f", by {distance:.2g} of its norm" if distance else ", in the lowest bits"
    what = f"differs on {ranks} from its other replicas" if minority else f"differs between {ranks}"
    if first["zero_ranks"] and first["kind"] == "grad":
        first["ranks"], causes = first["zero_ranks"], causes or _ZEROS
        what = f"is all zeros on {numbered('rank', first['ranks'])}, unlike its other replicas"
    elif first["old_ranks"] and not first["all_old"] and first["kind"] == "param":
        first["ranks"], causes = first["old_ranks"], causes or _BEHIND
        what = f"is a step behind on {numbered('rank', first['ranks'])} when the forward uses it"
    return finding(
        first,
        "error",
        f"{tensor(first)} {what}",
        f"{size}; replicas differ in {count(first['n_steps'], 'captured step')}",
        "" if first["agreed_at"] is None else f"they were equal at step {first['agreed_at']}",
        likewise(rows),
        *evidence,
        causes=causes,
        query=over_ranks(context, first, "host, shard, fingerprint, l2"),
    )


def _not_gathered(context: RuleContext) -> list[Row]:
    """Updates and state that differ, unless the weights were seen to be equal afterwards.

    A sharded optimizer updates each weight on one rank, and may gather it only when it is used.
    """
    rows = _first(context, "update", "optimizer_state")
    later = "FROM tensor_rows WHERE kind = 'param' AND name = $name AND step > $step LIMIT 1"
    if rows and rows[0]["kind"] == "update":
        if context.run.sql(later, {key: rows[0][key] for key in ("name", "step")}):
            return []
    return rows


def _drift(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    yield from undeclared.drift(context)
    weights = _first(context, "param", "saved_param") or _not_gathered(context)
    if not weights or is_local_sgd(context):
        return
    for grad in _first(context, "grad")[:1]:
        if grad["across_tp"] and grad["step"] < weights[0]["step"] + (
            weights[0]["kind"] != "param"
        ):
            cause = f"{tensor(grad)} differs between tensor-parallel ranks from step {grad['step']}"
            # Gradients differ from that parameter on, all the way back to the first layer.
            weights.sort(key=lambda row: row["name"] != grad["name"])
            weights[0] |= context.rows("ranks/copies", weights[0])[0]
            yield _finding(context, weights, cause, causes=_ACROSS_TP)
            return
        # An update can only differ as its gradient does.
        if (
            weights[0]["kind"] in ("update", "optimizer_state")
            and grad["step"] <= weights[0]["step"]
        ):
            return
    yield _finding(context, weights)


def _unsynced(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = _first(context, "grad")
    if not rows or is_local_sgd(context):
        return
    if not rows[0]["across_tp"]:
        yield _finding(context, rows)
    elif not any(_drift(context, limits)):
        yield _finding(context, rows, causes=_ACROSS_TP)


REPLICA_DRIFT = Rule(
    "replica_drift",
    _drift,
    needs=("params",),
    causes=(
        "a flipped bit or a faulty device, if it is one rank",
        "ranks that initialise, load, clip or schedule differently",
    ),
    explains=("unsynced_grads", "bad_reduction", "bad_resume", *SYMPTOMS),
)
UNSYNCED_GRADS = Rule(
    "unsynced_grads",
    _unsynced,
    needs=("grads",),
    causes=(
        "forward goes through model.module, and so around DDP",
        "the step's last backward runs under no_sync",
        "a rank changes its gradient after the reduction",
    ),
    explains=("replica_drift", "bad_reduction", "stale_grads", "bad_resume", *SYMPTOMS),
)
