"""Finds a browser, opens a report in it, and reads and works its charts."""

import os
import shutil
from contextlib import contextmanager

import pytest


def program(required_as, *names):
    """The path of a browser. Without one the test is skipped, unless CI requires it."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    required = required_as in os.environ.get("DISTPROBE_REQUIRE", "").replace(" ", "").split(",")
    return (pytest.fail if required else pytest.skip)(f"there is no {names[0]} on PATH")


WIDE = {"width": 1280, "height": 900}


def settle(page):
    """Wait until the page has drawn its view."""
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    page.locator("body[data-ready]").wait_for()


@contextmanager
def opened(browser, path, address=""):
    """A page that must log no error and make no request."""
    page, problems = browser.new_page(viewport=WIDE), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: problems.append(request.url))
    page.goto(path.as_uri() + address)
    settle(page)
    yield page
    page.close()
    others = {text for text in problems if not text.startswith(("data:", "blob:"))}
    assert others == {path.as_uri()}, others


def visit(page, address):
    """Go to an address within the page, as if it had been pasted."""
    page.evaluate("address => { location.hash = address; }", address)
    settle(page)


def as_opened(page):
    """Undo what an earlier test did to a page that tests share."""
    page.mouse.move(0, 0)
    page.set_viewport_size(WIDE)
    visit(page, "findings")
    return page


def follow(page, rule, link):
    finding = page.locator("article", has=page.locator("h3", has_text=rule))
    finding.get_by_role("link", name=link).click()
    settle(page)


def narrowed(page, width):
    """Narrow the window, and wait until nothing is wider than it."""
    page.set_viewport_size({"width": width, "height": 800})
    fits = (
        "[...document.querySelectorAll('html, .card')].every((n) => n.scrollWidth <= n.clientWidth)"
    )
    page.wait_for_function(fits)
    settle(page)


def ticks(page, chart):
    return page.locator(f"{chart} .xtick text").all_text_contents()


def lines(page, chart):
    """Each line of a chart by name, as its value at each step."""
    found = page.locator(chart).evaluate("node => node.data.map((t) => [t.name, t.x, t.y])")
    return {name: dict(zip(steps, values, strict=True)) for name, steps, values in found}


def labels(page, section):
    return page.locator(f"#{section} .by-step .ytick text").all_text_contents()


def point_at(page, section, row, column):
    """Move the mouse to a heatmap's cell."""
    settle(page)
    plot = page.locator(f"#{section} .by-step")
    plot.evaluate("node => node.scrollIntoView({block: 'center'})")
    rows, columns = plot.evaluate("node => [node.data[0].z.length, node.data[0].z[0].length]")
    box = plot.locator(".nsewdrag").bounding_box()
    x = box["x"] + box["width"] * (column + 0.5) / columns
    y = box["y"] + box["height"] * (row + 0.5) / rows
    page.mouse.move(x, y)
    return x, y


def tip_at(page, section, row, column, expected):
    point_at(page, section, row, column)
    page.locator("#tip", has_text=expected).wait_for()
    return page.inner_text("#tip")
