import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from demur.runtime import threads
from demur.runtime.environment import cpu_limit
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(cpu_limit() < 2, reason="one core takes no threads")


def test_a_caller_does_not_wait_for_the_work_of_another():
    all_busy, may_end = threading.Barrier(cpu_limit() + 1), threading.Event()

    def slow(item):
        all_busy.wait(60)
        return may_end.wait(60)

    with ThreadPoolExecutor(2) as callers:
        large = callers.submit(threads.in_parallel, slow, range(cpu_limit()))
        all_busy.wait(60)
        try:
            assert callers.submit(threads.in_parallel, abs, [-1, -2, -3]).result(30) == [1, 2, 3]
        finally:
            may_end.set()
        assert all(large.result())


def test_the_first_error_is_raised_and_the_rest_is_left():
    later_has_failed, started = threading.Event(), []

    def work(item):
        started.append(item)
        later_has_failed.set() if item else later_has_failed.wait(60)
        raise ValueError(f"item {item}")

    with pytest.raises(ValueError, match="item 0"):
        threads.in_parallel(work, range(1_000))
    assert len(started) <= cpu_limit()


FORKING = """
import multiprocessing, sys, demur, pandas, polars
model = demur.load(sys.argv[1], "cpu")
rows = model.graph.input.load_test_instances() * 20
frames = pandas.DataFrame(rows), polars.DataFrame(rows)
kinds = rows, *frames, frames[0].astype(str), frames[1].lazy()
def upper(kind):
    try:
        return model.predict(kinds[kind]).upper.tolist()
    except demur.DemurError as error:
        return str(error)
expected = [upper(kind) for kind in range(5)]
with multiprocessing.get_context("fork").Pool(1) as pool:
    found = pool.map_async(upper, range(5)).get(60)
assert found[:3] == expected[:3] and all(len(upper) == len(rows) for upper in expected)
assert "spawn" in found[3] and "spawn" in found[4]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("name", ["days", "people"])
def test_a_forked_child_predicts_as_its_parent_or_says_why_not(name):
    path = ROOT / f"tests/stored/format-2/{name}.onnx"
    subprocess.run([sys.executable, "-c", FORKING, path], check=True)


LONE = """
import os, sys, numpy as np, demur, demur.runtime.runner
demur.runtime.runner.SLICE_BYTES = 1
model = demur.load(sys.argv[1], "cpu")
example = model.graph.input.example_instance()
def threads_after_a_run():
    np.testing.assert_allclose(model.predict(example).upper, expected, 1e-4)
    return len(os.listdir("/proc/self/task"))
expected = model.predict(example).upper
before = len(os.listdir("/proc/self/task"))
assert before < threads_after_a_run() == threads_after_a_run()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
for _ in range(3):
    threads_after_a_run()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_lone_image_gets_threads_from_its_second_run_and_survives_a_fork():
    path = ROOT / "tests/stored/format-1/pose.onnx"
    subprocess.run([sys.executable, "-c", LONE, path], check=True, timeout=120)
