import shutil

import pytest

from hybrid3d.cli import main


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, tmp_path):
    """open_report(*runs) is their page with its charts drawn. It may neither fail nor fetch."""
    out = tmp_path / "report.html"
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page = context.new_page()
    errors = []
    requests = set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))

    def open_page(*runs):
        assert main(["report", *map(str, runs), f"--out={out}"]) == 0
        page.goto(out.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    context.close()
    assert not errors
    assert requests == {out.as_uri()}
