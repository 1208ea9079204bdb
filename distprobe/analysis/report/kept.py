"""The report's picture of the steps at which a run with the pulse has each kind of row."""

from typing import Any

import numpy as np

from distprobe.analysis.database import read_sql
from distprobe.analysis.reader import Reader
from distprobe.analysis.report.packing import pack_steps


def kept_steps(run: Reader, n_columns: int) -> dict[str, Any]:
    """A grid of kinds by steps."""
    cells = run.sql(read_sql("report/kept"), {"columns": n_columns})
    kinds, rows = np.unique(cells["kind"].to_pylist(), return_inverse=True)
    return {"kinds": kinds.tolist(), **pack_steps(cells, rows, skip=["kind"])}
