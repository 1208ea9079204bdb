"""A smoke test of the report in Firefox, driven by Mozilla's Marionette client."""

import socket

import pytest

from tests.analysis.report.browsing import program


@pytest.fixture
def firefox(tmp_path):
    path = program("firefox", "firefox-esr", "firefox")
    from marionette_driver.marionette import Marionette

    # Marionette's profile turns off telemetry and updates. For whatever else Firefox may fetch,
    # its proxy is a port that this test holds and that accepts no connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        prefs = {"network.proxy.type": 1, "network.proxy.failover_direct": False}
        prefs |= {"network.proxy.allow_bypass": False, "network.dns.disabled": True}
        for scheme in ("http", "ssl"):
            prefs[f"network.proxy.{scheme}"] = "127.0.0.1"
            prefs[f"network.proxy.{scheme}_port"] = closed.getsockname()[1]
        files = {"workspace": str(tmp_path), "gecko_log": str(tmp_path / "gecko.log")}
        # With port 0, Marionette picks a free one.
        driver = Marionette(bin=path, app="fxdesktop", port=0, headless=True, prefs=prefs, **files)
        try:
            driver.start_session()
            driver.timeout.implicit = 120
            yield driver
        finally:
            driver.cleanup()


def test_the_report_draws_its_address_and_follows_a_finding(firefox, broken):
    def texts(selector):
        firefox.find_element("css selector", "body[data-ready]")
        found = firefox.find_elements("css selector", selector)
        return [each.get_property("textContent") for each in found]

    firefox.navigate(broken.as_uri() + "#layers?from=8")
    assert texts("#layers .xtick text") == ["8", "9", "10", "11"]
    assert len(texts(".js-plotly-plot")) == 6
    firefox.find_element("link text", "History and histogram").click()
    assert texts("dialog[open] #histogram-note") == ["step 11: 48 elements, 1 NaN"]
    firefox.go_back()
    assert firefox.find_element("css selector", "dialog:not([open])").get_property("id") == "tensor"
