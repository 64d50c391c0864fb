"""Making sure that Ctrl-C ends the command."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

INTERRUPTED = 130  # what a shell reports for a process that SIGINT ended

_GRACE_SECONDS = 3.0  # for temporary files to be removed


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise ``KeyboardInterrupt`` as usual, and exit soon afterwards if it has been lost.

    Python discards an exception raised in a garbage-collection callback, and JAX installs one. An
    extension module that is being imported prints it, and raises an ``ImportError`` in its place.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    deadline = threading.Timer(_GRACE_SECONDS, os._exit, [INTERRUPTED])
    hooks: tuple[Any, Any] = sys.excepthook, sys.unraisablehook

    def on_signal(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        sys.excepthook = lambda *_: None
        sys.unraisablehook = lambda _: None
        deadline.start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    except Exception:
        if deadline.is_alive():
            raise KeyboardInterrupt from None
        raise
    finally:
        deadline.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.excepthook, sys.unraisablehook = hooks
