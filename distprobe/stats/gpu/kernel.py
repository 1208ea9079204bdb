"""The Triton kernel, which reduces many tensors in one launch.

Each program reads one part of a tensor. It adds its counts and its sketch to the tensor's
accumulator, and stores its moments. The program that finishes a tensor last joins those in a fixed
order, so that equal tensors get equal moments.
"""

# Triton reads annotations as part of a kernel, so only its own are written, and tuples grow freely.
# mypy: allow-untyped-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from distprobe.stats import accumulator
from distprobe.stats.gpu import histogram, plan, scan, tiles
from distprobe.stats.gpu.scan import INFINITY
from distprobe.stats.gpu.tiles import TILE

# Triton sees only the globals that are wrapped like this.
NUMEL, NAN, INF, ZERO, NEG, PRINT_LOW, PRINT_HIGH, MIN, MAX, UNIT, SUM, ABS_SUM, M2, FIXED = map(
    tl.constexpr, range(accumulator.FIXED + 1)
)
TENSOR, FIRST_PART, OFFSET, N_PARTS, _, GROUPS, PER_PART, DENSE = map(
    tl.constexpr, range(plan.DENSE + 1)
)
FIELDS, MOMENTS = tl.constexpr(plan.FIELDS), tl.constexpr(plan.MOMENTS)
SEARCHED, JOINED = tl.constexpr(256), tl.constexpr(64)  # boxes and parts at a time


@triton.jit
def _pointer(address, ELEMENT: tl.constexpr):
    # Triton's interpreter gives a low address 32 bits, whatever its annotation says.
    return address.to(tl.int64).to(tl.pointer_type(ELEMENT))


@triton.jit
def _box_of(table, n_boxes, part):
    """The number of the box that holds this part."""
    passed, at = tl.zeros((SEARCHED,), tl.int32), 0 * n_boxes
    while at < n_boxes:
        box = at + tl.arange(0, SEARCHED)
        passed += (tl.load(table + box, mask=box < n_boxes, other=2**62) <= part).to(tl.int32)
        at += SEARCHED
    return tl.sum(passed) - 1


@triton.jit
def _inverse(scale, host_inverse):
    """1 / scale as GradScaler rounds it, from the float32 at that address, if there is one."""
    held = tl.load(_pointer(scale, tl.float32), mask=scale != 0, other=1.0)
    return tl.where(scale != 0, (1.0 / held.to(tl.float64)).to(tl.float32), host_inverse)


@triton.jit
def _pooled(count, total, m2):
    """The count, sum and squared spread of all values, from those of their parts."""
    n, whole = tl.sum(count), tl.sum(total)
    apart = total / tl.maximum(count, 1.0) - whole / tl.maximum(n, 1.0)
    return n, whole, tl.sum(m2 + count * apart * apart)


@triton.jit
def _join(out, moments, n_parts):
    count = tl.zeros((JOINED,), tl.float64)
    total, magnitude, m2, low, high = count, count, count, count + INFINITY, count - INFINITY
    at = 0 * n_parts
    while at < n_parts:
        part = at + tl.arange(0, JOINED)
        row, live = moments + part * MOMENTS, part < n_parts
        more = tl.load(row, mask=live, other=0.0, volatile=True)
        whole = tl.load(row + 1, mask=live, other=0.0, volatile=True)
        m2 += tl.load(row + 2, mask=live, other=0.0, volatile=True)
        magnitude += tl.load(row + 3, mask=live, other=0.0, volatile=True)
        low = tl.minimum(low, tl.load(row + 4, mask=live, other=INFINITY, volatile=True))
        high = tl.maximum(high, tl.load(row + 5, mask=live, other=-INFINITY, volatile=True))
        apart = whole / tl.maximum(more, 1.0) - total / tl.maximum(count, 1.0)
        m2 += apart * apart * (count * more / tl.maximum(count + more, 1.0))
        count, total = count + more, total + whole
        at += JOINED
    _, whole_sum, spread = _pooled(count, total, m2)
    tl.store(out + MIN, tl.min(low))
    tl.store(out + MAX, tl.max(high))
    tl.store(out + UNIT, 0.0)
    tl.store(out + SUM, whole_sum)
    tl.store(out + ABS_SUM, tl.sum(magnitude))
    tl.store(out + M2, spread)


@triton.jit
def _publish(out, sketch, moments, sums, numel, BUCKETS: tl.constexpr):
    counts, extremes, own, terms, slots, _ = sums
    total, magnitude, squares, centre = own
    thread = tl.arange(0, TILE)
    lane = thread & 15
    mixed = terms[0] + (terms[1].to(tl.uint64) << 32)
    fingerprint = tl.sum(mixed * (tiles.mix64((lane + 1).to(tl.uint64)) | 1))
    finites, nans = tl.sum(counts[0]), tl.sum(counts[1])
    fields = numel, nans, numel - finites - nans, finites - tl.sum(counts[2]), tl.sum(counts[3])
    fields += (fingerprint.to(tl.uint32), fingerprint >> 32)
    added = tl.zeros((TILE,), tl.float64)
    for field in tl.static_range(len(fields)):
        added = tl.where(thread == NUMEL + field, fields[field].to(tl.float64), added)
    tl.atomic_add(out + thread, added, mask=added != 0, sem="relaxed")
    for slot in tl.static_range(len(slots) if len(slots) > 1 else 0):
        both = slots[slot] + tl.gather(slots[slot], thread ^ 16, 0)
        bucket = sketch + (16 * slot + lane) % BUCKETS
        tl.atomic_add(bucket, both, mask=(thread < 16) & (both != 0), sem="relaxed")

    count = counts[0].to(tl.float64)
    shifted = total - count * tl.where(count > 0, centre, 0.0)
    n, whole, m2 = _pooled(count, total, squares - shifted * shifted / tl.maximum(count, 1.0))
    stored = n, whole, m2, tl.sum(magnitude), tl.min(extremes[0]), tl.max(extremes[1])
    for field in tl.static_range(MOMENTS):
        tl.store(moments + field, stored[field].to(tl.float64))


@triton.jit(do_not_specialize=["table", "accumulators", "moments", "first", "scale", "n_boxes"])
def reduce_parts(
    table: tl.int64,
    accumulators: tl.int64,
    moments: tl.int64,
    first: tl.int64,
    scale: tl.int64,
    n_boxes: tl.int32,
    host_inverse: tl.float32,
    KIND: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALED: tl.constexpr,
    N_BOUNDS: tl.constexpr,
    BUCKETS: tl.constexpr,
    SLOTS: tl.constexpr,
    HISTOGRAM: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The first five arguments are addresses. The accumulators must start as zeros."""
    part = tl.program_id(0)
    firsts = _pointer(table, tl.int64)
    number = _box_of(firsts, n_boxes, part)
    box = firsts + n_boxes + number * FIELDS
    edges = firsts + n_boxes * (1 + FIELDS)
    by_byte = edges + N_BOUNDS
    per_part = tl.load(box + PER_PART).to(tl.int32)
    start = (part - tl.load(firsts + number).to(tl.int32)) * per_part
    stop = tl.minimum(start + per_part, tl.load(box + GROUPS).to(tl.int32))
    source = _pointer(first.to(tl.int64) + tl.load(box + OFFSET), ELEMENT)
    out = _pointer(accumulators, tl.float64) + tl.load(box + TENSOR) * WIDTH
    sketch = out + (FIXED + N_BOUNDS)
    stored = _pointer(moments, tl.float64)
    inverse = _inverse(scale, host_inverse) if SCALED else None

    sums = scan.empty(KIND, SLOTS)
    done, numel = start >= stop, (stop - start) * 16
    # A sketch too long for the registers is added to as it is read, which cannot be taken back.
    if KIND != "wide" and (SLOTS > 1 or BUCKETS == 0):
        if tl.load(box + DENSE) != 0:
            sums = scan.dense(
                sums, source, box, start, stop, inverse, by_byte, KIND, BUCKETS, HISTOGRAM
            )
            done = tl.sum(sums[2][1]) < INFINITY
    if not done:
        sums = scan.empty(KIND, SLOTS)
        sums, numel = scan.careful(
            sums, source, box, start, stop, inverse, by_byte, sketch, KIND, BUCKETS, HISTOGRAM
        )
    _publish(out, sketch, stored + part * MOMENTS, sums, numel, BUCKETS)

    if HISTOGRAM:
        nonzero = tl.sum(sums[0][2]).to(tl.int32)
        top = histogram.exponent_of(tl.max(tl.maximum(-sums[1][0], sums[1][1])))
        bottom = ((tl.min(sums[1][2]) + 1) >> 24).to(tl.int32) - 127
        if nonzero > 0:
            bins = sketch + BUCKETS
            if (bottom > -127) & (top - bottom < 32):
                # Zeros and the elements that were left out have all been counted in bit 0.
                found = histogram.totals(sums[5])
                found -= tl.where(tl.arange(0, TILE) == 0, tl.sum(found) - nonzero, 0)
                histogram.publish(bins, found, top)
            else:
                histogram.count_windows(bins, top, source, box, start, stop, inverse, by_byte, KIND)
    if N_BOUNDS > 0:
        above = out + FIXED
        scan.count_above(above, edges, source, box, start, stop, inverse, by_byte, KIND, N_BOUNDS)

    tl.debug_barrier()
    n_parts = tl.load(box + N_PARTS).to(tl.int32)
    # Until the join, the accumulator's unit counts the parts that have finished.
    if tl.atomic_add(out + UNIT, 1.0, sem="acq_rel") == n_parts - 1:
        _join(out, stored + tl.load(box + FIRST_PART) * MOMENTS, n_parts)
