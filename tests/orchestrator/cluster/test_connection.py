import os
import socket
from pathlib import Path

import pytest
import ray
from ray._private.utils import check_version_info

import orchestrator as orc
from orchestrator.cluster import connection
from orchestrator.cluster.connection import usable_cpus

CORES = len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, CORES),
        ({"cpu.max": "max 100000"}, CORES),
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "999900000 100000"}, CORES),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, CORES),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
    ids=str,
)
def test_a_private_cluster_has_the_cores_that_its_container_allows(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    assert usable_cpus(tmp_path) == expected


@pytest.mark.parametrize("variable", ["TMPDIR", "RAY_TMPDIR"])
def test_rays_folder_is_short_enough_for_sockets_and_only_our_own_is_removed(tmp_path, monkeypatch, variable):
    (other := tmp_path / ("long" * 20) / "ray/session_latest").mkdir(parents=True)
    monkeypatch.setenv(variable, str(scratch := other.parents[1]))
    monkeypatch.setattr("tempfile.tempdir", None)
    with connection.ray_temp_dir() as folder, socket.socket(socket.AF_UNIX) as listener:
        (sockets := Path(folder, "session_2030-01-01_00-00-00_000000_4194304/sockets")).mkdir(parents=True)
        listener.bind(str(sockets / "plasma_store"))
        assert sockets.resolve().is_relative_to(scratch)
    assert not os.path.lexists(folder) and sorted(scratch.rglob("*")) == [other.parent, other]


@pytest.mark.parametrize(("address", "joined"), [(None, "local"), ("auto", "auto")])
def test_a_job_servers_url_in_ray_address_is_left_to_ray_job(monkeypatch, address, joined):
    seen = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(connection, "_connect", lambda _, to: seen.extend([to, os.environ["RAY_ADDRESS"]]))
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with connection.connect(address):
        assert seen == [joined, ""]
    assert os.environ["RAY_ADDRESS"] == "http://127.0.0.1:8265"


def test_joining_another_version_of_ray_is_refused_in_a_sentence(monkeypatch):
    theirs = {"ray_version": "2.9.3", "python_version": "3.10.1"}
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(connection, "_connection", lambda address: check_version_info(theirs, address))
    refusal = rf"runs Ray 2\.9\.3 on Python 3\.10\.1, and this process Ray {ray.__version__} "
    with pytest.raises(orc.InputError, match=refusal), connection.connect("127.0.0.1:1"):
        pass
