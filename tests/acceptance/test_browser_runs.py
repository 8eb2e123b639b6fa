"""What the Runs tab shows of stored runs, and what it does with their models, in a real browser."""

import csv
import json
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import openpyxl
import pytest
from playwright.sync_api import expect

import orchestrator as orc
from tests.orchestrator.reporting.test_reporting import HOSTILE, TRIALS, made_up
from tests.support import tiny as tiny_data
from tests.support import tiny_vision
from tests.support.browser import CHROMIUM, browser_tab, check_state, choose, press
from tests.support.finished import finished_run
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

ROWS = tiny_data.rows(60)
MARKUP = "<img src=x onerror=alert(1)> {{7*7}}"
BELOW = "log => log.scrollHeight - log.clientHeight - log.scrollTop"


@pytest.fixture
def visit(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")  # which the page sets
    (tmp_path / "open").mkdir()

    @contextmanager
    def visit(run, *parts):
        page = orc.ui(output=tmp_path / "runs", folders=[tmp_path / "open"], port=free_port())
        with page, browser_tab(page.url) as tab:
            tab.get_by_role("tab", name="Runs").click()
            show(tab, run)
            for part in parts:
                tab.get_by_text(part).click()
            yield tab
        assert "Traceback" not in capfd.readouterr().err

    return visit


@pytest.fixture
def train(tiny, tmp_path):
    def train(name, settings=None, rows=ROWS[:24], held_out=ROWS[24:40], model=None):
        (folder := tmp_path / name).mkdir()
        settings = {"name": name, "output": str(tmp_path / "runs"), "train.lr": 0.02} | (settings or {})
        return finished_run(model or tiny(), folder, settings, rows, held_out, reads_files=not model)

    return train


def show(tab, run):
    expect(tab.locator(".run-name")).to_be_visible()
    choose(tab, "Run", run)
    expect(tab.locator(".run-name")).to_contain_text(run)


def upload(tab, box, file):
    if (remove := tab.locator(f"#{box}").get_by_label("Clear")).count():
        remove.click()
    tab.locator(f"#{box} input[type=file]").set_input_files(file)
    expect(tab.locator(f"#{box} .file-preview")).to_contain_text(file.stem)


def download(tab, box):
    with tab.expect_download() as taken:
        tab.locator(f"#{box} a").click()
    return Path(taken.value.path())


def write_csv(path, rows, encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_sweep_is_explained_and_has_no_intervals_from_two_rows(visit, tmp_path):
    made_up(tmp_path / "runs/fifty")
    two = made_up(tmp_path / "runs/two", [(rank, status, nll[:2]) for rank, status, nll in TRIALS])
    with visit("fifty") as tab:
        status = tab.locator("#status")
        for words in (
            'A trial marked "set aside" was stopped early',
            "finished, tied",
            "gap to best",
            HOSTILE,
        ):
            expect(status).to_contain_text(words)
        check_state(tab, "sweep")
        show(tab, "two")
        expect(status).to_contain_text("2 distinct held-out rows are too few")
        expect(status).not_to_contain_text(re.compile("tied|gap|interval"))
        check_state(tab, "sweep-of-two-rows")
        (tmp_path / "runs/fifty/result.json").write_text("{")
        choose(tab, "Run", "fifty")
        expect(status).to_contain_text("fifty is damaged")
        check_state(tab, "damaged")
    with browser_tab(two.report().as_uri()) as tab:
        check_state(tab, "report")


def test_a_failed_and_a_killed_run_say_what_happened_and_what_to_do(visit, tmp_path):
    error = "Training diverged in every trial: a loss or gradient was not finite. Lower train.lr."
    for name, end in {
        "broken": {"status": "failed", "error": error},
        "killed": {"status": "running"},
    }.items():
        run = made_up(tmp_path / "runs" / name, [(4, "diverged", TRIALS[0][2])])
        Path(run.path, "result.json").write_text(json.dumps(run.to_dict() | end))
    (home := tmp_path / "runs/.page/jobs/broken").mkdir(parents=True)
    shutil.copy(tmp_path / "runs/broken/spec.yaml", home)
    with visit("broken") as tab:
        status, resume = tab.locator("#status"), tab.get_by_role("button", name="Resume")
        expect(tab.get_by_role("alert")).to_contain_text("Lower “Learning rate”")
        expect(status).to_contain_text('A trial marked "diverged"')
        expect(resume).to_be_visible()
        check_state(tab, "failed")
        show(tab, "killed")
        expect(status).to_contain_text(re.compile("interrupted.*that command resumes it", re.DOTALL))
        expect(resume).to_be_hidden()
        check_state(tab, "interrupted")


def test_the_log_follows_its_end_unless_the_reader_has_scrolled_up(visit, tmp_path):
    for name in ("one", "other"):
        run = made_up(tmp_path / "runs" / name)
        (home := tmp_path / "runs/.page/jobs" / name).mkdir(parents=True)
        shutil.copy(Path(run.path, "spec.yaml"), home)
        (home / "log.txt").write_text("".join(f"{name} {number}\n" for number in range(100)))
    with visit("other") as tab:
        log = tab.locator("#log textarea")

        def add(line):
            with (tmp_path / "runs/.page/jobs/other/log.txt").open("a") as file:
                file.write(f"{line}\n" * 30)
            expect(log).to_have_value(re.compile(line))

        def expect_the_end():
            tab.wait_for_function(f"log => log.scrollTop && ({BELOW})(log) < 4", arg=log.element_handle())

        expect_the_end()
        add("more")
        expect_the_end()
        log.hover()
        tab.mouse.wheel(0, -400)
        tab.wait_for_function(f"log => ({BELOW})(log) > 399", arg=log.element_handle())
        place = log.evaluate("log => log.scrollTop")
        add("unread")
        add("later")
        assert log.evaluate("log => log.scrollTop") == place
        tab.mouse.wheel(0, 10_000)
        expect_the_end()
        tab.get_by_role("tab", name="New run").click()
        add("while hidden")
        tab.get_by_role("tab", name="Runs").click()
        expect_the_end()
        log.evaluate("log => log.scrollTop = 0")
        show(tab, "one")
        expect_the_end()


def test_a_classifiers_mistakes_are_shown_as_text(visit, train):
    labels = ["a_long_label_that_has_no_space_to_break_at", "sun", "moon"]
    rows = [{"text": row["prompt"], "label": labels[at % 3]} for at, row in enumerate(ROWS)]
    run = train("labels", {"task": "classify"}, rows[:24], [{"text": MARKUP, "label": "sun"}, *rows[24:32]])
    with visit("labels", "See its mistakes") as tab:
        mistakes = tab.locator("#mistakes")
        for words in ("The 9 worst of 9 held-out rows, by accuracy", MARKUP, "Commonest confusions"):
            expect(mistakes).to_contain_text(words)
        wrong = mistakes.locator(".card", has_text="accuracy 0.0000").count()
        assert wrong == round(9 * (1 - run.best.metrics["accuracy"])) > 0
        check_state(tab, "mistakes")
    with browser_tab(run.report().as_uri()) as tab:
        check_state(tab, "report-of-a-classifier")


def test_two_runs_are_compared_on_their_held_out_rows_or_an_upload(visit, train, tmp_path):
    short, good = (
        train("short", {"train.max_steps": 1}, ROWS[:20]),
        train("good", {"train.max_steps": 16, "lora.r": 8}),
    )
    with visit("short", "Compare with another run") as tab:
        press(tab, "Compare the runs")
        expect(tab.get_by_role("alert")).to_contain_text("Choose one under “Other run”")
        choose(tab, "Other run", "good")
        press(tab, "Compare the runs")
        found, result = orc.compare_runs(short, good), tab.locator("#comparison")
        assert found.verdict.result == "b"
        for words in (
            found.verdict.text,
            "A is “short”, and B is “good”",
            "95% intervals",
            "Where B gains most",
        ):
            expect(result).to_contain_text(words)
        with download(tab, "comparison-file").open(newline="") as file:
            assert [row["better"] for row in csv.DictReader(file)].count("B") == found.changes.b_better > 0
        check_state(tab, "comparison")

        upload(tab, "compared-rows", Path(tiny_data.write_jsonl(tmp_path / "seen.jsonl", ROWS[:4])))
        expect(result).to_have_text("")
        press(tab, "Compare the runs")
        expect(result.get_by_role("alert")).to_contain_text("under “Rows to compare on”")
        upload(tab, "compared-rows", Path(tiny_data.write_jsonl(tmp_path / "few.jsonl", ROWS[40:42])))
        press(tab, "Compare the runs")
        expect(result).to_contain_text(re.compile("Undecided.*upload a file under “Rows to compare on”"))
        expect(result).to_contain_text("Compared on 2 rows of few.jsonl")
        expect(result).not_to_contain_text(re.compile(r"interval|\d to [-+\d]"))
        check_state(tab, "comparison-of-two-rows")


def test_a_file_is_answered_with_a_way_out_of_each_refusal(visit, train, tmp_path):
    run = train("words", {"train.max_steps": 8})
    book = openpyxl.Workbook()
    book.active.append(["left", "right"])
    book.active.append(["one", "two"])
    sheet = book.create_sheet("Tickets")
    for row in (["first", "second"], [MARKUP, "a"], ["3 one", "b"], ["one <|end|>", "c"]):
        sheet.append(row)
    book.save(tmp_path / "tickets.xlsx")
    with visit("words", "Answer a whole file") as tab:
        result = tab.locator("#answers")

        def expect_refusal(words):
            press(tab, "Answer every row")
            expect(result.get_by_role("alert")).to_contain_text(words)
            expect(result).not_to_contain_text(re.compile(r"--|\.page"))

        expect_refusal("Upload one under “File to answer”")
        upload(tab, "prompts", tmp_path / "tickets.xlsx")
        expect(result).to_contain_text("Choose one under “Sheet to answer”")
        choose(tab, "Sheet to answer", "Tickets")
        expect(result).to_have_text("")
        expect_refusal("choose it under “Column to answer”")
        choose(tab, "Column to answer", "first")
        expect_refusal("tick “Leave unusable rows unanswered”")
        check_state(tab, "answers-refused")
        tab.get_by_label("Leave unusable rows unanswered").check()
        press(tab, "Answer every row")
        expect(result).to_contain_text("Answered 2 of 3 rows with words")
        expect(result).to_contain_text(MARKUP)
        with download(tab, "answers-file").open("rb") as file:
            assert list(openpyxl.load_workbook(file).active.values)[2] == (
                "3 one",
                "b",
                run.generate("3 one"),
            )
        check_state(tab, "answers")

        upload(tab, "prompts", write_csv(tmp_path / "old [1].csv", [["prompt"], ["żółw"]], "cp1250"))
        expect(result).to_contain_text("“Text encoding”")
        choose(tab, "Text encoding", "cp1250 (Central European)")
        expect(result).to_have_text("")
        press(tab, "Answer every row")
        expect(result).to_contain_text("żółw")


def test_answering_shows_its_progress_and_goes_on_after_a_stop(visit, train, tmp_path):
    train("words")
    prompts = [[f"{number} one"] for number in range(4000)]
    with visit("words", "Answer a whole file") as tab:
        result = tab.locator("#answers")
        upload(tab, "prompts", write_csv(tmp_path / "many.csv", [["prompt"], *prompts]))
        press(tab, "Answer every row")
        expect(result).to_contain_text(re.compile(r"Answering: [1-9][\d,]* of 4,000 rows"))
        expect(result.locator("progress")).to_have_attribute("max", "4000")
        press(tab, "Stop")
        expect(result).to_contain_text("Stopped.")
        check_state(tab, "answers-stopped")
        press(tab, "Answer every row")
        expect(result).to_contain_text("Answering:")
        check_state(tab, "answers-under-way")
        expect(result).to_contain_text("Going on after the")
        with download(tab, "answers-file").open() as file:
            assert [row[:1] for row in csv.reader(file)][1:] == prompts


def test_ctrl_c_while_a_file_is_answered_ends_the_server_cleanly(command, train, tmp_path):
    train("words")
    prompts = [[f"{number} one"] for number in range(40_000)]
    server = command("ui", "--port", port := free_port())
    server.until(lambda: "The page is at" in server.stdout)
    with browser_tab(f"http://127.0.0.1:{port}") as tab:
        tab.get_by_role("tab", name="Runs").click()
        tab.get_by_text("Answer a whole file").click()
        upload(tab, "prompts", write_csv(tmp_path / "many.csv", [["prompt"], *prompts]))
        press(tab, "Answer every row")
        expect(tab.locator("#answers")).to_contain_text(re.compile(r"Answering: [1-9]"))
        server.process.send_signal(signal.SIGINT)
        server.finish(130)
    assert server.stderr.endswith("Stopped. Any run that was started goes on.\n")
    assert not list(tmp_path.rglob("many-answered.csv"))


@pytest.mark.parametrize(
    ("part", "box", "button", "panel"),
    [
        ("Answer a whole file", "prompts", "Answer every row", "#answers"),
        ("Compare with another run", "compared-rows", "Compare the runs", "#comparison"),
    ],
)
def test_an_uploads_images_stay_inside_the_pages_folders(
    visit, train, seeing, tmp_path, part, box, button, panel
):
    rows = tiny_vision.coloured(4)
    for name in ("seeing", "other"):
        train(name, {"vision": {}, "train.max_steps": 1}, rows, rows, seeing())
    with visit("seeing", part) as tab:
        if panel == "#comparison":
            choose(tab, "Other run", "other")
        for folder, words in ((tmp_path, "is not a file in"), (tmp_path / "open", "1 row")):
            tiny_vision.noise(0).save(image := folder / "noise.png")
            row = {"prompt": "two", "completion": "one", "image": str(image)}
            (file := tmp_path / f"{folder.name[:4]}.jsonl").write_text(json.dumps(row))
            upload(tab, box, file)
            press(tab, button)
            expect(tab.locator(panel)).to_contain_text(words)
        expect(tab.get_by_role("alert")).to_have_count(0)
