"""The report of a real job under `monitor`, in Chromium: its steps, samples and operators."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distprobe
from distprobe.cli import main
from tests.analysis.report.browsing import (
    as_opened,
    follow,
    labels,
    lines,
    narrowed,
    opened,
    settle,
    ticks,
    tip_at,
    visit,
)

SPIKE, NAN, END = 85, 125, 128
MARKUP = "<b>second</b>"


class Block(nn.Linear):
    shift = 0

    def forward(self, x):
        large = torch.exp(x.tanh() + self.shift)
        for _ in range(9):
            large = large * 1
        return x + super().forward(large / large.sum(-1, keepdim=True))


@pytest.fixture(scope="module")
def monitored(browser, tmp_path_factory):
    """The page, and each step's losses by micro-batch and sample. One sample is 100 times too
    large at step SPIKE. At step NAN an exp overflows, and ten operators later that gives a NaN."""
    torch.manual_seed(0)
    model, folder = nn.Sequential(), tmp_path_factory.mktemp("monitored")
    for name in ("first", MARKUP):
        model.add_module(name, Block(16, 16))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), {}
    probes = {"monitor": {}, "operators": {"steps": str(NAN)}}
    with distprobe.attach(model, optimizer, probes, run_dir=folder, on_error="raise"):
        for step in range(END):
            model[1].shift = 1000 * (step == NAN)
            for part in range(2):
                x, y = torch.randn(2, 4, 16)
                x[2] *= 100 if (step, part) == (SPIKE, 1) else 1
                predicted = model(x)
                (F.mse_loss(predicted, y) + F.huber_loss(predicted, y)).backward()
                losses[step, part] = (predicted - y).square().mean(1).tolist()
            optimizer.step()
            optimizer.zero_grad()
    assert main(["report", str(folder)]) == 0
    with opened(browser, folder / "report.html") as page:
        yield page, losses


@pytest.fixture
def page(monitored):
    return as_opened(monitored[0])


def test_a_spike_leads_to_its_sample_which_the_keyboard_reads_and_opens(page, monitored):
    offered = page.locator("#sample-loss option").all_text_contents()
    page.select_option("#sample-loss", next(name for name in offered if "huber" in name))
    follow(page, "spike", "Samples")
    page.reload()
    settle(page)
    assert "#samples?" in page.url and "mse_loss" in page.input_value("#sample-loss")
    page.focus("#sample-loss")
    page.keyboard.press("Tab")
    place, step, loss, _ = page.get_by_role("status").inner_text().split("\n")
    assert (place, step) == ("sample 2 of micro-batch 1 on rank 0", f"step {SPIKE}")
    assert float(loss.split()[1][:-1]) == pytest.approx(monitored[1][SPIKE, 1][2], rel=5e-3)
    page.keyboard.press("Enter")
    page.locator("dialog[open] #tensor-name", has_text="mse_loss").wait_for()


def test_a_nan_leads_from_the_operator_that_overflowed_to_the_one_that_made_it(page):
    follow(page, "non_finite", "Operators")
    cells = "all => all.map((row) => [...row.cells].map((cell) => cell.textContent))"
    rows = page.locator("#operator-rows tr").evaluate_all(cells)
    told = [(row[0].split()[0], *row[4:]) for row in rows[5:]]
    assert told == [
        ("torch.add", "its input", ""),
        ("torch.exp", "begins here", "64 Inf of 64"),
        *[("torch.mul", "passes it on", "64 Inf of 64")] * 6,
        ("…",),
        ("torch.div", "passes it on", "64 NaN of 64"),
    ]
    assert (rows[5][1:3], rows[-2]) == (["999", "1.00e3"], ["… 4 more"])
    assert rows[6][0].endswith(MARKUP)
    assert [page.input_value("#layer-kind"), *labels(page, "layers")] == [
        "activation",
        "first",
        MARKUP,
    ]
    page.press("#operator-rows .origin button", "Enter")
    page.locator("dialog[open] #tensor-name", has_text="[exp.").wait_for()


def test_the_steps_kept_are_those_of_the_schedule_and_around_events(page):
    follow(page, "spike", "Steps kept")
    cells = page.locator("#kept .by-step").evaluate("node => node.data[0].z")
    kept = {
        kind: {step for step, cell in enumerate(row) if cell}
        for kind, row in zip(labels(page, "kept"), cells, strict=True)
    }
    scheduled = {*range(10), *range(50, 54), *range(100, 104)}
    assert (kept["pulse"], kept["update"]) == (set(range(END)), scheduled)
    assert {SPIKE - 10, SPIKE, NAN - 10, NAN} | scheduled <= kept["activation"]
    assert kept["activation"].isdisjoint(range(10, 50))
    assert tip_at(page, "kept", 0, 30, "step 30").endswith("on 1 of 1 rank")


def test_a_heatmap_shows_where_its_steps_jump(page):
    assert ticks(page, "#updates") == ["0", "50", "100"]
    cuts = page.locator("#updates .by-step").evaluate("node => node.layout.shapes.map(s => s.x0)")
    assert cuts == [9.5, 13.5]
    assert "the steps jump" in page.inner_text("#updates .key")
    assert "the steps jump" not in page.inner_text("#samples .key")


def test_no_line_or_last_value_pretends_to_know_the_steps_that_were_not_kept(page):
    def n_pieces(chart):
        traces = page.locator(f"{chart} .scatterlayer .trace:has(.js-line)").all()
        return [trace.locator(".js-line").count() for trace in traces]

    assert list(lines(page, "#norm"))[:2] == ["before clipping", "at the optimizer step"]
    assert n_pieces("#norm") == [1, 3]
    visit(page, "tensors?tensor-kind=param&tensor=param:first.weight")
    assert n_pieces("#history") == [3, 3]
    assert page.locator("#tensor-rows .note").all_text_contents() == ["step 103"] * 4


def test_they_follow_the_range_and_a_link_brings_its_step_back(page):
    visit(page, "samples?from=60&to=63")
    assert ticks(page, "#samples") == ticks(page, "#kept") == ["60", "61", "62", "63"]
    assert page.is_hidden("#operator-rows") and f"step {NAN}" in page.inner_text("#operator-note")
    follow(page, "non_finite", "Operators")
    assert page.is_visible("#operator-rows")


def test_they_fit_a_narrow_window(page):
    narrowed(page, 390)
    for section in ("kept", "samples"):
        assert page.locator(f"#{section} .nsewdrag").bounding_box()["width"] > 390 / 2
    assert page.locator("#operator-rows .name").first.bounding_box()["width"] > 0.8 * 390
