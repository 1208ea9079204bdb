"""How much memory DuckDB may use in this process, and where it spills what does not fit."""

import os
import re
import resource
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from distprobe.format.errors import ConfigError

# The most that DuckDB gets unless it is told more. The whole process then stays under 4 GB.
MEMORY_MB = 2500
LEAST_MB = 64
# DuckDB does not count all that it holds, and its results are Arrow's. It gets this share of what
# is free under the limit.
_SHARE = 0.5
_MB_IN = {"m": 1, "g": 1000, "t": 1_000_000}
PROC = Path("/proc/self")


def _mounts() -> Iterator[tuple[str, str, Path, str, list[str]]]:
    """Each mount's device, the folder of its file system that it shows, place, type and options."""
    with suppress(OSError):
        for line in (PROC / "mountinfo").read_text(errors="replace").splitlines():
            own, _, rest = line.partition(" - ")
            _, _, device, root, place, *_ = own.split(" ")
            kind, *_, options = rest.split(" ")
            yield device, root, Path(place), kind, options.split(",")


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, in bytes."""
    groups: dict[str, Path] = {}
    with suppress(OSError):
        for line in (PROC / "cgroup").read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), Path(group))
    for _, root, place, kind, options in _mounts():
        if kind == "cgroup2":
            own, names = groups.get(""), ["memory.max", "memory.high"]
        elif kind == "cgroup" and "memory" in options:
            own, names = groups.get("memory"), ["memory.limit_in_bytes"]
        else:
            continue
        # A container may see only its own group, at the top of the mount.
        inside = own.relative_to(root) if own and own.is_relative_to(root) else Path()
        for folder in (inside, *inside.parents):
            for name in names:
                with suppress(OSError, ValueError):
                    yield int((place / folder / name).read_text())


def _in_use(key: str) -> int:
    """One of the sizes in /proc/self/status, in bytes, or 0 where there is no such file."""
    with suppress(OSError):
        if found := re.search(rf"^{key}:\s*(\d+) kB", (PROC / "status").read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return 0


def _free_bytes() -> int:
    """How much more this process may take before the tightest of its limits stops it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()]
    # Slurm may enforce this by watching the job, with no control group.
    if (slurm := os.environ.get("SLURM_MEM_PER_NODE", "")).isdecimal() and int(slurm):
        limits.append(int(slurm) * 2**20)
    free = [min(limits) - _in_use("VmRSS")]
    for kind, key in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(limit - _in_use(key))
    return min(free)


def memory_mb() -> int:
    """The megabytes that DuckDB may use before it spills."""
    text = os.environ.get("DISTPROBE_MEMORY", "").strip()
    if not text:
        return max(LEAST_MB, min(MEMORY_MB, int(_SHARE * _free_bytes() / 1e6)))
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt])(?:i?b)?", text.lower())
    if not found or (size := int(float(found[1]) * _MB_IN[found[2]])) < LEAST_MB:
        raise ConfigError(
            f"DISTPROBE_MEMORY is {text!r}; it takes a size of at least {LEAST_MB}MB, such as 8GB"
        )
    return size


def out_of_memory() -> str:
    """What to say when a query needs more memory even though it spills."""
    return (
        f"DuckDB needs more than its {memory_mb()} MB of memory, or more room in "
        f"{scratch_folder()}; give the process more memory, or set DISTPROBE_MEMORY or TMPDIR"
    )


def scratch_folder() -> Path:
    """The system's temporary folder or, if that is held in memory, one that is on a disk."""
    in_memory = {device for device, _, _, kind, _ in _mounts() if kind in ("tmpfs", "ramfs")}
    usual = Path(tempfile.gettempdir())
    for folder in (usual, Path("/var/tmp"), Path(os.environ.get("HOME") or usual)):
        with suppress(OSError):
            device = folder.stat().st_dev
            if f"{os.major(device)}:{os.minor(device)}" not in in_memory:
                if folder is usual or os.access(folder, os.W_OK):
                    return folder
    return usual
