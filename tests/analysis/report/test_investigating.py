"""Working in a report in Chromium: its range of steps, its address, its keys, a narrow window."""

import re
from datetime import datetime, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distprobe.analysis.diagnose import diagnose
from distprobe.analysis.reader import read_run
from distprobe.analysis.report.page import Contents, render
from distprobe.format.schema import CHECKPOINTS
from distprobe.format.version import footer
from tests.analysis.report.browsing import (
    as_opened,
    follow,
    labels,
    lines,
    narrowed,
    opened,
    point_at,
    settle,
    ticks,
    tip_at,
    visit,
)
from tests.analysis.report.pages import BASE
from tests.analysis.runs import row, sharded, write_run

BLOCKS = [f"model.transformer.blocks.{i}.self_attention.output" for i in range(3)]
HEATMAPS = [f"#{section} .by-step" for section in ("layers", "updates", "ranks")]


def gradient(step, block):
    return np.random.default_rng([step, block]).normal(0, 1e-3, 64)


def attempt_rows(attempt, steps):
    """Two ranks. On rank 1, block 1 is 2,000 times too large at step 31, and block 2 has a NaN at
    step 44 of attempt 0. Block 0 dips at step 50, and its weight hardly moves."""
    rows = []
    for step in steps:
        when = {"attempt": attempt, "step": step}
        for block, name in enumerate(BLOCKS):
            for rank in range(2):
                factors = {(31, 1, 1): 2000, (50, 0, rank): 0.01}
                factors[44, 2, 1] = 1 if attempt else np.nan
                values = np.roll(BASE, rank) * 1.04**step * factors.get((step, block, rank), 1)
                rows.append(row(values, kind="activation", name=name, seq=block, rank=rank, **when))
            own = {"name": f"{name}.weight", "replicas": 2, **when}
            rows += sharded(gradient(step, block), seq=20 - block, **own)
            rows += sharded(BASE + step / 99, kind="param", seq=block, **own)
            update = (BASE + step / 99) * (1e-3 if block else 1e-7)
            rows += sharded(update, kind="update", seq=30 + block, **own)
        rows.append(row(np.float64(5 - step / 20 + attempt), kind="logged", name="loss", **when))
    return rows


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """A run of 60 steps that restarted from step 40, with the findings of its first attempt."""
    root, first = tmp_path_factory.mktemp("restarted"), attempt_rows(0, range(45))
    diagnosis = diagnose(read_run(write_run(root / "first", first).root))
    folder = write_run(root / "run", first + attempt_rows(1, range(40, 60)))
    saved = {"checkpoint": "checkpoints/global_step_40", "attempt": 0, "step": 40, "tensor": "w"}
    schema = CHECKPOINTS.with_metadata(footer(folder.run_id))
    saved |= {"file": "model.pt", "file_sha256": "0" * 64, "matches_live": True}
    saved |= {"checked_at": datetime(2026, 1, 2, 3, 4, tzinfo=timezone.utc)}
    table = pa.Table.from_pylist([saved], schema)
    pq.write_table(table, folder.checkpoint_table)
    path = root / "report.html"
    path.write_bytes(render(Contents(read_run(folder.root), "my run", "run", diagnosis, [])))
    return path


@pytest.fixture(scope="module")
def restarted_page(browser, restarted):
    with opened(browser, restarted) as page:
        yield page


@pytest.fixture
def page(restarted_page):
    """The page, turned from its first finding to the latest attempt."""
    visit(as_opened(restarted_page), "findings?attempt=")
    return restarted_page


def drag(page, section, first, last):
    point_at(page, section, 0, first)
    page.mouse.down()
    point_at(page, section, 1, (first + last) // 2)
    point_at(page, section, 1, last)
    page.mouse.up()
    page.wait_for_url(re.compile("from="))
    settle(page)


def wait_for_step(page, step):
    page.locator("dialog[open] #histogram-note", has_text=f"step {step}:").wait_for()
    settle(page)


def header_bottom(page):
    return page.locator("header").evaluate("node => node.getBoundingClientRect().bottom")


def test_one_range_holds_for_every_chart_through_every_control(page):
    drag(page, "layers", 30, 33)
    page.select_option("#layer-kind", "grad")
    page.select_option("#layer-statistic", "abs_max")
    page.fill("#layer-search", "blocks.1")
    page.select_option("#rank-kind", "param")
    settle(page)
    assert [page.input_value(end) for end in ("#from", "#to")] == ["30", "33"]
    page.locator("#tensor-rows tr").first.click()
    wait_for_step(page, 33)
    for chart in (*HEATMAPS, "#loss", "#norm", "#history"):
        assert ticks(page, chart) == ["30", "31", "32", "33"], chart


def test_a_drag_on_a_line_chart_zooms_the_heatmaps(page):
    page.locator("#loss").scroll_into_view_if_needed()
    points = page.locator("#loss .trace").last.locator(".point")
    left, right = (points.nth(step).bounding_box() for step in (10, 20))
    page.mouse.move(left["x"] + left["width"] / 2, left["y"])
    page.mouse.down()
    page.mouse.move(right["x"] + right["width"] / 2, left["y"], steps=3)
    page.mouse.up()
    page.wait_for_url(re.compile("from=10&to=20"))
    settle(page)
    assert ticks(page, "#ranks") == [str(step) for step in range(10, 21)]


def test_a_double_click_gives_every_step_and_opens_nothing(page):
    every = ticks(page, "#layers")
    drag(page, "layers", 30, 33)
    page.mouse.dblclick(*point_at(page, "layers", 1, 1))
    page.wait_for_url(lambda url: "from=" not in url)
    # A click that was still waiting would open the dialog before this timer ends.
    page.evaluate("() => new Promise((done) => setTimeout(done, 500))")
    assert ticks(page, "#layers") == every
    assert page.locator("dialog[open]").count() == 0


def whole_view(page):
    settle(page)
    controls = page.locator(".controls :is(input, select)")
    return {
        "controls": controls.evaluate_all("all => all.map((c) => [c.id, c.value, c.checked])"),
        "cells": page.locator("#layers .by-step").evaluate("node => node.data[0].z"),
        "table": page.inner_text("#tensors table"),
        "dialog": page.locator("dialog[open] :is(h2, h3)").all_text_contents(),
    }


def test_a_reload_back_and_forward_give_the_same_picture(page):
    page.fill("#from", "20")
    page.press("#from", "Enter")
    page.select_option("#layer-kind", "grad")
    page.check("#layer-relative")
    page.get_by_role("button", name="Largest").click()
    untyped = whole_view(page)
    page.locator("#layer-search").press_sequentially("s.1 w")
    closed = whole_view(page)
    page.mouse.click(*point_at(page, "layers", 0, 5))
    wait_for_step(page, 25)
    open_ = whole_view(page)
    assert untyped != closed != open_
    page.reload()
    assert whole_view(page) == open_
    for move, expected in (
        (page.go_back, closed),
        (page.go_back, untyped),
        (page.go_forward, closed),
    ):
        move()
        assert whole_view(page) == expected


def test_a_copied_link_lands_on_its_section_with_its_view(page, browser, restarted):
    page.select_option("#rank-kind", "param")
    visit(page, "ranks?" + page.url.partition("?")[2] + "&from=5&to=8")
    with opened(browser, restarted, "#" + page.url.partition("#")[2]) as other:
        assert whole_view(other) == whole_view(page)
        assert 0 <= other.locator("#ranks").bounding_box()["y"] - header_bottom(other) < 20


def test_the_header_links_every_section_and_keeps_the_view(page):
    page.select_option("#layer-kind", "grad")
    for link in page.locator("nav a").all():
        link.click()
        section = link.get_attribute("href").partition("?")[0]
        assert header_bottom(page) <= page.locator(section).bounding_box()["y"] < 850
    assert section == "#config"
    assert page.input_value("#layer-kind") == "grad"


def test_an_address_with_wrong_values_gives_the_usual_picture(page):
    usual = whole_view(page)
    wrong = "layer-statistic=flags&rank-kind=x&from=a&sort=%ff&rows=-1&tensor=no&finding=length"
    visit(page, f"nowhere?attempt=9&{wrong}")
    assert whole_view(page) == usual
    visit(page, "layers?from=900")
    assert "Nothing was captured in this range" in page.inner_text("#layers")


def test_a_spike_stands_out_by_its_findings_factor_and_a_dip_is_pale(page):
    said = re.search(r"jumps to (\S+) times", page.inner_text("#findings"))[1]
    visit(page, "findings?from=40&to=50")
    follow(page, "spike", "By layer")
    shown = re.search(r"\u00d7(\S+) its usual", tip_at(page, "layers", 1, 31, "step 31"))[1]
    assert float(shown.replace(",", "")) == float(said) == pytest.approx(2000 * 1.04**10.5, 5e-3)
    chart = page.locator("#layers .by-step")
    levels, top = chart.evaluate("node => [node.data[0].z, node.data[0].zmax]")
    assert levels[1][31] == top == np.max(levels)
    page.select_option("#layer-statistic", "rms")
    levels = chart.evaluate("node => node.data[0].z")
    assert levels[0][50] < -1 and levels[1][31] > 3


def test_the_usual_value_of_a_minimum_is_negative(page):
    visit(page, "layers?attempt=&layer-kind=grad&layer-statistic=min")
    now, usual = re.search(
        r"min (\S+), usually (\S+)", tip_at(page, "layers", 2, 7, "min")
    ).groups()
    least = [gradient(step, 2).min() for step in range(60)]
    assert [float(now), float(usual)] == pytest.approx([least[7], np.median(least)], rel=0.01)


def test_the_slider_the_marker_and_clicks_on_the_history_move_together(page):
    def position():
        marker = page.locator("#history").evaluate("node => node.layout.shapes.at(-1).x0")
        return marker, page.get_attribute("#histogram-step", "aria-valuetext")

    page.mouse.click(*point_at(page, "layers", 0, 31))
    wait_for_step(page, 31)
    assert position() == (31, "step 31")
    assert page.get_attribute("#histogram-step", "max") == "59"
    page.press("#histogram-step", "ArrowRight")
    wait_for_step(page, 32)
    assert position() == (32, "step 32")
    point = page.locator("#history .trace").first.locator(".point").nth(7).bounding_box()
    page.mouse.click(point["x"] + point["width"] / 2, point["y"] + 40)
    wait_for_step(page, 7)
    assert position() == (7, "step 7")


def test_a_finding_in_a_repeated_step_is_drawn_from_its_own_attempt(page):
    assert "NaN" not in tip_at(page, "layers", 2, 44, "step 44")
    follow(page, "non_finite", "By layer")
    assert page.input_value("#attempt") == "0"
    assert "NaN in 50%" in tip_at(page, "layers", 2, 44, "NaN")
    assert BLOCKS[2] in tip_at(page, "ranks", 1, 44, "rank 1")
    follow(page, "non_finite", "History and histogram")
    assert page.inner_text("#histogram-note") == "step 44: 32 elements, 16 NaN"
    losses = lines(page, "#loss")
    assert [losses[name][44] for name in ("loss (attempt 0)", "loss")] == pytest.approx([2.8, 3.8])


def test_update_over_weight_shows_the_layer_that_hardly_learns(page):
    levels = page.locator("#updates .by-step").evaluate("node => node.data[0].z")
    np.testing.assert_allclose(levels, [[-7] * 60, [-3] * 60, [-3] * 60], atol=1e-3)
    assert "the update is 1.00e-7 of the weight" in tip_at(page, "updates", 0, 9, "blocks.0")


def test_the_keyboard_reads_zooms_and_opens(page):
    page.focus("#layer-relative")
    for key in ("Tab", "Home", "ArrowDown", *["ArrowRight"] * 31):
        page.keyboard.press(key)
    assert page.get_by_role("status").inner_text().startswith(f"{BLOCKS[1]}\nstep 31\nrms")
    for key, ends in (
        ("+", ["16", "46"]),
        ("+", ["24", "38"]),
        ("-", ["16", "46"]),
        ("0", ["", ""]),
    ):
        page.keyboard.press(key)
        settle(page)
        assert [page.input_value(end) for end in ("#from", "#to")] == ends
        assert "step 31" in page.get_by_role("status").inner_text()
    page.keyboard.press("Enter")
    wait_for_step(page, 31)
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "tensor=" not in url)
    page.keyboard.press("ArrowLeft")
    assert "step 30" in page.get_by_role("status").inner_text()


def test_the_focus_never_hides_under_the_header(page):
    page.locator("#config summary").last.focus()
    while not page.evaluate("document.activeElement.closest('header') !== null"):
        assert page.locator(":focus").bounding_box()["y"] >= header_bottom(page)
        page.keyboard.press("Shift+Tab")


def test_the_table_shows_which_column_it_is_sorted_by(page):
    column = page.locator("th:not([aria-sort=none]):has(button)")
    arrow = "node => getComputedStyle(node, '::after').content"
    for order, mark in (("descending", "▼"), ("ascending", "▲")):
        page.get_by_role("button", name="Largest").click()
        assert (column.text_content(), column.get_attribute("aria-sort")) == ("Largest", order)
        assert mark in column.locator("button").evaluate(arrow)


@pytest.mark.parametrize(
    ("chart", "name"), [("#norm", "gradient-norm"), ("#layers .by-step", "layers-activation-rms")]
)
def test_a_downloaded_picture_is_named_after_its_chart(page, chart, name):
    page.hover(chart)
    with page.expect_download() as download:
        page.locator(f"{chart} .modebar-btn").click()
    assert download.value.suggested_filename == f"my-run-{name}.png"


def test_a_checkpoints_tick_says_when_it_was_checked(page):
    assert "✓ matches checked 2026-01-02 03:04 UTC" in page.inner_text("#checkpoints tbody")


@pytest.mark.parametrize("width", [390, 640])
def test_a_narrow_window_is_readable(page, width):
    narrowed(page, width)
    for chart in HEATMAPS:
        assert page.locator(f"{chart} .nsewdrag").bounding_box()["width"] > width / 2
    assert len(set(labels(page, "layers"))) == len(BLOCKS)
    assert page.locator("#tensor-rows .name").first.bounding_box()["width"] > 0.8 * width
    verdict = page.locator("#checkpoints td").last.bounding_box()
    assert verdict["x"] + verdict["width"] <= width
