"""Recognises files that may hold weights and that no reader opens, so that they can be named."""

import re

# A binary file of an unknown kind may hold weights if it is at least this large.
MIN_UNKNOWN_SIZE = 1 << 20

_COMPRESSED = re.compile(rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY|\x04\x22\x4d\x18")
_BY_CONTENT = {
    rb"\x89HDF\r\n": "an HDF5 file",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb".{4}ET\d\d": "an ExecuTorch program",
    rb".{4}PTMF": "a TorchScript flatbuffer",
    rb"(lmgg|fmgg|tjgg|algg)[\x00-\xff]{3}\x00": "in a GGML format from before GGUF",
    rb".{257}ustar": "a tar archive",
}
_BY_NAME = {
    r"\.onnx(_data|\.data)?$|\.ort$": "an ONNX model",
    r"\.msgpack$": "a MessagePack file, as Flax writes",
    r"\.(h5|hdf5)$": "an HDF5 file",
    r"\.data-\d+-of-\d+$|(^|/)saved_model\.pb$": "a TensorFlow checkpoint",
    r"\.tflite$": "a TensorFlow Lite model",
    r"\.(mlmodel|engine|plan|pte|ptd|nemo|ot|pdiparams|caffemodel)$": "another runtime's model",
    r"\.joblib$": "a joblib file",
    r"(^|/)data/aotinductor/.*\.(so|blob)$": "compiled code, which may have weights built in",
    r"\.storage$": "a storage of a torch.package archive",
    r"(^|/)(ocdbt\.process_\d+/d/\w+|\.zarray|zarr\.json)$": "part of an Orbax or Zarr checkpoint",
}
_WEIGHT_NAME = re.compile(
    r"\.(safetensors|pt|pt2|pth|ckpt|gguf|npy|npz|pkl|pickle)(\.(gz|zst|xz|bz2|lz4|z|tar))*$", re.I
)
# Files that are binary and can be large, and that hold data, logs or a tokenizer.
_NO_WEIGHTS = re.compile(
    r"\.(model|spm|parquet|arrow|png|jpe?g|gif|webp|pdf|mp[34]|wav|flac|wandb|db|sqlite|idx)$"
    r"|\.(jsonl?|txt|csv|log)(\.\w+)?$|tfevents|(^|/)(train|val|valid|validation|test)[^/]*\.bin$",
    re.I,
)


def is_compressed(head: bytes) -> bool:
    # joblib writes a bare zlib stream, an LZMA stream, or a format of its own.
    return bool(_COMPRESSED.match(head) or re.match(rb"\x78[\x01\x5e\x9c\xda]|]\0\0|ZF0x", head))


def unread_format(name: str, head: bytes, size: int) -> str | None:
    """What a file that may hold weights is, such as `an HDF5 file`. None for any other file."""
    for pattern, kind in _BY_CONTENT.items():
        if re.match(pattern, head, re.S):
            return kind
    for suffix, kind in _BY_NAME.items():
        if re.search(suffix, name, re.I):
            return kind
    if _WEIGHT_NAME.search(name):
        return "a compressed file" if is_compressed(head) else "a checkpoint inside another file"
    if _NO_WEIGHTS.search(name) or head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return None
    binary = re.search(rb"[\x00-\x08\x0e-\x1a]", head)
    if binary and (size >= MIN_UNKNOWN_SIZE or name.lower().endswith(".bin")):
        return "a binary file of an unknown format"
    return None
