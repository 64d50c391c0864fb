"""Moving each fit with tied modes to the one that ``init``, or the batch's labelling, selects.

A labelling only proposes a point. It becomes the answer once a search from it is certified at the
same density, so a wrong proposal costs time and nothing else. A batch with no ties does no work.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from jaxmap.batch.attempts import rows_with
from jaxmap.batch.outcomes import are_entries_close, are_tied
from jaxmap.fitting import messages
from jaxmap.fitting.compiled import Bound
from jaxmap.fitting.labelling import Labelling, TiedModes, centre_pivot, learn_symmetries
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part, Points, Rows, find_tied_others, has_tied_modes
from jaxmap.fitting.run import Unit, fit_unit

_SAMPLE_SIZE = 256  # fits of a part that the pivot is learnt from
_TRIAL_SIZE = 8  # fits that show whether a tie is a symmetry of the model, or an accident of data

# The caller's starting entries for the rows of a part, as in ``Unit.given``.
type GetInitialValues = Callable[[Part], np.ndarray | None]


@dataclass
class Labeller:
    """Keeps one labelling for each layout of the parameters, from the first parts with ties."""

    options: Options
    labellings: dict[str, Labelling] = field(default_factory=dict)

    def is_needed(self, part: Part) -> bool:
        return _get_layout(part) in self.labellings or bool(find_tied_others(part).any())

    def relabel(self, parts: list[Part], get_initial_values: GetInitialValues) -> list[Part]:
        """``parts`` come straight from ``fit_unit``, and are bound."""
        layouts = {_get_layout(part) for part in parts if self.is_needed(part)}
        searches = {
            number: _TieSearch(part, self.options, get_initial_values(part))
            for number, part in enumerate(parts)
            if _get_layout(part) in layouts
        }
        for layout in layouts - self.labellings.keys():
            self.labellings[layout] = _learn_labelling(
                [search for search in searches.values() if _get_layout(search.part) == layout]
            )
        for search in searches.values():
            search.align(self.labellings[_get_layout(search.part)])
        return [searches[n].part if n in searches else part for n, part in enumerate(parts)]


def _get_layout(part: Part) -> str:
    return repr(part.entries.shapes)


def _spread_evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]


def _learn_labelling(searches: list[_TieSearch]) -> Labelling:
    samples = [
        search.get_modes(_spread_evenly(np.flatnonzero(has_tied_modes(search.part)), _SAMPLE_SIZE))
        for search in searches
    ]
    offsets = np.cumsum([0, *(len(sample.answers) for sample in samples[:-1])])
    shifted = (
        sample._replace(fit_of_other=sample.fit_of_other + offset)
        for sample, offset in zip(samples, offsets, strict=True)
    )
    modes = TiedModes(*map(np.concatenate, zip(*shifted, strict=True)))
    labelling = learn_symmetries(modes)
    # Fits with no init follow those that have one, and a few tied fits follow the untied majority.
    answers = np.concatenate([search.part.rows.last for search in searches])
    sd = np.concatenate([search.get_sd(search.part.rows) for search in searches])
    is_ok = np.concatenate([search.part.rows.ok for search in searches])
    is_tied = np.concatenate([has_tied_modes(search.part) for search in searches])
    is_anchored = is_ok & np.concatenate([s.find_anchored(labelling) for s in searches])
    if is_anchored.any():
        return labelling.with_pivot(answers[is_anchored], sd[is_anchored])
    if 2 * is_tied.sum() < is_ok.sum():
        labelling = labelling.with_pivot(answers[is_ok & ~is_tied], sd[is_ok & ~is_tied])
    return centre_pivot(labelling, modes)


class _TieSearch:
    """One part, with the further modes that searches from proposed points have found."""

    def __init__(self, part: Part, options: Options, given: np.ndarray | None) -> None:
        assert part.bound
        self.bound: Bound = part.bound
        self.options, self.given = replace(options, starts=1), given
        rows = part.rows[np.arange(len(part.rows))]  # a copy
        rows.signature = rows.signature[:, :0]  # it depends on the answer's discrete values
        self.part = replace(part, rows=rows)
        self.initial, self.is_initialised = rows.last.copy(), np.zeros(rows.last.shape, bool)
        if given is not None or self.bound.objective.has_inits:
            self._locate_initial_values()

    def _locate_initial_values(self) -> None:
        """Combine ``init`` with the model's own initial values, as the first start does."""
        objective, rows = self.bound.objective, self.part.rows
        given = np.full(rows.last.shape, np.nan) if self.given is None else self.given
        settings = np.zeros(len(rows), bool), np.zeros(len(rows))
        x, _ = self.bound.map(objective.locate, rows.member, given, *settings)
        self.initial = self.bound.map(objective.declare, rows.member, x)
        self.is_initialised = ~np.isnan(given)
        self.is_initialised[:, objective.owner] |= ~np.isclose(x, objective.default)

    def find_anchored(self, labelling: Labelling) -> np.ndarray:
        """The fits whose initial values favour one of the labellings."""
        is_relevant = (self.is_initialised & labelling.is_compared).any(1)
        return is_relevant & labelling.breaks_symmetry(self.initial)

    def get_sd(self, rows: Rows) -> np.ndarray:
        """NaN where there is none, and zero for an integer, which is compared exactly."""
        sd = rows.sd.copy() if rows.sd.shape[1] else np.full(rows.last.shape, np.nan)
        for name in self.part.discrete:
            sd[:, self.part.entries.spans()[name]] = 0.0
        return sd

    def get_modes(self, rows: np.ndarray) -> TiedModes:
        tied = self.part.others[find_tied_others(self.part)]
        found, counts = rows_with(tied.position, self.part.rows.position[rows])
        fit_of_other = np.arange(len(rows)).repeat(counts)
        chosen = self.part.rows[rows]
        return TiedModes(chosen.last, self.get_sd(chosen), tied.last[found], fit_of_other)

    def align(self, labelling: Labelling) -> None:
        self._find_missing_ties(labelling)
        is_anchored = self.find_anchored(labelling)
        initial = labelling.standardise(self.initial, self.get_sd(self.part.rows))
        pivots = np.where(is_anchored[:, None], initial, labelling.pivot)
        is_movable = has_tied_modes(self.part)
        # A permuted point is only a guess, so the nearest known mode is the fallback.
        for uses_images in (True, False):
            rows = np.flatnonzero(is_movable)
            modes = self.get_modes(rows)
            targets = labelling.find_nearest_mode(modes, pivots[rows])
            if uses_images:
                targets = labelling.find_nearest_image(targets, modes.sd, pivots[rows])
            is_due = ~are_entries_close(targets, modes.answers, modes.sd)
            if uses_images and len(anchored := rows[is_due & is_anchored[rows]]):
                # Distance decides only where init itself leads to no tied mode.
                result = self._search(
                    anchored, None if self.given is None else self.given[anchored]
                )
                is_movable[anchored] = ~self._merge(anchored, result, np.ones(len(anchored), bool))
                is_due &= is_movable[rows]
            if is_due.any():
                result = self._search(rows[is_due], targets[is_due])
                after, before = (
                    labelling.measure_distances(x, modes.sd[is_due], pivots[rows[is_due]])
                    for x in (result.last, modes.answers[is_due])
                )
                self._merge(rows[is_due], result, after < before)

    def _find_missing_ties(self, labelling: Labelling) -> None:
        """Look for a second mode in the fits whose own starts found one only."""

        def search_from(rows: np.ndarray, example: np.ndarray | None) -> None:
            if example is None:
                starts = (
                    labelling.signs[0] * self.part.rows.last[rows][:, labelling.permutations[0]]
                )
            else:
                starts = np.tile(example, (len(rows), 1))
            self._merge(rows, self._search(rows, starts), np.zeros(len(rows), bool))

        for example in [*[None] * bool(len(labelling.permutations)), *labelling.examples]:
            untied = np.flatnonzero(self.part.rows.ok & ~has_tied_modes(self.part))
            if not len(untied):
                return
            search_from(trial := _spread_evenly(untied, _TRIAL_SIZE), example)
            if len(untied) > len(trial) and has_tied_modes(self.part)[trial].any():
                search_from(np.setdiff1d(untied, trial), example)

    def _search(self, rows: np.ndarray, starts: np.ndarray | None) -> Rows:
        """One certified search for each of ``rows``."""
        old = self.part.rows
        bound = replace(self.bound, stack=self.bound.stack[old.member[rows]])
        keep_cov = bool(old.cov_root.shape[-1])
        unit = Unit(bound.stack, old.position[rows], starts, keep_cov, bound=bound)
        result = fit_unit(bound.objective.model, self.options, unit).rows
        result.member = old.member[rows]
        return result

    def _merge(self, rows: np.ndarray, result: Rows, is_preferred: np.ndarray) -> np.ndarray:
        """Record the results that are as high as the answers, and return which those are.

        A result replaces its answer if it is higher, or if it ties and ``is_preferred``.
        """
        part, old = self.part, self.part.rows[rows]
        part.rows.n_evals[rows] = result.n_evals = old.n_evals + result.n_evals
        is_tied = result.ok & are_tied(result.log_density, old.log_density)
        is_higher = result.ok & ~is_tied & (result.log_density > old.log_density)
        sd = self.get_sd(result)
        is_new = (is_tied | is_higher) & ~are_entries_close(old.last, result.last, sd)
        replaces = is_new & (is_preferred | is_higher)

        listed, counts = rows_with(part.others.position, old.position)
        owner = np.arange(len(rows)).repeat(counts)
        is_repeat = is_new[owner] & part.others.ok[listed]
        is_repeat &= are_entries_close(part.others.last[listed], result.last[owner], sd[owner])
        is_kept = np.ones(len(part.others), bool)
        is_kept[listed[is_repeat]] = False
        others = Points.join([old[replaces], result[is_new & ~replaces], part.others[is_kept]])
        part.others = others[np.argsort(others.position, kind="stable")]

        part.rows[rows[replaces]] = result[replaces]
        _, mode_counts = rows_with(part.others.position[part.others.ok], old.position[is_new])
        part.rows.message[rows[is_new]] = messages.recount_rivals(
            part.rows.message[rows[is_new]], old.message[is_new], mode_counts
        )
        return is_tied | is_higher
