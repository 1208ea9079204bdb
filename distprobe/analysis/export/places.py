"""Where an export, a report or a stream may not be written."""

from pathlib import Path

from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder


def check_outside_data(folder: RunFolder, path: Path, flag: str = "--output") -> None:
    """Refuse a place where a stray file would break the run's readers."""
    own = (folder.shards, folder.attempts, folder.manifests, folder.checkpoints, folder.tensors)
    for place in (*own, folder.summary, folder.checkpoint_table):
        if path.resolve().is_relative_to(place):
            raise ConfigError(f"{path} is part of the run's {place.name}; choose another {flag}")
