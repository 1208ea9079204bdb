"""Runs written row by row, for what training does not readily give."""

import numpy as np
import pytest

from distprobe import ConfigError, InputError, open_run
from distprobe.analysis.compare import measure
from tests.analysis.runs import row, sharded, write_run

X = np.random.default_rng(0).normal(size=(6, 5))
NOISE = np.random.default_rng(1).normal(size=(6, 5))


@pytest.fixture
def compare(tmp_path_factory):
    def compare(a, b, **keys):
        ours, theirs = (write_run(tmp_path_factory.mktemp("run"), rows).root for rows in (a, b))
        return open_run(ours).compare(theirs, **keys)

    return compare


def changed(index, value):
    values = X.copy()
    values[index] = value
    return values


@pytest.mark.parametrize(
    ("values", "message", "distance"),
    [
        (None, "it has no gradient in B", 1),
        (X[:5], "its shape differs", None),
        (0 * X, "it is all zero in B", 1),
        (changed((0, 0), np.nan), "it holds NaN in B only", pytest.approx(0.02, abs=0.02)),
        (np.full_like(X, np.inf), "it holds Inf in B only", 1),
        (X * 1e200, "it differs by at least 1 of its size", 1),
    ],
)
def test_an_unlike_tensor_diverges_with_the_reason(compare, values, message, distance):
    first = compare([row(X)], [row(values)]).first
    assert (first.message, first.distance) == (message, distance)


def test_equal_nans_and_missing_gradients_are_identical(compare):
    rows = [row(changed(0, np.nan)), row(None, name="unused"), row(X[:0], name="empty")]
    assert compare(rows, rows).verdict == "identical"


def test_no_gradient_is_close_to_a_gradient_of_zeros(compare):
    assert compare([row(None)], [row(np.zeros(3))]).verdict == "close"


def test_one_flipped_bit_is_close_and_never_identical(compare):
    comparison = compare([row(X)], [row(changed((2, 2), np.nextafter(X[2, 2], 9)))])
    assert (comparison.verdict, comparison.first_unequal.name) == ("close", "w")


def test_the_tolerance_suits_the_coarser_dtype_and_can_be_set(compare):
    a, near = [row(X)], X + 0.01 * NOISE
    assert compare(a, [row(near)]).verdict == "diverged"
    assert compare(a, [row(near)], tolerance=0.05).verdict == "close"
    coarse = [row(near, compute_dtype="bfloat16")]
    assert compare(a, coarse).verdict == "close"
    assert compare(a, coarse, tolerance=1e-3).first.tolerance == 1e-3


def test_the_tolerance_follows_slow_drift_up_to_a_ceiling_but_no_leap(compare, monkeypatch):
    # Two steps at a time, so that what is remembered has to outlast a batch.
    monkeypatch.setattr(measure, "_BATCH_VALUES", 128)
    a = [row(X, step=step) for step in range(16)]
    drifting = [row(X + 1e-6 * 3**step * NOISE, step=step) for step in range(16)]
    assert compare(a, drifting[:11]).verdict == "close"
    comparison = compare(a, drifting)
    assert comparison.first.step == 12
    assert any("gradually" in note for note in comparison.notes)
    assert compare(a, [*drifting[:3], row(X + 0.05 * NOISE, step=3)]).first.step == 3


def test_skipped_steps_widen_the_tolerance_only_where_there_was_rounding(compare):
    def run(first, second):
        losses = [row(1.5, kind="logged", name="loss", step=step) for step in range(11)]
        return [*losses, row(X + first * NOISE), row(X + second * NOISE, step=10)]

    assert compare(run(0, 0), run(0, 1e-3)).first.step == 10
    assert compare(run(0, 0), run(1e-7, 1e-3)).verdict == "close"


def test_activations_that_were_exact_for_some_steps_are_held_to_the_first_tolerance(compare):
    a = [row(X, kind="activation", step=step) for step in range(5)]
    assert compare(a, [*a[:4], row(X + 1e-4 * NOISE, kind="activation", step=4)]).first.step == 4


def test_a_kink_may_move_early_layers_but_not_the_last(compare):
    def run(last, early):
        return [
            row(X + size * NOISE, name=name, seq=seq, step=step)
            for step, sizes in enumerate([(last and 1e-7, early and 1e-7), (last, early)])
            for seq, (name, size) in enumerate(zip(("last", "early"), sizes, strict=True))
        ]

    assert compare(run(0, 0), run(1e-7, 5e-3)).verdict == "close"
    assert compare(run(0, 0), run(5e-3, 5e-3)).first.name == "last"


def test_incomplete_rows_are_left_out_and_counted(compare):
    whole = [*sharded(X.ravel(), [10]), row(X, name="v")]
    comparison = compare(whole, [sharded(2 * X.ravel(), [10])[0], row(X, name="v")])
    assert comparison.verdict == "identical"
    assert comparison.notes == (
        "1 of 2 rows lack a rank's piece in one run, and were not compared",
    )
    with pytest.raises(InputError, match="lack some ranks' pieces"):
        compare(whole, sharded(X.ravel(), [10])[:1])


def test_a_replica_that_differs_is_not_hidden_by_the_majority(compare):
    good = sharded(X.ravel(), replicas=3)
    bad = [*good[:2], sharded(NOISE.ravel(), replicas=3)[2]]
    assert "copies of it disagree" in compare(good, bad).first.message


def test_terms_of_a_sum_are_compared_by_their_sketches(compare):
    terms = {"layout": "partial", "shard": 0, "n_shards": 1, "n_replicas": 2}
    parts = [row(X - NOISE, rank=0, **terms), row(NOISE, rank=1, **terms)]
    assert compare([row(X)], parts).verdict == "close"
    assert compare([row(2 * X)], parts).first.distance == pytest.approx(0.5, abs=0.15)


def stages(names, scale=1):
    """A pipeline of two stages with a layer each, in which each rank counts `seq` by itself."""
    return [
        row(X * (stage + 1) * scale, name=name, rank=stage, first_rank=stage, seq=0)
        for stage, name in enumerate(names)
    ]


def test_names_match_across_pipeline_stages_in_the_order_of_backward(compare):
    single = [row(2 * X, name="layers.1", seq=0), row(X, name="layers.0", seq=1)]
    names = ["layers.0", "layers.1"]
    assert compare(single, stages(names)).verdict == "identical"
    assert compare(stages(names, 2), single).first.name == "layers.1"
    assert compare(stages(names, 2), stages(names)).first.name == "layers.1"


def test_a_name_in_several_stages_is_told_apart_and_can_be_mapped(compare):
    local = stages(["layers.0", "layers.0"])
    assert compare(local, stages(["layers.0", "layers.0"], 2)).first.name == "layers.0@1"
    single = [row(X, name="layers.0"), row(2 * X, name="layers.1")]
    comparison = compare(local, single, names={"layers.0@1": "layers.1"})
    assert (comparison.verdict, len(comparison.tensors)) == ("identical", 2)


def test_names_on_one_side_are_listed_and_can_be_mapped(compare):
    a = [row(X, name=name) for name in ("head", "h.0.w", "h.1.w")]
    b = [row(X, name="head"), row(X, name="layers.0.w"), row(NOISE, name="layers.1.w")]
    comparison = compare(a, b)
    assert comparison.only_a == ("h.0.w", "h.1.w")
    assert comparison.only_b == ("layers.0.w", "layers.1.w")
    for names in ({"h": "layers"}, {r"re:^h\.(\d)": r"layers.\1"}):
        comparison = compare(a, b, names=names)
        assert (comparison.first.name, comparison.only_a) == ("h.1.w", ())
    assert compare(a, b, names={"h": "layers"}, exclude="h.1").verdict == "identical"
    with pytest.raises(ConfigError, match="it is a name in B, so write h=layers"):
        compare(a, b, names={"layers": "h"})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"step": 1}, "no step in common: A has step 0 and B has step 1"),
        ({"name": "v"}, "no tensor in common: A has names such as 'w' and B such as 'v'"),
        ({"kind": "param"}, "no tensor in common: A has rows of .*grad"),
    ],
)
def test_runs_that_share_only_their_loss_are_an_error(compare, other, message):
    losses = [row(1.5, kind="logged", name="loss", step=step) for step in (0, 1)]
    with pytest.raises(InputError, match=message):
        compare([row(X), *losses], [row(X, **other), *losses])


def test_activations_alone_that_are_split_differently_are_an_error(compare):
    halves = [row(half, kind="activation", rank=rank) for rank, half in enumerate(np.split(X, 2))]
    with pytest.raises(InputError, match="split the batch differently"):
        compare([row(X, kind="activation")], halves)


def test_a_logged_scalar_counts_only_where_there_are_no_gradients(compare):
    a, b = ([row(seconds, kind="logged", name="time")] for seconds in (1.0, 2.0))
    assert compare(a, b).first.message == "it is 1 in A and 2 in B"
    comparison = compare([*a, row(X)], [*b, row(X)])
    assert comparison.verdict == "close"
    assert "the logged value time differs from step 0" in comparison.notes[0]


@pytest.mark.parametrize("values", [X, X[:5]], ids=["oblong", "square"])
def test_a_transposed_weight_is_no_divergence_unless_its_values_differ(compare, values):
    def weight(values, module_type):
        return [row(values.copy(), kind="param", module_type=module_type)]

    original = weight(values, "Conv1D")
    comparison = compare(original, weight(values.T, "Linear"))
    assert comparison.verdict == "close"
    assert ["store w transposed" in note for note in comparison.notes] == [True]
    first = compare(original, weight(1.01 * values.T, "Linear")).first
    assert first.distance == pytest.approx(0.01, rel=0.02) and "transposed" in first.message


def test_a_square_weight_that_one_class_holds_transposed_diverges(compare):
    a, b = ([row(x.copy(), kind="param", module_type="Linear")] for x in (X[:5], X[:5].T))
    assert "in another order" in compare(a, b).first.message
