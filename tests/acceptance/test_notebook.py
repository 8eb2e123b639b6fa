"""The example notebook in a real kernel, on a tiny model and a cluster of its own."""

import os
import shutil
import signal
from pathlib import Path

import nbformat
from nbclient import NotebookClient

import orchestrator as orc
from tests.support.commands import meanwhile

ROOT = Path(__file__).parents[2]
ON_OTHER_DATA = "import ray; session.run(spec | {'name': 'other'}, data=ray.data.from_pandas(frame[:20]))"
ENDLESS = "session.run(spec | {'name': 'endless', 'train': endless}, data=frame)"
WORKERS = """
import psutil
def workers():
    return [p.pid for p in psutil.Process().children(True) if 'RayTrainWorker' in ''.join(p.cmdline()[:1])]
warm, endless = workers(), {'max_steps': 10**6, 'checkpoint_every': 5}
"""


def shown(cell, kind):
    return "".join(output.get("data", {}).get(kind, "") for output in cell.outputs)


def test_the_example_runs_on_warm_workers_and_survives_an_interrupted_cell(tiny, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (here := tmp_path / "examples").mkdir()
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples/sweep.ipynb", as_version=4)
    setup, plain, swept, plot, compared, answer = (c for c in notebook.cells if c.cell_type == "code")
    setup.source = setup.source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())
    endless = nbformat.v4.new_code_cell(ENDLESS, metadata={"tags": ["raises-exception"]})
    notebook.cells = [
        *(setup, plain, nbformat.v4.new_code_cell(WORKERS), endless, swept, plot, compared),
        *map(nbformat.v4.new_code_cell, [ON_OTHER_DATA, "assert workers() == warm != []"]),
        *(answer, nbformat.v4.new_code_cell("import ray; assert not ray.is_initialized()")),
    ]
    client = NotebookClient(notebook, resources={"metadata": {"path": str(here)}})
    # As Jupyter does it: to the kernel's whole process group.
    with meanwhile(
        (here / "runs/endless/trials").exists, lambda: os.killpg(client.km.provisioner.pgid, signal.SIGINT)
    ):
        client.execute()

    assert endless.outputs[-1].ename == "KeyboardInterrupt"
    assert orc.open_run(here / "runs/endless").status == "interrupted"
    assert "Read 48 rows" in shown(plain, "text/html")  # what stays of the live progress
    assert "finished, best" in shown(swept, "text/html") and shown(plot, "image/png")
    assert "reminders-swept" in shown(compared, "text/html") and shown(answer, "text/plain")
    assert orc.open_run(here / "runs/other").data.rows_read == 20
    assert not [out.text for cell in (plain, swept) for out in cell.outputs if out.output_type == "stream"]


def test_tunes_objects_and_a_metric_from_a_cell_run_a_sweep_that_a_new_kernel_extends(
    tiny, tmp_path, monkeypatch
):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (here := tmp_path / "examples").mkdir()
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def execute(*changes):
        text = (ROOT / "examples/tune.ipynb").read_text()
        for old, new in [("HuggingFaceTB/SmolLM2-135M-Instruct", tiny()), *changes]:
            assert old in text
            text = text.replace(old, new)
        notebook = nbformat.reads(text, as_version=4)
        NotebookClient(notebook, resources={"metadata": {"path": str(here)}}).execute()
        assert not [
            out.text for out in notebook.cells[-2].outputs if "Failed to fetch" in out.get("text", "")
        ]
        return " ".join(shown(notebook.cells[-2], "text/html").split())  # whose lines are wrapped

    printed, run = execute(), orc.open_run(here / "runs/reminders-tuned")
    assert len(run.trials) == 5 and run.trials[0].params == {"train.lr": 1e-3, "lora.r": 32}
    assert {trial.status for trial in run.trials} == {"finished", "stopped"}
    assert run.best.metrics["similarity"] == max(trial.metrics["similarity"] for trial in run.trials) > 0
    assert all(f"{trial.id}: lr {trial.params['train.lr']:.2g} gave" in printed for trial in run.trials)

    printed = execute(('trials\\": 5', 'trials\\": 6'))
    assert len(orc.open_run(run.path).trials) == 6 and "t006: lr" in printed and "t005: lr" not in printed

    printed = execute((".ratio()", ".quick_ratio()"), ('trials\\": 5', 'trials\\": 1'))
    assert "the contents of eval.metrics changed" in printed
    assert len(orc.open_run(f"{run.path}-2").trials) == 1
