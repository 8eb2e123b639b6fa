"""The command that trains."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.common import Json, exit_codes
from orchestrator.driver.outcomes import exit_code, print_endings
from orchestrator.filenames import IDENTITY
from orchestrator.jobs.client import follow, submit_all
from orchestrator.specs import list_specs, parse_overrides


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
    with exit_codes(farewell):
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
