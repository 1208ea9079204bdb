"""What has been offered keeps working: interface.txt lists it, and only ever gains lines.

After adding to the interface, add its lines with `python -m tests.test_interface`.
"""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

import distprobe
from distprobe import cli, reference
from distprobe.cli.config.compose import compose_config, group_options
from distprobe.format.attach_config import AttachConfig
from distprobe.format.selection import PROBES

OFFERED = Path(__file__).with_name("interface.txt")


def arguments(name, function):
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            default = "" if each.default is each.empty else f"={each.default!r}"
            where = each.kind.name.lower() if each.kind > each.POSITIONAL_OR_KEYWORD else place
            yield f"{name}({each.name}{default}) {where}"


def members(name, value):
    if not inspect.isclass(value):
        yield from arguments(name, value)
        return
    bases = [base.__name__ for base in value.__mro__[1:-1]]
    yield f"{name}({', '.join(bases)})"
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    yield from (f"{name}.{field.name}" for field in fields)
    for key, member in vars(value).items():
        if not key.startswith("_"):
            callable_ = inspect.isfunction(member)
            yield from arguments(f"{name}.{key}", member) if callable_ else [f"{name}.{key}"]


def keys(config, prefix=""):
    for key, value in config.items():
        yield f"{prefix}{key}"
        yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else ()


def interface():
    for name in distprobe.__all__:
        yield from members(name, getattr(distprobe, name))
    for name in reference.__all__:
        yield from members(f"reference.{name}", getattr(reference, name))
    for name in ("TrainerCallback", "LightningCallback"):
        yield from arguments(name, getattr(distprobe, name))
    yield from [
        "attach: probes",
        *(f"attach: {key.name}" for key in dataclasses.fields(AttachConfig)),
    ]
    yield from (f"probe.{name}.{key}" for name, probe in PROBES.items() for key in probe.options)
    for name in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"distprobe.cli.commands.{name}").add_arguments(parser)
        for action in parser._actions:
            yield from (
                f"distprobe {name} {flag}" for flag in action.option_strings or [action.dest]
            )
    for name in ("capture", "merge", "generate", "tokens"):
        yield from (f"distprobe.{name} {key}" for key in keys(compose_config(name)))
        for group, options in group_options(name).items():
            yield from (f"distprobe.{name} {group}={option}" for option in options)


def test_nothing_that_was_offered_is_gone_and_nothing_is_offered_by_accident():
    offered, found = set(OFFERED.read_text().splitlines()), set(interface())
    assert offered - found == set(), "programs rely on these"
    assert found - offered == set(), "make these private, or list them"


def test_a_run_and_a_probe_have_no_attributes_but_those_listed(tmp_path):
    with distprobe.attach(run_dir=tmp_path, merge=False) as probe:
        probe.log("x", 1.0)
    for instance in (probe, distprobe.open_run(tmp_path)):
        assert [name for name in vars(instance) if not name.startswith("_")] == []


if __name__ == "__main__":
    lines = {*OFFERED.read_text().splitlines(), *interface()}
    OFFERED.write_text("".join(f"{line}\n" for line in sorted(lines)))
