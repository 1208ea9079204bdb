"""The CPU kernel: walks a tensor's boxes a block at a time, and keeps the record.

Numba compiles all of this. Arguments typed `Pointer` are raw pointers, indexed with no checks.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import float64, int32, int64
from numba.extending import register_jitable

from distprobe.stats import cpu_fill, cpu_plan, record
from distprobe.stats import cpu_loops as loops
from distprobe.stats.cpu_loops import GROUPS
from distprobe.stats.cpu_plan import BOUNDS, BOXES, BUCKETS, HISTOGRAM, ITEMSIZE, N_AXES, N_BOUNDS
from distprobe.stats.hashes import LANES
from distprobe.stats.record import ABS_SUM, FIXED, INF, M2, MAX, MIN, NAN, NEG, SUM, UNIT, ZERO
from distprobe.stats.simd import on_stack, pointer_to

Pointer = Any
SIGNATURE = "void(int64, int64[::1], int64[::1], float64, int64, int64, float64[::1], float64[::1])"
BLOCK = GROUPS * LANES
BLOCK_ROOM, GROUP_ROOM = BLOCK + LANES, GROUPS + 8  # the loops write whole vectors

step = register_jitable(error_model="numpy", no_cfunc_wrapper=True)


@step
def _seek(plan: Pointer, position: int) -> tuple[int, int, int, int, int]:
    """Of the element at a position: its box, offset and index, what is left of its run, and how
    many runs follow that one along the next axis."""
    box, length = BOXES, 3 + 3 * plan[N_AXES]
    while position >= plan[box]:
        position -= plan[box]
        box += length
    offset, index, run, runs = plan[box + 1], plan[box + 2], 0, 0
    for axis in range(box + 3, box + length, 3):
        position, along = divmod(position, plan[axis])
        offset += along * plan[axis + 1]
        index += along * plan[axis + 2]
        if axis == box + 3:
            run = plan[axis] - along
        elif axis == box + 6:
            runs = plan[axis] - along - 1
    return box, offset, index, run, runs


@step
def _fill(
    block: Pointer,
    keys: Pointer,
    upcoming: Pointer,
    address: int,
    plan: Pointer,
    setup: Pointer,
    position: int,
    end: int,
) -> tuple[int, int]:
    """Fill the block from `position` on. Returns its size, and how many elements it holds."""
    itemsize, memory_end = setup[ITEMSIZE], address + plan[cpu_plan.REACH] * setup[ITEMSIZE]
    groups = held = 0
    while position + held < end and groups < GROUPS:
        box, offset, index, run, runs = _seek(plan, position + held)
        length, stride = plan[box + 3], plan[box + 4]
        run_stride, run_step = plan[box + 7], plan[box + 8]
        # How far on in memory the next block's elements lie.
        ahead = (BLOCK // length + 1) * run_stride if length < BLOCK else BLOCK * stride
        while runs >= 0 and position + held < end and groups < GROUPS:
            lead = index & (LANES - 1)
            count = min(run, min(end - position - held, (GROUPS - groups) * LANES - lead))
            source = address + offset * itemsize
            cpu_fill.number(
                keys, upcoming, groups, index, count, source + ahead * itemsize, itemsize
            )
            cpu_fill.fetch(block, groups * LANES, lead, count, source, stride, memory_end, setup)
            groups += (lead + count + LANES - 1) >> 4
            held += count
            offset += run_stride - (length - run) * stride
            index += run_step - (length - run)
            run, runs = length, runs - 1
    return groups * LANES, held


@step
def _add_extremes(
    out: Pointer, block: Pointer, size: int, held: int, infinity: int
) -> tuple[int, int, int]:
    """Counts and extremes. Returns the finite count, the non-zero count and the largest word."""
    while True:
        zeros, negatives, high, low = loops.scan(block, size)
        if max(high, low) < infinity:
            break
        nans, infinities = loops.drop_non_finite(block, size)
        out[NAN] += nans
        out[INF] += infinities
        held -= nans + infinities
    nonzero = size - zeros
    out[ZERO] += held - nonzero
    out[NEG] += negatives
    if held:
        most, least = loops.value_of(block, high)[0], -loops.value_of(block, low)[0]
        if held == nonzero and negatives == 0:
            least = loops.least_magnitude(block, size)[0]
        if held == negatives:
            most = -loops.least_magnitude(block, size)[0]
        out[MIN], out[MAX] = min(out[MIN], least), max(out[MAX], most)
    return held, nonzero, max(high, low)


@step
def _grow_unit(out: Pointer, rows: Pointer, buckets: int, exponent: int) -> float:
    """Keep the unit at the largest exponent seen. Returns its inverse."""
    unit = max(min(exponent, record.UNIT_LIMIT), int64(out[UNIT]))
    if unit > out[UNIT]:
        factor = math.ldexp(1.0, int64(out[UNIT]) - unit)
        out[UNIT] = unit
        out[SUM] *= factor
        out[ABS_SUM] *= factor
        out[M2] *= factor * factor
        for at in range(buckets * LANES):
            rows[at] *= factor
    return math.ldexp(1.0, -unit)


@step
def _add_histogram(
    bins: Pointer, block: Pointer, size: int, nonzero: int, top: int, fraction: int, window: int
) -> None:
    counts = on_stack(int64, 64)
    while nonzero and top > 0:
        loops.count_exponents(block, size, top, counts)
        for down in range(min(top, window)):
            bins[fraction - 1 + top - down] += counts[down]
            nonzero -= counts[down]
        top -= window
    if nonzero:
        loops.count_subnormals(block, size, bins)


def kernel(wide: bool) -> Callable[..., None]:
    """The function to compile, for narrow or for wide dtypes."""
    word, bits, fraction, bias = (int64, 64, 52, 1023) if wide else (int32, 32, 23, 127)
    infinity = (2 * bias + 1) << fraction

    def reduce(
        address: int,
        plans: Any,
        setups: Any,
        inverse: float,
        begin: int,
        end: int,
        outs: Any,
        scratch: Any,
    ) -> None:
        """Reduce elements `begin` to `end` of the plan into a record that starts as zeros."""
        plan, setup = pointer_to(int64, plans.ctypes.data), pointer_to(int64, setups.ctypes.data)
        buckets, sketch_at = setup[BUCKETS], FIXED + setup[N_BOUNDS]
        out = pointer_to(float64, outs.ctypes.data)
        bins = pointer_to(float64, int64(outs.ctypes.data) + 8 * (sketch_at + buckets))
        rows = pointer_to(float64, (int64(scratch.ctypes.data) + 63) & -64)
        block = on_stack(word, BLOCK_ROOM)
        keys, upcoming = on_stack(int64, GROUP_ROOM), on_stack(int64, GROUP_ROOM)
        for at in range(buckets * (LANES + 1) + LANES):
            rows[at] = 0.0
        out[record.NUMEL], out[MIN], out[MAX] = end - begin, math.inf, -math.inf
        out[UNIT] = -record.UNIT_LIMIT if wide else 0
        fingerprint = seen = 0
        while begin < end:
            size, held = _fill(block, keys, upcoming, address, plan, setup, begin, end)
            begin += held

            # Wide integers are hashed as integers, unless they are scaled.
            how = setup[cpu_plan.WIDEN]
            if wide and how == cpu_plan.INT32:
                cpu_fill.widen(block, size, how)
                how = cpu_plan.SIGNED
            if not wide or inverse != 1.0:
                cpu_fill.widen(block, size, how)
                how = cpu_plan.AS_IS
            if inverse != 1.0:
                cpu_fill.unscale(block, size, inverse)
            fingerprint += loops.fingerprint(block, size, keys, upcoming)[0]
            if wide:
                cpu_fill.widen(block, size, how)

            for at in range(setup[N_BOUNDS]):
                edge = setup[BOUNDS + at]
                padding = size - held if edge < 0 else 0
                out[FIXED + at] += loops.count_above(block, size, edge)[0] - padding
            finite, nonzero, largest = _add_extremes(out, block, size, held, infinity)
            if finite == 0:
                continue
            top = largest >> fraction
            shrink = _grow_unit(out, rows, buckets, top - bias) if wide else 1.0
            tiny = largest > 0 and top < 64  # where subnormals are more than rounding error
            total, magnitude, squares = loops.sums(
                block, size, keys, upcoming, rows, buckets, shrink, tiny
            )
            mean = total / finite
            m2 = squares - total * mean
            if m2 < squares * 1e-5:  # too much has cancelled; a block with a zero cannot get here
                m2 = loops.spread(block, size, shrink, mean)[0]
            apart = mean - out[SUM] / seen if seen else 0.0
            out[M2] += m2 + apart * apart * seen * finite / (seen + finite)
            out[SUM] += total
            out[ABS_SUM] += magnitude
            seen += finite
            if setup[HISTOGRAM]:
                _add_histogram(bins, block, size, nonzero, top, fraction, bits)

        loops.add_rows(rows, buckets)
        for at in range(buckets + LANES - 1 if buckets else 0):
            out[sketch_at + (at if at < buckets else at % buckets)] += rows[buckets * LANES + at]
        out[record.PRINT_LOW] = fingerprint & 0xFFFFFFFF
        out[record.PRINT_HIGH] = fingerprint >> 32 & 0xFFFFFFFF

    return reduce
