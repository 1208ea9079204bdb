"""Counts a pickle's opcodes without building anything, so that too long a one is refused early."""

import functools
import pickletools
import re
from collections import defaultdict
from typing import Any

from distprobe.checkpoint.formats.section import FileSection
from distprobe.checkpoint.problems import OverLimit

MAX_OPCODES = 100_000_000
_BUFFER = 1 << 22
# How many opcodes one call of a regular expression passes over. The first that fits is used.
_RUNS = (4096, 64, 1)
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES: dict[int, Any] = {ord(op.code): op for op in pickletools.opcodes if op.name != "STOP"}


@functools.cache
def _runs() -> list[tuple[int, re.Pattern[bytes]]]:
    """Patterns that each match a fixed number of opcodes, whose arguments are under 256 bytes."""
    by_argument: dict[bytes, bytes] = defaultdict(bytes)
    for code, opcode in _OPCODES.items():
        size = opcode.arg.n if opcode.arg else 0
        if size in _LENGTH_BYTES:
            zeros = rb"\x00" * (_LENGTH_BYTES[size] - 1)
            argument = b"(?:%s)" % b"|".join(rb"\x%02x%s.{%d}" % (n, zeros, n) for n in range(256))
        elif size == pickletools.UP_TO_NEWLINE:
            argument = rb"[^\n]*\n" * (2 if opcode.name in ("GLOBAL", "INST") else 1)
        else:
            argument = b"." * size
        by_argument[argument] += rb"\x%02x" % code
    one = b"|".join(b"[%s]%s" % (by_argument[a], a) for a in sorted(by_argument, key=len))
    # A long run of opcodes without arguments is the cheapest to write, and so the likeliest.
    bare = [(1 << 16, re.compile(b"[%s]{65536}" % by_argument[b""]))]
    return bare + [(n, re.compile(b"(?:%s){%d}" % (one, n), re.S)) for n in _RUNS]


def _pass_short_opcodes(data: bytes) -> tuple[int, int]:
    """The number of whole opcodes with short arguments that `data` starts with, and their bytes."""
    count = position = 0
    for number, pattern in _runs():
        while found := pattern.match(data, position):
            count, position = count + number, found.end()
    return count, position


def check_opcode_count(pickle: FileSection) -> None:
    """Raise if the pickle that `pickle` starts with has too many opcodes.

    The count ends at anything malformed, which the interpreter then reports.
    """
    count = position = 0
    size = _BUFFER
    # An opcode takes at least one byte, so a short pickle needs no counting.
    while count + pickle.size - position > MAX_OPCODES:
        data = pickle.within(position, pickle.size - position).read(size)
        number, used = _pass_short_opcodes(data)
        # After a long argument the next is often near, so less is read.
        size = min(max(2 * used, 1 << 12), _BUFFER) if used else 2 * size
        if not number:
            opcode = _OPCODES.get(data[0]) if data else None
            if opcode and opcode.arg and opcode.arg.n in _LENGTH_BYTES:
                header = 1 + _LENGTH_BYTES[opcode.arg.n]
                number, used, size = 1, header + int.from_bytes(data[1:header], "little"), 1 << 12
            elif not opcode or size > 2 * _BUFFER:
                return
        count, position = count + number, position + used
        if count > MAX_OPCODES:
            raise OverLimit(f"the pickle has over {MAX_OPCODES:,} opcodes")
