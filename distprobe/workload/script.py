"""Runs a user's script or module in this process, as `python` itself would."""

import builtins
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from distprobe.format.errors import ConfigError, DistprobeError, suggest


def check_command(command: Sequence[str]) -> None:
    """Refuse a command that cannot start, without running any of the user's code."""
    first, usage = command[0], "write -- train.py args, or -- -m package.module args"
    if first == "-m":
        package = "".join(command[1:2]).partition(".")[0]
        if not package or not importlib.util.find_spec(package):
            raise ConfigError(f"no module named {package!r}; {usage}")
    elif first.startswith("-") or Path(first).name.rstrip("0123456789.") in ("python", "torchrun"):
        raise ConfigError(f"the command after -- starts with {first!r}; {usage}")
    elif not _script_file(first).is_file():
        hint = suggest(first, map(str, Path(first).parent.glob("*.py")))
        raise ConfigError(f"the script {first} does not exist{hint or f'; {usage}'}")


def _script_file(argument: str) -> Path:
    path = Path(argument).absolute()
    return path / "__main__.py" if path.is_dir() else path


def _find_module(name: str) -> ModuleSpec:
    """What `python -m name` runs. This imports the packages above it."""
    parent = name.rpartition(".")[0]
    is_package = not parent or _is_package(parent)
    spec = importlib.util.find_spec(name) if is_package else None
    if spec is None:
        raise ConfigError(f"no module named {name!r}; check what follows -m")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _is_package(name: str) -> bool:
    parent = name.rpartition(".")[0]
    spec = importlib.util.find_spec(name) if not parent or _is_package(parent) else None
    return spec is not None and spec.submodule_search_locations is not None


def _execute(command: Sequence[str]) -> None:
    # runpy would put our `__main__` and argv back when the script's last line has run, under its
    # threads and exit handlers, and would give it a `__file__` that is wrong after a chdir.
    loader: Any
    if command[0] == "-m":
        sys.argv = ["-m", *command[2:]]
        spec = _find_module(command[1])
        main, loader = ModuleType("__main__"), spec.loader
        main.__dict__.update(__spec__=spec, __package__=spec.parent, __cached__=spec.cached)
        main.__file__ = sys.argv[0] = str(spec.origin)
        code = loader.get_code(spec.name)
    else:
        path = _script_file(command[0])
        sys.argv = list(command)
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = str(path.resolve().parent)
        main, loader = ModuleType("__main__"), SourceFileLoader("__main__", str(path))
        main.__dict__.update(__file__=str(path), __cached__=None)
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    main.__dict__.update(__loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = main
    exec(code, main.__dict__)


def _hide_our_frames(error: BaseException) -> None:
    """Make the traceback that Python prints for `error` start in the user's code."""
    frames = error.__traceback__
    while frames and (
        frames.tb_frame.f_globals is globals()
        or frames.tb_frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_imp"))
    ):
        frames = frames.tb_next
    hook = sys.excepthook

    def print_error(kind: Any, value: BaseException, traceback: TracebackType | None) -> None:
        traceback = frames if value is error else traceback
        hook(kind, value.with_traceback(traceback), traceback)

    sys.excepthook = print_error


def run_script(command: Sequence[str]) -> None:
    """Run `train.py args` or `-m package.module args`. Whatever it raises passes through."""
    try:
        _execute(command)
    except (SystemExit, DistprobeError):
        raise
    except BaseException as error:
        _hide_our_frames(error)
        raise
