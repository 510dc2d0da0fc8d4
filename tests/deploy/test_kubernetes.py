"""The manifests, applied to a real API server that enforces the restricted pod standard."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT, background, plane, program
from tests.postgres import free_port
from tests.service.raw import wait_until

MANIFESTS = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    place, (store, peer, port) = tmp_path_factory.mktemp("cluster"), [free_port() for _ in range(3)]
    etcd_url = f"http://127.0.0.1:{store}"
    subprocess.run([program("openssl"), "genrsa", "-out", "key"], cwd=place, check=True)
    (place / "tokens").write_text("secret,tester,1,system:masters\n")
    etcd = [
        program("etcd"),
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
    ]
    etcd.append(f"--listen-peer-urls=http://127.0.0.1:{peer}")
    server = f"""--etcd-servers={etcd_url} --bind-address=127.0.0.1 --secure-port={port}
        --cert-dir=.
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24
        --disable-admission-plugins=ServiceAccount""".split()
    client = [
        program("kubectl"),
        "--kubeconfig=/dev/null",
        f"--server=https://127.0.0.1:{port}",
        "--token=secret",
    ]
    client += ["--insecure-skip-tls-verify", f"--cache-dir={place}", "--warnings-as-errors"]

    def run(*arguments, given=None, check=True):
        done = subprocess.run(
            [*client, *map(str, arguments)], input=given, capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    with (
        background(etcd, place / "etcd.log", cwd=place),
        background([program("kube-apiserver"), *server], place / "server.log", cwd=place),
    ):
        wait_until(lambda: run("get", "--raw=/readyz", check=False).returncode == 0, 90)
        yield run


def applied(kubectl, name, kind):
    """The workload's pod, as the server admits it."""
    kubectl("create", "namespace", name)
    kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    kubectl("apply", "-n", name, "--validate=strict", "-k", MANIFESTS / name)
    (workload,) = json.loads(kubectl("get", kind, "-n", name, "-o", "json").stdout)["items"]
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "trial"},
        "spec": workload["spec"]["template"]["spec"],
    }
    create = "create", "-n", name, "--dry-run=server", "-f", "-"
    kubectl(*create, given=json.dumps(pod))
    as_root = json.dumps(pod).replace('"runAsUser": 10001', '"runAsUser": 0')
    assert "PodSecurity" in kubectl(*create, given=as_root, check=False).stderr
    assert all(c["securityContext"]["readOnlyRootFilesystem"] for c in pod["spec"]["containers"])
    return pod["spec"]


def test_the_base_is_admitted_and_a_model_is_changed_by_a_rollout(kubectl):
    applied(kubectl, "base", "deployment")
    kubectl("set", "image", "-n", "base", "deployment/demur", "models=demur-models:2")
    kinds = kubectl("get", "-n", "base", "service,hpa,pdb,deployment", "-o", "json").stdout
    assert len(json.loads(kinds)["items"]) == 4 and '"image": "demur-models:2"' in kinds


def test_the_gpu_overlay_insists_on_cuda(kubectl):
    (container,) = applied(kubectl, "gpu", "deployment")["containers"]
    assert (
        container["image"] == "demur:cuda"
        and container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    )
    assert {"name": "DEMUR_DEVICE", "value": "cuda"} in container["env"]


def test_the_training_jobs_command_trains_on_two_nodes(kubectl, tmp_path, monkeypatch):
    (container,) = applied(kubectl, "training", "job")["containers"]
    assert {"name": "DEMUR_DEVICE", "value": "cuda"} in container["env"]
    plane(300).write_csv(tmp_path / "data.csv")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    here = {
        "demur-training-0.demur-training": "127.0.0.1",
        "29500": str(free_port()),
        "/data/train.json": "data.csv",
        "/data/": "",
        "=60": "=0.02",
    }
    line = " ".join(container["args"])
    for there, stand_in in here.items():
        line = line.replace(there, stand_in)
    first, second = (
        [sys.executable, "-m", "torch.distributed.run", *line.replace("$(NODE_RANK)", rank).split()]
        for rank in "01"
    )
    with background(second, tmp_path / "second.log", cwd=tmp_path) as other:
        done = subprocess.run(first, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert (done.returncode, other.wait(60)) == (0, 0), done.stderr
    assert (tmp_path / "pose.onnx").exists()
