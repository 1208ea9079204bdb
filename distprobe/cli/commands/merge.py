"""`distprobe merge`: the merge step, and the closing summary that it prints."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from distprobe.analysis.gather import gather_run
from distprobe.analysis.reader import Reader
from distprobe.analysis.summary import live_fingerprints, update_summary
from distprobe.cli.overview import Line, describe, print_lines
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.remote.mirror import publish
from distprobe.format.wording import shell_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="a run folder; or one from each node, which are gathered into the first",
    )
    parser.add_argument(
        "--no-checkpoints", action="store_true", help="leave the checkpoints for a later merge"
    )


def run(args: argparse.Namespace) -> int:
    # Not RANK and WORLD_SIZE: a job's closing merge inherits them, and runs alone.
    return merge_run(args.runs, checkpoints=not args.no_checkpoints)


def merge_run(
    paths: Sequence[str | Path] | str | Path,
    *,
    rank: int = 0,
    world_size: int = 1,
    checkpoints: bool = True,
) -> int:
    """Merge the run in `paths`, check its checkpoints and print how it went.

    Returns 1 if a file was left out or a checkpoint is damaged or differs from the live weights.
    Every rank of a merge job calls this; they share the steps, and rank 0 does the rest.
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    if not paths or not 0 <= rank < world_size:
        raise ConfigError(f"merge needs a run folder and a rank below the world size {world_size}")
    folder = gather_run(paths)
    if not os.access(folder.root, os.W_OK):
        raise InputError(
            f"cannot write to {folder.root}; merge a copy of it, or read it as it is with"
            " `distprobe show`"
        )
    merged = update_summary(folder, rank=rank, world_size=world_size)
    if merged is None:
        return 0
    notes = []
    if checkpoints and (saved := live_fingerprints(folder, merged)):
        # Only checkpoints need torch, which takes seconds to import.
        from distprobe.checkpoint.live.check import check_checkpoints

        notes = check_checkpoints(folder, saved)
    result, path = Reader(folder, merged), shell_path(folder.root)
    written = (folder.summary, folder.checkpoint_table, folder.manifests, folder.shards)
    publish(
        folder.root, [folder.summary, folder.checkpoint_table, *folder.manifests.glob("*.json")]
    )
    files = ", ".join(p.name + "/" * p.is_dir() for p in written if p.exists())
    print_lines(
        [
            Line("run", path),
            *describe(result, every_attempt=False),
            *(Line("note", note) for note in notes),
            Line("files", files),
            *(Line("next", f"distprobe {name} {path}") for name in ("show", "diagnose", "report")),
        ]
    )
    faults = result.sql("FROM checkpoints WHERE NOT matches_live OR unmatched LIKE 'damaged%'")
    return int(bool(result.unreadable or faults))
