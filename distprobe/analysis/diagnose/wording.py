"""The phrases and the follow-up queries that findings share."""

from collections.abc import Iterable, Sequence

from distprobe.analysis.database import literal
from distprobe.analysis.diagnose.context import Row, RuleContext
from distprobe.format.wording import numbered, some, tensor_in_words

tensor = tensor_in_words


def on_ranks(ranks: Iterable[int | None] | None) -> str:
    """` on rank 3`, or nothing if no rank is known."""
    known = [rank for rank in ranks or () if rank is not None]
    return f" on {numbered('rank', known)}" if known else ""


def duration(seconds: float) -> str:
    """`35 ms`, `4.2 s`, `12 min`, `3.5 h` or `20 days`."""
    for unit, size, limit in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 2e5)):
        if seconds < limit:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{seconds / 86400:,.0f} days"


def size(n_bytes: float) -> str:
    """`512 B`, `4.2 MB` or `31 GB`."""
    power = sum(n_bytes >= 1000**n for n in (1, 2, 3, 4))
    number = n_bytes / 1000**power
    return f"{number:.{1 if power and number < 10 else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def likewise(rows: Sequence[Row]) -> str:
    """A line that names the tensors after the first, or nothing if there are none."""
    names = list(dict.fromkeys(row["name"] for row in rows))[1:]
    return f"likewise {some(names)}" if names else ""


def _same_tensor(row: Row) -> str:
    slot = f" AND slot = {literal(row['slot'])}" if row.get("slot") else ""
    return f"kind = {literal(row['kind'])} AND name = {literal(row['name'])}{slot}"


def over_steps(row: Row, columns: str) -> str:
    """A query for `columns` of this tensor, from a little before this step."""
    since = f" AND step >= {row['step'] - 10}" if row["step"] > 10 else ""
    where = _same_tensor(row) + since
    return f"SELECT step, {columns} FROM latest WHERE {where} ORDER BY step LIMIT 40"


def over_ranks(context: RuleContext, row: Row, columns: str) -> str:
    """A query for `columns` of this tensor on each rank, or the nearest that the summary has."""
    if not context.has_shards:
        return over_steps(row, "rms, rank_rms_min, rank_rms_max, worst_rank, odd_ranks")
    where = f"{_same_tensor(row)} AND step = {row['step']}"
    return f"SELECT rank, call, {columns} FROM latest_shards WHERE {where} ORDER BY rank, call"


def over_tensors(row: Row, columns: str) -> str:
    """A query for `columns` of every tensor of this kind at this step, in the order computed."""
    where = f"kind = {literal(row['kind'])} AND step = {row['step']}"
    return f"SELECT name, {columns} FROM latest WHERE {where} ORDER BY first_rank, seq"
