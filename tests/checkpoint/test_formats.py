"""NumPy, pickle, TorchScript, .pt2 and GGUF files are read, and other weights are named."""

import gzip
import hashlib
import io
import json
import pickle
import tarfile
import zipfile

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from distprobe.checkpoint import load_tensors
from distprobe.checkpoint.read import stream
from distprobe.cli import main
from tests.checkpoint.files import raw, run_json, save, save_dcp, weights
from tests.checkpoint.other_files import WRITERS, arrays, small, write_gguf

pytestmark = pytest.mark.slow
QUANTISED = ("Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ2_XXS", "IQ1_S", "MXFP4")


@pytest.fixture
def tensors(capsys):
    def found(path):
        _, manifest = run_json(capsys, "manifest", path)
        (record,) = manifest["checkpoints"]
        assert record["problems"] == []
        return {tensor["name"]: tensor for tensor in record["tensors"]}

    return found


@pytest.fixture
def problems(capsys):
    def found(path):
        listed = run_json(capsys, "verify", path)[1]["problems"]
        return [(p["problem"], p["severity"], p["tensor"]) for p in listed]

    return found


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def name_of_b(file):
    return "CONSTANTS.c1" if file == "frozen.pt" else "b"


@pytest.mark.parametrize("name", WRITERS)
def test_weights_are_read_by_content_and_a_nan_fails(tmp_path, capsys, tensors, problems, name):
    state, good, bad = small(), tmp_path / name, tmp_path / "no-suffix"
    WRITERS[name](state, good)
    found = tensors(good)
    assert {(tuple(t["shape"]), t["sha256"]) for t in found.values()} == {
        (tuple(tensor.shape), sha256(raw(tensor))) for tensor in state.values()
    }
    assert problems(good) == []
    state["b"][5] = torch.nan
    WRITERS[name](state, bad)
    assert problems(bad) == [("non_finite", "error", name_of_b(name))]
    status, result = run_json(capsys, "diff", good, bad)
    changed = [(c["tensor"], c["n_changed"], c["first_changed"]) for c in result["changed"]]
    assert (status, changed) == (1, [(name_of_b(name), 1, [5])])


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_download_is_named_in_each_format(tmp_path, problems, name):
    WRITERS[name](small(), file := tmp_path / name)
    data = file.read_bytes()
    for size in (0, 1, 5, 20, 100, len(data) // 2, len(data) - 200, len(data) - 23, len(data) - 1):
        file.write_bytes(data[:size])
        assert problems(file) == [("truncated", "error", None)], size
    for page in (b"<!DOCTYPE html><html>404</html>", b"Entry not found", bytes(1000)):
        file.write_bytes(page)
        assert problems(file) == [("corrupt", "error", None)], page


def _every_kind_of_array():
    values = np.random.default_rng(0).normal(size=(3, 4, 5)) * 50
    kinds = ("?", "u1", "<i2", ">i4", ">u8", "<f2", ">f2", "<f4", ">f4", ">f8", ">c8", "<c16")
    named = {f"k{n}": np.abs(values).astype(kind) for n, kind in enumerate(kinds)}
    return named | {
        "complex": (values + 1j * values[::-1]).astype(">c16"),
        "fortran": np.asfortranarray(values),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
    }


@pytest.mark.parametrize("way", ["savez", "savez_compressed", "save", 0, 2, 4, 5])
def test_every_kind_of_array_has_the_values_that_numpy_saved(tmp_path, monkeypatch, way):
    monkeypatch.setattr(stream, "CHUNK", 7)
    named = _every_kind_of_array()
    if way == "save":
        for name, array in named.items():
            np.save(tmp_path / name, array)
        loaded = {name: load_tensors(tmp_path / f"{name}.npy")["tensor"] for name in named}
    elif isinstance(way, int):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(named | {"text": np.array(["a"])}, way))
        loaded = load_tensors(tmp_path / "a.pkl")
    else:
        getattr(np, way)(tmp_path / "a.npz", text=np.array(["a"]), **named)
        loaded = load_tensors(tmp_path / "a.npz")
    assert loaded.keys() == named.keys()
    for name, array in named.items():
        assert str(loaded[name].dtype) == f"torch.{array.dtype.name}"
        np.testing.assert_array_equal(loaded[name].numpy(), array, name)


def test_equal_arrays_in_a_pickle_are_not_tied(tmp_path, tensors):
    shared = np.ones(3)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": shared, "b": shared, "c": np.ones(3)}))
    assert [t["tied_to"] for t in tensors(tmp_path).values()] == [None, "a", None]


def test_damage_inside_a_compressed_array_is_found(tmp_path, problems):
    np.savez_compressed(file := tmp_path / "a.npz", w=np.random.default_rng(0).random(5000))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert problems(file) == [("corrupt", "error", None)]


@pytest.mark.parametrize("chunk", [100, 1 << 21])
def test_quantised_gguf_tensors_have_the_librarys_values(tmp_path, monkeypatch, tensors, chunk):
    monkeypatch.setattr(stream, "CHUNK", chunk)
    draw, named = np.random.default_rng(0), {}
    for kind in (gguf.GGMLQuantizationType[name] for name in (*QUANTISED, "BF16")):
        size, nbytes = gguf.GGML_QUANT_SIZES[kind]
        # Bytes under 0x7c make no scale infinite.
        named[kind.name] = draw.integers(0x7C, size=(2, 512 // size * nbytes), dtype="u1"), kind
    write_gguf(file := tmp_path / "a.gguf", named, alignment=128)
    found, loaded = tensors(file), load_tensors(file)
    assert len(found) == len(named)
    for tensor in gguf.GGUFReader(file).tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(loaded[tensor.name].float().numpy(), expected)
        assert found[tensor.name]["l2"] == pytest.approx(np.linalg.norm(expected.astype("f8")))
    assert (found["Q4_K"]["dtype"], found["Q4_K"]["shape"]) == ("q4_k", [2, 512])


def test_a_nan_scale_in_a_gguf_block_fails_and_an_undecoded_type_is_named(tmp_path, capsys):
    kinds = gguf.GGMLQuantizationType
    blocks = gguf.quantize(small()["a"].numpy(), kinds.Q8_0)
    blocks[1, :2] = np.array([np.nan], "f2").view("u1")
    named = {"w": (blocks, kinds.Q8_0), "x": (np.zeros((1, 292), "u1"), kinds.Q8_K)}
    write_gguf(tmp_path / "a.gguf", named)
    status, result = run_json(capsys, "verify", tmp_path)
    assert (status, result["unchecked"]) == (1, ["a.gguf"])
    assert "w holds 32 NaN and 0 Inf in 96 elements" in result["problems"][0]["message"]
    assert result["problems"][1]["message"].startswith("x could not be checked")


def test_a_split_gguf_model_needs_all_its_parts(tmp_path, problems):
    write_gguf(tmp_path / "m-00001-of-00002.gguf", arrays(small()))
    assert problems(tmp_path) == [("missing_file", "error", None)]


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("narrow", torch.arange(4).bfloat16(), persistent=False)
        self.register_buffer("turned", torch.rand(3, 4).t())
        self.constant = torch.arange(4)

    def forward(self, x):
        return (self.second(self.first(x)) + self.narrow + self.constant) @ self.turned


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_an_exported_program_has_the_tensors_that_torch_loads(tmp_path):
    torch.export.save(torch.export.export(Mixed(), (torch.ones(4),)), file := tmp_path / "a.pt2")
    program = torch.export.load(file)
    expected = {**program.state_dict, **program.constants}
    assert len(expected) == 7
    torch.testing.assert_close(load_tensors(file), expected, rtol=0, atol=0)


def test_a_torch_file_that_was_zipped_again_is_read(tmp_path):
    torch.save(weights(), tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    torch.testing.assert_close(load_tensors(tmp_path / "b.pt"), torch.load(tmp_path / "b.pt"))


def test_tensors_in_a_bare_storage_or_in_a_dcp_object_are_checked(tmp_path, problems):
    nan = torch.full((2,), torch.nan)
    torch.save({"flat": nan._typed_storage()}, tmp_path / "a.pt")
    assert problems(tmp_path / "a.pt") == [("non_finite", "error", "flat")]
    save_dcp({"model": weights(), "extra": {"moments": (nan, 1)}}, tmp_path / "dcp")
    assert problems(tmp_path / "dcp") == [("non_finite", "error", "extra.moments.0")]


def _torch_bytes(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    return buffer.getvalue()


def _zip(name, data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


def _npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


UNREAD = {
    "model.onnx": lambda: b"\x08\x09\x12\x07pytorch",
    "renamed": lambda: b"\x89HDF\r\n\x1a\n" + bytes(100),
    "flax_model.msgpack": lambda: b"\x81\xa1a\x01",
    "other.pt.gz": lambda: gzip.compress(_torch_bytes(weights())),
    "other.pkl": lambda: gzip.compress(pickle.dumps(weights())),
    "other.pth.tar": _tar,
    "backup.zip": lambda: _zip("run/last.pt", _torch_bytes(weights())),
    "meta.pt": lambda: _torch_bytes({"w": torch.ones(3, device="meta")}),
    "two.pkl": lambda: pickle.dumps({}) + pickle.dumps(weights()),
    "records.npy": lambda: _npy(np.zeros(2, [("w", "f4")])),
    "blob": lambda: bytes(range(256)) * 5000,
}


@pytest.mark.parametrize("name", UNREAD)
def test_what_looks_like_weights_and_was_not_read_is_named_in_the_verdict(tmp_path, capsys, name):
    (save("safetensors", weights(), tmp_path) / name).write_bytes(UNREAD[name]())
    assert main(["verify", str(tmp_path)]) == 0
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert verdict == f"unchecked: {name}; no fault found in the rest"
    status, result = run_json(capsys, "verify", tmp_path, "--strict")
    assert (status, result["ok"], result["unchecked"]) == (1, False, [name])
    assert load_tensors(tmp_path).keys() == weights().keys()


def test_unread_weights_are_compared_by_their_bytes(tmp_path, capsys):
    for side, content in (("a", b"\x08\x01"), ("b", b"\x08\x02"), ("c", b"\x08\x01")):
        (save("safetensors", weights(), tmp_path / side) / "model.onnx").write_bytes(content)
    status, result = run_json(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert (status, result["unread"], result["changed"]) == (1, ["model.onnx"], [])
    assert run_json(capsys, "diff", tmp_path / "a", tmp_path / "c")[0] == 0
    assert run_json(capsys, "diff", tmp_path / "a/model.onnx", tmp_path / "b/model.onnx")[0] == 1


def test_optimizer_state_in_an_npz_is_checked_and_compared(tmp_path, capsys, problems):
    for side, value in (("a", 1.0), ("b", np.nan)):
        folder = save("safetensors", weights(), tmp_path / side)
        np.savez(folder / "optimizer.npz", **{"w/exp_avg": np.full(4, value)})
    assert problems(tmp_path / "b") == [("non_finite", "error", "w/exp_avg")]
    status, result = run_json(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert (status, [c["tensor"] for c in result["changed"]]) == (1, ["optimizer.npz:w/exp_avg"])


def test_a_manifest_that_only_hashed_an_npz_still_serves(tmp_path, capsys):
    folder, manifest = save("safetensors", weights(), tmp_path / "a"), tmp_path / "m.json"
    np.savez(folder / "optimizer.npz", exp_avg=np.ones(4))
    old = run_json(capsys, "manifest", folder)[1]
    (record,) = old["checkpoints"]
    record["tensors"] = [t for t in record["tensors"] if t["file"] != "optimizer.npz"]
    record["files"][1]["format"] = "zip"
    manifest.write_text(json.dumps(old))
    commands = (("diff", manifest, folder), ("verify", folder, "--manifest", manifest))
    assert [run_json(capsys, *command)[0] for command in commands] == [0, 0]
    np.savez(folder / "optimizer.npz", exp_avg=np.zeros(4))
    assert [run_json(capsys, *command)[0] for command in commands] == [1, 1]


def test_metrics_beside_a_model_are_no_weights_and_their_nan_is_a_warning(tmp_path, problems):
    save("safetensors", weights(), tmp_path)
    np.savez(tmp_path / "metrics.npz", recall=np.array([0.5, np.nan]))
    (tmp_path / "source.zip").write_bytes(_zip("train.py", b"import torch"))
    assert problems(tmp_path) == [("non_finite", "warning", "recall")]
    assert load_tensors(tmp_path).keys() == weights().keys()


def test_four_bit_codes_in_a_float_dtype_are_not_taken_for_floats(tmp_path, problems, tensors):
    codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(2).view(torch.bfloat16)[:, None]
    assert codes.isnan().any()
    state = {"l.weight": codes, "l.weight.absmax": torch.rand(16)}
    save_file(state, file := tmp_path / "a.safetensors")
    assert problems(file) == [("non_finite", "error", "l.weight")]
    state["l.weight.quant_state.bitsandbytes__nf4"] = torch.zeros(4, dtype=torch.uint8)
    save_file(state, file)
    assert problems(file) == []
    record = tensors(file)["l.weight"]
    assert (record["packed"], record["l2"], record["sha256"]) == (True, None, sha256(raw(codes)))
    state["l.weight.absmax"][0] = torch.nan
    save_file(state, file)
    assert problems(file) == [("non_finite", "error", "l.weight.absmax")]


@pytest.mark.parametrize(
    ("name", "shape", "sound"),
    [
        *((name, (), True) for name in ("best_loss", "val_loss", "tracker.best", "best_val")),
        *((name, (2,), True) for name in ("action_high", "env.low", "clip_max", "min_q", "bounds")),
        *((name, (2,), False) for name in ("bn.running_var", "w", "max_exp_avg_sq", "mask_token")),
        *((name, (2, 2), False) for name in ("upper.weight", "low_rank_u", "highway")),
        ("logit_scale", (), False),
    ],
)
def test_inf_is_sound_only_in_a_score_or_a_bound(tmp_path, problems, name, shape, sound):
    value = torch.ones(shape)
    for odd, passes in ((torch.inf, sound), (torch.nan, False)):
        value.view(-1)[0] = odd
        torch.save({"fc.weight": torch.ones(2), name: value}, tmp_path / "a.pt")
        assert problems(tmp_path) == ([] if passes else [("non_finite", "error", name)])
