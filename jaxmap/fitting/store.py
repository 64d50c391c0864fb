"""An output directory: a manifest, and a Parquet file for each finished unit.

A file is renamed into place only when it is whole, so a killed run leaves nothing half written.
Other tools can read the directory as one Parquet data set, since they skip names that start with an
underscore or a dot.
"""

import json
import os
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from jaxmap.data.keys import concatenate_keys
from jaxmap.errors import FitWarning, ModelError
from jaxmap.files.write import DRAFT_PREFIX, atomically
from jaxmap.fitting import part_files
from jaxmap.fitting.labelling import Labelling
from jaxmap.fitting.pickling import FORMAT, check_format, describe_origin, rebuild_origin
from jaxmap.fitting.results import Fits, Origin

MANIFEST = "_manifest.json"
FINISHED = "_finished.json"
LABELLING = "_labelling.json"
LOCK = "_lock"

_CLUTTER = (DRAFT_PREFIX, LOCK, ".DS_Store")  # a directory that holds only these counts as empty


class Store:
    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ModelError(f"Expected the path of a directory, not {path!r}.")
        self.path = Path(path).expanduser().absolute()

    @cached_property
    def manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            found = int(manifest["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ModelError(
                f"{self.path} is not a folder of jaxmap results: it has no readable {MANIFEST}. "
                "For out, give a new or an empty folder."
            ) from error
        check_format(found)
        return manifest

    def is_empty(self) -> bool:
        try:
            return all(file.name.startswith(_CLUTTER) for file in self.path.iterdir())
        except FileNotFoundError:
            return True
        except OSError as error:
            raise self._describe_unusable(error) from error

    def _describe_unusable(self, error: OSError) -> ModelError:
        return ModelError(f"Cannot use {self.path} as a directory: {error.strerror}.")

    def check_call(self, call: dict[str, Any]) -> bool:
        """Whether the directory has been started. Other options, data or init are an error."""
        if self.is_empty():
            return False
        if difference := _difference(self.manifest, _as_json(call)):
            raise self.describe_conflict(difference)
        return True

    def describe_conflict(self, difference: str) -> ModelError:
        return ModelError(
            f"{self.path} holds results made with {difference}, and has been left as it is. "
            "Use another output directory, or delete that one."
        )

    @contextmanager
    def open_for_writing(self, call: dict[str, Any]) -> Iterator[None]:
        """Wait for any other writer, then start the directory for ``call`` or check that it was.

        The operating system releases the lock of a process that is killed.
        """
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / LOCK))
            except OSError as error:
                raise self._describe_unusable(error) from error
            if not self.check_call(call):
                self._write_json(MANIFEST, {"format": FORMAT, "run": uuid4().hex, **_as_json(call)})
            yield

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        with atomically(self.path / name) as draft:
            draft.write_text(json.dumps(content))

    def write(self, fits: Fits) -> None:
        """Store ``fits``, which has one part, in a file named after its first position."""
        table = part_files.to_table(fits, self.manifest["run"])
        with atomically(self.path / f"part-{fits.index[0]:012}.parquet") as draft:
            pq.write_table(
                table, draft, use_dictionary=part_files.REPEATED, write_page_checksum=True
            )

    def write_labellings(self, labellings: dict[str, Labelling]) -> None:
        self._write_json(LABELLING, {layout: one.to_json() for layout, one in labellings.items()})

    def read_labellings(self) -> dict[str, Labelling]:
        if not (file := self.path / LABELLING).exists():
            return {}
        try:
            content = json.loads(file.read_bytes())
            return {layout: Labelling.from_json(one) for layout, one in content.items()}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise _describe_damage(file, error) from error

    def is_finished(self, count: int) -> bool:
        return self.finished_count() == count and not any(self.path.glob(DRAFT_PREFIX + "*"))

    def finish(self, count: int) -> None:
        if self.finished_count() != count:
            self._write_json(FINISHED, {"fits": count})
        for draft in self.path.glob(DRAFT_PREFIX + "*"):  # left by a run that was killed
            shutil.rmtree(draft, ignore_errors=True)

    def finished_count(self) -> int | None:
        try:
            return json.loads((self.path / FINISHED).read_bytes())["fits"]
        except OSError, ValueError, KeyError, TypeError:
            return None

    def list_files(self) -> list[Path]:
        return sorted(self.path.glob("part-*.parquet"))

    def read_table(self, file: Path, columns: list[str] | None = None) -> pa.Table:
        try:
            with pq.ParquetFile(file, page_checksum_verification=True) as reader:
                table = reader.read(columns, use_threads=False)
            run = part_files.run_of(table)
        except ModelError:
            raise
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise _describe_damage(file, error) from error
        if run != self.manifest["run"]:
            raise ModelError(f"{file} comes from another run. Move it out of the directory.")
        return table

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return (self.read_table(file, columns) for file in self.list_files())


def _describe_damage(file: Path, error: Exception) -> ModelError:
    return ModelError(f"{file} is damaged. Delete it and run the same call again. ({error})")


def _as_json(content: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(content, default=lambda array: array.tolist()))


def _difference(earlier: dict[str, Any], run: dict[str, Any]) -> str | None:
    # Rebuilding gives its default to any option that is newer than the directory.
    earlier = earlier | _as_json(describe_origin(rebuild_origin(earlier)))
    if any(earlier[name] != run[name] for name in ("options", "grouping")):
        return "other options"
    if any(earlier[name] != run[name] for name in ("fingerprint", "levels")):
        return "other data"
    if earlier["init"] != run["init"]:
        return "another init"
    return None


class StoredFits(Fits):
    """Results in a directory. With no data to ``bind`` them to, they stay there until more than
    their counts is asked for."""

    def __init__(
        self, store: Store, origin: Origin, bind: Callable[[Fits], None] | None = None
    ) -> None:
        self.store, self.origin = store, origin
        self._counts: Counter[str] = Counter()
        for table in store.tables([part_files.STATUS]):
            self._counts.update(part_files.count_statuses(table))
        if bind:
            bind(self)

    def counts(self) -> dict[str, int]:
        return dict(sorted(self._counts.items(), key=lambda item: part_files.RANK[item[0]]))

    def __len__(self) -> int:
        return self._counts.total()

    def __getattr__(self, name: str) -> Any:
        if name not in ("parts", "typed_keys", "index"):
            raise AttributeError(name)
        self.read()
        return vars(self)[name]

    def read(self) -> None:
        found = list(map(part_files.from_table, self.store.tables()))
        if sum(len(part.rows) for part, _ in found) != len(self):
            raise ModelError(f"The parts in {self.store.path} have changed. Load it again.")
        parts, keys = zip(*found, strict=True)
        index = np.sort(np.concatenate([part.rows.position for part in parts]))
        if not np.diff(index).all():
            raise ModelError(f"{self.store.path} holds a part twice. Move the copy out of it.")
        for points in (p for part in parts for p in (part.rows, part.others)):
            points.position = np.searchsorted(index, points.position)
        positions = [part.rows.position for part in parts]
        self.typed_keys = {
            name: concatenate_keys([some[name] for some in keys], positions) for name in keys[0]
        }
        self.parts, self.index = list(parts), index


def load(path: Any) -> Fits:
    """Read the results that ``fit_many(out=path)`` wrote. They hold numbers only until attached."""
    store = Store(path)
    levels = {name: np.array(text, object) for name, text in store.manifest["levels"].items()}
    fits = StoredFits(store, rebuild_origin(store.manifest | {"levels": levels}))
    if not len(fits):
        raise ModelError(f"{path} holds no finished part yet. Run the same call again to resume.")
    fits.read()  # so that the directory may be moved or deleted afterwards
    if store.finished_count() != len(fits):
        warnings.warn(
            f"{path} holds only {len(fits):,} fits of an unfinished run. Run the same call again "
            "to resume.",
            FitWarning,
            stacklevel=2,
        )
    return fits
