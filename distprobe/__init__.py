"""Which tensor, on which rank, at which step: the public names.

They load on first use, so that reading a run never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distprobe.analysis.compare.result import Comparison as Comparison
    from distprobe.analysis.compare.result import Difference as Difference
    from distprobe.analysis.diagnose import Diagnosis as Diagnosis
    from distprobe.analysis.diagnose import Finding as Finding
    from distprobe.analysis.diagnose import Skipped as Skipped
    from distprobe.analysis.run import Run as Run
    from distprobe.analysis.run import open_run as open_run
    from distprobe.format.errors import ConfigError as ConfigError
    from distprobe.format.errors import DistprobeError as DistprobeError
    from distprobe.format.errors import DistprobeWarning as DistprobeWarning
    from distprobe.format.errors import InputError as InputError
    from distprobe.format.errors import NonFiniteError as NonFiniteError
    from distprobe.probe.attach import Probe as Probe
    from distprobe.probe.attach import attach as attach
    from distprobe.probe.callbacks.huggingface import TrainerCallback as TrainerCallback
    from distprobe.probe.callbacks.lightning import LightningCallback as LightningCallback
    from distprobe.reference import register_reference as register_reference
    from distprobe.stats import TensorStats as TensorStats
    from distprobe.stats import tensor_stats as tensor_stats

_HOMES = {
    "Comparison": "analysis.compare.result",
    "ConfigError": "format.errors",
    "Difference": "analysis.compare.result",
    "Diagnosis": "analysis.diagnose",
    "DistprobeError": "format.errors",
    "DistprobeWarning": "format.errors",
    "Finding": "analysis.diagnose",
    "InputError": "format.errors",
    "NonFiniteError": "format.errors",
    "Probe": "probe.attach",
    "Run": "analysis.run",
    "Skipped": "analysis.diagnose",
    "TensorStats": "stats",
    "attach": "probe.attach",
    "open_run": "analysis.run",
    "register_reference": "reference",
    "tensor_stats": "stats",
}
__all__ = sorted(_HOMES)
# These import their trainer, which may not be installed, so `import *` leaves them out.
_HOMES |= {
    "LightningCallback": "probe.callbacks.lightning",
    "TrainerCallback": "probe.callbacks.huggingface",
}


def __getattr__(name: str) -> Any:
    if name == "reference":
        return importlib.import_module("distprobe.reference")
    if name not in _HOMES:
        raise AttributeError(f"module 'distprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"distprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
