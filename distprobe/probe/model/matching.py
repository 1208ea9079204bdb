"""Checks the selection against the models' names, and lists what it takes."""

import difflib
import re
from collections.abc import Sequence
from typing import NoReturn

from distprobe.format.errors import ConfigError
from distprobe.format.patterns import Pattern
from distprobe.format.selection import Selection
from distprobe.format.wording import count
from distprobe.probe.model.inspection import Model


def _names(models: Sequence[Model], target: str) -> list[str]:
    tied = [alias for model in models for alias in model.aliases] if target == "parameter" else []
    return [name for model in models for name in model.names(target)] + tied


def _uses(selections: Sequence[Selection]) -> dict[Pattern, tuple[str, list[str]]]:
    """Each pattern with its key and the targets of the probes that it applies to."""
    uses: dict[Pattern, tuple[str, list[str]]] = {}
    for selection in selections:
        for key in ("include", "exclude") if selection.target not in ("input", "step") else ():
            for pattern in getattr(selection, key):
                targets = uses.setdefault(pattern, (key, []))[1]
                targets += [] if selection.target in targets else [selection.target]
    return uses


def match_patterns(selections: Sequence[Selection], models: Sequence[Model]) -> dict[str, bool]:
    """For each pattern, whether it matches a name for some probe."""
    return {
        pattern.text: any(pattern.covers(n) for target in targets for n in _names(models, target))
        for pattern, (_, targets) in _uses(selections).items()
    }


def _nearest(pattern: Pattern, names: list[str]) -> list[str]:
    parts = [name.split(".") for name in names]
    parents = [".".join(part[:end]) for part in parts for end in range(1, len(part) + 1)]
    text = pattern.text.removeprefix("re:")
    # A name given without its parents, as in `q_proj`, is the commonest slip.
    if any(pattern.names(".".join(p.split(".")[start:])) for p in parents for start in (-1, -2)):
        return [f"re:.*(?:{text})" if pattern.text.startswith("re:") else f"*.{text}"]
    candidates = dict.fromkeys(parents)
    if "*" in text:
        candidates.update(dict.fromkeys(re.sub(r"\b\d+\b", "*", parent) for parent in parents))
    return difflib.get_close_matches(text, candidates, n=3, cutoff=0.5)


def require_matches(selections: Sequence[Selection], models: Sequence[Model]) -> None:
    """Refuse a pattern that matches nothing."""
    matched = match_patterns(selections, models)
    for pattern, (key, targets) in _uses(selections).items():
        if not matched[pattern.text]:
            names = {target: _names(models, target) for target in targets}
            counts = " and ".join(f"{len(found)} {target}s" for target, found in names.items())
            near = _nearest(pattern, [name for found in names.values() for name in found])
            remedy = f"did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise ConfigError(
                f"{key} {pattern.text!r} matches none of {counts}; "
                + (remedy or "list_names=true prints the names")
            )


def list_names(selections: Sequence[Selection], models: Sequence[Model], rank: int) -> NoReturn:
    """Print the names that each probe would capture, once for each pipeline stage, and stop."""
    if rank == models[0].topology.first_rank:
        for selection in selections:
            names = [name for model in models for name in model.chosen(selection)]
            print(f"{selection.probe}: {count(len(names), 'name')}", *names, sep="\n  ", flush=True)
    raise SystemExit(0)
