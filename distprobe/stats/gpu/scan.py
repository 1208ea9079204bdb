"""The loops that read a part of a tensor into each thread's sums."""

# Triton reads annotations as part of a kernel, so only its own are written, and tuples grow freely.
# mypy: allow-untyped-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from distprobe.stats import hashes
from distprobe.stats.gpu import histogram, tiles
from distprobe.stats.gpu.tiles import INDEX, ROWS, STEP, TILE

MIX_32, SIGN_BIT = tl.constexpr(hashes.MIX_32), tl.constexpr(hashes.SIGN_BIT)
INFINITY = tl.constexpr(float("inf"))
ONE = tl.constexpr(0x3FF00000)  # the high word of 1.0


@triton.jit
def empty(KIND: tl.constexpr, SLOTS: tl.constexpr):
    """A thread's sums: its counts, extremes, moments, fingerprint, sketch and histogram."""
    count, zero = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float64)
    low = tl.full((TILE,), INFINITY, tl.float64 if KIND == "wide" else tl.float32)
    least = tl.full((TILE,), 0xFFFFFFFF, tl.uint32)
    return (
        (count, count, count, count),  # finite, NaN, non-zero and negative
        (low, -low, least),  # and twice the least non-zero magnitude's bits, less one
        (zero, zero, zero, zero - INFINITY),  # sum, sum of magnitudes, squares and their centre
        (tl.zeros((TILE,), tl.uint64), tl.zeros((TILE,), tl.uint32)),  # the second counts 2**32s
        (zero,) * SLOTS,
        histogram.empty(),
    )


@triton.jit
def _sketched(slots, sketch, x, key_low, key_high, BUCKETS: tl.constexpr):
    """Add a row to the sketch: to each thread's slots, or in memory if there is only one slot."""
    thread = tl.arange(0, TILE).to(tl.uint32)
    lane = thread & 15
    if BUCKETS & (BUCKETS - 1) == 0 and BUCKETS > 1:
        first = key_high // (2**32 // BUCKETS)
    else:
        first = tl.umulhi(key_high, tl.full((TILE,), BUCKETS, tl.uint32))
    flip = (key_low << ((15 - lane) + (16 - SIGN_BIT))) & 0x80000000
    if x.dtype == tl.float64:
        term = tl.where(flip != 0, -x, x)
    else:
        term = (x.to(tl.uint32, bitcast=True) ^ flip).to(tl.float32, bitcast=True)
    if len(slots) == 1:
        bucket = sketch + (first + lane) % BUCKETS
        tl.atomic_add(bucket, term.to(tl.float64), mask=x != 0, sem="relaxed")
    else:
        # A thread owns the buckets that equal its lane modulo 16. It fetches the one element of the
        # group that falls into one of them, and each bit of the slot's number sends that one way
        # and an exact zero the other.
        last = first + (15 - lane)
        source = (((last & 15) ^ 15) | (thread & 16)).to(tl.int32)
        terms = (tl.gather(term, source, 0).to(tl.float64),)
        for bit in tl.static_range(4, 12):
            if len(terms) < len(slots):
                high_word = (last & (1 << bit)) * (ONE >> bit)
                chosen = (high_word.to(tl.uint64) << 32).to(tl.float64, bitcast=True)
                other, low, high = 1 - chosen, (), ()
                for at in tl.static_range(len(terms)):
                    low += (terms[at] * other,)
                    high += (terms[at] * chosen,)
                terms = low + high
        added = ()
        for at in tl.static_range(len(slots)):
            added += (slots[at] + terms[at],)
        slots = added
    return slots


@triton.jit
def _add(
    sums,
    rows,
    values,
    keys,
    held,
    sketch,
    KIND: tl.constexpr,
    BUCKETS: tl.constexpr,
    HISTOGRAM: tl.constexpr,
):
    """Add some rows. Where `held` is None, every element is taken to be held and finite."""
    counts, extremes, moments, terms, slots, exponents = sums
    finites, nans, nonzero, negative = counts
    low, high, least = extremes
    total, magnitude, squares, centre = moments
    terms_low, terms_high = terms
    words = ()
    for at in tl.static_range(len(rows)):
        x, key_low, key_high = values[at], keys[0][at], keys[1][at]
        if KIND == "wide":
            mixed = tiles.mix64(rows[at].to(tl.int64).to(tl.uint64, bitcast=True))
        else:
            word = x.to(tl.uint32, bitcast=True)
            word = (word ^ (word >> 16)) * MIX_32
            mixed = (word ^ (word >> 15)).to(tl.uint64)
        if held is None:
            low, high = tl.minimum(low, x), tl.maximum(high, x)
            exact = x.to(tl.float64)
            apart = exact - centre
        else:
            if KIND == "byte":  # In one format, a zero byte is not 0.0.
                mixed = tl.where(held[at], mixed, 0)
            finite = held[at] & (tl.abs(x) < INFINITY)
            finites += tl.where(finite, 1.0, 0.0)
            nans += tl.where(x != x, 1.0, 0.0)
            low = tl.where(finite, tl.minimum(low, x), low)
            high = tl.where(finite, tl.maximum(high, x), high)
            x = tl.where(finite, x, 0.0)
            exact = x.to(tl.float64)
            apart = tl.where(finite, exact - centre, 0.0)
        terms_low += mixed * key_low.to(tl.uint64)
        terms_high += mixed.to(tl.uint32) * key_high
        nonzero += tl.where(x != 0, 1.0, 0.0)
        negative += tl.where(x < 0, 1.0, 0.0)
        total += exact
        magnitude += tl.abs(exact)
        squares += apart * apart
        if HISTOGRAM and KIND != "wide":
            bits = x.to(tl.uint32, bitcast=True)
            least = tl.minimum(least, bits * 2 - 1)
            words += (histogram.word(bits >> 23),)
        if BUCKETS > 0:
            slots = _sketched(slots, sketch, x, key_low, key_high, BUCKETS)
    if len(words) > 0:
        exponents = histogram.add(exponents, words)
    counts, terms = (finites, nans, nonzero, negative), (terms_low, terms_high)
    return counts, (low, high, least), (total, magnitude, squares, centre), terms, slots, exponents


@triton.jit
def _centred(sums, centre):
    counts, extremes, moments, terms, slots, exponents = sums
    return counts, extremes, (moments[0], moments[1], moments[2], centre), terms, slots, exponents


@triton.jit
def dense(
    sums,
    source,
    box,
    start,
    stop,
    inverse,
    byte_table,
    KIND: tl.constexpr,
    BUCKETS: tl.constexpr,
    HISTOGRAM: tl.constexpr,
):
    """Read whole, contiguous tiles. The sums are worthless if a value was not finite."""
    # Squares are taken about one of the values, so that a large mean cannot swamp the spread.
    first = tl.load(source + start.to(tl.int64) * 16 + tl.arange(0, TILE))
    sums = _centred(sums, tiles.decode((first,), inverse, byte_table, KIND)[0].to(tl.float64))
    group = (tl.load(box + INDEX) >> 4) + tl.arange(0, TILE)
    at = start
    while at < stop:
        rows = tiles.load_dense(source, at)
        keys = tiles.shared_keys(tiles.keys_of(group + at), 0, ROWS)
        values = tiles.decode(rows, inverse, byte_table, KIND)
        sums = _add(sums, rows, values, keys, None, None, KIND, BUCKETS, HISTOGRAM)
        at += TILE
    counts, extremes, moments, terms, slots, exponents = sums
    counts = counts[0] + ((stop - start) // 2).to(tl.float32), counts[1], counts[2], counts[3]
    return counts, extremes, moments, terms, slots, exponents


@triton.jit
def careful(
    sums,
    source,
    box,
    start,
    stop,
    inverse,
    byte_table,
    sketch,
    KIND: tl.constexpr,
    BUCKETS: tl.constexpr,
    HISTOGRAM: tl.constexpr,
):
    """Read tiles with any strides, gaps and values. Also returns the number of elements."""
    at, numel = start, tl.zeros((TILE,), tl.int32)
    while at < stop:
        group, place, present, count = tiles.locate(box, at, stop)
        numel += count
        by_group = tiles.keys_of(group)
        row = 0 * at
        while (row < ROWS) & (at + 2 * row < stop):
            rows, held = tiles.load(source, box, place, present, row)
            values = tiles.decode(rows, inverse, byte_table, KIND)
            if tl.min(sums[0][0].to(tl.int32)) == 0:  # A thread has no finite value, so no centre.
                centre = sums[2][3]
                for i in tl.static_range(STEP):
                    usable = held[i] & (tl.abs(values[i]) < INFINITY) & (centre == -INFINITY)
                    centre = tl.where(usable, values[i].to(tl.float64), centre)
                sums = _centred(sums, centre)
            keys = tiles.shared_keys(by_group, row, STEP)
            sums = _add(sums, rows, values, keys, held, sketch, KIND, BUCKETS, HISTOGRAM)
            row += STEP
        at += TILE
    return sums, tl.sum(numel)


@triton.jit
def count_above(
    above,
    edges,
    source,
    box,
    start,
    stop,
    inverse,
    byte_table,
    KIND: tl.constexpr,
    N_BOUNDS: tl.constexpr,
):
    """Count the values above each bound. A part is read once for each 32 bounds."""
    thread = tl.arange(0, TILE)
    first = 0 * start
    while first < N_BOUNDS:
        found = tl.zeros((TILE,), tl.int32)
        at = start
        while at < stop:
            place, present = tiles.locate(box, at, stop)[1:3]
            row = 0 * at
            while (row < ROWS) & (at + 2 * row < stop):
                rows, held = tiles.load(source, box, place, present, row)
                values = tiles.decode(rows, inverse, byte_table, KIND)
                bound = first
                while bound < tl.minimum(first + TILE, N_BOUNDS):
                    edge = tl.load(edges + bound).to(tl.float64, bitcast=True).to(values[0].dtype)
                    count = tl.zeros((TILE,), tl.int32)
                    for i in tl.static_range(STEP):
                        count += (held[i] & (values[i] > edge)).to(tl.int32)
                    found += tl.where(first + thread == bound, tl.sum(count), 0)
                    bound += 1
                row += STEP
            at += TILE
        tl.atomic_add(above + first + thread, found.to(tl.float64), mask=found > 0, sem="relaxed")
        first += TILE
