"""Absurd files are refused by name, and no damaged one crashes a parser."""

import contextlib
import io
import json
import os
import pickle
import pickletools
import random
import struct
import subprocess
import sys
import zipfile
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.metadata import MetadataIndex

from distprobe.checkpoint.diff.compare import diff, read_side
from distprobe.checkpoint.formats import pickle_size
from distprobe.checkpoint.formats.pickles import read_pickle
from distprobe.checkpoint.formats.section import InMemory
from distprobe.checkpoint.problems import Unreadable
from distprobe.checkpoint.read.contents import open_checkpoint
from distprobe.checkpoint.verify.verdict import verify
from distprobe.cli import main
from distprobe.format.errors import InputError
from tests.checkpoint.files import save, weights
from tests.checkpoint.other_files import WRITERS, small, write_gguf
from tests.mutations import ROUNDS, mutated_bytes

ODD_VALUES = (None, True, -1, 0, 1, 2**31, 2**64, 1.5, "", "F32", "../x", [], [-1], [2**40] * 2, {})


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, end, start=0):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def with_pickle(archive, edit, compression=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            if name.endswith("data.pkl"):
                new.writestr(name, edit(old.read(name)), compression)
            else:
                new.writestr(name, old.read(name))
    return result.getvalue()


def gguf_header(n_tensors, n_keys):
    return b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_keys)


def doubling(leaf, levels):
    for _ in range(levels):
        leaf = [leaf, leaf]
    return leaf


def oversized_view(data):
    return data.replace(b"K\x07\x85", b"J\xff\xff\xff\x7f\x85")


ABSURD = {
    "header.safetensors": lambda: struct.pack("<Q", 2**62) + b"{}",
    "shape.safetensors": lambda: safetensors({"w": entry([2**40, 2**40], 4)}, bytes(4)),
    "data.safetensors": lambda: safetensors({"w": entry([2**50], 2**52)}),
    "empty.safetensors": lambda: safetensors({"w": entry([2**62, 2**62, 0], 0)}),
    "dims.safetensors": lambda: safetensors({"w": entry([1] * 33, 4)}, bytes(4)),
    "negative.safetensors": lambda: safetensors({"w": entry([-1], 4)}, bytes(4)),
    "overlap.safetensors": lambda: safetensors(dict.fromkeys("ab", entry([1], 4)), bytes(4)),
    "trailing.safetensors": lambda: safetensors({"w": entry([1], 4)}, bytes(8)),
    "nested.safetensors": lambda: safetensors(b'{"w":' + b"[" * 100_000),
    "renamed.safetensors": lambda: saved(weights()),
    "expanded.pt": lambda: saved(torch.zeros(1).expand(2**40)),
    "view.pt": lambda: with_pickle(saved(torch.zeros(7)), oversized_view),
    "nested.pt": lambda: with_pickle(saved(0), lambda _: b")" + b"\x85" * 100_000 + b"."),
    "doubling.pt": lambda: saved(doubling(torch.zeros(1), 60)),
    "length.pt": lambda: with_pickle(saved(0), lambda _: b"\x8e" + struct.pack("<Q", 2**62)),
    "strings.gguf": lambda: gguf_header(0, 1) + struct.pack("<Q1sIIQ", 1, b"k", 9, 8, 2**60),
    "numbers.gguf": lambda: gguf_header(0, 1) + struct.pack("<Q1sIIQ", 1, b"k", 9, 0, 2**60),
    "count.gguf": lambda: gguf_header(2**60, 0),
    "shape.gguf": lambda: gguf_header(1, 0) + struct.pack("<Q1sIQIQ", 1, b"w", 1, 2**50, 0, 0),
    "deflated.pt": lambda: with_pickle(saved(0), lambda _: b"N" * 10**7, zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_file_is_corrupt_from_its_header_alone(tmp_path, name):
    (tmp_path / name).write_bytes(ABSURD[name]())
    contents = open_checkpoint(tmp_path / name)
    assert ([problem.problem for problem in contents.problems], contents.tensors) == (
        ["corrupt"],
        [],
    )


def test_dcp_metadata_cannot_multiply_what_is_stored(tmp_path):
    file = save("dcp", {"w": torch.zeros(1 << 18)}, tmp_path) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    tensor, (stored,) = metadata.state_dict_metadata["model.w"], metadata.storage_data.values()
    for offset in range(1 << 18, 1100 << 18, 1 << 18):
        tensor.chunks.append(replace(tensor.chunks[0], offsets=torch.Size([offset])))
        metadata.storage_data[MetadataIndex("model.w", [offset])] = stored
    tensor.size = torch.Size([1100 << 18])
    file.write_bytes(pickle.dumps(metadata))
    (problem,) = open_checkpoint(tmp_path).problems
    assert "its tensors claim 1,153,433,600 bytes" in problem.message


def test_refusing_a_header_does_not_wait_for_torch(tmp_path):
    (file := tmp_path / "header.safetensors").write_bytes(ABSURD[file.name]())
    code = "import sys, distprobe.cli as c; print(c.main(sys.argv[1:]), 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, "verify", file], text=True)
    assert "over the limit" in output
    assert output.endswith("1 False\n")


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02Nr\xff\xff\xff\xff.",
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",
        b"\x80\x02})" + b"2\x86" * 100 + b"Ns.",
        pickle.dumps(doubling(0, 100)),
    ],
    ids=["memo index", "deep key", "doubling key", "doubling list"],
)
def test_pickles_that_would_exhaust_pythons_own_reader_are_harmless(tmp_path, data):
    (tmp_path / "a.pt").write_bytes(data)
    assert verify(tmp_path, "a").problems == ()


def test_a_pickle_past_the_opcode_limit_is_refused_in_little_memory(tmp_path):
    lists = b"\x80\x02" + b"]" * (pickle_size.MAX_OPCODES + 1) + b"."
    (tmp_path / "weights.pkl").write_bytes(lists)
    (tmp_path / "zipped.pt").write_bytes(with_pickle(saved(0), lambda _: lists))
    (tmp_path / "replay.pkl").symlink_to("weights.pkl")
    code = (
        "import resource, sys, distprobe.cli as cli, distprobe.cli.commands.verify;"
        "resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30));"
        "sys.exit(cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "verify", tmp_path, "--json"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    problems = json.loads(done.stdout)["problems"]
    assert [(p["path"], p["problem"]) for p in problems] == [
        ("weights.pkl", "corrupt"),
        ("zipped.pt", "corrupt"),
        ("replay.pkl", "unsupported"),
    ]
    assert all("over 100,000,000 opcodes" in problem["message"] for problem in problems)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_opcodes_are_counted_as_pickletools_counts_them(monkeypatch, protocol):
    texts = ["a" * size for size in (0, 1, 255, 256, 9000)]
    value = [weights(), texts, b"x" * 70_000, 2**3000, list(range(9000)), [None] * 70_000, 1.5]
    data = pickle.dumps(value, protocol)
    before_stop = sum(1 for _ in pickletools.genops(data)) - 1
    section = InMemory(data + b"N" * 100).section()
    monkeypatch.setattr(pickle_size, "_BUFFER", 1 << 17)
    monkeypatch.setattr(pickle_size, "MAX_OPCODES", before_stop)
    pickle_size.check_opcode_count(section)
    monkeypatch.setattr(pickle_size, "MAX_OPCODES", before_stop - 1)
    with pytest.raises(Unreadable, match="opcodes"):
        pickle_size.check_opcode_count(section)


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.text(max_size=3) | st.tuples(st.integers()), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(PLAIN_DATA)
def test_plain_data_reads_as_pickle_reads_it(value):
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        data = pickle.dumps([value, value], protocol)
        assert read_pickle(io.BytesIO(data), set()) == pickle.loads(data)


def mutated_json(value, draw):
    if not isinstance(value, dict | list) or not value or draw.random() < 0.05:
        return draw.choice(ODD_VALUES)
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    if draw.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated_json(value[key], draw)
    return value


def mutated_header(data, draw):
    end = 8 + int.from_bytes(data[:8], "little")
    return safetensors(mutated_json(json.loads(data[8:end]), draw), data[end:])


def mutated_pickle(data, draw):
    return with_pickle(data, lambda inner: mutated_bytes(inner, draw))


def mutated_text(data, draw):
    return json.dumps(mutated_json(json.loads(data), draw)).encode()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "name", "mutate"),
    [
        ("safetensors", "model.safetensors", mutated_bytes),
        ("safetensors", "model.safetensors", mutated_header),
        ("sharded", "model.safetensors.index.json", mutated_text),
        ("zip", "last.pt", mutated_bytes),
        ("zip", "last.pt", mutated_pickle),
        ("legacy", "old.pth", mutated_bytes),
        ("dcp", ".metadata", mutated_bytes),
        ("dcp", "__0_0.distcp", mutated_bytes),
    ],
)
def test_a_mutated_checkpoint_gives_a_verdict_and_never_an_exception(tmp_path, kind, name, mutate):
    state = {"a.weight": torch.ones(2, 3), "a.bias": torch.ones(2).bfloat16(), "n": torch.tensor(1)}
    file = save(kind, state, tmp_path) / name
    sound, draw, failed = file.read_bytes(), random.Random(0), 0
    for _ in range(ROUNDS):
        file.write_bytes(mutate(sound, draw))
        failed += not verify(tmp_path, "x").ok
    assert failed > ROUNDS // 3


def mutated_member(data, draw):
    """An archive with sound checksums, and one member changed."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        wanted = ("config.json", "constants.pkl", ".npy")
        chosen = draw.choice([name for name in old.namelist() if name.endswith(wanted)])
        for info in old.infolist():
            content = old.read(info)
            if info.filename == chosen:
                content = (mutated_text if chosen.endswith("json") else mutated_head)(content, draw)
            new.writestr(info.filename, content, info.compress_type)
    return result.getvalue()


def mutated_head(data, draw):
    return mutated_bytes(data[:300], draw) + data[300:]


def _write_quantised(tensors, path):
    kind = gguf.GGMLQuantizationType.Q4_0
    write_gguf(
        path, {"a": (gguf.quantize(tensors["a"].numpy(), kind), kind), "b": np.ones(2, "f2")}
    )


_FUZZED = {**WRITERS, "w.gguf": _write_quantised, "w.npy": lambda t, path: np.save(path, t["b"])}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", _FUZZED)
def test_a_mutated_file_of_another_format_gives_a_verdict(tmp_path, name):
    _FUZZED[name](small(), file := tmp_path / name)
    sound, draw, failed = file.read_bytes(), random.Random(0), 0
    mutations = [mutated_bytes, mutated_member if zipfile.is_zipfile(file) else mutated_head]
    for _ in range(ROUNDS):
        file.write_bytes(draw.choice(mutations)(sound, draw))
        failed += not verify(tmp_path, "x").ok
    assert failed > ROUNDS // 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_random_opcodes_are_data_or_unreadable():
    draw, read = random.Random(0), 0
    pieces = [*(bytes([op]) for op in b"(()]}N012\x85\x86\x87abdelostuRQ\x81\x92\x93\x94\x8f\x90")]
    pieces += [b"K\x01", b"h\x00", b"\x8c\x01a", b"ccollections\nOrderedDict\n", b"ctorch\nSize\n"]
    for _ in range(20 * ROUNDS):
        with contextlib.suppress(Unreadable):
            read_pickle(io.BytesIO(b"".join(draw.choices(pieces, k=6)) + b"."), set())
            read += 1
    assert 0 < read < 20 * ROUNDS


@pytest.mark.parametrize("mutate", [mutated_text, mutated_bytes])
def test_a_mutated_manifest_is_used_or_refused_in_one_message(tmp_path, mutate):
    folder, manifest = (
        save("safetensors", {"w": torch.ones(2)}, tmp_path / "a"),
        tmp_path / "m.json",
    )
    main(["manifest", str(folder), "--output", str(manifest)])
    essentials = {k: v for k, v in json.loads(manifest.read_text()).items() if k[0] in "cf"}
    sound, draw, refused = json.dumps(essentials).encode(), random.Random(0), 0
    other = read_side(save("safetensors", {"w": torch.zeros(2)}, folder), "b")
    for _ in range(ROUNDS):
        manifest.write_bytes(mutate(sound, draw))
        try:
            verify(folder, "a", manifest)
            diff(read_side(manifest, "a"), other)
        except InputError:
            refused += 1
    assert 0 < refused < ROUNDS
