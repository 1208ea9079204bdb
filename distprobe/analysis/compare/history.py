"""Gathers the judged steps into the two tables of a comparison."""

import numpy as np
import pyarrow as pa

from distprobe.analysis.compare.judge import StepVerdict
from distprobe.analysis.compare.measure import Rows
from distprobe.analysis.compare.names import Pair
from distprobe.analysis.compare.result import DIVERGED, INCOMPLETE, POOLED, STATUSES, TENSORS

_CHUNK_ROWS = 65_536


def _floats(values: np.ndarray) -> pa.Array:
    return pa.array(values, pa.float64(), mask=np.isnan(values))


class History:
    """Collects each step's verdicts, in about 80 bytes for each tensor and step."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._text = {
            "kind": pa.array([pair.a.kind for pair in pairs]).dictionary_encode(),
            "name": pa.array([pair.label for pair in pairs]).dictionary_encode(),
            "slot": pa.array([pair.a.slot for pair in pairs]).dictionary_encode(),
        }
        self._batches: list[pa.RecordBatch] = []
        self._pending: list[dict[str, np.ndarray]] = []
        self._n_pending = 0
        self._order: list[int] = []
        self._status = np.full(len(pairs), -1)
        self._figures = {
            name: np.full(len(pairs), np.nan)
            for name in (
                *("first_distance", "last_distance", "max_distance", "max_step", "min_cosine"),
                *("diverged_step", "rms_a", "rms_b", "mean_a", "mean_b"),
            )
        }

    def add(self, rows: Rows, judged: StepVerdict) -> None:
        status = judged.status
        measured = (status > POOLED) & ~rows.resized
        columns = {
            **{"id": rows.id, "step": rows.step, "status": status, "tolerance": judged.tolerance},
            "distance": np.where(measured, rows.distance, np.nan),
            "cosine": np.where(measured, rows.cosine, np.nan),
        }
        for name in ("rms_a", "rms_b", "mean_a", "mean_b"):
            columns[name] = np.where(status > INCOMPLETE, vars(rows)[name], np.nan)
        self._pending.append(columns)
        self._n_pending += len(status)
        if self._n_pending >= _CHUNK_ROWS:
            self._flush()
        self._sum_up(columns)

    def _sum_up(self, columns: dict[str, np.ndarray]) -> None:
        ids, distance, step = columns["id"], columns["distance"], columns["step"]
        self._order += ids[self._status[ids] < 0].tolist()
        self._status[ids] = np.maximum(self._status[ids], columns["status"])
        old = {name: values[ids] for name, values in self._figures.items()}
        diverged = np.where(columns["status"] == DIVERGED, step, np.nan)
        further = distance > np.nan_to_num(old["max_distance"])
        new = {
            "last_distance": np.where(np.isnan(distance), old["last_distance"], distance),
            "max_distance": np.fmax(old["max_distance"], distance),
            "max_step": np.where(further, step, old["max_step"]),
            "min_cosine": np.fmin(old["min_cosine"], columns["cosine"]),
        }
        firsts = {"first_distance": distance, "diverged_step": diverged}
        firsts |= {name: columns[name] for name in ("rms_a", "rms_b", "mean_a", "mean_b")}
        new |= {name: np.where(np.isnan(old[name]), now, old[name]) for name, now in firsts.items()}
        for name, values in new.items():
            self._figures[name][ids] = values

    def _flush(self) -> None:
        if not self._pending:
            return
        joined = {key: np.concatenate([p[key] for p in self._pending]) for key in self._pending[0]}
        self._pending, self._n_pending = [], 0
        ids, status = joined.pop("id"), joined.pop("status").astype(np.int32)
        columns = {
            "step": pa.array(joined.pop("step")),
            **{name: text.take(ids) for name, text in self._text.items()},
            "status": pa.DictionaryArray.from_arrays(status, STATUSES),
            **{name: _floats(values) for name, values in joined.items()},
        }
        self._batches.append(pa.RecordBatch.from_pydict(columns, TENSORS))

    def tensors(self) -> pa.Table:
        """A row for each tensor and step."""
        self._flush()
        return pa.Table.from_batches(self._batches, TENSORS)

    def overview(self) -> pa.Table:
        """A row for each tensor. Its `rms` and `mean` are those of its first step."""
        ids = np.array(self._order, np.int64)
        figures = {name: _floats(values[ids]) for name, values in self._figures.items()}
        return pa.table(
            {
                **{name: text.take(ids).dictionary_decode() for name, text in self._text.items()},
                "status": pa.array(STATUSES).take(self._status[ids]),
                **{
                    name: values.cast(pa.int64()) if name.endswith("step") else values
                    for name, values in figures.items()
                },
            }
        )
