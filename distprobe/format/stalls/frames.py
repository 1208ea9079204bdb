"""Stacks as lists of `path:line in function`, outermost first, and whose code each frame is."""

import re
from collections.abc import Sequence
from functools import lru_cache

# Python's own modules, torch and distprobe: what every job runs through.
_PLUMBING = re.compile(
    r"^<(frozen|string>)|/lib(64)?/python[\d.t]+/(?!(site|dist)-packages/)|-packages/(torch|wrapt)/"
    r"|/distprobe/(probe/|lifecycle/|stats/|cli/|capture\.py|workload/script\.py)"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_OURS = re.compile(r"/distprobe/(probe|stats)/")
_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def frame_text(path: str, line: int | None, function: str) -> str:
    return f"{path}:{line or 0} in {function}"


@lru_cache(maxsize=4096)
def _owner(frame: str) -> str:
    return "plumbing" if _PLUMBING.search(frame) else "library" if _INSTALLED.search(frame) else ""


def own_frames(stack: Sequence[str]) -> list[str]:
    """The user's frames, and then the innermost of a library, such as transformers, in them."""
    frames = [frame for frame in stack if _owner(frame) != "plumbing"]
    return [frame for frame in frames[:-1] if not _owner(frame)] + frames[-1:]


def own_line(stack: Sequence[str]) -> str:
    """The innermost frame outside Python, torch and distprobe, or else the innermost of all."""
    return [*stack[-1:], *own_frames(stack)][-1] if stack else ""


def without_ours(stack: Sequence[str]) -> list[str]:
    """`stack` as it would be without the probe's hooks and patches."""
    return [frame for frame in stack if not _OURS.search(frame)]


def short(frame: str) -> str:
    """`frame` with its file's name alone, or a library's with its path from the package on."""
    path, separator, function = frame.rpartition(" in ")
    installed = _INSTALLED.split(path)
    name = installed[-1] if len(installed) > 1 else path.rpartition("/")[2]
    return name + separator + function


def main_stack(text: str) -> list[str]:
    """The main thread's stack in what faulthandler wrote, where it comes last."""
    last = re.split(r"^(?:Current thread|Thread) 0x.*$", text, flags=re.MULTILINE)[-1]
    frames = _FAULTHANDLER_FRAME.findall(last)
    return [frame_text(path, int(line), function) for path, line, function in reversed(frames)]
