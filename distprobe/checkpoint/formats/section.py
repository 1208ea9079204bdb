"""Where bytes come from, and a range of them that parsers read as if it were a whole file."""

import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from distprobe.checkpoint.problems import corrupt

MAX_READ = 1 << 30


@dataclass(frozen=True, eq=False)
class InMemory:
    """Bytes that were inside a pickle. Two that are equal are still two storages."""

    data: bytes = field(repr=False)

    def section(self) -> "FileSection":
        return FileSection(io.BytesIO(self.data), self, 0, len(self.data))


@dataclass(frozen=True)
class Deflated:
    """A compressed member of a zip archive, which takes `size` bytes from `start` of `archive`."""

    archive: "Source"
    start: int
    size: int
    info: zipfile.ZipInfo = field(compare=False)

    def inflating(self, compressed: Any) -> Any:
        """A file of the member's own bytes. Reading it to the end checks its CRC-32."""
        return zipfile.ZipExtFile(compressed, "r", self.info)


Source = Path | InMemory | Deflated


class FileSection:
    """Reads stop at the end of the range, so a false length in a header allocates no memory."""

    def __init__(self, file: BinaryIO, source: Source, start: int, size: int) -> None:
        self._file, self._position = file, 0
        self.source, self.start, self.size = source, start, size

    def within(self, start: int, size: int) -> "FileSection":
        return FileSection(self._file, self.source, self.start + start, size)

    def rest(self) -> "FileSection":
        """What lies after the current position."""
        return self.within(self._position, max(self.size - self._position, 0))

    def peek(self, size: int) -> bytes:
        """The first `size` bytes."""
        return self.within(0, self.size).read(size)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def _allow(self, size: int) -> int:
        left = max(self.size - self._position, 0)
        self._file.seek(self.start + min(self._position, self.size))
        return left if size < 0 else min(size, left)

    def read(self, size: int = -1) -> bytes:
        size = self._allow(size)
        if size > MAX_READ:
            raise corrupt(f"a record claims {size:,} bytes, over the limit of {MAX_READ:,}")
        data = self._file.read(size)
        self._position += len(data)
        return data

    def readline(self) -> bytes:
        data = self._file.readline(self._allow(1 << 20))
        self._position += len(data)
        return data


@contextmanager
def open_section(path: Path) -> Iterator[FileSection]:
    """The whole of a file."""
    with path.open("rb") as file:
        yield FileSection(file, path, 0, os.fstat(file.fileno()).st_size)


@contextmanager
def open_source(source: Source) -> Iterator[Any]:
    """A seekable binary file of the source's bytes."""
    if isinstance(source, InMemory):
        yield io.BytesIO(source.data)
    elif isinstance(source, Path):
        with source.open("rb") as file:
            yield file
    else:
        with open_source(source.archive) as file:
            try:
                yield source.inflating(FileSection(file, source.archive, source.start, source.size))
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                name = source.info.filename[:200]
                raise corrupt(f"{name} does not decompress ({str(error)[:80]})") from None
