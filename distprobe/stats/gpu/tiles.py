"""Loads a tile of a box, and decodes it.

A program is one warp, and every tensor here has one element for each of its 32 threads. That leaves
Triton no layout to choose, so that all its versions give the same machine code. A tile is 32 groups
of 16 elements, and is read in 16 rows: each half of the warp takes a group, and each thread one
lane of it. What belongs to a whole group, such as its key, is computed by one thread and shared.
"""

# Triton reads annotations as part of a kernel, so only its own are written, and tuples grow freely.
# mypy: allow-untyped-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from distprobe.stats import hashes
from distprobe.stats.gpu import plan

# Triton sees only the globals that are wrapped like this.
LANES, GOLDEN = tl.constexpr(hashes.LANES), tl.constexpr(hashes.GOLDEN)
MIX_1, MIX_2 = tl.constexpr(hashes.MIX_1), tl.constexpr(hashes.MIX_2)
INDEX, RUN, STRIDE, AXES = map(tl.constexpr, (plan.INDEX, plan.RUN, plan.STRIDE, plan.AXES))
MAX_AXES, AXIS_FIELDS = tl.constexpr(plan.MAX_AXES), tl.constexpr(plan.AXIS_FIELDS)
TILE, ROWS = tl.constexpr(plan.TILE), tl.constexpr(plan.TILE // 2)
STEP = tl.constexpr(8)  # rows that are in flight at once, in a tile that is not dense


@triton.jit
def mix64(z):
    z = (z ^ (z >> 30)) * MIX_1
    z = (z ^ (z >> 27)) * MIX_2
    return z ^ (z >> 31)


@triton.jit
def keys_of(group):
    """The key of each thread's group, made odd. Nothing reads a key's lowest bit."""
    return mix64((group + 1).to(tl.uint64, bitcast=True) * GOLDEN) | 1


@triton.jit
def shared(by_group, row, COUNT: tl.constexpr):
    """For COUNT rows, what the thread that looks after this half's group has computed."""
    owner = row * 2 + (tl.arange(0, TILE) >> 4)
    values = ()
    for at in tl.static_range(COUNT):
        values += (tl.gather(by_group, owner + 2 * at, 0),)
    return values


@triton.jit
def shared_keys(keys, row, COUNT: tl.constexpr):
    """The low and the high halves of these rows' keys."""
    return shared(keys.to(tl.uint32), row, COUNT), shared((keys >> 32).to(tl.uint32), row, COUNT)


@triton.jit
def load_dense(source, at):
    """The rows of a whole, contiguous tile."""
    first = source + at.to(tl.int64) * LANES + tl.arange(0, TILE)
    rows = ()
    for row in tl.static_range(ROWS):
        rows += (tl.load(first + row * TILE),)
    return rows


@triton.jit
def locate(box, at, stop):
    """Each group's number, its place in memory, a bit for each lane held, and their count."""
    slot = at + tl.arange(0, TILE)
    rest = slot.to(tl.uint32)
    start, within = tl.zeros((TILE,), tl.int64), tl.zeros((TILE,), tl.int64)
    index = start + tl.load(box + INDEX)
    for number in tl.static_range(MAX_AXES):
        axis = box + (AXES + AXIS_FIELDS * number)
        size = tl.load(axis).to(tl.uint32)
        if size > 1:
            along = (rest % size).to(tl.int64)
            rest = rest // size
            start += along * tl.load(axis + 1)
            index += along * tl.load(axis + 2)
            within += along * tl.load(axis + 3)
    group = (index >> 4) + within
    place = group * LANES - index  # of the group's first lane, in its run
    count = tl.minimum(tl.maximum(tl.load(box + RUN) - place, 0), LANES).to(tl.int32)
    before = tl.minimum(tl.maximum(-place, 0).to(tl.int32), count)
    count = tl.where(slot < stop, count, before)
    return (
        group,
        start + place * tl.load(box + STRIDE),
        (1 << count) - (1 << before),
        count - before,
    )


@triton.jit
def load(source, box, start, present, row):
    """STEP rows of a located tile, and which of their elements the tensor holds."""
    lane = tl.arange(0, TILE) & 15
    first, bit = source + lane * tl.load(box + STRIDE), 1 << lane
    starts, presents = shared(start, row, STEP), shared(present, row, STEP)
    rows, held = (), ()
    for at in tl.static_range(STEP):
        held += ((presents[at] & bit) != 0,)
        rows += (tl.load(first + starts[at], mask=held[at], other=0),)
    return rows, held


@triton.jit
def decode(rows, inverse, byte_table, KIND: tl.constexpr):
    """Each row's values as floats, with the loss scale divided out."""
    values = ()
    for at in tl.static_range(len(rows)):
        raw = rows[at]
        if KIND == "wide":
            x = raw.to(tl.float64)
        elif KIND == "float32":
            x = raw.to(tl.float32, bitcast=True)
        elif KIND == "bfloat16":
            x = (raw.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        elif KIND == "byte":
            x = tl.load(byte_table + raw.to(tl.int32)).to(tl.uint32).to(tl.float32, bitcast=True)
        elif KIND == "short":
            x = raw.to(tl.float32)
        else:
            x = raw.to(tl.float16, bitcast=True).to(tl.float32)
            if len(rows) == STEP:  # A dense tile with a NaN is read again, STEP rows at a time.
                nan = (raw.to(tl.int32) << 13) | 0x7F800000
                x = tl.where(x != x, nan.to(tl.float32, bitcast=True), x)
        values += (x,)
    if inverse is not None:
        scaled = ()
        for at in tl.static_range(len(rows)):
            # Zeros and NaNs keep their bits, even if the scale is infinite or zero.
            scaled += (tl.where(tl.abs(values[at]) > 0, values[at] * inverse, values[at]),)
        values = scaled
    return values
