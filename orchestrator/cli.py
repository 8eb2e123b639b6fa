"""The command line."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

import orchestrator
from orchestrator import dashboard as mlflow_page
from orchestrator.jobs.client import follow, submit_all
from orchestrator.names import IDENTITY
from orchestrator.plan import counted
from orchestrator.preview import ShownExample, preview
from orchestrator.runs import folder_at, is_run, run_folders
from orchestrator.specs import default_output, list_specs, parse_overrides
from orchestrator.terminal import summary, text
from orchestrator.terminal.endings import INTERRUPTED, exit_code, print_endings
from orchestrator.upkeep import caught_up
from workers.data.encode import Dropped
from workers.data.sources import find_sources
from workers.secrets import hidden

app = typer.Typer(
    help="Turns a job spec and a data file into the best fine-tuned adapter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file.", show_default=False)]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="Its folder or name.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.", show_default=False),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@contextmanager
def _exit_codes(interrupted: str = "Interrupted.") -> Iterator[None]:
    try:
        yield
    except orchestrator.OrchestratorError as error:
        print(text.printable(str(error)), file=sys.stderr)
        raise typer.Exit(exit_code([error])) from None
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None


@app.command("run")
def run_command(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SPEC... [KEY=VALUE]...",
            help="Spec files or folders of them, then overrides for all, such as train.lr=1e-4.",
            show_default=False,
        ),
    ],
    address: Annotated[str | None, typer.Option(help="Join the Ray cluster at host:port, or auto.")] = None,
    submit: Annotated[
        str | None, typer.Option(metavar="URL", help="Send it to Ray Jobs at this URL, and follow its log.")
    ] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="With --submit, print the job's id and leave.")
    ] = False,
    runtime_env: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --submit, Ray's runtime environment, in YAML or JSON."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Train, or sweep if the spec has `sweep`. Several specs share one cluster. The same command resumes."""
    farewell = (
        "Stopped following. A submitted job goes on."
        if submit
        else "Interrupted. Run the same command to resume."
    )
    with _exit_codes(farewell):
        if submit and address:
            raise orchestrator.InputError("--submit and --address both name a cluster. Keep one.")
        if not submit and (no_wait or runtime_env):
            raise orchestrator.InputError(
                "--no-wait and --runtime-env are for a submitted job. Add --submit URL."
            )
        paths = [Path(word) for word in arguments if "=" not in word or os.path.lexists(word)]
        if not paths:
            raise orchestrator.InputError(
                "There is no spec among the arguments. Name a YAML or JSON file first."
            )
        overrides = parse_overrides([word for word in arguments if Path(word) not in paths])
        specs = [orchestrator.load_spec(path, overrides) for path in list_specs(paths)]
        several = len(paths) > 1 or (paths[0].is_dir() and not (paths[0] / IDENTITY).exists())
        if submit:
            job = _submit(specs, submit, runtime_env, not no_wait)
            if no_wait:
                print(json.dumps({"id": job.id, "url": job.url}) if as_json else job.id)
                return
            endings = follow(job, len(specs), sys.stderr)
        elif several:
            endings = orchestrator.run_all(specs, address=address)
        else:
            endings = [orchestrator.run(specs[0], address=address)]
    print_endings([spec.name for spec in specs], endings, several, as_json)
    raise typer.Exit(exit_code(endings))


def _submit(
    specs: list[orchestrator.Spec], url: str, runtime_env: Path | None, wait: bool
) -> orchestrator.Job:
    job = submit_all(specs, url, runtime_env)
    print(
        f"Submitted {job.id}. Ctrl-C leaves it running." if wait else f"Submitted {job.id}.", file=sys.stderr
    )
    for action, verb in (("Follow", "logs -f"), ("Stop", "stop")):
        print(f"{action} it with: ray job {verb} --address {job.url} {job.id}", file=sys.stderr)
    return job


@app.command("preview")
def preview_command(
    spec: SpecFile,
    overrides: Overrides = None,
    rows: Annotated[str, typer.Option(metavar="N|all", help="How many examples to show.")] = "3",
    as_json: Json = False,
) -> None:
    """Show examples with the trained tokens marked. Starts no Ray and loads no weights."""
    with _exit_codes():
        if rows != "all" and not (rows.isdecimal() and int(rows) > 0):
            raise orchestrator.InputError(f'--rows is "{rows}". Give a number above 0, or all.')
        resolved = orchestrator.load_spec(spec, parse_overrides(overrides or []))
        sources = find_sources(resolved.data)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        for item in preview(resolved, sources, None if rows == "all" else int(rows)):
            if isinstance(item, Dropped):
                print(text.printable(f"Dropped ({item.reason}): {item.detail}."), file=sys.stderr)
            elif as_json:
                print(json.dumps({"row": item.row, "sequences": [one.to_dict() for one in item.sequences]}))
            else:
                _print_example(item)
        for line in summary.unused_column_lines(sources):
            print(text.printable(line), file=sys.stderr)


def _print_example(example: ShownExample) -> None:
    console = text.console(sys.stdout)
    coloured = console.color_system is not None and not console.no_color
    for number, sequence in enumerate(example.sequences, 1):
        part = f", sequence {number} of {len(example.sequences)}" * (len(example.sequences) > 1)
        trained = f"{sum(map(bool, sequence.weights)):,} trained ({'in green' if coloured else 'inside ⟦ ⟧'})"
        size = f"{counted(len(sequence.input_ids), 'token')}{', truncated' * example.truncated}"
        console.print(f"Row {example.row}{part}: {size}, {trained}", style="bold")
        body = Text()
        for piece, is_trained in sequence.spans:
            marked = f"⟦{piece}⟧" if is_trained and not coloured else piece
            body.append(text.printable(marked), "bold green" if is_trained else "dim")
        console.print(body, "", sep="\n", soft_wrap=True)


@app.command("status")
def status_command(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Runs, or a folder of runs.", show_default=False),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the runs in the output folder, or show the leaderboards of the ones named."""
    with _exit_codes():
        named, listed = [], []
        for path in runs or [default_output()]:
            inside = [] if is_run(folder_at(path)) else run_folders(folder_at(path))
            listed += [caught_up(folder.path) for folder in inside]
            named += [caught_up(path)] if runs and not inside else []
    if as_json:
        print(json.dumps([run.to_dict() for run in named + listed], indent=2))
        return
    console = text.console(sys.stdout)
    for run in named:
        summary.print_run(console, run)
    if listed or len(named) > 1:
        console.line(bool(named))
        summary.print_runs(console, named + listed)
    elif not named:
        console.print(
            f"No runs in {default_output()} yet. Start one with: orchestrator run SPEC", soft_wrap=True
        )


@app.command("cancel")
def cancel_command(run: RunFolder) -> None:
    """Stop a run that another process is running. It checkpoints first, and can be resumed."""
    with _exit_codes():
        print(text.printable(f"{run} has stopped." if orchestrator.cancel(run) else f"{run} is not running."))


@app.command("report")
def report_command(
    run: RunFolder,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, report.html in the run folder.")
    ] = None,
) -> None:
    """Write one HTML file with a run's leaderboard, curves, data and sample answers."""
    with _exit_codes():
        print(orchestrator.open_run(run).report(output))


@app.command("dashboard")
def dashboard_command(
    folder: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run, or a folder of runs.", show_default=False)
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow's page for these runs, to this machine only."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with _exit_codes("Stopped."):
        store = mlflow_page.find_store(folder)
        if store.startswith(("http://", "https://")):
            print(f"These runs are tracked at {hidden(store)}")
            return
        with mlflow_page.serving(store, port) as server:
            print(f"MLflow is at http://{mlflow_page.HOST}:{port} (Ctrl-C stops it)", flush=True)
            raise orchestrator.RunError(f"MLflow's server stopped with status {server.wait()}.")


def main() -> None:
    app(prog_name="orchestrator")
