"""Streams one text field out of JSON Lines, a JSON array, or objects that follow each other.

The `json` module decodes every record that fits in the buffer. A longer one is walked here value
by value, because no JSON library yields a single string in parts.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from distprobe.format.errors import InputError, suggest
from distprobe.workload.data.text_records import NOT_TEXT, UNREADABLE, TextRecord, in_parts

_BUFFER = 1 << 20
_MAX_LISTED = 30
# Joining files leaves their byte order marks between records.
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")
_STRING_CONTENT = re.compile(r'[^"\\]*(?:\\(?:u[0-9a-fA-F]{4}|[^u])[^"\\]*)*')
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Field:
    """The field or column that holds the text, and the config key that names it."""

    name: str
    key: str

    def missing(self, where: str, others: list[str]) -> "MissingField":
        names = ", ".join(repr(name[:60]) for name in others[:_MAX_LISTED]) or "none"
        hint = suggest(self.name, others) or f"; set {self.key}"
        return MissingField(
            f"{where}: no field {self.name!r} ({self.key}); its fields are {names}{hint}"
        )

    def not_text(self, where: str, found: str) -> InputError:
        return InputError(f"{where}: {self.name!r} must be text, not {found[:40]}")


class MissingField(InputError):
    """Raised for a record without the text field."""


class _Scanner:
    """A position in a JSON text, of which only the next few megabytes are in memory."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line, self._ended = "", 0, 1, False

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def invalid(self, reason: str) -> InputError:
        if UNREADABLE.search(self._text, self._at, self._at + 1):
            return InputError(f"{self.where}: {NOT_TEXT}")
        return InputError(f"{self.where}: not valid JSON ({reason})")

    def _fill(self) -> None:
        if len(self._text) - self._at < _BUFFER and not self._ended:
            more = self._file.read(2 * _BUFFER)
            self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def _advance(self, end: int) -> None:
        bad = UNREADABLE.search(self._text, self._at, end)
        self._line += self._text.count("\n", self._at, bad.start() if bad else end)
        if bad:
            raise InputError(f"{self.where}: {NOT_TEXT}")
        self._at = end

    def _match_end(self, pattern: re.Pattern[str], size: int) -> int:
        found = pattern.match(self._text, self._at, self._at + size)
        assert found
        return found.end()

    def peek(self) -> str:
        """The next character that is not white space, or '' at the end of the file."""
        while True:
            self._fill()
            if (end := self._match_end(_SPACE, _BUFFER)) == self._at:
                return self._text[end : end + 1]
            self._advance(end)

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def expect(self, character: str, wanted: str) -> None:
        if not self.take(character):
            found = repr(self.peek()) if self.peek() else "the end of the file"
            raise self.invalid(f"expected {wanted}, and found {found}")

    def decode(self) -> tuple[bool, Any]:
        """Whether the next value is valid and lies within the buffer, and if so the value."""
        self.peek()
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except (ValueError, RecursionError):
            return False, None
        self._advance(end)
        return True, value

    def string(self) -> Iterator[str]:
        """The next string, in fragments."""
        self.expect('"', "a string in double quotes")
        while True:
            self._fill()
            end = self._match_end(_STRING_CONTENT, _BUFFER // 4)
            closed = self._text[end : end + 1] == '"'
            try:
                fragment = json.loads(f'"{self._text[self._at : end]}"')
            except json.JSONDecodeError as error:
                cut = self._text[self._at + error.pos - 1] == "\n"
                self._advance(self._at + error.pos - 1)
                reason = "the line ends inside a string" if cut else error.msg.removesuffix(" at")
                raise self.invalid(reason) from None
            if not closed and end == self._at:
                more = len(self._text) - end > len(r"\u0000")
                raise self.invalid("a bad \\u escape" if more else "the file ends inside a string")
            # The two escapes of a surrogate pair are decoded together.
            if not closed and len(fragment) > 1 and "\ud800" <= fragment[-1] <= "\udbff":
                fragment, end = fragment[:-1], end - len(r"\ud800")
            self._advance(end + closed)
            yield fragment
            if closed:
                return

    def items(self, opening: str, closing: str) -> Iterator[str]:
        """Stop before each value of an array or object, and yield its key, which is '' in an array.

        The caller must read the value. Only the start of a very long key is kept.
        """
        self.expect(opening, repr(opening))
        if self.take(closing):
            return
        while True:
            key = ""
            if opening == "{":
                for fragment in self.string():
                    key = (key + fragment)[:1000]
                self.expect(":", "':'")
            yield key
            if not self.take(","):
                self.expect(closing, f"',' or {closing!r}")
                return

    def skip(self) -> None:
        """Check the next value, and pass over it."""
        first = self.peek()
        if first == '"':
            for _ in self.string():
                pass
        elif first in ("{", "["):
            for _ in self.items(first, "}" if first == "{" else "]"):
                self.skip()
        elif not self.decode()[0]:
            found = self._text[self._at : self._at + 20].partition("\n")[0]
            reason = f"expected a value, and found {found!r}"
            raise self.invalid(reason if first else "the file ends inside a record")


def _long_object_text(scanner: _Scanner, field: Field, where: str) -> Iterator[str]:
    """The field of an object that could not be decoded at once, being too long or malformed."""
    found, others = False, list[str]()
    for key in scanner.items("{", "}"):
        if key != field.name:
            others = [*others, key][:_MAX_LISTED]
            scanner.skip()
        elif found:
            raise InputError(f"{where}: the field {field.name!r} is there twice")
        elif (first := scanner.peek()) != '"':
            scanner.skip()
            raise field.not_text(where, {"[": "an array", "{": "an object"}.get(first, "a literal"))
        else:
            found = True
            yield from scanner.string()
    if not found:
        raise field.missing(where, others)


def _record_text(scanner: _Scanner, field: Field, where: str, *, in_array: bool) -> Iterator[str]:
    first = scanner.peek()
    if first == '"' and in_array:
        yield from scanner.string()
    elif first != "{":
        scanner.skip()
        raise InputError(f'{where}: expected an object such as {{"{field.name}": "..."}}')
    elif not (decoded := scanner.decode())[0]:
        yield from _long_object_text(scanner, field, where)
    elif field.name not in (record := decoded[1]):
        raise field.missing(where, list(record))
    elif isinstance(text := record[field.name], str):
        yield text
    else:
        raise field.not_text(where, json.dumps(text))


def _record(scanner: _Scanner, field: Field, number: int | None = None) -> Iterator[TextRecord]:
    """The next record. `number` is its place in an array, since that may be all one line."""
    scanner.peek()
    where = scanner.where if number is None else f"{scanner.where}, record {number}"
    try:
        for part in in_parts(_record_text(scanner, field, where, in_array=bool(number)), where):
            if _SURROGATE.search(part.text):
                raise InputError(
                    f"{where}: {field.name!r} holds half of a surrogate pair; remove it"
                )
            yield part
    except RecursionError:
        raise scanner.invalid("it is nested too deeply") from None


def json_records(file: TextIO, name: str, field: Field) -> Iterator[TextRecord]:
    """The field of each object. An array may also hold the texts themselves, as strings."""
    scanner = _Scanner(file, name)
    if scanner.peek() != "[":
        while scanner.peek():
            yield from _record(scanner, field)
        return
    for number, _ in enumerate(scanner.items("[", "]"), 1):
        yield from _record(scanner, field, number)
    if scanner.peek():
        raise InputError(
            f"{scanner.where}: more follows the array; give one array of records, "
            f'or an object such as {{"{field.name}": "..."}} on each line'
        )


def is_lone_object_without(file: TextIO, field: Field) -> bool:
    """True for a file of one object that lacks the field, such as a data set's description."""
    scanner = _Scanner(file, "")
    try:
        for _ in _record(scanner, field):
            return False
    except MissingField:
        return not scanner.peek()
    except InputError:
        pass
    return False
