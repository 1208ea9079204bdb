"""An entrypoint's configuration: conf/, then the user's file, then the command line.

It uses Hydra's `compose`, which leaves no global state for a script that uses Hydra itself.
"""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distprobe.cli.config.files import UserFolder, find_yaml, read_yaml
from distprobe.cli.config.overrides import hydra_override, list_items, quoted, split_override
from distprobe.format.attach_config import command_line_keys
from distprobe.format.errors import ConfigError, suggest

CONF = Path(str(files("distprobe.conf")))


def included_configs(name: str) -> list[str]:
    """The configs that hold an entrypoint's keys, apart from its groups, in order."""
    entries = read_yaml(CONF / f"{name}.yaml").get("defaults", [])
    included = [name if entry == "_self_" else entry for entry in entries if isinstance(entry, str)]
    return included or [name]


def _defaults(config: str) -> dict[str, Any]:
    """The keys of one config. Those of `attach` come from its dataclass, and not from conf/."""
    if config == "attach":
        return {key: default for key, (default, _) in command_line_keys().items()}
    return read_yaml(CONF / f"{config}.yaml")


def describe_keys(config: str) -> list[str]:
    """The keys of one config as lines of YAML, with their defaults and comments."""
    if config == "attach":
        lines = OmegaConf.to_yaml(_defaults(config)).splitlines()
        abouts = [about for _, about in command_line_keys().values()]
        return [f"{line:21} # {about}" for line, about in zip(lines, abouts, strict=True)]
    text = (CONF / f"{config}.yaml").read_text(encoding="utf-8")
    return text.rpartition("- _self_\n\n")[2].splitlines()


def group_options(name: str, folder: Path | None = None) -> dict[str, list[str]]:
    """An entrypoint's config groups, each with the options in conf/ and in the user's folder."""
    entries = read_yaml(CONF / f"{name}.yaml").get("defaults", [])
    roots = [CONF, *([folder] if folder else [])]
    return {
        group: sorted({path.stem for root in roots for path in (root / group).glob("*.y*ml")})
        for entry in entries
        if isinstance(entry, dict)
        for group in entry
    }


def _names(choice: Any) -> list[str]:
    if isinstance(choice, str):
        choice = list_items(choice if choice.startswith("[") else f"[{choice}]") or []
    return [str(name) for name in choice] if isinstance(choice, list | dict) else [str(choice)]


def _take_choices(user: dict[str, Any], groups: Mapping[str, list[str]]) -> dict[str, Any]:
    """Remove and return the groups that a user's file chooses, in its defaults list or as keys."""
    choices = {}
    for entry in list(user["defaults"]):
        for key, choice in entry.items() if isinstance(entry, dict) else ():
            if (group := key.removeprefix("override ").lstrip("/")) in groups:
                choices[group] = choice
                user["defaults"].remove(entry)
    for group in groups.keys() & user.keys():
        if not isinstance(user[group], dict):
            choices[group] = user.pop(group)
        elif group == "probe":
            choices.setdefault(group, list(user[group]))
    return {group: choice for group, choice in choices.items() if choice not in (None, [])}


def _dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, dict) and value
        flat |= _dotted(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def _implied_choices(values: Mapping[str, Any]) -> dict[str, list[str]]:
    """What the user's other keys mean for the groups, where they chose none."""
    given = {k: v for k, v in values.items() if str(v).lower() not in ("none", "null", "false")}
    implied = {}
    if "model._target_" in given or "model.path" in given:
        implied["model"] = ["target" if "model._target_" in given else "hf"]
    if "msprobe_config" in given:
        implied["probe"] = []
    elif given.get("workload") == "ops":
        implied["probe"] = ["reference"]
    elif given.get("workload") == "eval" and "eval.backward" not in given:
        implied["probe"] = ["activations"]
    return implied


def _group_overrides(
    groups: Mapping[str, list[str]], user: dict[str, Any], typed: Sequence[tuple[str, str]]
) -> list[str]:
    choices = {group: _names(choice) for group, choice in _take_choices(user, groups).items()}
    for group in groups:
        if values := [value for key, value in typed if key == group]:
            values = values if group == "probe" else values[-1:]
            choices[group] = [name for value in values for name in _names(value)]
            if group == "probe":
                user[group] = {k: v for k, v in user.get(group, {}).items() if k in choices[group]}
    for group, names in choices.items():
        options = groups[group]
        for name in names or [""]:
            if name not in options:
                hint = suggest(name, options) or f"; choose from {', '.join(options)}"
                raise ConfigError(f"unknown {group} {name[:80]!r}{hint}")
    implied = _implied_choices(_dotted(user) | dict(typed))
    choices = {group: implied[group] for group in groups.keys() & implied.keys()} | choices
    return [f"{group}=[{','.join(dict.fromkeys(names))}]" for group, names in choices.items()]


def _check_keys(config: Mapping[str, Any], name: str) -> None:
    """Refuse keys that conf/ lacks. A probe's own options are left to `attach` to judge."""
    known = {k: v for each in included_configs(name) for k, v in _defaults(each).items()}
    known.pop("defaults", None)
    for group in group_options(name):
        known[group] = config.get(group)
    if isinstance(model := known.get("model"), dict) and "_target_" not in model:
        known["model"] = read_yaml(CONF / "model" / f"{'hf' if 'path' in model else 'gpt'}.yaml")
    keys = list(_dotted(known))
    for key in _dotted(config):
        # A section set to a value, or a value set to a section, is a wrong type and not a typo.
        if not any(f"{key}.".startswith(f"{k}.") or k.startswith(f"{key}.") for k in keys):
            leaf = key.rpartition(".")[2]
            moved = [k for k in keys if k.rpartition(".")[2] == leaf and "probe." not in k]
            hint = f"; did you mean {moved[0]!r}?" if moved else suggest(key, [*keys, *known])
            raise ConfigError(f"unknown key {key!r}{hint or '; --help lists the keys'}")


def _user_file(name: str, folder: Path | None, config_name: str | None) -> Path | None:
    if folder and not folder.is_dir():
        raise ConfigError(f"--config-dir {folder} is not a folder")
    if config_name in (None, name):
        return find_yaml(folder / name) if folder else None
    folder = folder or Path()
    if path := find_yaml(folder / str(config_name)):
        return path
    hint = suggest(str(config_name), (path.stem for path in folder.glob("*.y*ml")))
    raise ConfigError(f"--config-name {config_name}: no such YAML file in {folder.resolve()}{hint}")


def compose_config(
    name: str,
    arguments: Sequence[str] = (),
    folder: Path | None = None,
    config_name: str | None = None,
) -> dict[str, Any]:
    """The resolved configuration of the entrypoint `name`, as plain values."""
    typed = [split_override(argument) for argument in arguments]
    if own := [key for key, _ in typed if key.partition(".")[0] in ("hydra", "defaults")]:
        raise ConfigError(f"{own[0]} has no effect here; --help lists the keys")
    path = _user_file(name, folder, config_name)
    folder = folder or (path.parent if path else None)
    user = {"defaults": [], **(read_yaml(path) if path else {})}
    if not isinstance(user["defaults"], list):
        raise ConfigError(f"{path}: defaults must be a list")
    groups = group_options(name, folder)
    overrides = _group_overrides(groups, user, typed)
    overrides += [hydra_override(key, value) for key, value in typed if key not in groups]
    # The user's file lies over ours whether or not it says so.
    ours = included_configs(name)
    entries = [entry for entry in user["defaults"] if entry not in ours]
    user["defaults"] = [name, *entries, *([] if "_self_" in entries else ["_self_"])]
    if folder:
        Plugins.instance().register(UserFolder)
        overrides.append(f"hydra.searchpath=[{quoted(f'distprobe://{folder.resolve()}')}]")
    try:
        ConfigStore.instance().store("attach", _defaults("attach"))
        ConfigStore.instance().store("distprobe_job", user)
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            composed = hydra.compose("distprobe_job", overrides)
        config: Any = OmegaConf.to_container(composed, resolve=True)
    except (HydraException, OmegaConfBaseException, UnicodeError, RecursionError) as error:
        lines = [str(part).strip().partition("\n")[0] for part in (error, error.__cause__ or "")]
        key = getattr(error, "full_key", None)
        raise ConfigError(": ".join(filter(None, [key, *lines]))) from None
    _check_keys(config, name)
    return dict(config)
