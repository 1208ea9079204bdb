"""Checks of a token folder, and of the loader that will read it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from distprobe.format.digest import sha256_of
from distprobe.workload.config import Schedule
from distprobe.workload.data import batches
from distprobe.workload.data.batches import LoaderState
from distprobe.workload.data.corpus import Split
from distprobe.workload.data.long_records import decode_in_stretches
from distprobe.workload.data.text_records import TextRecord
from distprobe.workload.data.token_files import END_OF_RECORD, SplitEntry
from distprobe.workload.data.tokenizer import Tokenizer

_CHUNK = 1 << 22
# The loader's audits replay whole passes, so they take no more than the start of a large split.
_MAX_WINDOWS = 1 << 14


@dataclass(frozen=True)
class AuditedSplit:
    """One split's tokens, with the window and schedule of the job that will read them."""

    folder: Path
    entry: SplitEntry
    tokens: np.ndarray
    tokenizer: Tokenizer
    # The text that the tokens came from, if it is at hand.
    source: Split | None
    window: int
    schedule: Schedule

    @property
    def head(self) -> np.ndarray:
        return self.tokens[: _MAX_WINDOWS * self.window + 1]


@dataclass(frozen=True)
class Verdict:
    ok: bool
    message: str
    figures: dict[str, Any]


def _eos_positions(split: AuditedSplit) -> Iterator[np.ndarray]:
    eos = split.tokenizer.special_ids["eos"]
    for start in range(0, len(split.tokens), _CHUNK):
        yield start + np.flatnonzero(split.tokens[start : start + _CHUNK] == eos)


def _decoded_records(split: AuditedSplit) -> Iterator[Iterator[str]]:
    """The text of each whole record, in fragments."""
    start = 0
    for ends in _eos_positions(split):
        for end in ends.tolist():
            yield decode_in_stretches(split.tokens[start:end], split.tokenizer)
            start = end + 1


def _first_change(source: Iterator[TextRecord], decoded: Iterator[Iterator[str]]) -> str | None:
    """A message that shows the first place where the decoded text is not the source's."""
    fragments, text = next(decoded, iter(())), ""
    for part in source:
        while len(text) < len(part.text) + 20 and (more := next(fragments, None)) is not None:
            text += more
        if not (text.startswith(part.text) if part.continues else text == part.text):
            at = next(i for i, (a, b) in enumerate(zip_longest(part.text, text)) if a != b)
            near = slice(max(at - 20, 0), at + 20)
            return f"{part.where}: {part.text[near]!r} decodes as {text[near]!r}"
        text = text[len(part.text) :]
        if not part.continues:
            fragments = next(decoded, iter(()))
    return None


def file_hash(split: AuditedSplit) -> Verdict:
    found, recorded = sha256_of(split.folder / split.entry.file), split.entry.sha256
    relation = "as in the manifest" if found == recorded else f"the manifest has {recorded[:12]}"
    return Verdict(found == recorded, f"SHA-256 {found[:12]}, {relation}", {"sha256": found})


def round_trip(split: AuditedSplit) -> Verdict:
    digest, count = hashlib.sha256(), split.entry.records
    for fragments in _decoded_records(split):
        for fragment in fragments:
            digest.update(fragment.encode())
        digest.update(END_OF_RECORD)
    if digest.hexdigest() == split.entry.text_sha256:
        return Verdict(True, f"all {count:,} records decode to their text", {"records": count})
    change = split.source and _first_change(split.source(), _decoded_records(split))
    message = change or "the tokens do not decode to the text that they were made from"
    return Verdict(False, message, {"records": count})


def counts(split: AuditedSplit) -> Verdict:
    entry, n_tokens, n_eos = split.entry, len(split.tokens), 0
    for ends in _eos_positions(split):
        n_eos += len(ends)
    ok = (n_tokens, n_eos) == (entry.tokens, entry.records)
    expected = "one per record" if ok else f"not {entry.tokens:,} and {entry.records:,}"
    message = f"{n_tokens:,} tokens and {n_eos:,} EOS, {expected}"
    return Verdict(ok, message, {"tokens": n_tokens, "eos": n_eos})


def largest_id(split: AuditedSplit) -> Verdict:
    largest, size = int(split.tokens.max(initial=0)), split.tokenizer.vocab_size
    message = f"{largest}, {'within' if largest < size else 'outside'} the vocabulary of {size}"
    return Verdict(largest < size, message, {"largest_id": largest})


def straddling(split: AuditedSplit) -> Verdict:
    """A window straddles records if it holds an EOS, whose target belongs to the next record."""
    n_tokens, window = len(split.tokens), split.window
    if n_tokens <= window:
        message = f"{n_tokens} tokens do not fill one window of {window}; lower data.window"
        return Verdict(False, message, {"windows": 0, "share": None})
    crossed = np.zeros(batches.count_windows(n_tokens, window), bool)
    for ends in _eos_positions(split):
        crossed[ends[ends < len(crossed) * window] // window] = True
    share = float(crossed.mean())
    message = f"{share:.1%} of {len(crossed):,} windows of {window} straddle records"
    return Verdict(True, message, {"windows": len(crossed), "share": share})


def passes(split: AuditedSplit) -> Verdict:
    schedule, window = split.schedule, split.window
    count = batches.count_windows(len(split.head), window)
    starts, _ = batches.next_starts(LoaderState(schedule.seed, window), len(split.head), 2 * count)
    ok = bool((np.sort(starts.reshape(2, count)) == np.arange(count) * window).all())
    total = batches.count_windows(len(split.tokens), window)
    planned = schedule.max_steps * schedule.batch_size / total
    message = (
        f"{schedule.max_steps:,} steps of {schedule.batch_size} make {planned:.3g} passes; "
        f"a pass {'reads' if ok else 'does not read'} each window once"
    )
    return Verdict(ok, message, {"passes": planned})


def shifted_targets(split: AuditedSplit) -> Verdict:
    tokens, window = split.tokens, split.window
    starts = batches.spaced_starts(len(tokens), window, 256)
    inputs, targets = batches.gather(tokens, starts, window)
    wrong = sum(
        inputs[row].tolist() != tokens[start : start + window].tolist()
        or targets[row].tolist() != tokens[start + 1 : start + window + 1].tolist()
        for row, start in enumerate(starts)
    )
    message = f"targets are the inputs shifted by one in {len(starts) - wrong} of {len(starts)}"
    return Verdict(not wrong, f"{message} windows", {"windows": len(starts), "wrong": wrong})


def sliding_window(split: AuditedSplit) -> Verdict:
    n_tokens, window = len(split.head), split.window
    strides = sorted({1, window // 3, window // 2, window - 1, window} - {0})
    wrong = []
    for stride in strides:
        starts, scored = batches.sliding_windows(n_tokens, window, stride)
        # Each window scores the targets (end - scored, end]: together they must tile 1 to the last.
        ends = starts + window
        tiles = np.array_equal([*(ends - scored), n_tokens - 1], [0, *ends])
        if not (tiles and starts.min() >= 0 and 0 < scored.min() <= scored.max() <= window):
            wrong.append(stride)
    outcome = "not scored exactly once" if wrong else "each scored once"
    message = f"{n_tokens - 1:,} targets, {outcome} at strides {wrong or strides}"
    return Verdict(not wrong, message, {"strides": strides, "wrong": wrong})


def resume(split: AuditedSplit) -> Verdict:
    schedule, window, n_tokens = split.schedule, split.window, len(split.head)
    size = schedule.batch_size
    n_steps = batches.count_windows(n_tokens, window) // size + 2
    cursor = LoaderState(schedule.seed, window)
    unbroken = batches.next_starts(cursor, n_tokens, n_steps * size)[0].reshape(n_steps, size)
    for step, expected in enumerate(unbroken):
        saved = json.dumps(asdict(cursor))
        starts, cursor = batches.next_starts(LoaderState(**json.loads(saved)), n_tokens, size)
        if not np.array_equal(starts, expected):
            return Verdict(False, f"resumed at step {step}, it reads other data", {"steps": step})
    message = f"resumed at each of {n_steps:,} steps, into the next pass, it reads the same data"
    return Verdict(True, message, {"steps": n_steps})


FILE_AUDITS = (file_hash, round_trip, counts, largest_id)
LOADER_AUDITS = (straddling, passes, shifted_targets, resume)


def audit_split(split: AuditedSplit, *, trains: bool) -> dict[str, Verdict]:
    """Every audit that applies, by name. Only a split that `trains` needs a whole window."""
    audits = [*FILE_AUDITS]
    if len(split.tokens) > split.window:
        audits += [*(LOADER_AUDITS if trains else [straddling]), sliding_window]
    elif trains:
        audits.append(straddling)
    return {audit.__name__: audit(split) for audit in audits}
