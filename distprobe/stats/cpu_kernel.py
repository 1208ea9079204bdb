"""The CPU kernel: walks a tensor's boxes a block at a time, and keeps the record."""

import math
from collections.abc import Callable

import numpy as np
from numba import float64, int32, int64, uint8, uint16

from distprobe.stats import cpu_loops as loops
from distprobe.stats import cpu_plan, record
from distprobe.stats.cpu_plan import BOUNDS, BOXES, BUCKETS, HISTOGRAM, ITEMSIZE, N_AXES, N_BOUNDS
from distprobe.stats.hashes import LANES
from distprobe.stats.record import ABS_SUM, FIXED, INF, M2, MAX, MIN, NAN, NEG, NUMEL, SUM, ZERO
from distprobe.stats.simd import on_stack, pointer_to

GROUPS = 256
BLOCK = GROUPS * LANES
BLOCK_ROOM, KEY_ROOM = BLOCK + 64, GROUPS + 8  # the loops write whole vectors

SIGNATURE = "void(int64, int64[::1], int64[::1], float64, int64, int64, float64[::1], float64[::1])"


def kernel(wide: bool) -> Callable[..., None]:
    """The function for Numba to compile. It is one function because that compiles fastest."""
    word, exponent = (int64, uint16) if wide else (int32, uint8)
    fraction, bias = (52, 1023) if wide else (23, 127)
    infinity, magnitude_mask = (2 * bias + 1) << fraction, 2 ** (63 if wide else 31) - 1

    def reduce(address, plan, setup, inverse, begin, end, out, rows_memory):  # type: ignore[no-untyped-def]
        """Reduce elements `begin` to `end` of the plan into `out`, which starts as zeros."""
        table = pointer_to(int64, int64(setup.ctypes.data) + 8 * cpu_plan.TABLE)
        block, keys = on_stack(word, BLOCK_ROOM), on_stack(int64, KEY_ROOM)
        exponents = on_stack(exponent, BLOCK_ROOM)
        rows = pointer_to(float64, (int64(rows_memory.ctypes.data) + 63) & -64)
        itemsize, how, buckets = setup[ITEMSIZE], setup[cpu_plan.WIDEN], setup[BUCKETS]
        sketch_at = FIXED + setup[N_BOUNDS]
        bins_at = sketch_at + buckets
        normal_at = bins_at + fraction - 1  # plus the exponent field
        for at in range(buckets * (LANES + 1) + LANES):
            rows[at] = 0.0
        memory_end = address + plan[cpu_plan.REACH] * itemsize
        out[NUMEL], out[MIN], out[MAX] = end - begin, np.inf, -np.inf
        unit, shrink = (-record.UNIT_LIMIT, 2.0**record.UNIT_LIMIT) if wide else (0, 1.0)
        fingerprint = seen = 0
        box, position, left = BOXES, begin, end - begin
        source = index = run = stride = 0

        while left > 0:
            groups = held = 0
            while left > 0 and groups < GROUPS:
                if run == 0:
                    while position >= plan[box]:
                        position -= plan[box]
                        box += 3 + 3 * plan[N_AXES]
                    offset, index, rest = plan[box + 1], plan[box + 2], position
                    for axis in range(box + 3, box + 3 + 3 * plan[N_AXES], 3):
                        rest, along = divmod(rest, plan[axis])
                        offset += along * plan[axis + 1]
                        index += along * plan[axis + 2]
                        if axis == box + 3:
                            run, stride = plan[axis] - along, plan[axis + 1]
                    source = address + offset * itemsize
                lead = index & (LANES - 1)
                count = min(run, left, (GROUPS - groups) * LANES - lead)
                loops.fetch(
                    block, keys, groups, index, count, source, stride, itemsize, memory_end, table
                )
                groups += (lead + count + LANES - 1) >> 4
                source += count * stride * itemsize
                index, position, held = index + count, position + count, held + count
                run, left = run - count, left - count
            size = groups * LANES

            # Wide integers are hashed as integers, unless they are scaled.
            pending = how
            if wide and how == cpu_plan.INT32:
                loops.widen(block, size, how)
                pending = cpu_plan.SIGNED
            if not wide or inverse != 1.0:
                loops.widen(block, size, pending)
                pending = cpu_plan.AS_IS
            if inverse != 1.0:
                loops.unscale(block, size, inverse)
            fingerprint += loops.fingerprint(block, size, keys, source)[0]
            if wide:
                loops.widen(block, size, pending)
            for at in range(setup[N_BOUNDS]):
                edge = setup[BOUNDS + at]
                out[FIXED + at] += loops.count_above(block, size, edge)[0] - (size - held) * (
                    edge < 0
                )

            while True:
                zeros, negatives, high, low, far, near = loops.scan(block, size, exponents)
                largest = max(high, far)
                if largest < infinity:
                    break
                nans, infinities = loops.drop_non_finite(block, size)
                out[NAN] += nans
                out[INF] += infinities
                held -= nans + infinities
            if held == 0:
                continue
            nonzero = size - zeros
            out[ZERO] += held - nonzero
            out[NEG] += negatives
            least = (
                -loops.value_of(block, far)[0]
                if negatives
                else loops.value_of(block, low * (held == nonzero))[0]
            )
            most = (
                loops.value_of(block, high)[0]
                if nonzero > negatives
                else -loops.value_of(block, near * (held == nonzero))[0]
            )
            out[MIN], out[MAX] = min(out[MIN], least), max(out[MAX], most)

            top = largest >> fraction
            if wide and min(top - bias, record.UNIT_LIMIT) > unit:
                grown = min(top - bias, record.UNIT_LIMIT)
                factor, unit, shrink = math.ldexp(1.0, unit - grown), grown, math.ldexp(1.0, -grown)
                out[SUM] *= factor
                out[ABS_SUM] *= factor
                out[M2] *= factor * factor
                for at in range(buckets * LANES):
                    rows[at] *= factor
            tiny = largest > 0 and top < 64  # where subnormals are not lost in the rounding
            total, magnitude, squares = loops.sums(
                block, size, keys, rows, buckets, shrink, tiny, source + size * 2
            )
            mean = total / held
            m2 = squares - total * mean
            if m2 < squares * 1e-5:  # too much has cancelled; a block with a zero cannot get here
                m2 = loops.spread(block, size, shrink, mean)[0]
            if seen:
                apart = mean - out[SUM] / seen
                m2 += apart * apart * seen * held / (seen + held)
            out[SUM] += total
            out[ABS_SUM] += magnitude
            out[M2] += m2
            seen += held

            if setup[HISTOGRAM]:
                while nonzero and top > 0:
                    counts = loops.count_exponents(exponents, size, top)
                    for down in range(min(top, loops.BINS_PER_PASS)):
                        out[normal_at + top - down] += counts[1 + down]
                        nonzero -= counts[1 + down]
                    top = counts[0]
                for at in range(size if nonzero else 0):
                    subnormal = block[at] & magnitude_mask
                    if subnormal and not exponents[at]:
                        out[bins_at + loops.highest_bit(subnormal)[0]] += 1

        loops.add_rows(rows, buckets)
        for at in range(buckets + LANES - 1 if buckets else 0):
            out[sketch_at + (at if at < buckets else at % buckets)] += rows[buckets * LANES + at]
        out[record.PRINT_LOW] = fingerprint & 0xFFFFFFFF
        out[record.PRINT_HIGH] = fingerprint >> 32 & 0xFFFFFFFF
        out[record.UNIT] = unit

    return reduce
