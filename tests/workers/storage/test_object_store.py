"""Data, checkpoints and locks in a real S3 server, without Ray."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orchestrator as orc
from orchestrator.cluster.node_checks import worker_env_for
from orchestrator.run_folder import s3_lease
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.lock import ask_to_stop, is_locked, lock_run, try_lock
from tests.support import local
from tests.support.commands import eventually
from tests.support.processes import free_port
from workers.contract.checkpoint import WEIGHTS, Checkpoints
from workers.contract.protocol import Segment
from workers.data.readers import read
from workers.data.sources.files import find_files
from workers.errors import StoreError
from workers.runtime.worker import Worker
from workers.storage import Folder, file_digest

pytestmark = pytest.mark.slow


@pytest.fixture
def outage(monkeypatch):
    def begin():
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    return begin


def last_weights(job):
    checkpoints = Checkpoints(job.trials / "t")
    with (checkpoints.at(checkpoints.steps()[-1]) / WEIGHTS).fetched() as folder:
        return local.tensors(folder)


def test_a_broken_link_among_data_files_is_not_passed_over(tmp_path):
    (tmp_path / "a.csv").symlink_to("gone.csv")
    (tmp_path / "b.csv").write_text("text\none\n")
    with pytest.raises(orc.InputError, match=r"a\.csv cannot be read"):
        list(read(find_files("data.train", str(tmp_path))[0]))


def test_files_are_found_and_read_as_on_a_disk(bucket, tmp_path):
    table = io.BytesIO()
    pq.write_table(pa.table({"text": ["one", "two"]}), table)
    files = {
        "d/a.csv": '\ufefftext\n"é\nè"\n'.encode() + b"more\n" * 300_000,
        "d/b c+.jsonl": b'{"text": "x"}\n',
        "d/.hidden.csv": b"text\n",
        "d/deep/er/c.parquet": table.getvalue(),
        "d/deep/d.json": b'[{"text": 1.10}]',
    }
    roots = (bucket, str(tmp_path))
    for root in roots:
        for name, content in files.items():
            folder, _, leaf = name.rpartition("/")
            (Folder(root) / folder).write(leaf, content)
    for pattern in ("d", "d/a.csv", "d/*.csv", "d/**/*.[jp]*", "*/deep/*/c.parquet"):
        remote, here = (find_files("data.train", f"{root}/{pattern}") for root in roots)
        assert [file.removeprefix(bucket) for file in remote] == [f.removeprefix(roots[1]) for f in here]
    for name in files:
        assert list(read(f"{bucket}/{name}")) == list(read(f"{tmp_path}/{name}"))
        assert file_digest(f"{bucket}/{name}") == file_digest(tmp_path / name)
    with pytest.raises(orc.InputError, match=r"does not exist\. Did you mean a\.csv\?"):
        find_files("data.train", f"{bucket}/d/aa.csv")


@pytest.mark.parametrize("settings", [{"lora.dropout": 0.2}, {"lora": None}], ids=str)
def test_a_trial_resumes_past_a_checkpoint_that_was_half_uploaded(tiny, bucket, tmp_path, settings):
    unbroken, job = (local.make_job(tiny(), folder, settings) for folder in (tmp_path, bucket))
    history, listener = local.train(unbroken), local.Listener()
    Worker(job, listener).do(Segment("t", {}, 2))
    Checkpoints(job.trials / "t").at(3).write("history.json", b"[]")
    assert local.without_times(local.train(job, Worker(job, listener))) == local.without_times(history)
    assert any("step 3 cannot be used" in note for note in listener.notes)
    assert local.identical(last_weights(job), last_weights(unbroken))


def test_a_job_starts_from_an_adapter_in_a_bucket(tiny, bucket, tmp_path):
    first = local.make_job(tiny(), bucket)
    loss = local.train(first)[-1]["eval_loss"]
    checkpoints = Checkpoints(first.trials / "t")
    adapter = (checkpoints.at(checkpoints.steps()[-1]) / WEIGHTS).path
    spec = orc.load_spec({"model": {"adapter": adapter}, "data": {"train": "a.csv"}})
    assert (spec.model.name, spec.lora.r) == (tiny(), 3)
    second = local.make_job(tiny(), tmp_path, {"model.adapter": adapter, "train.lr": 1e-12})
    assert local.train(second)[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_an_outage_is_not_taken_for_a_damaged_checkpoint(tiny, bucket, outage, monkeypatch):
    job = local.make_job(tiny(), bucket)
    steps, checkpoints = len(local.train(job)), Checkpoints(job.trials / "t")
    listed = checkpoints.steps()
    monkeypatch.setattr(checkpoints, "steps", lambda: listed)  # the outage begins after the listing
    outage()
    with pytest.raises(StoreError, match=r"manifest\.json cannot be reached .* AWS_ENDPOINT_URL"):
        checkpoints.newest(steps, pytest.fail)


def test_a_missing_bucket_is_named_before_ray_starts(bucket, write_job, tmp_path):
    with pytest.raises(orc.RunError, match=r"s3://no-such-bucket/.* cannot be reached .* Check the bucket"):
        orc.run(orc.load_spec(write_job(tmp_path), {"output": "s3://no-such-bucket/runs"}))


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(s3_lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(s3_lease, "EXPIRY_SECONDS", 4)


def test_a_live_driver_keeps_a_second_out_and_can_be_asked_to_stop(bucket, short_leases):
    folder = Folder(bucket) / "run"
    asking = threading.Thread(target=ask_to_stop, args=[folder])
    with lock_run(s3_lease.fenced(folder)):
        with (
            pytest.raises(orc.RunError, match="being run by another process"),
            lock_run(s3_lease.fenced(folder)),
        ):
            pass
        assert is_locked(folder)
        asking.start()
        assert eventually(lambda: folder.has(".cancel"))
    asking.join()
    with lock_run(s3_lease.fenced(folder)):
        assert not folder.has(".cancel")


def test_a_driver_waits_for_a_visitor(bucket, short_leases):
    folder, waiting = Folder(bucket) / "run", threading.Event()

    def drive():
        with lock_run(s3_lease.fenced(folder), waiting.set):
            return True

    with ThreadPoolExecutor(1) as threads:
        with try_lock(s3_lease.fenced(folder, visitor=True)) as vacant:
            driven = threads.submit(drive)
            assert vacant and waiting.wait(120)
            time.sleep(2)  # long enough to be seen renewing
        assert driven.result()


def test_a_silent_driver_is_replaced_and_its_workers_change_nothing(tiny, bucket, short_leases):
    old, new = (s3_lease.fenced(Folder(bucket) / "run") for _ in range(2))
    job = local.make_job(tiny(), bucket)
    stale = Worker(replace(job, trials=old / "trials"), local.Listener())
    stale.do(Segment("t", {}, 1))
    Folder(old.fence).parent.write(Folder(old.fence).name.removesuffix(".revoked"), b"")  # never renewed
    with lock_run(new):
        local.train(replace(job, trials=new / "trials"))
        steps = Checkpoints(new / "trials/t").steps()
        for change in (
            lambda: stale.do(Segment("other", {}, 1)),
            lambda: Checkpoints(old / "trials/t").prune(1, keep=1),
            lambda: Journal(old).record_baseline({}),
        ):
            with pytest.raises(StoreError, match="Another driver has taken this run over"):
                change()
    assert Checkpoints(new / "trials/t").steps() == steps and len(steps) > 1
    assert new.names() == [".leases", "trials"] and (new / "trials").names() == ["t"]


def test_an_empty_bucket_has_no_runs(bucket):
    with pytest.raises(orc.InputError, match="is not a run"):
        orc.open_run(bucket)


def test_workers_get_only_the_secrets_that_their_job_needs(tiny, bucket, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted-hub-token")
    here = orc.load_spec({"model": {"name": tiny()}, "data": {"train": "a.csv"}})
    assert worker_env_for(here).variables == {}
    far = worker_env_for(orc.load_spec(here, {"model.name": "org/model", "data.eval": [f"{bucket}/a.csv"]}))
    assert {"planted-hub-token", "planted-s3-secret"} <= set(far.variables.values())
    assert "planted" not in repr(far)
