"""The command line."""

import typer

from orchestrator.cli import afterwards, beforehand, tokenizing, training, using

app = typer.Typer(
    help="Turns a job spec and a data file into the best fine-tuned adapter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command("init")(beforehand.init_command)
app.command("preview")(beforehand.preview_command)
app.command("check")(beforehand.check_command)
app.command("run")(training.run_command)
app.command("status")(afterwards.status_command)
app.command("cancel")(afterwards.cancel_command)
app.command("report")(afterwards.report_command)
app.command("dashboard")(afterwards.dashboard_command)
app.command("eval")(using.eval_command)
app.command("generate")(using.generate_command)
app.command("benchmark")(using.benchmark_command)
app.command("export")(using.export_command)
app.command("push")(using.push_command)
app.command("tokenizer")(tokenizing.tokenizer_command)
app.command("ui")(using.ui_command)
app.command("schema")(beforehand.schema_command)
app.command("doctor")(beforehand.doctor_command)


def main() -> None:
    app(prog_name="orchestrator")
