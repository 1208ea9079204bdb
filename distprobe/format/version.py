"""The versions that stored files record: the format's, and those of the libraries."""

import platform
import sys
from contextlib import suppress
from importlib import metadata

from distprobe.format.errors import InputError

FORMAT_VERSION = 1
VERSION_KEY = b"distprobe.format_version"
RUN_ID_KEY = b"distprobe.run_id"


def footer(run_id: str) -> dict[bytes, bytes]:
    """The key-value metadata of every Parquet file in a run."""
    return {VERSION_KEY: str(FORMAT_VERSION).encode(), RUN_ID_KEY: run_id.encode()}


def check_version(version: int, source: object, latest: int = FORMAT_VERSION) -> None:
    """Refuse a file that a later distprobe wrote."""
    if version > latest:
        raise InputError(
            f"{source} has format version {version}, and this distprobe reads up to "
            f"{latest}; upgrade distprobe"
        )


def library_versions(*libraries: str) -> dict[str, str]:
    """The versions of Python, distprobe and those of `libraries` that are installed."""
    found = {"python": platform.python_version()}
    for library in ("distprobe", *libraries):
        with suppress(metadata.PackageNotFoundError):
            # torch's own attribute names its build, as in 2.16.0+cu132, and its metadata may not.
            own = getattr(sys.modules.get(library), "__version__", None)
            found[library] = str(own or metadata.version(library))
    return found
