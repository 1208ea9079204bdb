"""Checks that a checkpoint's embedding has a row for each piece of the tokenizer beside it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from distprobe.checkpoint.manifest.records import TensorRecord
from distprobe.checkpoint.problems import Problem, collect_problems, corrupt, parsing
from distprobe.checkpoint.read.index import MAX_JSON
from distprobe.checkpoint.read.pieces import without_rank_number
from distprobe.checkpoint.read.roles import is_token_table
from distprobe.format.text import open_text, read_json

_SENTENCEPIECE = re.compile(r"(tokenizer|spiece|sentencepiece.*|spm)\.model")


def _vocabulary_size(ids: Any) -> int:
    return max((number for number in ids if type(number) is int), default=-1) + 1


def _tokenizer_json(path: Path) -> int:
    tokenizer = read_json(path)
    vocab = tokenizer.get("model", {}).get("vocab", [])
    size = len(vocab) if isinstance(vocab, list) else _vocabulary_size(vocab.values())
    return max(size, _vocabulary_size(token["id"] for token in tokenizer.get("added_tokens", [])))


def _id_table(path: Path) -> int:
    table = read_json(path)
    return _vocabulary_size(table.values()) if isinstance(table, dict) else len(table)


def _lines(path: Path) -> int:
    with open_text(path, errors="replace") as file:
        return sum(line != "\n" for line in file)


def _model_file(path: Path) -> int:
    import sentencepiece

    data = path.read_bytes()
    # Llama 3 keeps a tiktoken table under SentencePiece's file name.
    if re.match(rb"[A-Za-z0-9+/=]+ 0\r?\n", data):
        return _lines(path)
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=data).vocab_size()
    except (RuntimeError, OSError, ValueError):
        if _SENTENCEPIECE.fullmatch(path.name):
            raise corrupt("it does not load as a SentencePiece model") from None
        return 0


_COUNTERS = {
    "tokenizer.json": _tokenizer_json,
    "vocab.json": _id_table,
    "added_tokens.json": _id_table,
    "vocab.txt": _lines,
}


def _embedding(tensors: Sequence[TensorRecord]) -> tuple[TensorRecord, int] | None:
    """The token embedding and its rows. Of several, the largest, to avoid a false alarm."""
    matrices = [t for t in tensors if t.weight and len(t.shape) == 2 and not t.piece]
    tables = [t for t in matrices if is_token_table(t.name.replace(".base_layer", ""))]
    tables = tables or [t for t in matrices if t.name.endswith("lm_head.weight")]
    # Tensor-parallel ranks may each have saved some of its rows.
    rows: Counter[tuple[str, str]] = Counter()
    for table in {(t.file, t.name): t for t in tables}.values():
        rows[without_rank_number(table.file), table.name] += table.shape[0]
    sized = [(table, rows[without_rank_number(table.file), table.name]) for table in tables]
    return max(sized, key=lambda pair: pair[1], default=None)


def vocabulary_problems(
    files: Mapping[str, Path], tensors: Sequence[TensorRecord]
) -> list[Problem]:
    """Compare each folder's tokenizer with its embedding. `files` must leave out damaged ones."""
    problems: list[Problem] = []
    largest: dict[PurePosixPath, tuple[int, str]] = {}
    for name, path in files.items():
        counter = _model_file if name.endswith(".model") else _COUNTERS.get(path.name)
        if counter is None:
            continue
        folder = PurePosixPath(name).parent
        folder = folder.parent if folder.name == "tokenizer" else folder
        with collect_problems(problems, name), parsing("the tokenizer"):
            if path.stat().st_size <= MAX_JSON:
                largest[folder] = max(largest.get(folder, (0, "")), (counter(path), name))
    for folder, (pieces, name) in largest.items():
        found = _embedding([t for t in tensors if PurePosixPath(t.file).parent == folder])
        if found and pieces > found[1]:
            message = (
                f"the tokenizer has {pieces:,} pieces and {found[0].name} has {found[1]:,} rows; "
                "use the tokenizer that the model was trained with, or resize the embedding"
            )
            problems.append(Problem("vocab_mismatch", name, message, found[0].name))
    return problems
