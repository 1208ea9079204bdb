"""The Triton kernel: in the interpreter, or on the GPU that DISTPROBE_TEST_DEVICE names."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from distprobe import DistprobeWarning
from distprobe.stats import Meter, Piece, Region, StatsOptions, meter, result, torch_kernel
from distprobe.stats.gpu import plan as gpu_plan
from distprobe.stats.gpu import run as gpu
from tests.ranks import run_ranks
from tests.stats.oracle import (
    DEVICE,
    assert_same,
    assert_true,
    hard_values,
    layouts,
    moved,
    normal,
    random_bits,
    shard,
)

pytest.importorskip("triton")
BOUNDS = (-1.5, 0.0, 0.1)
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="set DISTPROBE_TEST_DEVICE=cuda")


def in_triton(scenario):
    """Triton picks its interpreter when it is imported, so each scenario imports it afresh."""
    env = {"TRITON_INTERPRET": str(int(DEVICE == "cpu"))}
    return run_ranks(_enter, 1, scenario, process_group=False, env=env)[0]


def _enter(scenario):
    for name in [name for name in sys.modules if name.startswith("triton") and "._C" not in name]:
        del sys.modules[name]
    np.seterr(all="ignore")
    warnings.simplefilter("error", DistprobeWarning)
    meter._in_host_memory, meter._takes_triton = (lambda _: False), (lambda _: True)
    return scenario()


def _measure(batch, **options):
    """Rows, and how many tensors each launch took."""
    launches, launch = [], gpu._launch
    gpu._launch = lambda *arguments: launches.append(len(arguments[1])) or launch(*arguments)
    measuring = Meter(StatsOptions(**options))
    measuring.add([piece._replace(tensor=moved(piece.tensor, DEVICE)) for piece in batch])
    gpu._launch = launch
    return measuring.take().stats(), launches


def _skip_check():
    if DEVICE == "cpu":  # where it takes a second for each dtype
        gpu._trusted = lambda *_: True


def _values():
    _skip_check()
    tensors = [random_bits(dtype, 400) for dtype in gpu_plan.KINDS]
    tensors += [random_bits(dtype, 201) for dtype in (torch.float8_e8m0fnu, torch.float16)]
    tensors += [t[-900:] for t in hard_values().values() if t.dtype is not torch.float64]
    rows, launches = _measure([Piece(tensor) for tensor in tensors], bounds=BOUNDS)
    for stats, tensor in zip(rows, tensors, strict=True):
        assert_true(stats, tensor, bounds=BOUNDS)
    return sum(launches) >= len(tensors)


def test_every_dtype_and_hard_value_gives_the_true_row():
    assert in_triton(_values)


def _places():
    _skip_check()
    gpu_plan.MIN_PER_PART = gpu_plan.TILE  # so that small tensors have several parts
    x = normal(4800)
    batch = [Piece(view[..., :40] if view.dim() > 1 else view) for view in layouts(x).values()]
    spans = ((1, 2), (5, 2), (9, 3)), ((3, 10), (20, 17))
    batch += [
        Piece(shard(x.view(120, 40), spans)[0], Region((120, 40), spans)),
        Piece(x[:64], Region((2**41,), (((2**40 - 32, 64),),))),
        Piece(x[:60].view(3, 20), Region((9, 2**33), (((4, 3),), ((2**32 - 7, 20),)))),
        Piece(x[:99].half(), scale=3000.0),
        Piece(x[:96].half(), scale=torch.tensor(7.0, device=DEVICE)),
        Piece(x[:9].double()),
        Piece(x[:9].to_sparse()),
    ]
    options = StatsOptions(sketch=100)
    for stats, piece in zip(_measure(batch, sketch=100)[0], batch, strict=True):
        assert_same(
            stats, result.from_accumulator(torch_kernel.reduce(piece, options).numpy(), options)
        )


def test_strides_regions_and_scales_give_the_rows_of_the_plain_version():
    in_triton(_places)


def _batches():
    tensors = [normal(32, seed=seed) for seed in range(9)]
    batch, lean = [Piece(tensor) for tensor in tensors], {"histogram": False, "sketch": 0}
    launches = [_measure(batch, **lean)[1] for _ in range(2)]
    gpu.SCRATCH = 4 * 13
    rows, limited = _measure(batch, **lean)
    for stats, tensor in zip(rows, tensors, strict=True):
        assert_true(stats, tensor)
    return *launches, limited


def test_after_one_check_many_tensors_share_a_launch_within_a_memory_limit():
    assert in_triton(_batches) == ([1, 1, 9], [9], [4, 4, 1])


def _wrong_kernel():
    import triton.language as tl

    from distprobe.stats.gpu import kernel as gpu_kernel

    gpu_kernel.MIX_32 = tl.constexpr(12345)
    batch = [Piece(normal(33)), Piece(normal(32).half())]
    with pytest.warns(DistprobeWarning, match="its fingerprint .* is wrong.*plain torch") as caught:
        rows, _ = _measure(batch)
    for stats, piece in zip(rows, batch, strict=True):
        assert_true(stats, piece.tensor)
    return len(caught)


def test_a_kernel_that_fails_its_check_is_warned_of_once_and_never_used():
    assert in_triton(_wrong_kernel) == 1


def _compile(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from distprobe.stats.gpu import kernel as gpu_kernel

    def build(kernel, types, constants):
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        return triton.compile(source, GPUTarget("cuda", capability, 32), gpu.COMPILER).asm

    types = {"table": "*i64", "parts": "*fp64", "accumulators": "*fp64"}
    types |= dict.fromkeys(("boxes_at", "owners_at", "starts_at"), "i32")
    variants = {
        80: [(torch.bfloat16, True), (torch.int64, False), (torch.int16, True)],
        90: [(torch.float32, True), (torch.float16, False), (torch.float8_e4m3fn, True)],
    }
    options = StatsOptions(bounds=BOUNDS)
    built = [
        build(gpu_kernel.reduce_parts, types, gpu.constants(gpu.Variant(None, *variant), options))
        for variant in variants[capability]
    ]
    built.append(build(gpu_kernel.join_parts, types, {"WIDTH": 357, "COLUMNS": gpu.COLUMNS}))
    return [(len(asm["cubin"]), asm["ptx"]) for asm in built]


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_with_vector_loads_and_keeps_subnormals(capability, tmp_path):
    env = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    [built] = run_ranks(_compile, 1, capability, process_group=False, env=env)
    assert all(size and f"sm_{capability}" in ptx and ".ftz" not in ptx for size, ptx in built)
    assert "ld.global.v" in built[0][1]


@needs_gpu
def test_side_streams_are_read_in_order_with_no_host_sync():
    measuring, streams = Meter(StatsOptions()), [torch.cuda.Stream(DEVICE) for _ in range(2)]
    tensors = [torch.zeros(2**24, dtype=d, device=DEVICE) for d in (torch.float32, torch.float64)]
    Meter(StatsOptions()).add([Piece(tensor) for tensor in tensors])  # the first-use check
    torch.cuda.synchronize(DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for stream, tensor in zip(streams, tensors, strict=True):
            with torch.cuda.stream(stream):
                for _ in range(200):
                    tensor += 1
                measuring.add([Piece(tensor, scale=2.0)])
                tensor.zero_()
        with ThreadPoolExecutor(1) as writer:
            readings = writer.submit(measuring.take).result()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [(stats.min, stats.max) for stats in readings.stats()] == [(100, 100)] * 2


@needs_gpu
def test_a_tensor_of_more_than_2_to_the_32_elements_is_read_to_its_end():
    tensor = torch.zeros(2**32 + 160, dtype=torch.uint8, device=DEVICE)
    tensor[-1] = 7
    stats = meter.tensor_stats(tensor)
    assert (stats.numel, stats.n_zero, stats.max) == (2**32 + 160, 2**32 + 159, 7)
