"""How far the job's thread has got. That thread writes it, and the watchdog's reads it."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field


@dataclass
class Position:
    # The thread that trains.
    thread: int = field(default_factory=threading.get_ident)
    # `data`, `forward`, `backward` or `optimizer`.
    phase: str = "data"
    # When it last began or ended a pass or an update, by the monotonic clock.
    moved: float = field(default_factory=time.monotonic)
    # The seconds that the latest steps took.
    durations: deque[float] = field(default_factory=lambda: deque(maxlen=16))
    # The ids of the FSDP2 units that have run in this step.
    units: deque[int] = field(default_factory=lambda: deque(maxlen=1000))
