"""The meter that the probe drives, and the public `tensor_stats`."""

import dataclasses
import gc
import math
import random
import weakref

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import distprobe
from distprobe import ConfigError, InputError
from distprobe.format.schema import STATISTICS
from distprobe.stats import Meter, Piece, StatsOptions, measure, torch_kernel
from tests.ranks import run_ranks
from tests.stats.oracle import DEVICE, assert_same, assert_true, hard_values, normal


@pytest.mark.parametrize("options", [StatsOptions(bounds=(-1, 2)), StatsOptions(False, 0)])
def test_columns_hold_each_pieces_statistics_in_order(options):
    tensors = [*hard_values().values(), torch.zeros(0), normal(9).to_sparse(), normal(2**20 + 1)]
    batch = [Piece(tensor.to(DEVICE)) for tensor in tensors]
    meter = Meter(options)
    meter.add(batch[:5])
    meter.add(batch[5:])
    readings = meter.take()
    table = pa.table(readings.columns())
    table.validate(full=True)
    assert table.schema == STATISTICS
    assert len(readings) == len(batch)
    assert readings.ready()
    for row, piece in zip(table.to_pylist(), batch, strict=True):
        assert_same(distprobe.TensorStats(**row), measure(piece, options))
    assert pa.table(meter.take().columns()) == STATISTICS.empty_table()


def test_values_are_read_at_once_and_the_tensor_is_not_kept():
    meter, tensors = Meter(StatsOptions()), [torch.ones(n, device=DEVICE) for n in (9, 2**20)]
    meter.add([Piece(tensor) for tensor in tensors])
    alive = [weakref.ref(tensor.zero_()) for tensor in tensors]
    gc.disable()
    try:
        del tensors
        assert [tensor() for tensor in alive] == [None, None]
    finally:
        gc.enable()
    assert meter.take().columns()["mean"].to_pylist() == [1, 1]


def test_a_batch_that_fails_adds_nothing():
    meter = Meter(StatsOptions())
    with pytest.raises(InputError):
        meter.add([Piece(normal(3)), Piece(torch.empty(3, device="meta"))])
    assert len(meter.take()) == 0


def test_measuring_leaves_the_tensor_autograd_and_generators_alone(stats_of):
    weight = torch.nn.Parameter(normal(40))
    output = weight.exp()

    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    assert_true(stats_of(weight), normal(40))
    assert_true(stats_of(output, scale=2.0), normal(40).exp() / 2)
    assert state() == before
    output.sum().backward()
    assert torch.equal(weight.grad, normal(40).exp())


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.largest = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.add(operator)
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_plain_torch_reads_no_value_on_the_host_and_needs_fixed_memory():
    largest = []
    for rows in (2, 9):
        tensor = normal(torch_kernel.CPU_CHUNK + 5, rows).half().T
        with Watch() as watch:
            torch_kernel.reduce(Piece(tensor, scale=2.0), StatsOptions(bounds=(0,)))
        largest.append(watch.largest)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    uploads = {torch.ops.aten.lift_fresh.default}
    assert [op for op in watch.operators if waits & set(op.tags) or op in uploads] == []
    assert largest[0] == largest[1] <= 8 * torch_kernel.CPU_CHUNK


def test_the_cpu_kernel_makes_no_copy():
    tensors = normal(300, 300).bfloat16().T, torch.nn.Parameter(normal(9))
    with Watch() as watch:
        for tensor in tensors:
            distprobe.tensor_stats(tensor)
    assert watch.operators == set()


def test_tensor_stats_gives_the_columns_as_attributes():
    stats = distprobe.tensor_stats(torch.tensor([3.0, -4.0, math.nan]), bounds=np.array([0]))
    assert [field.name for field in dataclasses.fields(stats)] == STATISTICS.names
    assert (stats.l2, stats.n_nan, stats.bound_counts) == (5, 1, [1, 1])


@pytest.mark.filterwarnings("ignore")
def test_nested_quantized_and_subclassed_tensors_give_their_values():
    class Marked(torch.Tensor):
        pass

    rows = [normal(2, 3), normal(4, 3, seed=1)]
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor(rows, layout=layout)
        assert_true(distprobe.tensor_stats(nested), torch.cat(rows))
    quantized = torch.quantize_per_tensor(normal(20), 0.1, 3, torch.qint8)
    assert_true(distprobe.tensor_stats(quantized), quantized.dequantize())
    assert_true(distprobe.tensor_stats(normal(20).as_subclass(Marked)), normal(20))


def _freed():
    tensor = normal(50)[10:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ones(3), "found ndarray; use torch.as_tensor"),
        (lambda: None, "found NoneType"),
        (lambda: torch.empty(3, device="meta"), "meta device has no values"),
        (lambda: torch.zeros(3).byte().view(torch.float4_e2m1fn_x2), "packed dtype"),
        (torch.nn.UninitializedParameter, "no values until"),
        (_freed, "has been freed"),
    ],
)
def test_what_has_no_values_is_refused_with_the_reason(make, message):
    tensor = make()
    with pytest.raises(InputError, match=message):
        distprobe.tensor_stats(tensor)


def test_a_tensor_inside_vmap_is_refused():
    with pytest.raises(InputError, match=r"torch\.func"):
        torch.vmap(distprobe.tensor_stats)(normal(2, 3))


@pytest.mark.parametrize(
    "options",
    [
        *({"sketch": size} for size in (-1, 4097, 64.0, "64", True, None)),
        *({"bounds": edges} for edges in ([1, 0], [0, 0], [math.nan], [math.inf], "12", 3, ["a"])),
        {"histogram": "no"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=f"^{next(iter(options))} is .*; expected"):
        distprobe.tensor_stats(normal(3), **options)


def _dtensors():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    for placement in (Shard(0), Partial()):
        with pytest.raises(InputError, match=r"holds only a part.*full_tensor\(\).*to_local\(\)"):
            distprobe.tensor_stats(DTensor.from_local(normal(4), mesh, [placement]))
    replicated = DTensor.from_local(normal(4), mesh, [Replicate()])
    with pytest.raises(InputError, match="a DTensor does not hold its values"):
        measure(Piece(replicated), StatsOptions())
    return distprobe.tensor_stats(replicated)


def test_a_dtensor_is_measured_only_if_this_rank_holds_all_of_it():
    for stats in run_ranks(_dtensors, 2):
        assert_true(stats, normal(4))
