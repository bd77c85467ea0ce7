"""Headless Chromium. A console error, an exception or a request elsewhere fails the test."""

import re
import shutil

import pytest

from support.processes import BUILD, TIMEOUT

SCREENSHOTS = BUILD / "screenshots"
is_interrupted = False


class Dashboard:
    """One browser tab on one coordinator."""

    def __init__(self, page, expect):
        self.page = page
        self.expect = expect
        self.faults = []
        self._provoked = []
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("console", self._note_message)
        page.on("pageerror", lambda error: self.faults.append(error.stack or error.message))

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
        self.page.route(re.compile(f"^(?!{re.escape(coordinator.url)}/)"), self._refuse)
        self.page.goto(f"{coordinator.url}/#{link}")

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


def pytest_keyboard_interrupt():
    """Playwright never returns from a call after that. The browser ends with this process."""
    global is_interrupted
    is_interrupted = True


@pytest.fixture(scope="session")
def playwright_api():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=TIMEOUT * 1000)
    return api


@pytest.fixture(scope="module")
def browser(playwright_api):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("neither chromium nor google-chrome is installed")
    playwright = playwright_api.sync_playwright().start()
    yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
    if not is_interrupted:
        playwright.stop()


@pytest.fixture
def dashboard(browser, playwright_api, processes):
    """It depends on `processes` so that the tab closes before the coordinator does."""
    page = browser.new_page(viewport={"width": 1360, "height": 900})
    tab = Dashboard(page, playwright_api.expect)
    yield tab
    if not is_interrupted:
        page.close()
    assert tab.faults == []
