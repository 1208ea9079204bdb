"""A corpus's records, which are passed on in parts so that a long one is never held whole."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# A record of up to this many characters is always one part.
PART_CHARACTERS = 1 << 17
NOT_TEXT = "not valid text; save the file as UTF-8"
# What a bad byte is read as, and the mark of a binary file.
UNREADABLE = re.compile("[\ud800-\udfff\0]")


class TextRecord(NamedTuple):
    """A record, or a part of a long one."""

    text: str
    # The file and line, for messages.
    where: str
    # True if the next `TextRecord` goes on with the same record.
    continues: bool = False


def in_parts(fragments: Iterable[str], where: str) -> Iterator[TextRecord]:
    """One record, whose text comes as `fragments` of any size, in parts of `PART_CHARACTERS`."""
    held: list[str] = []
    size = 0
    for fragment in fragments:
        held.append(fragment)
        if (size := size + len(fragment)) > PART_CHARACTERS:
            text = "".join(held)
            last = (size - 1) // PART_CHARACTERS * PART_CHARACTERS
            for start in range(0, last, PART_CHARACTERS):
                yield TextRecord(text[start : start + PART_CHARACTERS], where, continues=True)
            held, size = [text[last:]], size - last
    yield TextRecord("".join(held), where)


def whole_records(parts: Iterable[TextRecord]) -> Iterator[TextRecord]:
    """The records with their parts joined, for a caller that needs each one whole."""
    held = []
    for part in parts:
        held.append(part.text)
        if not part.continues:
            yield TextRecord("".join(held), part.where)
            held = []
