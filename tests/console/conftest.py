import re

import pytest
from playwright.sync_api import expect

from tests.rigs.browser import running_browser

expect.set_options(timeout=120_000)  # the limit is only there to end a hang


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page on which no script may fail, break the content policy, or ask anything of another machine."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on(
            "request", lambda asked: re.match(r"http://(127.0.0.1|\w+\.test):", asked.url) or faults.append(asked.url)
        )
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        yield page
    assert not faults
