"""Token folders: a flat file of ids per split, the tokenizer, and a manifest of their hashes."""

import hashlib
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distprobe.format.digest import sha256_of
from distprobe.format.errors import ConfigError, InputError
from distprobe.workload.config import DataConfig
from distprobe.workload.data.corpus import Split
from distprobe.workload.data.long_records import LongRecordEncoder
from distprobe.workload.data.text_records import TextRecord
from distprobe.workload.data.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from distprobe.workload.records import read_record, write_record

MANIFEST = "tokens.json"
# Follows each record's UTF-8 in `text_sha256`.
END_OF_RECORD = b"\0"
_DTYPES = {"uint16": "<u2", "uint32": "<u4"}
_BATCH_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class TokenizerEntry:
    file: str
    # The SHA-256 of `file` and of each file that goes with it.
    sha256: dict[str, str]
    vocab_size: int
    special_ids: dict[str, int | None]


@dataclass(frozen=True)
class SplitEntry:
    file: str
    sha256: str
    tokens: int
    # Whole records, each followed by EOS, and the hash of their text.
    records: int
    text_sha256: str


@dataclass(frozen=True)
class TokenManifest:
    dtype: str
    tokenizer: TokenizerEntry
    splits: dict[str, SplitEntry]

    def __post_init__(self) -> None:
        files = [*self.tokenizer.sha256, *(split.file for split in self.splits.values())]
        if any(Path(file).name != file for file in files):
            raise ConfigError("it names a file outside its folder")
        if self.dtype not in _DTYPES or self.tokenizer.file not in files or not self.splits:
            raise ConfigError("its dtype, tokenizer or splits are wrong")


def is_token_folder(path: Path | None) -> bool:
    return path is not None and (path / MANIFEST).is_file()


def read_manifest(folder: Path) -> TokenManifest:
    return read_record(TokenManifest, folder / MANIFEST)


def manifest_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer beside a manifest, which must be the one that the manifest describes."""
    entry = read_manifest(folder).tokenizer
    advice = "restore the tokenizer that made the tokens"
    for name, recorded in entry.sha256.items():
        if (found := sha256_of(folder / name)) != recorded:
            raise InputError(
                f"the tokenizer file {folder / name} has SHA-256 {found[:12]}, and {MANIFEST} "
                f"records {recorded[:12]}; {advice}"
            )
    tokenizer = load_tokenizer(folder / entry.file)
    for name in ("vocab_size", "special_ids"):
        if getattr(tokenizer, name) != getattr(entry, name):
            raise InputError(
                f"the tokenizer in {folder} has {name} {getattr(tokenizer, name)}, and {MANIFEST} "
                f"records {getattr(entry, name)}; {advice}"
            )
    return tokenizer


def map_tokens(folder: Path, split: str) -> np.ndarray:
    """A split's ids, mapped from disk, as many as its file holds."""
    manifest = read_manifest(folder)
    if split not in manifest.splits:
        raise InputError(f"the data has no {split} split, only {', '.join(manifest.splits)}")
    path, dtype = folder / manifest.splits[split].file, np.dtype(_DTYPES[manifest.dtype])
    count = path.stat().st_size // dtype.itemsize if path.is_file() else 0
    return np.asarray(np.memmap(path, dtype, "r", shape=(count,))) if count else np.empty(0, dtype)


def check_hashes(folder: Path) -> None:
    """Refuse token files that are not the ones in the manifest."""
    for entry in read_manifest(folder).splits.values():
        if (found := sha256_of(folder / entry.file)) != entry.sha256:
            raise InputError(
                f"{folder / entry.file} has SHA-256 {found[:12]}, and {MANIFEST} records "
                f"{entry.sha256[:12]}; build the tokens again with python -m distprobe.tokens"
            )


def _encoded(
    records: Iterable[TextRecord], tokenizer: Tokenizer
) -> Iterator[tuple[TextRecord, list[int]]]:
    """Each record or part with its ids. Short records are encoded many at a time."""
    batch: list[TextRecord] = []
    size, long = 0, LongRecordEncoder(tokenizer)

    def flush() -> Iterator[tuple[TextRecord, list[int]]]:
        if batch:
            yield from zip(batch, tokenizer.encode([r.text for r in batch]), strict=True)
        batch.clear()

    for record in records:
        if record.continues or long.is_inside_record:
            yield from flush()
            yield record, long.encode(record)
            continue
        batch.append(record)
        # Each record counts for more than its text, so that a batch of empty ones is bounded too.
        if (size := size + len(record.text) + 16) >= _BATCH_CHARACTERS:
            yield from flush()
            size = 0
    yield from flush()


def _write_split(
    path: Path, records: Iterable[TextRecord], tokenizer: Tokenizer, dtype: str, limit: int | None
) -> SplitEntry:
    # `limit` may cut the last record short, and then its text is no part of the hash.
    text_hash, of_whole_records = hashlib.sha256(), hashlib.sha256()
    n_tokens = n_records = 0
    with path.open("wb") as file:
        for part, ids in _encoded(records, tokenizer):
            ending = [] if part.continues else [tokenizer.special_ids["eos"]]
            kept = [*ids, *ending][: limit and limit - n_tokens]
            file.write(np.array(kept, _DTYPES[dtype]).tobytes())
            n_tokens += len(kept)
            text_hash.update(part.text.encode())
            if len(kept) > len(ids):
                text_hash.update(END_OF_RECORD)
                of_whole_records, n_records = text_hash.copy(), n_records + 1
            if n_tokens == limit:
                break
    return SplitEntry(path.name, sha256_of(path), n_tokens, n_records, of_whole_records.hexdigest())


def write_tokens(
    folder: Path, splits: Mapping[str, Split], tokenizer: Tokenizer | None, data: DataConfig
) -> None:
    """Fill the empty `folder`. With no tokenizer, one is trained on the first split."""
    if tokenizer is None:
        tokenizer = train_tokenizer(next(iter(splits.values()))(), data.vocab_size, folder)
        main_file = tokenizer.path
    else:
        main_file = tokenizer.save(folder)
    if tokenizer.special_ids["eos"] is None:
        raise InputError(f"the tokenizer {tokenizer.path} has no EOS to put after each record")
    hashes = {path.name: sha256_of(path) for path in sorted(folder.iterdir()) if path.is_file()}
    dtype = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    entries = {}
    for name, records in splits.items():
        entry = _write_split(folder / f"{name}.bin", records(), tokenizer, dtype, data.max_tokens)
        if entry.tokens:
            entries[name] = entry
        elif entries:
            (folder / entry.file).unlink()
        else:
            raise InputError(f"{data.path} holds no records; give a file with text in it")
    described = TokenizerEntry(main_file.name, hashes, tokenizer.vocab_size, tokenizer.special_ids)
    write_record(folder / MANIFEST, TokenManifest(dtype, described, entries))


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder to fill and then rename. If it is still there afterwards it is removed."""
    folder = parent / f".{uuid.uuid4().hex}.tmp"
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise ConfigError(f"cannot write in {parent}: {error.strerror}") from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def job_tokens(
    parent: Path, splits: Mapping[str, Split], tokenizer: Tokenizer | None, data: DataConfig
) -> Path:
    """Build a token folder under `parent`, named by its content so that attempts share it."""
    with staging_folder(parent) as staged:
        write_tokens(staged, splits, tokenizer, data)
        folder = parent / sha256_of(staged / MANIFEST)[:12]
        try:
            staged.rename(folder)
        except OSError:
            check_hashes(folder)
    return folder
