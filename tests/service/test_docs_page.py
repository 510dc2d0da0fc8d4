"""`/docs` in a browser that can reach nothing but the service."""

import html
import json
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from demur.local_server import local_server
from demur.service.openapi import REVIEW_EXAMPLES, _operation
from tests.helpers import call, defer, with_reviews
from tests.service.reviews.pages import picture

KEY = "k" * 24
PREDICT = "/v1/models/braking:predict"


@pytest.fixture
def open_docs(browser):
    """The browser's requests stand in for a proxy, which may put the service under a prefix."""
    page, faults = browser.new_page(viewport={"width": 1_100, "height": 760}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    expect.set_options(timeout=30_000)

    def open_(server, prefix=""):
        def forward(route):
            before, found, path = route.request.url.partition(f"{server.url}{prefix}/")
            if found and not before:
                route.continue_(url=f"{server.url}/{path}")
            else:
                faults.append(route.request.url)
                route.abort()

        page.route("**/*", forward)
        page.goto(f"{server.url}{prefix}/docs")
        return page

    yield open_
    assert not faults


def operation(page, path):
    return page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))


def execute(page, path):
    """The reply to the page's own example, as the page shows it."""
    block = operation(page, path)
    block.locator(".opblock-summary-control").click()
    block.get_by_role("button", name="Execute").click()
    shown = block.locator(".live-responses-table .response")
    expect(shown.locator(".response-col_status")).to_have_text("200")
    return json.loads(shown.locator(".highlight-code code").inner_text())


def enter_key(page, key):
    page.locator(".auth-wrapper .authorize").click()
    if (log_out := page.get_by_role("button", name="Remove authorization")).count():
        log_out.click()
    page.locator(".auth-container input").fill(key)
    page.get_by_role("button", name="Apply credentials").click()
    page.get_by_role("button", name="Close", exact=True).click()


def test_without_keys_the_examples_run(server, open_docs):
    page = open_docs(server)
    (answer,) = execute(page, PREDICT)["predictions"]
    assert answer["lower"] < answer["prediction"] < answer["upper"]
    assert execute(page, "/v2/models/plane/infer")["model_name"] == "plane"
    picture(page, "docs")


def test_a_key_shows_the_models_and_is_sent_with_the_example(folder, open_docs):
    with local_server([folder / "braking.onnx", "--api-keys", KEY]) as server:
        page = open_docs(server, "/team/demur")
        expect(page.locator(".info")).to_contain_text("enter your key")
        picture(page, "docs-no-key")
        enter_key(page, KEY[1:])
        expect(page.locator(".info")).to_contain_text("That key was not accepted")
        assert "braking" not in page.content()
        enter_key(page, KEY)
        assert execute(page, PREDICT)["model"] == "braking"
        expect(operation(page, PREDICT).locator("textarea")).to_contain_text("speed_kmh")
        picture(page, "docs-key")
        page.locator(".auth-wrapper .authorize").click()
        page.get_by_role("button", name="Remove authorization").click()
        expect(page.locator(".info")).to_contain_text("enter your key")
        assert "braking" not in page.content()


def test_the_review_routes_examples_work(folder, tmp_path):
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db") as server:
        (review_id,), paths = defer(server), call(server, "/openapi.json").json()["paths"]
        posts = {p for p in paths if p.startswith("/v1/reviews") and "post" in paths[p]}
        assert posts == set(REVIEW_EXAMPLES)
        for path in REVIEW_EXAMPLES:
            example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
            assert call(server, path.format(review_id=review_id), example).status == 200, path


def test_a_targets_name_is_not_read_as_markdown(model):
    name = "*a* _b_ <i>c ![d](e) `f` &lt;"
    targets = [model.manifest.targets[0].model_copy(update={"name": name})]
    renamed = SimpleNamespace(
        name="m", manifest=model.manifest.model_copy(update={"targets": targets})
    )
    described = _operation(renamed, "predict", {}, dict)["post"]["description"]
    assert html.escape(name) in MarkdownIt().render(described)
