"""The report in headless Chromium. Every page must load with no error and no request."""

import io
import re
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

from distprobe.cli import main
from distprobe.format.folder import create_folder
from tests.analysis.report.browsing import as_opened, labels, lines, opened, point_at, tip_at
from tests.analysis.report.pages import BASE, HOSTILE, LAYERS, activation, report
from tests.analysis.runs import row, sharded


@pytest.fixture(scope="module")
def broken_page(browser, broken):
    with opened(browser, broken) as page:
        yield page


@pytest.fixture
def page(broken_page):
    return as_opened(broken_page)


def test_findings_come_first_and_lead_to_their_cell(page):
    sections = page.locator("main > section").evaluate_all("all => all.map(s => s.id)")
    assert sections[:3] == ["verdict", "findings", "curves"]
    finding = page.locator("article", has=page.locator("h3", has_text="non_finite")).first
    page.select_option("#layer-kind", "grad")
    finding.get_by_text("By layer").click()
    assert page.input_value("#layer-kind") == "activation"
    frame = page.locator("#layers .by-step").evaluate("node => node.layout.shapes[0]")
    centre = ((frame["x0"] + frame["x1"]) / 2, (frame["y0"] + frame["y1"]) / 2)
    assert centre == pytest.approx((11, 7))
    assert 0 <= page.locator("#layers").bounding_box()["y"] < 200
    finding.get_by_text("By rank").click()
    assert "layers.7" in tip_at(page, "ranks", 2, 11, "NaN")
    finding.get_by_text("History and histogram").click()
    assert page.inner_text("#tensor-name") == "layers.7"
    assert page.inner_text("#histogram-note") == "step 11: 48 elements, 1 NaN"


def test_nan_missing_and_small_cells_are_three_things(page):
    page.select_option("#layer-kind", "activation")
    values, states = page.locator("#layers .by-step").evaluate("node => node.data.map(t => t.z)")
    assert (values[7][11], states[7][11]) == (None, 0)
    assert (values[0][2], states[0][2]) == (None, None)
    assert (values[9][0], states[9][0]) == (pytest.approx(np.log10(10), abs=0.02), None)
    assert page.locator("#layers .key span").all_text_contents() == ["NaN", "not captured"]
    assert "layers.0" in tip_at(page, "layers", 0, 2, "not captured")
    x, y = point_at(page, "layers", 0, 2)
    hatching = page.screenshot(clip={"x": x - 8, "y": y - 8, "width": 16, "height": 16})
    assert np.ptp(Image.open(io.BytesIO(hatching)).convert("L")) > 50


def test_every_kind_and_statistic_draws(page):
    for kind in page.locator("#layer-kind option").all_text_contents():
        page.select_option("#layer-kind", kind)
        page.select_option("#rank-kind", kind)
    page.select_option("#layer-kind", "grad")
    for statistic in page.locator("#layer-statistic option").all_text_contents()[::-1]:
        page.select_option("#layer-statistic", statistic)
        assert statistic in page.text_content("#layers .cbtitle")
    assert labels(page, "layers") == [f"{name}.weight" for name in LAYERS]


def test_a_click_on_the_odd_rank_opens_its_tensor(page):
    page.select_option("#rank-kind", "activation")
    assert "rank 1\nstep 5\nlayers.4" in tip_at(page, "ranks", 1, 5, "median rank")
    page.mouse.click(*point_at(page, "ranks", 1, 5))
    page.locator("dialog[open] #histogram-note", has_text="step 5:").wait_for()
    assert page.inner_text("#tensor-name") == "layers.4"
    assert page.locator("#history").evaluate("node => node.layout.yaxis.type") == "log"
    assert page.locator("#histogram .annotation-text").all_text_contents() == [
        "fp16: all within",
        "fp8 e5m2: all within",
        "fp8 e4m3: 33.3% above",
    ]


def test_the_table_is_searched_and_sorted(page):
    names = page.locator("#tensor-rows .name")
    page.fill("#tensor-search", "LAYERS.1 w*t")
    assert names.all_text_contents() == ["layers.1.weight", "layers.10.weight"]
    page.fill("#tensor-search", "")
    page.get_by_role("button", name="Largest").click()
    assert names.first.text_content() == "layers.4"


def test_names_stay_text(page):
    page.fill("#tensor-search", "onerror")
    page.locator("#tensor-rows tr").click()
    assert page.inner_text("#tensor-name") == HOSTILE
    page.get_by_role("button", name="Close").click()
    page.fill("#tensor-search", "")
    page.select_option("#layer-kind", "activation")
    assert labels(page, "layers")[-1] == f"{HOSTILE[:22]}…{HOSTILE[-23:]}"
    assert tip_at(page, "layers", 11, 0, "onerror").startswith(HOSTILE)
    assert HOSTILE in page.inner_text("#coverage")
    assert page.inner_text("h1") == "distprobe <i>broken"
    assert page.evaluate("window.ran") is None


def test_against_says_where_the_runs_part(page):
    assert "They part at step 5, in activation layers.4" in page.inner_text("#parting")
    assert "diverged" in tip_at(page, "parting", 4, 5, "layers.4")
    assert "loss (healthy)" in page.locator("#loss .legendtext").all_text_contents()


def test_the_tolerance_is_the_one_that_compare_prints(page, broken, healthy, capsys):
    main(["compare", str(broken.parent), str(healthy.parent)])
    printed = re.search(r"distance (\S+), tolerance (\S+),", capsys.readouterr().out).groups()
    drawn = lines(page, "#distance")
    assert tuple(f"{drawn[name][5]:.2g}" for name in ("layers.4", "its tolerance")) == printed
    assert "there is {}, and the tolerance {}.".format(*printed) in page.inner_text("#parting")


def test_a_cell_of_the_comparison_opens_both_histories(page):
    page.mouse.click(*point_at(page, "parting", 4, 5))
    page.locator("dialog[open] #histogram-note", has_text="step 5:").wait_for()
    drawn = lines(page, "#history")
    values = np.array([activation(5, rank, 4) for rank in range(3)])
    for name, factors in (("rms", [[1], [1000], [1]]), ("rms (healthy)", 1)):
        assert list(drawn[name]) == list(range(12))
        assert drawn[name][5] == pytest.approx(np.sqrt(((values * factors) ** 2).mean()), rel=2e-4)


def test_a_diverged_pair_of_sound_runs_opens_with_its_verdict_and_no_green(browser, tmp_path):
    a, b = (report(tmp_path / name, [row(BASE * n)]) for name, n in (("a", 1), ("b", 2)))
    assert main(["report", str(a.parent), "--against", str(b.parent)]) == 0
    with opened(browser, a) as page:
        assert page.inner_text("main").startswith("Against b: diverged, from step 0, in grad w.")
        assert "Nothing looks wrong" not in page.inner_text("main")
        assert page.locator(".sound").count() == 0


def test_a_healthy_run_says_so(browser, healthy):
    with opened(browser, healthy) as page:
        assert "No findings." in page.inner_text("#findings")
        assert page.locator("#loss .point").count() == 12


def test_pooled_rows_keep_and_name_the_odd_rank_and_tensor(browser, tmp_path):
    rows = []
    for step in range(3):
        for i in range(100):
            own = {"step": step, "kind": "activation", "name": "a", "rank": i}
            rows.append(row(BASE * (50 if (step, i) == (1, 71) else 1), **own))
            # The spike is in a tensor that is far smaller than its neighbour.
            scale = (1e-6 if i % 2 else 1) * (100 if (step, i) == (2, 41) else 1)
            rows.append(row(BASE * scale, step=step, name=f"w{i}", seq=-i))
    with opened(browser, report(tmp_path, rows)) as page:
        page.select_option("#rank-kind", "activation")
        assert labels(page, "ranks")[34:36] == ["68\u201369", "rank 71 of 70\u201371"]
        page.select_option("#layer-kind", "grad")
        assert labels(page, "layers")[20] == "w41 (+1)"
        page.check("#layer-every")
        assert labels(page, "layers") == [f"w{i}" for i in range(100)]


def test_the_fp16_range_of_a_gradient_allows_for_the_loss_scale(browser, tmp_path):
    rows = [row([0, 1e-10, 1e-9, 2.0], loss_scale=65536.0)]
    with opened(browser, report(tmp_path, rows)) as page:
        page.locator("#tensor-rows tr").click()
        assert page.locator("#histogram .annotation-text").all_text_contents()[:2] == [
            "fp16 at loss scale 65536: 25% above",
            "fp8 e5m2: 50% below",
        ]


def test_a_missing_rank_opens_on_the_step_that_it_did_not_reach(browser, tmp_path):
    rows = [row(BASE + step, step=step, kind="activation", name="a") for step in range(4)]
    for step in range(3):
        rows.append(row(BASE - step - 1, step=step, rank=1, kind="activation", name="a"))
        rows += sharded(BASE, replicas=2, step=step, seq=1)
    stopped = {1: {"status": "failed"}}
    with opened(browser, report(tmp_path, rows, records=stopped)) as page:
        assert page.inner_text("article h3") == "missing_rank"
        assert tip_at(page, "ranks", 1, 3, "not captured").startswith("rank 1\nstep 3")


def test_a_run_with_no_rows_opens(browser, tmp_path):
    assert main(["report", str(create_folder(tmp_path).root)]) == 0
    with opened(browser, tmp_path / "report.html") as page:
        assert "No tensors were captured." in page.inner_text("#layers")
        assert "needs the updates and params probes" in page.inner_text("#updates")


SWATCHES = """
const factors = FACTOR_COLOURS.map(([at, colour]) => `${colour} ${100 * at}%`);
const states = [...new Set(Object.values(STATES).map(([, colour]) => colour))];
const strip = (paint) => `<div style="height:10px;width:100px;background:${paint}"></div>`;
document.body.style.margin = 0;
const scales = [SCALE, factors].map((stops) => `linear-gradient(to right, ${stops})`);
document.body.innerHTML = [...scales, ...states].map(strip).join("");
return states.length;
"""


def cielab(pixels):
    rgb = np.asarray(pixels)[..., :3] / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_xyz = [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
    xyz = linear @ np.transpose(to_xyz) / [0.9505, 1, 1.089]
    x, y, z = np.moveaxis(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116), -1, 0)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -1)


@pytest.mark.parametrize("vision", ["none", "protanopia", "deuteranopia", "tritanopia"])
def test_no_state_looks_like_a_value_or_like_another_to_any_reader(browser, vision):
    own = files("distprobe.analysis.report")
    script = "".join((own / "web" / name).read_text() for name in ("charts.js", "scales.js"))
    with browser.new_page() as page:
        n_states = page.evaluate(f"() => {{{script}{SWATCHES}}}")
        emulation = page.context.new_cdp_session(page)
        emulation.send("Emulation.setEmulatedVisionDeficiency", {"type": vision})
        seen = cielab(Image.open(io.BytesIO(page.screenshot())))
    scale, states = seen[[5, 15], 1:99].reshape(-1, 3), seen[25 : 10 * n_states + 25 : 10, 50]
    for index, state in enumerate(states):
        others = np.concatenate([scale, np.delete(states, index, 0)])
        assert np.linalg.norm(others - state, axis=1).min() > 15, index
