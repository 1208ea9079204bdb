"""Puts a run's findings, tables and pictures into one page that needs no other file."""

import json
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from distprobe.analysis.compare.result import Comparison
from distprobe.analysis.database import read_sql
from distprobe.analysis.diagnose.findings import Diagnosis
from distprobe.analysis.diagnose.stalls.stopped import StackGroup
from distprobe.analysis.reader import Reader
from distprobe.analysis.report.attempts import (
    attempt_of,
    attempts_to_draw,
    repeated_attempts,
    select_rows,
)
from distprobe.analysis.report.parting import parting
from distprobe.analysis.report.pictures import Data, curves, pictures
from distprobe.analysis.report.resources import MEMORIES, stacks
from distprobe.format.ranges import format_numbers

_SIZE_LIMIT = 19_500_000
# How web/page.html begins.
_SIGNATURE = b"<!doctype html>\n<!-- distprobe report -->"
_MOST_FINDINGS = 100
# The share of the detail that goes to the pictures of an attempt whose steps were repeated.
_EARLIER_DETAIL = 0.1
# The pictures whose sections are left out if no attempt has them.
_OPTIONAL = ("times", "samples", "operators", "kept")
# They are joined into one module, so each may use the names of the others.
_SCRIPTS = (
    *("data", "view", "charts", "lines", "scales", "cursor", "heatmap"),
    *("findings", "maps", "table", "histogram", "tensor", "parting", "resources"),
    *("culprits", "kept", "main"),
)


@dataclass(frozen=True)
class Against:
    """The other run, and how the two compare or why they do not."""

    run: Reader
    name: str
    comparison: Comparison | None
    problem: str = ""


@dataclass(frozen=True)
class Contents:
    """What a report is made from."""

    run: Reader
    name: str
    # The run's folder, as commands on the page give it.
    path: str
    diagnosis: Diagnosis
    # The label and text of each line of coverage, and whether it is bad news.
    lines: Sequence[tuple[str, str, bool]]
    against: Against | None = None
    # Why the run could not be diagnosed, if it could not.
    problem: str = ""


def _own_file(name: str) -> str:
    return resources.files(__package__).joinpath("web").joinpath(name).read_text(encoding="utf-8")


def _settings(value: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """A config's leaves under dotted keys. A short nested mapping stays on one line."""
    for key, item in value.items():
        if isinstance(item, dict) and item and (not prefix or len(json.dumps(item)) > 120):
            yield from _settings(item, f"{prefix}{key}.")
        else:
            text = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
            yield f"{prefix}{key}", text


def _script_json(data: Data) -> str:
    """JSON that cannot end its script element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _data(contents: Contents, detail: float, stacked: Collection[int]) -> Data:
    run, findings = contents.run, contents.diagnosis.findings[:_MOST_FINDINGS]
    repeated = repeated_attempts(run)

    def pictures_of(attempt: int | None, detail: float) -> Data:
        first = None if attempt is None else repeated[attempt]
        select_rows(run, attempt, first)
        own = {n: f for n, f in enumerate(findings) if attempt_of(f, repeated) == attempt}
        return {"attempt": attempt, "repeated_from": first, **pictures(run, own, detail, stacked)}

    resumed = run.sql(
        "SELECT attempt, step FROM latest_attempts"
        " QUALIFY attempt != lag(attempt) OVER (ORDER BY step) ORDER BY step LIMIT 50"
    )
    (steps,) = run.sql("SELECT min(step) AS first, max(step) AS last FROM summary").to_pylist()
    earlier = attempts_to_draw(findings, repeated)
    data = {
        **pictures_of(None, detail),
        "earlier": [pictures_of(attempt, _EARLIER_DETAIL * detail) for attempt in earlier],
        "name": contents.name,
        "steps": steps,
        "restarts": resumed.to_pylist(),
    }
    if against := contents.against:
        select_rows(against.run)
        distances = parting(against.comparison, detail) if against.comparison else {}
        data["against"] = {"name": against.name, "curves": curves(against.run), **distances}
    return data


def _html(contents: Contents, data: Data, groups: Mapping[int, Sequence[StackGroup]]) -> str:
    run = contents.run
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"numbers": format_numbers, "settings": _settings, "shell": shlex.join}
    attempts = (data, *data["earlier"])
    views = {n: view for each in attempts for n, view in each["findings"].items()}
    plotly = resources.files("plotly").joinpath("package_data").joinpath("plotly.min.js")
    return environment.from_string(_own_file("page.html")).render(
        **vars(contents),
        findings=[
            (finding, views[number]["pictures"] if number in views else [])
            for number, finding in enumerate(contents.diagnosis.findings[:_MOST_FINDINGS])
        ],
        steps=data["steps"],
        earlier=[each["attempt"] for each in data["earlier"]],
        n_tensors=len(data["tensors"]["name"]),
        stacks=groups,
        has={name: any(each[name] for each in attempts) for name in _OPTIONAL},
        memories=[name for name in MEMORIES if any(each["memory"][name] for each in attempts)],
        coverage=run.coverage(),
        checkpoints=run.sql(read_sql("report/checkpoints")).to_pylist(),
        unchecked=run.unchecked_checkpoints(),
        style=_own_file("page.css"),
        data=_script_json(data),
        plotly=plotly.read_text(encoding="utf-8"),
        script="\n".join(_own_file(f"{name}.js") for name in _SCRIPTS),
    )


def render(contents: Contents) -> bytes:
    """The page. Its pictures are thinned further if that is what it takes to fit the limit."""
    groups = stacks(contents.run)
    for detail in (1, 0.5, 0.1):
        html = _html(contents, _data(contents, detail, groups), groups)
        page = html.encode("utf-8", "backslashreplace")
        if len(page) <= _SIZE_LIMIT:
            break
    return page


def is_report(path: Path) -> bool:
    """Whether the file at `path` is a page that `render` made."""
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE
