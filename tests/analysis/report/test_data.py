"""The numbers in a report, against NumPy on the tensors."""

import re

import numpy as np
import pytest

from distprobe.analysis.diagnose import diagnose
from distprobe.analysis.reader import read_run
from distprobe.analysis.report import culprits, page, pictures
from distprobe.analysis.report.packing import pack
from tests.analysis.report.pages import (
    BASE,
    HOSTILE,
    LAYERS,
    activation,
    cells_of,
    data_of,
    gradient,
    report,
    unpack,
)
from tests.analysis.runs import row, sharded

NAN, INF, DIFFERS, INCOMPLETE, ABSENT, LATER, COPIED, ALONE = 2, 4, 8, 16, 32, 128, 256, 512


def names_of(data, kind):
    tensors = data["tensors"]
    return [name for name, k in zip(tensors["name"], tensors["kind"], strict=True) if k == kind]


def flagged(cells, flag):
    return np.argwhere(np.nan_to_num(cells["flags"]).astype(int) & flag).tolist()


def test_packing_keeps_four_digits_over_the_whole_range():
    values = np.array([0, -0.3, 1e-300, 1.7976931348623157e308, np.nan, np.inf, -np.inf, 2**53 - 1])
    np.testing.assert_array_equal(unpack(pack(values)), values)
    np.testing.assert_allclose(unpack(pack(values, exact=False)), values, rtol=2**-13)


def test_curves_are_the_mean_loss_and_the_norm_of_all_gradients(healthy):
    (loss,), (norm,) = data_of(healthy)["curves"].values()
    np.testing.assert_allclose(loss["values"], 5.01 - 0.1 * np.arange(12))
    whole = [np.linalg.norm([gradient(step, i) for i in range(11)]) for step in range(12)]
    np.testing.assert_allclose(norm["values"], whole)
    assert norm["caveat"] == ""


def test_cells_hold_the_pooled_statistics_in_model_order(healthy):
    data = data_of(healthy)
    assert names_of(data, "activation") == [*LAYERS, HOSTILE]
    assert names_of(data, "grad") == [f"{name}.weight" for name in LAYERS]
    _, cells = cells_of(data["layers"], "activation")
    x = np.array([activation(6, rank, 10) for rank in range(3)])
    expected = {"rms": np.sqrt((x**2).mean()), "l2": np.linalg.norm(x), "std": x.std()}
    expected |= {"min": x.min(), "max": x.max(), "mean": x.mean(), "zeros": 0}
    assert {key: cells[key][10, 6] for key in expected} == pytest.approx(expected, rel=2e-4)
    assert np.argwhere(np.isnan(cells["flags"])).tolist() == [[0, 2]]


def test_the_rank_that_is_off_and_the_rank_with_the_first_nan_stand_alone(broken):
    data = data_of(broken)
    _, cells = cells_of(data["rank_grids"], "activation")
    assert np.argwhere(abs(cells["ratio"]) > 1).tolist() == [[1, 5]]
    assert 2 ** cells["ratio"][1, 5] == pytest.approx(1000, rel=0.05)
    assert data["tensors"]["name"][int(cells["tensor"][1, 5])] == "layers.4"
    assert flagged(cells, NAN) == [[2, 11]]


def test_against_holds_each_tensors_distance(broken):
    against = data_of(broken)["against"]
    assert against["first"] == {"step": 5, "kind": "activation", "name": "layers.4", "slot": ""}
    grid, cells = cells_of(against["grids"], "activation")
    assert np.argwhere(cells["distance"][:, :11] > 0).tolist() == [[4, 5]]
    assert grid["name"][4] == "layers.4"


def test_thinning_keeps_every_spike_dip_and_nan_with_its_step(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_COLUMNS", 8)
    monkeypatch.setattr(pictures, "_STRETCHES", 8)
    monkeypatch.setattr(pictures, "_HISTOGRAMS", 2)
    monkeypatch.setattr(pictures, "_SHORT_RUN", 0)
    factors = {13: 1e4, 14: np.nan, 31: 1e-6, 58: 1e3, 77: np.inf}
    rows = []
    for step in range(80):
        for rank in range(2):
            factor = factors.get(step, 1) if rank else 1
            rows.append(row(BASE * factor, step=step, rank=rank, kind="activation", name="a"))
        rows += sharded(BASE * factors.get(step, 1), step=step)
        rows.append(row(np.float64(factors.get(step, 1)), step=step, kind="logged", name="loss"))
    data = data_of(report(tmp_path, rows))

    grid, cells = cells_of(data["layers"], "grad")
    assert grid["first"] == list(range(0, 80, 10))
    rms = np.sqrt((BASE**2).mean())
    np.testing.assert_allclose(cells["rms"][0] / rms, [1, 1e4, 1, 1, 1, 1e3, 1, 1], rtol=2e-4)
    assert cells["rms_step"][0, [1, 5]].tolist() == [13, 58]
    assert cells["rms_low"][0, 3] == pytest.approx(1e-6 * rms, rel=2e-4)
    assert (flagged(cells, NAN), flagged(cells, INF)) == ([[0, 1]], [[0, 7]])
    assert cells["bad_step"][0, [1, 7]].tolist() == [14, 77]
    for (curve,) in data["curves"].values():
        assert len(curve["steps"]) < 40
        assert set(factors) <= set(curve["steps"])
    _, ranks = cells_of(data["rank_grids"], "activation")
    assert ranks["step"][1, [1, 3, 5, 7]].tolist() == [14, 31, 58, 77]
    histograms = data["histograms"]
    assert {0, 13, 14, 79} <= set(histograms["step"][histograms["id"] == grid["start"]])


def test_faults_of_ranks_and_of_coverage_are_told_apart(tmp_path):
    place = {"kind": "param", "layout": "global", "shard": 0, "n_shards": 1, "n_replicas": 3}
    rows = []
    for rank in range(3):
        own = {"rank": rank, "dp_rank": rank, "dp_size": 3}
        rows.append(row(BASE + (rank == 1), **place, **own))
        rows.append(row(BASE + (rank == 0), kind="input", **own))
        for seq in range(2):
            values = BASE * (np.nan if seq or rank == 2 else 1)
            rows.append(row(values, kind="activation", name=f"a{seq}", seq=seq, **own))
    rows += [*sharded(BASE, [8], name="half")[:1], row(None, name="unused")]
    names = {"unused": "module.unused", "half": "module.half"}
    data = data_of(report(tmp_path, rows, records={0: {"wrapped_names": names}}))
    assert flagged(cells_of(data["rank_grids"], "param")[1], DIFFERS) == [[1, 0]]
    assert flagged(cells_of(data["rank_grids"], "input")[1], COPIED) == [[1, 0], [2, 0]]
    assert flagged(cells_of(data["rank_grids"], "activation")[1], LATER) == [[0, 0], [1, 0]]
    assert names_of(data, "grad") == ["unused", "half"]
    _, cells = cells_of(data["layers"], "grad")
    assert (flagged(cells, ABSENT), flagged(cells, INCOMPLETE)) == ([[0, 0]], [[1, 0]])
    assert data["curves"]["norm"][0]["caveat"] == "incomplete"


def test_a_nan_is_not_called_later_for_a_seq_of_another_pipeline_stage(tmp_path):
    place = {"kind": "activation", "name": "a"}
    rows = [row([np.nan], rank=r, first_rank=r, seq=5 * (1 - r), **place) for r in range(2)]
    _, cells = cells_of(data_of(report(tmp_path, rows))["rank_grids"], "activation")
    assert (flagged(cells, NAN), flagged(cells, LATER)) == ([[0, 0], [1, 0]], [])


def test_a_repeated_step_is_drawn_from_its_last_attempt(tmp_path):
    rows = [row(BASE, step=step) for step in range(4)]
    rows += [row(2 * BASE, step=step, attempt=1) for step in range(2, 5)]
    data = data_of(report(tmp_path, rows))
    norms = data["curves"]["norm"][0]["values"]
    np.testing.assert_allclose(norms / np.linalg.norm(BASE), [1, 1, 2, 2, 2])
    assert data["restarts"] == [{"attempt": 1, "step": 2}]
    (earlier,) = data["earlier"]
    assert (earlier["attempt"], earlier["repeated_from"]) == (0, 2)
    np.testing.assert_allclose(earlier["curves"]["norm"][0]["values"], [np.linalg.norm(BASE)] * 4)


def test_the_most_recent_repeated_attempts_are_drawn_from_shortly_before_the_restart(tmp_path):
    rows = [row(BASE, step=step) for step in range(70)]
    rows += [row(BASE, step=step, attempt=1) for step in range(65, 71)]
    data = data_of(report(tmp_path / "once", rows))
    assert data["earlier"][0]["layers"][0]["first"] == list(range(15, 70))
    data = data_of(report(tmp_path / "often", [row(BASE, attempt=n) for n in range(7)]))
    assert [each["attempt"] for each in data["earlier"]] == [2, 3, 4, 5]


@pytest.mark.parametrize("statistic", ["rank_rms_max", "rank_rms_min", "abs_max", "rms"])
def test_a_spike_is_drawn_by_the_measure_and_the_factor_of_its_finding(tmp_path, statistic):
    rows = []
    for step in range(40):
        # The size drifts, so that its recent median is not that of the whole run.
        values = np.random.default_rng(step).normal(1, 0.01, 4096) * 1.05**step
        odd = values.copy()
        if step == 30 and statistic == "abs_max":
            odd[0] *= 100
        elif step == 30:
            odd *= 1e-3 if statistic == "rank_rms_min" else 500
        if statistic == "rms":
            rows += sharded(odd[:64], [32], step=step)
        else:
            own = {"step": step, "kind": "activation", "name": "a"}
            rows += [
                row(values[:64], rank=0, **own),
                row(odd if step == 30 else odd[:64], rank=1, **own),
            ]
    data = data_of(report(tmp_path, rows))
    findings = diagnose(read_run(tmp_path)).findings
    number, spike = next((n, f) for n, f in enumerate(findings) if f.rule == "spike")
    view = data["findings"][str(number)]
    assert view["statistic"] == spike.as_json()["statistic"] == statistic
    drawn = cells_of(data["layers"], spike.kind)[1][statistic][0, 30] / view["usual"][0]
    assert drawn == pytest.approx(float(re.search(r"to (\S+) times", spike.message)[1]), rel=5e-3)


def test_update_over_weight_is_of_whole_tensors_at_one_step(tmp_path):
    rows = []
    for step in range(2):
        weights = {"w": BASE * (1 + step), "bias": BASE * step}
        for seq, (name, weight) in enumerate(weights.items()):
            own = {"step": step, "name": name, "seq": seq}
            rows += sharded(weight, [3], kind="param", **own)
            pieces = sharded(BASE[::-1] / 1000, [3], kind="update", **own)
            rows += pieces[:1] if (step, name) == (1, "w") else pieces
    _, cells = cells_of(data_of(report(tmp_path, rows))["updates"], "update")
    np.testing.assert_allclose(cells["ratio"], [[1e-3, np.nan], [np.nan, 1e-3]], rtol=2e-4)
    # A piece of an update is missing, which is not the same as a weight of zero.
    assert np.argwhere(np.isnan(cells["flags"])).tolist() == [[0, 1]]


def test_pooled_samples_keep_the_highest_loss_or_the_first_nan_with_its_place(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(culprits, "_MOST_PLACES", 8)
    monkeypatch.setattr(pictures, "MOST_COLUMNS", 2)
    # By step, rank, micro-batch and position.
    losses = np.random.default_rng(0).uniform(1, 2, (6, 2, 2, 3))
    losses[1, 1, 1, 2], losses[4:, 0, 0, 1] = 50, np.nan
    rows = []
    for step, rank, part in np.ndindex(6, 2, 2):
        own = losses[step, rank, part]
        place = {"step": step, "rank": rank, "micro_batch": part, "call": part, "kind": "sample"}
        lists = {"sample_labels": [7, 8, 9], "sample_indices": [step, 10 + step, 20 + step]}
        rows.append(row(own, sample_losses=own.tolist(), **lists, **place))
    (grid,) = data_of(report(tmp_path, rows))["samples"]
    assert (grid["ranks"], grid["first"], grid["last"]) == ([0, 1], [0, 3], [2, 5])
    highest = losses.reshape(2, 3, 2, 6).max((1, 3)).T.ravel()
    np.testing.assert_allclose(grid["cells"]["loss"], highest, rtol=2e-4)
    keys = ("step", "micro_batch", "position", "labels", "index", "flags")
    nan, spike = ([grid["cells"][key][at] for key in keys] for at in (1, 2))
    assert (nan, spike) == ([4, 0, 1, 8, 14, 1 | NAN], [1, 1, 2, 9, 21, 1])


def test_an_event_that_one_rank_wrote_is_counted_and_is_not_set_against_others(tmp_path):
    pulse = {"kind": "pulse", "name": "unclipped_grad"}
    rows = [row(BASE, step=step, rank=rank, **pulse) for step, rank in np.ndindex(4, 3)]
    for step, rank in ((0, 0), (0, 1), (0, 2), (2, 1)):
        rows.append(row(BASE + rank, kind="activation", step=step, rank=rank))
    data = data_of(report(tmp_path, rows))
    assert (names_of(data, "pulse"), len(data["curves"]["norm"])) == ([], 1)
    assert data["kept"]["kinds"] == ["activation", "pulse"]
    np.testing.assert_array_equal(data["kept"]["cells"]["most"], [3, np.nan, 1, np.nan, *[3] * 4])
    assert flagged(cells_of(data["rank_grids"], "activation")[1], ALONE) == [[1, 1]]


def test_a_page_past_the_limit_is_thinned_further(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_SIZE_LIMIT", 0)
    monkeypatch.setattr(pictures, "_LAYER_CELLS", 40)
    data = data_of(report(tmp_path, [row(BASE, step=step) for step in range(40)]))
    assert data["layers"][0]["first"] == [0, 10, 20, 30]
