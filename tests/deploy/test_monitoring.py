"""The alerts and the dashboard, on a real Prometheus that scrapes a real demur."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import time
from types import SimpleNamespace
from urllib.parse import quote

import yaml

import demur
from tests.helpers import ROOT, background, call, program, with_reviews
from tests.postgres import free_port

MONITORING = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]


def test_each_alert_fires_when_it_should_and_says_what_to_do():
    done = subprocess.run(
        [program("promtool"), "test", "rules", "alerts_test.yml"],
        cwd=MONITORING,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    tested = (MONITORING / "alerts_test.yml").read_text()
    assert all(tested.count(rule["alert"]) == 2 and rule["annotations"]["action"] for rule in RULES)


def test_every_panel_and_alert_finds_its_series(folder, fresh, tmp_path):
    panels = json.loads((MONITORING / "grafana/demur.json").read_text())["panels"]
    queries = {
        target["expr"].replace("$__rate_interval", "1m") for p in panels for target in p["targets"]
    }
    queries |= {
        name for rule in RULES for name in re.findall(r"demur_\w+(?:\{.*?\})?", rule["expr"])
    }
    prometheus = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")

    def has_numbers(query):
        with contextlib.suppress(OSError, ValueError):
            reply = call(prometheus, f"/api/v1/query?query={quote(query)}").json()
            if reply.get("errorType") == "unavailable":
                return False
            assert reply["status"] == "success", reply
            return any(
                math.isfinite(float(series["value"][1])) for series in reply["data"]["result"]
            )
        return False

    with with_reviews(folder, tmp_path / "reviews.db", audits=1) as server:
        settings = (MONITORING / "prometheus.yml").read_text().replace("15s", "1s")
        (tmp_path / "prometheus.yml").write_text(settings.replace("demur:8000", server.url[7:]))
        shutil.copy(MONITORING / "alerts.yml", tmp_path)
        command = [
            program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={prometheus.url[7:]}",
        ]
        with background(command, tmp_path / "log", cwd=tmp_path):

            def all_answered():
                for name in ("braking", "sampled"):
                    with demur.Client(server.url, name) as client:
                        client.predict(fresh[:20], keys=range(20))
                        client.label(dict(enumerate(fresh["distance_m"][:10])))
                queries.difference_update(list(filter(has_numbers, queries)))
                return not queries

            deadline = time.monotonic() + 60
            while not all_answered() and time.monotonic() < deadline:
                time.sleep(0.3)
    assert not queries
