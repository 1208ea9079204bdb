"""What follows a job: the last rank merges and exports, or the commands that would are printed."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from distprobe.format.attempts import read_ranks
from distprobe.format.wording import as_argument
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.settings import Settings


def _run_command(arguments: list[str], stream: int) -> None:
    """Run `distprobe` in a process of its own: DuckDB's threads and memory stay out of the job."""
    sys.stdout.flush()
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "distprobe", *arguments]
    subprocess.run(command, stdout=stream, env=environment, check=False)


def _is_last(output: RankOutput) -> bool:
    folder, attempt = output.folder, output.record.attempt
    ranks = read_ranks(folder, attempt)
    if not ranks or any(rank.status == "running" for rank in ranks):
        return False
    try:
        # Ranks that finish together all find the others done. One of them gets this file.
        (folder.attempt(attempt) / f".merged-{len(ranks)}").touch(exist_ok=False)
    except OSError:
        return False
    return True


def _on_one_node(output: RankOutput) -> bool:
    if output.launch.one_node is not None:
        return output.launch.one_node
    hosts = [rank.host for rank in read_ranks(output.folder, output.record.attempt)]
    return hosts == [output.record.host] * output.launch.world_size


def merge_if_last(output: RankOutput, settings: Settings, stream: int) -> None:
    """Merge if every other rank is done, printing to the file descriptor `stream`."""
    run, finished = as_argument(output.folder.root), output.record.status == "finished"
    commands = [] if settings.merge is False else [["merge" if finished else "diagnose", run]]
    if settings.msprobe is not None:
        dump_path = str(settings.msprobe.dump_path)
        commands.append(["export", run, "--format", "msprobe", "--output", dump_path])
    if finished and commands and (settings.merge or _on_one_node(output)):
        for command in commands if _is_last(output) else ():
            _run_command(command, stream)
    elif not finished or output.launch.rank == 0:
        for command in commands:
            print(f"distprobe: next, run: distprobe {shlex.join(command)}", file=sys.stderr)
