"""Lists, fetches and uploads the files at a URL, through pyarrow's file systems."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from distprobe.format.atomic import atomic_path
from distprobe.format.errors import InputError


class Store:
    """The files under a URL, by their relative names. Each failure is an `OSError`."""

    def __init__(self, url: str) -> None:
        from pyarrow import ArrowException, fs

        self._fs = fs
        try:
            parts = urlsplit(url)
            if parts.scheme == "file":
                raise InputError(f"{url} is on this machine; give its path")
            if parts.password is not None:
                raise InputError(
                    "a run's URL is stored with it, so it must hold no password; set "
                    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the like, instead"
                )
            self._system, self._root = fs.FileSystem.from_uri(url)
        except InputError:
            raise
        except (ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot open {url}: {error}") from None

    def listing(self, folder: str = "", recursive: bool = True) -> dict[str, Any]:
        """What lies in `folder`, each with pyarrow's `FileInfo`."""
        base = f"{self._root}/{folder}".rstrip("/")
        selector = self._fs.FileSelector(base, allow_not_found=True, recursive=recursive)
        infos = self._system.get_file_info(selector)
        found = {info.path[len(self._root) + 1 :]: info for info in infos}
        # Names come from the server, and become local paths.
        return {name: info for name, info in found.items() if not re.search(r"(^|/)[./]", name)}

    def download(self, name: str, target: Path) -> bool:
        """Returns False if there is no such file."""
        try:
            source = self._system.open_input_stream(f"{self._root}/{name}", compression=None)
        except FileNotFoundError:
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        with source, atomic_path(target) as temporary, temporary.open("wb") as file:
            shutil.copyfileobj(source, file, 2**24)
        return True

    def upload(self, name: str, content: bytes) -> None:
        with self._system.open_output_stream(f"{self._root}/{name}", compression=None) as file:
            file.write(content)


@contextmanager
def reaching(url: str) -> Iterator[Store]:
    """The store of `url`, for a block whose failures are the user's to put right."""
    try:
        yield Store(url)
    except OSError as error:
        raise InputError(f"cannot reach {url}: {error}") from None
