"""The report's pictures of time and memory, and its ranks by stack, in Chromium."""

import pytest

from distprobe.cli import main
from tests.analysis.report.browsing import lines, opened, settle, tip_at, visit
from tests.analysis.report.pages import HOSTILE, report
from tests.analysis.timed import dump, nccl, timed_rows, write_stalled


def test_a_slow_rank_and_a_leak_lead_to_their_pictures(browser, tmp_path):
    def change(rank, step):
        slow = {"forward_seconds": 0.9} if rank == 2 and step >= 10 else {}
        return slow | {"host_bytes": 10**9 + 10**7 * step * (rank == 3)}

    with opened(browser, report(tmp_path, timed_rows(4, 40, change))) as page:
        assert page.locator("article .links a").all_text_contents() == ["Memory", "Time"]
        page.click("article a[data-picture=timing]")
        page.select_option("#timing-phase", "forward")
        tip = tip_at(page, "timing", 2, 12, "rank 2")
        assert tip.split("\n") == ["rank 2", "step 12", "forward: 900 ms", "in a step of 1.56 s"]
        bars = "node => Object.fromEntries(node.data.map((trace) => [trace.name, trace.x]))"
        for address, share in (("timing", 30 / 40), ("timing?from=20", 1)):
            visit(page, address)
            waits = page.locator("#phases").evaluate(bars)["wait"]
            assert waits == pytest.approx([0.6 * share, 0.6 * share, 0, 0.6 * share], rel=1e-3)
        memory = lines(page, "#host-memory")
        assert (memory["rank 3"][39], memory["the median rank"][39]) == (1390, 1000)
        assert page.locator("#device-memory, #stacks").count() == 0


def test_a_hang_leads_to_the_ranks_by_stack_whose_frames_stay_text(browser, tmp_path):
    waiting = dump(collectives=[nccl(5)])
    stuck = dump(f"/job/data.py:7 in {HOSTILE}", module=HOSTILE, phase="forward")
    assert main(["report", str(write_stalled(tmp_path, [waiting, waiting, stuck]).root)]) == 0
    with opened(browser, tmp_path / "report.html") as page:
        page.locator("article .links a").first.click()
        settle(page)
        assert "#stacks" in page.url
        assert page.locator("#stacks dt").all_text_contents() == ["rank 2", "ranks 0-1"]
        alone, others = page.locator("#stacks dd").all_inner_texts()
        assert alone.endswith(f"data.py:7 in {HOSTILE}") and "waiting for all_reduce" in others
        assert page.evaluate("window.ran") is None
