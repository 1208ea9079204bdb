"""Small jobs and corpora for the workloads' tests."""

import codecs
import json
import random
from pathlib import Path

from distprobe import capture

FROZEN = Path(__file__).parent / "frozen"
SIZES = ["model.n_layers=2", "model.n_heads=4", "model.dim=16", "model.context=16"]
SMALL = [*SIZES, "data.vocab_size=320", "train.batch_size=7", "train.max_steps=4", "merge=false"]

# The same lines as people's tools save them.
SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16_be_no_bom": lambda text: text.encode("utf-16-be"),
    "blank_lines": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "no_final_newline": lambda text: text.rstrip("\n").encode(),
}


def sentences(count=300, seed=0):
    rng = random.Random(seed)
    who, does = ["the cat", "a dog", "the café", "my rank"], ["sees", "likes", "chases", "merges"]
    return [f"{rng.choice(who)} {rng.choice(does)} {rng.choice(who)}." for _ in range(count)]


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts)


def run(*arguments):
    assert capture.main([str(argument) for argument in arguments]) == 0


def refusal(main, capsys, *arguments):
    """The one line with which `main` refuses `arguments`."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 2
    error = capsys.readouterr().err
    assert error.startswith("distprobe: ") and error.count("\n") == 1, error
    return error
