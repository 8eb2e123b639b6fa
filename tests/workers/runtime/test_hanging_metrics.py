"""A user's function that never returns costs no step, and can be left."""

import pytest

from tests.support import local
from tests.support.local import Listener, identical, make_job, tensors, weights_folder, without_times
from workers.contract.checkpoint import Checkpoints
from workers.contract.protocol import Abandoned
from workers.runtime.worker import Worker

JUDGE = """
import pathlib, sqlite3, time

database, calls = sqlite3.connect(":memory:"), []  # which only the thread that made it may use

def judge(prompts, completions):
    calls.append(database.execute("select 1").fetchone())
    while len(calls) == 2 and pathlib.Path(__file__).with_name("gate").exists():
        pathlib.Path(__file__).with_name("stuck").touch()
        time.sleep(0.01)
    return [float(len(text) + index % 3) for index, text in enumerate(completions)]
"""


class Cancelling(Listener):
    """Asks for a stop once the function is stuck."""

    def __init__(self, folder):
        super().__init__()
        self.stuck, self.waits = folder / "stuck", []

    def waiting_for(self, what):
        self.waits.append(what)
        return "stop" if self.stuck.exists() else "continue"


@pytest.mark.parametrize(("key", "saved"), [("eval.metrics", 4), ("objective.rewards", 1)])
def test_a_stop_leaves_the_function_and_the_trial_resumes_bit_for_bit(
    key, saved, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr("workers.runtime.metric_thread.POLL_SECONDS", 0.05)
    (tmp_path / "judge.py").write_text(JUDGE)
    settings = {key: [{"name": "judge", "function": f"{tmp_path}/judge.py:judge"}], "train.eval_every": 2}
    settings |= {"eval.generation.max_new_tokens": 2}
    if key == "objective.rewards":
        settings |= {"task": "grpo", "objective.num_generations": 2, "objective.generation.max_new_tokens": 2}
    unbroken, job = (make_job(tiny(), tmp_path / name, settings) for name in ("unbroken", "stuck"))
    expected = local.train(unbroken)

    (tmp_path / "gate").touch()
    try:
        with pytest.raises(Abandoned):
            local.train(job, Worker(job, cancelling := Cancelling(tmp_path)))
    finally:
        (tmp_path / "gate").unlink()
    assert cancelling.waits[-2:] == [f"judge ({key})", None]
    assert Checkpoints(job.trials / "t").steps()[-1] == saved

    history = local.train(job, Worker(job, listener := Listener()))
    assert listener.steps == list(range(saved + 1, 5))
    assert without_times(history) == without_times(expected)
    assert identical(tensors(weights_folder(job)), tensors(weights_folder(unbroken)))
    assert local.scored_rows(job) == local.scored_rows(unbroken)
