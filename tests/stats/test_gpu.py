"""The Triton kernel: in the interpreter, or on the GPU that DISTPROBE_TEST_DEVICE names."""

import dataclasses
import math
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from distprobe import DistprobeWarning
from distprobe.format.errors import InputError
from distprobe.stats import Meter, Piece, Region, StatsOptions, meter, result, torch_kernel
from distprobe.stats.gpu import check, launch
from distprobe.stats.gpu import plan as gpu_plan
from distprobe.stats.gpu import run as gpu
from tests.ranks import run_ranks
from tests.stats import test_splits, test_values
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
    if DEVICE == "cpu":
        for name in [n for n in sys.modules if n.startswith("triton") and "._C" not in n]:
            del sys.modules[name]
        from triton.runtime.interpreter import interpreter_builder as builder

        # Its check that integers do not wrap around takes half of the time, and hashes do wrap.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    np.seterr(all="ignore")
    warnings.simplefilter("error", DistprobeWarning)
    meter._takes_triton = lambda _: True
    return scenario()


def _measure(batch, **options):
    """Rows, and how many tensors each launch took."""
    launches, real = [], launch.launch
    launch.launch = lambda *arguments: launches.append(len(arguments[1])) or real(*arguments)
    measuring = Meter(StatsOptions(**options))
    measuring.add([piece._replace(tensor=moved(piece.tensor, DEVICE)) for piece in batch])
    launch.launch = real
    return measuring.take().stats(), launches


def _skip_check():
    if DEVICE == "cpu":  # where it takes a second for each dtype
        check.passes = lambda *_: True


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


def _exponents():
    _skip_check()
    tile = 1.5 * torch.ones(512)
    # The histogram counts 32 exponents at a time, and zeros share a counter with 2 and 2**-31.
    tensors = [tile * 2.0 ** -(torch.arange(512) % span) * 2 for span in (1, 32, 33, 140)]
    tensors += [torch.where(torch.arange(512) % 3 == 0, -0.0, each) for each in tensors[:2]]
    tensors += [torch.cat([tile, tile * math.nan, tile + 1e6])]
    for stats, tensor in zip(_measure([*map(Piece, tensors)])[0], tensors, strict=True):
        assert_true(stats, tensor)


def test_whole_tiles_give_the_true_row_whatever_their_exponents():
    in_triton(_exponents)


def _sketches():
    _skip_check()
    for size in (1, 16, 48, 256, 257):
        assert_true(_stats_of(normal(250), sketch=size), normal(250))


def test_a_sketch_is_right_in_registers_and_in_memory():
    in_triton(_sketches)


def _stats_of(tensor, region=None, scale=None, **options):
    return _measure([Piece(tensor, region, scale)], **options)[0][0]


def _property(name):
    _skip_check()
    PROPERTIES[name](_stats_of)


PROPERTIES = {
    "floats": test_values.test_any_floats_give_the_true_row,
    "shards": test_splits.test_shards_cut_along_any_dimensions_combine_to_the_whole,
}


@pytest.mark.parametrize("name", PROPERTIES)
def test_the_properties_of_the_cpu_kernel_hold(name):
    in_triton(partial(_property, name))


def _places():
    _skip_check()
    gpu_plan.MIN_TILES = 1  # so that small tensors have several parts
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
    gpu.MAX_PARTS = 4
    gpu._sort.cache_clear()
    rows, limited = _measure(batch, **lean)
    for stats, tensor in zip(rows, tensors, strict=True):
        assert_true(stats, tensor)
    return *launches, limited


def test_after_one_check_many_tensors_share_a_launch_within_a_memory_limit():
    assert in_triton(_batches) == ([1, 1, 9], [9], [4, 4, 1])


def _again():
    _skip_check()
    x, lean = normal(96), {"histogram": False, "sketch": 0}
    halves, square = (x[:48], x[48:]), x[:36].view(6, 6)
    scales = [torch.tensor(n, device=DEVICE) for n in (2.0, 4.0)]
    batches = [
        *([Piece(half) for half in order] for order in (halves, halves[::-1])),
        *([Piece(half, scale=scale) for half in halves] for scale in scales),
        [Piece(half, scale=scale) for half, scale in zip(halves, scales, strict=True)],
        *([Piece(view)] for view in (square, square.T, torch.complex(square, x[0]).conj().imag)),
        *([Piece(x[:48], Region((96,), (((start, 48),),)))] for start in (0, 48)),
    ]
    for batch in batches:
        for stats, piece in zip(_measure(batch, **lean)[0], batch, strict=True):
            expected = torch_kernel.reduce(piece, StatsOptions(**lean)).numpy()
            assert_same(stats, result.from_accumulator(expected, StatsOptions(**lean)))
    measuring = Meter(StatsOptions(**lean))
    for size in (0, 4):
        whole = torch.ones(96, device=DEVICE)
        measuring.add(batch := [Piece(whole[:48]), Piece(whole[48:])])
        whole.untyped_storage().resize_(size)
        with pytest.raises(InputError, match="has been freed"):
            measuring.add(batch)


def test_a_batch_like_an_earlier_one_is_read_at_its_own_addresses_strides_and_scales():
    in_triton(_again)


def _wrong_kernel():
    import triton.language as tl

    from distprobe.stats.gpu import scan

    scan.MIX_32 = tl.constexpr(12345)
    batch = [Piece(normal(33)), Piece(normal(32).half())]
    with pytest.warns(DistprobeWarning, match="its fingerprint .* is wrong.*plain torch") as caught:
        rows, _ = _measure(batch)
    for stats, piece in zip(rows, batch, strict=True):
        assert_true(stats, piece.tensor)
    return len(caught)


def test_a_kernel_that_fails_its_check_is_warned_of_once_and_never_used():
    assert in_triton(_wrong_kernel) == 1


def _failing(errors):
    """For each of five batches: the launches that it got, or the error; and the warnings."""
    real, errors, outcomes = check._check, list(errors), []

    def flaky(variant):
        if errors:
            raise errors.pop(0)
        real(variant)

    check._check = flaky
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DistprobeWarning)
        for _ in range(5):
            try:
                (stats,), launches = _measure([Piece(normal(9))], histogram=False, sketch=0)
                assert_true(stats, normal(9))
                outcomes.append(bool(launches))
            except torch.OutOfMemoryError:
                outcomes.append("raised")
    return outcomes, [str(w.message) for w in caught if w.category is DistprobeWarning]


def test_a_passing_failure_does_not_give_the_kernel_up():
    errors = [OSError("the cache is busy"), *[torch.OutOfMemoryError()] * 3]
    assert in_triton(partial(_failing, errors)) == ([False, *["raised"] * 3, True], [])


def test_a_lasting_failure_is_tried_three_times_and_warned_of_once():
    outcomes, (warning,) = in_triton(partial(_failing, [RuntimeError("no C compiler")] * 3))
    assert outcomes == [False] * 5
    assert "RuntimeError: no C compiler" in warning


def _compile(capability):
    from harness import instructions

    if capability == 80:
        built = instructions.compiled(torch.bfloat16, 80, scaled=True, sketch=100, bounds=BOUNDS)
        assert "sm_80" in built.asm["ptx"]
        assert ".ftz" not in built.asm["ptx"]  # which would read subnormals as zero
        return
    counts = instructions.count(torch.float16)
    assert 16 < counts.dense <= instructions.DENSE_TARGET
    assert counts.dense < counts.strided <= instructions.STRIDED_TARGET
    assert (counts.atomics, counts.spilled) == (0, 0)


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles_to_short_loops_and_keeps_subnormals(capability):
    run_ranks(_compile, 1, capability, process_group=False, env={"TRITON_INTERPRET": "0"})


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_tensors_with_the_longest_parts_give_the_rows_of_the_cpu_kernel_every_time(dtype):
    x = normal(2**26 + 4096)
    spoiled = torch.where(x > 4.5, math.nan, x + 100)
    tensors = [each.to(dtype) for each in (x, x**7, spoiled, torch.full_like(x, 2.5))]
    tensors += [tensors[0][5:], tensors[0].view(-1, 4096).T]
    rows, again = (_measure([*map(Piece, tensors)])[0] for _ in range(2))
    for stats, other, tensor in zip(rows, again, tensors, strict=True):
        assert_same(stats, meter.tensor_stats(tensor))
        assert dataclasses.replace(stats, sketch=None) == dataclasses.replace(other, sketch=None)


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
