"""A byte range of an open file, which parsers read as if it were a whole file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from distprobe.checkpoint.problems import corrupt

MAX_READ = 1 << 30


class FileSection:
    """Reads stop at the end of the range, so a false length in a header allocates no memory."""

    def __init__(self, file: BinaryIO, source: Path | bytes, start: int, size: int) -> None:
        self._file, self._position = file, 0
        self.source, self.start, self.size = source, start, size

    def within(self, start: int, size: int) -> "FileSection":
        return FileSection(self._file, self.source, self.start + start, size)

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
