"""The `distprobe` command: picks a subcommand and turns errors into exit status 2.

Each subcommand is the module of its name in commands/. Only the one that is asked for is imported,
so that `--help` and the commands that read a run need not load torch.
"""

import argparse
import importlib
import os
import resource
import sys
from collections.abc import Sequence
from typing import NoReturn

from distprobe.format.errors import ConfigError, DistprobeError, suggest

COMMANDS = {
    "run": "run any command, and probe every training process under it",
    "env": "print the environment variables that do what run does",
    "merge": "combine a run's shards into its summary, and check its checkpoints",
    "show": "print a run's tables and coverage",
    "query": "run SQL over a run's shards, summary and checkpoints",
    "diagnose": "name what went wrong in a run, root cause first",
    "watch": "follow a live run, and tell of each new finding",
    "compare": "find where two runs part",
    "report": "write a run's report as one HTML file",
    "export": "write a run in another tool's format",
    "steer": "change what a running job captures",
    "manifest": "hash checkpoints, file by file and tensor by tensor",
    "verify": "check that a checkpoint is sound and unchanged",
    "diff": "compare two checkpoints or manifests, tensor by tensor",
    "slurm": "copy the Slurm batch scripts into a folder",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see '{self.prog} --help'")


def _spare_address_space() -> None:
    """Arrow's own allocator reserves a gigabyte at once, which `ulimit -v` and `-d` count."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if any(limit != resource.RLIM_INFINITY for limit in limits):
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def _dispatch(argv: Sequence[str]) -> int:
    # A job would inherit the setting.
    if argv and argv[0] != "run":
        _spare_address_space()
    parser = _Parser(prog="distprobe", description="Probe jobs, read runs, check checkpoints.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        parser.error(f"unknown command {argv[0]!r}{suggest(argv[0], COMMANDS).rstrip('?')}")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if argv and argv[0] == name:
            module = importlib.import_module(f"distprobe.cli.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(command=module.run)
    if argv and argv[0] == "run":
        # argparse would read the flags of the user's command, and drop a `--` among them.
        end = argv.index("--") if "--" in argv else len(argv)
        parser.set_defaults(after_dashes=list(argv[end + 1 :]))
        argv = argv[:end]
    args = parser.parse_args(argv)
    return int(args.command(args))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader (`| head`) has what it wants. Keep Python's own last flush quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (DistprobeError, OSError) as error:
        print(f"distprobe: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
