"""Writes weights in the formats beside torch.save and safetensors, each with its own library."""

import pickle
import warnings

import gguf
import numpy as np
import torch


class Holder(torch.nn.Module):
    """A module whose forward uses each of its buffers, so that freezing keeps them all."""

    def __init__(self, tensors):
        super().__init__()
        self.a = torch.nn.Parameter(tensors["a"])
        self.register_buffer("b", tensors["b"])

    def forward(self, x):
        return (x @ self.a) + self.b


def small(seed=0):
    draw = torch.Generator().manual_seed(seed)
    return {"a": torch.randn(3, 32, generator=draw), "b": torch.randn(32, generator=draw)}


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def write_gguf(path, named, alignment=None):
    """`named` maps names to an array, or to quantised bytes and their type."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "bc", "é"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_array("nested", [[1, 2], [3]])
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in named.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _into(save):
    def write(tensors, path):
        with path.open("wb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            save(tensors, file)

    return write


def _frozen(tensors, file):
    torch.jit.save(torch.jit.freeze(torch.jit.script(Holder(tensors).eval())), file)


def _exported(tensors, file):
    torch.export.save(torch.export.export(Holder(tensors), (torch.ones(3),)), file)


# By the file's usual name.
WRITERS = {
    "w.npz": _into(lambda t, file: np.savez(file, **arrays(t))),
    "deflated.npz": _into(lambda t, file: np.savez_compressed(file, **arrays(t))),
    "dict.npy": _into(lambda t, file: np.save(file, arrays(t))),
    "tensors.pkl": _into(pickle.dump),
    "arrays.pkl": _into(lambda t, file: pickle.dump(arrays(t), file)),
    "frozen.pt": _into(_frozen),
    "w.pt2": _into(_exported),
    "w.gguf": lambda t, path: write_gguf(path, arrays(t)),
}
