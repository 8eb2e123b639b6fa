"""The commands that show, stop and serve runs."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import orchestrator
from orchestrator import text
from orchestrator.cli import mlflow_ui
from orchestrator.cli.common import Json, RunFolder, exit_codes, quiet_hub
from orchestrator.driver.maintenance import caught_up
from orchestrator.process import terminating_like_ctrl_c
from orchestrator.reporting.console import print_run, print_runs
from orchestrator.run_folder.folder import folder_at, is_run, run_folders
from orchestrator.specs import default_output
from orchestrator.text import printable
from workers.secrets import redact


def status_command(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Runs, or their folder.")] = None,
    as_json: Json = False,
) -> None:
    """List the runs in the output folder, or show the leaderboards of the ones named."""
    with exit_codes():
        named, listed = [], []
        for path in runs or [default_output()]:
            inside = [] if is_run(folder_at(path)) else run_folders(folder_at(path))
            listed += [caught_up(folder.path) for folder in inside]
            if runs and not inside:
                named.append(caught_up(path))
    if as_json:
        print(json.dumps([run.to_dict() for run in named + listed], indent=2))
        return
    console = text.console(sys.stdout)
    for run in named:
        print_run(console, run)
    if listed or len(named) > 1:
        console.line(1 if named else 0)
        print_runs(console, named + listed)
    elif not named:
        print(f"No runs in {default_output()} yet. Start one with: orchestrator run SPEC")


def cancel_command(run: RunFolder) -> None:
    """Stop a run that another process is running. It checkpoints first, and can be resumed."""
    with exit_codes():
        print(printable(f"{run} has stopped." if orchestrator.cancel(run) else f"{run} is not running."))


def report_command(
    run: RunFolder,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, RUN/report.html.")] = None,
) -> None:
    """Write one HTML file with a run's leaderboard, curves, data and sample answers."""
    with exit_codes():
        print(orchestrator.open_run(run).report(output))


def dashboard_command(
    folder: Annotated[str | None, Argument(metavar="[RUN]", help="A run, or a folder of runs.")] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow's page for these runs, to this machine only."""
    with exit_codes("Stopped."), terminating_like_ctrl_c():
        store = mlflow_ui.find_store(folder)
        if store.startswith(("http://", "https://", "databricks")):
            print(f"These runs are tracked at {redact(store)}")
            return
        with mlflow_ui.serving(store, port) as server:
            print(f"MLflow is at {mlflow_ui.first_page(folder, port)} (Ctrl-C stops it)", flush=True)
            raise orchestrator.RunError(f"MLflow's server stopped with status {server.wait()}.")


def ui_command(
    output: Annotated[Path | None, Option(help="The folder of runs.", show_default="runs")] = None,
    folder: Annotated[
        list[Path] | None, Option(help="Where visitors may name files. Repeatable.", show_default="this one")
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs ORCHESTRATOR_LOGIN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 7860,
) -> None:
    """Serve a web page that trains, compares and downloads adapters."""
    with exit_codes("Stopped. Any run that was started goes on."):
        quiet_hub()
        with orchestrator.ui(output=output, folders=folder, host=host, port=port) as page:
            print(f"The page is at {page.url} (Ctrl-C stops it)", flush=True)
            page.wait()
