"""What is added up over a block's groups. A loop takes one tally, or several in one pass.

A group is the 16 places that share a key. Places that the tensor does not hold are +0.0, which adds
nothing to a hash or a sum. Words are the bits of float32 values, or of float64 ones for wide
dtypes, and are compared as integers, which set_flush_denormal cannot affect.
"""

from distprobe.stats import hashes
from distprobe.stats.cpu.simd import F32, F64, I32, I64, Code, Value, float_format
from distprobe.stats.hashes import LANES

HALF = LANES // 2


def _mix64(z: Value) -> Value:
    z = (z ^ z >> 30) * hashes.signed(hashes.MIX_1)
    z = (z ^ z >> 27) * hashes.signed(hashes.MIX_2)
    return z ^ z >> 31


def exact(words: Value) -> Value:
    """Words as float64, with float32 subnormals built from their bits."""
    if words.element == I64:
        return words.view(F64)
    tiny = (words & 0x7FFFFF).sitofp(F64) * 2.0**-149
    tiny = (words < 0).choose(tiny * -1.0, tiny)
    return (words & 0x7F800000).equals(0).choose(tiny, words.view(F32).fpext(F64))


class Fingerprint:
    """The sum of the fingerprint's terms. It first turns the group numbers in `keys` into keys."""

    def __init__(self, code: Code, block: Value, size: Value, keys: Value) -> None:
        with code.loop(size >> 4, 8) as at:
            keys.store(at, _mix64((keys.load(at, 8) + 1) * hashes.signed(hashes.GOLDEN)) | 1)
        self._keys = keys
        # The keys' high halves. Loaded apart, they are broadcast with no arithmetic.
        self._highs = code.opaque(keys.address() + 4).pointer(I32)
        self._even, self._odd = (code.variable(I64, 0, HALF) for _ in range(2))
        self._rest = code.variable(block.pointee, 0, LANES)

    def add(self, words: Value, group: Value) -> None:
        key = self._keys.load(group)
        if words.element == I64:
            self._rest.value += _mix64(words) * key
            return
        # Most CPUs cannot multiply 64-bit lanes, so a narrow word meets each half of its key apart.
        words = (words ^ words >> 16) * hashes.MIX_32
        words ^= words >> 15
        pairs, low = words.paired(), key.spread(HALF) & 0xFFFFFFFF
        self._even.value += (pairs & 0xFFFFFFFF) * low
        self._odd.value += (pairs >> 32) * low
        self._rest.value += words * self._highs.load(group * 2)

    def results(self) -> tuple[Value]:
        weights = [hashes.signed(weight) for weight in hashes.LANE_WEIGHTS]
        rest = self._rest.value
        rests = rest.zext(I64) << 64 - rest.element.width
        halves = self._even.value * weights[::2] + self._odd.value * weights[1::2]
        return ((rests * weights).fold() + halves.fold(),)


class Extremes:
    """The numbers of non-zero and of negative values, and each sign's greatest magnitude or 0."""

    def __init__(self, code: Code, block: Value) -> None:
        self._form = form = float_format(block)
        self._nonzero, self._negatives = (code.counter(form.word, LANES) for _ in range(2))
        self._high, self._low = (code.variable(form.word, n, LANES) for n in (0, form.sign))

    def add(self, words: Value) -> None:
        self._high.value = words.max(self._high.value)
        self._low.value = words.unsigned_max(self._low.value)
        self._nonzero.count((words & self._form.magnitude).above(0))
        self._negatives.count(words.above(self._form.sign))

    def results(self) -> tuple[Value, ...]:
        high = self._high.value.fold(Value.max)
        low = self._low.value.fold(Value.unsigned_max) & self._form.magnitude
        counts = self._nonzero.total(), self._negatives.total()
        return *counts, high.zext(I64), low.zext(I64)


class Sums:
    """The sums of values, magnitudes and squares. Adds each group to the row of its first bucket.

    Rows keep every store aligned with the next load from it, which a rotated sketch would not.
    """

    def __init__(self, code: Code, keys: Value, rows: Value, buckets: Value) -> None:
        # Keys are loaded again, since Fingerprint's load goes straight to a vector register.
        self._keys = code.opaque(keys.address()).pointer(I64)
        self._code, self._rows, self._buckets = code, rows, buckets
        self._total, self._magnitude = (code.variable(F64, 0.0, HALF) for _ in range(2))
        self._squares = code.variable(F64, 0.0, LANES)
        signs = [1 - 2 * (byte >> bit & 1) for byte in range(256) for bit in range(HALF)]
        self._signs = code.table("signs", F64, signs)

    def add(self, x: Value, group: Value) -> None:
        left, right = x.halves()
        self._total.value += left + right
        self._magnitude.value += Value.__add__(*(x.view(I64) & 2**63 - 1).view(F64).halves())
        self._squares.value += x * x
        with self._code.when(self._buckets > 0):
            key = self._keys.load(group)
            row = ((key >> 32) * self._buckets >> 32) * LANES
            for lane, half in ((0, left), (HALF, right)):
                signs = self._signs.load((key >> hashes.SIGN_BIT + lane & 0xFF) * HALF, HALF)
                self._rows.store(row + lane, self._rows.load(row + lane, HALF) + half * signs)

    def results(self) -> tuple[Value, ...]:
        return tuple(each.value.fold() for each in (self._total, self._magnitude, self._squares))
