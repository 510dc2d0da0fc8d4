import pytest

import demur
from demur.simulated import braking
from tests.service.outcomes.streams import RISK, TOLERANCE


@pytest.fixture(scope="session")
def certified(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("certified") / "braking.onnx"
    rows = braking(3_000, seed=2)
    demur.calibrate(folder / path.name, rows, path, tolerance=TOLERANCE, risk=RISK, quiet=True)
    return path
