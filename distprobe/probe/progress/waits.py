"""The functions in which a rank waits for its loader or for other ranks."""

from collections.abc import Callable
from contextlib import ExitStack

import torch.distributed as dist

from distprobe.probe.patching import Around, patch, patch_on_import

_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
# On NCCL a blocking collective runs on the current stream, and nobody calls `Work.wait`. Several
# of these have another name in each torch release.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "scatter"),
    *("allgather", "_allgather_base", "all_gather_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)
FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
# These wait in native code, or make the current stream wait for another.
_OTHER_WAITS = (
    "torch.nn.parallel.distributed:DistributedDataParallel._distributed_broadcast_coalesced",
    "torch.distributed._functional_collectives:AsyncCollectiveTensor.trigger_wait",
    "torch.distributed._functional_collectives:AsyncCollectiveTensor.wait",
    f"{FSDP2}.wait_for_unshard",
    f"{FSDP2}.post_backward",
)


def watch_waits(
    loading: Around, waiting: Around | None, missing: Callable[[str], None]
) -> Callable[[], None]:
    """Send the calls through these two. Returns the function that undoes this."""
    undo = ExitStack()
    undo.callback(patch_on_import(_LOADER, loading, missing))
    if waiting is not None and dist.is_available():
        undo.callback(patch(dist.Work, "wait", waiting))
        for name in _COLLECTIVES:
            if hasattr(dist.ProcessGroup, name):
                undo.callback(patch(dist.ProcessGroup, name, waiting))
        for target in _OTHER_WAITS:
            undo.callback(patch_on_import(target, waiting, missing))
    return undo.close
