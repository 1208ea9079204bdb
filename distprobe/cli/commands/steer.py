"""`distprobe steer`: change what a running job captures, from one step on for every rank."""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distprobe.format.atomic import write_json
from distprobe.format.attempts import read_attempts, read_ranks
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder, open_folder
from distprobe.format.ranges import format_numbers
from distprobe.format.remote.urls import as_url
from distprobe.format.selection import check_ranks
from distprobe.format.steering import SteeringFiles, parse_changes, steered, steering_files
from distprobe.format.text import read_json

Answers = dict[int, dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "changes",
        nargs="+",
        metavar="KEY=VALUE",
        help="probe, steps, ranks, include, exclude, or probe.NAME.KEY",
    )
    parser.add_argument("--at", type=int, metavar="STEP", help="switch here, not as soon as may be")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for the ranks")


def _open_request(folder: RunFolder, attempt: int, changes: dict[str, Any]) -> SteeringFiles:
    for number in itertools.count():
        files = steering_files(folder, attempt, number)
        files.root.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            write_json(files.request, {"changes": changes}, overwrite=False)
            break
        # Ranks take requests in turn, so one that a killed command left open must be closed.
        _decide(files, None)
    return files


def _decide(files: SteeringFiles, step: int | None) -> bool:
    with suppress(FileExistsError):
        write_json(files.decision, {"step": step}, overwrite=False)
        return True
    return False


def _gather(
    files: SteeringFiles, ranks: list[int], timeout: float, done: Callable[[Any], bool]
) -> Answers:
    answers: Answers = {}
    deadline = time.monotonic() + timeout
    while len(answers) < len(ranks) and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank in ranks:
            if rank not in answers and files.answer(rank).exists():
                if done(answer := read_json(files.answer(rank))):
                    answers[rank] = answer
    return answers


def _choose_step(answers: Answers, ranks: list[int], waited: float, at: int | None) -> int:
    for answer in answers.values():
        if answer["refusal"]:
            raise ConfigError(f"the job refused, and goes on as it was: {answer['refusal']}")
    if silent := set(ranks) - answers.keys():
        raise InputError(
            f"ranks {format_numbers(silent)} did not answer, so nothing was changed; the job may "
            "have been killed, or be slow to see this folder (--timeout waits longer)"
        )
    for pattern in next(iter(answers.values()))["patterns"]:
        if not any(answer["patterns"].get(pattern) for answer in answers.values()):
            raise ConfigError(f"{pattern!r} matches no name on any rank; nothing was changed")
    # The decision may take as long to reach the ranks as their answers took to come.
    seconds = 2 * waited + 0.5
    ahead = max(a["step"] + math.ceil(a["steps_per_second"] * seconds) for a in answers.values())
    if at is not None and at <= max(answer["step"] for answer in answers.values()):
        raise ConfigError(f"--at {at} has begun already; step {ahead + 2} or later is safe")
    return ahead + 2 if at is None else at


def run(args: argparse.Namespace) -> int:
    if as_url(args.run):
        raise InputError("distprobe cannot steer a run at a URL: its ranks do not look there")
    folder = open_folder(args.run)
    changes = parse_changes(args.changes)
    attempts = read_attempts(folder)
    records = read_ranks(folder, attempts[-1].attempt) if attempts else []
    ranks = [record.rank for record in records if record.status == "running"]
    if not ranks:
        raise InputError(f"{args.run} has no running rank to steer; set these keys at launch")
    check_ranks(steered((), {}, {"probe": "grads", **changes})[0], attempts[-1].world_size)

    files, started = _open_request(folder, attempts[-1].attempt, changes), time.monotonic()
    try:
        answers = _gather(files, ranks, args.timeout, lambda answer: True)
        step = _choose_step(answers, ranks, time.monotonic() - started, args.at)
        if not _decide(files, step):
            raise InputError("another steer command took over; nothing of this one was applied")
    finally:
        _decide(files, None)
    answers = _gather(files, ranks, args.timeout, lambda answer: "decided" in answer)
    print(f"from step {step}: {' '.join(args.changes)}")
    if late := [rank for rank in ranks if rank not in answers or answers[rank]["step"] >= step]:
        print(f"ranks {format_numbers(late)} did not confirm in time, and switch once they can")
    return 1 if late else 0
