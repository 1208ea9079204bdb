"""Seeded damage to files, for the fuzz tests of the readers."""

import os

# Raise it for a long search: DISTPROBE_FUZZ=100 pytest tests/checkpoint/test_limits.py
ROUNDS = 150 * int(os.environ.get("DISTPROBE_FUZZ", "1"))


def mutated_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice((1, 1, 2, 5))):
        at = draw.randrange(len(data))
        other = draw.randrange(len(data))
        choices = (draw.randbytes(1), b"\xff" * 4, b"", data[other : other + draw.randrange(9)])
        new = draw.choice(choices)
        data[at : at + (len(new) if draw.random() < 0.7 else 1)] = new
    return bytes(data)
