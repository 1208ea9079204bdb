"""What the processes under `distprobe run` tell it, through files in a temporary folder.

The command may have started them on other nodes, where that folder does not exist. Their notes are
then lost, and `distprobe run` goes by the run folder that it proposed.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from distprobe.format.atomic import write_json
from distprobe.format.text import read_json

# "joined" holds a run's path. "refused" holds a ConfigError's message. "failed" holds the exception
# and traceback of a process that never joined. "silent" holds why such a process found no model.
Kind = Literal["joined", "refused", "failed", "silent"]


def leave_note(folder: str | None, kind: Kind, *texts: str) -> None:
    """Leave a note in `folder`, if there is one."""
    if folder is not None:
        with suppress(OSError):
            write_json(Path(folder, f"{kind}-{time.time_ns()}-{os.getpid()}.json"), texts)


def read_notes(folder: str, kind: Kind) -> list[list[str]]:
    """The texts of each note of one kind, oldest first."""
    return [read_json(path) for path in sorted(Path(folder).glob(f"{kind}-*.json"))]
