"""The rank's recent collectives, from the flight recorders that torch keeps for gloo and NCCL."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from distprobe.format.ranges import format_numbers
from distprobe.format.stalls.dumps import Collective
from distprobe.format.stalls.frames import frame_text, own_line, without_ours
from distprobe.probe import torch_private

# Of each group, so many before its first unfinished collective are kept, and so many from it on.
KEPT = 16


def _described(entries: Iterable[dict[str, Any]]) -> Iterable[Collective]:
    seen: set[Any] = set()
    previous = None
    for entry in entries:
        frames = [(f["filename"], f["line"], f["name"]) for f in entry.get("frames", ())]
        stack = without_ours([frame_text(*frame) for frame in reversed(frames)])
        call = (entry["process_group"][0], entry["profiling_name"], *stack)
        inputs = list(zip(entry["input_dtypes"], entry["input_sizes"], strict=False))
        numel = sum(math.prod(shape) for _, shape in inputs)
        traits = {"line": call, "order": (previous, call), "size": (numel, call)}
        novelty = next((name for name, trait in traits.items() if trait not in seen), "")
        seen.update(traits.values())
        previous = call
        yield Collective(
            group=entry["process_group"][0],
            number=entry["collective_seq_id"],
            operation=entry["profiling_name"],
            inputs=", ".join(f"{dtype}{list(shape)}" for dtype, shape in inputs[:3]),
            numel=numel,
            line=own_line(stack),
            finished=bool(entry["retired"] or entry["state"] == "completed"),
            novelty=novelty,
        )


def recent_collectives(may_call_cuda: bool) -> list[Collective]:
    """The collectives around each group's first unfinished one, and its very last.

    NCCL's recorder queries the events of unfinished collectives, which does not wait for them.
    """
    entries = torch_private.flight_recorder_entries(nccl=may_call_cuda)
    # A name is used again after `destroy_process_group`, and sends have numbers of their own.
    newest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
    entries = [e for e in entries if newest[e["process_group"][0]] == e["pg_id"]]
    found = list(_described(entry for entry in entries if not entry["is_p2p"]))
    places = defaultdict(list)
    for place, collective in enumerate(found):
        places[collective.group].append(place)
    kept: set[int] = set()
    for own in places.values():
        front = next((n for n, place in enumerate(own) if not found[place].finished), len(own))
        kept.update(own[max(0, front - KEPT) : front + KEPT], own[-1:])
    return [found[place] for place in sorted(kept)]


def group_ranks() -> dict[str, str]:
    return {name: format_numbers(ranks) for name, ranks in torch_private.group_ranks().items()}
