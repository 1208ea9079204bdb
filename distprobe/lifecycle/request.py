"""The request to probe a job, as the environment variables that carry it to every process."""

import base64
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from distprobe.format.errors import ConfigError

# DeepSpeed's launcher sends the variables that start with PYTHON to the job's other nodes.
VARIABLE = "PYTHON_DISTPROBE"
_SITE = str(Path(__file__).with_name("site"))


@dataclass(frozen=True)
class Request:
    """What to capture and where to put it. Paths are absolute, since workers change folder."""

    # The arguments of `attach`.
    keys: dict[str, Any]
    # With no `run_dir`, the folder that holds runs, and the name that the ranks propose for theirs.
    runs: str
    name: str | None = None
    # A folder in which processes tell `distprobe run` what became of them.
    notes: str | None = None
    # Whether a process that is already probed passed the request on.
    inherited: bool = False

    def encoded(self) -> str:
        """The request as one word that needs no quoting in a shell, over ssh or in YAML."""
        return base64.b16encode(json.dumps(asdict(self)).encode()).decode()

    def variables(self) -> dict[str, str]:
        """The variables to set, on top of this process's environment."""
        paths = os.environ.get("PYTHONPATH")
        others = [path for path in paths.split(os.pathsep) if path != _SITE] if paths else []
        return {"PYTHONPATH": os.pathsep.join([_SITE, *others]), VARIABLE: self.encoded()}


def current_request() -> Request | None:
    """The request in this process's environment, if there is one."""
    if not (encoded := os.environ.get(VARIABLE)):
        return None
    try:
        return Request(**json.loads(base64.b16decode(encoded)))
    except (ValueError, TypeError):
        raise ConfigError(f"{VARIABLE} is damaged; set it again with `distprobe env`") from None
