"""The vector loops that reduce one block of words in the first-level cache."""

from collections.abc import Callable

from numba import float64, int64

from distprobe.stats.cpu import fill as cpu_fill
from distprobe.stats.cpu.simd import F32, F64, I64, Code, Value, emitted, float_format
from distprobe.stats.cpu.tallies import Extremes, Fingerprint, Sums, exact
from distprobe.stats.hashes import LANES

TREE_DEPTH = 4
TREE = LANES << TREE_DEPTH  # words that `count_exponents` takes at a time
GROUPS = 240  # in a block: whole trees, and few enough to count in a byte


@emitted(float64, inline=True)
def value_of(code: Code, block: Value, word: Value) -> tuple[Value]:
    return (exact(word.trunc(block.pointee)),)


@emitted(int64, int64, int64, int64, int64, float64, float64, float64)
def sweep(code: Code, block: Value, size: Value, *arguments: Value) -> tuple[Value, ...]:
    """`fingerprint`, `scan` and `sums` together, for narrow values that are finite and not tiny.

    Unless `how` is IN_BLOCK, it fills the block as it goes, from each group's address in `sources`.
    """
    keys, sources, ahead, how, rows, buckets = arguments
    hashed, extremes = Fingerprint(code, block, size, keys), Extremes(code, block)
    summed = Sums(code, keys, rows, buckets)
    tallies: list[Callable[[Value, Value], None]] = [
        hashed.add,
        lambda words, _: extremes.add(words),
        lambda words, group: summed.add(words.view(F32).fpext(F64), group),
    ]
    # With narrower vectors, the three together would not fit in the registers.
    n_fused = 3 if code.has("avx512f") else 1
    for case, read in cpu_fill.readers(code).items():
        with code.when(how.equals(case)), code.loop(size >> 4) as group:
            source = sources.load(group)
            (source + ahead).prefetch()
            if read is None:
                words = block.load(group * LANES, LANES)
            else:
                block.store(group * LANES, words := read(source))
            for add in tallies[:n_fused]:
                add(words, group)
    for add in tallies[n_fused:]:
        with code.loop(size >> 4) as group:
            add(block.load(group * LANES, LANES), group)
    return *hashed.results(), *extremes.results(), *summed.results()


@emitted(int64)
def fingerprint(code: Code, block: Value, size: Value, *arguments: Value) -> tuple[Value]:
    keys, sources, ahead = arguments
    hashed = Fingerprint(code, block, size, keys)
    with code.loop(size >> 4) as group:
        for line in range(block.pointee.width // 32):
            (sources.load(group) + ahead + 64 * line).prefetch()
        hashed.add(block.load(group * LANES, LANES), group)
    return hashed.results()


@emitted(int64)
def count_above(code: Code, block: Value, size: Value, edge: Value) -> tuple[Value]:
    """`edge` is a float's magnitude bits, negated if it is negative."""
    form = float_format(block)
    above = code.counter(form.word, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        rank = (words < 0).choose(words.like(form.sign) - words, words)
        above.count((rank > edge.trunc(form.word)) & (rank <= form.infinity))
    return (above.total(),)


@emitted(int64, int64, int64, int64)
def scan(code: Code, block: Value, size: Value) -> tuple[Value, ...]:
    extremes = Extremes(code, block)
    with code.loop(size, LANES) as at:
        extremes.add(block.load(at, LANES))
    return extremes.results()


@emitted(float64)
def least_magnitude(code: Code, block: Value, size: Value) -> tuple[Value]:
    """Of the values that are not zero."""
    form = float_format(block)
    least = code.variable(form.word, -1, LANES)
    with code.loop(size, LANES) as at:
        least.value = ((block.load(at, LANES) & form.magnitude) - 1).unsigned_min(least.value)
    return (exact(least.value.fold(Value.unsigned_min) + 1),)


@emitted(int64, int64)
def drop_non_finite(code: Code, block: Value, size: Value) -> tuple[Value, Value]:
    """Count NaNs and infinities, and turn them into padding."""
    form = float_format(block)
    nans, infinities = code.counter(form.word, LANES), code.counter(form.word, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        magnitude = words & form.magnitude
        nans.count(magnitude > form.infinity)
        infinities.count(magnitude.equals(form.infinity))
        block.store(at, (magnitude < form.infinity).choose(words, 0))
    return nans.total(), infinities.total()


@emitted(float64, float64, float64)
def sums(code: Code, block: Value, size: Value, *arguments: Value) -> tuple[Value, ...]:
    keys, rows, buckets, shrink, tiny = arguments
    summed = Sums(code, keys, rows, buckets)

    def add_block(convert: Callable[[Value], Value]) -> None:
        with code.loop(size >> 4) as group:
            summed.add(convert(block.load(group * LANES, LANES)), group)

    if block.pointee == I64:
        add_block(lambda words: words.view(F64) * shrink)
    else:
        with code.either(tiny) as (yes, no):
            with yes:
                add_block(exact)
            with no:
                add_block(lambda words: words.view(F32).fpext(F64))
    return summed.results()


@emitted(float64)
def spread(code: Code, block: Value, size: Value, shrink: Value, mean: Value) -> tuple[Value]:
    """The sum of squared distances from `mean`, of a block whose only zeros are padding."""
    squares = code.variable(F64, 0.0, LANES)
    with code.loop(size, LANES) as at:
        words = block.load(at, LANES)
        apart = exact(words) * shrink - mean
        squares.value += words.equals(0).choose(apart.like(0.0), apart * apart)
    return (squares.value.fold(),)


@emitted()
def count_exponents(code: Code, block: Value, size: Value, top: Value, counts: Value) -> None:
    """Set `counts[d]` to the number of words with exponent field `top - d`, for each bit of a word.

    Each word becomes a single bit, and a tree of carry-save adders counts all the bit positions
    at once. That is several times faster than adding to a bin for each element.
    """
    form = float_format(block)
    width, ceiling = form.word.width, (((top + 1) << form.fraction) - 1).trunc(form.word)
    places = [code.variable(form.word, 0, LANES) for _ in range(TREE_DEPTH)]  # ones, twos, ...
    tallies = [code.variable(form.word, 0, LANES) for _ in range(8)]  # a byte for each position

    def carry(at: Value, level: int) -> Value:
        if level < 0:
            magnitude = block.load(at, LANES) & form.magnitude
            return ((magnitude.like(ceiling) - magnitude) >> form.fraction).bit()
        a, b = carry(at, level - 1), carry(at + (LANES << level), level - 1)
        places[level].value, carried = places[level].value.add_bits(a, b)
        return carried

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
                counts.store(pair + odd + bit, (pairs >> pair & 0xFFFF).zext(I64))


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
            highest_bit = (magnitude.sitofp(F64).view(I64) >> 52) - 1023
            bins.store(highest_bit, bins.load(highest_bit) + 1.0)
