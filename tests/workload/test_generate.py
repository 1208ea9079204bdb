"""`distprobe.generate`: what it writes, and what it refuses."""

import hashlib
import json
import math
import shutil
from collections import Counter

import pytest
import torch

from distprobe import generate
from distprobe.workload.data.tokenizer import load_tokenizer
from distprobe.workload.model.sampling import sampler
from tests.workload.jobs import FROZEN, SAVED_AS, jsonl, refusal


def written(output, *keys):
    assert generate.main([f"output={output}", *keys]) == 0
    return json.loads((output / "samples.json").read_text(), parse_constant=pytest.fail)


@torch.no_grad()
def test_distilgpt2s_greedy_text_is_that_of_transformers(tmp_path, distilgpt2, capsys):
    import transformers

    prompt = "In the beginning, ${God} said: [let there be"
    keys = ["model=hf", f"model.path={distilgpt2}", f"prompt={prompt}", "max_new_tokens=12"]
    sample = written(tmp_path, *keys)["samples"][0]

    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    model = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2).eval()
    inputs = tokenizer(prompt, return_tensors="pt")
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])
    assert sample["greedy"]["text"] == expected
    assert expected in capsys.readouterr().out
    assert expected in (tmp_path / "samples.txt").read_text()
    top = model(**inputs).logits[0, -1].softmax(0).topk(5)
    assert [piece["id"] for piece in sample["next_pieces"]] == top.indices.tolist()
    chances = [piece["probability"] for piece in sample["next_pieces"]]
    assert chances == pytest.approx(top.values.tolist(), rel=1e-4)


def test_a_trained_model_finishes_its_sentence(tmp_path, checkpoint):
    report = written(tmp_path, f"checkpoint={checkpoint.parent.parent}", "prompt=the cat likes")
    greedy = report["samples"][0]["greedy"]
    assert greedy["stop"] == "eos" and greedy["prefix_kept"] and greedy["text"].endswith(".")
    for name, found in [
        ("model.safetensors", *report["checkpoint"]["sha256"].values()),
        ("tokenizer.model", report["tokenizer"]["sha256"]),
    ]:
        assert found == hashlib.sha256((checkpoint / name).read_bytes()).hexdigest()


def test_a_version_1_checkpoint_still_writes(tmp_path):
    report = written(tmp_path, f"checkpoint={FROZEN}/v1/checkpoint", "prompt=the cat")
    assert report["samples"][0]["greedy"]["text"] == "the cat likes the cat."


def test_a_sample_depends_on_its_seed_alone(tmp_path, checkpoint):
    keys = [f"checkpoint={checkpoint}", "prompt=the", "temperature=5", "top_k=0"]
    texts = [
        written(tmp_path, *keys, f"seed={s}")["samples"][0]["sample"]["ids"] for s in (1, 2, 1)
    ]
    assert texts[0] == texts[2] != texts[1]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 0, 1, [0.5, 0.3, 0.15, 0.05]),
        (0.5, 0, 1, [0.25, 0.09, 0.0225, 0.0025]),
        (1, 2, 1, [0.5, 0.3, 0, 0]),
        (1, 0, 0.9, [0.5, 0.3, 0.15, 0]),
        (1, 0, 0, [1, 0, 0, 0]),
        (1e-300, 0, 1, [1, 0, 0, 0]),
    ],
)
def test_draws_follow_temperature_top_k_and_top_p(temperature, top_k, top_p, weights):
    draw, logits = sampler(temperature, top_k, top_p, 0), torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    counts = Counter(draw(logits) for _ in range(3000))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    shares = [counts[token] / 3000 for token in range(4)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)


class Stubborn(torch.nn.Module):
    """Prefers the tokens in `likes`, the first most, whatever it has read."""

    def __init__(self, likes, strength=100.0):
        super().__init__()
        self.logits = torch.zeros(400)
        self.logits[likes] = strength * torch.arange(len(likes), 0, -1)

    def forward(self, tokens):
        return self.logits.expand(*tokens.shape, -1)


def stubborn(output, tokenizer, likes, *keys):
    model = [
        f"model._target_={__name__}.Stubborn",
        f"model.likes={likes}",
        f"tokenizer={tokenizer}",
    ]
    return written(output, *model, "prompt=the cat", "max_new_tokens=6", *keys)["samples"][0]


def test_pad_unk_bos_and_spare_rows_are_never_emitted(tmp_path, token_folder):
    sample = stubborn(tmp_path, token_folder, [399, 3, 0, 1, 270])
    assert sample["greedy"]["ids"] == sample["sample"]["ids"] == [270] * 6


def test_each_stop_has_its_reason(tmp_path, token_folder):
    def stop(*arguments):
        greedy = stubborn(tmp_path, token_folder, *arguments)["greedy"]
        return greedy["stop"], len(greedy["ids"])

    room = len(load_tokenizer(token_folder).encode(["the cat"])[0]) + 2
    assert stop([2]) == ("eos", 0)
    assert stop([270]) == ("token_limit", 6)
    assert stop([270], f"context={room}") == ("context_limit", 2)
    assert stop([270], f"model.strength={math.nan}") == ("non_finite", 0)


def test_broken_bytes_are_flagged_and_control_bytes_are_spelt_out(tmp_path, token_folder, capsys):
    first_byte = 4
    assert (
        stubborn(tmp_path, token_folder, [first_byte + 0xE2])["greedy"]["replacement_characters"]
        == 6
    )
    assert "6 replacement characters" in capsys.readouterr().out
    stubborn(tmp_path, token_folder, [first_byte + 0x1B])
    assert "\x1b" not in capsys.readouterr().out


def test_a_prefix_that_the_decoder_rewrites_is_flagged(tmp_path, capsys):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"the cat": 0, "s": 1, "end": 2}, "end")
    )
    steps = [tokenizers.decoders.Fuse(), tokenizers.decoders.Replace("cats", "dogs")]
    words.decoder = tokenizers.decoders.Sequence(steps)
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    fast.save_pretrained(tmp_path / "odd")
    assert not stubborn(tmp_path, tmp_path / "odd", [1])["greedy"]["prefix_kept"]
    assert "the prompt was not kept" in capsys.readouterr().out


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_prompt_file_reads_as_a_clean_one_does(tmp_path, checkpoint, variant):
    prompts = ["the café", "a dog sees"]
    for name, text in [("p.txt", "\n".join(prompts) + "\n"), ("p.jsonl", jsonl(prompts, "prompt"))]:
        (tmp_path / name).write_bytes(SAVED_AS[variant](text))
        report = written(tmp_path, f"checkpoint={checkpoint}", f"prompt_file={tmp_path / name}")
        assert [sample["prompt"] for sample in report["samples"]] == prompts


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("a▁b", "does not round-trip"), ("the cat " * 20, "does not fit"), ("''", "is empty")],
)
def test_a_prompt_that_cannot_be_continued_is_refused(
    tmp_path, checkpoint, capsys, prompt, message
):
    keys = [f"checkpoint={checkpoint}", f"prompt={prompt}", f"output={tmp_path}/out"]
    assert message in refusal(generate.main, capsys, *keys)
    assert not (tmp_path / "out").exists()


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry["special_ids"].update(eos=1), "has special_ids"),
        (lambda entry: entry.update(vocab_size=999), "has vocab_size"),
    ],
)
def test_each_link_of_the_chain_is_checked(tmp_path, checkpoint, capsys, change, message):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    keys = [f"checkpoint={copy}", "prompt=the", f"output={tmp_path}/out"]
    other = FROZEN / "v1/tokens/tokenizer.model"
    assert "was trained with" in refusal(generate.main, capsys, *keys, f"tokenizer={other}")

    rewrite(copy / "tokens.json", lambda manifest: change(manifest["tokenizer"]))
    assert "token manifest" in refusal(generate.main, capsys, *keys)
    digest = hashlib.sha256((copy / "tokens.json").read_bytes()).hexdigest()
    rewrite(copy / "trainer.json", lambda record: record["sha256"].update({"tokens.json": digest}))
    assert message in refusal(generate.main, capsys, *keys)
    shutil.copyfile(other, copy / "tokenizer.model")
    assert "tokenizer.model has SHA-256" in refusal(generate.main, capsys, *keys)
