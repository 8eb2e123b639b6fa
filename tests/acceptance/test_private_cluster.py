"""A run that starts a cluster of its own, in an environment that was set up for other things."""

import json

import pytest

pytestmark = pytest.mark.slow


def test_a_long_tmpdir_and_a_job_servers_address_do_no_harm_and_ray_leaves_nothing(
    write_job, command, tmp_path
):
    (scratch := tmp_path / ("long" * 20)).mkdir()
    job = write_job(tmp_path, train={"max_steps": 2})
    done = command("run", job, "--json", TMPDIR=str(scratch), RAY_ADDRESS="http://127.0.0.1:1").finish()
    assert json.loads(done.stdout)["status"] == "finished"
    assert list(scratch.glob("ray*")) == []
