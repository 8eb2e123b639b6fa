"""Jobs that would lose their results or leak a secret, and what KubeRay may retry."""

import json

import pytest
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator.cli import app
from orchestrator.jobs import kuberay
from orchestrator.jobs.outputs import check_output, check_registry
from orchestrator.jobs.runtime_env import load_runtime_env
from orchestrator.run_folder.lock import Cancelled
from workers.errors import StoreError

SPEC = {"model": {"name": "org/model"}, "data": {"train": "s3://bucket/a.csv"}}
BUCKET, SERVER = "s3://bucket/runs", "http://mlflow:5000"


@pytest.mark.parametrize("output", [None, "results", "../results", "~/results"])
def test_an_output_that_names_only_this_machines_folder_is_not_submitted(server, tmp_path, output):
    (file := tmp_path / "job.json").write_text(json.dumps(SPEC | {"output": output}))
    refused = CliRunner().invoke(app, ["run", str(file), "--submit", server.url])
    assert refused.exit_code == 2 and "lost with it. Name s3://bucket/prefix" in refused.stderr
    for spec in (file, SPEC | {"output": output}, SPEC | {"extends": str(file)}, orc.load_spec(SPEC)):
        with pytest.raises(orc.InputError, match="would stay on the head node"):
            orc.submit(spec, url=server.url)
    assert server.requests == []


@pytest.mark.parametrize("output", [BUCKET, "/mnt/shared/runs"])
def test_a_bucket_or_an_absolute_folder_is_taken_from_wherever_it_is_given(tmp_path, monkeypatch, output):
    (tmp_path / "base.json").write_text(json.dumps(SPEC | {"output": output}))
    (child := tmp_path / "child.json").write_text('{"extends": "base.json"}')
    check_output(child)
    check_output(orc.load_spec(child))
    check_output(SPEC | {"output": "runs"}, {"output": output})
    with pytest.raises(orc.InputError, match="output is runs"):
        check_output(child, {"output": "runs"})
    monkeypatch.setenv("ORCHESTRATOR_OUTPUT", output)
    check_output(SPEC)


@pytest.mark.parametrize(
    ("output", "uri", "variables", "is_lost"),
    [
        (BUCKET, None, {}, True),
        (BUCKET, "sqlite:////var/mlflow.db", {}, True),
        (BUCKET, None, {"MLFLOW_TRACKING_URI": "file:///var/mlruns"}, True),
        (BUCKET, SERVER, {"MLFLOW_REGISTRY_URI": "sqlite:///registry.db"}, True),
        (BUCKET, None, {"MLFLOW_REGISTRY_URI": SERVER}, True),
        ("/mnt/runs", "sqlite:////tmp/mlflow.db", {}, True),
        ("/mnt/runs", "sqlite:///mlflow.db", {}, True),
        ("/mnt/runs", "sqlite:////mnt/mlflow.db", {}, False),
        ("/mnt/runs", None, {}, False),
        (BUCKET, SERVER, {}, False),
        (BUCKET, "databricks", {"MLFLOW_REGISTRY_URI": "databricks-uc"}, False),
        (BUCKET, None, {"MLFLOW_TRACKING_URI": SERVER}, False),
    ],
    ids=str,
)
def test_a_registry_on_the_heads_disk_is_refused_here_and_there(monkeypatch, output, uri, variables, is_lost):
    def refuses(function, *arguments):
        try:
            function(*arguments)
        except orc.InputError as error:
            return "tracking.register would register the model on the head node's own disk" in str(error)
        return False

    spec = orc.load_spec(SPEC, {"output": output, "tracking.uri": uri, "tracking.register": "winner"})
    assert refuses(check_registry, spec, variables) == is_lost
    for name, value in (variables | {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}).items():
        monkeypatch.setenv(name, value)
    assert refuses(orc.load_spec, spec) == is_lost
    assert not refuses(orc.load_spec, spec, {"tracking.register": None})


def test_registering_on_the_heads_disk_is_refused_before_submitting(server):
    with pytest.raises(orc.InputError, match=r"tracking\.register .* Set tracking\.uri"):
        orc.submit(SPEC | {"output": BUCKET, "tracking": {"register": "winner"}}, url=server.url)
    assert server.requests == []


NAMES = "DATABRICKS_TOKEN OPENAI_API_KEY WANDB_API_KEY github_token PGPASSWORD AZURE_CLIENT_SECRET DB_PASS"


@pytest.mark.parametrize(
    "environment",
    [
        *({"env_vars": {name: "planted"}} for name in NAMES.split()),
        {"env_vars": {"AWS_SECRET_ACCESS_KEY": "/planted/by/chance"}},
        {"env_vars": {"API_KEY_JUDGE": "planted-8f3a9c2e71b4"}},
        {"container": {"image": "mine", "run_options": ["--env", "DATABRICKS_TOKEN=planted"]}},
        {"py_executable": "env OPENAI_API_KEY=planted python"},
        {"env_vars": {"JUDGE": "sk-planted" + "x" * 30}},
        {"env_vars": {"PIP_INDEX_URL": "https://me@corp.example:planted@host/simple"}},
        {"pip": ["git+https://planted@host/a.git@v1"]},
        {"uv": {"packages": ["a"], "uv_pip_install_options": ["--index-url=https://planted:@host/simple"]}},
        {"py_modules": ["https://host/a.zip?X-Amz-Signature=planted"]},
        {"conda": {"dependencies": ["pip"], "variables": {"HF_TOKEN": "planted"}}},
        {"pip": "requirements.txt"},
    ],
    ids=str,
)
def test_a_secret_anywhere_in_a_runtime_environment_is_refused(tmp_path, monkeypatch, environment):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "requirements.txt").write_text("numpy\na @ git+https://planted@host/a.git\n")
    with pytest.raises(orc.InputError, match="has a secret in") as refused:
        load_runtime_env(environment, [])
    assert "planted" not in str(refused.value)


def test_settings_that_only_look_like_secrets_pass():
    variables = {
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "MAX_NEW_TOKENS": "512",
        "SECRET_NAME": "team-store-2",
        "MLFLOW_TRACKING_AUTH": "kubernetes",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "AWS_WEB_IDENTITY_TOKEN_FILE": "/var/run/token",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp/key.json",
        "MLFLOW_TRACKING_URI": "postgresql://me@db/runs",
    }
    pip = ["git+ssh://git@host/a.git@v1", "git+https://host/a.git@v1", "git+https://${GH_TOKEN}@host/b.git"]
    pip.append("tiktoken==0.9")
    load_runtime_env({"conda": {"dependencies": ["tiktoken=0.9"]}}, [])
    loaded = load_runtime_env({"env_vars": variables, "pip": pip}, [])
    assert loaded["pip"] == pip and loaded["env_vars"].items() > variables.items()


@pytest.mark.parametrize(
    ("outcome", "status", "is_stopped"),
    [
        (Cancelled("cancelled"), 130, True),
        (orc.InputError("a bad row"), 2, True),
        (StoreError("down"), 1, False),
    ],
)
def test_kuberay_is_left_to_retry_only_what_a_retry_may_cure(
    tmp_path, monkeypatch, outcome, status, is_stopped
):
    stops = []
    monkeypatch.setattr(kuberay, "_stop_this_job", lambda: stops.append(True))
    monkeypatch.setattr(kuberay, "run_all", lambda specs: [outcome])
    (file := tmp_path / "job.json").write_text(json.dumps(SPEC | {"output": BUCKET}))
    assert (kuberay.main([str(file)]), bool(stops)) == (status, is_stopped)
    for wrong in ({"output": BUCKET, "trian": {}}, {}):
        stops.clear()
        file.write_text(json.dumps(SPEC | wrong))
        assert kuberay.main([str(file)]) == 2 and stops
