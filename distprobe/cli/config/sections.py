"""Composed values as the workloads' frozen dataclasses, with the model chosen by its keys."""

from collections.abc import Mapping
from typing import Any, TypeVar

from distprobe.format.errors import ConfigError
from distprobe.format.typed import configured
from distprobe.workload.config import GptSizes, HfModel, ModelChoice, TargetModel

_Section = TypeVar("_Section")


def _model(key: str, values: Any) -> ModelChoice:
    if isinstance(values, Mapping) and "_target_" in values:
        target = configured(str, values["_target_"], f"{key}._target_")
        return TargetModel(target, lambda: _instantiate(values))
    if isinstance(values, Mapping) and "path" in values:
        if values["path"] is None:
            raise ConfigError("model=hf needs model.path, a folder or a hub id")
        return configured(HfModel, values, key)
    return configured(GptSizes, values, key)


def _instantiate(values: Mapping[str, Any]) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(values, _convert_="all")
    except InstantiationException as error:
        cause = str(error.__cause__ or error).splitlines()
        raise ConfigError(
            f"cannot build model._target_={values['_target_']}: {' '.join(cause[:2])}"
        ) from None


def build(section: type[_Section], values: Any, key: str = "") -> _Section:
    """A `section` from those of `values` that it has a field for. `key` names it in errors."""
    return configured(section, values, key, {ModelChoice: _model})
