"""Merge a run's shards into its summary, and check its checkpoints.

python -m distprobe.merge run_dir=runs/a
python -m distprobe.merge run_dir=[node0/run,node1/run]
torchrun --nproc_per_node=8 -m distprobe.merge run_dir=runs/a    # the ranks share the work
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

from distprobe.cli.config.overrides import list_items
from distprobe.cli.entrypoint import run_entrypoint
from distprobe.format.errors import ConfigError


def _merge(config: dict[str, Any]) -> int:
    from distprobe.cli.commands.merge import merge_run

    runs = config["run_dir"]
    runs = list_items(runs) or [runs] if isinstance(runs, str) else runs
    if not isinstance(runs, list) or not all(isinstance(run, str) for run in runs):
        raise ConfigError("run_dir must be a run folder, or a list of one from each node")
    rank, world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    return merge_run(runs, rank=rank, world_size=world_size)


def main(argv: Sequence[str] | None = None) -> int:
    return run_entrypoint("merge", __doc__, _merge, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    sys.exit(main())
