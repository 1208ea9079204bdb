"""The summary against float64 NumPy on the whole tensor."""

import hashlib
import random
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from distprobe import open_run
from distprobe.analysis.summary import live_fingerprints, update_summary
from distprobe.format.schema import STATISTICS, SUMMARY
from tests.analysis.runs import EXACT, MOMENTS, row, sharded, statistics, write_run, write_shards

NORMAL = np.random.default_rng(0).normal(size=40)
OTHER = NORMAL[::-1] * 2
BROKEN = np.where(np.arange(40) == 30, np.nan, NORMAL)
HARD = {
    "normal": NORMAL,
    "near 1e38": NORMAL * 1e38,
    "near 1e-38": NORMAL * 1e-38,
    "near 1e300": NORMAL * 1e300,
    "near 1e-300": NORMAL * 1e-300,
    "float64's ends": np.resize([1.7e308, -1.7e308, 1e308], 40),
    "one largest float64": np.concatenate([NORMAL[:39], [sys.float_info.max]]),
    "subnormal": NORMAL * 1e-315,
    "mean 1e4 times the spread": NORMAL + 1e4,
    "mean 1e9 times the spread": NORMAL + 1e9,
    "pieces far apart": np.concatenate([NORMAL[:7] * 1e-30, NORMAL[7:] * 1e30]),
    "constant": np.full(40, 0.1),
    "zeros": np.zeros(40),
    "some not finite": np.concatenate([[np.nan] * 7, [np.inf, -np.inf, 0.0], NORMAL[10:]]),
    "none finite": np.full(40, np.nan),
}
CUTS = (7, 7, 8, 33)


def replicas(name, *copies, **columns):
    place = {"layout": "global", "shard": 0, "n_shards": 1, "n_replicas": len(copies), **columns}
    return [row(values, name=name, rank=rank, **place) for rank, values in enumerate(copies)]


def local(name, *parts):
    return [row(values, name=name, rank=rank, call=call) for rank, call, values in parts]


def changed(rows, index, **columns):
    return [{**each, **columns} if i == index else each for i, each in enumerate(rows)]


def terms(name, *values, **columns):
    return replicas(name, *values, layout="partial", **columns)


def cases():
    for name, values in HARD.items():
        yield from sharded(values, CUTS, replicas=2, name=name, bounds=[-1.0, 0.5])
    yield from replicas("one odd", OTHER, NORMAL, NORMAL)
    yield from replicas("odd and huge", NORMAL * 1e-30, NORMAL * 1e38, NORMAL * 1e-30)
    yield from replicas("tie", NORMAL, OTHER)
    yield from replicas("tie with NaN", NORMAL, BROKEN)
    yield from replicas("lone replica", NORMAL, n_replicas=4)
    yield from replicas("no gradient", None, None)
    yield from replicas("one without gradient", None, NORMAL, NORMAL)
    yield from changed(replicas("replica dtypes", NORMAL, NORMAL, NORMAL), 0, dtype="bfloat16")
    yield from changed(sharded(NORMAL, [9], 3, name="odd piece"), 3, **statistics(OTHER[9:], 9))
    yield from sharded(NORMAL, CUTS, name="missing piece")[:-1]
    yield from changed(
        sharded(NORMAL, [9], name="piece without"), 1, **dict.fromkeys(STATISTICS.names)
    )
    yield from sharded(NORMAL, [9], name="wrong size", global_shape=[50])
    yield from sharded(NORMAL, [9], name="complex", global_shape=[20], dtype="complex64")
    for column, value in (
        ("layout", "local"),
        ("dtype", "float16"),
        ("global_shape", [4, 10]),
        ("n_shards", 3),
    ):
        yield from changed(sharded(NORMAL, [9], name=f"other {column}"), 1, **{column: value})
    yield from terms("partial", NORMAL, OTHER)
    yield from terms("averaged", NORMAL, OTHER, reduce_scale=0.5)
    yield from terms("missing term", NORMAL, OTHER, n_replicas=3)
    yield from local("alone", (0, 0, NORMAL))
    yield from local("two ranks", (0, 0, NORMAL), (1, 0, OTHER))
    yield from local("swapped", (0, 0, OTHER), (1, 0, NORMAL))
    yield from local("two calls", (0, 0, NORMAL), (0, 1, OTHER))
    yield from local("ragged", (0, 0, NORMAL[:5]), (0, 1, NORMAL), (1, 0, BROKEN), (2, 0, None))
    yield from sharded(NORMAL, [9], name="sharded calls")
    yield from sharded(OTHER, [9], name="sharded calls", call=1)
    yield from (row(NORMAL, name="stages", rank=rank, first_rank=rank) for rank in (0, 1))
    yield from changed(
        local("bare", (0, 0, NORMAL), (1, 0, OTHER)), 1, hist_exp=None, hist_count=None, sketch=None
    )
    for rank, buckets in enumerate((64, 32)):
        yield row(
            NORMAL,
            name="other options",
            rank=rank,
            **{"sketch": [1.0] * buckets},
            bounds=[float(rank)],
        )
    for each in sharded(NORMAL, [9], name="long sketch"):
        piece = (NORMAL[:9], 0) if each["shard"] == 0 else (NORMAL[9:], 9)
        yield {**each, **statistics(*piece, buckets=150)}


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("run"), list(cases()))
    return open_run(folder.root).summary()


@pytest.fixture(scope="module")
def rows(summary):
    return {each["name"]: each for each in summary.to_pylist()}


def assert_describes(found, values, hashes=True):
    expected = statistics(values)
    exact = [name for name in EXACT if hashes or name != "fingerprint"]
    assert {name: found[name] for name in exact} == {name: expected[name] for name in exact}
    for name in MOMENTS:
        if expected[name] is None:
            assert found[name] is None
            continue
        # A mean that cancels is known only to the rounding of its terms.
        floor = 1e-14 * expected["abs_max"] if name in ("mean", "std") else 0
        assert found[name] == pytest.approx(expected[name], rel=1e-6, abs=floor + 2e-323), name
    if hashes and (expected["abs_max"] or 0) < 1e37:
        tolerance = 1e-6 * (expected["l2"] or 0) + 1e-43
        assert found["sketch"] == pytest.approx(expected["sketch"], abs=tolerance)


def test_the_summary_has_the_documented_columns(summary):
    assert summary.column_names == SUMMARY.names
    assert [
        str(f.type).replace("l: ", "item: ").replace("element: ", "item: ") for f in summary.schema
    ] == [str(f.type) for f in SUMMARY]


@pytest.mark.parametrize("name", HARD)
def test_uneven_empty_and_replicated_shards_add_up_to_the_whole_tensor(rows, name):
    found = rows[name]
    assert_describes(found, HARD[name])
    assert found["bound_counts"] == statistics(HARD[name], bounds=[-1.0, 0.5])["bound_counts"]
    assert (found["n_ranks"], found["complete"], found["replicas_agree"]) == (10, True, True)


def test_a_constant_tensor_has_exactly_no_spread(rows):
    assert rows["zeros"]["std"] == 0
    assert rows["constant"]["std"] < 1e-16


@settings(
    max_examples=6,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(
    st.lists(
        st.tuples(st.lists(st.floats(), max_size=12), st.lists(st.integers(0, 12), max_size=4)),
        min_size=25,
        max_size=25,
    )
)
def test_any_values_split_anywhere_add_up(tmp_path_factory, tensors):
    written = []
    for index, (values, cuts) in enumerate(tensors):
        cuts = sorted(min(cut, len(values)) for cut in cuts)
        written += sharded(np.array(values, float), cuts, name=str(index))
    found = open_run(write_run(tmp_path_factory.mktemp("run"), written).root).summary()
    assert len(found) == len(tensors)
    for each in found.to_pylist():
        assert_describes(each, tensors[int(each["name"])][0])


@pytest.mark.parametrize(
    ("name", "values", "odd"),
    [
        ("one odd", NORMAL, [0]),
        ("odd and huge", NORMAL * 1e-30, [1]),
        ("odd piece", NORMAL, [3]),
        ("one without gradient", NORMAL, [0]),
        ("replica dtypes", NORMAL, [0]),
        ("tie", NORMAL, [0, 1]),
        ("tie with NaN", BROKEN, [0, 1]),
    ],
)
def test_replicas_count_once_and_those_outside_a_majority_are_named(rows, name, values, odd):
    assert_describes(rows[name], values)
    assert (rows[name]["replicas_agree"], rows[name]["odd_ranks"]) == (False, odd)
    assert rows[name]["dtype"] == "float32"


def test_one_replica_is_complete_with_nothing_to_compare(rows):
    found = rows["lone replica"]
    assert (found["complete"], found["replicas_agree"], found["odd_ranks"]) == (True, None, [])


def test_a_parameter_with_no_gradient_has_nulls_and_not_zeros(rows):
    assert [rows["no gradient"][name] for name in STATISTICS.names] == [None] * len(STATISTICS)
    assert rows["no gradient"]["complete"]


@pytest.mark.parametrize(
    ("name", "seen"), [("missing piece", 33), ("piece without", 9), ("wrong size", 40)]
)
def test_part_of_a_tensor_is_incomplete_and_has_no_hashes(rows, name, seen):
    assert_describes(rows[name], NORMAL[:seen], hashes=False)
    assert [rows[name][key] for key in ("complete", "fingerprint", "sketch")] == [False, None, None]


def test_a_complex_tensor_is_complete_at_two_values_an_element(rows):
    assert rows["complex"]["complete"]


@pytest.mark.parametrize("column", ["layout", "dtype", "global_shape", "n_shards"])
def test_pieces_that_do_not_fit_together_give_no_numbers(rows, column):
    found = rows[f"other {column}"]
    assert [found[name] for name in STATISTICS.names] == [None] * len(STATISTICS)
    assert found["complete"] is False


@pytest.mark.parametrize(("name", "scale"), [("partial", 1), ("averaged", 0.5)])
def test_of_partial_terms_only_the_sketch_is_summed(rows, name, scale):
    found = rows[name]
    assert found["sketch"] == pytest.approx(
        statistics((NORMAL + OTHER) * scale)["sketch"], abs=1e-6
    )
    assert [key for key in STATISTICS.names if found[key] is not None] == ["numel", "sketch"]
    assert (found["numel"], found["complete"], found["replicas_agree"]) == (40, True, None)


def test_a_sum_that_lacks_a_term_has_no_sketch(rows):
    assert (rows["missing term"]["complete"], rows["missing term"]["sketch"]) == (False, None)


def test_local_rows_pool_over_ranks_and_calls(rows):
    found = rows["ragged"]
    assert_describes(found, np.concatenate([NORMAL[:5], NORMAL, BROKEN]), hashes=False)
    per_rank = [statistics(np.concatenate([NORMAL[:5], NORMAL]))["rms"], statistics(BROKEN)["rms"]]
    assert [found["rank_rms_min"], found["rank_rms_max"]] == pytest.approx(sorted(per_rank))
    assert (found["n_ranks"], found["n_calls"], found["worst_rank"]) == (3, 2, 1)
    assert (found["global_shape"], found["complete"]) == (None, True)


def test_with_all_values_finite_the_worst_rank_has_the_largest_rms(rows):
    assert (rows["two ranks"]["worst_rank"], rows["swapped"]["worst_rank"]) == (1, 0)


def test_a_single_row_keeps_its_own_statistics_to_the_last_bit(rows):
    expected = statistics(NORMAL)
    assert {name: rows["alone"][name] for name in expected} == expected


def test_pooled_hashes_follow_the_documented_recipe(rows):
    def mix(text):
        return int(hashlib.md5(text.encode()).hexdigest()[:16], 16)

    fingerprint, sketch = 0, np.zeros(64)
    for place, part in enumerate(map(statistics, (NORMAL, OTHER))):
        fingerprint += mix(f"{place}:{part['fingerprint']}")
        twist = mix(str(place))
        sketch += [part["sketch"][(i + twist) % 64] * (-1) ** (twist >> i & 1) for i in range(64)]
    assert rows["two ranks"]["fingerprint"] == f"{fingerprint % 2**64:016x}"
    assert rows["two ranks"]["sketch"] == pytest.approx(sketch, abs=1e-6)


@pytest.mark.parametrize("name", ["two calls", "sharded calls"])
def test_pooled_hashes_are_those_of_the_concatenation_however_it_was_spread(rows, name):
    assert rows[name]["fingerprint"] == rows["two ranks"]["fingerprint"]
    assert rows[name]["sketch"] == pytest.approx(rows["two ranks"]["sketch"], abs=1e-6)


def test_swapped_ranks_differ_by_about_their_true_distance(rows):
    assert rows["swapped"]["fingerprint"] != rows["two ranks"]["fingerprint"]
    distance = np.linalg.norm(np.subtract(rows["swapped"]["sketch"], rows["two ranks"]["sketch"]))
    assert distance == pytest.approx(2**0.5 * np.linalg.norm(NORMAL - OTHER), rel=0.35)


def test_equal_names_in_two_pipeline_stages_stay_apart(summary):
    found = [(r["first_rank"], r["numel"]) for r in summary.to_pylist() if r["name"] == "stages"]
    assert found == [(0, 40), (1, 40)]


def test_what_only_some_rows_hold_is_null(rows):
    assert [rows["bare"][name] for name in ("hist_exp", "hist_count", "sketch")] == [None] * 3
    assert [rows["other options"][key] for key in ("bounds", "bound_counts", "sketch")] == [
        None
    ] * 3


def test_a_sketch_of_any_length_adds_up(rows):
    expected = statistics(NORMAL, buckets=150)["sketch"]
    assert rows["long sketch"]["sketch"] == pytest.approx(expected, abs=1e-6)


def test_the_order_of_files_and_rows_changes_no_bit(tmp_path, summary):
    shuffled = list(cases())
    random.Random(0).shuffle(shuffled)
    folder = write_run(tmp_path, shuffled)
    for index, path in enumerate(sorted(folder.shards.rglob("*.parquet"), reverse=True)):
        path.rename(folder.shards / f"{index}.parquet")
    assert repr(open_run(tmp_path).summary().to_pylist()) == repr(summary.to_pylist())


def test_a_row_that_two_different_files_hold_counts_once(tmp_path):
    written = [*sharded(NORMAL, [9]), *local("x", (0, 0, NORMAL))]
    write_shards(write_run(tmp_path, written), written[1:])
    for found in open_run(tmp_path).summary().to_pylist():
        assert_describes(found, NORMAL)


def test_a_checkpoint_is_offered_each_whole_tensor_that_the_ranks_held(tmp_path):
    first_save = replicas("saved twice", OTHER, OTHER)
    written = [
        *sharded(NORMAL, [9], 2, name="agree"),
        *changed(sharded(NORMAL, [9], 2, name="drifted"), 3, **statistics(BROKEN[9:], 9)),
        *local("own", (0, 0, NORMAL), (1, 0, OTHER)),
        *sharded(NORMAL, [9], name="missing")[:1],
        *first_save,
        *replicas("saved twice", NORMAL, NORMAL, call=1),
    ]
    folder = write_run(tmp_path, [{**each, "kind": "saved_param", "slot": "c"} for each in written])
    saved = live_fingerprints(folder, update_summary(folder)).to_pylist()
    held = {"agree": [NORMAL], "drifted": [NORMAL, BROKEN], "own": [NORMAL, OTHER], "missing": []}
    assert {each["name"]: each["fingerprints"] for each in saved} == {
        name: sorted(statistics(values)["fingerprint"] for values in tensors)
        for name, tensors in {**held, "saved twice": [NORMAL]}.items()
    }
    assert_describes(open_run(tmp_path).summary(name="saved twice").to_pylist()[0], NORMAL)
