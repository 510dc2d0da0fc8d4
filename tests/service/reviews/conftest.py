import pytest


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1_100, "height": 760}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.set_default_timeout(20_000)
    yield page
    assert not faults
