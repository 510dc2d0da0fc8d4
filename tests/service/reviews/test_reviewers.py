"""Slips, interruptions and searches of a reviewer's day, in a real browser."""

import contextlib
import sqlite3

import polars as pl
from playwright.sync_api import expect

from tests.helpers import (
    ORDINARY,
    WILD,
    call,
    claim,
    decide,
    defer,
    review,
    run_demur,
    with_reviews,
)
from tests.service.reviews.pages import picture, press, sign_in


def cases(server, **query):
    text = "&".join(f"{name}={value}" for name, value in query.items())
    return call(server, f"/v1/reviews/cases?{text}").json()


def keyed(server, count):
    return defer(server, [WILD | {"key": f"run-{at}"} for at in range(count)])


def test_a_slip_is_questioned_echoed_undone_and_amended(folder, tmp_path, page):
    with with_reviews(folder / "braking.onnx", tmp_path / "r.db") as server:
        first, *_ = keyed(server, 3)
        sign_in(page, server, path=f"/review/{first}")
        expect(page.locator("#decision")).to_contain_text("In training, it was")
        for slip in ("-350", "1e12", "0.185", "4,120"):
            page.fill(".value", slip)
            press(page, "Enter")
            expect(page.get_by_role("alert")).to_contain_text("far outside")
        assert review(server, first)["status"] == "open"
        page.check("[name=confirmed]")
        page.click("[value=correct]")
        expect(page.locator("#last")).to_contain_text("You corrected run-0 to 4,120")
        cursor = call(server, "/v1/reviews/feed").json()["cursor"]

        press(page, "u")
        (undone,) = call(server, f"/v1/reviews/feed?after={cursor}").json()["decisions"]
        assert (undone["status"], undone["value"]) == ("open", None)
        page.fill(".value", "120")
        press(page, "Enter")
        page.get_by_text("My decisions").click()
        page.get_by_text("run-0").click()
        expect(page.locator(".value")).to_have_value("120")
        page.fill(".value", "112")
        press(page, "Enter")

        (amended,) = call(server, f"/v1/reviews/feed?after={cursor}").json()["decisions"]
        assert amended["value"] == 112
        assert [d["value"] for d in review(server, first)["history"]] == [4_120, 120]
        assert decide(server, first, "reject", "Bob", amend=True).status == 409
        assert call(server, f"/v1/reviews/{first}/undo", {"reviewer": "Bob"}).status == 409
    run_demur("reviews", "export", tmp_path / "r.db", "--out", tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["distance_m"].to_list() == [112]


def test_no_case_is_decided_unseen_or_left_locked(folder, tmp_path, page):
    with with_reviews(folder / "braking.onnx", tmp_path / "r.db") as server:
        ids = keyed(server, 4)
        sign_in(page, server)
        press(page, "n")
        page.wait_for_selector("body.seen")
        page.keyboard.type("a rare case, so ask")
        expect(page.locator("[name=note]")).to_have_value("a rare case, so ask")
        page.dblclick("[value=accept]")
        expect(page.locator("h1")).to_contain_text("run-1")
        # The second click of a slow double click lands on the next case, as soon as it is there.
        page.add_init_script(
            "addEventListener('DOMContentLoaded', () => location.search.includes('again') && "
            "document.querySelector('[value=accept]').click())"
        )
        page.goto(page.url + "&again")
        press(page, "s")
        assert [c["key"] for c in cases(server, status="closed")["cases"]] == ["run-0"]
        assert [(c["key"], c["reviewer"]) for c in cases(server, status="held")["cases"]] == [
            ("run-2", "Ada")
        ]
        assert claim(server, "Bob")["review_id"] == ids[1]
        page.goto(f"{server.url}/review")
        press(page, "n")
        expect(page.locator("h1")).to_contain_text("run-2")

        (cookie,) = page.context.cookies()
        old = {"Cookie": f"{cookie['name']}={cookie['value']}"}
        assert call(server, f"/review/{ids[2]}", headers=old).status == 200
        page.get_by_text("Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
        assert call(server, f"/review/{ids[2]}", headers=old).status == 401
        assert call(server, f"/review/{ids[2]}", b"decision=accept", old).status == 401
        assert claim(server, "Eve")["review_id"] == ids[2]


def test_typed_work_outlasts_a_lease_the_network_the_store_and_a_session(folder, postgres, page):
    options = folder / "braking.onnx", postgres.new_database(), "--lease-seconds", 1
    with with_reviews(*options) as server, with_reviews(*options) as other:
        (review_id,) = defer(server)
        sign_in(page, server)
        press(page, "n")
        page.fill(".value", "112")
        page.fill("[name=note]", "measured")
        notice = page.locator("#notice")
        expect(notice).to_contain_text("has run out", timeout=20_000)
        page.context.set_offline(True)
        page.click("[value=correct]")
        expect(notice).to_contain_text("cannot be reached")
        page.context.set_offline(False)
        postgres.stop()
        try:
            page.click("[value=correct]")
            expect(notice).to_contain_text("store is unavailable")
        finally:
            postgres.start()
        # The other replica knows the session, since cookies take no notice of ports.
        (cookie,) = page.context.cookies()
        call(other, "/review/sign-out", b"", {"Cookie": f"{cookie['name']}={cookie['value']}"})
        page.click("[value=correct]")
        expect(notice).to_contain_text("session has ended")
        sign_in(page, server, path=f"/review/{review_id}")
        expect(page.locator(".value")).to_have_value("112")
        page.click("[value=correct]")
        expect(page.locator("#last")).to_contain_text("112")
        assert review(other, review_id)["note"] == "measured"


def test_cases_are_searched_and_ordered(folder, database):
    with with_reviews(folder / "braking.onnx", database) as server:
        rows = [ORDINARY | {"key": f"run-{at}", "speed_kmh": 30 + at * 7 % 90} for at in range(90)]
        body = {"instances": rows, "parameters": {"max_uncertainty": 0}}
        answers = call(server, "/predict", body).json()["predictions"]
        widest = sorted(answers, key=lambda answer: answer["lower"] - answer["upper"])
        found, page = [], {"cursor": ""}
        while page["cursor"] is not None:
            page = cases(
                server, order="uncertain", limit=40, after=page["cursor"].replace("+", "%2B")
            )
            found += [case["review_id"] for case in page["cases"]]
        assert found == [answer["review_id"] for answer in widest]
        assert claim(server, order="uncertain")["review_id"] == found[0]
        assert [c["review_id"] for c in cases(server, status="held")["cases"]] == found[:1]
        call(server, f"/v1/reviews/{found[0]}/release", {"reviewer": "ada"})
        assert cases(server, status="held")["cases"] == []

        decide(server, answers[81]["review_id"], "reject")
        keys = [case["key"] for case in cases(server, search="run-8")["cases"]]
        assert keys == ["run-8", *(f"run-8{at}" for at in range(10))]
        assert len(cases(server, search=found[5])["cases"]) == 1
        assert [c["key"] for c in cases(server, status="rejected", reviewer="ada")["cases"]] == [
            "run-81"
        ]
        assert cases(server, search="%25")["cases"] == cases(server, kind="audit")["cases"] == []
        for query in ({"order": "best"}, {"after": "x"}, {"search": "%00"}, {"status": "any"}):
            assert "error" in cases(server, **query)


def test_a_named_key_signs_in_and_every_page_fits_a_phone(folder, tmp_path, page):
    keys = "--api-keys", "a" * 20, "--review-keys", f"Ada:{'r' * 20}"
    with with_reviews(folder / "braking.onnx", tmp_path / "r.db", *keys, audits=1) as server:
        wide = WILD | {"key": "k" * 150, "an_input_with_a_long_name" * 3: "x" * 300}
        rows, api, own = (
            [wide, *[ORDINARY | {"key": 1}] * 9],
            *({"X-API-Key": k * 20} for k in "ar"),
        )
        review_id, *_ = defer(server, rows, api)
        call(server, "/v1/reviews/labels", {"labels": [{"key": 1, "value": 24}]}, api)
        assert call(server, "/v1/reviews/claim", {"reviewer": "Eve"}, own).status == 403
        assert call(server, "/v1/reviews/claim", {}, own).json()["review"]["reviewer"] == "Ada"
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(f"{server.url}/review/cases")
        page.fill("[name=key]", "r" * 20)
        press(page, "Enter")
        expect(page.locator("#cases")).to_contain_text("Held by Ada")
        for name, path in (("list", "/cases"), ("queue", ""), ("case", f"/{review_id}")):
            page.goto(f"{server.url}/review{path}")
            picture(page, f"phone-{name}")
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        with contextlib.closing(sqlite3.connect(tmp_path / "r.db", isolation_level=None)) as store:
            store.execute("UPDATE sessions SET expires = 0")
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("session has ended")
