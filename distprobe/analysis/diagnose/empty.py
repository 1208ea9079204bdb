"""Says why a run that has ended holds no rows, from what its ranks recorded."""

from distprobe.analysis.coverage import Coverage

# The probe's own explanations begin with these words.
_OWN_WORDS = "nothing was captured: "
QUIET_FLIGHT = "the flight recorder saw no NaN, Inf or spike, and so wrote no step"


def has_ended(attempt: Coverage) -> bool:
    """Whether some rank joined `attempt`, and none is still running."""
    return bool(attempt.records) and all(rank.status != "running" for rank in attempt.ranks)


def why_empty(attempt: Coverage) -> str:
    """The reason why `attempt`, which has ended, has no rows."""
    records = attempt.records
    if any(rank.rows_lost for rank in attempt.ranks):
        return "the ranks wrote rows, but their shards are not in this folder or cannot be read"
    if failed := [record for record in records if record.status == "failed"]:
        if all(record.last_step is None for record in records):
            exception = (failed[0].exception or "").partition("\n")[0]
            return f"the job failed before its first step{exception and f': {exception}'}"
    if attempt.warnings:
        return "; ".join(text.removeprefix(_OWN_WORDS) for text in list(attempt.warnings)[:3])
    if all(record.last_step is None for record in records):
        return "the job ended before it had finished a step"
    if attempt.record and attempt.record.flight_recorder:
        return QUIET_FLIGHT
    return "no probe selected a tensor on the ranks and steps that ran"
