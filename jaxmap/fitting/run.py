"""Fitting one stack of data sets: the unit of work that is stored, resumed or sent elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from jaxmap.batch.descent import Job
from jaxmap.batch.hardware import in_threads, on_cpu, thread_count
from jaxmap.batch.multistart import Plan
from jaxmap.batch.outcomes import Outcomes
from jaxmap.batch.pilot import Pilot
from jaxmap.data.batch import Collection, Stack
from jaxmap.fitting import marginalizing, parts, validity
from jaxmap.fitting.combinations import find_truncated_members
from jaxmap.fitting.compiled import Bound, Outliner
from jaxmap.fitting.inits import Inits
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part
from jaxmap.fitting.seeds import StackSeeds
from jaxmap.fitting.stacking import bind_all
from jaxmap.model.program import TRACING
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.model.tracing import explained

Advance = Callable[[int], object]  # told of each number of fits finished


@dataclass
class Unit:
    stack: Stack
    positions: np.ndarray  # of its members among the results
    given: np.ndarray | None  # the caller's starting entries, NaN where there is none
    keep_cov: bool
    strict: bool = False  # a given start outside the support is an error, not moved inside
    bound: Bound | None = None  # a piece of a unit binds again, wherever it is sent

    def __getitem__(self, rows: slice | np.ndarray) -> Unit:
        given = None if self.given is None else self.given[rows]
        return Unit(self.stack[rows], self.positions[rows], given, self.keep_cov, self.strict)


def plan_units(
    outliner: Outliner, collection: Collection, options: Options, inits: Inits
) -> tuple[list[Unit], list[Part]]:
    """The stacks to fit, and the results of the data sets that cannot be fitted."""
    units, unfitted = [], []
    bounds = bind_all(outliner.model, collection.batches, options)
    for batch, positions, some in zip(
        collection.batches, collection.positions(), bounds, strict=True
    ):
        for bound in some:
            objective, at = bound.objective, positions[bound.stack.members]
            values = (
                len(collection)
                * objective.entries.size
                * marginalizing.count_root_columns(objective)
            )
            given = inits.given(objective.entries, at)
            keep_cov = values <= marginalizing.KEPT_COVARIANCE_VALUES
            units.append(Unit(bound.stack, at, given, keep_cov, inits.is_strict, bound))
        if len(faulty := np.flatnonzero(batch.faults)):
            entries = some[0].objective.entries if some else outliner.entries
            reasons = batch.faults[faulty]
            unfitted.append(
                parts.unfitted(entries, positions[faulty], reasons, batch.dropped[faulty])
            )
    return units, unfitted


def fit_units(
    model: ModelSnapshot, options: Options, units: list[Unit], advance: Advance
) -> list[Part]:
    """A pilot keeps only one core busy, so units that can share the cores evenly get one each."""
    units = sorted(units, key=lambda unit: -unit.stack.length * len(unit.stack))
    rows = [unit.stack.length * len(unit.stack) for unit in units]
    is_even = on_cpu() and 0 < max(rows, default=0) * thread_count() <= 1.2 * sum(rows)
    return in_threads(lambda unit: fit_unit(model, options, unit, advance), units, int(not is_even))


def fit_unit(model: ModelSnapshot, options: Options, unit: Unit, advance: Advance = int) -> Part:
    # Searches visit wild points on purpose, and every result is checked for being finite.
    with jax.enable_x64(), np.errstate(all="ignore"):
        bound = unit.bound or Bound.of(model, unit.stack, options)
        objective = bound.objective
        if objective.coordinates.maps:
            with TRACING, explained():
                objective.check_coordinates(unit.stack.one(0))
        seeds = StackSeeds(bound, unit.given, unit.strict)
        is_marginal, starts = bool(options.marginalize), options.starts
        is_costly = marginalizing.has_single_inner_mode(objective)
        plan = Plan(seeds, None if starts == "auto" else starts, options.seed, is_costly)
        keep_cov = unit.keep_cov or is_marginal
        job = Job(bound.engine, unit.stack, options.tol, objective.entries.size, keep_cov)

        invalid = validity.find_faulty_members(bound, seeds.combinations[0])
        refused = np.fromiter(invalid, int)
        members = np.delete(bound.everyone, refused)
        found = [Pilot(job, plan, members).fit(members, advance)] if len(members) else []
        if len(refused):
            blank = Outcomes(job.blank(refused), job.blank(refused[:0]))
            found = [Outcomes.join([*found, blank])]
        answers = found[0].answers
        for ends in (answers, found[0].others) if is_marginal else ():
            marginalizing.complete(bound, ends, unit.keep_cov and ends is answers)
        fitted = answers[~np.isin(answers.member, refused)] if len(refused) else answers
        invalid |= validity.explain_nonfinite_members(bound, fitted) | find_truncated_members(
            bound, fitted
        )
        return parts.from_outcomes(bound, found[0], invalid, unit.positions)
