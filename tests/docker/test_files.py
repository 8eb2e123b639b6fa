"""The files in docker/, by tools that need no container engine."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import ray

from orchestrator.specs.yaml_file import yaml

DOCKER = Path(__file__).parents[2] / "docker"
JOB = yaml().load((DOCKER / "rayjob.yaml").read_text())["spec"]
CLUSTER = JOB["rayClusterSpec"]
PODS = {
    "submitter": JOB["submitterPodTemplate"]["spec"],
    "head": CLUSTER["headGroupSpec"]["template"]["spec"],
    "worker": CLUSTER["workerGroupSpecs"][0]["template"]["spec"],
}


def test_hadolint_has_no_complaint():
    assert subprocess.call(["hadolint", DOCKER / "Dockerfile"]) == 0


def test_compose_publishes_on_loopback_and_gives_workers_no_keys():
    secrets = dict.fromkeys(["RAY_AUTH_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "x")
    command = ["docker-compose", "-f", DOCKER / "compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | secrets))["services"]
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", [])} == {"127.0.0.1"}
    assert set(services["worker"]["environment"]) == {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN"}


@pytest.mark.parametrize("name", PODS)
def test_each_pod_fits_the_kubernetes_schema(name, tmp_path):
    def fits(spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
        (tmp_path / "pod.json").write_text(json.dumps(pod))
        return subprocess.call(["kubernetes-validate", "--strict", tmp_path / "pod.json"]) == 0

    assert fits(PODS[name]) and not fits(PODS[name] | {"volums": []})
    assert CLUSTER["rayVersion"] == ray.__version__
