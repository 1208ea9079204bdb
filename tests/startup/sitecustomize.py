"""tests/conftest.py has every Python that a test starts import this.

At Python's usual thresholds, a sixth of the time that importing torch takes is garbage collection.
"""

import gc

gc.set_threshold(20_000, 20, 20)
