import functools
import itertools
import os
import resource
import sys

import psutil
import pytest
import torch

from demur.training.fit import cores
from tests.service.raw import wait_until


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs GNU OpenMP")
def test_on_crowded_cores_threads_sleep_between_operators(monkeypatch, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr(cores, "_seconds_waited", itertools.count().__next__)
    monkeypatch.setattr(cores, "YIELD_SECONDS", 600)
    values, process = torch.ones(100_000).mul_(1), psutil.Process()
    before = {thread.id for thread in process.threads()}

    def new_threads():
        return {thread.id for thread in process.threads()} - before

    def sleeps():
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw

    with cores.yielding_when_crowded():
        wait_until(lambda: len(new_threads()) >= 2 + len(os.sched_getaffinity(0)))
        slept = sleeps()
        for _ in range(200):
            values.mul_(1)
            sum(range(10_000))
        assert sleeps() - slept > 150
    wait_until(lambda: not new_threads())
