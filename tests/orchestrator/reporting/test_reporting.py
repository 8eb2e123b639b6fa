"""The leaderboard's verdict, the report and the tables, on a run with made-up losses."""

import ast
import io
import pickle
import shlex
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import orchestrator as orc
from orchestrator import text
from orchestrator.cli import app
from orchestrator.dataprep.cache import DataSummary
from orchestrator.driver.publish import summarize
from orchestrator.filenames import RESULT
from orchestrator.reporting.console import print_run
from orchestrator.reporting.formatting import scores_line
from orchestrator.reporting.model_card import render_card, training_facts
from orchestrator.run_folder.folder import read_spec, start_run
from orchestrator.run_folder.journal import Journal
from orchestrator.run_folder.result import Scores
from orchestrator.sweep.bootstrap import with_gaps
from workers.sections import Model
from workers.storage import Folder

HOSTILE = "</dd></svg><script>alert(1)</script><img src=x onerror=alert(1)> $\\bad$ {{ 7 * 7 }}"
NOISE = np.resize([0.5, -0.5], 50)
# rank, status, and each held-out row's loss
TRIALS = [(64, "finished", 1 + 0 * NOISE), (16, "finished", 1.01 + NOISE), (4, "finished", 2 + NOISE)]
TRIALS += [(2, "stopped", 1.02 + NOISE), (32, "finished", 1.005 - NOISE)]


def made_up(path, trials=TRIALS):
    folder = Folder(str(path))
    spec = orc.load_spec(
        {"model": {"name": "org/m"}, "data": {"train": "a.csv", "system": HOSTILE}, "sweep": {}}
    )
    start_run(folder, spec, None, {})
    journal = Journal(folder)
    journal.record_baseline({"eval_loss": 3.0})
    for rank, status, nll in trials:
        state = journal.record_suggestion({"lora.r": rank, "lora.targets": ["$\\b$<b>" + HOSTILE]})
        history = [{"step": 1, "loss": 2.0, "eval_loss": float(nll.mean())}]
        journal.record_report(replace(state, history=history, status=status, parameters=rank * 1000))
        (folder / "trials" / state.id).create()
        rows = pa.table({"prompt": [""] * len(nll), "nll": nll, "tokens": [1] * len(nll)})
        pq.write_table(rows, folder.file(f"trials/{state.id}/eval.parquet"))
    journal.record_report(replace(journal.record_suggestion({}), status="failed", error=HOSTILE))
    for trial in (None, "t001"):
        journal.record_samples(trial, [dict.fromkeys(("prompt", "reference", "answer"), HOSTILE)])
    result = summarize(folder, spec, DataSummary(61, 10, 50, {"empty": 1}, {}, 0, "abc"), journal)
    folder.write_json(RESULT, with_gaps(replace(result, status="finished")).to_dict())
    return orc.open_run(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return made_up(tmp_path_factory.mktemp("runs") / "<b>job")


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name.endswith(("href", "src"))}

    def handle_data(self, data):
        self.text += data


def test_the_smallest_finished_trial_that_is_tied_is_named(run):
    assert [trial.gap and trial.gap.tied for trial in run.trials] == [None, True, False, None, True, None]
    assert (run.best.id, run.smallest_tied.id) == ("t001", "t002")
    assert "Smallest tied adapter: t002, with 16,000 parameters against 64,000." in repr(run)


def test_without_a_tie_the_winner_is_the_smallest(tmp_path):
    run = made_up(tmp_path, [TRIALS[0], TRIALS[2]])
    assert run.smallest_tied == run.best and "Nothing smaller is tied with t001." in repr(run)


def test_a_deleted_trial_has_no_gap_and_the_others_keep_theirs(tmp_path):
    run = made_up(tmp_path)
    shutil.rmtree(tmp_path / "trials/t002")
    after = with_gaps(run)
    assert (after.trials[1].gap, after.trials[2:], after.smallest_tied.id) == (None, run.trials[2:], "t005")


def test_the_report_is_one_file_in_which_users_text_stays_text(run, tmp_path):
    written = CliRunner().invoke(app, ["report", run.path, "-o", str(tmp_path / "new/page.html")])
    assert written.stdout == f"{tmp_path}/new/page.html\n"
    page = ParsedHtml((tmp_path / "new/page.html").read_text())
    assert "svg" in page.tags and not page.tags & {"script", "img", "b", "link"}
    assert all(link.startswith("#") for link in page.links)
    assert page.text.count(HOSTILE) >= 5  # the error, and the four parts of the sample
    for words in ("<b>job", "Training loss", "eval loss by lora.r", "Read 61 rows", "Dropped as empty: 1"):
        assert words in page.text


@pytest.mark.parametrize(
    "words",
    [
        "<img src=x> &amp; <!-- a",
        "![a](b) [c]: d `e` ```python *f* _g_ __h__ ~~i~~ $j$ k_l \\",
        "a | b #",
        "- a: 'b' \"c\"\n---\n```\nlicense: mit",
    ],
)
def test_users_text_stays_text_in_the_cards_markdown_yaml_and_python(words):
    settings = {
        "chat": True,
        "system": words,
        "trust_remote_code": False,
        "max_new_tokens": 4,
        "stop_ids": [0],
    }
    base, tokenizer = Model(name=words, revision=words), {"chat_template_kwargs": {words: words}}
    card = render_card(words, base, False, {words: words}, True, settings, tokenizer)
    header, body = card.removeprefix("---\n").split("\n---\n", 1)
    assert yaml.safe_load(header) == {
        "base_model": words,
        "library_name": "peft",
        "pipeline_tag": "text-generation",
    }
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(body)
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text"}
    assert [child.content for child in inline].count(" ".join(words.split())) == 5
    (program,) = [token.content for token in tokens if token.type == "fence"]
    assert [getattr(node, "value", None) for node in ast.walk(ast.parse(program))].count(words) == 3


@pytest.mark.parametrize("name", ["my run; echo HI", "$(date)", "it's"])
def test_the_command_that_resumes_is_quoted_for_the_shell(run, tmp_path, name):
    print_run(
        text.console(printed := io.StringIO()), replace(run, path=str(tmp_path / name), status="interrupted")
    )
    command = printed.getvalue().partition("To resume: ")[2].strip()
    assert command == shlex.join(["orchestrator", "run", str(tmp_path / name / "spec.yaml")])


def test_a_starting_adapter_is_shown_beside_the_base(run):
    continued, spec = replace(run, start=Scores(7.0)), read_spec(Folder(run.path))
    assert [line.split() for line in repr(continued).splitlines() if line.startswith(("start", "base"))] == [
        ["start", "7.0000"],
        ["base", "3.0000"],
    ]
    assert "Held-out loss: base 3.0000, start 7.0000 → 1.0000" in ParsedHtml(continued._repr_html_()).text
    facts = training_facts(spec, continued, run.best)
    assert facts["Held-out loss"] == "3.0000 base, 7.0000 starting adapter, 1.0000 after"
    (axes,) = [axes for axes in continued.plot().axes if axes.get_title("left") == "Held-out loss"]
    base, *curves = axes.lines
    assert (base.get_label(), base.get_ydata()[0]) == ("base", 3)
    assert {curve.get_ydata()[0] for curve in curves} == {7}
    assert "start" not in repr(run).partition("failed:")[0]


def test_a_run_shows_itself_in_a_notebook(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-color")
    assert "finished, best" in repr(run) and "\x1b" not in repr(run)
    page = ParsedHtml(run._repr_html_())
    assert "table" in page.tags and not page.tags & {"script", "img", "b"} and "finished, tied" in page.text
    figure = run.plot()
    (by_rank,) = [axes for axes in figure.axes if axes.get_xlabel() == "lora.r"]
    points = [tuple(dots.get_offsets()[0]) for dots in by_rank.collections]
    assert points == [(rank, pytest.approx(nll.mean())) for rank, _, nll in TRIALS]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert pickle.loads(pickle.dumps(run)) == run


def test_tables_have_the_trials_in_order_and_the_settings_that_differ(run, tmp_path):
    frame = run.to_pandas()
    assert list(frame["trial"]) == ["t001", "t005", "t002", "t004", "t003", "t006"]
    assert list(frame["lora.r"][:2]) == [64, 32] and frame["eval_loss"][0] == 1
    compared = orc.compare([run, made_up(tmp_path, TRIALS[2:3]).path])
    assert list(compared["lora.r"]) == [64, 4] and list(compared["eval_loss"]) == [1, 2]
    assert "train.lr" not in compared
    with pytest.raises(orc.InputError, match=r"given RunError.*Leave it out"):
        orc.compare([run, orc.RunError("it failed")])


@pytest.mark.parametrize(
    ("scores", "line"),
    [
        ({"reward": None}, "reward –"),
        ({"eval_loss": -0.5, "reward": 0.5}, "reward 0.5000"),
        ({"eval_loss": -1e-9, "reward": 0.5}, "eval loss 0.0000, reward 0.5000"),
    ],
)
def test_a_loss_that_is_only_minus_the_reward_is_not_shown(scores, line):
    assert scores_line(scores) == line
