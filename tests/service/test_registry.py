import shutil

import demur
from demur.local_server import local_server
from tests.helpers import call, log_records, metric
from tests.service.crowd import crowd
from tests.service.raw import body, wait_until


def test_files_are_swapped_in_or_refused_with_no_failed_request(folder, tmp_path, model):
    served, good = tmp_path / "braking.onnx", (folder / "braking.onnx").read_bytes()
    served.write_bytes(good)
    middle = len(good) // 2
    bad = {
        "not a whole ONNX": good[:middle],
        "damaged or edited": good[:middle]
        + bytes(byte ^ 1 for byte in good[middle : middle + 1])
        + good[middle + 1 :],
        "upgrade demur": good.replace(b'{"format":2', b'{"format":3'),
        "inputs or targets differ": (folder / "plane.onnx").read_bytes(),
    }
    with local_server([tmp_path]) as server, crowd(server, "/predict", body(300), 2) as outcomes:
        for count, (why, content) in enumerate(bad.items(), 1):
            served.write_bytes(content)
            wait_until(
                lambda count=count: (
                    metric(server, "demur_model_reloads_total", result="refused") == count
                )
            )
            wait_until(lambda why=why: why in log_records(server)[-1].get("why", ""))
            assert metric(server, "demur_model_files_refused") == 1
        assert set(outcomes) == {model.version}

        newer = demur.load(shutil.copy(folder / "sampled.onnx", served))
        shutil.copy(folder / "plane.onnx", tmp_path)
        wait_until(
            lambda: outcomes[newer.version] and call(server, "/v1/models/plane").status == 200
        )
        assert metric(server, "demur_model_info", model="braking", version=newer.version) == 1
        assert metric(server, "demur_model_files_refused") == 0
        served.write_bytes(good)
        wait_until(lambda: call(server, "/predict", body()).json()["version"] == model.version)
    assert set(outcomes) == {model.version, newer.version}
