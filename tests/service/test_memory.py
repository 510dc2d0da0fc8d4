"""Whatever is sent within the limits, the server's memory stays bounded."""

import contextlib
import json
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest
from PIL import Image

from demur.local_server import local_server
from demur.service import memory as limits
from demur.service.limits import MOST_CELLS, MOST_NUMBERS, most_instances, numbers_in_answer
from demur.service.memory import Memory
from demur.service.settings import Settings
from tests.figures import saved
from tests.helpers import ORDINARY, ROOT, call, metric
from tests.service.raw import Wire, body, head, request, rows_in, wait_until

# The limits on connections are scaled down, so that little work reaches them.
SCALED = """
from demur import cli
from demur.service import memory
memory.MOST_UNREAD_BYTES, memory.MOST_HELD_BYTES = 8 << 20, 40 << 20
cli.main()
"""
PREDICT = "/v1/models/braking:predict"


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for path in (folder / "braking.onnx", ROOT / "tests/stored/format-1/pose.onnx"):
        shutil.copy(path, models)
    with local_server([models], command=[sys.executable, "-c", SCALED]) as running:
        yield running


@pytest.fixture
def growth(server):
    """A function: the megabytes by which the server's peak has passed its size at the start."""
    own = Path(f"/proc/{server.process.pid}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (own / "status").read_text())[1]) / 1_000

    (own / "clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


def sent(stack, server, content, count):
    wires = [stack.enter_context(Wire(server)) for _ in range(count)]
    for wire in wires:
        wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        wire.send(content)
    return wires


def posted(path, content):
    return head(path, f"Content-Length: {len(content)}") + content


def test_the_largest_images_are_decoded_in_turn(server, growth):
    quick = {"lossless": True, "method": 0, "quality": 0}
    files = [saved(Image.new("RGBA", (4_120, 4_120), (9, 9, 9, 9)), "WEBP", **quick)] * 2
    files += [saved(Image.new("LA", (8_000, 8_000)), compress_level=1)] * 2
    in_one_strip = {"compression": "tiff_adobe_deflate", "strip_size": 1 << 30}
    files += [saved(Image.new("RGBA", (3_600, 3_600)), "TIFF", **in_one_strip)]
    files += [saved(Image.new("L", (3_600, 3_600)), "AVIF", speed=10)]
    with contextlib.ExitStack() as stack:
        wires = [sent(stack, server, posted("/v1/models/pose:predict", f), 1)[0] for f in files]
        assert [rows_in(wire.read()) for wire in wires] == [1] * 6
    assert growth() < 450


def test_unread_replies_get_large_requests_refused_and_spare_small_ones(server, route, growth):
    asked = {"instances": [ORDINARY] * 3_000, "parameters": {"quantiles": [0.3] * 100}}
    large = json.dumps(asked).encode()
    before = refused(server)
    with contextlib.ExitStack() as stack:
        wires = sent(stack, server, posted(route(), large), 30)
        wait_until(lambda: refused(server) >= before + 25)
        assert rows_in(call(server, route(), body(1_000))) == 1_000
        assert growth() < 100
        replies = [wire.read() for wire in wires]
        assert {reply.status for reply in replies} == {200, 429}
        assert all(rows_in(reply) == 3_000 for reply in replies if reply.status == 200)
    assert rows_in(call(server, route(), large)) == 3_000


def refused(server):
    return metric(server, "demur_errors_total", status="429")


@pytest.mark.parametrize(
    "content",
    [request(PREDICT, 11_000)[:-5], head(PREDICT, *["a: b"] * 10_000)[:-2]],
    ids=["bodies", "heads"],
)
def test_many_unfinished_requests_are_bounded(server, content, growth):
    before = refused(server)
    with contextlib.ExitStack() as stack:
        oldest, *_ = sent(stack, server, content, 300)
        wait_until(lambda: refused(server) > before + 50)
        assert oldest.read().status == 429
        assert rows_in(call(server, PREDICT, body())) == 1
        assert growth() < 80


class Reader:
    evicted = False

    def evict(self):
        self.evicted = True


def test_a_slow_reader_is_dropped_only_while_it_keeps_others_waiting(monkeypatch):
    memory, first, second = Memory(Settings()), Reader(), Reader()
    memory.hold(first, 0, limits.MOST_UNREAD_BYTES)
    memory.hold(second, 0, 1)
    memory.evict_slow_readers()
    assert memory.replies_are_unread and not first.evicted
    monkeypatch.setattr(limits, "READ_SECONDS", -1)
    memory.evict_slow_readers()
    assert (first.evicted, second.evicted, memory.replies_are_unread) == (True, False, False)


def test_many_targets_or_columns_lower_the_instances_in_a_request(model):
    manifest = model.manifest
    many = manifest.model_copy(update={"targets": manifest.targets * 50, "multivariate": True})
    assert numbers_in_answer(many) == 50 * (6 + 2 * 50)
    assert most_instances(many) == MOST_NUMBERS // numbers_in_answer(many)
    wide = manifest.input.model_copy(update={"columns": manifest.input.columns * 100})
    assert most_instances(manifest.model_copy(update={"input": wide})) == MOST_CELLS // 400
