"""`workload=eval` against direct calculations."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from distprobe import capture
from distprobe.workload.config import GptSizes
from distprobe.workload.model.gpt import GPT
from tests.ranks import run_ranks
from tests.workload.jobs import SIZES, jsonl, refusal, run, sentences


def evaluate(run_dir, *keys):
    run("workload=eval", "merge=false", f"run_dir={run_dir}", *keys)
    return json.loads((run_dir / "eval.json").read_text(), parse_constant=pytest.fail)


def assert_blocks(result, outputs, rel=1e-5):
    assert [block["name"] for block in result["blocks"]] == list(outputs)
    for block, output in zip(result["blocks"], outputs.values(), strict=True):
        values = output.double().numpy()
        assert block["numel"] == block["finite"] == values.size
        assert block["rms"] == pytest.approx(np.sqrt(np.mean(values**2)), rel=rel)
        assert block["abs_max"] == pytest.approx(np.abs(values).max(), rel=rel)


def record_outputs(blocks, prefix):
    outputs = {}
    for index, block in enumerate(blocks):

        def keep(module, inputs, output, name=f"{prefix}.{index}"):
            outputs[name] = output[0] if isinstance(output, tuple) else output

        block.register_forward_hook(keep)
    return outputs


@torch.no_grad()
def test_distilgpt2_matches_a_direct_transformers_calculation(tmp_path, distilgpt2):
    import transformers

    texts = sentences(20)
    (tmp_path / "val.jsonl").write_text(jsonl(texts, "body"), encoding="utf-8")
    data = [f"data.path={tmp_path}/val.jsonl", "data.text_field=body", "data.max_tokens=100"]
    keys = ["model=hf", f"model.path={distilgpt2}", "data.window=15", "eval.windows=5"]
    result = evaluate(tmp_path / "run", *data, *keys)

    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    model = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2).eval()
    ids = [i for text in texts for i in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]
    rows = torch.tensor([ids[start : start + 16] for start in (0, 21, 42, 63, 84)])
    assert result["loss"] == pytest.approx(model(rows, labels=rows).loss.item(), rel=1e-5)
    outputs = record_outputs(model.transformer.h, "transformer.h")
    model(rows[:, :-1])
    assert_blocks(result, outputs)
    shards = pd.read_parquet(tmp_path / "run" / "shards")
    assert set(shards.name) == {*outputs, "loss"} and set(shards.step) == {0, 1}


EVERYTHING = ["eval.windows=11", "eval.backward=true", "eval.perplexity=true", "eval.stride=5"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, checkpoint, token_folder):
    folder = tmp_path_factory.mktemp("eval")
    return folder, evaluate(
        folder, f"checkpoint={checkpoint}", f"data.path={token_folder}", *EVERYTHING
    )


@torch.no_grad()
def test_the_built_in_model_matches_a_direct_calculation(alone, checkpoint, token_folder):
    folder, result = alone
    model = GPT(
        GptSizes(2, 4, 16, 16), len(load_file(checkpoint / "model.safetensors")["head.weight"]), 0
    )
    model.load_state_dict(load_file(checkpoint / "model.safetensors"))
    ids = torch.tensor(np.fromfile(token_folder / "val.bin", "<u2").astype(int))

    losses = []
    for target in range(1, len(ids)):
        end = min(16 + 5 * math.ceil(max(target - 16, 0) / 5), len(ids) - 1)
        losses.append(F.cross_entropy(model(ids[None, end - 16 : target])[0, -1], ids[target]))
    assert result["sliding"]["targets"] == len(losses)
    assert result["sliding"]["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)

    rows = torch.stack([ids[start : start + 17] for start in result["starts"]])
    outputs = record_outputs(model.layers, "layers")
    loss = F.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:])
    assert result["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_blocks(result, outputs)

    with torch.enable_grad():
        F.cross_entropy(model(rows[8:, :-1]).transpose(1, 2), rows[8:, 1:]).backward()
    grads = pd.read_parquet(folder / "shards").query("kind == 'grad' and step == 2")
    expected = {name: p.grad.norm().item() for name, p in model.named_parameters()}
    assert dict(zip(grads.name, grads.l2, strict=True)) == pytest.approx(expected, rel=1e-4)


def evaluate_in_layouts(root, *keys):
    for layout in ("ddp", "fsdp", "fsdp_tp"):
        run("workload=eval", "merge=false", f"parallel={layout}", f"run_dir={root / layout}", *keys)


def test_many_ranks_give_the_figures_of_one(tmp_path, alone, checkpoint, token_folder):
    keys = [f"checkpoint={checkpoint}", f"data.path={token_folder}", *EVERYTHING]
    run_ranks(evaluate_in_layouts, 4, tmp_path, *keys)
    for layout in ("ddp", "fsdp", "fsdp_tp"):
        result = json.loads((tmp_path / layout / "eval.json").read_text())
        assert result["loss"] == pytest.approx(alone[1]["loss"], rel=1e-5)
        assert result["sliding"] == pytest.approx(alone[1]["sliding"], rel=1e-5)
        blocks = pd.DataFrame(result["blocks"]), pd.DataFrame(alone[1]["blocks"])
        pd.testing.assert_frame_equal(*blocks, rtol=1e-5)
    # The test for causality runs a forward first, and must leave FSDP's root sharded.
    shards = pd.read_parquet(tmp_path / "fsdp/shards")
    rows = shards.query("kind == 'grad' and step == 0 and name == 'head.weight'")
    whole = load_file(checkpoint / "model.safetensors")["head.weight"]
    assert (len(rows), rows.numel.sum()) == (4, whole.numel())


def test_the_dtype_is_the_one_asked_for(tmp_path, alone, checkpoint, token_folder):
    keys = [f"checkpoint={checkpoint}", f"data.path={token_folder}", "eval.windows=11"]
    result = evaluate(tmp_path, *keys, "eval.dtype=bfloat16")
    assert alone[1]["loss"] != result["loss"] == pytest.approx(alone[1]["loss"], rel=0.05)
    assert set(pd.read_parquet(tmp_path / "shards").query("kind != 'logged'").dtype) == {"bfloat16"}


def test_a_nan_weight_shows_in_its_block_and_after(tmp_path, checkpoint, corpus, capsys):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    weights["layers.1.mlp.down.weight"][3, 0] = math.nan
    save_file(weights, copy / "model.safetensors")
    result = evaluate(tmp_path / "run", f"checkpoint={copy}", f"data.path={corpus}")
    assert [b["finite"] / b["numel"] for b in result["blocks"]] == [1, 15 / 16]
    assert result["loss"] is None and "has changed since" in capsys.readouterr().out


def test_keys_that_do_not_fit_are_listed_unless_allowed(tmp_path, checkpoint, corpus, capsys):
    weights = load_file(checkpoint / "model.safetensors")
    weights["stray.weight"] = weights.pop("norm.bias")
    torch.save({"model": {f"module.{k}": v for k, v in weights.items()}}, tmp_path / "last.pt")
    keys = [
        *SIZES,
        f"checkpoint={tmp_path}/last.pt",
        f"tokenizer={checkpoint}",
        f"data.path={corpus}",
    ]
    job = ["workload=eval", *keys, f"run_dir={tmp_path}/run"]
    error = refusal(capture.main, capsys, *job)
    assert "missing keys: norm.bias; unexpected keys: stray.weight" in error
    assert "should be [8]" in refusal(capture.main, capsys, *job, "model.dim=8")
    assert "norm.bias" in evaluate(tmp_path / "run", *keys, "allow_key_mismatch=true")["notes"][0]


def test_a_hugging_face_model_takes_other_weights_strictly(tmp_path, token_folder, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=320, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    tuned = transformers.GPT2LMHeadModel(config)
    tuned.save_pretrained(tmp_path / "tuned")
    torch.save(tuned.state_dict(), tmp_path / "tuned.pt")
    data = [f"tokenizer={token_folder}", f"data.path={token_folder}"]
    keys = [*data, f"model.path={tmp_path}/base", f"checkpoint={tmp_path}/tuned.pt"]
    direct = evaluate(tmp_path / "a", *data, f"checkpoint={tmp_path}/tuned")
    assert evaluate(tmp_path / "b", *keys)["blocks"] == direct["blocks"]

    torch.save(
        {k: v for k, v in tuned.state_dict().items() if "ln_f.b" not in k}, tmp_path / "tuned.pt"
    )
    error = refusal(capture.main, capsys, "workload=eval", *keys, f"run_dir={tmp_path}/c")
    assert "missing keys: transformer.ln_f.bias" in error


class Bigram(torch.nn.Module):
    def __init__(self, vocab_size, scale):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, vocab_size)
        self.scale = scale

    def forward(self, tokens):
        return {"logits": self.table(tokens) * self.scale}


def test_a_target_model_is_built_from_its_keys(tmp_path, token_folder, capsys):
    keys = [f"model._target_={__name__}.Bigram", "+model.scale=0", f"data.path={token_folder}"]
    assert evaluate(tmp_path, *keys, "+model.vocab_size=400")["loss"] == pytest.approx(
        math.log(400)
    )
    job = ["workload=eval", *keys, f"run_dir={tmp_path}"]
    assert "embedding has 99 rows" in refusal(capture.main, capsys, *job, "+model.vocab_size=99")
    assert "vocab_size" in refusal(capture.main, capsys, *job)


def test_a_second_evaluation_keeps_the_first(tmp_path, checkpoint, corpus):
    keys = [f"checkpoint={checkpoint}", f"data.path={corpus}"]
    first = evaluate(tmp_path, *keys)
    assert evaluate(tmp_path, *keys, "eval.windows=2") != first
    assert json.loads((tmp_path / "attempts/0000/eval.json").read_text()) == first
