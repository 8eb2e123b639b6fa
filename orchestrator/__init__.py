"""LoRA Orchestrator: a job spec and a data file in, the best adapter out.

The names in `__all__`, the command line and the spec are public; everything else may change.
Importing this loads no torch, Ray or MLflow.
"""

from orchestrator.driver.maintenance import cancel
from orchestrator.driver.session import Session, run, run_all, session
from orchestrator.hub.pushing import push
from orchestrator.inference import benchmark, evaluate, export, open_model
from orchestrator.inference.batch_answers import generate_file
from orchestrator.inference.comparison import compare_runs
from orchestrator.inference.reports.answers import Answers
from orchestrator.inference.reports.benchmark import Benchmark
from orchestrator.inference.reports.comparison import Comparison
from orchestrator.inference.reports.evaluation import Evaluation
from orchestrator.inference.reports.export import Export
from orchestrator.jobs.client import Job, open_job, submit
from orchestrator.preflight import Check, check
from orchestrator.preflight.importing import ImportedSpec, import_spec
from orchestrator.reporting.frames import compare
from orchestrator.results import Run, open_run
from orchestrator.run_folder.result import Trial
from orchestrator.serving import Server, serve
from orchestrator.specs import load_spec
from orchestrator.tokenizer import train_tokenizer
from orchestrator.tokenizer.report import TrainedTokenizer
from orchestrator.webui import Page, ui
from workers.errors import InputError, OrchestratorError, RunError
from workers.spec import Spec

__all__ = [
    "Answers",
    "Benchmark",
    "Check",
    "Comparison",
    "Evaluation",
    "Export",
    "ImportedSpec",
    "InputError",
    "Job",
    "OrchestratorError",
    "Page",
    "Run",
    "RunError",
    "Server",
    "Session",
    "Spec",
    "TrainedTokenizer",
    "Trial",
    "benchmark",
    "cancel",
    "check",
    "compare",
    "compare_runs",
    "evaluate",
    "export",
    "generate_file",
    "import_spec",
    "load_spec",
    "open_job",
    "open_model",
    "open_run",
    "push",
    "run",
    "run_all",
    "serve",
    "session",
    "submit",
    "train_tokenizer",
    "ui",
]
