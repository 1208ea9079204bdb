"""Correct modules raise nothing, and small faults are named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from tests.reference.jobs import (
    DTYPES,
    Lambda,
    RegisteredRms,
    Rms,
    check,
    check_one,
    draw,
    loss_of,
    stack,
)


def tokens(*shape, high):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def masked_softmax(m, x):
    hidden = torch.ones(x.shape[-2:], dtype=torch.bool).triu()
    return (x + hidden.to(x.dtype) * torch.finfo(x.dtype).min).softmax(-1)


def variance_the_bad_way(m, x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


ROWS = draw(4, 16, 32)
CORRECT = {
    "linear": lambda: (nn.Linear(32, 8), ROWS),
    "long dot products": lambda: (nn.Linear(4096, 4), draw(8, 4096) + 1),
    "outliers": lambda: (nn.Linear(32, 32), ROWS * (2 * draw(32)).exp()),
    "layer norm of many rows": lambda: (nn.LayerNorm(16), draw(2048, 16)),
    "layer norm far from zero": lambda: (nn.LayerNorm(32), ROWS + 300),
    "rms norm near its eps": lambda: (nn.RMSNorm(32), ROWS * 3e-4),
    "functional rms norm": lambda: (Lambda(lambda m, x: F.rms_norm(x, (32,))), ROWS * 3e-4),
    "eps from the dtype": lambda: (
        Lambda(lambda m, x: x / (x.abs() + torch.finfo(x.dtype).eps)),
        ROWS,
    ),
    "custom function": lambda: (Rms(32), ROWS),
    "registered function": lambda: (RegisteredRms(32), ROWS),
    "gelu's tails": lambda: (nn.GELU(), ROWS * 4),
    "tanh gelu": lambda: (nn.GELU("tanh"), ROWS * 4),
    "tiny values": lambda: (Lambda(lambda m, x: x * x * 100), ROWS * 1e-3),
    "cancellation": lambda: (Lambda(variance_the_bad_way), ROWS + 30),
    "mask of the dtype's minimum": lambda: (Lambda(masked_softmax), ROWS),
    "few embeddings": lambda: (nn.Embedding(3, 8), tokens(2048, high=3)),
    "convolution": lambda: (nn.Conv2d(4, 4, 3), draw(2, 4, 12, 12)),
    "wide depthwise convolution": lambda: (nn.Conv2d(4, 4, 9, groups=4), draw(2, 4, 24, 24)),
    "batch norm": lambda: (nn.BatchNorm1d(16), ROWS),
    "pooling": lambda: (nn.MaxPool1d(2), ROWS),
    "attention": lambda: (
        Lambda(lambda m, x: m.a(x, x, x), a=nn.MultiheadAttention(32, 4)),
        ROWS,
    ),
    "encoder layer": lambda: (nn.TransformerEncoderLayer(32, 4, 32, 0.0), ROWS),
    "attention far from zero": lambda: (
        Lambda(lambda m, *x: F.scaled_dot_product_attention(*x, is_causal=True)),
        *(draw(1, 1, 256, 32, seed=seed) + 2 * seed for seed in range(3)),
    ),
    "saturated gate": lambda: (nn.GLU(), ROWS * 4),
    "wide padding": lambda: (nn.ReplicationPad2d(20), ROWS[:1]),
    "upsampling": lambda: (nn.Upsample(scale_factor=7, mode="linear"), draw(1, 2, 400)),
    "few bags": lambda: (nn.EmbeddingBag(4, 8), tokens(200, 10, high=4)),
    "recurrence": lambda: (nn.GRU(32, 8), ROWS),
    "packed sequence": lambda: (
        Lambda(lambda m, x: m.rnn(pack_sequence([x[0], x[1, :5]]))[0].data, rnn=nn.RNN(32, 8)),
        ROWS,
    ),
    "in place": lambda: (nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True)), ROWS),
    "cross entropy": lambda: (nn.CrossEntropyLoss(), ROWS[0] * 3, tokens(16, high=32)),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_correct_modules_are_within_the_tolerance(tmp_path, dtype):
    torch.manual_seed(0)
    built = {name: make() for name, make in CORRECT.items()}

    def forward(model):
        outputs = []
        for name, (_, *inputs) in built.items():
            inputs = [
                x.to(dtype).clone().requires_grad_() if x.is_floating_point() else x for x in inputs
            ]
            output = getattr(model, name)(*inputs)
            outputs += output if isinstance(output, tuple) else [output]
        return tuple(outputs)

    model = Lambda(forward, **{name: case[0] for name, case in built.items()}).to(dtype)
    found = check(tmp_path, model)
    assert (found.wrong, found.skipped) == (set(), {})
    for name in CORRECT:
        slots = [slot for module, slot in found.checked if module.split(".")[0] == name]
        assert {slot.split(".")[0] for slot in slots} >= {"output", "grad"}, name


@pytest.mark.parametrize(
    ("family", "dtype", "autocast"),
    [
        ("Llama", torch.float32, None),
        ("Llama", torch.bfloat16, None),
        ("Llama", torch.float32, torch.float16),
        ("GPT2", torch.float16, None),
        ("GPT2", torch.float32, torch.bfloat16),
    ],
)
def test_hugging_face_models_raise_nothing(tmp_path, family, dtype, autocast):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    if family == "Llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=48, num_key_value_heads=2)
        model, attention = transformers.LlamaForCausalLM(config), "model.layers.0.self_attn"
    else:
        config = transformers.GPT2Config(**sizes, attn_pdrop=0, attn_implementation="eager")
        model, attention = transformers.GPT2LMHeadModel(config), "transformer.h.0.attn"
    padded = torch.ones(2, 12, dtype=torch.long)
    padded[0, :3] = 0
    model = Lambda(lambda m, x: m.hf(x, attention_mask=padded, labels=x).loss, hf=model.to(dtype))
    found = check(tmp_path, model, tokens(2, 12, high=50), autocast=autocast)
    assert found.wrong == set()
    assert all("drop" in name for name in found.skipped)
    slots = {slot for name, slot in found.checked if name == f"hf.{attention}"}
    assert slots >= {"o_proj.input", "grad.k_proj.output"} or slots >= {"grad.c_attn.output"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [Rms, RegisteredRms])
def test_a_backward_that_drops_a_term_is_named_and_nothing_else(tmp_path, kind, dtype):
    model = stack(kind(32), kind(32, drops_term=True), kind(32)).to(dtype)
    found = check(tmp_path, model, ROWS.to(dtype))
    assert found.wrong == {("2.norm", "grad.input")}
    if dtype == torch.bfloat16:
        (finding,) = found.findings()
        assert (finding.severity, finding.step, finding.name) == ("error", 0, "2.norm")
        assert f"the backward of 2.norm ({kind.__name__})" in finding.message


@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.float32, 2e-4), (torch.bfloat16, 0.15), (torch.float16, 0.02)]
)
def test_one_element_off_by_a_share_of_the_typical_is_placed(tmp_path, dtype, share):
    torch.manual_seed(0)
    layer = nn.Linear(256, 256).to(dtype)

    def forward(x):
        y = F.linear(x, layer.weight, layer.bias)
        y.data[17, 101] += share * y.data.std()
        return y

    layer.forward = forward
    found = check_one(tmp_path, layer, draw(128, 256).to(dtype))
    assert found.wrong == {("it", "output")}
    assert [row["worst_index"] for row in found.errors if row["slot"] == "output"] == [[17, 101]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_saturated_attention_is_wrong_only_where_torchs_kernel_is(tmp_path, dtype):
    def attend(m, *inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True)

    x = (ROWS[None] * 5).to(dtype)
    slopes = []
    for query in (x, x.double()):
        value = query.clone().requires_grad_()
        slopes += torch.autograd.grad(loss_of(attend(None, query, query.flip(2), value)), value)
    # In float16, torch 2.8's CPU kernel is off by 4% here, a hundred times as far as 2.13's.
    off = (slopes[0] - slopes[1]).abs().max() > 0.02 * slopes[1].abs().max()
    found = check_one(tmp_path, Lambda(attend), x, x.flip(2), x)
    assert len(found.checked) == 4
    assert found.wrong == ({("it", "grad.2")} if off else set())


def test_a_constant_gradient_that_cancels_or_drifts_is_within_the_tolerance(tmp_path):
    torch.manual_seed(0)
    norm, convolution = nn.InstanceNorm2d(4), nn.Conv2d(4, 4, 3, padding=1)
    both = Lambda(lambda m, x: m.norm(x) + m.convolution(x), norm=norm, convolution=convolution)
    found = check_one(tmp_path, both, draw(8, 4, 32, 32), loss=lambda y: y.mean() * 7.3)
    assert found.checked >= {("it.norm", "grad.input"), ("it.convolution", "grad.bias")}
    assert found.wrong == set()


def test_a_float32_module_under_autocast_keeps_the_float32_tolerance(tmp_path):
    norm = nn.LayerNorm(32)
    norm.forward = lambda x: F.layer_norm(x, (32,), norm.weight, norm.bias, 1e-3)
    assert ("it", "output") in check_one(tmp_path, norm, ROWS, autocast=torch.bfloat16).wrong


def test_a_kernel_that_is_secretly_narrower_is_wrong_and_an_open_cast_is_not(tmp_path):
    layer = nn.Linear(32, 32, bias=False)
    layer.forward = lambda x: F.linear(x.bfloat16(), layer.weight.bfloat16()).float()
    assert ("it", "output") in check_one(tmp_path / "a", layer, ROWS).wrong
    openly = Lambda(lambda m, x: F.linear(x.bfloat16(), m.w.bfloat16()).float(), w=layer.weight)
    found = check_one(tmp_path / "b", openly, ROWS)
    assert found.wrong == set()
    assert {row["dtype"] for row in found.errors} == {"bfloat16"}


def test_a_lower_matmul_precision_that_the_job_asked_for_is_allowed(tmp_path):
    torch.set_float32_matmul_precision("medium")
    try:
        found = check_one(tmp_path, nn.Linear(256, 256), draw(128, 256))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(found.checked) == 4
    assert found.wrong == set()


def test_a_nan_is_wrong_unless_the_dtype_overflowed(tmp_path):
    layer = nn.Linear(32, 32).half()
    layer.forward = lambda x: F.linear(x, layer.weight).index_fill(2, torch.tensor(1), torch.nan)
    assert ("it", "output") in check_one(tmp_path / "a", layer, ROWS.half()).wrong
    found = check_one(tmp_path / "b", Lambda(lambda m, x: x.exp() / x.exp()), ROWS.half() * 8)
    assert (found.wrong, found.skipped) == (set(), {"it": "its values overflowed the dtype"})


def test_a_choice_that_rounding_tips_is_not_called_wrong(tmp_path):
    def route(m, x):
        return x.gather(-1, (x / 50).softmax(-1).topk(2).indices)

    found = check_one(tmp_path, Lambda(route), ROWS.bfloat16())
    assert found.wrong == set()
    assert "rounding can tip" in found.skipped["it"]
