"""msprobe's config.json, as far as its gradient probe reads it."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from distprobe.format.errors import ConfigError, InputError, suggest
from distprobe.format.folder import export_receipt, open_folder
from distprobe.format.ranges import ALL, Ranges, parse_ranges
from distprobe.format.text import read_json

LEVELS = ("L0", "L1", "L2")
DEFAULT_BOUNDS = (-1, 0, 1)
_TASK = "grad_probe"
_TASK_KEYS = ("grad_level", "param_list", "bounds")


@dataclass(frozen=True)
class MsprobeConfig:
    """What to capture, and where msprobe's files go."""

    # Absolute, so that the job may change its working folder.
    dump_path: Path
    steps: Ranges
    ranks: Ranges
    level: str
    # Exact names, as written: with or without wrapper prefixes. Empty means all.
    param_list: tuple[str, ...]
    # As written, because 1 and 1.0 give different column names.
    bounds: tuple[int | float, ...]


def _numbers(value: Any, key: str) -> Ranges:
    if value is None or value == []:
        return ALL
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, int | str):
            raise ConfigError(f'{key} holds {item!r}; expected integers or ranges such as "3-5"')
    return parse_ranges(items, key)


def _bounds(value: Any) -> tuple[int | float, ...]:
    is_list = isinstance(value, list)
    if not is_list or not all(type(x) in (int, float) and abs(x) <= 2**63 for x in value):
        raise ConfigError(f"bounds is {value!r}; expected a list of numbers such as [-1, 0, 1]")
    for low, high in pairwise(value):
        if float(low) >= float(high):
            raise ConfigError(f"bounds must be strictly ascending, but {high} follows {low}")
    return tuple(value)


def _parse(document: Any) -> MsprobeConfig:
    if not isinstance(document, dict):
        raise ConfigError("expected an object with dump_path and grad_probe")
    # msprobe lets a script name the task, so a file may hold another one beside this section.
    if document.get("task") not in (None, "", _TASK) and _TASK not in document:
        raise ConfigError(
            f"task is {document['task']!r}, and only {_TASK!r} is supported; "
            "for the others see the activations probe and Probe.scope"
        )
    dump_path = document.get("dump_path")
    if not isinstance(dump_path, str) or not dump_path or "\0" in dump_path:
        raise ConfigError(f"dump_path is {dump_path!r}; expected the folder for msprobe's files")
    task = {} if document.get(_TASK) is None else document[_TASK]
    if not isinstance(task, dict):
        raise ConfigError(f"{_TASK} is {task!r}; expected an object with {', '.join(_TASK_KEYS)}")
    # msprobe ignores keys that it does not know, so only a likely typo is refused.
    for keys, known in ((document, ("rank", "step", _TASK)), (task, _TASK_KEYS)):
        for key in keys:
            missing = [name for name in known if name not in keys and name[:4] == key[:4].lower()]
            if key not in known and (remedy := suggest(key, missing)):
                raise ConfigError(f"unknown key {key!r}{remedy}")
    level, names = task.get("grad_level", "L1"), task.get("param_list", [])
    if level not in LEVELS:
        raise ConfigError(f"grad_level is {level!r}; expected L0, L1 or L2")
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(f"param_list is {names!r}; expected a list of parameter names")
    return MsprobeConfig(
        Path(dump_path).expanduser().absolute(),
        _numbers(document.get("step"), "step"),
        _numbers(document.get("rank"), "rank"),
        level,
        tuple(names),
        _bounds(task.get("bounds", list(DEFAULT_BOUNDS))),
    )


def check_dump_path(dump_path: Path, run_dir: str | None) -> None:
    """Raise before the job starts if the export at its end would refuse to write here."""
    if dump_path.exists() and not dump_path.is_dir():
        raise ConfigError(f"msprobe_config: dump_path {dump_path} is a file; name a folder")
    if not any(dump_path.glob("rank*/grad_summary_*.csv")):
        return
    with suppress(InputError, LookupError, TypeError):
        exported = read_json(export_receipt(dump_path, "msprobe"))["run_id"]
        if run_dir is not None and open_folder(run_dir).run_id == exported:
            return
    raise ConfigError(
        f"msprobe_config: dump_path {dump_path} holds another job's files, which are never "
        "replaced; move it, or give this job its own dump_path"
    )


def read_config(path: str | Path) -> MsprobeConfig:
    """The gradient probe's settings in the config.json at `path`."""
    try:
        document = read_json(Path(path).expanduser())
    except InputError as error:
        raise ConfigError(f"msprobe_config: {error}") from None
    try:
        return _parse(document)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
