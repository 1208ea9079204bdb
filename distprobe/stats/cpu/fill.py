"""The vector loops that bring a tensor's elements into a block, as the words of floats."""

from collections.abc import Callable

from distprobe.stats.cpu.plan import (
    AS_IS,
    BFLOAT16,
    FLOAT16,
    IN_BLOCK,
    INT16,
    INT32,
    ITEMSIZE,
    SIGNED,
    TABLE,
    UNSIGNED,
)
from distprobe.stats.cpu.simd import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Code,
    Value,
    emitted,
    float_format,
)
from distprobe.stats.hashes import LANES

_AHEAD = 128  # bytes, which later bundles will need


@emitted(inline=True)
def number(code: Code, keys: Value, sources: Value, *arguments: Value) -> None:
    """From `slot` on, note the number and the address of each of a run's groups."""
    slot, index, count, address, itemsize = arguments
    with code.loop(((index & (LANES - 1)) + count + LANES - 1) >> 4, 8) as at:
        groups = code.constant(I64, list(range(8)), 8) + at
        keys.store(slot + at, groups + (index >> 4))
        sources.store(slot + at, groups * (itemsize * LANES) + address)


@emitted(inline=True)
def fetch(code: Code, block: Value, *arguments: Value) -> None:
    """Copy a run into the groups from place `start` on, after `lead` places of padding.

    The tensor's memory stops at `end`.
    """
    start, lead, count, address, stride, end, setup = arguments
    itemsize, padding = setup.load(ITEMSIZE), code.constant(block.pointee, 0, LANES)
    block.store(start, padding)
    place = start + lead
    for element in (I8, I16, I32) if block.pointee == I32 else (I32, I64):
        size, source = element.width // 8, address.pointer(element)
        with code.when(itemsize.equals(size)):
            done = count.like(0)
            if size > 1:
                # Whole vectors may run past the run, though not past the tensor's memory.
                whole = (count + LANES - 1).min((end - address) >> size.bit_length() - 1) & -LANES
                done = stride.equals(1).choose(whole, 0)
                with code.loop(done, LANES) as at:
                    block.store(place + at, source.load(at, LANES).zext(block.pointee))
            with code.loop(count - done) as at:
                word = source.load((done + at) * stride)
                if size == 1:
                    word = setup.load(word.zext(I64) + TABLE).trunc(I32)
                block.store(place + done + at, word.zext(block.pointee))
    block.store(place + count, padding)


def _transposed(rows: list[Value]) -> list[Value]:
    half = LANES // 2
    zipped = [lane + side for lane in range(LANES) for side in (0, LANES)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.pick(lanes, b) for a, b in pairs for lanes in (zipped[:LANES], zipped[LANES:])]
    return rows


@emitted()
def fetch_bundle(code: Code, block: Value, places: Value, *arguments: Value) -> None:
    """Copy 16 runs of narrow floats that start at consecutive addresses, each to its place."""
    length, address, stride, itemsize = arguments
    if block.pointee != I32:
        return
    padding = code.constant(I32, 0, LANES)
    with code.loop(length.like(LANES)) as run:
        block.store(places.load(run) & -LANES, padding)
        block.store(places.load(run) + length, padding)
    for element in (I16, I32):
        with code.when(itemsize.equals(element.width // 8)), code.loop(length, LANES) as done:
            # From the end, so that the zeros after a run never replace the next run's values.
            first, rows = (length - 1 & -LANES) - done, []
            for column in (first + lane for lane in range(LANES)):
                source = address + column.min(length - 1) * stride * itemsize
                (source + _AHEAD).prefetch()
                words = source.pointer(element).load(0, LANES).zext(I32)
                rows.append((column < length).choose(words, 0))
            for number, words in enumerate(_transposed(rows)):
                block.store(places.load(number) + first, words)


def _from_float16(words: Value) -> Value:
    # By integer steps: not every CPU converts halves, and those that do alter NaNs.
    size = words & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).choose(size.like(224 << 23), 112 << 23)
    tiny = (size.sitofp(F32) * 2.0**-24).view(I32)
    return (size < 0x400).choose(tiny, normal) | (words ^ size) << 16


def readers(code: Code) -> dict[int, Callable[[Value], Value] | None]:
    """For each dtype that can be read in place, what gives the words of the group at an address.

    They may alter a NaN.
    """

    def halves(address: Value) -> Value:
        return address.pointer(I16).load(0, LANES)

    def float16(address: Value) -> Value:
        if code.has("f16c") or code.has("fp-armv8"):
            return halves(address).view(F16).fpext(F32).view(I32)
        return _from_float16(halves(address).zext(I32))

    return {
        IN_BLOCK: None,
        AS_IS: lambda address: address.pointer(I32).load(0, LANES),
        BFLOAT16: lambda address: halves(address).zext(I32) << 16,
        FLOAT16: float16,
    }


_NARROW = {
    BFLOAT16: lambda words: words << 16,
    FLOAT16: _from_float16,
    INT16: lambda words: ((words ^ 0x8000) - 0x8000).sitofp(F32).view(I32),
    UNSIGNED: lambda words: words.sitofp(F32).view(I32),
}
_WIDE = {
    INT32: lambda words: (words ^ 2**31) - 2**31,  # only as far as int64, which is what is hashed
    SIGNED: lambda words: words.sitofp(F64).view(I64),
    UNSIGNED: lambda words: words.uitofp(F64).view(I64),
}


@emitted()
def widen(code: Code, block: Value, size: Value, how: Value) -> None:
    for case, convert in (_NARROW if block.pointee == I32 else _WIDE).items():
        with code.when(how.equals(case)), code.loop(size, LANES) as at:
            block.store(at, convert(block.load(at, LANES)))


@emitted()
def unscale(code: Code, block: Value, size: Value, inverse: Value) -> None:
    form = float_format(block)
    factor = inverse.fptrunc(form.real)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        kept = ((words & form.magnitude) - 1).above(form.infinity - 1)  # zeros and NaNs
        block.store(at, kept.choose(words, (words.view(form.real) * factor).view(form.word)))
