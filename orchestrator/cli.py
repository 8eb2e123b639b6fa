"""The command line."""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

import orchestrator
from orchestrator import dashboard as mlflow_page
from orchestrator.claims import Cancelled
from orchestrator.names import IDENTITY, RESULT
from orchestrator.plan import counted
from orchestrator.preview import ShownExample, preview
from orchestrator.request import Ending
from orchestrator.runs import run_folders
from orchestrator.specs import default_output, list_specs, parse_overrides
from orchestrator.terminal import summary, text
from orchestrator.upkeep import caught_up
from workers.data.encode import Dropped
from workers.data.sources import find_sources

app = typer.Typer(
    help="Turns a job spec and a data file into the best fine-tuned adapter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file.", show_default=False)]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="Its folder or name.", show_default=False)]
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
        raise typer.Exit(_exit_code([error])) from None
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(130) from None


def _exit_code(errors: list[orchestrator.OrchestratorError]) -> int:
    codes = {
        2 if isinstance(e, orchestrator.InputError) else 130 if isinstance(e, Cancelled) else 1
        for e in errors
    }
    return min(codes, default=0)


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
    as_json: Json = False,
) -> None:
    """Train, or sweep if the spec has `sweep`. Several specs share one cluster. The same command resumes."""
    with _exit_codes("Interrupted. Run the same command to resume."):
        paths = [Path(word) for word in arguments if "=" not in word or os.path.lexists(word)]
        if not paths:
            raise orchestrator.InputError(
                "There is no spec among the arguments. Name a YAML or JSON file first."
            )
        overrides = parse_overrides([word for word in arguments if Path(word) not in paths])
        specs = [orchestrator.load_spec(path, overrides) for path in list_specs(paths)]
        several = len(paths) > 1 or (paths[0].is_dir() and not (paths[0] / IDENTITY).exists())
        endings = (
            orchestrator.run_all(specs, address=address)
            if several
            else [orchestrator.run(specs[0], address=address)]
        )
    _print_endings([spec.name for spec in specs], endings, several, as_json)
    raise typer.Exit(_exit_code([e for e in endings if isinstance(e, orchestrator.OrchestratorError)]))


def _print_endings(names: list[str], endings: Sequence[Ending], several: bool, as_json: bool) -> None:
    runs = [ending for ending in endings if isinstance(ending, orchestrator.Run)]
    if as_json:
        results = [
            ending.to_dict()
            if isinstance(ending, orchestrator.Run)
            else {
                "name": name,
                "status": "interrupted" if isinstance(ending, Cancelled) else "failed",
                "error": str(ending),
            }
            for name, ending in zip(names, endings, strict=True)
        ]
        print(json.dumps(results if several else results[0], indent=2))
    else:
        console = text.console(sys.stdout)
        for run in runs:
            summary.print_run(console, run)
        if len(runs) > 1:
            console.line()
            summary.print_runs(console, runs)
    for name, ending in zip(names, endings, strict=True):
        if isinstance(ending, orchestrator.OrchestratorError):
            print(text.printable(f"\n{name}: {ending}"), file=sys.stderr)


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
        list[Path] | None,
        typer.Argument(metavar="[RUN]...", help="Runs, or a folder of runs.", show_default=False),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the runs in the output folder, or show the leaderboards of the ones named."""
    with _exit_codes():
        named, listed = [], []
        for path in runs or [Path(default_output())]:
            inside = [] if (path / RESULT).exists() else run_folders(path)
            listed += [caught_up(folder) for folder in inside]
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
        Path | None, typer.Argument(metavar="[RUN]", help="A run, or a folder of runs.", show_default=False)
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow's page for these runs, to this machine only."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with _exit_codes("Stopped."):
        store = mlflow_page.find_store(
            Path(default_output(), folder)
            if folder and not folder.exists()
            else folder or Path(default_output())
        )
        if store.startswith(("http://", "https://")):
            print(f"These runs are tracked at {store}")
            return
        with mlflow_page.serving(store, port) as server:
            print(f"MLflow is at http://{mlflow_page.HOST}:{port} (Ctrl-C stops it)", flush=True)
            raise orchestrator.RunError(f"MLflow's server stopped with status {server.wait()}.")


def main() -> None:
    app(prog_name="orchestrator")
