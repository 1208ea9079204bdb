"""Counts exponents in registers, 32 of them at a time, with no atomics.

An element becomes a word with one bit set: its exponent modulo 32. Words are added bit by bit, as a
carry-save adder does it. Each thread keeps the low four bits of its 32 counts in four words, and
the rest, in sixteens, in eight words of four bytes.
"""

# Triton reads annotations as part of a kernel, so only its own are written, and tuples grow freely.
# mypy: allow-untyped-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from distprobe.stats import accumulator
from distprobe.stats.gpu import tiles
from distprobe.stats.gpu.tiles import ROWS, STEP, TILE

LOWEST = tl.constexpr(accumulator.NARROW_LOWEST)
NONE = tl.constexpr(-1023)  # the exponent of a float64 zero


@triton.jit
def empty():
    zero = tl.zeros((TILE,), tl.uint32)
    return (zero,) * 12


@triton.jit
def word(field):
    """The word of an exponent field. Written as a rotation, it takes one instruction."""
    one = tl.full((TILE,), 1, tl.uint32)
    return (one << (field & 31)) | (one >> ((0 - field) & 31))


@triton.jit
def add(counts, words):
    """Add up to 16 words. Their number is a power of two."""
    added = ()
    for level in tl.static_range(4):
        plane, carries = counts[level], ()
        if len(words) == 1:
            carries, plane = (plane & words[0],), plane ^ words[0]
        for at in tl.static_range(len(words) // 2):
            differ = words[2 * at] ^ words[2 * at + 1]
            carries += ((words[2 * at] & words[2 * at + 1]) | (plane & differ),)
            plane ^= differ
        added += (plane,)
        words = carries
    for shift in tl.static_range(8):
        added += (counts[4 + shift] + ((words[0] >> shift) & 0x01010101),)
    return added


@triton.jit
def totals(counts):
    """The warp's 32 counts, that of bit t in thread t."""
    thread = tl.arange(0, TILE)
    found = tl.zeros((TILE,), tl.uint32)
    for shift in tl.static_range(8):
        low = tl.zeros((TILE,), tl.uint32)
        for level in tl.static_range(4):
            low += ((counts[level] >> shift) & 0x01010101) << level
        for odd in tl.static_range(2):
            # Two counts to a word, so that a sum over the warp cannot overflow.
            ones = tl.sum((low >> 8 * odd) & 0x00FF00FF)
            sixteens = tl.sum((counts[4 + shift] >> 8 * odd) & 0x00FF00FF)
            mine = ((ones >> (thread & 16)) & 0xFFFF) + 16 * ((sixteens >> (thread & 16)) & 0xFFFF)
            found = tl.where((thread & 15) == shift + 8 * odd, mine.to(tl.uint32), found)
    return found.to(tl.int32)


@triton.jit
def publish(bins, found, top):
    """Add the counts of the 32 exponents from `top` down, which float32's field has numbered."""
    exponent = top - ((top + 127 - tl.arange(0, TILE)) & 31)
    tl.atomic_add(bins + (exponent - LOWEST), found.to(tl.float64), mask=found > 0, sem="relaxed")


@triton.jit
def exponent_of(x):
    return ((x.to(tl.float64).to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF) - 1023


@triton.jit
def count_windows(bins, top, source, box, start, stop, inverse, byte_table, KIND: tl.constexpr):
    """For a part with subnormals or a wide range: read it once for each 32 exponents in use."""
    while top > NONE:
        counts, below = empty(), tl.full((TILE,), NONE, tl.int32)
        at = start
        while at < stop:
            place, present = tiles.locate(box, at, stop)[1:3]
            row = 0 * at
            while (row < ROWS) & (at + 2 * row < stop):
                rows, held = tiles.load(source, box, place, present, row)
                values, words = tiles.decode(rows, inverse, byte_table, KIND), ()
                for i in tl.static_range(STEP):
                    exponent = tl.where(held[i], exponent_of(values[i]), NONE)
                    inside = (top - exponent).to(tl.uint32) < 32
                    words += (inside.to(tl.uint32) << ((exponent + 127) & 31).to(tl.uint32),)
                    below = tl.where(exponent <= top - 32, tl.maximum(below, exponent), below)
                counts = add(counts, words)
                row += STEP
            at += TILE
        publish(bins, totals(counts), top)
        top = tl.max(below)
