"""Lets commands take and print any text, whatever the locale."""

import codecs
import io
import os
import sys


def use_utf8() -> None:
    """Leaves an ASCII locale for Python's UTF-8 mode, and escapes what any other locale cannot print."""
    # The encoding of arguments and file names is fixed when Python starts, so it starts again.
    if codecs.lookup(sys.getfilesystemencoding()).name == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        arguments = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is by default
