"""`distprobe diff`: two checkpoints or manifests, tensor by tensor."""

import argparse
from dataclasses import asdict
from typing import Any

from distprobe.checkpoint.diff.compare import Change, Difference, diff, read_side
from distprobe.checkpoint.read.listing import require
from distprobe.cli.checkpoint_io import extent, labelled, warn
from distprobe.cli.output import number, print_json, print_table, say
from distprobe.format.wording import count, some

_SHOWN = 20
_SIDES = {"changed": "differ", "only_a": "only in A", "only_b": "only in B"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a checkpoint or a manifest, as [LABEL=]PATH")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--all", action="store_true", help=f"list over {_SHOWN} tensors")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _what(change: Change) -> str:
    a, b, measured = change.a, change.b, change.measured
    facts = []
    if a.shape != b.shape:
        facts.append(f"shape {list(a.shape)} -> {list(b.shape)}")
    if a.dtype != b.dtype:
        facts.append(f"{a.dtype} -> {b.dtype}")
    if (a.n_nan, a.n_inf) != (b.n_nan, b.n_inf):
        facts.append(f"NaN {a.n_nan:,} -> {b.n_nan:,}, Inf {a.n_inf:,} -> {b.n_inf:,}")
    if measured.n_changed is not None:
        where = measured.first_changed and measured.n_changed < a.numel
        first = f", first at {list(measured.first_changed or ())}" if where else ""
        facts.append(f"{measured.n_changed:,} of {count(a.numel, 'element')}{first}")
    return "; ".join(facts) or "values"


def _row(change: Change) -> tuple[str, ...]:
    measured = change.measured
    rough = "~" if measured.distance is not None and not measured.exact else ""
    return change.tensor, rough + number(measured.distance), number(measured.max_abs), _what(change)


def _print(found: Difference, limit: int | None) -> None:
    if found.changed:
        header = ("tensor", "distance", "max abs", "what changed")
        print_table(header, map(_row, found.changed[:limit]), right=header[1:3])
        if limit and len(found.changed) > limit:
            say(f"and {len(found.changed) - limit:,} more; --all lists them")
        exact = any(change.measured.exact for change in found.changed)
        say("distance is |A - B| / |A| in L2" + ("" if exact else "; ~ is estimated from sketches"))
    for side, names in (("A", found.only_a), ("B", found.only_b)):
        if names:
            say(f"only in {side}: {some(names, limit or len(names))}")
    for key, names in found.files.items():
        if names:
            say(f"files without tensors, {_SIDES[key]}: {some(names, limit or len(names))}")
    if found.unread:
        say(f"files that could not be read, and whose bytes differ: {some(found.unread)}")
    for note in found.notes:
        say(f"note: {note}")
    total = count(found.n_compared, "tensor")
    if found.identical:
        say(f"identical: {total if found.n_compared else 'the files'}, bit for bit", "bold green")
        return
    facts = [f"{len(found.changed):,} of {total} changed"] if found.n_compared else []
    if found.changed and all(change.a.weight is None for change in found.changed):
        facts.append("none of them a weight")
    facts += [f"{len(n):,} only in {s}" for s, n in (("A", found.only_a), ("B", found.only_b)) if n]
    if found.unread:
        facts.append(f"the bytes of {some(found.unread)}")
    say(f"different: {', '.join(facts) or 'the files'}", "bold red")


def _as_json(change: Change) -> dict[str, Any]:
    sides = {
        side: {key: getattr(tensor, key) for key in ("name", "file", "dtype", "shape")}
        for side, tensor in (("a", change.a), ("b", change.b))
    }
    return {"tensor": change.tensor, **asdict(change.measured), **sides}


def run(args: argparse.Namespace) -> int:
    inputs = labelled(args.a), labelled(args.b)
    for path, _ in inputs:
        require(path)
    a, b = (read_side(path, label) for path, label in inputs)
    for side in (a, b):
        warn(side.notes, side.record.label)
    found = diff(a, b)
    if args.json:
        print_json({**vars(found), "changed": [_as_json(change) for change in found.changed]})
    else:
        say(f"A  {a.record.label}: {extent(a.record)}")
        say(f"B  {b.record.label}: {extent(b.record)}")
        _print(found, None if args.all else _SHOWN)
    return int(not found.identical)
