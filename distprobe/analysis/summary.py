"""Brings the summary up to date with the shards, reading only the steps that changed."""

from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import pyarrow as pa

from distprobe.analysis.batches import Work, clear_parts, do_share, select_batch, summarise
from distprobe.analysis.coverage import Coverage, Records, measure_coverage, read_records
from distprobe.analysis.database import connect, fetch, read_sql
from distprobe.analysis.inventory import ShardFile, select_shards, take_inventory
from distprobe.analysis.ledger import (
    Batch,
    Ledger,
    make_ledger,
    read_ledger,
    stale_batches,
    write_ledger,
)
from distprobe.analysis.machine import out_of_memory
from distprobe.analysis.segments import (
    FOLDER,
    OpenSegment,
    add_steps,
    clear_unlisted,
    n_kept,
    new_path,
    open_segment,
    select_segments,
)
from distprobe.format.atomic import clear_abandoned
from distprobe.format.errors import InputError
from distprobe.format.folder import RunFolder


@dataclass(frozen=True)
class Merged:
    """A summary's files, and what they were made from."""

    segments: list[OpenSegment]
    files: list[ShardFile]
    coverage: list[Coverage]
    # The folder in which to keep what is worked out from the summary.
    cache: Path
    # If the summary could not be brought up to date, a sentence that says so.
    behind: str = ""


@dataclass(frozen=True)
class _Earlier:
    """The summary that is there."""

    # summary.parquet itself, which is the first of `segments` unless those are in another folder.
    main: OpenSegment | None
    segments: list[OpenSegment]
    ledger: Ledger


def _open_earlier(folder: RunFolder, cache: Path) -> _Earlier:
    main, places = open_segment(folder.summary, folder.run_id), dict.fromkeys((cache, folder.root))
    for place in places:
        ledger, found = read_ledger(place, main.status if main else None), []
        for segment in ledger.segments:
            if segment.name == folder.summary.name:
                found += [replace(main, segment=segment)] if main else []
            else:
                paths = (each / FOLDER / segment.name for each in places)
                found += filter(None, (open_segment(p, folder.run_id, segment) for p in paths))
        if found and len(found) == len(ledger.segments):
            return _Earlier(main, found, ledger)
    return _Earlier(main, [main] if main else [], Ledger())


def _read_through(folder: RunFolder, file: ShardFile) -> ShardFile:
    """Read every value of the file, since damage inside it does not show in its footer."""
    sound = replace(file, problem="")
    rows = select_shards(folder, [sound])
    try:
        with connect() as connection:
            connection.execute(
                f"SELECT max(hash(s)), max(('0x' || fingerprint)::UBIGINT) FROM ({rows}) s"
            ).fetchall()
    except duckdb.OutOfMemoryException:
        raise InputError(f"cannot read {file.path}: {out_of_memory()}") from None
    except (duckdb.Error, UnicodeError):
        return replace(file, problem="is damaged inside")
    return sound


def _update(work: Work, earlier: _Earlier, cache: Path, whole: bool, rank: int) -> Merged | None:
    folder, ledger = work.folder, make_ledger(work.files, work.coverage)
    batches = stale_batches(earlier.ledger, ledger, work.world_size)
    if rank:
        do_share(work, batches[rank :: work.world_size])
        return None
    main, segments = earlier.main, earlier.segments
    if batches or not segments or (whole and len(segments) > 1):
        kept = 0 if whole else n_kept([each.segment for each in segments], batches)
        target = new_path(cache) if kept or cache != folder.root else folder.summary
        segments = add_steps(segments, kept, summarise(work, batches), target, folder.run_id)
        if target == folder.summary:
            main = segments[0]
            clear_parts(folder)
    ledger = replace(ledger, segments=tuple(each.segment for each in segments))
    # If another merge has replaced one of the files meanwhile, its ledger is the one to keep.
    if ledger != earlier.ledger and all(each.is_in_place for each in segments):
        write_ledger(cache, ledger, main.status if main else None)
        clear_unlisted(cache, segments, earlier.segments)
    return Merged(segments, work.files, work.coverage, cache)


def update_summary(
    folder: RunFolder,
    *,
    whole: bool = True,
    into: Path | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> Merged | None:
    """Make the summary current, writing in the run or else `into`.

    With `whole`, summary.parquet then holds all of it. Rank 0 writes it. Any other rank does its
    share of the steps, leaves them for rank 0 and gets None.
    """
    cache = into or folder.root

    def merge(records: Records, files: list[ShardFile]) -> Merged | None:
        work = Work(folder, files, measure_coverage(records, files), world_size)
        return _update(work, earlier, cache, whole, rank)

    if rank == 0 and into is None:
        clear_abandoned(folder.root)
        clear_abandoned(folder.manifests)
    earlier = _open_earlier(folder, cache)
    records = read_records(folder)
    files = take_inventory(folder, earlier.ledger.files)
    # What looked like damage may have been the file system's passing fault.
    files = [_read_through(folder, f) if f.spans and f.problem else f for f in files]
    try:
        return merge(records, files)
    except duckdb.OutOfMemoryException:
        raise InputError(f"cannot merge {folder.root}: {out_of_memory()}") from None
    except (duckdb.Error, UnicodeError) as error:
        checked = [_read_through(folder, file) if file.usable else file for file in files]
        if checked == files:
            raise InputError(f"cannot merge {folder.root}: {error}") from error
    return merge(records, checked)


def last_summary(folder: RunFolder, cache: Path, error: OSError) -> Merged:
    """The summary as it stands, for when `error` keeps it from being brought up to date."""
    earlier, reason = _open_earlier(folder, cache), error.strerror or error
    if not earlier.segments:
        raise InputError(
            f"cannot write a summary of {folder.root}, there or in a temporary folder: {reason}; "
            "free some space, or set TMPDIR to a folder that has some"
        )
    records = read_records(folder)
    files = take_inventory(folder, earlier.ledger.files)
    ends = [(b.attempt, b.last_step) for each in earlier.segments for b in each.segment.steps or ()]
    end = f", which ends at step {max(ends)[1]}" if ends else ""
    behind = (
        f"a new summary could not be written ({reason}), so this is from the last one{end}; "
        "later steps were not looked at"
    )
    return Merged(earlier.segments, files, measure_coverage(records, files), cache, behind)


def live_fingerprints(folder: RunFolder, merged: Merged) -> pa.Table | None:
    """What the ranks held at each checkpoint (see saved.sql), or None if no shard says."""
    summary, tables = select_segments(merged.segments), []
    with connect() as connection:
        saves = f"SELECT DISTINCT attempt, step FROM ({summary}) WHERE kind = 'saved_param'"
        for attempt, step in sorted(connection.execute(saves).fetchall()):
            rows = select_batch(folder, merged.files, Batch(attempt, step, step))
            connection.execute(f"CREATE OR REPLACE VIEW shards AS {rows}")
            tables.append(fetch(connection, read_sql("saved")))
    return pa.concat_tables(tables) if any(tables) else None
