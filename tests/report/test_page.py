"""The HTML page in a real browser."""

import os
import shutil

import pytest

from opcheck.report.html import html_text

pytestmark = pytest.mark.browser

OFFLINE = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
    if not (chromium and (driver := shutil.which("chromedriver"))):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ["--headless", "--disable-gpu", "--disable-dev-shm-usage", *OFFLINE.split()]:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def show(browser, digested, tmp_path):
    """Opens a report's page, and returns a function from a CSS selector to its elements."""

    def show(report, width=1200):
        (page := tmp_path / "page.html").write_text(html_text(digested(report)), encoding="utf-8")
        browser.set_window_size(width, 600)
        browser.get(page.as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    return show


def texts(elements):
    return [element.text for element in elements]


def test_a_red_build_can_be_read(show, browser, report_of):
    find = show(report_of())
    assert find("h1")[0].text == "FAILED: 1 finding; 220 cases passed; 1 known failure"
    assert texts(find("#checks thead th")) == ["op", "device", "dense", "layout", "leak", "sparse"]
    assert texts(find("#checks tbody tr > *")) == [
        *("scale", "cpu", "9 failed", "10 failed", "4 known", ""),
        *("shift", "cpu", "100 passed", "", "", "skipped"),
    ]
    assert "transposed 1" in find("#reached")[0].text
    assert "2, 129" in find("#reached")[0].text
    assert "wrong on NaN" in find("#stale")[0].text

    find("#checks a")[1].click()
    assert "x is transposed" in find(":target .headline")[0].text
    cells = find(":target .memory span")
    assert texts(cells) == ["0,0", "1,0", "0,1", "1,1"]
    assert [cell.rect["x"] for cell in cells] == sorted({cell.rect["x"] for cell in cells})
    outputs = find(":target .difference td")
    assert texts(outputs) == ["2", "6\nnot 4", "4\nnot 6", "8"]
    right, wrong, also_wrong, _ = (cell.value_of_css_property("background-color") for cell in outputs)
    assert right != wrong == also_wrong

    (script,) = find(":target .script")
    assert not script.is_displayed()
    find(":target summary")[0].click()
    assert "assert 1 < 2" in script.text
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_names_and_messages_stay_text_and_fit_a_narrow_window(show, browser, report_of):
    markup = "</title></pre><script>document.title='ran'</script><img src=x>\"'&lt;{{ 7 * 7 }}" + "w" * 200
    find = show(report_of(f"{markup}\x00\x1b[31m\u202e\ud800", markup), width=500)
    assert not find("script, img")
    assert find("#checks tbody th")[0].text == markup + r"\x00\x1b[31m\u202e\ud800"
    assert find(".headline")[0].text.startswith(markup)
    assert markup in find(".script")[0].get_attribute("textContent")
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
