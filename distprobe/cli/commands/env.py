"""`distprobe env`: the variables that `distprobe run` would set, for launchers that take them."""

import argparse
import json
import shlex

from distprobe.cli.probe_request import add_config_flags, make_request, typed_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("keys", nargs="*", metavar="key=value", help="what to capture")
    parser.add_argument(
        "--format",
        choices=["shell", "dotenv", "json"],
        default="shell",
        help="export lines for eval; NAME=VALUE lines for --env-file; or an object for Ray",
    )
    add_config_flags(parser)


def run(args: argparse.Namespace) -> int:
    variables = make_request(typed_keys(args, args.keys)).variables()
    if args.format == "json":
        print(json.dumps(variables))
        return 0
    for name, value in variables.items():
        print(
            f"export {name}={shlex.quote(value)}" if args.format == "shell" else f"{name}={value}"
        )
    return 0
