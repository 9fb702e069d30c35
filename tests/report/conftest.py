import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def chromium():
    """The system's Chromium, or else Playwright's own. It can resolve no host."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND"],
        )


@pytest.fixture
def open_page(chromium):
    """Return a function that opens a file. The test fails on a network request or a page error."""
    page = chromium.new_page()
    page.requested_urls, page.console_messages = [], []
    page.on("request", lambda request: page.requested_urls.append(request.url))
    page.on("console", lambda message: page.console_messages.append(message.text))
    page.on("pageerror", lambda error: page.console_messages.append(str(error)))

    def open_file(path):
        page.goto(path.absolute().as_uri())
        return page

    yield open_file
    page.close()
    assert all(url.startswith(("file:", "data:", "blob:")) for url in page.requested_urls)
    assert page.console_messages == []
