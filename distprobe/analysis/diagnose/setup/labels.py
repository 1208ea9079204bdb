"""`masked_labels` and `misaligned_labels`: labels that teach nothing, or the wrong token."""

from collections.abc import Iterator, Sequence

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    NOT_LEARNING,
    about,
    facts,
    grouped,
    model_input,
    needs_setup,
    passes,
)
from distprobe.format.wording import count

# The first of the offsets at which the probe compares labels with tokens.
_FIRST_OFFSET = -2


def _total(rows: Sequence[Row], key: str) -> int:
    return sum(row[key] for row in rows)


def _fit(rows: Sequence[Row], offset: int) -> float:
    """The share of the labels that equal the token so many positions on."""
    at = offset - _FIRST_OFFSET
    compared = sum(row["compared"][at] for row in rows)
    return sum(row["equal"][at] for row in rows) / compared if compared >= 16 else 0.0


def _all_masked(context: RuleContext) -> Iterator[Finding]:
    batches = [p for update in facts(context, "update") for p in passes(update) if "counted" in p]
    steps = grouped(batches, "step")
    # One rank's piece of a long sequence may well be all prompt, but its mean would be 0/0.
    empty = [
        batch
        for batch in batches
        if not batch["counted"]
        and (batch.get("is_mean") or not _total(steps[batch["step"]], "counted"))
    ]
    if not empty:
        return
    first, always = empty[0], len(empty) == len(batches)
    yield about(
        empty if always else grouped(empty, "step")[first["step"]],
        model_input(context, "labels"),
        "error" if always else "warning",
        "every label is masked, so the loss has nothing to learn from"
        if always
        else "every label of one batch is masked, so its loss has nothing to average",
        f"all {first['labels']:,} labels equal the ignore_index, {first['ignore_index']}",
        f"this holds in {len(empty)} of the first {len(batches)} batches",
        causes=(
            "truncation cuts off the answers, which alone carry labels",
            "the collator does not find the response template in the tokens",
        ),
    )


def _next_token_batches(context: RuleContext) -> list[Row]:
    rows = facts(context, "alignment")
    return rows if _fit(rows, 1) >= 0.98 else []


def _end_masked(context: RuleContext, rows: list[Row]) -> Iterator[Finding]:
    n_rows, known = _total(rows, "rows"), rows[0]["end_tokens"]
    cut = [row for row in rows if row["has_mask"] and row["ends_cut"]]
    # A chat template masks the newline that follows its end token, which is the same in each row.
    before = {row[key] for row in cut for key in ("before_end_min", "before_end_max")}
    same = len({row["end"] for row in cut}) == 1 and not _total(cut, "ends_taught")
    if (
        same
        and _total(cut, "ends_cut") >= max(4, n_rows / 4)
        and (len(before) > 1 or cut[0]["end"] in known)
    ):
        token, severity = cut[0]["end"], "error"
        seen = f"{_total(cut, 'ends_cut')} of {n_rows} sequences end in it, and it is never a label"
    else:
        cut = [row for row in rows if row["rows_filled"]]
        if not cut or any(row["filler"] not in known or row["filler_taught"] for row in cut):
            return
        if _total(cut, "rows_filled") < max(4, n_rows / 4) or before & set(known) or len(known) > 1:
            return
        token, severity = cut[0]["filler"], "warning"
        seen = f"it pads {_total(cut, 'rows_filled')} of {n_rows} sequences, and is never a label"
    yield about(
        cut,
        model_input(context, "labels", ""),
        severity,
        f"the end token (id {token}) is masked out of the labels with the padding, so the model "
        "never learns to stop",
        seen,
        causes=("pad_token is the eos_token, and the collator masks labels by the padding's id",),
    )


def _end_absent(context: RuleContext, rows: list[Row]) -> Iterator[Finding]:
    """Samples of their own lengths, as against windows of a long text, that nothing closes."""
    n_rows = _total(rows, "rows")
    if n_rows < 32 or any(row["end_labels"] != 0 for row in rows):
        return
    if _total(rows, "rows_short") >= n_rows / 2 > _total(rows, "commonest_final"):
        yield about(
            rows,
            model_input(context, "labels", ""),
            "warning",
            "no sample ends in the end token, so the model never learns to stop",
            f"id {rows[0]['end_tokens'][0]} is no label in {count(n_rows, 'padded sequence')}",
            causes=("the tokenizer adds no eos_token, and the data has none",),
        )


def _prompt_astray(context: RuleContext, rows: list[Row]) -> Iterator[Finding]:
    rows = [row for row in rows if row["has_mask"]]
    bare, prompted = _total(rows, "rows_left_bare"), _total(rows, "rows_prompted")
    if min(bare, prompted) >= 4 and not _total(rows, "rows_whole_bare"):
        yield about(
            rows,
            model_input(context, "labels", ""),
            "warning",
            "the prompt's mask falls on the left padding, so shorter samples train on their prompt",
            f"{prompted} sequences have a masked prompt, and {bare}, all padded on the left, none",
            causes=("the labels are masked by column, which takes padding on the right",),
        )


def _lost_at_the_cut(context: RuleContext, rows: list[Row]) -> Iterator[Finding]:
    """Ranks that load one batch, each take a piece of its sequences, and label no piece's end."""
    loaders = [own[0] for own in grouped(facts(context, "loader"), "rank").values()]
    firsts = grouped(rows, "step")[rows[0]["step"]]
    if len(loaders) < 2 or any(each["fields"] != loaders[0]["fields"] for each in loaders):
        return
    lengths = [shape[1] for shape in loaders[0].get("shapes", ()) if len(shape) == 2]
    if not lengths or any(2 * row["width"] > max(lengths) + 2 for row in firsts):
        return
    if len({row["token_sum"] for row in firsts}) > 1 and not _total(rows, "last_labelled"):
        if _total(rows, "before_last_labelled") >= 16:
            yield about(
                rows,
                model_input(context, "labels", ""),
                "warning",
                "the labels are shifted after the sequences are split between the ranks, so one is "
                "lost at each cut",
                f"each rank has {firsts[0]['width']:,} of {max(lengths):,} positions, and its last "
                "one never has a label",
                causes=("shift the labels before they are split, and pass them as shift_labels",),
            )


def _masked(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if found := list(_all_masked(context)):
        yield from found
        return
    if not (rows := _next_token_batches(context)):
        return
    yield from list(_end_masked(context, rows)) or _end_absent(context, rows)
    yield from _prompt_astray(context, rows)
    yield from _lost_at_the_cut(context, rows)
    n_rows, bare = _total(rows, "rows"), _total(rows, "rows_unlabelled")
    if bare >= max(4, limits["rows"] * n_rows):
        yield about(
            [row for row in rows if row["rows_unlabelled"]],
            model_input(context, "labels", ""),
            "warning",
            f"{bare / n_rows:.0%} of the sequences have every label masked, and teach nothing",
            f"{bare} of {count(n_rows, 'sequence')} in the first steps",
            causes=("truncation cuts off the answers, which alone carry labels",),
        )
    padding, counted = _total(rows, "on_padding"), _total(rows, "counted")
    if padding > limits["padding"] * counted:
        yield about(
            [row for row in rows if row["on_padding"]],
            model_input(context, "labels", ""),
            "warning",
            f"padding is not masked out of the labels, and is {padding / counted:.0%} of them",
            f"{padding:,} of {counted:,} labels in the first steps ask for padding after padding",
            causes=("the labels are a copy of the input ids, with no ignore_index at the padding",),
        )


def _how_misaligned(rows: list[Row]) -> tuple[str, str, str] | None:
    """The severity, the message and the evidence."""
    fits = {offset: _fit(rows, offset) for offset in range(_FIRST_OFFSET, 5)}
    best = max(fits, key=lambda offset: fits[offset])
    # A copy task or an autoencoder has its input for a label, but does not read left to right.
    if fits[best] >= 0.98 and fits[1] < 0.9 and (rows[0]["causal"] or best > 1):
        how = {
            0: "are not shifted: each position is asked for the token that it was just given",
            2: "are shifted twice: each position is asked for the token after the next",
        }.get(best, f"are shifted by {best} positions, where the next token is at 1")
        seen = (
            f"{fits[best]:.0%} of them equal the token at offset {best}, and {fits[1]:.0%} the next"
        )
        return "error" if rows[0]["causal"] else "warning", f"the labels {how}", seen
    judged, astray = _total(rows, "rows_judged"), _total(rows, "rows_astray")
    if judged < 8 or astray < judged / 4 or not rows[0]["causal"]:
        return None
    if (others := _total(rows, "rows_of_others")) >= max(4, astray / 4):
        seen = f"{others} of {judged} rows have the next tokens of another row"
        return "error", "the labels belong to other samples of the batch", seen
    if (aligned := _total(rows, "rows_aligned")) >= max(4, judged / 20):
        seen = f"the labels are the next tokens in {aligned} of {judged} rows, and not in {astray}"
        return "warning", "the labels do not line up with the inputs in some samples", seen
    return None


def _misaligned(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = [row for row in facts(context, "alignment") if row["over_vocabulary"]]
    if not rows or all(row["best_following"] >= 0.98 for row in rows):
        return
    if (how := _how_misaligned(rows)) is not None:
        yield about(rows, model_input(context, "labels", ""), *how)


MASKED_LABELS = Rule(
    "masked_labels",
    _masked,
    needs=needs_setup,
    causes=(),
    explains=(*NOT_LEARNING, "non_finite", "uneven_weighting"),
    limits={"rows": 0.25, "padding": 0.1},
)
MISALIGNED_LABELS = Rule(
    "misaligned_labels",
    _misaligned,
    needs=needs_setup,
    causes=(
        "the data and the model both shift the labels, or neither does; a transformers model "
        "shifts them itself",
        "inputs and labels are padded, cut, sorted or flattened in different ways",
    ),
    explains=NOT_LEARNING,
)
