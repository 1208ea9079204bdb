"""`distprobe slurm`: copy the batch scripts out of the installed package."""

import argparse
from importlib.resources import files
from pathlib import Path

from distprobe.format.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", default="launch", type=Path)


def run(args: argparse.Namespace) -> int:
    scripts = {
        args.folder / script.name: script.read_bytes()
        for script in files("distprobe.launch").iterdir()
        if script.name.endswith((".sbatch", ".sh"))
    }
    for path, text in scripts.items():
        if path.exists() and path.read_bytes() != text:
            raise InputError(f"{path} exists and differs, so nothing was copied; name a new folder")
    args.folder.mkdir(parents=True, exist_ok=True)
    for path, text in sorted(scripts.items()):
        path.write_bytes(text)
        path.chmod(0o755)
        print(path)
    return 0
