"""Picks the reader for a file, by its first bytes or else by its name, and runs it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from distprobe.checkpoint.formats.archive import is_archive, read_archive
from distprobe.checkpoint.formats.gguf_file import is_gguf, read_gguf
from distprobe.checkpoint.formats.numpy_file import NPY_MAGIC
from distprobe.checkpoint.formats.other_formats import unread_format
from distprobe.checkpoint.formats.safetensors_file import is_safetensors, read_safetensors
from distprobe.checkpoint.formats.section import Deflated, FileSection
from distprobe.checkpoint.formats.stored import ParsedFile, StoredTensor
from distprobe.checkpoint.formats.torch_file import (
    is_pickle,
    is_torch_file,
    read_npy,
    read_torch_file,
)
from distprobe.checkpoint.problems import OverLimit, Unreadable, corrupt, truncated, unsupported
from distprobe.checkpoint.read.roles import is_named_like_weights

# Views may repeat a storage, and an expanded tensor has more elements than bytes.
MAX_EXPANSION = 16
EXPANSION_ALLOWANCE = 1 << 30


@dataclass(frozen=True)
class Reader:
    """A format: the names that its files have, a test of their first bytes, and its parser."""

    format: str
    names: str
    recognises: Callable[[FileSection], bool]
    read: Callable[[FileSection], ParsedFile]

    def is_named(self, name: str) -> bool:
        return bool(re.search(self.names, name, re.I))


# Other .bin files are often tokens.
_TORCH_BIN = r"(^|/)((.*pytorch_|adapter_)?model(\W[^/]*)?|training_args|optimizer|scheduler)\.bin$"
_TORCH = Reader("torch", rf"\.(pt|pth|ckpt|pth\.tar)$|{_TORCH_BIN}", is_torch_file, read_torch_file)
_SAFETENSORS = Reader("safetensors", r"\.safetensors$", is_safetensors, read_safetensors)
READERS = (
    _SAFETENSORS,
    _TORCH,
    Reader("zip", r"\.(npz|pt2)$", is_archive, read_archive),
    Reader("numpy", r"\.npy$", lambda section: section.peek(6) == NPY_MAGIC, read_npy),
    Reader("gguf", r"\.gguf$", is_gguf, read_gguf),
    Reader("pickle", r"\.(pkl|pickle|pdparams|pdopt)$", is_pickle, read_torch_file),
)
_NEEDS_CONTENT = re.compile(r"\.(bin|json|model|metadata)$", re.I)
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error|h1|title)", re.I)


def reject_failed_download(name: str, section: FileSection) -> None:
    """Raise if the file is a Git LFS pointer, an HTML error page or empty."""
    head = section.peek(512)
    if head.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        message = f"it is a Git LFS pointer of {section.size} bytes; run 'git lfs pull'"
        raise Unreadable("lfs_pointer", message)
    needs_content = _NEEDS_CONTENT.search(name) or unread_format(name, b"", 0)
    if needs_content and not head:
        raise truncated("the file is empty")
    if (needs_content or name.endswith(".distcp")) and _HTML.match(head):
        raise Unreadable("corrupt", "it is an HTML or XML error page; download the file again")


def _encoded_size(tensor: StoredTensor) -> int:
    return tensor.encoding.nbytes(tensor.nbytes // 4) if tensor.encoding else tensor.nbytes


def check_claimed_size(parsed: ParsedFile, size: int) -> None:
    """Raise if the tensors of a file of `size` bytes would take absurdly long to read."""
    claimed = sum({tensor.identity: _encoded_size(tensor) for tensor in parsed.tensors}.values())
    sources = {block.source for tensor in parsed.tensors for block in tensor.blocks}
    inflated = sum(source.info.file_size for source in sources if isinstance(source, Deflated))
    if claimed > MAX_EXPANSION * size + inflated + EXPANSION_ALLOWANCE:
        raise corrupt(f"its tensors claim {claimed:,} bytes, and only {size:,} are stored")


def choose_reader(name: str, section: FileSection) -> Reader | None:
    """The file's reader. Raises if there is none and the file looks as if it held weights."""
    if reader := next((reader for reader in READERS if reader.recognises(section)), None):
        return reader
    # With no name, only the first bytes can show another format.
    kind = unread_format("", section.peek(512), 0)
    if not kind and (reader := next((r for r in READERS if r.is_named(name)), None)):
        return reader
    if kind := kind or unread_format(name, section.peek(512), section.size):
        raise unsupported(f"it is {kind}")
    return None


def parse_file(reader: Reader, name: str, section: FileSection) -> ParsedFile:
    try:
        parsed = reader.read(section)
    except OverLimit as error:
        # A pickled data set or replay buffer can be that large, and sound.
        if reader is _TORCH or _TORCH.is_named(name) or is_named_like_weights(name):
            raise
        raise unsupported(error.reason) from None
    check_claimed_size(parsed, section.size)
    parsed.format = parsed.format or reader.format
    if reader is not _SAFETENSORS and _SAFETENSORS.is_named(name):
        raise corrupt(f"it is a {parsed.format} file, so it will not load as safetensors")
    if parsed.format == "zip" and _TORCH.is_named(name) and not parsed.unread:
        raise corrupt("the archive has no data.pkl, so torch.save did not write it")
    return parsed
