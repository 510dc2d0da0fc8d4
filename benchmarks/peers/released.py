"""Trains with default options and answers. It uses only what every version of demur has.

As a script, it reads train.parquet and test.parquet in a folder, and writes answers.npz there.
"""

import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

import demur

FIELDS = ("prediction", "aleatoric", "epistemic", "uncertainty", "lower", "upper", "defer")


def trained(train: pl.DataFrame, test: pl.DataFrame, seed: int):
    fit, started = demur.train, time.process_time()
    model = fit(train, seed=seed, quiet=True)
    answers = {"seconds": time.process_time() - started}
    result = model.predict(test)
    return model, answers | {name: getattr(result, name) for name in FIELDS}


if __name__ == "__main__":
    folder, seed = Path(sys.argv[1]), int(sys.argv[2])
    frames = (pl.read_parquet(folder / f"{name}.parquet") for name in ("train", "test"))
    np.savez(folder / "answers.npz", **trained(*frames, seed)[1])
