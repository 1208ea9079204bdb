"""Reads the rows of the `preflight` probe."""

import json
from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Row, RuleContext
from distprobe.format.wording import numbered

QUERY = (
    "SELECT step, rank, slot, name, detail FROM shards WHERE kind = 'preflight' "
    "ORDER BY step, rank, seq LIMIT 40"
)


def results(context: RuleContext) -> list[Row]:
    """A row for each check that ran or was skipped, with the keys of its `detail`."""
    if "preflight" not in context.kinds or not context.has_shards:
        return []
    return [row | json.loads(row["detail"]) for row in context.rows("flow/results")]


def preflight_notes(context: RuleContext) -> Iterator[str]:
    """What was skipped and why, and which coupling was taken to be meant."""
    notes: dict[str, list[int]] = {}
    for row in results(context):
        if reason := row.get("skipped"):
            part = "" if row["slot"] == "all" else f"its check of {row['slot']} for "
            notes.setdefault(f"skipped {part}{row['name']}{{}}: {reason}", []).append(row["rank"])
        elif purpose := row.get("on_purpose"):
            note = (
                f"left {row['name']} alone{{}} in its check of {row['slot']}, because of {purpose}"
            )
            notes.setdefault(note, []).append(row["rank"])
    several = any(len(attempt.ranks) > 1 for attempt in context.coverage)
    for note, ranks in notes.items():
        yield "preflight " + note.replace("{}", f" on {numbered('rank', ranks)}" * several, 1)
