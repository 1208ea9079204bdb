"""The CPU kernel: walks a tensor's boxes a block at a time, and fills its accumulator.

Numba compiles all of this. Arguments typed `Pointer` are raw pointers, indexed with no checks.
tallies.py says what a group and a word are, and pieces.py what a box is.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import float64, int32, int64
from numba.extending import register_jitable

from distprobe.stats import accumulator
from distprobe.stats.accumulator import ABS_SUM, FIXED, INF, M2, MAX, MIN, NAN, NEG, SUM, UNIT, ZERO
from distprobe.stats.cpu import fill as cpu_fill
from distprobe.stats.cpu import loops
from distprobe.stats.cpu import plan as cpu_plan
from distprobe.stats.cpu.loops import GROUPS
from distprobe.stats.cpu.plan import (
    BOUNDS,
    BOXES,
    BUCKETS,
    HISTOGRAM,
    ITEMSIZE,
    N_AXES,
    N_BOUNDS,
    TILE,
)
from distprobe.stats.cpu.simd import on_stack, pointer_to
from distprobe.stats.hashes import LANES

Pointer = Any
SIGNATURE = "void(int64, int64[::1], int64[::1], float64, int64, int64, float64[::1], float64[::1])"
BLOCK = GROUPS * LANES
BLOCK_ROOM, GROUP_ROOM = BLOCK + LANES, GROUPS + 8  # the loops write whole vectors
BUNDLE_ROOM = TILE + LANES  # the most groups that 16 runs of a strip take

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
def _lay_bundle(
    places: Pointer,
    keys: Pointer,
    sources: Pointer,
    groups: int,
    index: int,
    length: int,
    run_step: int,
) -> int:
    """Give the next 16 runs their groups and their places. Returns the block's number of groups."""
    for run in range(LANES):
        lead = index & (LANES - 1)
        cpu_fill.number(keys, sources, groups, index, length, 0, 0)
        places[run] = groups * LANES + lead
        groups += (lead + length + LANES - 1) >> 4
        index += run_step
    return groups


@step
def _fill(
    block: Pointer,
    keys: Pointer,
    sources: Pointer,
    address: int,
    plan: Pointer,
    setup: Pointer,
    position: int,
    end: int,
    in_place: bool,
) -> tuple[int, int, int, bool]:
    """Lay out the block that starts at `position`, and copy it unless it can be read `in_place`.

    Returns its size, how many elements it holds, how far on the next lies, and `in_place`.
    """
    itemsize, memory_end = setup[ITEMSIZE], address + plan[cpu_plan.REACH] * setup[ITEMSIZE]
    groups = held = ahead = 0
    places = on_stack(int64, LANES)
    while position + held < end and groups < GROUPS:
        box, offset, index, run, runs = _seek(plan, position + held)
        length, stride = plan[box + 3], plan[box + 4]
        run_stride, run_step = plan[box + 7], plan[box + 8]
        ahead = (BLOCK // length + 1) * run_stride if length < BLOCK else BLOCK * stride
        # In a transposed or channels-last tensor, neighbours in memory belong to different runs.
        bundled = run_stride == 1 < stride and length <= TILE and setup[cpu_plan.IN_PLACE] != 0
        while runs >= 0 and position + held < end and groups < GROUPS:
            lead = index & (LANES - 1)
            count = min(run, min(end - position - held, (GROUPS - groups) * LANES - lead))
            if in_place and (stride != 1 or (lead | count) & (LANES - 1)):
                if groups:
                    return groups * LANES, held, ahead * itemsize, True
                in_place = False
            source = address + offset * itemsize
            whole = run == length and runs >= LANES - 1 and position + held + LANES * run <= end
            if bundled and whole:
                if groups + BUNDLE_ROOM > GROUPS:
                    return groups * LANES, held, 0, False
                groups = _lay_bundle(places, keys, sources, groups, index, length, run_step)
                cpu_fill.fetch_bundle(block, places, length, source, stride, itemsize)
                held += LANES * length
                offset += LANES
                index += LANES * run_step
                runs -= LANES
                continue
            cpu_fill.number(keys, sources, groups, index, count, source, itemsize)
            if not in_place:
                start = groups * LANES
                cpu_fill.fetch(block, start, lead, count, source, stride, memory_end, setup)
            groups += (lead + count + LANES - 1) >> 4
            held += count
            offset += run_stride - (length - run) * stride
            index += run_step - (length - run)
            run, runs = length, runs - 1
    return groups * LANES, held, ahead * itemsize, in_place


@step
def _start(out: Pointer, width: int, rows: Pointer, buckets: int, numel: int, wide: bool) -> None:
    for at in range(width):
        out[at] = 0.0
    for at in range(buckets * (LANES + 1) + LANES):
        rows[at] = 0.0
    out[accumulator.NUMEL], out[MIN], out[MAX] = numel, math.inf, -math.inf
    out[UNIT] = -accumulator.UNIT_LIMIT if wide else 0


@step
def _add_bounds(out: Pointer, block: Pointer, size: int, held: int, setup: Pointer) -> None:
    for at in range(setup[N_BOUNDS]):
        edge = setup[BOUNDS + at]
        padding = size - held if edge < 0 else 0
        out[FIXED + at] += loops.count_above(block, size, edge)[0] - padding


@step
def _add_extremes(
    out: Pointer, block: Pointer, finite: int, nonzero: int, negatives: int, size: int, ends: Any
) -> None:
    out[ZERO] += finite - nonzero
    out[NEG] += negatives
    most, least = loops.value_of(block, ends[0])[0], -loops.value_of(block, ends[1])[0]
    if finite == nonzero and negatives == 0:
        least = loops.least_magnitude(block, size)[0]
    if finite == negatives:
        most = -loops.least_magnitude(block, size)[0]
    out[MIN], out[MAX] = min(out[MIN], least), max(out[MAX], most)


@step
def _grow_unit(out: Pointer, rows: Pointer, buckets: int, exponent: int) -> float:
    """Keep the unit at the largest exponent seen. Returns its inverse."""
    unit = max(min(exponent, accumulator.UNIT_LIMIT), int64(out[UNIT]))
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
    tiny = 64 << fraction  # in a block of smaller words, subnormals are more than rounding error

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
        """Reduce elements `begin` to `end` of the plan into an accumulator."""
        plan, setup = pointer_to(int64, plans.ctypes.data), pointer_to(int64, setups.ctypes.data)
        buckets, sketch_at = setup[BUCKETS], FIXED + setup[N_BOUNDS]
        out = pointer_to(float64, outs.ctypes.data)
        bins = pointer_to(float64, int64(outs.ctypes.data) + 8 * (sketch_at + buckets))
        rows = pointer_to(float64, (int64(scratch.ctypes.data) + 63) & -64)
        block = on_stack(word, BLOCK_ROOM)
        keys, sources = on_stack(int64, GROUP_ROOM), on_stack(int64, GROUP_ROOM)
        readable = setup[cpu_plan.IN_PLACE] != 0 and inverse == 1.0
        # Values are taken to be ordinary until a block shows otherwise. By then it has spoilt the
        # sketch, so the part starts again, and each block is checked before it is added.
        careful, position = wide, begin
        fingerprint = seen = 0
        _start(out, len(outs), rows, buckets, end - begin, wide)
        while position < end:
            size, finite, ahead, in_place = _fill(
                block, keys, sources, address, plan, setup, position, end, readable and not careful
            )
            position += finite

            # Wide integers are hashed as integers, unless they are scaled.
            how = setup[cpu_plan.WIDEN]
            if wide and how == cpu_plan.INT32:
                cpu_fill.widen(block, size, how)
                how = cpu_plan.SIGNED
            if not in_place and (not wide or inverse != 1.0):
                cpu_fill.widen(block, size, how)
                how = cpu_plan.IN_BLOCK
            if inverse != 1.0:
                cpu_fill.unscale(block, size, inverse)

            total = magnitude = squares = 0.0
            if wide or careful:
                terms = loops.fingerprint(block, size, keys, sources, ahead)[0]
                if wide:
                    cpu_fill.widen(block, size, how)
                nonzero, negatives, high, low = loops.scan(block, size)
            else:
                terms, nonzero, negatives, high, low, total, magnitude, squares = loops.sweep(
                    block, size, keys, sources, ahead, how, rows, buckets
                )
                if max(high, low) >= infinity or 0 < max(high, low) < tiny:
                    _start(out, len(outs), rows, buckets, end - begin, wide)
                    careful, position, fingerprint, seen = True, begin, 0, 0
                    continue
            fingerprint += terms
            _add_bounds(out, block, size, finite, setup)
            if max(high, low) >= infinity:
                nans, infinities = loops.drop_non_finite(block, size)
                out[NAN] += nans
                out[INF] += infinities
                finite -= nans + infinities
                nonzero, negatives, high, low = loops.scan(block, size)
            if finite == 0:
                continue
            _add_extremes(out, block, finite, nonzero, negatives, size, (high, low))
            largest = max(high, low)
            top = largest >> fraction
            shrink = _grow_unit(out, rows, buckets, top - bias) if wide else 1.0
            if careful:
                total, magnitude, squares = loops.sums(
                    block, size, keys, rows, buckets, shrink, 0 < largest < tiny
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
        out[accumulator.PRINT_LOW] = fingerprint & 0xFFFFFFFF
        out[accumulator.PRINT_HIGH] = fingerprint >> 32 & 0xFFFFFFFF

    return reduce
