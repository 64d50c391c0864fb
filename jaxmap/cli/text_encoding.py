"""Text that the locale cannot represent: in arguments, in paths and on the terminal."""

import io
import os
import sys

_UTF8_OPTION = "-Xutf8"


def restart_in_utf8_mode() -> None:
    """Replace this process with one in UTF-8 mode, if Python has assumed ASCII.

    It does so under the C locale, where the bytes around it are nearly always UTF-8. Column names
    would then not match, and neither JAX nor Arrow accepts the paths that result.
    """
    if sys.getfilesystemencoding() == "ascii" and _UTF8_OPTION not in sys.orig_argv:
        os.execv(sys.executable, [sys.executable, _UTF8_OPTION, *sys.orig_argv[1:]])


def escape_unprintable_text() -> None:
    """So that a label outside the terminal's encoding does not lose a finished fit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
