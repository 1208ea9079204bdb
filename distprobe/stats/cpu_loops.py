"""The vector loops that reduce one block of words in the first-level cache.

A block is made of groups: the 16 places that share a key. Places that the tensor does not hold
are +0.0, which adds nothing to a hash or a sum. Words are the bits of float32 values, or of
float64 ones for wide dtypes, and are compared as integers, which set_flush_denormal cannot affect.
"""

from numba import float64, int64

from distprobe.stats import hashes
from distprobe.stats.hashes import LANES
from distprobe.stats.simd import F32, F64, I32, I64, Code, Value, Variable, emitted, float_format

TREE_DEPTH = 4
TREE = LANES << TREE_DEPTH  # words that `count_exponents` takes at a time
GROUPS = 240  # in a block: whole trees, and few enough to count in a byte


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


@emitted(int64)
def fingerprint(
    code: Code, block: Value, size: Value, keys: Value, upcoming: Value
) -> tuple[Value]:
    """Turn the group numbers in `keys` into keys, and sum the block's terms."""
    with code.loop(size >> 4, 8) as at:
        keys.store(at, _mix64((keys.load(at, 8) + 1) * hashes.signed(hashes.GOLDEN)) | 1)
    # Most CPUs cannot multiply 64-bit lanes, so a narrow word meets each half of its key apart.
    even, odd = (code.variable(I64, 0, LANES // 2) for _ in range(2))
    rest = code.variable(block.pointee, 0, LANES)
    with code.loop(size, LANES) as at:
        upcoming.load(at >> 5).prefetch()  # half of the next block; `sums` asks for the rest
        words, key = block.load(at, LANES), keys.load(at >> 4)
        if block.pointee == I64:
            rest.value += _mix64(words) * key
        else:
            words = (words ^ words >> 16) * hashes.MIX_32
            words ^= words >> 15
            pairs, low = words.paired(), key.spread(LANES // 2) & 0xFFFFFFFF
            even.value += (pairs & 0xFFFFFFFF) * low
            odd.value += (pairs >> 32) * low
            rest.value += words * (key >> 32).cast("trunc", I32)
    weights = [hashes.signed(weight) for weight in hashes.LANE_WEIGHTS]
    rests = rest.value.cast("zext", I64) << 64 - block.pointee.width
    return (
        (rests * weights).fold() + (even.value * weights[::2] + odd.value * weights[1::2]).fold(),
    )


@emitted(int64)
def count_above(code: Code, block: Value, size: Value, edge: Value) -> tuple[Value]:
    """`edge` is a float's magnitude bits, negated if it is negative."""
    form = float_format(block)
    above = code.variable(form.word, 0, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        rank = (words < 0).choose(words.like(form.sign) - words, words)
        above.count((rank > edge.cast("trunc", form.word)) & (rank <= form.infinity))
    return (_total(above),)


@emitted(int64, int64, int64, int64)
def scan(code: Code, block: Value, size: Value) -> tuple[Value, ...]:
    """The numbers of zeros and of negative values, and the greatest magnitude of each sign or 0."""
    form = float_format(block)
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
    form = float_format(block)
    least = code.variable(form.word, -1, LANES)
    with code.loop(size, LANES) as at:
        least.value = ((block.load(at, LANES) & form.magnitude) - 1).unsigned_min(least.value)
    return (_exact(least.value.fold(Value.unsigned_min) + 1),)


@emitted(int64, int64)
def drop_non_finite(code: Code, block: Value, size: Value) -> tuple[Value, Value]:
    """Count NaNs and infinities, and turn them into padding."""
    form = float_format(block)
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
    form = float_format(block)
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
    form = float_format(block)
    with code.loop(size) as at:
        magnitude = block.load(at) & form.magnitude
        with code.when((magnitude > 0) & (magnitude < 1 << form.fraction)):
            highest_bit = (magnitude.cast("sitofp", F64).view(I64) >> 52) - 1023
            bins.store(highest_bit, bins.load(highest_bit) + 1.0)
