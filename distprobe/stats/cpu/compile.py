"""Compiles the CPU kernel on first use, and keeps the result on disk where it can."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from distprobe.stats import fallback


@functools.cache
def compiled(wide: bool) -> Callable[..., None] | None:
    """The kernel for narrow or wide dtypes, or None, after a warning, if Numba cannot give it."""
    try:
        try:
            return _compile(wide, cache=True)
        except Exception:  # nowhere to write, a full disk or a damaged file
            return _compile(wide, cache=False)
    except Exception as error:
        fallback.give_up("CPU kernel did not compile", error, "check that `import numba` works")
        return None


def _compile(wide: bool, cache: bool) -> Callable[..., None]:
    import llvmlite.binding as llvm
    import numba

    from distprobe.stats.cpu import kernel as cpu_kernel

    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    function = cpu_kernel.kernel(wide)
    if cache:
        # Numba's cache notices changes only to the function's own file. Also, machines with
        # different CPUs that fill one cache at once can be handed each other's code. Naming the
        # function after its sources and its CPU avoids both.
        target = numba.config.CPU_NAME or llvm.get_host_cpu_name()
        features = numba.config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()
        digest = hashlib.sha256(f"{wide} {numba.__version__} {target} {features}".encode())
        # The kernel takes constants from all over stats/, so every source there counts.
        for source in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(source.read_bytes())
        function.__qualname__ = f"reduce_{digest.hexdigest()[:16]}"
    options = {"nogil": True, "cache": cache, "error_model": "numpy", "boundscheck": False}
    return numba.njit(cpu_kernel.SIGNATURE, **options)(function)
