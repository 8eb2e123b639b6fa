"""Rewords messages for the Runs tab, whose controls stand for the options of `generate` and `compare`."""

import re

from orchestrator.webui.messages import page_message
from orchestrator.webui.path_policy import PathPolicy

# The controls' labels, by the option that each one gives.
LABELS = {
    "--file": "File to answer",
    "--column": "Column to answer",
    "--sheet": "Sheet to answer",
    "--encoding": "Text encoding",
    "--skip-bad-rows": "Leave unusable rows unanswered",
    "--data": "Rows to compare on",
}
RESUME = "Resume"
_PHRASES = {
    r"give --skip-bad-rows": "tick --skip-bad-rows",
    r"name it with --column": "choose it under --column",
    r'give --column (".*") or --column (".*")': r"choose \1 or \2 under --column",
    r'Choose one, as in --sheet ".*"': "Choose one under --sheet",
    r"Name (a file|one)(.*?) with --data": r"Upload \1\2 under --data",
    r", with --data": ": upload a file under --data",
    r"that an earlier command had done": "that had been answered before",
    r"Interrupted(?=\. Run the same command to resume)": "Stopped",
    r"Run the same command to resume": "Press “{again}” to go on",
    r"Run the same command": "Press “{again}”",
    r"run the same command": "press “{again}”",
    r"The same command": "Pressing “{again}”",
    r"the same command": "pressing “{again}”",
}


def run_message(text: str, policy: PathPolicy, again: str = RESUME) -> str:
    """`again` is the button that does what running the same command would. Uploads go by their own names."""
    text = re.sub(re.escape(str(policy.home)) + r"/(transfers|data)/\w+/", "", text)
    for pattern, words in _PHRASES.items():
        text = re.sub(pattern, words.replace("{again}", again), text)
    return page_message(re.sub(rf'"[^"\n]*"|(?<!\S)({"|".join(LABELS)})\b', _control, text))


def _control(found: re.Match[str]) -> str:
    return f"“{LABELS[found[1]]}”" if found[1] else found[0]
