"""Keys, logs and the limits on one request."""

import json
import time

import pytest

from demur.local_server import local_server
from tests.helpers import (
    ORDINARY,
    WILD,
    assert_one_line_failure,
    call,
    defer,
    log_records,
    metric,
    run_demur,
    with_reviews,
)
from tests.service.raw import Wire, body, head, wait_until

API, SPARE, REVIEW = (letter * 24 for letter in "abc")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--host", "::"], "--no-auth"),
        (["--api-keys", "short"], "at least 16"),
        (["--api-keys", ","], "at least 16"),
        (["--api-keys", API, "--review-keys", API], "no key in common"),
        (["--review-keys", REVIEW], "DEMUR_API_KEYS"),
        (["--api-keys", API, "--reviews", "x.db"], "DEMUR_REVIEW_KEYS"),
    ],
)
def test_an_unsafe_start_is_refused(tmp_path, options, words):
    done = run_demur("serve", "absent.onnx", *options, cwd=tmp_path)
    assert_one_line_failure(done, words)
    assert API not in done.stderr


def test_each_key_opens_its_own_routes_and_none_is_logged(folder, tmp_path, route):
    keys = "--api-keys", f"{API},{SPARE}", "--review-keys", REVIEW, "--access-log"
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db", *keys) as server:
        (review_id,) = defer(
            server,
            [WILD | {"surface": "private"}],
            {"X-API-Key": SPARE, "X-Request-Id": "mine-1"},
            route(),
        )
        both, decision = (API, REVIEW), {"reviewer": "ada", "decision": "accept"}
        for path, content, allowed in [
            (route(), body(), (API,)),
            ("/v2/models/braking/infer", b"{}", (API,)),
            ("/v1/models/absent:predict", body(), (API,)),
            ("/v1/reviews/labels", {"labels": []}, (API,)),
            ("/v1/reviews/claim", {"reviewer": "ada"}, (REVIEW,)),
            (f"/v1/reviews/{review_id}/decision", decision, (REVIEW,)),
            *(
                (f"/v1/reviews{rest}", None, both)
                for rest in ("", "/feed", f"/{review_id}", f"/{review_id}/image")
            ),
            *(
                (path, None, both)
                for path in ("/v1/models", "/v1/models/braking", "/v2/models/braking")
            ),
        ]:
            for key in (API, REVIEW, API[:-1], "é".encode().decode("latin-1"), ""):
                status = call(server, path, content, {"Authorization": f"Bearer {key}"}).status
                assert (status != 401) == (key in allowed), (path, key)
        assert call(server, "/health/ready").status == 200 and metric(
            server, "demur_errors_total", status="401"
        )
        assert b"speed_kmh" not in call(server, "/openapi.json").body
        assert b"speed_kmh" in call(server, "/openapi.json", headers={"X-API-Key": API}).body
        refused = call(
            server, route(), {"instances": [ORDINARY | {"tread_mm": "private"}]}, {"X-API-Key": API}
        )
        call(server, f"/private?key={API}")
    statuses = {record.get("request_id"): record.get("status") for record in log_records(server)}
    assert (statuses["mine-1"], statuses[refused.headers["x-request-id"]]) == (200, 422)
    assert not any(secret in "".join(server.log) for secret in (API[:-1], SPARE, REVIEW, "private"))


def test_without_keys_other_sites_can_neither_post_nor_read(folder, tmp_path, route):
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db") as server:
        foreign, own = {"Origin": "https://other.invalid"}, {"Origin": server.url}
        for path, content in (
            (route(), body()),
            ("/v1/reviews/claim", {"reviewer": "x"}),
            ("/review/sign-in", b"name=x"),
        ):
            assert (
                call(server, path, content, foreign).status
                == 403
                > call(server, path, content, own).status
            )
        for path in ("/review", "/v1/reviews/feed"):
            assert call(server, path, headers={"Host": "rebound.invalid"}).status == 403


def test_depth_has_a_limit_that_brackets_in_text_do_not_reach(server, route):
    def nested(levels):
        return {"instances": [ORDINARY | {"extra": json.loads("[" * levels + "]" * levels)}]}

    assert call(server, route(), nested(61)).status == 200
    assert "64 levels" in call(server, route(), nested(62)).json()["error"]
    assert call(server, route(), {"instances": [ORDINARY | {"extra": '\\"[{' * 500}]}).status == 200


def test_a_request_that_trickles_in_gets_a_408(folder, route):
    with (
        local_server([folder / "braking.onnx", "--request-seconds", 0.5]) as server,
        Wire(server) as wire,
    ):
        time.sleep(0.6)
        wire.send(head(route(), "Content-Length: 999"))
        for _ in range(3):
            time.sleep(0.1)
            wire.send(b" ")
        assert wire.read().status == 408 and wire.is_closed()
        wait_until(lambda: metric(server, "demur_errors_total", status="408") == 1)


def test_no_request_adds_a_label(server):
    for at in range(3):
        call(server, f"/v1/models/label{at}:predict", body())
        call(
            server,
            "/v1/models/braking:predict",
            {"instances": [WILD | {"surface": f"label{at}"}]},
            {"X-Request-Id": f"label{at}"},
        )
    assert b"label" not in call(server, "/metrics").body
