"""The constants of the fingerprint and the sketch. They are file format: see docs/hashes.md."""

LANES = 16  # consecutive elements that share one key
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
MIX_32 = 0x7FEB352D
SIGN_BIT = 16  # of the key, for lane 0
MASK_64 = 2**64 - 1


def mix64(z: int) -> int:
    """SplitMix64's finalizer: a bijection that keeps 0."""
    z = (z ^ z >> 30) * MIX_1 & MASK_64
    z = (z ^ z >> 27) * MIX_2 & MASK_64
    return z ^ z >> 31


def signed(word: int) -> int:
    """The int64 with the same bits."""
    return word - 2**64 if word >= 2**63 else word


LANE_WEIGHTS = tuple(mix64(lane + 1) | 1 for lane in range(LANES))
