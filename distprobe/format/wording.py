"""The phrases that messages share: counts, lists that are cut short, and paths to type."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from distprobe.format.ranges import format_numbers
from distprobe.format.remote.urls import as_url, url_of

_KINDS = {
    "activation": "the output of {}",
    "activation_grad": "the gradient of the output of {}",
    "buffer": "the buffer {}",
    "grad": "the gradient of {}",
    "input": "the input of {}",
    "local_grad": "the unreduced gradient of {}",
    "logged": "the logged {}",
    "optimizer_state": "the optimizer state of {}",
    "param": "the parameter {}",
    "saved_param": "the saved {}",
    "unclipped_grad": "the unclipped gradient of {}",
    "update": "the update of {}",
}


def tensor_in_words(row: Mapping[str, Any]) -> str:
    """The row's tensor in words, such as `the output of layers.3 [logits]`."""
    slot = f" [{row['slot']}]" if row.get("slot") else ""
    return _KINDS.get(row["kind"], f"the {row['kind']} of {{}}").format(row["name"] + slot)


def count(amount: int, noun: str) -> str:
    """`1 step`, `1,024 steps`."""
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def numbered(noun: str, numbers: Iterable[int | None]) -> str:
    """`rank 3`, or `ranks 0-2,5`, cut short if there are many."""
    known = {number for number in numbers if number is not None}
    text = format_numbers(known)
    if len(text) > 40:
        text = f"{text[: text.rindex(',', 0, 30)]},...,{max(known)} ({len(known):,} in all)"
    return f"{noun}{'s' * (len(known) != 1)} {text}"


def some(names: Sequence[str], limit: int = 3) -> str:
    """`a, b, c and 9 more`."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(name[:200] for name in names[:limit]) + more


def as_argument(path: str | Path) -> str:
    """`path`, relative if it lies in the working folder, and never like a flag.

    The spool or the mirror of a run at a URL is called by that URL.
    """
    if url := as_url(path) or url_of(path):
        return url
    with suppress(ValueError, OSError):
        path = Path(path).relative_to(Path.cwd())
    return f"./{path}" if str(path).startswith("-") else str(path)


def shell_path(path: str | Path) -> str:
    """`path` as one would type it here."""
    return shlex.quote(as_argument(path))


def weights_of_step(step: int, model: str | None = None) -> str:
    """What to call the weights that had `step`'s update. Before the first, that is -1."""
    when = "from before training" if step < 0 else f"of step {step}"
    return f"{model}'s weights {when}" if model else f"the weights {when}"
