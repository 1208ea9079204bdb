"""A model that sees later tokens gets its activation scales, and no next-token loss."""

import pytest
import torch
import transformers

from distprobe import capture, generate
from distprobe.workload.data.token_files import map_tokens
from distprobe.workload.model.causality import why_not_causal
from tests.workload.jobs import refusal
from tests.workload.test_evaluate import assert_blocks, evaluate, record_outputs

SIZES = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
# Each class, its config's other keys, and the blocks whose scales are compared.
NOT_CAUSAL = {
    "BertForMaskedLM": ({"intermediate_size": 32}, "bert.encoder.layer"),
    "BertLMHeadModel": ({"intermediate_size": 32}, "bert.encoder.layer"),
    "RobertaModel": ({"intermediate_size": 32}, "encoder.layer"),
    "DistilBertForSequenceClassification": ({"hidden_dim": 32}, "distilbert.transformer.layer"),
}


def saved(name, folder, **keys):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**SIZES, **keys)).eval()
    model.save_pretrained(folder)
    return model


def model_keys(folder, token_folder):
    return ["model=hf", f"model.path={folder}", f"tokenizer={token_folder}/tokenizer.model"]


@pytest.mark.filterwarnings("ignore:.*probe never saw a tensor")
@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_an_encoder_gets_scales_and_no_loss_and_cannot_generate(
    tmp_path, token_folder, capsys, name
):
    config, blocks = NOT_CAUSAL[name]
    model = saved(name, tmp_path / "model", **config)
    keys = model_keys(tmp_path / "model", token_folder)
    more = [f"data.path={token_folder}", "data.window=12", "eval.perplexity=true", "+probe=health"]
    result = evaluate(tmp_path / "run", *keys, *more)
    assert (result["causal"], result["loss"], result["sliding"]) == (False, None, None)
    assert "no loss: the model is not causal" in capsys.readouterr().out

    ids = torch.tensor(map_tokens(token_folder, "val").astype("int64"))
    outputs = record_outputs(model.get_submodule(blocks), blocks)
    with torch.no_grad():
        model(torch.stack([ids[start : start + 12] for start in result["starts"]]))
    assert_blocks(result, outputs)
    error = refusal(generate.main, capsys, *keys, "prompt=the cat", f"output={tmp_path}/out")
    assert "not a causal language model" in error


def test_an_encoder_decoder_gets_the_scales_of_both_stacks_and_is_not_trained(
    tmp_path, token_folder, capsys
):
    saved("T5ForConditionalGeneration", tmp_path / "model", d_ff=32, num_decoder_layers=1)
    keys = [
        *model_keys(tmp_path / "model", token_folder),
        f"data.path={token_folder}",
        "data.window=12",
    ]
    result = evaluate(tmp_path / "run", *keys)
    assert result["loss"] is None
    assert {block["name"].split(".")[0] for block in result["blocks"]} == {"encoder", "decoder"}
    assert "would see its own targets" in refusal(
        capture.main, capsys, *keys, f"run_dir={tmp_path}/b"
    )


def test_a_masked_model_loads_without_its_next_sentence_head(tmp_path, token_folder):
    config = saved("BertForPreTraining", tmp_path / "model", intermediate_size=32).config
    config.architectures = ["BertForMaskedLM"]
    config.save_pretrained(tmp_path / "model")
    keys = [*model_keys(tmp_path / "model", token_folder), f"data.path={token_folder}"]
    (note,) = evaluate(tmp_path / "run", *keys, "data.window=12")["notes"]
    assert "it is a BertForMaskedLM" in note


def test_bert_as_a_decoder_keeps_its_loss(tmp_path, token_folder):
    model = saved("BertLMHeadModel", tmp_path / "model", intermediate_size=32, is_decoder=True)
    keys = [
        *model_keys(tmp_path / "model", token_folder),
        f"data.path={token_folder}",
        "data.window=12",
    ]
    result = evaluate(tmp_path / "run", *keys, "eval.windows=1")
    ids = torch.tensor(map_tokens(token_folder, "val")[None, :13].astype("int64"))
    assert result["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


class Attending(torch.nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.embed, self.causal = torch.nn.Embedding(50, 50), causal

    def forward(self, ids):
        x = torch.nn.functional.dropout(self.embed(ids), 0.1) / 5
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=self.causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_any_model_is_judged_by_its_logits_and_no_random_number_is_used_up(dtype):
    torch.manual_seed(0)
    models = [Attending(causal).to(dtype) for causal in (True, False)]
    config = transformers.MixtralConfig(**SIZES, intermediate_size=32, num_key_value_heads=2)
    models.append(
        transformers.MixtralForCausalLM(config)
        .eval()
        .to(torch.float32 if dtype == torch.float64 else dtype)
    )
    state = torch.get_rng_state()
    reasons = [why_not_causal(model, torch.arange(16) * 3) for model in models]
    assert reasons == [None, "its logits change when later tokens do", None]
    assert torch.equal(state, torch.get_rng_state())
