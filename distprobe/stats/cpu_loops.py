"""The vector loops of the CPU kernel, each over one block of words in the first-level cache.

A block is made of groups: the 16 places that share a key. Places that the tensor does not hold
are +0.0, which adds nothing to a hash or a sum. Words are the bits of float32 values, or of
float64 ones for wide dtypes, and are compared as integers, which set_flush_denormal cannot affect.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import float64, int64

from distprobe.stats import hashes
from distprobe.stats.cpu_plan import (
    BFLOAT16,
    FLOAT16,
    INT16,
    INT32,
    ITEMSIZE,
    SIGNED,
    TABLE,
    UNSIGNED,
)
from distprobe.stats.hashes import LANES
from distprobe.stats.simd import F32, F64, I8, I16, I32, I64, Code, Value, Variable, emitted

TREE_DEPTH = 4
TREE = LANES << TREE_DEPTH  # words that `count_exponents` takes at a time
GROUPS = 240  # in a block: whole trees, and few enough to count in a byte


class Format(NamedTuple):
    word: ir.IntType
    real: ir.Type
    fraction: int
    infinity: int
    magnitude: int
    sign: int


def _format(block: Value) -> Format:
    if block.pointee == I32:
        return Format(I32, F32, 23, 0xFF << 23, 2**31 - 1, -(2**31))
    return Format(I64, F64, 52, 0x7FF << 52, 2**63 - 1, -(2**63))


def _mix64(z: Value) -> Value:
    z = (z ^ z >> 30) * hashes.signed(hashes.MIX_1)
    z = (z ^ z >> 27) * hashes.signed(hashes.MIX_2)
    return z ^ z >> 31


def _exact(words: Value) -> Value:
    """Words as float64, with float32 subnormals built from their bits."""
    if words.element == I64:
        return words.view(F64)
    tiny = (words & 0x7FFFFF).cast("sitofp", F64) * 2.0**-149
    tiny = (words < 0).choose(tiny * -1.0, tiny)
    return (words & 0x7F800000).equals(0).choose(tiny, words.view(F32).cast("fpext", F64))


def _total(counter: Variable) -> Value:
    return counter.value.fold().cast("zext", I64)


@emitted(float64, inline=True)
def value_of(code: Code, block: Value, word: Value) -> tuple[Value]:
    return (_exact(word.cast("trunc", block.pointee)),)


@emitted(inline=True)
def number(code: Code, keys: Value, upcoming: Value, *arguments: Value) -> None:
    """From `slot` on, note each of a run's groups, and an address to prefetch during its turn."""
    slot, index, count, ahead, itemsize = arguments
    with code.loop(((index & (LANES - 1)) + count + LANES - 1) >> 4, 8) as at:
        groups = code.constant(I64, list(range(8)), 8) + at
        keys.store(slot + at, groups + (index >> 4))
        upcoming.store(slot + at, groups * (itemsize * LANES) + ahead)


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
                    block.store(place + at, source.load(at, LANES).cast("zext", block.pointee))
            with code.loop(count - done) as at:
                word = source.load((done + at) * stride)
                if size == 1:
                    word = setup.load(word.cast("zext", I64) + TABLE).cast("trunc", I32)
                block.store(place + done + at, word.cast("zext", block.pointee))
    block.store(place + count, padding)


def _from_float16(words: Value) -> Value:
    # By integer steps: not every CPU converts halves, and those that do alter NaNs.
    size = words & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).choose(size.like(224 << 23), 112 << 23)
    tiny = (size.cast("sitofp", F32) * 2.0**-24).view(I32)
    return (size < 0x400).choose(tiny, normal) | (words ^ size) << 16


_NARROW = {
    BFLOAT16: lambda words: words << 16,
    FLOAT16: _from_float16,
    INT16: lambda words: ((words ^ 0x8000) - 0x8000).cast("sitofp", F32).view(I32),
    UNSIGNED: lambda words: words.cast("sitofp", F32).view(I32),
}
_WIDE = {
    INT32: lambda words: (words ^ 2**31) - 2**31,  # only as far as int64, which is what is hashed
    SIGNED: lambda words: words.cast("sitofp", F64).view(I64),
    UNSIGNED: lambda words: words.cast("uitofp", F64).view(I64),
}


@emitted()
def widen(code: Code, block: Value, size: Value, how: Value) -> None:
    for case, convert in (_NARROW if block.pointee == I32 else _WIDE).items():
        with code.when(how.equals(case)), code.loop(size, LANES) as at:
            block.store(at, convert(block.load(at, LANES)))


@emitted()
def unscale(code: Code, block: Value, size: Value, inverse: Value) -> None:
    form = _format(block)
    factor = inverse.cast("fptrunc", form.real)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        kept = ((words & form.magnitude) - 1).above(form.infinity - 1)  # zeros and NaNs
        block.store(at, kept.choose(words, (words.view(form.real) * factor).view(form.word)))


@emitted(int64)
def fingerprint(
    code: Code, block: Value, size: Value, keys: Value, upcoming: Value
) -> tuple[Value]:
    """Turn the group numbers in `keys` into keys, and sum the block's terms."""
    with code.loop(size >> 4, 8) as at:
        keys.store(at, _mix64((keys.load(at, 8) + 1) * hashes.signed(hashes.GOLDEN)) | 1)
    total = code.variable(I64, 0, LANES)
    with code.loop(size, LANES) as at:
        upcoming.load(at >> 5).prefetch()  # half of the next block; `sums` asks for the rest
        words = block.load(at, LANES)
        if block.pointee == I32:
            words = (words ^ words >> 16) * hashes.MIX_32
            words = (words ^ words >> 15).cast("zext", I64)
        else:
            words = _mix64(words)
        total.value += words * keys.load(at >> 4)
    return ((total.value * [hashes.signed(weight) for weight in hashes.LANE_WEIGHTS]).fold(),)


@emitted(int64)
def count_above(code: Code, block: Value, size: Value, edge: Value) -> tuple[Value]:
    """`edge` is a float's magnitude bits, negated if it is negative."""
    form = _format(block)
    above = code.variable(form.word, 0, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        rank = (words < 0).choose(words.like(form.sign) - words, words)
        above.count((rank > edge.cast("trunc", form.word)) & (rank <= form.infinity))
    return (_total(above),)


@emitted(int64, int64, int64, int64)
def scan(code: Code, block: Value, size: Value) -> tuple[Value, ...]:
    """The numbers of zeros and of negative values, and the greatest magnitude of each sign or 0."""
    form = _format(block)
    zeros, negatives, high = (code.variable(form.word, 0, LANES) for _ in range(3))
    low = code.variable(form.word, form.sign, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        high.value, low.value = words.max(high.value), words.unsigned_max(low.value)
        zeros.count((words & form.magnitude).equals(0))
        negatives.count(words.above(form.sign))
    extremes = high.value.fold(Value.max), low.value.fold(Value.unsigned_max) & form.magnitude
    return _total(zeros), _total(negatives), *(word.cast("zext", I64) for word in extremes)


@emitted(float64)
def least_magnitude(code: Code, block: Value, size: Value) -> tuple[Value]:
    """Of the values that are not zero."""
    form = _format(block)
    least = code.variable(form.word, -1, LANES)
    with code.loop(size, LANES) as at:
        least.value = ((block.load(at, LANES) & form.magnitude) - 1).unsigned_min(least.value)
    return (_exact(least.value.fold(Value.unsigned_min) + 1),)


@emitted(int64, int64)
def drop_non_finite(code: Code, block: Value, size: Value) -> tuple[Value, Value]:
    """Count NaNs and infinities, and turn them into padding."""
    form = _format(block)
    nans, infinities = code.variable(form.word, 0, LANES), code.variable(form.word, 0, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        magnitude = words & form.magnitude
        nans.count(magnitude > form.infinity)
        infinities.count(magnitude.equals(form.infinity))
        block.store(at, (magnitude < form.infinity).choose(words, 0))
    return _total(nans), _total(infinities)


@emitted(float64, float64, float64)
def sums(code: Code, block: Value, size: Value, *arguments: Value) -> tuple[Value, ...]:
    """The sums of values, magnitudes and squares. Adds each group to the row of its first bucket.

    Rows keep every store aligned with the next load from it, which a rotated sketch would not.
    """
    keys, upcoming, rows, buckets, shrink, tiny = arguments
    total, magnitude, squares = (code.variable(F64, 0.0, LANES // 2) for _ in range(3))
    to_sign = code.constant(I64, [63 - hashes.SIGN_BIT - lane for lane in range(LANES)], LANES)

    def add_block(exact: bool) -> None:
        with code.loop(size, LANES) as at:
            upcoming.load((size + at) >> 5).prefetch()
            words = block.load(at, LANES)
            if block.pointee == I64:
                x = words.view(F64) * shrink
            else:
                x = _exact(words) if exact else words.view(F32).cast("fpext", F64)
            left, right = x.halves()
            total.value += left + right
            magnitude.value += Value.__add__(*(x.view(I64) & 2**63 - 1).view(F64).halves())
            squares.value += left * left + right * right
            with code.when(buckets > 0):
                key = keys.load(at >> 4)
                row = ((key >> 32) * buckets >> 32) * LANES
                flipped = x.view(I64) ^ key.spread(LANES) << to_sign & -(2**63)
                rows.store(row, rows.load(row, LANES) + flipped.view(F64))

    if block.pointee == I64:
        add_block(exact=True)
    else:
        with code.either(tiny) as (yes, no):
            with yes:
                add_block(exact=True)
            with no:
                add_block(exact=False)
    return total.value.fold(), magnitude.value.fold(), squares.value.fold()


@emitted(float64)
def spread(code: Code, block: Value, size: Value, shrink: Value, mean: Value) -> tuple[Value]:
    """The sum of squared distances from `mean`, of a block whose only zeros are padding."""
    squares = code.variable(F64, 0.0, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        apart = _exact(words) * shrink - mean
        squares.value += words.equals(0).choose(apart.like(0.0), apart * apart)
    return (squares.value.fold(),)


@emitted()
def count_exponents(code: Code, block: Value, size: Value, top: Value, counts: Value) -> None:
    """Set `counts[d]` to the number of words with exponent field `top - d`, for each bit of a word.

    Each word becomes a single bit, and a tree of carry-save adders counts all the bit positions
    at once. That is several times faster than adding to a bin for each element.
    """
    form = _format(block)
    width, ceiling = form.word.width, (((top + 1) << form.fraction) - 1).cast("trunc", form.word)
    places = [code.variable(form.word, 0, LANES) for _ in range(TREE_DEPTH)]  # ones, twos, ...
    tallies = [code.variable(form.word, 0, LANES) for _ in range(8)]  # a byte for each position

    def carry(at: Value, level: int) -> Value:
        if level < 0:
            magnitude = block.load(at, LANES) & form.magnitude
            down = (magnitude.like(ceiling) - magnitude) >> form.fraction
            return down.like(width).above(down).choose(down.like(1) << down, 0)
        a, b, c = carry(at, level - 1), carry(at + (LANES << level), level - 1), places[level].value
        places[level].value = a ^ b ^ c
        return a & b | (a ^ b) & c

    def tally(bits: Value, times: int) -> None:
        for bit, counter in enumerate(tallies):
            counter.value = counter.value * times + (bits >> bit & (2**width - 1) // 255)

    with code.loop((size.like(0) - size) & (TREE - 1), LANES) as at:
        block.store(size + at, code.constant(form.word, 0, LANES))
    with code.loop(size, TREE) as at:
        tally(carry(at, TREE_DEPTH - 1), 1)
    for place in reversed(places):
        tally(place.value, 2)
    for bit, counter in enumerate(tallies):
        for odd in (0, 8):
            pairs = (counter.value >> odd & (2**width - 1) // 257).fold()
            for pair in range(0, width, 16):
                counts.store(pair + odd + bit, (pairs >> pair & 0xFFFF).cast("zext", I64))


@emitted()
def add_rows(code: Code, rows: Value, buckets: Value) -> None:
    """Add lane `l` of row `r` to place `r + l` of the zeros that follow the rows."""
    with code.loop(buckets) as row:
        place = buckets * LANES + row
        rows.store(place, rows.load(place, LANES) + rows.load(row * LANES, LANES))


@emitted()
def count_subnormals(code: Code, block: Value, size: Value, bins: Value) -> None:
    form = _format(block)
    with code.loop(size) as at:
        magnitude = block.load(at) & form.magnitude
        with code.when((magnitude > 0) & (magnitude < 1 << form.fraction)):
            highest_bit = (magnitude.cast("sitofp", F64).view(I64) >> 52) - 1023
            bins.store(highest_bit, bins.load(highest_bit) + 1.0)
