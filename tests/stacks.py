"""The training libraries that scripts/setup_stacks.sh installs, in a folder of their own."""

import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "stacks")


def use_stacks():
    """Let this process import them. Call it on a rank, so that no other test finds them."""
    assert FOLDER.is_dir(), f"{FOLDER} does not exist; run scripts/setup_stacks.sh"
    sys.path.append(str(FOLDER))
