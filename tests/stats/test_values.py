"""Both kernels against float64 NumPy, for every dtype and form of tensor."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stats.oracle import (
    DTYPES,
    assert_same,
    assert_true,
    hard_values,
    layouts,
    normal,
    random_bits,
)

BOUNDS = (-1e300, -1.5, -1e-40, 0.0, 0.1, 3.0, 1e30)
HARD = hard_values()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_bits_of_any_dtype_give_the_true_row(stats_of, dtype):
    for tensor in (
        random_bits(dtype, 4100),
        random_bits(dtype, 99)[::2],
        normal(50).abs().to(dtype),
    ):
        assert_true(stats_of(tensor, bounds=BOUNDS), tensor, bounds=BOUNDS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_is_read_exactly(stats_of, dtype):
    tensor = torch.arange(-(2**15), 2**15).short().view(dtype)
    for values in (tensor, tensor[tensor.isfinite()]):
        assert_true(stats_of(values, sketch=0), values)


@pytest.mark.parametrize("name", HARD)
def test_hard_values_give_the_true_row(stats_of, name):
    assert_true(stats_of(HARD[name], bounds=BOUNDS), HARD[name], bounds=BOUNDS)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.float64], ids=str
)
def test_strides_make_no_difference(stats_of, dtype):
    for tensor in layouts((normal(4800) * 9).to(dtype)).values():
        assert_true(stats_of(tensor, bounds=BOUNDS), tensor, bounds=BOUNDS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 16), (9, 50), (17, 33), (64, 80), (131, 97)], ids=str)
def test_a_transposed_tensor_of_any_size_gives_the_true_row(stats_of, dtype, shape):
    for values in (normal(*shape).to(dtype), random_bits(dtype, math.prod(shape)).view(shape)):
        assert_true(stats_of(values.T, bounds=BOUNDS), values.T, bounds=BOUNDS)


def test_a_transposed_tensor_of_many_parts_has_the_row_of_its_copy(stats_of):
    tensor = normal(1031, 1027).T
    assert_same(stats_of(tensor), stats_of(tensor.contiguous()))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data(), width=st.sampled_from([16, 32, 64]), repeats=st.integers(1, 40))
def test_any_floats_give_the_true_row(stats_of, data, width, repeats):
    values = data.draw(st.lists(st.floats(width=width), max_size=20))
    tensor = torch.tensor(values, dtype=getattr(torch, f"float{width}")).repeat(repeats)
    assert_true(stats_of(tensor, bounds=BOUNDS), tensor, bounds=BOUNDS)


def test_a_tensor_of_many_parts_gives_the_true_row(stats_of):
    tensor = normal(2**20 + 77) + torch.linspace(0, 50, 2**20 + 77)
    for whole in (tensor, tensor.double() * 10.0 ** (5 * tensor.double().floor())):
        assert_true(stats_of(whole, bounds=(0.0,)), whole, bounds=(0.0,), hashes=False)


@pytest.mark.parametrize("size", [1, 7, 100, 4096])
def test_a_sketch_has_any_length(stats_of, size):
    stats = stats_of(normal(999), sketch=size)
    assert len(stats.sketch) == size
    assert_true(stats, normal(999))


def test_what_is_turned_off_is_none_and_the_rest_is_unchanged(stats_of):
    stats = stats_of(normal(999), histogram=False, sketch=0)
    assert (stats.hist_exp, stats.hist_count, stats.sketch, stats.bound_counts) == (None,) * 4
    assert_true(stats, normal(999))


def test_a_constant_has_no_spread_at_all(stats_of):
    stats = stats_of(torch.full((5000,), 0.1, dtype=torch.float64))
    assert (stats.mean, stats.rms, stats.std) == (0.1, 0.1, 0.0)


def test_a_float32_equal_to_a_bound_as_typed_is_in_the_interval_that_it_closes(stats_of):
    tensor = torch.tensor([-math.inf, 0.1, 0.2, math.nan, math.inf])
    assert stats_of(tensor, bounds=(0.1, 0.2)).bound_counts == [2, 1, 1]
    assert stats_of(tensor.double(), bounds=(0.1, 0.2)).bound_counts == [1, 1, 2]


def test_a_complex_tensor_is_its_real_and_imaginary_parts(stats_of):
    z = torch.view_as_complex(normal(30, 7, 2))
    for tensor in (z, z.T, z.conj(), z.to(torch.complex128)):
        assert_true(stats_of(tensor), torch.view_as_real(tensor.resolve_conj()))
    assert_true(stats_of(z.conj().imag), -z.imag)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_gradient_counts_as_its_dense_form(stats_of):
    weight = normal(50, 9).requires_grad_()
    rows = torch.nn.functional.embedding(torch.arange(200) ** 2 % 50, weight, sparse=True)
    rows.backward(normal(200, 9, seed=1) * (normal(9) > 0))
    assert not weight.grad.is_coalesced()
    dense = weight.grad.to_dense()
    for tensor in (weight.grad, dense.to_sparse(), dense.to_sparse_csr()):
        assert_true(stats_of(tensor, bounds=BOUNDS), dense, bounds=BOUNDS)
    assert_true(stats_of(torch.zeros(3, 4).to_sparse()), torch.zeros(3, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_loss_scale_is_divided_out_as_gradscaler_does(stats_of, dtype):
    tensor = (normal(700) * 1000).to(dtype)
    tensor[3], tensor[4] = math.inf, 0.0
    parameter = torch.zeros(700, requires_grad=True)
    parameter.grad = tensor.float().clone()
    scaler = torch.amp.GradScaler("cpu", init_scale=3000.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([parameter]))
    for scale in (3000.0, torch.tensor(3000.0), torch.tensor([3000.0])):
        assert_true(stats_of(tensor, scale=scale), parameter.grad)


def test_a_scale_that_is_a_power_of_two_leaves_the_unscaled_row(stats_of):
    for tensor in (normal(700).half(), normal(700).double()):
        assert_same(stats_of(tensor * 1024, scale=1024.0), stats_of(tensor))
    for dtype in (torch.float32, torch.float16, torch.int64):
        assert_true(stats_of(random_bits(dtype, 900), scale=1.0), random_bits(dtype, 900))
    assert_true(stats_of(torch.arange(-9, 9).int(), scale=4.0), torch.arange(-9, 9).double() / 4)


def test_a_scale_that_has_collapsed_to_zero_invents_no_nan(stats_of):
    assert_true(stats_of(torch.zeros(20), scale=0.0), torch.zeros(20))


def test_flushing_subnormals_changes_no_row(stats_of):
    tensors = [
        HARD[name] for name in ("subnormal", "near the smallest normal", "subnormal float16")
    ]
    try:
        torch.set_flush_denormal(True)
        found = [stats_of(tensor, sketch=0, bounds=(0.0,)) for tensor in tensors]
    finally:
        torch.set_flush_denormal(False)
    for stats, tensor in zip(found, tensors, strict=True):
        assert_true(stats, tensor, bounds=(0.0,))


def test_torch_modes_change_no_row(stats_of):
    tensor, options = normal(33, 5).to(torch.float8_e5m2), {"sketch": 5, "scale": 7.0}
    torch.set_default_dtype(torch.float16)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            found = stats_of(tensor.clone(), **options)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    assert_true(found, tensor.float() * (1 / 7))
