"""What is recorded of a fault, and how a finding is held against that record."""

import re
from collections.abc import Callable
from dataclasses import dataclass

CASES = {}
HEALTHY = {}


@dataclass(frozen=True)
class Case:
    # Trains with or without the fault, and returns the model or the numbers that it produced.
    train: Callable
    report: str
    world_size: int = 1
    # The step, ranks and tensor follow from the fault, and were recorded before any diagnosis.
    # A range runs from the step with the mistake to the first at which it can have an effect.
    step: int | range = 0
    # Empty if the fault is not on particular ranks.
    ranks: tuple[int, ...] = ()
    # A regular expression that the finding's name must contain, if the fault is in one place.
    tensor: str | None = None
    # The rule whose finding was judged to name the cause, and words that its message must have.
    rule: str | None = None
    says: str = ""

    @property
    def cause(self):
        return " ".join(self.train.__doc__.split())

    @property
    def family(self):
        return self.train.__module__.rpartition(".")[2]

    def misses(self, findings):
        """Why the first of `findings` does not name this fault, as a list that is empty if
        it does."""
        if not findings:
            return ["no finding"]
        first = findings[0]
        steps = self.step if isinstance(self.step, range) else [self.step]
        checks = {
            "not the cause": first.rule == self.rule and self.says in first.message,
            f"step is not {self.step}": first.step in steps,
            f"ranks are not {self.ranks}": not self.ranks or first.ranks == self.ranks,
            f"tensor is not {self.tensor}": re.search(self.tensor or "", first.name or ""),
        }
        return [reason for reason, holds in checks.items() if not holds]


def case(report, **record):
    """Register a job that takes `faulty`. Its docstring gives the cause in the user's terms."""

    def register(train):
        url = report if report.startswith("https:") else f"https://github.com/{report}"
        CASES[train.__name__] = Case(train, url, **record)
        return train

    return register


@dataclass(frozen=True)
class Healthy:
    train: Callable
    world_size: int = 1


def healthy(world_size=1):
    """Register a job that has nothing wrong."""

    def register(train):
        HEALTHY[train.__name__] = Healthy(train, world_size)
        return train

    return register
