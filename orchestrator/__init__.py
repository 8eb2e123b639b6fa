"""LoRA Orchestrator: a job spec and a data file in, the best adapter out.

The names in `__all__`, the command line and the spec are public; everything else may change.
Importing this loads no torch, Ray or MLflow.
"""

from orchestrator.checking import Check, check
from orchestrator.driver import Session, run, run_all, session
from orchestrator.jobs.client import Job, open_job, submit
from orchestrator.page import Page, ui
from orchestrator.results import Run, Trial
from orchestrator.runs import open_run
from orchestrator.specs import load_spec
from orchestrator.tokenizing import train_tokenizer
from orchestrator.tokenizing.report import TrainedTokenizer
from orchestrator.upkeep import cancel
from orchestrator.using import benchmark, evaluate, export, open_model, push
from orchestrator.using.reports import Benchmark, Evaluation, Export
from orchestrator.views.frames import compare
from workers.errors import InputError, OrchestratorError, RunError
from workers.spec import Spec

__all__ = [
    "Benchmark",
    "Check",
    "Evaluation",
    "Export",
    "InputError",
    "Job",
    "OrchestratorError",
    "Page",
    "Run",
    "RunError",
    "Session",
    "Spec",
    "TrainedTokenizer",
    "Trial",
    "benchmark",
    "cancel",
    "check",
    "compare",
    "evaluate",
    "export",
    "load_spec",
    "open_job",
    "open_model",
    "open_run",
    "push",
    "run",
    "run_all",
    "session",
    "submit",
    "train_tokenizer",
    "ui",
]
