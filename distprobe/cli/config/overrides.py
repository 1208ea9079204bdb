"""`key=value` as users type it, turned into what Hydra's override grammar accepts."""

import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from distprobe.format.errors import ConfigError

# The last part of the keys whose values are never numbers: `run_dir=1.10`, `steps=010`.
LIST_KEYS = frozenset({"steps", "ranks", "include", "exclude"})
TEXT_KEYS = LIST_KEYS | {
    *("run_dir", "output", "checkpoint", "tokenizer", "path", "val_path", "msprobe_config"),
    *("prompt", "prompt_file", "prompt_field", "text_field"),
}
_OVERRIDE = re.compile(r"\+{0,2}([\w.-]+)=(.*)|~([\w.]+)", re.DOTALL)
_PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,17}")


def split_script(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our own arguments, and the user's command that follows `--`."""
    # torchrun drops `--` when nothing comes before it.
    if argv and (argv[0] == "-m" or not (argv[0].startswith("-") or _OVERRIDE.match(argv[0]))):
        return [], list(argv)
    if "--" not in argv:
        return list(argv), []
    at = argv.index("--")
    if not argv[at + 1 :]:
        raise ConfigError("nothing follows --; write -- train.py args, or -- -m package.module")
    return list(argv[:at]), list(argv[at + 1 :])


def split_override(argument: str) -> tuple[str, str]:
    """The key and the value. `+` and `++` change nothing, and `~key` is `key=null`."""
    found = _OVERRIDE.fullmatch(argument)
    if not found:
        raise ConfigError(f"cannot read {argument[:80]!r}; write key=value, and a script after --")
    key, value = (found[3], "null") if found[3] else (found[1], found[2])
    if not re.fullmatch(r"[A-Za-z_][\w-]*(\.[\w-]+)*", key, re.ASCII):
        raise ConfigError(f"{key[:80]!r} is not a key; --help lists them")
    if not value:
        raise ConfigError(f"{key}= has no value; give one, or leave the key out")
    return key, value


def quoted(text: str) -> str:
    """`text` as one string of the grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _unquoted(text: str) -> str:
    """`text` without the quotes that Hydra's users put around a whole value."""
    found = re.fullmatch(r"""(['"])((?:\\\1|(?!\1).)*)\1""", text, re.DOTALL)
    return found[2].replace("\\" + found[1], found[1]) if found else text


def list_items(text: str) -> list[str] | None:
    """The items of `[a,b]`, or None for anything else, such as the globs `[0-3]` and `[qk]_*`."""
    if not (text.startswith("[") and text.endswith("]")) or re.fullmatch(r"\[\w-\w]", text):
        return None
    items, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|\\.|.""", text[1:-1], re.DOTALL):
        depth += (token in "([{") - (token in ")]}")
        if depth < 0:
            return None
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [_unquoted(item.strip()) for item in items if item.strip()]


def _text_value(leaf: str, value: str) -> str:
    if value == "null" or (leaf in LIST_KEYS and _PLAIN_INTEGER.fullmatch(value)):
        return value
    if leaf in LIST_KEYS and (items := list_items(value)) is not None:
        return f"[{','.join(map(quoted, items))}]"
    text = _unquoted(value)
    if leaf == "prompt":
        # A prompt is never an interpolation. Backslashes count double before an escaped `${`.
        text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return quoted(text)


def hydra_override(key: str, value: str) -> str:
    """The override that sets `key`, whether or not the config has it yet."""
    leaf = key.rpartition(".")[2]
    if leaf in TEXT_KEYS:
        return f"++{key}={_text_value(leaf, value)}"
    try:
        parsed = OverridesParser.create().parse_overrides([f"{key}={value}"])[0]
    except (HydraException, RecursionError):
        return f"++{key}={quoted(value)}"
    if parsed.value_type == ValueType.SIMPLE_CHOICE_SWEEP:
        return f"++{key}=[{value}]"
    return f"++{key}={quoted(value) if parsed.is_sweep_override() else value}"
