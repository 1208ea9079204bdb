"""What a rank uses of its host and its device: memory, and time spent waiting for a core."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# The host's free memory takes several files to read, so it is read once in so many seconds.
_FREE_INTERVAL = 10.0
# A cgroup's limit, its use, and the line of memory.stat for what the kernel would reclaim first.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def cgroup_room(membership: str, mount: Path) -> list[int]:
    """The bytes left under each memory limit on a process whose /proc/PID/cgroup is given."""
    room = []
    for line in membership.splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, cache = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        # Slurm sets the limit on a parent, and a container sees its own cgroup as the root.
        for folder in (mount / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                room.append(left + int(stat[cache]))
    return room


def _free_host_bytes() -> int:
    room = [psutil.virtual_memory().available]
    with suppress(OSError):
        room += cgroup_room(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return int(max(0, min(room)))


class HostUse:
    """Make it on the thread that trains."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._free_read = float("-inf")
        self._schedstat: int | None = None
        with suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._queued = self._queued_seconds()

    def _queued_seconds(self) -> float | None:
        """How long the thread has been ready to run with no core to run on, as Linux counts it."""
        if self._schedstat is not None:
            with suppress(OSError):
                return int(os.pread(self._schedstat, 128, 0).split()[1]) / 1e9
        return None

    def restart(self) -> None:
        self._queued = self._queued_seconds()

    def columns(self) -> dict[str, float]:
        """The memory now, and the wait for a core since the last call or `restart`."""
        memory = self._process.memory_info()
        # The pages of a memory-mapped data set pile up as it is read, and are no leak.
        columns: dict[str, float] = {"host_bytes": memory.rss - getattr(memory, "shared", 0)}
        if (now := time.monotonic()) - self._free_read >= _FREE_INTERVAL:
            self._free_read, columns["host_free_bytes"] = now, _free_host_bytes()
        before, self._queued = self._queued, self._queued_seconds()
        if before is not None and self._queued is not None:
            columns["cpu_wait_seconds"] = self._queued - before
        return columns

    def close(self) -> None:
        descriptor, self._schedstat = self._schedstat, None
        if descriptor is not None:
            os.close(descriptor)


def device_columns(device: torch.device) -> dict[str, float]:
    """The caching allocator's own counts, which it keeps on the host."""
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return {
        "device_bytes": allocated["current"],
        "device_peak_bytes": allocated["peak"],
        "device_total_bytes": torch.cuda.get_device_properties(device).total_memory,
    }
