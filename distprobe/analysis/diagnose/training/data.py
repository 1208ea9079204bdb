"""Rules for batches that repeat across ranks or over time, or that hold nothing."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import on_ranks, over_ranks, over_steps, tensor
from distprobe.format.wording import count, numbered


def _share_gradients(context: RuleContext) -> bool:
    """Whether ranks of an unknown layout are data-parallel, as far as their gradients show."""
    query = "SELECT bool_and(rank_rms_min = rank_rms_max) FROM tensor_rows WHERE kind = 'grad'"
    return bool(context.run.sql(query)[0][0].as_py())


def _duplicates(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    kind = "input" if "input" in context.kinds else "activation"
    rows = context.rows(
        "training/duplicate_data" if context.has_shards else "training/duplicate_summary",
        limits,
        kind=kind,
    )
    # An early output may be the same for any batch, as an embedding of positions is.
    if not rows or (kind == "activation" and not _all_outputs_alike(context, rows[0]["step"])):
        return
    first = rows[0]
    if not (first["dp_known"] or _share_gradients(context)):
        return
    same = ("step", "name", "slot", "first_rank")
    ranks = [r for row in rows if all(row[k] == first[k] for k in same) for r in row["ranks"]]
    who = f"data-parallel {numbered('rank', ranks)}" if ranks else "all data-parallel ranks"
    what = "the same batch" if first["whole_batch"] else f"the same {first['slot']}"
    certain = first["whole_batch"] and first["varies"] and first["dp_known"]
    yield finding(
        first,
        "error" if certain else "warning",
        f"{who} get {what}",
        f"{tensor(first)} is equal on them in {count(first['n_steps'], 'captured step')} in a row",
        "" if first["varies"] else "it is not seen to change, so this may be meant",
        ""
        if first["dp_known"]
        else "the layout is not known; tensor-parallel ranks do share a batch",
        ranks=ranks,
        query=over_ranks(context, first, "dp_rank, fingerprint"),
    )


def _all_outputs_alike(context: RuleContext, step: int) -> bool:
    query = (
        "SELECT bool_and(rank_rms_min = rank_rms_max) FROM tensor_rows"
        " WHERE kind = 'activation' AND step = ?"
    )
    return bool(context.run.sql(query, [step])[0][0].as_py())


def _replays(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if "input" not in context.kinds:
        return
    for row in context.rows("training/replayed_data", limits, has_shards=context.has_shards):
        resumed = row["across_attempts"]
        steps = f"steps {row['step']}-{row['last_step']}"
        yield finding(
            row,
            "warning",
            f"{steps} repeat the batches from step {row['source_step']} on, in the same order",
            f"{tensor(row)} has the same fingerprints in {count(row['n_steps'], 'captured step')}",
            f"the repeat begins in attempt {row['attempt']}, after a restart" if resumed else "",
            causes=("the resume did not restore the data loader's position",) if resumed else (),
            query=over_steps(row | {"step": row["source_step"]}, "attempt, fingerprint"),
        )


def _empty(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if "input" in context.kinds and context.has_shards:
        if rows := context.rows("training/empty_batch"):
            first = rows[0]
            ranks = [row["rank"] for row in rows if row["step"] == first["step"]]
            yield finding(
                first,
                "warning",
                f"a batch is empty{on_ranks(ranks)}: {tensor(first)} is all zeros",
                f"it had values in {count(first['n_before'], 'captured step')} before",
                f"a batch is empty in {count(len({row['step'] for row in rows}), 'captured step')}",
                ranks=ranks,
                query=over_ranks(context, first, "host, abs_max, numel"),
            )


EMPTY_BATCH = Rule(
    "empty_batch",
    _empty,
    needs=("inputs", "shards"),
    causes=(
        "a copy between devices that delivers zeros, or that is read before it has finished",
        "a loader that returns zeros for samples that it cannot read",
    ),
    explains=(*SYMPTOMS, "replayed_data", "no_gradient"),
)
DUPLICATE_DATA = Rule(
    "duplicate_data",
    _duplicates,
    needs=("inputs", "shards"),
    causes=("the data loader has no DistributedSampler", "every rank seeds its data alike"),
    explains=("replayed_data",),
    limits={"steps": 3},
)
REPLAYED_DATA = Rule(
    "replayed_data",
    _replays,
    needs=("inputs",),
    causes=(
        "DistributedSampler.set_epoch is never called",
        "the data is not shuffled, or is seeded anew for each epoch",
    ),
    limits={"steps": 3},
)
