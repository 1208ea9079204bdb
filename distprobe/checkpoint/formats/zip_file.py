"""Locates the members of a zip archive, and the checksums that it keeps for them."""

import struct
import zipfile
import zlib
from pathlib import Path

from distprobe.checkpoint.formats.section import MAX_READ, FileSection
from distprobe.checkpoint.formats.stored import Checksum, ParsedFile, whole_number
from distprobe.checkpoint.problems import corrupt, parsing, truncated

ZIP_MAGIC = b"PK\x03\x04"
_END = b"PK\x05\x06"
# Real pickles deflate about tenfold.
_MAX_DEFLATION = 100

Member = tuple[FileSection, zipfile.ZipInfo]


def _member(section: FileSection, info: zipfile.ZipInfo) -> FileSection:
    """A member's bytes as they lie in the archive."""
    header = section.within(whole_number(info.header_offset), 30)
    if header.start + 30 > section.start + section.size or header.peek(4) != ZIP_MAGIC:
        raise corrupt(f"the archive has no record where it lists {info.filename[:200]}")
    start = info.header_offset + 30 + sum(struct.unpack("<HH", header.read(30)[26:]))
    if start + info.compress_size > section.size:
        raise corrupt(f"{info.filename[:200]} claims {info.compress_size:,} bytes, past the end")
    return section.within(start, info.compress_size)


def _directory(section: FileSection) -> list[zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(section).infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error) as error:
        tail = min(section.size, 1 << 16)
        if _END not in section.within(section.size - tail, tail).read()[:-18]:
            raise truncated(
                f"the archive ends at {section.size:,} bytes with no directory"
            ) from None
        raise corrupt(f"the archive's directory is malformed ({error})") from None


def read_member(data: FileSection, info: zipfile.ZipInfo) -> bytes:
    if info.compress_type == zipfile.ZIP_STORED:
        return data.read()
    limit = min(MAX_READ, _MAX_DEFLATION * data.size + (1 << 16))
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data.read(), limit)
    except zlib.error as error:
        raise corrupt(f"{info.filename[:200]} does not decompress ({error})") from None


def list_members(section: FileSection) -> list[Member]:
    return [(_member(section, info), info) for info in _directory(section)]


def checksums(members: list[Member]) -> list[Checksum]:
    # A CRC of 0 means that it was not computed.
    return [
        Checksum(data.source, data.start, data.size, info.CRC)
        for data, info in members
        if info.CRC and info.compress_type == zipfile.ZIP_STORED and isinstance(data.source, Path)
    ]


def read_archive(section: FileSection) -> ParsedFile:
    """An archive that is checked for damage, and whose arrays are not read."""
    with parsing("the archive"):
        return ParsedFile(checksums=checksums(list_members(section)))
