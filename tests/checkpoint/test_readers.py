"""Each format gives the tensors that torch itself saved, and runs no code."""

import argparse
import hashlib
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from distprobe.checkpoint import load_tensors
from distprobe.checkpoint.manifest.hashing import hash_checkpoint
from distprobe.checkpoint.read import stream
from distprobe.checkpoint.read.contents import open_checkpoint
from distprobe.format.errors import DistprobeWarning, InputError
from distprobe.stats import tensor_stats
from tests.checkpoint.files import FORMATS, prefixed, raw, run_json, save, save_dcp, weights

DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"),
    *("int64", "int32", "int16", "int8", "uint8", "uint16", "bool"),
)


def records(path):
    record = hash_checkpoint(open_checkpoint(path), "x")
    assert not record.problems
    return {tensor.weight or tensor.name: tensor for tensor in record.tensors}


def assert_reads_as(path, expected):
    loaded, found = load_tensors(path), records(path)
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw(loaded[name]) == raw(tensor), name
        assert found[name].sha256 == hashlib.sha256(raw(tensor)).hexdigest(), name
        assert found[name].fingerprint == tensor_stats(tensor).fingerprint, name


@pytest.mark.parametrize("kind", FORMATS)
def test_every_dtype_and_degenerate_shape_is_read_bit_for_bit(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stream, "CHUNK", 8)
    values = torch.rand(3, 5, generator=torch.Generator().manual_seed(0)) * 9
    tensors = {name: values.clone().to(getattr(torch, name)) for name in DTYPES}
    tensors |= {"scalar": torch.tensor(2.5), "none": torch.zeros(0), "flat": torch.zeros(4, 0, 2)}
    assert_reads_as(save(kind, tensors, tmp_path), tensors)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
@pytest.mark.parametrize("chunk", [5, 64, 1 << 21])
def test_views_are_read_as_their_values(tmp_path, monkeypatch, kind, chunk):
    monkeypatch.setattr(stream, "CHUNK", chunk)
    monkeypatch.setattr(stream, "_SMALL_READ", 4)
    base = torch.arange(360.0).reshape(3, 4, 5, 6)
    tensors = {
        "base": base,
        "tied": base,
        "permuted": base.permute(2, 0, 3, 1),
        "transposed": base.reshape(12, 30).T,
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "sliced": base[1:, ::2, 1:4, 3],
        "expanded": base[0, 0, :, :1].expand(2, 5, 7),
        "overlapping": base.flatten()[:20].unfold(0, 4, 1),
        "element": base[2, 1, 3, 4],
        "conjugate": torch.complex(base[0, 0], base[1, 1]).conj(),
        "negated": torch.complex(base[0, 0], base[1, 1]).conj().imag,
        "parameter": torch.nn.Parameter(base[1].clone()),
    }
    assert_reads_as(save(kind, tensors, tmp_path), tensors)


def test_a_tensor_of_several_chunks_has_the_statistics_of_the_whole(tmp_path):
    tensor = torch.randn(
        stream.CHUNK // 1000 + 77, 1000, generator=torch.Generator().manual_seed(0)
    )
    tensor[-1, -1], tensor[0, 0] = float("nan"), float("inf")
    save_file({"w": tensor}, tmp_path / "a.safetensors")
    found, whole = records(tmp_path)["w"], tensor_stats(tensor)
    assert (found.n_nan, found.n_inf, found.fingerprint) == (1, 1, whole.fingerprint)
    assert found.l2 == pytest.approx(np.linalg.norm(tensor.double().numpy().ravel()[1:-1]), 1e-5)
    assert found.sketch == pytest.approx(whole.sketch, abs=1e-2)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_pickled_module_gives_its_state_dict(tmp_path, zipped):
    shared = torch.nn.Linear(3, 3)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(3), torch.nn.Sequential(shared))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    for saved in (model, {"model": model, "optimizer": optimizer}):
        torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
        with pytest.warns(DistprobeWarning, match="inert placeholders.*BatchNorm1d"):
            assert_reads_as(tmp_path, model.state_dict())


@pytest.mark.parametrize("protocol", range(1, 6))
def test_every_pickle_protocol_reads_the_same(tmp_path, protocol):
    torch.save(weights(), tmp_path / "a.pt", pickle_protocol=protocol)
    (tmp_path / "b.pt").write_bytes(pickle.dumps(weights(), protocol))
    assert_reads_as(tmp_path / "a.pt", weights())
    assert_reads_as(tmp_path / "b.pt", weights())


def test_sparse_and_quantised_tensors_are_hashed_as_their_parts(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantised = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.qint8)
        torch.save({"a.s": torch.eye(3).to_sparse(), "a.q": quantised}, tmp_path / "a.pt")
    found = records(tmp_path)
    assert found["a.s.values"].l2 == pytest.approx(3**0.5)
    assert found["a.q.int_repr"].sha256 == hashlib.sha256(raw(quantised.int_repr())).hexdigest()
    assert (found["a.q.scale"].max, found["a.q.zero_point"].max) == (0.5, 1)


class Touches:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["zip", "legacy", "metadata", "distcp"])
def test_no_code_in_a_checkpoint_runs_and_its_tensors_are_still_read(tmp_path, capsys, kind):
    marker, folder = tmp_path / "ran", tmp_path / "ckpt"
    state = {
        "model": weights(),
        "hook": Touches(marker),
        "args": argparse.Namespace(lr=np.float32(1)),
    }
    if kind == "distcp":
        save_dcp(state, folder)
    elif kind == "metadata":
        save("dcp", weights(), folder)
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        metadata.storage_meta = Touches(marker)
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    else:
        folder.mkdir()
        torch.save(state, folder / "a.pt", _use_new_zipfile_serialization=kind == "zip")
    status, result = run_json(capsys, "verify", folder)
    assert (status, result["problems"]) == (0, [])
    assert "posix.mkdir" in result["notes"][0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DistprobeWarning)
        assert_reads_as(folder, weights())
    assert not marker.exists()
    pickle.loads(pickle.dumps(Touches(marker)))
    assert marker.exists()


@pytest.mark.parametrize(
    "holder",
    [
        lambda state: state,
        lambda state: {"model": None, "ema": state},
        lambda state: (state, {"state": {0: {"exp_avg": torch.ones(2), "step": torch.ones(())}}}),
        lambda state: {"model": prefixed("module._orig_mod.", state), "step": torch.tensor(3)},
        lambda state: {"module": state, "ema": weights(1), "rng": torch.get_rng_state()},
        lambda state: {"app": {"model": state, "optim": {"state": weights(2)}}},
        lambda state: {"generator": state, "history": [torch.tensor(1.0)], "loss": torch.ones(())},
    ],
)
def test_the_key_that_holds_the_weights_is_no_part_of_their_names(tmp_path, holder):
    torch.save(holder(weights()), tmp_path / "a.pt")
    assert_reads_as(tmp_path / "a.pt", weights())


def test_a_model_with_a_child_called_model_keeps_its_names(tmp_path):
    state = prefixed("model.", weights()) | {"lm_head.weight": torch.rand(2, 2)}
    for kind in FORMATS:
        assert_reads_as(save(kind, state, tmp_path / kind), state)


def test_loading_refuses_damage_and_ambiguity_by_name(tmp_path):
    with pytest.raises(InputError, match="holds no weights"):
        load_tensors(tmp_path)
    torch.save(weights(0), tmp_path / "step1.pt")
    torch.save(weights(1), tmp_path / "step2.pt")
    with pytest.raises(InputError, match=r"several sets of weights.*step1\.pt and step2\.pt"):
        load_tensors(tmp_path)
    (tmp_path / "step2.pt").write_bytes((tmp_path / "step2.pt").read_bytes()[:900])
    with pytest.raises(InputError, match="cut short"):
        load_tensors(tmp_path / "step2.pt")
