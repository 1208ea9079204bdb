"""Encodes and decodes a record of any length in bounded memory.

A tokenizer treats the start of its input specially: SentencePiece adds a space there. So each
stretch is converted with what came before it, and that context's share of the result is dropped.
"""

from collections.abc import Iterator

import numpy as np

from distprobe.workload.data.text_records import TextRecord
from distprobe.workload.data.tokenizer import Tokenizer

# How many characters either side of a cut are tokenized to see whether a token spans it.
_MARGIN = 256
_STRETCH_TOKENS = 1 << 15
_MAX_SHIFT = 32


class LongRecordEncoder:
    """Encodes the parts of a record in turn, and cuts them only between tokens.

    The ids are those of the whole text. The exception is a run of one character that is longer
    than the margin: it may be split into other tokens, which still decode to the same text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The end of what has been encoded, and the text after it that has not.
        self._context = self._held = ""

    @property
    def is_inside_record(self) -> bool:
        return bool(self._held)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode([text])[0]

    def _find_cut(self, text: str) -> tuple[int, int]:
        """Where the next context starts, and a token boundary after it, near the end of `text`."""
        start = max(len(text) - 3 * _MARGIN, 0)
        ahead = self._encode(text[start:])
        places = range(len(text) - _MARGIN, len(text) - 2 * _MARGIN, -1)
        # The end of a word is tried first, since nearly every tokenizer splits there.
        word_ends = [at for at in places if text[at] == " " and not text[at - 1].isspace()]
        for cut in (*word_ends, *places):
            if ahead[: len(before := self._encode(text[start:cut]))] == before:
                return start, cut
        return start, places[0]

    def encode(self, part: TextRecord) -> list[int]:
        """The ids of the record's text so far, but for an end that is held for the next part."""
        text = self._held + part.text
        start, cut = self._find_cut(text) if part.continues else (len(text), len(text))
        before, ids = self._encode(self._context), self._encode(self._context + text[:cut])
        self._context, self._held = text[start:cut], text[cut:]
        return ids[len(before) :] if ids[: len(before)] == before else self._encode(text[:cut])


def decode_in_stretches(ids: np.ndarray, tokenizer: Tokenizer) -> Iterator[str]:
    """The text of one record, in fragments. Ids outside the vocabulary are passed over."""

    def decode(start: int, end: int) -> str:
        stretch = ids[start:end]
        return tokenizer.decode(stretch[stretch < tokenizer.vocab_size].tolist())

    context = start = 0
    while start < len(ids):
        # A stretch that ends among the bytes of one character decodes to U+FFFD there.
        first, decoded = min(start + _STRETCH_TOKENS, len(ids)), {}
        for end in range(first, min(first + _MAX_SHIFT, len(ids)) + 1):
            decoded[end] = decode(context, end)
            if not decoded[end].endswith("\ufffd"):
                break
        else:
            end = min(decoded, key=lambda end: decoded[end].count("\ufffd"))
        yield decoded[end][len(decode(context, start)) if start else 0 :]
        context, start = start, end
