"""Finds the module and the source line that called an operator."""

from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

from distprobe.format.stalls.frames import frame_text, own_frames, without_ours
from distprobe.probe import torch_private


class Caller(NamedTuple):
    # Empty outside the probed models' modules.
    module: str
    # The innermost frame outside torch, as `path:line in function`. Empty in torch's own backward.
    source: str
    # Whether activation checkpointing is running a forward again.
    recomputed: bool = False


def find_caller(frame: FrameType | None, names: Mapping[int, str]) -> Caller | None:
    """Given modules' names by `id`. None if it is distprobe that calls the operator."""
    module = source = ""
    in_backward = torch_private.in_backward()
    while frame is not None and not torch_private.starts_backward(frame):
        if in_backward and torch_private.is_checkpointing(frame):
            return Caller(module, source, recomputed=True)
        if not source:
            text = [frame_text(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)]
            if not without_ours(text):
                return None
            source = "".join(own_frames(text))
        module = module or names.get(id(torch_private.module_of_frame(frame)), "")
        if module and source and not in_backward:
            break
        frame = frame.f_back
    return Caller(module, source)
