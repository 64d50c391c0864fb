"""A quantity at the mode, beside its average over the posterior."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmap.data.grouping import whole_number
from jaxmap.errors import ModelError
from jaxmap.fitting import tables
from jaxmap.fitting.parts import Part
from jaxmap.fitting.progress import progress
from jaxmap.fitting.refit import refit
from jaxmap.fitting.results import Fit, Fits, gather_named
from jaxmap.memory import check_memory
from jaxmap.model.snapshot import ModelSnapshot
from jaxmap.posterior.cross_check import CrossCheck
from jaxmap.posterior.gaussian import Gaussians
from jaxmap.posterior.laplace import COPIES_PER_DRAW, Laplace
from jaxmap.posterior.prediction.assembly import Assembly
from jaxmap.posterior.prediction.draws import (
    Method,
    NormalSampler,
    PosteriorSampler,
    Sampler,
    StoredSampler,
)
from jaxmap.posterior.prediction.evaluation import Summary
from jaxmap.posterior.prediction.model import UNNAMED, PredictionModel, Quantity
from jaxmap.posterior.prediction.new_data import DataSets, NewData
from jaxmap.posterior.prediction.replacement import Training
from jaxmap.posterior.prediction.tiles import plan_tilings
from jaxmap.posterior.report import PREVIEW_COLUMNS, Report, Values, blocks, check_level, valid_rows

_DESCRIPTIONS = {
    Method.WALD: "Wald draws",
    Method.LAPLACE: "Laplace draws",
    Method.IMPORTANCE: "Laplace draws reweighted by importance sampling",
    Method.NUTS: "NUTS draws",
}


class Prediction(Report):
    """``at_mode``, ``mean``, ``lower`` and ``upper`` are arrays if ``fn`` returns one, and
    otherwise dicts by name. ``method`` says where each fit's draws came from. Where numbers are
    NaN for lack of a mode, of draws or of valid data, ``ok`` is false and ``message`` says why."""

    def __init__(
        self,
        fit: Fit | Fits,
        fn: Quantity | None,
        data: Any,
        posterior: CrossCheck | Laplace | None,
        level: float,
        draws: int,
        seed: int,
    ) -> None:
        super().__init__(fit, "predict")
        self.refuse_discrete()
        check_level(level)
        self.level, self.fn, self.seed = level, fn, whole_number("seed", seed, 0)
        self.posterior = None if posterior is None else self._check_posterior(posterior)
        self.n_draws = whole_number("draws", draws, 2)
        if isinstance(posterior, CrossCheck) and posterior.flat_draws:
            self.n_draws = int(np.prod(posterior.flat_draws[0].shape[1:3]))
        # Importance sampling and NUTS both make twice the draws that they keep.
        entry_count = max(part.entries.size for part in self.parts) + 1
        check_memory("draws", self.n_draws, 2 * COPIES_PER_DRAW * self.n_draws * entry_count)
        self._method = np.full(len(self.batch), Method.NONE.value, object)
        self._message = np.where(self.batch.ok, "", self.batch.message)

        if not any(len(valid_rows(part)) for part in self.parts):
            raise ModelError("Every fit is invalid, so there is nothing to predict from.")

        # Mistakes in the call are raised before any time goes into draws.
        self._new_data = NewData(data, self.batch, self.is_one)
        with jax.enable_x64():
            assemblies = [list(self._plan(part)) for part in self.parts]
        if not any(assemblies):
            raise ModelError(f"No fit has valid data to predict on. {self._message[0]}")
        self._summarise(assemblies)
        pieces = [
            (part.rows.position[rows], quantities)
            for part, listed in zip(self.parts, assemblies, strict=True)
            for assembly in listed
            for rows, quantities in assembly.collect()
        ]
        self._fields = {
            field: gather_named(
                len(self.batch),
                [(at, {n: v[index] for n, v in quantities.items()}) for at, quantities in pieces],
            )
            for index, field in enumerate(Summary._fields)
        }
        self.at_mode, self.mean, self.lower, self.upper = (
            self.shown(values).get(UNNAMED, self.shown(values)) for values in self._fields.values()
        )
        self.method, self.message = self.shown(self._method), self.shown(self._message)
        self.ok = self.shown(self._message == "")

    def _check_posterior(self, posterior: object) -> CrossCheck | Laplace:
        if not isinstance(posterior, CrossCheck | Laplace):
            raise ModelError("posterior must be the result of jm.cross_check or jm.laplace.")
        theirs = posterior.batch
        if theirs.origin is not self.batch.origin or not np.array_equal(
            theirs.index, self.batch.index
        ):
            raise ModelError("posterior was made from another fit.")
        if isinstance(posterior, CrossCheck) and not posterior.flat_draws:
            raise ModelError("posterior has no draws. Pass keep_draws=True to jm.cross_check.")
        return posterior

    def _plan(self, part: Part) -> Iterator[Assembly]:
        if not len(rows := valid_rows(part)):
            return
        bound = self.bound(part)
        source = PredictionModel(bound.objective, self.fn)
        model, stack = ModelSnapshot(source), bound.stack
        members, positions = stack.members[part.rows.member[rows]], part.rows.position[rows]
        collected = [DataSets(stack.batch, members, np.arange(len(rows)))]
        if self._new_data.data is not None:
            training = Training(source, bound.objective.program, stack.batch, members)
            collected = list(self._new_data.collect(model, training, positions))
        for data_sets in collected:
            batch, fit_rows = data_sets.batch, rows[data_sets.fit_indices]
            faults = batch.faults[data_sets.members]
            is_valid, is_moved = np.equal(faults, None), data_sets.original_rows is not None
            self._report_faults(part.rows.position[fit_rows[~is_valid]], faults[~is_valid])
            members = data_sets.members[is_valid]
            for indices, tiling in plan_tilings(model, batch, members, self.n_draws, is_moved):
                own_rows = fit_rows[is_valid][indices]
                yield Assembly(model, tiling, own_rows, data_sets.original_rows, self.n_draws)

    def _report_faults(self, positions: np.ndarray, causes: Sequence[str] | np.ndarray) -> None:
        """Invalid new data is an error for one fit, as it is in training."""
        if len(positions) and self.is_one and self._new_data.data is not None:
            raise ModelError(f"In the new data: {causes[0]}")
        self._add_messages(positions, np.array(causes, object))

    def _add_messages(self, positions: np.ndarray, messages: np.ndarray) -> None:
        earlier = self._message[positions]
        is_new = (messages != "") & (messages != earlier)
        joined = np.where(earlier == "", messages, earlier + " " + messages)
        self._message[positions[is_new]] = joined[is_new]

    def _summarise(self, assemblies: list[list[Assembly]]) -> None:
        rng = np.random.default_rng([self.seed, 3])
        total = sum(len(assembly.rows) for listed in assemblies for assembly in listed)
        with progress(total, "Predicting") as advance:
            for number, (part, listed) in enumerate(zip(self.parts, assemblies, strict=True)):
                if not listed:
                    continue
                sampler, modes = self._create_sampler(number), part.rows.mode
                planned = np.sort(np.concatenate([assembly.rows for assembly in listed]))
                for rows in blocks(planned, self.n_draws * part.entries.size):
                    draws = sampler.draw(rows, advance)
                    self._method[part.rows.position[rows]] = draws.method
                    self._add_messages(part.rows.position[rows], draws.message)
                    for assembly in listed:
                        assembly.summarise(rows, modes[rows], draws.entries, self.level, rng)
                for assembly in listed:
                    rows, causes = assembly.explain_faults()
                    self._report_faults(part.rows.position[rows], causes)

    @cached_property
    def _centred(self) -> Fits:
        return refit(self.batch, self.purpose, coordinates="unconstrained")

    def _create_sampler(self, number: int) -> Sampler:
        posterior, positions = self.posterior, self.parts[number].rows.position
        if isinstance(posterior, CrossCheck):
            assert posterior.flat_draws
            has_no_verdict = np.isin(posterior.verdict, ("unreliable", "unchecked"))
            messages = np.atleast_1d(np.where(has_no_verdict, posterior.message, ""))
            return StoredSampler(posterior.flat_draws[number], messages[positions].astype(object))
        has_prior = self.batch.origin.options.prior
        if posterior is not None:
            gaussians = posterior.gaussians[number]
        elif has_prior:
            part, indices = self._centred.parts[number], self.batch.index[positions]
            return PosteriorSampler(part, self.n_draws, self.seed, indices)
        else:
            gaussians = Gaussians(self._centred.parts[number], self.purpose)
        assert gaussians
        method = Method.LAPLACE if has_prior else Method.WALD
        return NormalSampler(gaussians, self.n_draws, self.seed, method)

    def heading(self) -> str:
        heading = f"At the mode, beside the mean and {100 * self.level:g}% interval"
        if not self.is_one:
            return f"{heading}. Draws for {tables.summary(Counter(self._method.tolist()))}"
        if self.method != Method.NONE:
            heading += f" over {_DESCRIPTIONS[self.method]}"
        return f"{heading}. {self.message}" if self.message else heading

    def _tabulate(self, per_fit: Values) -> Values:
        fields = {
            field: {"value" if name == UNNAMED else name: v for name, v in values.items()}
            for field, values in self._fields.items()
        }
        return self.table({"status": self.batch.status} | per_fit, fields, "quantity")

    def columns(self) -> Values:
        return self._tabulate({})

    def preview(self) -> Values:
        return dict(list(self._tabulate({"method": self._method}).items())[:PREVIEW_COLUMNS])


def predict(
    fit: Fit | Fits,
    fn: Quantity | None = None,
    *,
    data: Any = None,
    posterior: CrossCheck | Laplace | None = None,
    level: float = 0.9,
    draws: int = 1000,
    seed: int = 0,
) -> Prediction:
    """A function of the parameters at the mode (the plug-in), beside its average over draws.

    Each fit's Laplace draws are reweighted if their Pareto k allows, and replaced by NUTS's if not.
    After ``prior=False`` they are Wald's, as they are.

    Args:
        fn: ``fn(p, data)`` returns an array or a dict of them. Without it, a NumPyro model's
            observed sites are drawn, and the interval is that of a new observation.
        data: a dict of entries that replace the fit's own, or a frame or file with every per-row
            input. For a batch, a dict's arrays may have a leading batch axis, a list has a dict
            for each fit, and a frame has the same keys.
        posterior: a cross-check, all of whose draws are used; or a Laplace approximation, whose
            draws are used unchecked.
    """
    if not (fn is None or callable(fn)):
        raise ModelError("fn must be a function of (p, data). Give new data as data=...")
    return Prediction(fit, fn, data, posterior, level, draws, seed)
