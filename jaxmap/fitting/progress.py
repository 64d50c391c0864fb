"""A progress bar that appears only on a terminal, and only once the work has run a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_SECONDS = 2.0


@contextmanager
def progress(total: int | None, label: str) -> Iterator[Callable[[int], object]]:
    if total == 1:
        yield int
        return
    with tqdm(None, label, total, False, unit="fit", delay=_QUIET_SECONDS, disable=None) as bar:
        yield bar.update
