"""Whether the job is capturing a CUDA graph. While it is, every hook of ours does nothing.

Tensors have no values then, and whatever a hook launched would become part of the job's graph.
Hooks rest in the same way while a pipeline stage runs on uninitialised memory to learn its shapes.
"""

from dataclasses import dataclass, field


@dataclass
class GraphCapture:
    # The ids of the graphs that are being captured.
    graphs: set[int] = field(default_factory=set)
    # What the hooks that were passed over would have done, such as "capture activations".
    missed: set[str] = field(default_factory=set)
    inferring_shapes: bool = False


CAPTURE = GraphCapture()
