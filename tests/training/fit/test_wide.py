import errno
import io

import numpy as np
import pytest
import torch

import demur
from demur.training.fit import checkpoints


def test_a_wide_table_gives_a_small_model_and_a_short_summary(tmp_path, capsys):
    values = np.random.default_rng(0).normal(size=(120, 1_200)).round(2)
    values[:20, 3] = np.nan
    data = {f"g{at:04}": column for at, column in enumerate(values.T)}
    empty = {f"e{at}": [None] * 120 for at in range(100)}
    model = demur.train(
        empty | data | {"y": values[:, 0]}, tmp_path / "m.onnx", epochs=1, members=1
    )
    assert len(capsys.readouterr().err.splitlines()) < 35
    # Matrices over all the columns would take 29 MB.
    assert (tmp_path / "m.onnx").stat().st_size < 6e6
    rows = np.zeros((2, 1_200))
    rows[0, 6] = rows[1, 7] = 50
    assert [answer["cause"] for answer in model.predict(rows).to_dicts()] == [["g0006"], ["g0007"]]
    for name in ("out.csv", "out.jsonl"):
        assert demur.score(model, data, tmp_path / name).rows == 120
        assert demur.score(model, tmp_path / name, tmp_path / "again.csv", prefix="b_").rows == 120


def test_the_limit_on_columns_is_stated():
    with pytest.raises(demur.DemurError, match="10,001 columns, and the limit is 10,000"):
        demur.train({f"g{at}": [1.0] for at in range(10_001)})


@pytest.mark.parametrize("room", [0, 3_000])
def test_a_full_disk_names_the_checkpoint_once_and_stops_nothing(tmp_path, monkeypatch, room):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(checkpoints, "atomic_write", lambda path: Full())
    said = []
    checkpoint = checkpoints.Checkpoint(tmp_path / "m.onnx", "run", said.append)
    for _ in range(2):
        checkpoint.save({"weights": torch.zeros(10_000)})
    assert said == [
        f"Cannot write {checkpoint.path}: No space left on device. The fit goes on without it."
    ]
