"""Locates the members of a zip archive, and the checksums that it keeps for them."""

import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path

from distprobe.checkpoint.formats.section import MAX_READ, Deflated, FileSection
from distprobe.checkpoint.formats.stored import Checksum, whole_number
from distprobe.checkpoint.problems import corrupt, truncated, unsupported

ZIP_MAGIC = b"PK\x03\x04"
_END = b"PK\x05\x06"
# Real pickles deflate about tenfold. Nothing deflates more than 1,032-fold.
_MAX_PICKLE_DEFLATION = 100
_MAX_DEFLATION = 1032


@dataclass(frozen=True)
class Member:
    """A file in an archive. `raw` is its bytes as they lie there, which may be compressed."""

    raw: FileSection
    info: zipfile.ZipInfo

    @property
    def name(self) -> str:
        return self.info.filename

    @property
    def is_deflated(self) -> bool:
        return self.info.compress_type == zipfile.ZIP_DEFLATED

    @property
    def is_readable(self) -> bool:
        encrypted = self.info.flag_bits & 1
        return not encrypted and (self.is_deflated or self.info.compress_type == zipfile.ZIP_STORED)

    def content(self) -> FileSection:
        """The member's own bytes, which are decompressed as they are read."""
        if not self.is_readable:
            raise unsupported("it is encrypted, or compressed by another method than deflate")
        if not self.is_deflated:
            return self.raw.within(0, self.raw.size)
        if self.info.file_size > _MAX_DEFLATION * (self.raw.size + 8):
            raise corrupt(f"{self.name[:200]} claims more bytes than its data can inflate to")
        source = Deflated(self.raw.source, self.raw.start, self.raw.size, self.info)
        file = source.inflating(self.raw.within(0, self.raw.size))
        return FileSection(file, source, 0, self.info.file_size)

    def read(self) -> bytes:
        """The whole of a member that is a pickle or a description of tensors."""
        data = self.content()
        if data.size > min(MAX_READ, _MAX_PICKLE_DEFLATION * self.raw.size + (1 << 16)):
            raise corrupt(f"{self.name[:200]} claims {data.size:,} bytes, which is over the limit")
        return data.read()


def _locate(section: FileSection, info: zipfile.ZipInfo) -> FileSection:
    header = section.within(whole_number(info.header_offset), 30)
    if header.start + 30 > section.start + section.size or header.peek(4) != ZIP_MAGIC:
        raise corrupt(f"the archive has no record where it lists {info.filename[:200]}")
    start = info.header_offset + 30 + sum(struct.unpack("<HH", header.read(30)[26:]))
    if start + info.compress_size > section.size:
        raise corrupt(f"{info.filename[:200]} claims {info.compress_size:,} bytes, past the end")
    return section.within(start, info.compress_size)


def _directory(section: FileSection) -> list[zipfile.ZipInfo]:
    cut_short = truncated(f"the archive ends at {section.size:,} bytes with no directory")
    try:
        listed = zipfile.ZipFile(section).infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error) as error:
        tail = min(section.size, 1 << 16)
        # The closing record has 18 bytes after its signature.
        _, found, after = section.within(section.size - tail, tail).read().rpartition(_END)
        if not found or len(after) < 18:
            raise cut_short from None
        raise corrupt(f"the archive's directory is malformed ({error})") from None
    # Without its own directory, zipfile finds that of an archive that is stored inside it.
    if listed and min(info.header_offset for info in listed) > 0:
        raise cut_short
    return listed


def list_members(section: FileSection) -> list[Member]:
    members = [Member(_locate(section, info), info) for info in _directory(section)]
    # Members that share their data could inflate it any number of times.
    if sum(member.raw.size for member in members) > section.size:
        raise corrupt("the archive's members overlap")
    return members


def in_top_folder(members: list[Member]) -> dict[str, Member]:
    """Members by their names within the one folder that torch puts them all in."""
    return {member.name.partition("/")[2]: member for member in members}


def checksums(members: list[Member]) -> list[Checksum]:
    """The checksums of uncompressed members. A deflated one's is checked as it is read."""
    return [
        Checksum(member.raw.source, member.raw.start, member.raw.size, member.info.CRC)
        for member in members
        # A CRC of 0 means that it was not computed.
        if member.info.CRC
        and member.is_readable
        and not member.is_deflated
        and isinstance(member.raw.source, Path)
    ]
