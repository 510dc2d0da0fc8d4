"""The causes of an accepted answer and of an uncertain one, wherever they are shown."""

import numpy as np
import polars as pl

import demur
from tests.helpers import call, with_reviews


def test_each_interface_names_them(tmp_path):
    rng = np.random.default_rng(0)
    x, shop = (
        rng.uniform(0, 1, 1_200),
        [*rng.choice(["a", "b"], 1_100), *map("s{}".format, range(100))],
    )
    y, z = rng.normal(0, 0.1 + x**3, (2, len(x)))
    table = pl.DataFrame({"x": x, "shop": shop, "y": y, "z": z})
    model = demur.train(table, tmp_path / "shops.onnx", target=["y", "z"], epochs=20, quiet=True)
    rows = pl.DataFrame({"x": [0.3, 0.98], "shop": ["new", "a"]})
    result = model.predict(rows)
    assert result.reason.tolist() == [None, "uncertain"]
    assert result.cause.tolist() == [["shop"], ["y", "z", "x"]]
    assert model.predict(rows, max_aleatoric={"z": 0}).cause[0] == ["z", "shop"]
    texts = ["shop", "y, z, x"]
    demur.score(model, rows, tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["cause"].to_list() == texts

    with with_reviews(tmp_path / "shops.onnx", tmp_path / "reviews.db") as server:
        inputs = [
            {"name": name, "shape": [2], "datatype": kind, "data": rows[name].to_list()}
            for name, kind in (("x", "FP64"), ("shop", "BYTES"))
        ]
        reply = call(
            server, "/v2/models/shops/infer", {"inputs": inputs, "outputs": [{"name": "cause"}]}
        )
        assert reply.json()["outputs"][0]["data"] == texts
        with demur.Client(server.url) as client:
            remote = client.predict(rows)
        assert remote.cause.tolist() == result.cause.tolist() and not remote.defer[0]
        cookie = call(server, "/review/sign-in", b"name=Ada").headers["set-cookie"].split(";")[0]
        page = call(server, f"/review/{remote.review_id[1]}", headers={"cookie": cookie}).body
    assert b"above all for y, z. " in page and b"The inputs that stand out: x." in page
