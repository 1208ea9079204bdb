"""A stall's dump with NCCL and a real GPU. Each scenario has a process of its own."""

import time

import torch
import torch.distributed as dist

import distprobe
from distprobe.format.folder import open_folder
from distprobe.format.stalls.dumps import read_dumps
from tests.gpu.test_timing import alone, job, needs_gpu
from tests.probe.jobs import attach
from tests.stats.oracle import DEVICE

pytestmark = needs_gpu


def _stuck_stream(run_dir):
    dist.init_process_group("nccl", device_id=torch.device(DEVICE, 0))
    model, optimizer, step = job()
    counts = torch.ones(3, 5, device=DEVICE)
    with attach(model, optimizer, run_dir, "timing", stall_seconds=1):
        for number in range(5):
            step()
            if number == 3:
                model.spend(5)
            dist.all_reduce(counts)
            counts.cpu()
    dist.destroy_process_group()


def test_a_stuck_stream_gives_the_line_that_waits_and_nccls_unfinished_collective(tmp_path):
    alone(_stuck_stream, tmp_path)
    dumps = read_dumps(open_folder(tmp_path), 0, 0)
    dump = dumps[-1]
    # It was written while the stream was stuck, so it waited for no device.
    assert (dump.reason, dump.step, dump.ended) == ("stall", 4, True), dumps
    assert dump.idle_seconds < 3 and dump.stack[-1].endswith(" in _stuck_stream"), dumps
    assert [each.finished for each in dump.collectives[-4:]] == [True, True, True, False], dump
    before, last = dump.collectives[-2:]
    assert (last.operation, last.inputs) == ("nccl:all_reduce", "Float[3, 5]"), dump
    assert last.number == before.number + 1 and last.line.endswith(" in _stuck_stream"), dump
    assert dump.groups[last.group] == "0", dump
    assert distprobe.open_run(tmp_path).diagnose().findings == ()


def _long_capture(run_dir):
    dist.init_process_group("nccl", device_id=torch.device(DEVICE, 0))
    model, optimizer, step = job()
    counts, graph = torch.ones(4, device=DEVICE), torch.cuda.CUDAGraph()
    with attach(model, optimizer, run_dir, "timing", stall_seconds=1):
        for _ in range(3):
            step()
            dist.all_reduce(counts)
        counts.add_(1)
        with torch.cuda.graph(graph):
            counts.add_(1)
            time.sleep(3)
        graph.replay()
        total = counts.sum().item()
    dist.destroy_process_group()
    return total


def test_a_stall_within_the_capture_of_a_cuda_graph_leaves_the_capture_alone(tmp_path):
    assert alone(_long_capture, tmp_path) == 12
    dump = read_dumps(open_folder(tmp_path), 0, 0)[-1]
    assert dump.stack[-1].endswith(" in _long_capture") and not dump.collectives, dump
