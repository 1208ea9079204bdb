"""Imports the optional transformers package, and finds the cached folder of a hub id."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distprobe.format.errors import ConfigError, DistprobeError, InputError


@contextmanager
def transformers_loading(what: str, source: str | Path) -> Iterator[Any]:
    """Yield the library, quiet, and turn its failure to load `source` into one message."""
    path = Path(source)
    could_be_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(source))
    if not path.exists() and (not could_be_id or (len(path.parts) > 1 and path.parent.is_dir())):
        raise InputError(f"the {what} {source} does not exist; give a folder or a hub id")
    try:
        import transformers
    except ImportError:
        raise ConfigError(f"the {what} {source} needs: pip install 'distprobe[hf]'") from None
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield transformers
    except DistprobeError:
        raise
    except Exception as error:
        # It has no error type of its own: JSON, safetensors and the hub each raise theirs.
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise InputError(f"cannot load the {what} {source}: {reason}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def local_folder(source: str | Path) -> Path:
    """The folder itself, or the cached snapshot of a hub id that has been loaded."""
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import try_to_load_from_cache

    names = ("config.json", "tokenizer_config.json", "tokenizer.json")
    cached = (try_to_load_from_cache(str(source), name) for name in names)
    return Path(next(path for path in cached if isinstance(path, str))).parent
