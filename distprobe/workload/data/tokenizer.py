"""SentencePiece and Hugging Face tokenizers behind one small interface."""

import io
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import sentencepiece

from distprobe.format.digest import sha256_of
from distprobe.format.errors import InputError
from distprobe.workload.data.text_records import TextRecord
from distprobe.workload.hub import local_folder, transformers_loading

SENTENCEPIECE_FILE = "tokenizer.model"
_HF_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
_TRAINING_CHARACTERS = 4_000_000
_LINE_CHARACTERS = 1000


@dataclass(frozen=True)
class Tokenizer:
    # The file that holds the vocabulary.
    path: Path
    vocab_size: int
    # eos, bos, pad and unk; None where there is no such piece.
    special_ids: dict[str, int | None]
    # The ids that a prompt begins with: BOS, for tokenizers that add one.
    prefix: list[int]
    encode: Callable[[list[str]], list[list[int]]]
    decode: Callable[[list[int]], str]
    piece: Callable[[int], str]
    # Writes the tokenizer's files into a folder, and returns the one to load.
    save: Callable[[Path], Path]

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self.path)

    def same_as(self, other: "Tokenizer") -> bool:
        if self.sha256 == other.sha256:
            return True
        # transformers rewrites a tokenizer's files when it saves them.
        return (
            self.path.suffix == other.path.suffix == ".json"
            and (self.vocab_size, self.special_ids) == (other.vocab_size, other.special_ids)
            and all(self.piece(i) == other.piece(i) for i in range(self.vocab_size))
        )


def _sentencepiece(path: Path) -> Tokenizer:
    try:
        model: Any = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError):
        raise InputError(
            f"{path} is not a SentencePiece model; give a .model file or a Hugging Face folder"
        ) from None
    ids = {
        "eos": model.eos_id(),
        "bos": model.bos_id(),
        "pad": model.pad_id(),
        "unk": model.unk_id(),
    }
    return Tokenizer(
        path=path,
        vocab_size=model.get_piece_size(),
        special_ids={name: number if number >= 0 else None for name, number in ids.items()},
        prefix=[],
        encode=model.encode,
        decode=lambda ids: model.decode(ids) if ids else "",
        piece=model.id_to_piece,
        save=lambda folder: Path(shutil.copyfile(path, folder / SENTENCEPIECE_FILE)),
    )


def _vocabulary_file(folder: Path) -> Path:
    paths = [*(folder / name for name in _HF_FILES), *sorted(folder.glob("*.model"))]
    if found := next((path for path in paths if path.is_file()), None):
        return found
    raise InputError(f"{folder} holds no tokenizer; give one with tokenizer=PATH")


def _hugging_face(source: str | Path) -> Tokenizer:
    with transformers_loading("tokenizer", source) as transformers:
        model = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    ids = {
        # BERT and its like end a text with SEP.
        "eos": model.sep_token_id if model.eos_token_id is None else model.eos_token_id,
        "bos": model.bos_token_id,
        "pad": model.pad_token_id,
        "unk": model.unk_token_id,
    }

    def save(folder: Path) -> Path:
        model.save_pretrained(folder)
        return _vocabulary_file(folder)

    return Tokenizer(
        path=_vocabulary_file(local_folder(source)),
        vocab_size=len(model),
        special_ids=ids,
        prefix=[first for first in model("a")["input_ids"][:1] if first == ids["bos"]],
        encode=lambda texts: model(texts, add_special_tokens=False, verbose=False)["input_ids"],
        decode=lambda ids: model.decode(ids, clean_up_tokenization_spaces=False),
        piece=model.convert_ids_to_tokens,
        save=save,
    )


def load_tokenizer(source: str | Path) -> Tokenizer:
    """The tokenizer in a SentencePiece file, in a folder, or under a hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        if (path / "tokenizer_config.json").is_file():
            _vocabulary_file(path)
            return _hugging_face(path)
        path = _vocabulary_file(path)
    if path.is_file():
        return _hugging_face(path.parent) if path.name in _HF_FILES else _sentencepiece(path)
    if path.suffix in (".model", ".json"):
        raise InputError(f"the tokenizer {source} does not exist")
    return _hugging_face(source)


def _training_lines(records: Iterable[TextRecord], alphabet_size: int) -> list[str]:
    """A bounded sample, without the rare characters that would not fit in the vocabulary."""
    lines: list[str] = []
    room = _TRAINING_CHARACTERS
    for record in records:
        text = record.text[:room]
        for line in text.split("\n"):
            lines += (line[i : i + _LINE_CHARACTERS] for i in range(0, len(line), _LINE_CHARACTERS))
        if (room := room - len(text)) <= 0:
            break
    rare = Counter("".join(lines)).most_common()[alphabet_size:]
    blanks = {ord(character): " " for character, _ in rare}
    return [line.translate(blanks) for line in lines if line.strip()]


def train_tokenizer(records: Iterable[TextRecord], vocab_size: int, folder: Path) -> Tokenizer:
    """Train a lossless BPE tokenizer of at most `vocab_size` pieces, and save it in `folder`."""
    lines = _training_lines(records, alphabet_size=(vocab_size - 260) // 2)
    if not lines:
        raise InputError("the corpus holds no text to train a tokenizer on; check data.path")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        pad_id=3,
        num_threads=1,
        minloglevel=2,
    )
    (folder / SENTENCEPIECE_FILE).write_bytes(model.getvalue())
    return _sentencepiece(folder / SENTENCEPIECE_FILE)
