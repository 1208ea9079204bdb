"""A corpus as streams of text records, one for each split."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from distprobe.workload.config import DataConfig
from distprobe.workload.data.corpus_files import CorpusFiles, text_field
from distprobe.workload.data.data_files import DataFile, read_records
from distprobe.workload.data.text_records import TextRecord

# A split can be read any number of times.
Split = Callable[[], Iterator[TextRecord]]


def _prose() -> Iterator[TextRecord]:
    """The language reference behind `help()`, a topic to a record, with its layout taken out."""
    from pydoc_data.topics import topics

    for name, topic in sorted(topics.items()):
        paragraphs = (
            " ".join(re.sub(r"[-=*~+|]{4,}", " ", p).split()) for p in topic.split("\n\n")
        )
        yield TextRecord("\n".join(filter(None, paragraphs)), f"the built-in topic {name!r}")


def _records(files: Sequence[DataFile], data: DataConfig) -> Iterator[TextRecord]:
    for file in files:
        yield from read_records(file, text_field(data), data.text_record)


def _held_out(records: Split, fraction: float, *, wanted: bool) -> Iterator[TextRecord]:
    """An evenly spread `fraction` of the records if `wanted`, and otherwise all the others."""
    index = 0
    for part in records():
        if (int((index + 1) * fraction) > int(index * fraction)) == wanted:
            yield part
        index += not part.continues


def corpus_splits(
    data: DataConfig, files: CorpusFiles, *, hold_out: bool = True
) -> dict[str, Split]:
    """The corpus by split: `train`, and maybe `val` and `test`."""
    splits: dict[str, Split] = {} if data.path else {"train": _prose}
    splits |= {name: partial(_records, found, data) for name, found in files.splits.items()}
    if hold_out and list(splits) == ["train"]:
        part = partial(_held_out, splits["train"], data.val_fraction)
        splits = {"train": partial(part, wanted=False), "val": partial(part, wanted=True)}
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}
