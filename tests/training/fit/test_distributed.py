"""Two real gloo processes on loopback, against one process with the whole batch."""

import json
import os
import subprocess
import sys

import numpy as np

WORKER = """
import json, pathlib, torch
from demur.training.fit import distributed

rank, rows = distributed.rank(), torch.tensor(json.loads(pathlib.Path("rows.json").read_text()))
shared, second_only = torch.ones(3, 2, requires_grad=True), torch.ones(4, requires_grad=True)
with distributed.process_group(torch.device("cpu")):
    (distributed.shard(rows) @ shared).square().mean().backward()
    if rank == 1:
        (6 * second_only).sum().backward()
    done = distributed.average_gradients([shared, second_only], [0.25, 0.75][rank])
    found = [shared.grad.tolist(), second_only.grad.tolist(), done, distributed.broadcast(rank + 7)]
pathlib.Path(f"{rank}.json").write_text(json.dumps(found))
"""


def test_every_process_gets_the_gradient_of_the_whole_batch(tmp_path):
    rows = np.random.default_rng(0).normal(size=(10, 3))
    (tmp_path / "rows.json").write_text(json.dumps(rows.tolist()))
    (tmp_path / "worker.py").write_text(WORKER)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    on_loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launch, "--local-addr=127.0.0.1", "worker.py"]
    done = subprocess.run(command, cwd=tmp_path, env=on_loopback, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    outputs = rows @ np.ones((3, 2))
    np.testing.assert_allclose(first[0], 2 * rows.T @ outputs / outputs.size, rtol=1e-5)
    assert first[1:] == [[3] * 4, 0.5, 7]
