"""A stand-in for a GPU, on which the real hooks, recorder and writer run without one.

Inside `with StandIn()`, distprobe's own code takes the job's tensors for CUDA tensors. They are
really computed at once, on the CPU, but nothing reaches pinned memory until its stream has run, and
a stream runs only when the test says so. The stand-in can hang, fail for good and capture a graph.
It notes each thing that distprobe must not do: waiting for the device, calling CUDA from a thread
of its own, and calling CUDA during a capture.
"""

import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

import distprobe
from distprobe.stats import Piece, torch_kernel, transfer
from distprobe.stats.gpu import run as gpu

_PACKAGE = str(Path(distprobe.__file__).parent)
_WAITS = ("item", "tolist", "numpy", "cpu", "nonzero", "__float__", "__int__", "__bool__")
_LAUNCHES = ("clone", "float", "double", "reshape", "__mul__", "__truediv__", "__gt__")
_HANG = "hang"


def _from_distprobe() -> bool:
    """Whether the replaced function was called by the package's own code."""
    return sys._getframe(2).f_code.co_filename.startswith(_PACKAGE)


def on_host(tensor: Tensor) -> Tensor:
    """Mark a tensor, and all its views, as lying in host memory."""
    tensor.untyped_storage().on_host = True
    return tensor


class Graph:
    """Stands for `torch.cuda.CUDAGraph`. The test sets `work` to what a replay does."""

    device: "StandIn"
    work: Callable[[], None]

    def capture_begin(self) -> None:
        self.device.capturing = True

    def capture_end(self) -> None:
        self.device.capturing = False

    def replay(self) -> None:
        self.work()


class StandIn(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        # What distprobe did that it must not, each with its traceback.
        self.violations: list[str] = []
        self.capturing = self.failed = self._prompt = False
        self.pinned_bytes = self.n_launches = 0
        # Called at each launch of the statistics kernel, on the thread that launches it.
        self.on_launch: Callable[[], None] = lambda: None
        self._streams: dict[str, deque] = defaultdict(deque)
        self._current = "default"
        self._pinned: list[range] = []
        self._inside = threading.local()

    # What a test does

    @contextmanager
    def stream(self, name: str) -> Iterator[None]:
        before, self._current = self._current, name
        try:
            yield
        finally:
            self._current = before

    def hang(self) -> None:
        """Queue a collective that never ends on the current stream."""
        self._streams[self._current].append(_HANG)

    def recover(self) -> None:
        for name, queue in self._streams.items():
            self._streams[name] = deque(work for work in queue if work is not _HANG)

    def keep_up(self) -> None:
        """Run all that is queued, and from now on do each copy at once."""
        self._prompt = True
        self.run()

    def fail(self) -> None:
        """A device-side assert: queued work is lost, and every later call raises."""
        self.failed = True
        self._streams.clear()

    def run(self, *names: str, at_most: int = sys.maxsize) -> None:
        """Do the work that these streams, or all, have queued. A copy takes two turns."""
        for name in names or list(self._streams):
            queue = self._streams[name]
            for _ in range(min(at_most, len(queue))):
                if queue[0] is _HANG:
                    break
                queue.popleft()()

    # What distprobe sees

    def _on_device(self, tensor: Tensor) -> bool:
        if getattr(self._inside, "kernel", False) or tensor.is_meta:
            return False
        return tensor.is_sparse or not getattr(tensor.untyped_storage(), "on_host", False)

    def _violation(self, what: str) -> None:
        self.violations.append(f"{what}\n{''.join(traceback.format_stack(limit=8))}")

    def _call(self, name: str, waits: bool = False) -> None:
        if threading.current_thread().name.startswith("distprobe"):
            self._violation(f"{name} on {threading.current_thread().name}")
        if self.capturing:
            self._violation(f"{name} during a capture")
        if self.failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if waits:
            self._violation(f"{name} waits for the device")
            self.run()

    def _method(self, name: str, waits: bool) -> Callable:
        original = getattr(Tensor, name)

        def method(tensor, *args, **keys):
            if _from_distprobe() and self._on_device(tensor):
                self._call(name, waits)
            return original(tensor, *args, **keys)

        return method

    def _factory(self, original: Callable, always_on_host: bool = False) -> Callable:
        def make(*args, pin_memory=False, **keys):
            tensor = original(*args, **keys)
            if pin_memory:
                self._call("allocating pinned memory")
                self._pinned.append(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
                self.pinned_bytes += tensor.nbytes
            return on_host(tensor) if always_on_host or keys.get("device") == "cpu" else tensor

        return make

    def _copy(self, original: Callable) -> Callable:
        def copy_(target, source, non_blocking=False):
            if not (_from_distprobe() and self._on_device(source)) or self._on_device(target):
                return original(target, source)
            pinned = any(target.data_ptr() in block for block in self._pinned)
            self._call("a copy to the host", waits=not (pinned and non_blocking))
            # The second half arrives first, since CUDA promises no order within a copy.
            flat, values = target.view(-1), source.detach().clone().reshape(-1)
            for part in (slice(len(flat) // 2, None), slice(len(flat) // 2)):
                self._streams[self._current].append(lambda at=part: original(flat[at], values[at]))
            if self._prompt:
                self.run()
            return target

        return copy_

    def _to(self, original: Callable) -> Callable:
        def to(tensor, *args, **keys):
            if "cpu" not in args:
                return original(tensor, *args, **keys)
            if _from_distprobe() and self._on_device(tensor):
                self._call("to('cpu')", waits=True)
            return on_host(original(tensor, *args, **keys).clone())

        return to

    def _reduce(self, batch, options):
        if batch:
            self._call("the kernel")
            self.n_launches += 1
            self.on_launch()
        for position, piece in enumerate(batch):
            self._inside.kernel = True
            try:
                accumulator = torch_kernel.reduce(Piece(*piece), options)
            finally:
                self._inside.kernel = False
            yield [position], accumulator[None]

    def __enter__(self) -> "StandIn":
        def replace(owner, name, new):
            self.enter_context(mock.patch.object(owner, name, new))

        def is_cuda(tensor):
            return _from_distprobe() and self._on_device(tensor)

        def is_cpu(tensor):
            return not (tensor.is_meta or (_from_distprobe() and self._on_device(tensor)))

        def wait(*_):
            self._call("synchronising", waits=True)

        replace(Tensor, "is_cuda", property(is_cuda))
        replace(Tensor, "is_cpu", property(is_cpu))
        for name in (*_WAITS, *_LAUNCHES):
            replace(Tensor, name, self._method(name, waits=name in _WAITS))
        replace(Tensor, "copy_", self._copy(Tensor.copy_))
        replace(Tensor, "to", self._to(Tensor.to))
        for name in ("empty", "tensor", "as_tensor"):
            replace(torch, name, self._factory(getattr(torch, name)))
        for name in ("from_numpy", "get_rng_state"):
            replace(torch, name, self._factory(getattr(torch, name), always_on_host=True))
        stream = SimpleNamespace(query=wait, synchronize=wait)
        replace(torch.cuda, "current_stream", lambda *_: stream)
        replace(torch.cuda, "synchronize", wait)
        replace(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        methods = {name: vars(Graph)[name] for name in ("capture_begin", "capture_end", "replay")}
        replace(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {"device": self, **methods}))
        replace(gpu, "reduce", self._reduce)
        replace(transfer, "_slabs", [])
        return self
