"""A command's output and signals, when its terminal or its pipe has gone."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from orchestrator import process

WRITER = """
import importlib.util, pathlib, sys

found = importlib.util.spec_from_file_location("process", sys.argv[1])
found.loader.exec_module(process := importlib.util.module_from_spec(found))
with process.unbreakable_output() if sys.argv[2] == "guarded" else process.ExitStack():
    for stream in (sys.stdout, sys.stderr):
        print("step", file=stream, flush=True)
"""


@pytest.mark.parametrize("open_pair", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
def test_output_that_nobody_reads_any_more_ends_nothing(open_pair):
    theirs, ours = open_pair()
    os.close(theirs)
    command = [sys.executable, "-c", WRITER, process.__file__]
    statuses = [subprocess.call([*command, how], stdout=ours, stderr=ours) for how in ("guarded", "plain")]
    os.close(ours)
    assert statuses[0] == 0 and statuses[1] != 0


@pytest.mark.parametrize(("handler", "stops"), [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_closed_terminal_asks_for_a_stop_except_under_nohup(handler, stops):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with process.terminating_like_ctrl_c(), process.first_interrupt_deferred() as interrupted:
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGHUP)
        assert interrupted.is_set() == stops
    finally:
        signal.signal(signal.SIGHUP, before)


def test_the_hub_client_reads_its_settings_only_after_a_command_has_turned_its_telemetry_off():
    code = "import sys, orchestrator.cli; print('huggingface_hub.constants' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


IN_A_NOTEBOOK = """
import io, logging, pathlib, sys
sys.stderr = cell = io.StringIO()
import ray
from orchestrator.process import diverted_output

with diverted_output(pathlib.Path("ray.log")):
    logging.getLogger("ray.tune").warning("during")
logging.getLogger("ray.tune").warning("afterwards")
print(cell.getvalue())
"""


def test_the_log_gets_rays_messages_though_a_notebook_imported_it_first(tmp_path):
    shown = subprocess.check_output([sys.executable, "-c", IN_A_NOTEBOOK], cwd=tmp_path, text=True)
    assert "afterwards" in shown and "during" not in shown
    assert "during" in (tmp_path / "ray.log").read_text()
