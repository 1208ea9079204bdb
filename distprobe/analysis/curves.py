"""A run as curves over its steps: the logged values, the gradient norm and each layer's norms."""

from collections import defaultdict
from dataclasses import dataclass

from distprobe.analysis.database import read_sql
from distprobe.analysis.reader import Reader

# TensorBoard itself draws no more of a curve than this.
MOST_STEPS = 1000


@dataclass(frozen=True)
class Point:
    """The curves' values at one step, by tag."""

    attempt: int
    step: int
    values: dict[str, float]
    # When its last row was captured, in seconds since the epoch, if that was asked for.
    time: float | None = None


def thin(run: Reader, most: int) -> bool:
    """Make the table `drawn` (see thinned.sql). Returns whether it leaves any step out."""
    run.sql(read_sql("thinned").replace("$most", str(int(most))))
    left_out = "FROM latest ANTI JOIN drawn USING (kind, step) WHERE kind != 'saved_param' LIMIT 1"
    return bool(run.sql(f"SELECT 1 {left_out}"))


def global_norms(run: Reader) -> defaultdict[int, dict[str, float]]:
    """The norm of all gradients together at each step in `drawn`, by tag."""
    norms: defaultdict[int, dict[str, float]] = defaultdict(dict)
    query = f"FROM ({read_sql('grad_norm')}) WHERE step IN (SELECT step FROM drawn)"
    for row in run.sql(f"{query} AND norm IS NOT NULL").to_pylist():
        caveat = f" ({row['caveat']})" if row["caveat"] else ""
        norms[row["step"]][f"global/{row['kind']}_norm{caveat}"] = row["norm"]
    return norms


def step_times(run: Reader) -> dict[int, float]:
    """When the last row of each step in `drawn` was captured."""
    found = run.sql(
        "SELECT step, epoch(max(time)) FROM latest_shards"
        " WHERE step IN (SELECT step FROM drawn) GROUP BY step"
    )
    return dict(zip(*found.to_pydict().values(), strict=True))


def read_points(run: Reader, attempt: int, *, in_full: bool) -> list[Point]:
    """The curves of a window on one `attempt`, thinned. `in_full` adds the layers and the times."""
    thin(run, MOST_STEPS)
    values, times = global_norms(run), step_times(run) if in_full else {}
    for row in run.sql(read_sql("curves").replace("$layers", str(in_full))).to_pylist():
        values[row["step"]][row["tag"]] = row["value"]
    return [Point(attempt, step, values[step], times.get(step)) for step in sorted(values)]
