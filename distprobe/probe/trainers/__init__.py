"""One adapter for each trainer that knows more about a step than plain torch shows."""

from distprobe.probe.trainers.adapter import Adapter
from distprobe.probe.trainers.cuda_graphs import CudaGraphs
from distprobe.probe.trainers.deepspeed import DeepSpeed
from distprobe.probe.trainers.huggingface import HuggingFace
from distprobe.probe.trainers.lightning import Lightning
from distprobe.probe.trainers.megatron import Megatron
from distprobe.probe.trainers.pipelining import Pipelining
from distprobe.probe.trainers.saving import Saving
from distprobe.probe.trainers.torchtitan import TorchTitan

# A trainer stands before those that it can drive, since its loss is the one that users see.
ADAPTERS: tuple[type[Adapter], ...] = (
    HuggingFace,
    Lightning,
    TorchTitan,
    Megatron,
    DeepSpeed,
    Pipelining,
    Saving,
    CudaGraphs,
)
