"""What a reviewer does in the browser."""

import os


def press(page, key):
    page.wait_for_selector("body.seen")
    with page.expect_navigation():
        page.keyboard.press(key)


def sign_in(page, server, name="Ada", path="/review"):
    page.goto(server.url + path)
    page.fill("[name=name]", name)
    press(page, "Enter")


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
