"""The New run tab in a real browser, up to the press that would train."""

import shutil

import openpyxl
import pytest
from playwright.sync_api import expect

import orchestrator as orc
from orchestrator.webui.model_lock import MODEL_LOCK
from tests.support import tiny as tiny_data
from tests.support.browser import CHROMIUM, browser_tab, check_state, choose, field, press, screenshot
from tests.support.new_run_form import dropdown, preview, upload, write_csv
from tests.support.processes import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

ROWS = [[*row.values()] for row in tiny_data.rows(60)]
STALE = "The settings have changed"


@pytest.fixture
def tab(tiny, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")  # which the page sets
    shutil.copytree(tiny(), tmp_path / "tiny")
    page = orc.ui(output=tmp_path / "runs", folders=[tmp_path], port=free_port())
    with page, browser_tab(page.url) as tab:
        field(tab, "Model").fill("tiny")
        yield tab
    assert "Traceback" not in capfd.readouterr().err


def expect_choices(tab, **choices):
    for label, value in choices.items():
        expect(dropdown(tab, label if label in ("Task", "Sheet") else f"{label} column")).to_have_value(value)


def test_the_chosen_columns_stay_when_a_corrected_file_is_uploaded(tab, tmp_path):
    check_state(tab, "empty")
    rows = [[f"note {number}", answer, prompt, "x"] for number, (prompt, answer) in enumerate(ROWS)]
    upload(tab, write_csv(tmp_path / "first.csv", [["memo", "said", "cue", "extra"], *rows]))
    expect_choices(tab, Prompt="memo", Answer="extra")
    check_state(tab, "guessed")
    choose(tab, "Prompt column", "cue")
    choose(tab, "Answer column", "said")
    tab.get_by_text("Other columns").click()
    choose(tab, "Context column", "memo")
    choose(tab, "Columns to leave out", "extra")

    (tmp_path / "latin.csv").write_bytes("memo,said,cue,extra\né,è,à,ù\n".encode("cp1252"))
    upload(tab, tmp_path / "latin.csv")
    expect(tab.locator("#file-note")).to_contain_text("set “Encoding” to its encoding")
    check_state(tab, "encoding")
    upload(tab, write_csv(tmp_path / "fixed.csv", [["memo", "said", "cue", "extra"], *rows[1:]]))
    expect(tab.locator("#file-note")).to_contain_text("The columns stay as they were.")
    expect_choices(tab, Prompt="cue", Answer="said", Context="memo")
    expect(tab.locator(".token")).to_have_text("extra")
    preview(tab)
    expect(tab.locator(".example").first).to_contain_text("1 green\n\nnote 1")
    check_state(tab, "kept")

    upload(tab, write_csv(tmp_path / "renamed.csv", [["cue", "words"], *ROWS]))
    expect(tab.locator("#file-note")).to_contain_text('no column "said"')
    expect_choices(tab, Prompt="cue", Answer="words", Context="(automatic)")
    expect(tab.locator(".token")).to_have_count(0)
    check_state(tab, "partly-kept")


def test_a_visitor_picks_a_workbooks_sheet(tab, tmp_path):
    book = openpyxl.Workbook()
    for sheet, rows in ((book.active, ROWS[:20]), (book.create_sheet("<b>2025"), ROWS[20:])):
        for row in [["question", "answer"], *rows]:
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    expect(dropdown(tab, "Sheet")).to_have_count(0)
    upload(tab, tmp_path / "book.xlsx")
    expect(tab.locator("#file-note")).to_contain_text('book.xlsx has the sheets "Sheet", "<b>2025')
    expect(tab.locator("#file-note")).to_contain_text("Choose one under “Sheet”.")
    check_state(tab, "sheets")
    choose(tab, "Sheet", "<b>2025")
    expect_choices(tab, Prompt="question")
    preview(tab)
    expect(tab.locator("#findings")).to_contain_text("Read 40 rows")
    check_state(tab, "sheet-chosen")
    book.active.append(["one more", "row"])
    book.save(tmp_path / "book.xlsx")
    upload(tab, tmp_path / "book.xlsx")
    expect(tab.locator("#file-note")).to_contain_text("stay as they were")
    upload(tab, write_csv(tmp_path / "rows.csv", [["question", "answer"], *ROWS]))
    expect(dropdown(tab, "Sheet")).to_have_count(0)
    preview(tab)


def test_a_late_bad_row_stops_start_until_it_is_skipped(tab, tmp_path):
    rows = [["question", "answer"], *ROWS * 3, ["late", ""], ["later", " "]]
    upload(tab, write_csv(tmp_path / "rows.csv", rows))
    press(tab, "Start")
    expect(tab.get_by_role("alert")).to_have_text(
        'rows.csv line 182: column "answer" is empty. Fill it in, or tick “Skip bad rows”.'
    )
    check_state(tab, "bad-row")
    field(tab, "Skip bad rows").check()
    expect(tab.locator("#message")).to_contain_text(STALE)
    press(tab, "Start")
    expect(tab.locator("#message")).to_contain_text("Ready, with")
    for words in ("Dropped 2 rows (line 182, line 183)", "duplicates", "Time: ", "Memory: "):
        expect(tab.locator("#findings")).to_contain_text(words)
    check_state(tab, "bad-rows-skipped")
    assert not (tmp_path / "runs/.page/jobs").exists()  # what has not been shown does not start


def test_long_rows_can_be_kept_or_dropped(tab, tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "long")
    config = tmp_path / "long/config.json"
    config.write_text(
        config.read_text().replace('"max_position_embeddings": ', '"max_position_embeddings": 9')
    )
    field(tab, "Model").fill("long")
    long = [[f"long {number}", "red " * 2100] for number in range(9)]
    upload(tab, write_csv(tmp_path / "rows.csv", [["question", "answer"], *ROWS, *long]))
    preview(tab, "to keep them, or set “Longer rows” to drop")
    expect(field(tab, "Length limit")).to_be_visible()  # its section has opened
    expect(field(tab, "Turn thinking on")).not_to_be_visible()
    check_state(tab, "long-rows")
    tab.get_by_label("drop", exact=True).check()
    preview(tab)
    expect(tab.locator("#findings")).to_contain_text("Dropped 9 rows")
    field(tab, "Length limit").fill("4096")
    preview(tab)
    expect(tab.locator("#findings")).not_to_contain_text("Dropped")


def test_a_review_is_shown_only_beside_the_inputs_that_it_is_of(tab, tmp_path):
    file = write_csv(tmp_path / "rows.csv", [["question", "answer"], *ROWS])
    field(tab, "Or a file").fill("rows.csv")
    preview(tab)  # at once, before the columns have been read
    for title in ("Other columns", "System prompt and template", "Length, held-out rows and memory"):
        tab.get_by_text(title).click()
    check_state(tab, "all-controls")
    message, panel = tab.locator("#message"), tab.get_by_role("tabpanel").first
    texts = panel.locator("textarea, input[type=number], input[type=text]:not([role])").all()
    boxes = panel.get_by_role("checkbox").all()
    assert (len(texts), len(boxes)) == (12, 6)
    for control in texts + boxes:
        before = control.input_value()
        control.click() if control in boxes else control.fill("7")
        expect(message).to_contain_text(STALE)
        expect(tab.locator(".example, #findings li")).to_have_count(0)
        control.click() if control in boxes else control.fill(before)
        expect(message).to_contain_text("Ready")
    choose(tab, "Answer column", "question")
    expect(message).to_contain_text(STALE)
    check_state(tab, "stale")
    choose(tab, "Answer column", "answer")
    expect(message).to_contain_text("Ready")

    write_csv(file, [["question", "answer"], *ROWS, ["late", ""]])
    press(tab, "Start")
    expect(message).to_contain_text("line 62")

    with MODEL_LOCK:  # so the check ends after the change
        preview(tab, "Waiting for the page's other work")
        expect(start := tab.get_by_role("button", name="Start")).to_be_disabled()
        screenshot(tab, "checking")
        field(tab, "Epochs").fill("2")
    expect(start).to_be_enabled()
    expect(message).to_contain_text(STALE)


def test_each_task_has_its_own_columns(tab, tmp_path):
    pairs = [[prompt, answer, f"not {answer}"] for prompt, answer in ROWS]
    upload(tab, write_csv(tmp_path / "pairs.csv", [["prompt", "chosen", "rejected"], *pairs]))
    expect_choices(tab, Task="Prefer the better answer (DPO)", Chosen="chosen", Rejected="rejected")
    expect(dropdown(tab, "Answer column")).to_have_count(0)
    preview(tab)
    expect(tab.locator(".example mark").nth(1)).to_have_text("not red<|end|>")
    check_state(tab, "dpo")

    labelled = [[prompt, answer.split()[0]] for prompt, answer in ROWS]
    upload(tab, write_csv(tmp_path / "labels.csv", [["text", "label"], *labelled]))
    expect_choices(tab, Task="Pick a label (classification)", Prompt="text", Answer="label")
    preview(tab)
    expect(tab.locator("#findings")).to_contain_text("11 labels")
    check_state(tab, "classify")

    choose(tab, "Task", "GRPO", exact=False)
    expect(dropdown(tab, "Reward")).to_be_visible()
    choose(tab, "Answer column", "(none)")
    preview(tab, "name it in “Answer column”")
    choose(tab, "Reward", "valid JSON", exact=False)
    preview(tab)
    expect(tab.locator(".example mark")).to_have_count(0)
    check_state(tab, "grpo")

    choose(tab, "Task", "pretraining", exact=False)
    expect_choices(tab, Text="text")
    preview(tab)
    expect(tab.locator("#findings")).to_contain_text("blocks")
    check_state(tab, "pretrain")
    upload(tab, tmp_path / "pairs.csv")
    expect_choices(tab, Task="Continue text (pretraining)", Text="prompt")  # which the visitor chose

    choose(tab, "Task", "SFT", exact=False)
    expect(dropdown(tab, "Prompt column")).to_be_visible()
    choose(tab, "Each row has", "a chat")
    preview(tab, "Choose the “Chat column”.")
    check_state(tab, "chat-column")
