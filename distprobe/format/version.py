"""The format version, and the footer that ties a Parquet file to it and to its run."""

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
