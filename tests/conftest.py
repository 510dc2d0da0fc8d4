import functools
import gc
import os
import shutil
import sys

import pytest
from filelock import FileLock

import demur
from demur.collector import YOUNG_PER_FULL
from demur.local_server import local_server
from demur.simulated import braking
from tests.figures import TINY, write_people, write_rooms
from tests.helpers import assert_no_exception_logged, plane, program
from tests.postgres import Postgres, programs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(*gc.get_threshold()[:2], YOUNG_PER_FULL)
SLOWEST = (
    *("install", "docs", "torch_manual", "dependence", "keypoints", "module", "crashes"),
    *("long_runs", "table", "methods", "cli", "outages", "policy", "depth", "containers"),
)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    places = {f"test_{name}": at for at, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def list_the_exporters_operators_once():
    """torch parses their source again for every export, which is a sixth of a small one."""
    with pytest.MonkeyPatch.context() as patch:
        if "torch" in sys.modules:
            from torch.onnx._internal._lazy_import import onnxscript_apis as apis

            patch.setattr(apis, "get_torchlib_ops", functools.cache(apis.get_torchlib_ops))
        yield


def made_once(make):
    """A fixture for a folder, which the first worker that needs it fills."""

    @pytest.fixture(scope="session", name=make.__name__)
    def shared(tmp_path_factory):
        base = tmp_path_factory.getbasetemp()
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / make.__name__
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                folder.mkdir()
                make(folder)
        return folder

    return shared


@made_once
def folder(folder):
    """Three exported models, with the table that two of them were trained on."""
    table = folder / "braking.csv"
    braking(4_000, seed=7).drop("noise_m").write_csv(table)
    demur.train(table, folder / "braking.onnx", quiet=True)
    demur.train(table, folder / "sampled.onnx", method="map", epochs=25, quiet=True)
    demur.train(plane(2_000), folder / "plane.onnx", epochs=25, quiet=True)


@pytest.fixture(scope="session")
def model(folder):
    return demur.load(folder / "braking.onnx")


@pytest.fixture(scope="session")
def fresh():
    """Rows from the same process as the training table, with their true noise."""
    return braking(3_000, seed=1)


@pytest.fixture(scope="session")
def server(folder):
    with local_server([folder]) as running:
        yield running
    assert_no_exception_logged(running)


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium-browser") or program("chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@made_once
def pictures(folder):
    """A pose and a depth model, with their rendered training and validation data."""
    people, rooms = write_people(folder, "people", 400, 0), write_rooms(folder, "rooms", 300, 0)
    write_people(folder, "new-people", 150, 1)
    write_rooms(folder, "new-rooms", 80, 1)
    demur.train(people, folder / "pose.onnx", epochs=12, image_size=64, multivariate=True, **TINY)
    demur.train(rooms, folder / "depth.onnx", epochs=14, **TINY)


@pytest.fixture(scope="session")
def pose(pictures):
    return demur.load(pictures / "pose.onnx")


@pytest.fixture(scope="session")
def depth(pictures):
    return demur.load(pictures / "depth.onnx")


@pytest.fixture(scope="session")
def postgres():
    if programs() is None and not os.environ.get("CI"):
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/reviews.db"
    return request.getfixturevalue("postgres").new_database()
