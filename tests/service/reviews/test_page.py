"""The review page in a real browser."""

import functools
import http.server
import threading

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.figures import instance, room, saved, scene
from tests.helpers import ORDINARY, WILD, call, decide, defer, review, with_reviews
from tests.service.reviews.pages import picture, press, sign_in

API_KEY, REVIEW_KEY = "a" * 20, "r" * 20
HOSTILE = "<img src=x onerror=alert(1)>{{7*7}}"


def test_cases_are_decided_from_the_keyboard(folder, tmp_path, page):
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db") as server:
        cases = WILD | {"key": "test 114"}, ORDINARY | {"surface": HOSTILE, "key": HOSTILE}, WILD
        ids = [defer(server, [case])[0] for case in cases]
        sign_in(page, server, HOSTILE)
        press(page, "n")
        expect(page.locator("#why")).to_contain_text("unlike those that the model learnt from")
        assert page.locator("#inputs tr.odd td").first.inner_text() == "speed_kmh"
        expect(page.locator("#inputs .flag")).to_have_text(["Above the training data"])
        assert page.locator("svg.interval").bounding_box()["width"] > 300
        page.keyboard.type("c12x")
        press(page, "Enter")
        expect(page.get_by_role("alert")).to_contain_text("12x")
        page.keyboard.press("Escape")
        press(page, "a")
        assert review(server, ids[0])["status"] == "open"
        page.locator(".value").fill("112.5")
        press(page, "Enter")

        expect(page.locator("h1")).to_contain_text(HOSTILE)
        expect(page.locator("#inputs .flag")).to_have_text(["Not seen in training"])
        assert page.locator("img").count() == 0
        press(page, "r")
        picture(page, "table")
        press(page, "a")
        expect(page.get_by_role("alert")).to_contain_text("No case is waiting")
        decided = [review(server, review_id) for review_id in ids]
        assert [case["status"] for case in decided] == ["corrected", "rejected", "accepted"]
        assert (decided[0]["value"], decided[0]["reviewer"]) == (112.5, HOSTILE)


def test_an_audit_hides_the_answer_and_feeds_the_overview(folder, tmp_path, page):
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db", audits=1) as server:
        (answer,) = call(server, "/predict", {"instances": [ORDINARY]}).json()["predictions"]
        defer(server, [ORDINARY | {"key": at} for at in range(30)])
        sign_in(page, server)
        press(page, "n")
        assert f"{answer['prediction']:.1f}" not in page.locator("main").inner_html()
        assert page.locator("svg, [value=accept]").count() == 0
        page.keyboard.type("99")
        press(page, "Enter")
        page.goto(f"{server.url}/review")
        expect(page.locator(".promise .box")).to_contain_text("too few outcomes")
        call(
            server, "/v1/reviews/labels", {"labels": [{"key": at, "value": 99} for at in range(20)]}
        )
        page.goto(f"{server.url}/review")
        expect(page.locator(".promise .warning")).to_contain_text("refuted its coverage")
        expect(page.locator(".promise")).to_contain_text("21 checks have a real value")
        labels = [{"key": at, "value": 99} for at in range(20, 30)]
        defer(server, [ORDINARY | {"key": 30}])
        call(server, "/v1/reviews/labels", {"labels": [*labels, {"key": 30, "value": 99}]})
        defer(server, [ORDINARY] * 5)
        page.reload()
        expect(page.locator(".promise .warning")).to_contain_text("is in force")
        expect(page.locator(".promise figcaption")).to_have_text(
            ["Inside the interval", "Deferred"]
        )
        assert page.locator(".promise .adjusted").count()
        periods = call(server, "/v1/reviews/trend").json()["periods"]
        assert [sum(p[name] for p in periods) for name in ("predictions", "outcomes")] == [37, 32]
        assert {p["coverage"] for p in periods if p["outcomes"]} == {0}
        picture(page, "overview")


def test_a_joint_is_dragged_and_a_map_is_uploaded(pictures, tmp_path, page):
    rng = np.random.default_rng(2)
    (image, (_, (_, box, _))), (view, depths, _) = scene(rng, (384, 320), 2), room(rng)
    with with_reviews(pictures, tmp_path / "reviews.db") as server:
        (pose,) = defer(
            server, [instance(saved(image), box)], path="/v1/models/pose:predict", max_uncertainty=0
        )
        (depth,) = defer(
            server, [instance(saved(view))], path="/v1/models/depth:predict", max_uncertainty=0
        )
        sign_in(page, server)
        press(page, "n")
        assert page.locator("#pose polyline").count() == 7
        frame, head = page.locator("#pose").bounding_box(), page.locator("#pose circle").first
        page.locator("#pose circle").nth(1).press("ArrowLeft")
        page.click("#reset")
        # Past the edge, a joint stays in the image and in sight.
        page.locator("#pose circle").nth(6).hover()
        page.mouse.down()
        page.mouse.move(
            frame["x"] + frame["width"] + 300, frame["y"] + frame["height"] + 40, steps=3
        )
        page.mouse.up()
        x, y = (float(page.input_value(f"[name=value-6-{axis}]")) for axis in (0, 1))
        place = page.locator("#pose circle").nth(6).bounding_box()
        assert x <= image.width and y <= image.height and place["x"] < frame["x"] + frame["width"]
        expect(page.locator("#pose text").nth(6)).to_be_visible()
        whole = page.get_attribute("#pose", "viewBox").split()
        page.get_by_text("Zoom in").click()
        assert float(page.get_attribute("#pose", "viewBox").split()[2]) < 0.6 * float(whole[2])
        page.get_by_text("Zoom out").click()
        page.locator("#pose circle").nth(6).press("Delete")
        head.hover()
        frame = page.locator("#pose").bounding_box()
        page.mouse.down()
        page.mouse.move(frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2, steps=3)
        page.mouse.up()
        page.locator("#pose circle").nth(3).press("Shift+ArrowRight")
        picture(page, "pose")
        press(page, "Enter")
        case = review(server, pose)
        moved = np.array(case["value"]) - case["answer"]["prediction"]
        np.testing.assert_allclose(case["value"][0], np.add(box[:2], np.divide(box[2:], 2)), atol=2)
        assert moved[3, 0] > 5 and not moved[[1, 2, 4, 5, 6]].any()

        following = page.url
        page.locator("#last a").click()
        assert float(head.get_attribute("cx")) == pytest.approx(case["value"][0][0])
        outside = [[-50, 9], *case["value"][1:]]
        refused = decide(server, pose, "correct", "Ada", value=outside, amend=True)
        assert "outside the image" in refused.json()["error"]
        page.goto(following)

        assert page.locator(".maps img").count() == 3
        picture(page, "depth")
        Image.fromarray(depths.T.astype(np.uint16)).save(tmp_path / "map.png")
        page.set_input_files("#map-file", tmp_path / "map.png")
        page.click("[value=correct]")
        expect(page.get_by_role("alert")).to_contain_text("in the shape of the image")
        Image.fromarray(depths.astype(np.uint16)).save(tmp_path / "map.png")
        page.set_input_files("#map-file", tmp_path / "map.png")
        expect(page.locator("[name=map]")).not_to_have_value("")
        page.click("[value=correct]")
        expect(page.get_by_role("alert")).to_contain_text("No case is waiting")
        np.testing.assert_allclose(review(server, depth)["value"], depths, atol=1)


def test_the_page_needs_a_review_key_and_refuses_another_sites_form(folder, tmp_path, page):
    keys = "--api-keys", API_KEY, "--review-keys", REVIEW_KEY
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db", *keys) as server:
        (review_id,) = defer(server, headers={"X-API-Key": API_KEY})
        forged = call(server, f"/review/{review_id}", headers={"Cookie": "demur_reviewer=Eve:"})
        assert forged.status == 401 and b"speed_kmh" not in forged.body
        page.goto(f"{server.url}/review")
        for key in (API_KEY, REVIEW_KEY):
            page.fill("[name=name]", "Ada")
            page.fill("[name=key]", key)
            press(page, "Enter")
            assert ("Cases waiting" in page.content()) == (key == REVIEW_KEY)
        assert REVIEW_KEY not in str(page.context.cookies())

        form = f'<form method="post" action="{server.url}/review/{review_id}">'
        (tmp_path / "index.html").write_text(
            form + '<button name="decision" value="accept" autofocus>'
        )
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
            threading.Thread(target=other.serve_forever, daemon=True).start()
            page.goto(f"http://127.0.0.1:{other.server_port}/")
            page.click("button")
            expect(page.locator("body")).to_contain_text("other sites")
            other.shutdown()
        found = call(server, f"/v1/reviews/{review_id}", headers={"X-API-Key": API_KEY})
        assert found.json()["status"] == "open"
