"""`demur.Client` and `demur predict URL`."""

import contextlib
import http.server
import json
import os
import threading
import time

import numpy as np
import polars as pl
import pytest

import demur
from demur.local_server import local_server
from tests.figures import scene
from tests.helpers import (
    ORDINARY,
    WILD,
    assert_one_line_failure,
    assert_same_answers,
    call,
    metric,
    review,
    run_demur,
    with_reviews,
)
from tests.postgres import free_port

KEY = "k" * 24
ODD = [
    ORDINARY | change
    for change in (
        {},
        {"surface": "ash"},
        {"tread_mm": None},
        {"tread_mm": "thick"},
        {"tread_mm": float("inf")},
        {"speed_kmh": 1e39},
    )
]


@pytest.mark.parametrize(
    "shape", [pl.DataFrame.to_dicts, pl.DataFrame.to_pandas, pl.DataFrame.rows, pl.DataFrame.clone]
)
def test_it_answers_as_the_loaded_model_does(server, model, fresh, shape):
    rows = shape(fresh.select(model.columns))
    with demur.Client(server.url, "braking") as client:
        assert_same_answers(
            client.predict(rows, max_aleatoric=3), model.predict(rows, max_aleatoric=3)
        )


def test_odd_rows_are_deferred_as_they_are_locally_and_the_result_splits(server, model):
    rows = [*ODD, {"speed_kmh": 1}, ORDINARY]
    with demur.Client(f"{server.url}/v1/models/braking") as client:
        result, expected = client.predict(rows), model.predict(rows)
        with pytest.raises(demur.DemurError, match="finite"):
            client.predict(rows, max_epistemic=float("nan"))
    assert_same_answers(result, expected)
    assert (result.detail.tolist(), result.cause.tolist()) == (
        expected.detail.tolist(),
        expected.cause.tolist(),
    )
    assert result.accepted.positions.tolist() == np.flatnonzero(~expected.defer).tolist()
    assert result.deferred.defer.all() and len(result.accepted) + len(result.deferred) == len(rows)
    with (
        pytest.raises(demur.DemurError, match="add /v1/models/NAME"),
        demur.Client(server.url) as client,
    ):
        client.predict(rows)


def test_images_are_sent_in_chunks(pictures, pose, tmp_path):
    image, people = scene(np.random.default_rng(0), people=2)
    rows = [{"image": image, "box": box} for _, box, _ in people] * 20 + [tmp_path / "gone.png"]
    with (
        local_server([pictures / "pose.onnx", "--max-body-mb", 0.1]) as server,
        demur.Client(server.url) as client,
    ):
        result = client.predict(rows)
        assert metric(server, "demur_request_duration_seconds_count") > 3
    assert_same_answers(result, pose.predict(rows), 1e-3)
    assert result.epistemic_covariance.shape == (41, 7, 2, 2) and "gone.png" in result.detail[40]


def test_a_file_is_routed_through_a_service_with_keys(folder, tmp_path):
    pl.DataFrame(
        [
            {"id": f"0{at}"} | {n: str(v) for n, v in row.items()}
            for at, row in enumerate(ODD[:2] + ODD[3:])
        ]
    ).write_csv(tmp_path / "in.csv")
    keys = "--api-keys", KEY, "--review-keys", "r" * 24
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db", *keys) as server:
        command = (
            "predict",
            server.url,
            "in.csv",
            "--out",
            "ok.csv",
            "--deferred",
            "not.csv",
            "--key",
            "id",
        )
        assert_one_line_failure(
            run_demur(*command, "--on-unreachable", "defer", cwd=tmp_path), "401", "DEMUR_API_KEY"
        )
        assert (
            run_demur(*command, cwd=tmp_path, env=os.environ | {"DEMUR_API_KEY": KEY}).returncode
            == 0
        )
        deferred = pl.read_csv(tmp_path / "not.csv")
        with demur.Client(server.url, api_key=KEY) as client:
            for _ in range(2):
                demur.score(
                    client, tmp_path / "in.csv", tmp_path / "again.csv", idempotency_key="job"
                )
        assert metric(server, "demur_review_backlog") == 2 * len(deferred)
        with demur.Client(server.url, api_key=KEY) as client:
            cases = list(map(client.review, deferred["review_id"]))
    assert len(pl.read_csv(tmp_path / "ok.csv")) == 1
    assert [case["key"] for case in cases] == ["01", "02", "03", "04"]
    assert cases[0]["instance"]["surface"] == "ash" and "thick" in str(cases[1]["instance"])


def test_a_reviewer_sees_whole_numbers_as_they_were_sent(model):
    table = model.manifest.input
    (stored,) = table.matrix_instances(model.read([WILD | {"tread_mm": 5.5}]).values)
    shown = [str(field.value) for field in table.review_fields(stored, ())]
    assert shown == ["320", "0", "dry", "5.5"]


def test_a_service_that_is_not_there_never_gives_an_accept(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(demur.Unreachable):
        demur.Client(url, retries=1).predict([ORDINARY])
    result = demur.Client(url, retries=0, on_unreachable="defer").predict([ORDINARY] * 3)
    assert result.defer.all() and len(result.accepted) == 0 and np.isnan(result.prediction).all()
    pl.DataFrame([ORDINARY]).write_csv(data := tmp_path / "in.csv")
    with pytest.raises(demur.Unreachable):
        demur.score(demur.Client(url, retries=0), data, tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
    scored = demur.score(
        demur.Client(url, retries=0, on_unreachable="defer"), data, tmp_path / "out.csv"
    )
    assert scored.deferred.total() == 1 and pl.read_csv(tmp_path / "out.csv")["defer"].all()


@contextlib.contextmanager
def unreliable_proxy(server, faults):
    """Passes each request on, and then spoils the replies to the first POSTs."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0))) or None
            reply, fault = (
                call(server, self.path, body, dict(self.headers)),
                faults.pop(0) if body and faults else None,
            )
            if fault == "hang":
                time.sleep(1)
            if fault not in ("drop", "hang"):
                self.send_response(fault if isinstance(fault, int) else 200)
                self.send_header("Retry-After", "1")
                self.end_headers()
                self.wfile.write(
                    json.dumps(reply.json() | {"predictions": []}).encode()
                    if fault == "short"
                    else reply.body
                )

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_retries_wait_as_told_and_make_one_review(folder, tmp_path):
    with with_reviews(folder / "braking.onnx", tmp_path / "reviews.db") as server:
        with unreliable_proxy(server, [429, "drop"]) as url, demur.Client(url) as client:
            started = time.monotonic()
            (review_id,) = client.predict(WILD).review_id
            assert time.monotonic() - started > 1
        assert review(server, review_id)["status"] == "open"
        assert (
            metric(server, "demur_predictions_total"),
            metric(server, "demur_review_backlog"),
        ) == (3, 1)
        for fault in ("hang", "short", 500):
            options = {"timeout": 0.7, "retries": 0, "on_unreachable": "defer"}
            with (
                unreliable_proxy(server, [None, fault]) as url,
                demur.Client(url, **options) as client,
            ):
                assert (
                    client.predict([ORDINARY] * 2_100).defer.tolist()
                    == [False] * 2_000 + [True] * 100
                )
