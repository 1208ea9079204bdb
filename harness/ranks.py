"""Runs a function on real gloo ranks.

Ranks are forked from a server that has torch imported already, so a group starts in well under a
second. They get the environment that torchrun gives, with a store of their own.
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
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
    ]
)


def _rank_main(function, args, environment, cwd, process_group, result):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    try:
        if process_group:
            dist.init_process_group("gloo", timeout=timedelta(seconds=120))
        result.write_bytes(pickle.dumps(function(*args)))
        if process_group:
            dist.barrier()
    except BaseException:
        result.with_suffix(".error").write_text(traceback.format_exc())
        os._exit(1)


def run_ranks(function, world_size, *args, timeout=300, process_group=True, env=None):
    """Call `function(*args)` on each rank and return the results, by rank.

    `function` must be importable. No `atexit` handler runs on a rank, so close probes yourself.
    """
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryDirectory() as scratch:
        results = [Path(scratch, f"{rank}.pickle") for rank in range(world_size)]
        ranks = []
        for rank, result in enumerate(results):
            own = {
                **os.environ,
                **shared,
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                **(env or {}),
            }
            call = (function, args, own, Path.cwd(), process_group, result)
            ranks.append(_CONTEXT.Process(target=_rank_main, args=call))
            ranks[-1].start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not any(rank.exitcode for rank in ranks):
            alive = [rank.sentinel for rank in ranks if rank.exitcode is None]
            if not alive:
                break
            wait(alive, timeout=1)
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
            rank.join()
        errors = [f"rank {e.stem}: {e.read_text()}" for e in sorted(Path(scratch).glob("*.error"))]
        assert codes == [0] * world_size, "\n".join([f"exit codes {codes}", *errors[:2]])
        return [pickle.loads(result.read_bytes()) for result in results]
