import pytest

from distprobe import tokens
from tests.workload.jobs import SMALL, jsonl, run, sentences


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    path.write_text(jsonl(sentences()), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def token_folder(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("data") / "tokens"
    assert tokens.main([f"data.path={corpus}", "data.vocab_size=320", f"output={folder}"]) == 0
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, token_folder):
    """A built-in model that has learnt the corpus's grammar."""
    folder = tmp_path_factory.mktemp("trained")
    longer = ["train.max_steps=150", "train.lr=0.01", "steps=0"]
    run(*SMALL, *longer, f"data.path={token_folder}", f"run_dir={folder}")
    return folder / "checkpoints" / "step-000150"


def _download(name, patterns):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(name, allow_patterns=patterns)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


@pytest.fixture(scope="session")
def distilgpt2():
    pytest.importorskip("transformers")
    names = ["config.json", "generation_config.json", "model.safetensors", "merges.txt"]
    return _download("distilgpt2", [*names, "tokenizer*.json", "vocab.json"])


@pytest.fixture(scope="session")
def t5_spiece():
    return f"{_download('t5-small', ['spiece.model'])}/spiece.model"
