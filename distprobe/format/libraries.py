"""The library versions that runs and manifests record."""

import platform
import sys
from contextlib import suppress
from importlib import metadata


def library_versions(*libraries: str) -> dict[str, str]:
    """The versions of Python, distprobe and those of `libraries` that are installed."""
    found = {"python": platform.python_version()}
    for library in ("distprobe", *libraries):
        with suppress(metadata.PackageNotFoundError):
            # torch's own attribute names its build, as in 2.16.0+cu132, and its metadata may not.
            own = getattr(sys.modules.get(library), "__version__", None)
            found[library] = str(own or metadata.version(library))
    return found
