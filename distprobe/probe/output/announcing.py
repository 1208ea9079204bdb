"""The job's one line about its first NaN or Inf, and how many ranks come to print one line."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distprobe.format.attempts import RankRecord
from distprobe.format.folder import RunFolder
from distprobe.format.wording import shell_path, tensor_in_words

# The kinds of row that are the rank's own work, so that a NaN in them began on it.
_OWN = ("input", "activation", "logged", "activation_grad", "local_grad")
_SHARED = ("param", "buffer", "unclipped_grad", "grad", "update", "optimizer_state")
# A mask is -inf from its first step on.
_MAYBE_MASKS = ("input", "activation", "buffer", "logged")
# The seconds that a rank which may only have been sent a NaN leaves to the rank that made it.
PATIENCE = 3.0
_COLUMNS = ["step", "seq", "kind", "name", "slot", "n_nan", "loss_scale"]


def _claim_path(folder: RunFolder, record: RankRecord, topic: str) -> Path:
    return folder.attempt(record.attempt) / f"said-{topic}"


def is_first_to_say(folder: RunFolder, record: RankRecord, topic: str) -> bool:
    """Whether this is the first rank of the attempt to ask, of those that share its run folder."""
    try:
        os.close(os.open(_claim_path(folder, record, topic), os.O_CREAT | os.O_EXCL, 0o666))
    except FileExistsError:
        return False
    except OSError:
        return record.rank == 0
    return True


class FirstNonFinite:
    """It runs on the writer's thread, and looks at the rows on their way to the disk."""

    def __init__(self, folder: RunFolder, record: RankRecord) -> None:
        self._folder, self._record = folder, record
        # The first step with a row of each kind.
        self._first_steps: dict[str, int] = {}
        self._masks: set[tuple[str, str, str]] = set()
        self._found: dict[str, Any] | None = None
        self._due = 0.0
        self._done = False

    def look_at(self, table: pa.Table) -> None:
        for kind in {*pc.unique(table["kind"]).to_pylist()} - self._first_steps.keys():
            steps = table["step"].filter(pc.equal(table["kind"], kind))
            self._first_steps[kind] = pc.min(steps).as_py()
        counts = pc.add(table["n_nan"], table["n_inf"])
        if self._done or not pc.max(counts).as_py():
            return
        rows = table.select(_COLUMNS).filter(pc.greater(counts, 0)).to_pylist()
        faults = list(filter(self._is_fault, rows))
        if faults and self._found is None:
            self._due = time.monotonic() + PATIENCE
        # The loss gets its row when the step has ended, but is computed before any gradient.
        self._found = min(
            filter(None, [self._found, *faults]),
            key=lambda row: (row["step"], _order(row["kind"]), row["seq"]),
            default=None,
        )

    def _is_fault(self, row: dict[str, Any]) -> bool:
        kind, key = row["kind"], (row["kind"], row["name"], row["slot"])
        # An overflow under a loss scaler is routine.
        if kind not in (*_OWN, *_SHARED) or ("grad" in kind and row["loss_scale"] is not None):
            return False
        if row["n_nan"] or key == ("logged", "loss", ""):
            return True
        if kind in _MAYBE_MASKS and row["step"] == self._first_steps[kind]:
            self._masks.add(key)
        return key not in self._masks

    def say(self, last: bool) -> None:
        """Print the line if its time has come, unless another rank has said as much."""
        row, folder, record = self._found, self._folder, self._record
        if row is None or self._done:
            return
        if not (own := row["kind"] in _OWN) and not last and time.monotonic() < self._due:
            return
        self._done = True
        if not own and _claim_path(folder, record, "non-finite").exists():
            return
        if is_first_to_say(folder, record, "non-finite" if own else "non-finite-shared"):
            line = (
                f"distprobe: step {row['step']}, rank {record.rank}: first "
                f"{'NaN' if row['n_nan'] else 'Inf'} in {tensor_in_words(row)}; for its cause, "
                f"run: distprobe diagnose {shell_path(folder.root)}\n"
            )
            with suppress(OSError, ValueError):
                print(line, end="", file=sys.stderr, flush=True)


def _order(kind: str) -> int:
    return 0 if kind in ("param", "buffer") else 1 if kind in _OWN[:2] else 2 + (kind != "logged")
