"""The Triton kernels: one reduces parts of many tensors, and one joins each tensor's parts."""

# Triton reads annotations as part of a kernel, so only its own are written.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from distprobe.stats import accumulator, hashes
from distprobe.stats.gpu import plan as gpu_plan

# Triton sees only the globals that are wrapped like this.
LANES, SIGN_BIT = tl.constexpr(hashes.LANES), tl.constexpr(hashes.SIGN_BIT)
GOLDEN, MIX_32 = tl.constexpr(hashes.GOLDEN), tl.constexpr(hashes.MIX_32)
MIX_1, MIX_2 = tl.constexpr(hashes.MIX_1), tl.constexpr(hashes.MIX_2)
NUMEL, NAN, INF, ZERO, NEG, PRINT_LOW, PRINT_HIGH, MIN, MAX, UNIT, SUM, ABS_SUM, M2, FIXED = map(
    tl.constexpr, range(accumulator.FIXED + 1)
)
LOWEST = tl.constexpr(accumulator.NARROW_LOWEST)
ADDRESS, INVERSE, FIRST_PART, OFFSET, INDEX, GROUPS, PER_PART, PER_RUN, AXES = map(
    tl.constexpr, range(gpu_plan.AXES + 1)
)
FIELDS, MAX_AXES = tl.constexpr(gpu_plan.FIELDS), tl.constexpr(gpu_plan.MAX_AXES)
TILE = tl.constexpr(gpu_plan.TILE)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _mix64(z):
    z = (z ^ (z >> 30)) * MIX_1
    z = (z ^ (z >> 27)) * MIX_2
    return z ^ (z >> 31)


@triton.jit
def _exponent(x):
    if x.dtype == tl.float32:
        exponent = ((x.to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127
    else:
        exponent = ((x.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF) - 1023
    return exponent


@triton.jit
def _load(source, box, at, stop, ALIGNED: tl.constexpr):
    """A tile of a box's groups: the elements, which of them are held, and the groups' numbers."""
    slot, lane = at + tl.arange(0, TILE), tl.arange(0, LANES)[None, :]
    if ALIGNED:
        group = (tl.load(box + INDEX) >> 4) + slot
        offset = slot.to(tl.int64)[:, None] * LANES + lane
        held = tl.broadcast_to((slot < stop)[:, None], (TILE, LANES))
    else:
        per_run = tl.load(box + PER_RUN).to(tl.int32)
        rest, within = slot // per_run, (slot % per_run).to(tl.int64)
        start = tl.zeros((TILE,), tl.int64)
        index = start + tl.load(box + INDEX)
        for axis in tl.static_range(1, MAX_AXES):
            size = tl.load(box + AXES + 3 * axis).to(tl.int32)
            along = (rest % size).to(tl.int64)
            rest = rest // size
            start += along * tl.load(box + AXES + 3 * axis + 1)
            index += along * tl.load(box + AXES + 3 * axis + 2)
        group = (index >> 4) + within
        place = (group * LANES - index)[:, None] + lane
        offset = start[:, None] + place * tl.load(box + AXES + 1)
        held = (slot < stop)[:, None] & (place >= 0) & (place < tl.load(box + AXES))
    return tl.load(source + offset, mask=held, other=0), held, group


@triton.jit
def _decode(raw, inverse, byte_table, KIND: tl.constexpr):
    """Values as floats, and the mixed words that the fingerprint sums."""
    if KIND == "wide":
        x = raw.to(tl.float64)
        mixed = _mix64(raw.to(tl.int64).to(tl.uint64, bitcast=True))
    else:
        if KIND == "float32":
            bits = raw
        elif KIND == "bfloat16":
            bits = raw.to(tl.uint32) << 16
        elif KIND == "float16":
            half = raw.to(tl.uint32)
            nan = ((half & 0x8000) << 16) | 0x7F800000 | ((half & 0x3FF) << 13)
            bits = raw.to(tl.float16, bitcast=True).to(tl.float32).to(tl.uint32, bitcast=True)
            bits = tl.where((half & 0x7FFF) > 0x7C00, nan, bits)
        elif KIND == "byte":
            bits = tl.load(byte_table + raw.to(tl.int32)).to(tl.uint32)
        else:
            bits = raw.to(tl.float32).to(tl.uint32, bitcast=True)
        if inverse != 1.0:
            size = bits & 0x7FFFFFFF
            scaled = (bits.to(tl.float32, bitcast=True) * inverse).to(tl.uint32, bitcast=True)
            bits = tl.where((size == 0) | (size > 0x7F800000), bits, scaled)
        x = bits.to(tl.float32, bitcast=True)
        word = (bits ^ (bits >> 16)) * MIX_32
        mixed = (word ^ (word >> 15)).to(tl.uint64)
    return x, mixed


@triton.jit(do_not_specialize=["boxes_at", "owners_at"])
def reduce_parts(
    table,
    parts,
    boxes_at,
    owners_at,
    KIND: tl.constexpr,
    ELEMENT: tl.constexpr,
    ALIGNED: tl.constexpr,
    N_BOUNDS: tl.constexpr,
    BUCKETS: tl.constexpr,
    HISTOGRAM: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Each program reduces a range of one box's groups into its own zeroed accumulator."""
    part = tl.program_id(0)
    out = parts + part.to(tl.int64) * WIDTH
    bins = out + (FIXED + N_BOUNDS + BUCKETS)
    box = table + boxes_at + tl.load(table + owners_at + part) * FIELDS
    per_part = tl.load(box + PER_PART)
    first = (part - tl.load(box + FIRST_PART)) * per_part
    stop = tl.minimum(first + per_part, tl.load(box + GROUPS)).to(tl.int32)
    start = first.to(tl.int32)
    source = (tl.load(box + ADDRESS) + tl.load(box + OFFSET)).to(tl.pointer_type(ELEMENT))
    if ALIGNED:
        source = tl.multiple_of(source, 16)
    scale = tl.load(box + INVERSE)
    inverse = tl.load(scale.to(tl.pointer_type(tl.float32)), mask=scale != 0, other=1.0)
    lane = tl.arange(0, LANES).to(tl.uint32)[None, :]
    byte_table = table + N_BOUNDS

    # Squares are taken about one of the values, so that a large mean cannot swamp the spread.
    raw, held, group = _load(source, box, start, stop, ALIGNED)
    x, mixed = _decode(raw, inverse, byte_table, KIND)
    centre = tl.max(tl.where(held & (tl.abs(x) < INFINITY), x, -INFINITY))
    centre = tl.where(centre > -INFINITY, centre, 0.0).to(tl.float64)

    low = tl.full((TILE, LANES), INFINITY, x.dtype)
    high = -low
    # Two counts to a word, to spare registers: held and finite, then non-zero and negative.
    present, signs = tl.zeros((TILE, LANES), tl.int32), tl.zeros((TILE, LANES), tl.int32)
    total = tl.zeros((TILE, LANES), tl.float64)
    magnitude, squares = total, total
    terms = tl.zeros((TILE, LANES), tl.uint64)
    counts = tl.zeros((256,), tl.int32)
    at = start
    while at < stop:
        x, mixed = _decode(raw, inverse, byte_table, KIND)
        if KIND == "byte":  # in one format, a zero byte is not 0.0
            mixed = tl.where(held, mixed, 0)
        key = _mix64((group + 1).to(tl.uint64, bitcast=True) * GOLDEN)[:, None]
        terms += mixed * (key | 1)
        for bound in range(N_BOUNDS):
            edge = tl.load(table + bound).to(tl.float64, bitcast=True).to(x.dtype)
            above = tl.sum((held & (x > edge)).to(tl.int32))
            tl.atomic_add(out + FIXED + bound, above.to(tl.float64), sem="relaxed")
        finite = held & (tl.abs(x) < INFINITY)
        present += tl.where(finite, 0x10001, held.to(tl.int32))
        at += TILE
        raw, held, group = _load(source, box, at, stop, ALIGNED)  # arrives during what follows
        low = tl.minimum(low, tl.where(finite, x, INFINITY))
        high = tl.maximum(high, tl.where(finite, x, -INFINITY))
        x = tl.where(finite, x, 0.0)
        signs += tl.where(x < 0, 0x10001, (x > 0).to(tl.int32))
        exact = x.to(tl.float64)
        total += exact
        magnitude += tl.abs(exact)
        apart = tl.where(finite, exact - centre, 0.0)
        squares += apart * apart
        if BUCKETS > 0:
            bucket = ((((key >> 32) * BUCKETS) >> 32).to(tl.uint32) + lane) % BUCKETS
            term = tl.where(((key.to(tl.uint32) >> (lane + SIGN_BIT)) & 1) != 0, -exact, exact)
            tl.atomic_add(out + FIXED + N_BOUNDS + bucket.to(tl.int32), term, sem="relaxed")
        if HISTOGRAM:
            field = tl.maximum(_exponent(x) + 127, 0)
            counts += tl.histogram(tl.reshape(field, (TILE * LANES,)), 256)

    numel, finites = tl.sum(present & 0xFFFF), tl.sum(present >> 16)
    nonzero, nans = tl.sum(signs & 0xFFFF), tl.zeros((), tl.int32)
    unexplained = numel - finites
    if HISTOGRAM:
        fields = tl.arange(0, 256)
        normal = (fields > 0) & (fields < 255)
        tl.store(bins + (fields - 127 - LOWEST), counts.to(tl.float64), mask=normal)
        unexplained += nonzero - tl.sum(tl.where(normal, counts, 0))
    # NaNs and subnormals are rare, so only a part that may have some is read again for them.
    at = tl.where(unexplained > 0, start, stop)
    while at < stop:
        raw, held, group = _load(source, box, at, stop, ALIGNED)
        x, mixed = _decode(raw, inverse, byte_table, KIND)
        nans += tl.sum((x != x).to(tl.int32))
        if HISTOGRAM:
            exponent = _exponent(x.to(tl.float64))
            subnormal = held & (exponent >= LOWEST) & (exponent < -126)
            one = tl.full((TILE, LANES), 1.0, tl.float64)
            tl.atomic_add(bins + (exponent - LOWEST), one, mask=subnormal, sem="relaxed")
        at += TILE

    fingerprint = tl.sum(terms * (_mix64((lane + 1).to(tl.uint64)) | 1))
    whole, count = tl.sum(total), finites.to(tl.float64)
    shifted = whole - count * centre
    tl.store(out + NUMEL, numel.to(tl.float64))
    tl.store(out + NAN, nans.to(tl.float64))
    tl.store(out + INF, (numel - finites - nans).to(tl.float64))
    tl.store(out + ZERO, (finites - nonzero).to(tl.float64))
    tl.store(out + NEG, tl.sum(signs >> 16).to(tl.float64))
    tl.store(out + PRINT_LOW, fingerprint.to(tl.uint32).to(tl.float64))
    tl.store(out + PRINT_HIGH, (fingerprint >> 32).to(tl.float64))
    tl.store(out + MIN, tl.min(low).to(tl.float64))
    tl.store(out + MAX, tl.max(high).to(tl.float64))
    tl.store(out + SUM, whole)
    tl.store(out + ABS_SUM, tl.sum(magnitude))
    tl.store(out + M2, tl.sum(squares) - shifted * shifted / tl.maximum(count, 1.0))


@triton.jit
def _finite_and_sum(row, live):
    numel = tl.load(row + NUMEL, mask=live, other=0.0)
    lost = tl.load(row + NAN, mask=live, other=0.0) + tl.load(row + INF, mask=live, other=0.0)
    return numel - lost, tl.load(row + SUM, mask=live, other=0.0)


@triton.jit(do_not_specialize=["starts_at"])
def join_parts(table, parts, accumulators, starts_at, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """`accumulator.merge`, for one tensor and some of the columns in each program."""
    piece = tl.program_id(0).to(tl.int64)
    first, stop = tl.load(table + starts_at + piece), tl.load(table + starts_at + piece + 1)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((TILE, COLUMNS), tl.float64)
    count = tl.zeros((TILE,), tl.float64)
    total, between, low, high = count, count, count + INFINITY, count - INFINITY
    at = first
    while at < stop:
        part = at + tl.arange(0, TILE)
        row, live = parts + part * WIDTH, part < stop
        inside = live[:, None] & (column < WIDTH)[None, :]
        sums += tl.load(row[:, None] + column[None, :], mask=inside, other=0.0)
        low = tl.minimum(low, tl.load(row + MIN, mask=live, other=INFINITY))
        high = tl.maximum(high, tl.load(row + MAX, mask=live, other=-INFINITY))
        finites, whole = _finite_and_sum(row, live)
        count += finites
        total += whole
        at += TILE
    mean = tl.sum(total) / tl.maximum(tl.sum(count), 1.0)
    at = first
    while at < stop:
        part = at + tl.arange(0, TILE)
        finites, whole = _finite_and_sum(parts + part * WIDTH, part < stop)
        apart = whole / tl.maximum(finites, 1.0) - mean
        between += finites * apart * apart
        at += TILE
    joined = tl.sum(sums, 0)
    joined = tl.where(column == M2, joined + tl.sum(between), joined)
    joined = tl.where(column == MIN, tl.min(low), tl.where(column == MAX, tl.max(high), joined))
    tl.store(accumulators + piece * WIDTH + column, joined, mask=column < WIDTH)
