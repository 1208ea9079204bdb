"""`distprobe diff` says which tensors differ, and by how much."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from distprobe.checkpoint.read import stream
from distprobe.cli import main
from tests.checkpoint.files import FORMATS, flip_bit, prefixed, run_json, save, weights


@pytest.fixture
def diff(capsys, tmp_path):
    def result(a, b):
        paths = []
        for name, side in (("a.pt", a), ("b.pt", b)):
            if isinstance(side, dict):
                torch.save(side, tmp_path / name)
                side = tmp_path / name
            paths.append(side)
        status, found = run_json(capsys, "diff", *paths)
        assert status == int(not found["identical"])
        return found

    return result


def names(result):
    return [change["tensor"] for change in result["changed"]], result["only_a"], result["only_b"]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("prefix", ["", "module._orig_mod.", "model.", "net.backbone."])
def test_the_same_weights_are_identical_however_they_were_saved(tmp_path, diff, kind, prefix):
    plain = save("safetensors", weights(), tmp_path / "plain")
    other = save(kind, prefixed(prefix, weights()), tmp_path / "other")
    assert diff(plain, other)["identical"]
    assert diff(other, plain)["n_compared"] == 5
    flip_bit(other, weights()["layers.0.fc.bias"])
    assert names(diff(plain, other)) == (["layers.0.fc.bias"], [], [])


def test_distances_are_those_of_float64_numpy(diff, monkeypatch):
    monkeypatch.setattr(stream, "CHUNK", 16)
    a, b = weights(), weights()
    b["layers.0.fc.weight"][5, 2] += 1
    b["embed_tokens.weight"] = b["embed_tokens.weight"].bfloat16()
    one, cast = diff(a, b)["changed"]
    assert (one["n_changed"], one["first_changed"], one["exact"]) == (1, [5, 2], True)
    for change in (one, cast):
        x, y = (side[change["tensor"]].double().numpy() for side in (a, b))
        assert change["distance"] == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x), 1e-5)
        assert change["max_abs"] == np.abs(x - y).max()


def test_a_manifest_stands_for_its_checkpoint_with_an_estimated_distance(tmp_path, diff):
    a = save("sharded", weights(), tmp_path / "a")
    main(["manifest", str(a), "--output", str(manifest := tmp_path / "a.json")])
    assert diff(manifest, weights())["identical"]
    noisy = weights()
    noisy["embed_tokens.weight"] += 0.01 * weights(1)["embed_tokens.weight"]
    (exact,), (rough,) = (diff(side, noisy)["changed"] for side in (a, manifest))
    assert not rough["exact"]
    assert rough["distance"] == pytest.approx(exact["distance"], rel=0.3)


@pytest.mark.parametrize(
    ("a", "b", "distance"),
    [
        ([0.0, 1.0], [-0.0, 1.0], 0),
        ([0.0, 0.0], [0.0, 3.0], 1),
        ([torch.nan, 2.0], [torch.nan, 3.0], 0.5),
        ([1.0, 2.0], [torch.nan, 2.0], None),
        ([1.0, 2.0], [[1.0, 2.0]], None),
        ([1e200, 0.0], [1e200, 1e200], 1),
        ([1j, 0], [1j, 2j], 2),
    ],
)
def test_every_change_of_bits_or_shape_counts(diff, a, b, distance):
    (change,) = diff(*({"w": torch.from_numpy(np.array(side))} for side in (a, b)))["changed"]
    assert change["distance"] == pytest.approx(distance)


def test_tensors_that_one_side_lacks_are_listed(diff):
    a = prefixed("model.", weights()) | {"lm_head.weight": torch.rand(50, 8)}
    b = prefixed("model.", weights()) | {"model.extra": torch.ones(1)}
    assert names(diff(a, b)) == ([], ["lm_head.weight"], ["model.extra"])
    assert names(diff({"model": weights(), "critic": {"weight": torch.ones(1)}}, weights())) == (
        [],
        ["critic.weight"],
        [],
    )


def test_two_different_models_under_their_own_names_are_not_aligned(diff):
    result = diff(prefixed("encoder.", weights()), prefixed("decoder.", weights()))
    assert (len(result["only_a"]), len(result["only_b"])) == (5, 5)


@pytest.mark.parametrize("kind", ["zip", "dcp"])
def test_a_tied_weight_may_be_saved_under_one_name_or_both(tmp_path, diff, kind):
    tied = weights()
    tied["lm_head.weight"] = tied["embed_tokens.weight"]
    assert diff(save(kind, tied, tmp_path / "tied"), weights())["identical"]


def test_training_state_counts_only_if_both_sides_have_it(diff):
    def full(moment):
        return {"model": weights(), "optimizer": {"state": {0: {"exp_avg": torch.tensor(moment)}}}}

    result = diff(full(1.0), weights())
    assert result["identical"]
    assert "optimizer.state.0.exp_avg" in result["notes"][0]
    assert names(diff(full(1.0), full(2.0))) == (["optimizer.state.0.exp_avg"], [], [])
    assert not diff(full(1.0)["optimizer"], full(2.0)["optimizer"])["identical"]
    assert not diff(full(1.0)["optimizer"], weights())["identical"]


def test_models_with_the_same_names_are_told_apart_by_file(tmp_path, diff):
    for side, seeds in (("a", (0, 1)), ("b", (0, 2))):
        for model, seed in zip(("unet", "vae"), seeds, strict=True):
            save("safetensors", weights(seed), tmp_path / side / model)
    changed, *only = names(diff(tmp_path / "a", tmp_path / "b"))
    assert (set(changed), only) == (set(prefixed("vae/model.safetensors:", weights())), [[], []])


def test_files_decide_only_where_there_are_no_tensors(tmp_path, diff):
    for side in "ab":
        (save("safetensors", weights(), tmp_path / side) / "config.json").write_text(f'"{side}"')
    result = diff(tmp_path / "a", tmp_path / "b")
    assert (result["identical"], result["files"]["changed"]) == (True, ["config.json"])
    assert not diff(tmp_path / "a/config.json", tmp_path / "b/config.json")["identical"]


def test_a_damaged_checkpoint_is_never_called_identical(tmp_path, capsys):
    save_file(weights(), file := tmp_path / "a.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    assert main(["diff", str(file), str(file)]) == 2
    assert "(truncated)" in capsys.readouterr().err


def test_the_table_names_the_element(tmp_path, capsys):
    b = weights()
    b["layers.1.fc.weight"][4, 6] = 9
    paths = [str(save("zip", side, tmp_path / name)) for name, side in (("a", weights()), ("b", b))]
    assert main(["diff", *paths]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].startswith("layers.1.fc.weight")
    assert lines[3].endswith("1 of 56 elements, first at [4, 6]")
    assert lines[-1] == "different: 1 of 5 tensors changed"
