"""What the Hydra entrypoints share: their flags, and one message for a job that cannot start."""

import argparse
import fcntl
import hashlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from omegaconf import OmegaConf

from distprobe.cli.config.compose import (
    CONF,
    compose_config,
    describe_keys,
    group_options,
    included_configs,
)
from distprobe.format.errors import ConfigError, DistprobeError, NonFiniteError

Job = Callable[[dict[str, Any]], int]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; settings are written key=value, and --help lists them")


def is_first_rank() -> bool:
    """Whether this is rank 0 of a launcher's job, or the only process."""
    return os.environ.get("RANK", "0") == "0"


def _keys_help(name: str) -> str:
    lines = ["keys, with their defaults:"]
    for config in included_configs(name):
        lines += [f"  {line}" for line in describe_keys(config)]
    for group, options in group_options(name).items():
        lines += ["", f"{group}=NAME:"]
        for option in options:
            about = (CONF / group / f"{option}.yaml").read_text(encoding="utf-8").splitlines()[0]
            lines.append(f"  {option:18}{about.lstrip('# ')}")
    return "\n".join(lines)


def _parser(name: str, about: str) -> _Parser:
    parser = _Parser(
        prog=f"python -m distprobe.{name}",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("-h", "--help", action="store_true", help="print this, and stop")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the configuration, and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    folder_flags = ("-cd", "--config-dir", "-cp", "--config-path")
    parser.add_argument(*folder_flags, type=Path, metavar="DIR", help="your own config folder")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="a YAML file in that folder")
    return parser


def _say_once(message: str) -> None:
    """Print `message` unless another of this node's ranks has, without asking any of them."""
    # torchrun gives each rank a folder for its error file, inside one per node and restart.
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        digest = hashlib.sha256(message.encode(errors="replace")).hexdigest()
        with suppress(OSError), (Path(error_file).parent.parent / digest).open("ab") as marker:
            # The lock keeps the others from exiting, which would end this rank before it prints.
            fcntl.flock(marker, fcntl.LOCK_EX)
            if marker.seek(0, os.SEEK_END) == 0:
                print(message, file=sys.stderr, flush=True)
                marker.write(b"said")
            return
    print(message, file=sys.stderr, flush=True)


def refuse(error: Exception) -> int:
    """Report why the job cannot go on, and return the exit status for it."""
    _say_once(f"distprobe: {error}")
    return 1 if isinstance(error, NonFiniteError) else 2


def run_entrypoint(
    name: str, about: str | None, job: Job, argv: Sequence[str], *, runs_script: bool = False
) -> int:
    """Compose conf/`name`.yaml with the command line, run `job` on it and return the exit status.

    With `runs_script`, every error but ours belongs to the user's script, and passes through.
    """
    if not runs_script and isinstance(sys.stdout, io.TextIOWrapper):
        # Batch jobs often run in an ASCII locale, and models write anything.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parser = _parser(name, about or "")
        flags = parser.parse_intermixed_args(argv)
        if flags.help:
            text = f"{parser.format_help()}\n{_keys_help(name)}\n"
        else:
            config = compose_config(name, flags.overrides, flags.config_dir, flags.config_name)
            if not flags.cfg:
                return job(config)
            text = OmegaConf.to_yaml(config)
        if is_first_rank():
            print(text, end="", flush=True)
        return 0
    except DistprobeError as error:
        return refuse(error)
    except (OSError, KeyboardInterrupt) as error:
        if runs_script:
            raise
        if isinstance(error, BrokenPipeError):
            # The reader (`| head`) has what it wants. Keep Python's own last flush quiet.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        return refuse(error) if isinstance(error, OSError) else 130
