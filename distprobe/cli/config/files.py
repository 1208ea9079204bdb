"""Users' YAML files for Hydra: any encoding, and no sexagesimal or octal surprises."""

import re
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from distprobe.cli.config.overrides import LIST_KEYS, TEXT_KEYS
from distprobe.format.errors import ConfigError
from distprobe.format.text import read_text

_MAX_VALUES = 100_000
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}


def _scalar(node: yaml.ScalarNode, key: str) -> Any:
    """A value by its decimal reading. YAML 1.1 would make 620 of `10:20` and 8 of `010`."""
    text = node.value
    if node.style:
        return text
    if text.lower() in ("", "~", "null"):
        return None
    if key in TEXT_KEYS and not (key in LIST_KEYS and re.fullmatch(r"0|[1-9][0-9]*", text)):
        return text
    if re.fullmatch(r"[-+]?[0-9]{1,99}(_[0-9]+){0,9}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def read_yaml(path: Path) -> dict[str, Any]:
    """The keys and values in a config file."""
    budget = iter(range(_MAX_VALUES))

    def value(node: yaml.Node, key: str) -> Any:
        # Aliases can multiply a few lines into billions of values.
        if next(budget, None) is None:
            raise ConfigError(f"{path} holds over {_MAX_VALUES} values; is it a config file?")
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [value(item, key) for item in node.value]
        mapping = {}
        for name, item in node.value:
            if not isinstance(name, yaml.ScalarNode) or name.value in mapping:
                line = name.start_mark.line + 1
                raise ConfigError(f"{path}, line {line}: a key must be a name, and appear once")
            mapping[name.value] = value(item, name.value)
        inherited = mapping.pop("<<", {})
        return {**inherited, **mapping}

    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
        content = None if root is None else value(root, "")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"{path}, line {line}: not valid YAML ({error.problem}); "
            "indent with spaces, and quote values that start with * or hold ': '"
        ) from None
    except (yaml.YAMLError, RecursionError, TypeError):
        raise ConfigError(f"{path} is not a YAML config file") from None
    if not isinstance(content, dict | None):
        raise ConfigError(f"{path} must hold 'key: value' lines, and holds a list or plain text")
    return content or {}


def find_yaml(path: Path) -> Path | None:
    """The config file that `path` names, with or without its suffix."""
    names = [f"{path}.yaml", f"{path}.yml", *([str(path)] if path.suffix else [])]
    return next((Path(name) for name in names if Path(name).is_file()), None)


class UserFolder(ConfigSource):
    """The folder of `--config-dir` on Hydra's search path, read with `read_yaml`."""

    @staticmethod
    def scheme() -> str:
        return "distprobe"

    def load_config(self, config_path: str) -> ConfigResult:
        path = find_yaml(Path(self.path, config_path)) or Path(self.path, config_path)
        return ConfigResult(
            provider=self.provider,
            path=self.full_path(),
            config=OmegaConf.create(read_yaml(path)),
            header=self._get_header_dict(read_text(path)),
        )

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return find_yaml(Path(self.path, config_path)) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return sorted(path.stem for path in Path(self.path, config_path).glob("*.y*ml"))
