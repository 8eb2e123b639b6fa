"""The command line."""

import typer

from orchestrator.cli import clean, compare, evaluate, export, generate, preflight, runs, serve, train
from orchestrator.cli.utf8 import use_utf8
from orchestrator.process import unbreakable_output

_HELP = "Turns a job spec and a data file into the best fine-tuned adapter."
app = typer.Typer(help=_HELP, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command("init")(preflight.init_command)
app.command("preview")(preflight.preview_command)
app.command("check")(preflight.check_command)
app.command("run")(unbreakable_output()(train.run_command))
app.command("status")(runs.status_command)
app.command("cancel")(runs.cancel_command)
app.command("clean")(clean.clean_command)
app.command("report")(runs.report_command)
app.command("dashboard")(runs.dashboard_command)
app.command("eval")(evaluate.eval_command)
app.command("compare")(compare.compare_command)
app.command("generate")(generate.generate_command)
app.command("serve")(serve.serve_command)
app.command("benchmark")(evaluate.benchmark_command)
app.command("export")(export.export_command)
app.command("push")(export.push_command)
app.command("tokenizer")(train.tokenizer_command)
app.command("ui")(runs.ui_command)
app.command("schema")(preflight.schema_command)
app.command("doctor")(preflight.doctor_command)


def main() -> None:
    use_utf8()
    app(prog_name="orchestrator")
