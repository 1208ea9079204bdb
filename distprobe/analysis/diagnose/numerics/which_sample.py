"""Names the sample behind a spike or a NaN, from the rows of the `samples` probe."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distprobe.analysis.diagnose.context import Row, RuleContext
from distprobe.analysis.diagnose.wording import on_ranks
from distprobe.format.wording import count, some

# A sample stands out if its loss is this many times that of all but a few, now and of late.
_FACTOR = 3


class Verdict(NamedTuple):
    # What to add to a finding's message, if a sample stands out, and to its evidence.
    blame: str = ""
    evidence: str = ""
    ranks: tuple[int, ...] = ()

    def where(self, ranks: Sequence[int | None]) -> str:
        """The end of the message of a finding that is about `ranks`."""
        if not self.blame:
            return on_ranks(ranks)
        others = set(ranks) - {None, self.ranks[0]}
        return on_ranks(ranks) * bool(others) + self.blame


def _place(sample: Row) -> str:
    index = "" if sample["index"] is None else f" (data-set index {sample['index']})"
    return (
        f"sample {sample['position']}{index} of micro-batch {sample['micro_batch']} "
        f"on rank {sample['rank']}"
    )


def _blame(samples: list[Row], what: str) -> Verdict:
    first, others = samples[0], [_place(sample) for sample in samples[1:]]
    evidence = f"{_place(first)} has {what}, over {count(first['labels'], 'label')}"
    evidence += f"; likewise {some(others, 2)}" if others else ""
    more = f" and {len(others):,} more" if others else ""
    return Verdict(f", for {_place(first)}{more}", evidence, tuple(s["rank"] for s in samples))


def which_sample(context: RuleContext, step: int, non_finite: str | None = None) -> Verdict:
    """Whether a few samples of this step have a loss that is far above the rest.

    Given the kind of row in which a NaN or Inf first showed, it looks for such a loss instead.
    """
    if "sample" not in context.kinds or not context.has_shards:
        return Verdict()
    samples = context.rows("numerics/samples", step=step)
    if not samples:
        return Verdict()
    batches: dict[tuple[int, int], list[Row]] = {}
    for sample in samples:
        batches.setdefault((sample["rank"], sample["micro_batch"]), []).append(sample)
    total = len({(s["rank"], s["micro_batch"], s["position"]) for s in samples})
    if non_finite:
        odd = [sample for sample in samples if not math.isfinite(sample["loss"])]
        empty = [own for own in batches.values() if not any(s["labels"] for s in own)]
        if empty and not odd and non_finite == "logged":
            where = f"micro-batch {empty[0][0]['micro_batch']} on rank {empty[0][0]['rank']}"
            evidence = f"no sample of {where} has a label, so their mean loss is 0 / 0"
            return Verdict(
                f", since every label is ignored in {where}", evidence, (empty[0][0]["rank"],)
            )
        what = f"a loss of {odd[0]['loss']}" if odd else ""
    else:
        odd, what = _outliers(samples)
    places = {(s["rank"], s["micro_batch"], s["position"]): s for s in odd}
    affected = Counter(key[:2] for key in places)
    # If a whole micro-batch is affected, the cause need not lie in any of its samples.
    whole = any(
        1 < n == 1 + max(s["position"] for s in batches[key]) for key, n in affected.items()
    )
    if odd and 2 * len(places) <= total and not whole:
        return _blame(list(places.values()), what)
    if odd:
        return Verdict(
            evidence=f"no sample stands out: {len(places):,} of {total:,} have such a loss"
        )
    return Verdict(evidence=f"no sample stands out by its loss, among the {total:,} of this step")


def _outliers(samples: list[Row]) -> tuple[list[Row], str]:
    """The samples whose loss is far above the others' of this step and of the steps before."""
    for term in dict.fromkeys(sample["term"] for sample in samples):
        own = [s for s in samples if s["term"] == term and math.isfinite(s["loss"]) and s["labels"]]
        if len(own) > 1:
            usual = float(np.quantile([sample["loss"] for sample in own], 0.75, method="lower"))
            bar = max(_FACTOR * usual, own[0]["earlier_high"] or 0)
            if odd := sorted((s for s in own if s["loss"] > bar), key=lambda s: -s["loss"]):
                odd = [sample for sample in odd if _FACTOR * sample["loss"] > odd[0]["loss"]]
                return odd, f"a loss of {odd[0]['loss']:.3g} where most have up to {usual:.3g}"
    return [], ""
