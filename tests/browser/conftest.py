"""Headless Chromium. A console error, an exception or a request elsewhere fails the test."""

import re
import shutil

import pytest

from support.processes import BUILD, TIMEOUT

SCREENSHOTS = BUILD / "screenshots"


class Dashboard:
    """One browser tab on one coordinator."""

    def __init__(self, page, expect):
        self.page = page
        self.expect = expect
        self.url = ""
        self.faults = []
        self._provoked = []
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("console", self._note_message)
        page.on("pageerror", lambda error: self.faults.append(error.stack or error.message))
        page.context.route(lambda url: not url.startswith(f"{self.url}/"), self._refuse)

    def _note_message(self, message):
        is_provoked = any(re.search(pattern, message.text) for pattern in self._provoked)
        if message.type in ("error", "warning") and not is_provoked:
            self.faults.append(f"{message.text} at {message.location['url']}")

    def _refuse(self, route):
        self.faults.append(f"a request to {route.request.url}")
        route.abort()

    def provoke(self, failure):
        """Chromium logs each failed request, so a test names the failures that it causes."""
        self._provoked.append(f"^Failed to load resource: .*({failure})")

    def open(self, coordinator, link="/"):
        self.url = coordinator.url
        self.page.goto(f"{self.url}/#{link}")

    def sees(self, selector, text):
        self.expect(self.page.locator(selector)).to_contain_text(text)

    def counts(self, selector, count):
        self.expect(self.page.locator(selector)).to_have_count(count)

    def click(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).click()

    def fill(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)

    def photograph(self, name):
        self.page.screenshot(path=SCREENSHOTS / f"{name}.png")


@pytest.fixture(scope="session")
def playwright_api():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=TIMEOUT * 1000)
    return api


@pytest.fixture(scope="session")
def browser(playwright_api):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("neither chromium nor google-chrome is installed")
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def dashboard(browser, playwright_api, processes):
    """It depends on `processes` so that the tab closes before the coordinator does."""
    with browser.new_context(viewport={"width": 1360, "height": 900}) as context:
        tab = Dashboard(context.new_page(), playwright_api.expect)
        yield tab
    assert tab.faults == []
