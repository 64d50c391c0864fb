"""A long run, cut into units that are stored as they finish or sent to a cluster.

The units depend on the call alone, and each has its own pilot. A run therefore gives the same
results wherever its units ran, and however often it was interrupted.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxmap.data.arrays import checksum
from jaxmap.data.batch import Collection
from jaxmap.fitting.attaching import StackIndex
from jaxmap.fitting.cluster import on_cluster
from jaxmap.fitting.compiled import Bound, Outliner
from jaxmap.fitting.inits import Inits
from jaxmap.fitting.model_check import add_signatures
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part
from jaxmap.fitting.pickling import describe_origin
from jaxmap.fitting.progress import progress
from jaxmap.fitting.results import Fits, Origin
from jaxmap.fitting.resuming import Inventory
from jaxmap.fitting.run import Unit, fit_unit, plan_units
from jaxmap.fitting.store import Store
from jaxmap.fitting.tied_modes import Labeller
from jaxmap.model.snapshot import ModelSnapshot

_UNITS = 16  # to a collection, where that leaves them of a sensible size
_LEAST_UNIT, _LARGEST_UNIT = 256, 32_768


class _Destination(NamedTuple):
    """Where the fits of one part belong."""

    positions: np.ndarray  # in the whole call
    keys: dict[str, np.ndarray]


type _Task = tuple[_Destination, Unit]


def _fit_and_sign(model: ModelSnapshot, options: Options, unit: Unit) -> Part:
    return add_signatures(fit_unit(model, options, unit))


class Campaign:
    def __init__(
        self, outliner: Outliner, origin: Origin, init: Any, store: Store | None, cluster: Any
    ) -> None:
        self.outliner, self.origin, self.init = outliner, origin, init
        self.store, self.cluster = store, cluster
        self._inventory = Inventory(store) if store else None
        self._labeller = Labeller(origin.options)
        self._kept: list[Part] = []
        self._call: dict[str, Any] = {}  # as the manifest describes it
        self._offset = 0  # the position of the current collection's first fit
        self._resources, self._is_writer = ExitStack(), False

    def run(self, collections: Iterable[Collection], total: int | None) -> list[Part]:
        """The parts of the results, unless they are stored. ``total`` counts them, if known.

        ``collections`` may be iterated twice.
        """
        model, options = self.outliner.model, self.origin.options
        with self._resources as resources:
            self._advance = resources.enter_context(progress(total, "Fitting"))
            tasks = self._generate_tasks(collections, total is None)
            if self.cluster is None:
                for destination, unit in tasks:
                    part = fit_unit(model, options, unit, self._advance)
                    self._keep(destination, self._relabel(part, unit))
                    del destination, unit, part  # or their segment is held while the next is read
            else:
                work = partial(_fit_and_sign if self.store else fit_unit, model, options)
                runner = resources.enter_context(on_cluster(self.cluster, work))
                for (destination, unit), part in runner((task, task[1]) for task in tasks):
                    self._keep(destination, self._relabel(part, unit))
                    self._advance(len(part.rows))
            if self.store and not self.store.is_finished(self._offset):
                self._become_writer(self.store)
                self.store.finish(self._offset)
        return self._kept

    def _generate_tasks(
        self, collections: Iterable[Collection], is_stream: bool
    ) -> Iterator[_Task]:
        """The units still to be fitted, in one stream, so that a cluster is never left idle.

        Nothing is added to a directory until all that it holds has been checked. If fits are
        missing before the last stored segment, the first pass therefore only checks.
        """
        for is_first_pass in (True, False):
            self._offset, is_deferred = 0, False
            for collection in collections:
                size = int(np.clip(len(collection) // _UNITS, _LEAST_UNIT, _LARGEST_UNIT))
                is_deferred |= yield from self._generate_collection_tasks(
                    collection, _LARGEST_UNIT if is_stream else size, is_first_pass
                )
                self._offset += len(collection)
                del collection
                if is_deferred and self._inventory and not self._inventory.has_unchecked_files():
                    break
            if not is_deferred:
                return

    def _generate_collection_tasks(
        self, collection: Collection, size: int, may_defer: bool
    ) -> Generator[_Task, None, bool]:
        """Returns whether the missing fits were left for the second pass."""
        inits = Inits(self.init, collection, is_batch=True)
        stacks, unfitted = plan_units(self.outliner, collection, self.origin.options, inits)
        is_stored = self._find_stored(collection, stacks, inits)
        is_unchecked = self._inventory is not None and self._inventory.has_unchecked_files()
        if may_defer and is_unchecked and not is_stored.all():
            return True
        self._advance(int(is_stored.sum()))
        keys = collection.keys()

        def locate(at: np.ndarray) -> _Destination:
            return _Destination(self._offset + at, {n: values[at] for n, values in keys.items()})

        for part in unfitted:
            if len(rows := np.flatnonzero(~is_stored[part.rows.position])):
                positions = part.rows.position[rows]
                self._keep(locate(positions), part.select(rows, positions))
                self._advance(len(rows))
        # The largest stack comes first, since the first unit sets the labelling of tied modes.
        for stack in sorted(stacks, key=lambda stack: -len(stack.stack)):
            for start in range(0, len(stack.stack), size):
                unit = stack[start : start + size]
                if len(rows := np.flatnonzero(~is_stored[unit.positions])):
                    yield locate(unit.positions[rows]), unit[rows]
        return False

    def _find_stored(self, collection: Collection, units: list[Unit], inits: Inits) -> np.ndarray:
        """Which fits of the collection are stored. Unless all are, this call becomes the writer."""
        store, inventory = self.store, self._inventory
        if not store or not inventory:
            return np.zeros(len(collection), bool)
        if not self._call:
            self.origin.levels = collection.levels
            digests = [checksum(np.asarray(value, float)).hex() for value in inits.arrays()]
            self._call = describe_origin(self.origin) | {"init": digests}
            if store.check_call(self._call):
                inventory.scan()
        stacks = StackIndex(len(collection), [(u.positions, u.bound) for u in units if u.bound])
        # Checking takes no lock, so a finished run may be read-only, and a refusal writes nothing.
        is_stored = inventory.find_stored(stacks, self._offset)
        if not is_stored.all() and not self._is_writer:
            self._become_writer(store)
            inventory.scan()  # another call may have written meanwhile
            is_stored = inventory.find_stored(stacks, self._offset)
        return is_stored

    def _become_writer(self, store: Store) -> None:
        if not self._is_writer:
            self._resources.enter_context(store.open_for_writing(self._call))
            self._is_writer = True
            self._labeller.labellings = store.read_labellings()

    def _relabel(self, part: Part, unit: Unit) -> Part:
        """Units arrive in the order of the plan, so the same one always sets the labelling."""
        labeller, known_count = self._labeller, len(self._labeller.labellings)
        if not labeller.is_needed(part):
            return part
        bound = part.bound or Bound.of(self.outliner.model, unit.stack, self.origin.options)
        (part,) = labeller.relabel([replace(part, bound=bound)], lambda _: unit.given)
        if self.store and len(labeller.labellings) > known_count:
            self.store.write_labellings(labeller.labellings)
        return part

    def _keep(self, destination: _Destination, part: Part) -> None:
        if not self.store:
            self._kept.append(part)
            return
        rows = np.arange(len(part.rows))
        alone = replace(add_signatures(part).select(rows, rows), bound=None)
        self.store.write(Fits([alone], destination.keys, self.origin, destination.positions))
