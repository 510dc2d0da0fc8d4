"""Real values find their predictions and their cases, and come out again in exports."""

import datetime
import json

import numpy as np
import polars as pl
import pytest

import demur
from demur.service.reviews.store import Store
from tests.figures import instance, room, saved, scene
from tests.helpers import (
    ORDINARY,
    WILD,
    assert_one_line_failure,
    call,
    decide,
    defer,
    metric,
    plane,
    review,
    run_demur,
    with_reviews,
)
from tests.service.outcomes.streams import monitor
from tests.service.raw import wait_until


def label(server, *labels, model=None):
    pairs = [dict(zip(("key", "value"), pair, strict=False)) for pair in labels]
    reply = call(server, "/v1/reviews/labels", {"labels": pairs, "model": model})
    assert reply.status == 200, reply.body
    return reply.json()


def counts(reply):
    return [reply[name] for name in ("matched", "unknown", "unusable", "closed")]


def test_a_real_value_outranks_estimates_and_can_be_corrected(folder, database, tmp_path):
    with with_reviews(folder / "braking.onnx", database) as server:
        rows = [WILD | {"key": name} for name in ("open", "estimated", "rejected")]
        *ids, _, _ = defer(server, [*rows, ORDINARY | {"key": 7}, ORDINARY | {"key": "+twice"}])
        defer(server, [ORDINARY | {"key": "+twice"}])
        defer(server, [ORDINARY | {"key": "dry"}], dry_run=True)
        assert metric(server, "demur_review_backlog") == 3
        decide(server, ids[1], "correct", value=300, note="a guess")
        decide(server, ids[2], "reject")
        cursor = call(server, "/v1/reviews/feed").json()["cursor"]

        good = [("open", 401), ("estimated", 402), ("rejected", 403), (7.0, 24), ("+twice", 25)]
        assert counts(label(server, *good, ("dry", 1))) == [5, 1, 0, 1]
        assert counts(label(server, *good)) == [5, 0, 0, 0]
        bad = [("open", "far"), (7, float("nan")), ("rejected", None), (None, 1), ("x",)]
        reply = label(server, *bad, ("+twice", 1), ("+twice", 2), ("estimated", 412))
        assert counts(reply) == [1, 0, 7, 0]
        assert {"key": "open", "why": "'far' is not a number"} in reply["problems"]

        fed = call(server, f"/v1/reviews/feed?after={cursor}").json()["decisions"]
        assert [(d["value"], d["reviewer"]) for d in fed] == [
            (v, "pipeline") for v in (401, 403, 412)
        ]
        history = review(server, ids[1])["history"]
        assert [(d["value"], d["note"]) for d in history] == [(300, "a guess"), (402, None)]
        assert monitor(server)["outcomes"] == 5
        posing = call(server, f"/v1/reviews/{ids[0]}/undo", {"reviewer": "pipeline"})
        assert posing.status == 422 and review(server, ids[0])["value"] == 401
        # A key that is used again names a new case, and leaves the old value alone.
        defer(server, [ORDINARY | {"key": 7}])
        label(server, (7, 26))
        version = monitor(server)["version"]

    export, out = ("reviews", "export", database, "--out"), tmp_path / "out.csv"
    tomorrow = datetime.date.today() + datetime.timedelta(2)
    run_demur(*export, out, "--outcomes", "--since", "2020-01-01", "--until", tomorrow)
    rows = pl.read_csv(out, schema_overrides={"version": pl.String})
    assert sorted(rows["value"]) == [24, 25, 26, 401, 403, 412] and "'+twice" in rows["key"]
    assert (rows["lower"] < rows["prediction"]).all() and set(rows["version"]) == {version}
    run_demur(*export, out)
    rows = pl.read_csv(out).sort("distance_m")
    assert rows["demur_key"].to_list() == ["open", "rejected", "estimated"]
    assert (rows["demur_created_at"] < rows["demur_decided_at"]).all()
    assert rows["demur_prediction"].min() > 50
    assert_one_line_failure(run_demur(*export, out, "--since", tomorrow), "in that period")


def test_keyed_predictions_and_their_outcomes_pass_their_retention(folder, tmp_path):
    options = folder / "braking.onnx", tmp_path / "r.db", "--retention-days", 2 / 86_400
    with with_reviews(*options) as server:
        defer(server, [ORDINARY | {"key": "old", "secret": "hunter2"}])
        assert label(server, ("old", 24))["matched"] == 1
        assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.iterdir())
        wait_until(lambda: label(server, ("old", 24))["unknown"])


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    """A model that has an input called key, and a level that looks like a formula."""
    frame = plane(300).rename({"a": "key"}).with_columns(c=pl.Series(["+ice", "dry"] * 150))
    path = tmp_path_factory.mktemp("songs") / "songs.onnx"
    demur.train(frame, path, epochs=2, members=1, max_uncertainty=0, quiet=True)
    return path, frame


def test_an_input_called_key_is_no_key(songs, tmp_path):
    rows = pl.DataFrame({"id": ["x", "y"], "key": [1, 0], "b": 0, "c": "dry"})
    rows.write_csv(tmp_path / "rows.csv")
    with with_reviews(songs[0], tmp_path / "r.db") as server, demur.Client(server.url) as client:

        def keys(ids):
            return [review(server, review_id)["key"] for review_id in ids]

        def scored(**options):
            demur.score(client, tmp_path / "rows.csv", tmp_path / "out.csv", quiet=True, **options)
            return pl.read_csv(tmp_path / "out.csv")["review_id"]

        def inferred(**parameters):
            inputs = [
                {"name": c.name, "shape": [2], "datatype": kind, "data": c.to_list()}
                for c, kind in zip(rows, ("BYTES", "FP64", "FP64", "BYTES"), strict=True)
            ]
            body = {"inputs": inputs, "outputs": [{"name": "review_id"}], "parameters": parameters}
            return call(server, "/v2/models/songs/infer", body).json()["outputs"][0]["data"]

        unnamed = [client.predict(rows).review_id, client.predict(rows.to_dicts()).review_id]
        for ids in (*unnamed, defer(server, rows.to_dicts()), scored(), inferred()):
            assert keys(ids) == [None, None]
        plain = call(server, "/predict", {"instances": rows.to_dicts(), "keys": ["x", "y"]}).json()
        named = [[answer["review_id"] for answer in plain["predictions"]], scored(key="id")]
        for ids in (*named, inferred(key_input="id"), client.predict(rows, keys="xy").review_id):
            assert keys(ids) == ["x", "y"]
        assert client.label({0: 1.5, 1: 1.5}).unknown == 2 and client.label({"x": 1.5}) == 4
        assert call(server, "/predict", {"instances": rows.to_dicts(), "keys": [1]}).status == 422


def test_an_export_reads_back_exactly_and_holds_no_formula(songs, tmp_path):
    levels = ["+ice", "'+ice", "=1+2", "@home", "- none", "'tis"]
    rows, out = [{"key": 1, "b": -1, "c": level} for level in levels], tmp_path / "out.csv"
    with with_reviews(songs[0], tmp_path / "r.db") as server, demur.Client(server.url) as client:
        client.predict(rows * 10, keys=[f"={at}" for at in range(60)])
        client.label({f"={at}": at % 7 for at in range(60)})
    run_demur("reviews", "export", tmp_path / "r.db", "--out", out)
    written = pl.read_csv(out).select("c", "demur_key").to_numpy().ravel()
    assert not [cell for cell in written if cell.startswith(tuple("=+-@"))]
    model = demur.train(songs[1], corrections=out, epochs=1, members=1, quiet=True)
    assert model.columns == ["key", "b", "c"]
    assert set(model.manifest.input.columns[2].levels) == {*levels, "dry"}


def test_one_idempotency_key_gives_a_keyed_row_one_review(folder, database, tmp_path):
    served = tmp_path / "braking.onnx"
    served.write_bytes((folder / "braking.onnx").read_bytes())
    rows = pl.DataFrame([WILD | {"key": at, "speed_kmh": 320 + at} for at in range(5)])
    with with_reviews(served, database) as server, demur.Client(server.url) as client:
        ids = defer(server, rows.to_dicts(), once := {"Idempotency-Key": "run"})
        in_order = {"instances": rows.drop("key").rows()[:0:-1], "keys": [4, 3, 2, 1]}
        answers = call(server, "/predict", in_order, once).json()["predictions"]
        assert [answer["review_id"] for answer in answers] == ids[:0:-1]
        assert not {*defer(server, [WILD | {"key": 1}], once)} & {*ids}

        ids = client.predict(rows, idempotency_key="job").review_id.tolist()
        rows[1:].write_parquet(tmp_path / "rows.parquet")
        demur.score(client, tmp_path / "rows.parquet", tmp_path / "out.csv", idempotency_key="job")
        assert pl.read_csv(tmp_path / "out.csv")["review_id"].to_list() == ids[1:]
        assert metric(server, "demur_review_backlog") == 11
        for value in (400, 400, 410):
            assert client.predict(rows[:1], keys=["again"], idempotency_key="job").defer
            client.label({"again": value})
        assert [decision["value"] for decision in client.decisions()[0]] == [410]

        served.write_bytes((folder / "sampled.onnx").read_bytes())
        wait_until(lambda: metric(server, "demur_model_reloads_total", result="loaded"))
        for instances in (rows.to_dicts(), [WILD]):
            reply = call(server, "/predict", {"instances": instances}, once).json()
            stored = review(server, (answer := reply["predictions"][0]).pop("review_id"))
            assert (stored["version"], stored["answer"]) == (reply["version"], answer)

        latin = json.dumps({"instances": [WILD | {"name": "Zoë"}]}, ensure_ascii=False)
        (answer,) = call(server, "/predict", latin.encode("latin-1")).json()["predictions"]
        assert review(server, answer["review_id"])["instance"]["name"] == "Zo\ufffd"
        assert (
            call(server, "/predict", latin.replace("name", "key").encode("latin-1")).status == 400
        )


def test_joints_are_always_kept_and_a_map_only_with_its_case(pictures, tmp_path):
    rng = np.random.default_rng(0)
    (image, ((joints, box, _),)), (view, depths, _) = scene(rng), room(rng)
    with with_reviews(pictures, tmp_path / "r.db") as server:
        pose, depth = (demur.Client(server.url, name) for name in ("pose", "depth"))
        before = pose.predict([instance(saved(image), box)] * 40, keys=range(40))
        assert pose.label(dict.fromkeys(range(40), joints + 30)).matched == 40
        after = pose.predict(instance(saved(image), box))
        assert np.median(after.upper - before.upper[0]) > 15 and after.adjustment

        views = [instance(saved(room(rng)[0])) for _ in range(8)]
        accepted = int(np.argmin(depth.predict(views, keys=range(8)).defer))
        depth.predict(instance(saved(view)), keys=["deferred"], max_uncertainty=0)
        found = depth.label({accepted: depths, "deferred": depths})
        assert (found.matched, found.unusable) == (1, 1) and "not kept" in found.problems[0]["why"]
    store = Store(str(tmp_path / "r.db"))
    assert store.outcomes.with_keys("depth", [str(accepted)])[0].numbers is None
    store.close()
