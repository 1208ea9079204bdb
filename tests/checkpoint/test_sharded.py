"""What four real ranks save reads as the whole tensors."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from distprobe.checkpoint import load_tensors
from distprobe.checkpoint.read import stream
from distprobe.cli import main
from distprobe.format.errors import InputError
from distprobe.format.folder import create_folder
from tests.checkpoint.files import check, flip_bit, held, run_json
from tests.ranks import run_ranks

LAYOUTS = ("fsdp", "hsdp", "fsdp_tp")


def build(layout):
    torch.manual_seed(0)
    # Four ranks split 7 rows unevenly, and 2 rows leave two ranks with none.
    model = torch.nn.Sequential(*(torch.nn.Linear(*s) for s in ((5, 12), (12, 7), (7, 2))))
    if layout is None:
        return model
    if layout == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if layout == "fsdp_tp":
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        mesh = mesh["dp"]
    return fully_shard(model, mesh=mesh)


def save_everything(root):
    for layout in LAYOUTS:
        model = build(layout)
        state, moments = get_state_dict(model, torch.optim.Adam(model.parameters(), foreach=False))
        dcp.save(
            {"model": state, "optim": moments, "step": 1}, checkpoint_id=root / f"dcp-{layout}"
        )
        (root / f"ranks-{layout}").mkdir(exist_ok=True)
        torch.save({"model": state}, root / f"ranks-{layout}" / f"rank{dist.get_rank()}.pt")
    state = build("fsdp").state_dict()
    flag = "save_sharded" if torch.__version__ < "2.9" else "save_distributed"
    writer = dcp.HuggingFaceStorageWriter(str(root / "hf"), **{flag: True})
    dcp.save(state, storage_writer=writer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    run_ranks(save_everything, 4, root)
    save_file(build(None).state_dict(), root / "model.safetensors")
    torch.save(build(None).state_dict(), root / "model.pt")
    return root


@pytest.mark.parametrize("name", [f"{k}-{n}" for k in ("dcp", "ranks") for n in LAYOUTS] + ["hf"])
def test_every_sharding_is_identical_to_the_plain_files(saved, capsys, monkeypatch, tmp_path, name):
    monkeypatch.setattr(stream, "CHUNK", 9)
    assert run_json(capsys, "verify", saved / name) == (
        0,
        {"ok": True, "unchecked": [], "problems": [], "notes": []},
    )
    for plain in ("model.safetensors", "model.pt"):
        status, result = run_json(capsys, "diff", saved / plain, saved / name)
        assert (status, result["identical"], result["n_compared"]) == (0, True, 6)
    whole = load_file(saved / "model.safetensors")
    torch.testing.assert_close(load_tensors(saved / name), whole, rtol=0, atol=0)
    rows, _ = check(create_folder(tmp_path), held(whole, label=str(saved / name)))
    assert {row["matches_live"] for row in rows if "optim" not in row["tensor"]} == {True}


def test_one_changed_element_in_one_ranks_file_is_named(saved, capsys, tmp_path):
    copy = shutil.copytree(saved / "dcp-fsdp", tmp_path / "copy")
    main(["manifest", str(copy), "--output", str(tmp_path / "m.json")])
    file = flip_bit(copy, load_file(saved / "model.safetensors")["1.weight"][5])
    assert file.name == "__2_0.distcp"
    (change,) = run_json(capsys, "diff", saved / "model.pt", copy)[1]["changed"]
    assert (change["tensor"], change["first_changed"]) == ("1.weight", [5, 0])
    _, result = run_json(capsys, "verify", copy, "--manifest", tmp_path / "m.json")
    assert [(p["problem"], p["path"], p["tensor"]) for p in result["problems"]] == [
        (problem, file.name, "model.1.weight") for problem in ("corrupt", "changed")
    ]


def test_one_ranks_piece_is_never_taken_for_the_tensor(saved, capsys, tmp_path):
    file = saved / "ranks-fsdp" / "rank0.pt"
    status, result = run_json(capsys, "verify", file)
    assert (status, "one rank's piece" in result["notes"][0]) == (0, True)
    with pytest.raises(InputError, match="every rank's file"):
        load_tensors(file)
    rows, _ = check(create_folder(tmp_path), held(build(None).state_dict(), label=str(file)))
    assert {row["unmatched"] for row in rows} == {"the file holds one rank's piece of the tensor"}
