"""Runs a function on real gloo ranks.

A server has torch and the probe imported already. For each group it forks a leader, which does once
what every rank would repeat, and then forks the ranks. So a group starts in well under a second.
The ranks get the environment that torchrun gives, with a store of their own.
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "numba",
        "pyarrow.parquet",
        "pytest",
        "distprobe.probe.attach",
    ]
)


@contextmanager
def _errors_to(path):
    try:
        yield
    except BaseException:
        path.write_text(traceback.format_exc())
        os._exit(1)


def _rank_main(function, args, rank, process_group, scratch):
    import torch.distributed as dist

    os.environ.setdefault("RANK", str(rank))
    os.environ.setdefault("LOCAL_RANK", str(rank))
    with _errors_to(scratch / f"rank {rank}.error"):
        if process_group:
            dist.init_process_group("gloo", timeout=timedelta(seconds=120))
        (scratch / f"{rank}.pickle").write_bytes(pickle.dumps(function(*args)))
        if process_group:
            dist.barrier()


def _leader_main(function, args, world_size, process_group, prepare, environment, scratch, timeout):
    import torch

    import distprobe

    deadline = time.monotonic() + timeout
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with _errors_to(scratch / "before the ranks.error"):
        if process_group and world_size > 1:
            # Loads both CPU kernels.
            for dtype in (torch.float32, torch.int64):
                distprobe.tensor_stats(torch.ones(1, dtype=dtype))
        if prepare:
            prepare()
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_rank_main, args=(function, args, rank, process_group, scratch))
        for rank in range(world_size)
    ]
    for rank in ranks:
        rank.start()
    while time.monotonic() < deadline and not any(rank.exitcode for rank in ranks):
        alive = [rank.sentinel for rank in ranks if rank.exitcode is None]
        if not alive:
            break
        wait(alive, timeout=1)
    (scratch / "codes").write_text(str([rank.exitcode for rank in ranks]))
    for rank in ranks:
        rank.kill()
        rank.join()


def run_ranks(function, world_size, *args, timeout=300, process_group=True, env=None, prepare=None):
    """Call `function(*args)` on each rank and return the results, by rank.

    `function` must be importable. No `atexit` handler runs on a rank, so close probes yourself.
    `prepare` is called once before the ranks are forked, which is the place for slow imports.
    """
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {
        **{name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")},
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        **(env or {}),
    }
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        call = (function, args, world_size, process_group, prepare, environment, scratch, timeout)
        leader = _CONTEXT.Process(target=_leader_main, args=call)
        leader.start()
        leader.join(timeout + 10)
        leader.kill()
        codes = next((path.read_text() for path in scratch.glob("codes")), "unknown")
        errors = [f"{path.stem}: {path.read_text()}" for path in sorted(scratch.glob("*.error"))]
        assert codes == str([0] * world_size), "\n".join([f"exit codes {codes}", *errors[:2]])
        results = [scratch / f"{rank}.pickle" for rank in range(world_size)]
        return [pickle.loads(result.read_bytes()) for result in results]
