"""The entry point, and how the command ends."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jaxmap.cli.advice import with_flags
from jaxmap.cli.arguments import parse
from jaxmap.cli.interrupts import INTERRUPTED, interruptible
from jaxmap.cli.text_encoding import escape_unprintable_text, restart_in_utf8_mode
from jaxmap.errors import FitWarning, ModelError

PIPE_CLOSED = 141  # what a shell reports for a process that SIGPIPE ended


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        restart_in_utf8_mode()
    escape_unprintable_text()
    args = parse(argv)
    try:
        with interruptible(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)  # the table says the same
            warnings.showwarning = _show_warning
            # Imported here so that --help and a mistyped flag do not wait for JAX.
            from jaxmap.cli import cache, fit

            cache.enable()
            fit.run(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except Exception as error:
        if args.traceback:
            raise
        print(f"jaxmap: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, ModelError):
        return with_flags(str(error))
    return f"{type(error).__name__}: {error} (--traceback shows where.)"


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxmap: warning: {message}", file=sys.stderr)
