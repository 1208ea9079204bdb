"""The CPU kernel among threads and processes, on other CPUs, and with its cache in trouble."""

import ctypes
import importlib
import mmap
import os
import shutil
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from numba.core.registry import cpu_target

import distprobe
from distprobe import DistprobeWarning
from distprobe.stats import tensor_stats
from distprobe.stats.cpu.compile import compiled
from tests.ranks import run_ranks
from tests.stats.oracle import DTYPES, WIDE, assert_true, hard_values, normal, random_bits


def _on_threads_and_after_a_fork():
    tensor, rows = normal(5 * 2**19 + 3) + 9, []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        rows.append(tensor_stats(tensor))
    helpers = [thread for thread in threading.enumerate() if "distprobe-stats" in thread.name]
    if (child := os.fork()) == 0:
        os._exit(tensor_stats(tensor) != rows[0])
    return rows, len(helpers), os.waitpid(child, 0)[1]


def test_a_row_is_the_same_on_any_number_of_threads_and_in_a_forked_child():
    [(rows, helpers, status)] = run_ranks(_on_threads_and_after_a_fork, 1, process_group=False)
    assert rows[0] == rows[1] == rows[2]
    assert 1 <= helpers <= 4
    assert status == 0


def test_many_threads_may_measure_at_once():
    tensors = [normal(50_000 + 9000 * seed, seed=seed) for seed in range(8)] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tensor_stats, tensors)) == list(map(tensor_stats, tensors))


def _between_unreadable_pages():
    page = mmap.PAGESIZE
    memory = mmap.mmap(-1, 3 * page)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    for start in (0, 2 * page):
        address = ctypes.c_void_p(raw.data_ptr() + start)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    total = 0
    for dtype in (torch.float32, torch.float16, torch.uint8, torch.int64):
        inside = raw[page : 2 * page].view(dtype).fill_(1)
        for size in range(1, 40):
            for tensor in (inside[:size], inside[-size:], inside.view(-1, 64)[:, -size:]):
                total += tensor_stats(tensor).mean == 1
    return total


def test_nothing_outside_the_tensor_is_read():
    assert run_ranks(_between_unreadable_pages, 1, process_group=False) == [4 * 39 * 3]


def _start():
    """Whether the kernel came from the cache, after a check that it works."""
    numba.config.reload_config()
    warnings.simplefilter("error", DistprobeWarning)
    assert_true(tensor_stats(normal(99)), normal(99))
    return bool(compiled(False).stats.cache_hits)


def test_ranks_fill_one_cache_at_once_and_survive_its_damage(tmp_path):
    def start(ranks):
        return run_ranks(_start, ranks, process_group=False, env={"NUMBA_CACHE_DIR": str(tmp_path)})

    assert not all(start(2))
    assert start(1) == [True]
    (code,) = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert start(1) == [False]


def _start_from(folder):
    """As `_start`, with the copy of the package in `folder`. Also gives a fingerprint."""
    numba.config.reload_config()
    for name in [name for name in sys.modules if name.partition(".")[0] == "distprobe"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    fingerprint = importlib.import_module("distprobe").tensor_stats(normal(99)).fingerprint
    kernel = importlib.import_module(compiled.__module__).compiled(False)
    return bool(kernel.stats.cache_hits), fingerprint


def test_a_second_process_compiles_only_if_a_source_has_changed(tmp_path):
    def start():
        cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return run_ranks(_start_from, 1, tmp_path, process_group=False, env=cache)[0]

    package = Path(distprobe.__file__).parent
    shutil.copytree(package, tmp_path / "distprobe", ignore=shutil.ignore_patterns("__pycache__"))
    usual = tensor_stats(normal(99)).fingerprint
    assert [start(), start()] == [(False, usual), (True, usual)]
    # A constant that is compiled in, from a file that Numba's own check does not look at.
    with (tmp_path / "distprobe/stats/hashes.py").open("a") as source:
        source.write("MIX_32 += 2\n")
    from_cache, changed = start()
    assert not from_cache and changed != usual


def _with_nowhere_to_write_on_a_basic_cpu():
    def read_only(*args, **kwargs):
        raise OSError(30, "Read-only file system")

    tempfile.TemporaryFile = read_only  # how Numba tries a folder; modes would not stop root
    assert not _start()
    tensors = [*(random_bits(dtype, 999) for dtype in DTYPES), *hard_values().values()]
    for tensor in (tensor for tensor in tensors if tensor.dtype not in WIDE):
        assert_true(tensor_stats(tensor, bounds=[-1, 0]), tensor, bounds=(-1, 0))
    return cpu_target.target_context.codegen().magic_tuple()[1]


def test_a_read_only_install_on_a_cpu_with_no_vector_extensions_gives_true_rows():
    basic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    compiled_for = run_ranks(
        _with_nowhere_to_write_on_a_basic_cpu, 1, process_group=False, env=basic
    )
    assert compiled_for == ["generic"]


def _without_numba():
    sys.modules["numba"] = None
    with pytest.warns(DistprobeWarning, match="did not compile.*plain torch") as caught:
        rows = [tensor_stats(normal(size)) for size in (99, 5)]
    return rows[0], len(caught)


def test_without_numba_there_is_one_warning_and_the_same_row():
    [(stats, warned)] = run_ranks(_without_numba, 1, process_group=False)
    assert_true(stats, normal(99))
    assert warned == 1
