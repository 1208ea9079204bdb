"""The settings of the built-in jobs. The defaults are in conf/."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from distprobe.format.errors import ConfigError
from distprobe.format.typed import Limits

MAX_DEFAULT_WINDOW = 256


Count = Annotated[int, Limits(1)]
NonNegative = Annotated[int, Limits(0)]
Seed = Annotated[int, Limits(0, 2**32 - 1)]
Layout = Literal["ddp", "fsdp", "hsdp", "tp", "fsdp_tp"]


@dataclass(frozen=True)
class GptSizes:
    n_layers: Annotated[int, Limits(1, 1024)]
    n_heads: Count
    dim: Annotated[int, Limits(1, 2**16)]
    context: Annotated[int, Limits(1, 2**20)]

    def __post_init__(self) -> None:
        if self.dim % self.n_heads:
            raise ConfigError(
                f"model.dim={self.dim} must be a multiple of model.n_heads={self.n_heads}"
            )


@dataclass(frozen=True)
class HfModel:
    path: str


@dataclass(frozen=True)
class TargetModel:
    target: str
    build: Callable[[], Any]


ModelChoice = GptSizes | HfModel | TargetModel


@dataclass(frozen=True)
class ModelSource:
    """Where a model, its weights and its tokenizer come from."""

    model: ModelChoice
    checkpoint: Path | None
    tokenizer: str | None
    allow_key_mismatch: bool
    device: Literal["auto", "cpu", "cuda"]

    def __post_init__(self) -> None:
        if self.checkpoint and not self.checkpoint.exists():
            raise ConfigError(f"the checkpoint {self.checkpoint} does not exist")


@dataclass(frozen=True)
class DataConfig:
    path: Path | None
    val_path: Path | None
    val_fraction: Annotated[float, Limits(0, 0.5)]
    text_field: str
    text_record: Literal["line", "file"]
    max_tokens: Annotated[int, Limits(2)] | None
    # A trained tokenizer needs room for its 256 bytes, its special ids and some text.
    vocab_size: Annotated[int, Limits(300, 2**20)]
    window: Count | None

    def __post_init__(self) -> None:
        for key, path in (("data.path", self.path), ("data.val_path", self.val_path)):
            if path and not path.exists():
                raise ConfigError(
                    f"{key}: {path} does not exist; give a file or folder of text, JSON or Parquet"
                )


@dataclass(frozen=True)
class Schedule:
    """How much data a training job reads, and in which order."""

    max_steps: Count
    batch_size: Annotated[int, Limits(1, 2**20)]
    seed: Seed


@dataclass(frozen=True)
class TrainConfig(Schedule):
    lr: Annotated[float, Limits(0, 1e30)]
    save_every: NonNegative | None


@dataclass(frozen=True)
class EvalConfig:
    windows: Count
    batch_size: Count
    dtype: Literal["float32", "bfloat16", "float16", "float64"]
    backward: bool
    perplexity: bool
    stride: Count | None


@dataclass(frozen=True)
class JobConfig(ModelSource):
    """The built-in workloads' part of `distprobe.capture`."""

    workload: Literal["train", "eval", "ops"]
    parallel: Layout
    data: DataConfig
    train: TrainConfig
    eval: EvalConfig


@dataclass(frozen=True)
class GenerateConfig(ModelSource):
    prompt: str | None
    prompt_file: Path | None
    prompt_field: str
    max_new_tokens: Count
    temperature: Annotated[float, Limits(0)]
    top_k: NonNegative
    top_p: Annotated[float, Limits(0, 1)]
    seed: Seed
    top_pieces: NonNegative
    context: Count | None
    output: Path | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.prompt is None) == (self.prompt_file is None):
            raise ConfigError("give either prompt='some text' or prompt_file=FILE")


@dataclass(frozen=True)
class TokensConfig:
    data: DataConfig
    tokenizer: str | None
    output: Path
    train: Schedule
    benchmark: bool
