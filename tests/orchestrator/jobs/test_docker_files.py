"""What the files in docker/ promise, as far as reading them shows. tests/docker has the tools' checks."""

from pathlib import Path

from orchestrator.jobs import kuberay
from orchestrator.specs.yaml_file import yaml

DOCKER = Path(__file__).parents[3] / "docker"


def test_compose_builds_its_image_once_and_never_pulls_it():
    services = yaml().load((DOCKER / "compose.yaml").read_text())["services"].values()
    (built,) = [service["image"] for service in services if "build" in service]
    assert [service["pull_policy"] for service in services if service["image"] == built] == ["never"] * 3


def test_the_ray_job_has_a_submitter_like_its_head_and_an_entry_point_that_can_stay_ended():
    job = yaml().load((DOCKER / "rayjob.yaml").read_text())["spec"]
    submitter, head = job["submitterPodTemplate"], job["rayClusterSpec"]["headGroupSpec"]["template"]
    assert submitter["spec"]["securityContext"] == head["spec"]["securityContext"]
    assert submitter["spec"]["containers"][0]["image"] == head["spec"]["containers"][0]["image"]
    assert f"python -m {kuberay.__name__} " in job["entrypoint"]
