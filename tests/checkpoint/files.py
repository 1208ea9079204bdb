"""Small checkpoints, and ways to damage them."""

import datetime
import json
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from distprobe.checkpoint.live.check import check_checkpoints
from distprobe.cli import main
from distprobe.stats import tensor_stats


def weights(seed=0):
    draw = torch.Generator().manual_seed(seed)
    shapes = {
        "embed_tokens.weight": (50, 8),
        "layers.0.fc.weight": (7, 8),
        "layers.0.fc.bias": (7,),
        "layers.1.fc.weight": (7, 8),
        "layers.1.fc.bias": (7,),
    }
    return {name: torch.randn(shape, generator=draw) for name, shape in shapes.items()}


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def save_dcp(state, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=False), **options)


def save_sharded(tensors, folder):
    folder.mkdir(parents=True, exist_ok=True)
    names, shards = list(tensors), {}
    for number, chosen in enumerate((names[:2], names[2:]), 1):
        file = f"model-{number:05d}-of-00002.safetensors"
        save_file({name: tensors[name] for name in chosen}, folder / file)
        shards |= dict.fromkeys(chosen, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def _save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


FORMATS = {
    "safetensors": lambda tensors, folder: save_file(tensors, folder / "model.safetensors"),
    "sharded": save_sharded,
    "zip": lambda tensors, folder: torch.save({"model": tensors, "step": 3}, folder / "last.pt"),
    "legacy": lambda tensors, folder: _save_legacy({"state_dict": tensors}, folder / "old.pth"),
    "dcp": lambda tensors, folder: save_dcp({"model": tensors}, folder),
}


def save(kind, tensors, folder):
    folder.mkdir(parents=True, exist_ok=True)
    FORMATS[kind](tensors, folder)
    return folder


def raw(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def flip_bit(folder, tensor):
    """Flip the lowest bit of `tensor` in the one file that holds it, and return that file."""
    wanted = raw(tensor)
    (file,) = (f for f in folder.rglob("*") if f.is_file() and wanted in f.read_bytes())
    data = bytearray(file.read_bytes())
    data[data.index(wanted)] ^= 1
    file.write_bytes(data)
    return file


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def run_json(capsys, *args):
    """The exit status of a command with --json, and what it printed."""
    capsys.readouterr()
    status = main([*map(str, args), "--json"])
    return status, json.loads(capsys.readouterr().out, parse_constant=_refuse_constant)


def held(tensors, step=1, label="ckpt", **fields):
    """What the merge passes on for a save of `tensors`."""
    return [
        {
            "checkpoint": label,
            "attempt": 0,
            "step": step,
            "time": datetime.datetime(2026, 1, 1, 0, 0, step, tzinfo=datetime.timezone.utc),
            "name": name,
            "first_rank": 0,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "global_shape": list(tensor.shape),
            "layout": "global",
            "fingerprints": [tensor_stats(tensor).fingerprint],
            "l2": tensor_stats(tensor).l2,
            **dict.fromkeys(("saved_from", "saved_copy", "saved_files", "weights_step", "earlier")),
            **fields,
        }
        for name, tensor in tensors.items()
    ]


def check(run, saved):
    notes = check_checkpoints(run, pa.Table.from_pylist(saved))
    return pq.read_table(run.checkpoint_table).to_pylist(), notes
