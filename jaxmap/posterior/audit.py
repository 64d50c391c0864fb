"""How much of a mode is the prior's doing, and how much the coordinate's."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jaxmap.fitting import afterwards
from jaxmap.fitting.parts import Part
from jaxmap.fitting.refit import refit
from jaxmap.fitting.results import Fit, Fits
from jaxmap.marginal.objective import Marginal
from jaxmap.model.entry_bounds import get_base_support
from jaxmap.model.model import Run, Site, Supply
from jaxmap.model.objective import Objective
from jaxmap.model.snapshot import cached
from jaxmap.model.substitutes import with_fast_special
from jaxmap.model.supports import chart_for
from jaxmap.model.terms import LIKELIHOOD, log_terms
from jaxmap.posterior.report import Report, Values
from jaxmap.solve.box import EDGE_GAP

LARGE_SHARE = 0.25
LARGE_SHIFT = 0.5  # in sd

_SHIFT = "<shift>"
_SYMMETRIC_SUPPORTS = tuple(
    map(
        type,
        (constraints.positive_definite, constraints.positive_semidefinite, constraints.corr_matrix),
    )
)


class Audit(Report):
    """Dicts by parameter:

    ``prior_share``: the prior's part of the second derivative of the log joint in that entry.
    ``ml_shift``: the mode minus the maximum-likelihood estimate, in sd.
    ``coordinate_shift``: the mode in unconstrained coordinates minus the declared one, in sd.
    """

    def __init__(self, fit: Fit | Fits) -> None:
        super().__init__(fit, "audit")
        likeliest = refit(self.batch, self.purpose, coordinates="declared", prior=False)
        declared, unconstrained = (
            refit(self.batch, self.purpose, coordinates=coordinates, prior=True)
            for coordinates in ("declared", "unconstrained")
        )
        own = self.batch if self.batch.origin.options.prior else declared
        shares, ml_shifts, moves = self.blank(), self.blank(), self.blank()
        for number, part in enumerate(own.parts):
            if not afterwards.is_fitted(part):
                continue
            ml, plain, free = (fits.parts[number] for fits in (likeliest, declared, unconstrained))
            # A pinned entry has no sd of its own, so another fit's has to serve.
            sd = afterwards.standard_deviations(part)
            for other in (free, ml):
                sd = np.where(np.isnan(sd), afterwards.standard_deviations(other), sd)
            shares[number] = self._compute_prior_share(part)
            ml_shifts[number] = _in_sd(part.rows.mode - ml.rows.mode, sd)
            moves[number] = _in_sd(free.rows.mode - plain.rows.mode, sd)
        flat = {"prior_share": shares, "ml_shift": ml_shifts, "coordinate_shift": moves}
        self._fields = {"mode": own.mode} | {name: self.by_parameter(v) for name, v in flat.items()}
        _, self.prior_share, self.ml_shift, self.coordinate_shift = map(
            self.shown, self._fields.values()
        )
        texts = [_sentences(*some) for some in zip(own.parts, *flat.values(), strict=True)]
        self._message = self.by_fit(texts)
        self.message = self.shown(self._message)

    def _compute_prior_share(self, part: Part) -> np.ndarray:
        bound, rows = self.bound(part), part.rows
        objective = bound.objective
        function = cached(objective.model, (Audit, objective), lambda: _Curvatures(objective))
        prior, total = np.moveaxis(bound.map(function, rows.member, rows.mode), -1, 0)
        share = np.full(rows.mode.shape, np.nan)
        with np.errstate(all="ignore"):
            share[:, function.indices] = prior / total + 0.0
        # An entry that its support fixes, as on the diagonal of a correlation, has an sd of zero.
        return np.where(afterwards.standard_deviations(part) > 0, share, np.nan)

    def heading(self) -> str:
        if self.is_one:
            return self.message or "Neither the prior nor the coordinate moves this mode much."
        return f"{np.count_nonzero(self._message):,} of {len(self.batch):,} fits have a message."

    def columns(self) -> Values:
        columns = self.table({"status": self.batch.status}, self._fields)
        return columns if self.is_one else columns | {"message": self._message}

    def preview(self) -> Values:
        return {name: values for name, values in super().preview().items() if name != "message"}


def _in_sd(gap: np.ndarray, sd: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(gap == 0, 0.0, gap / sd)


class _Curvatures:
    """The second derivatives of the log prior and the log joint in each declared entry.

    The other entries stay fixed, so a constraint that ties them together changes nothing.
    ``indices`` are the entries, which leave out those that were marginalized.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        spans = objective.entries.spans()
        self.indices = np.r_[*(spans[name] for name in objective.spans)]

    def __call__(self, entries: jax.Array, data: Values) -> jax.Array:
        objective = self.objective
        derivative = jax.jacrev if objective.is_reverse_only else jax.jacfwd
        x = objective.locate(entries, False, EDGE_GAP, data)[0]
        x = jnp.where(x == 0, EDGE_GAP, x)  # NumPyro's derivatives at exactly zero can be wrong
        if isinstance(objective, Marginal):
            compute, point = self._compute_marginal_terms, objective.declare(x, data)
        else:
            compute, point = with_fast_special(self._compute_terms), self._place_inside(x, data)

        def compute_along(index: jax.Array) -> jax.Array:
            def compute_at(step: jax.Array) -> jax.Array:
                return compute(point.at[index].add(step), data)

            return derivative(derivative(compute_at))(jnp.zeros(()))

        return jax.lax.map(compute_along, jnp.asarray(self.indices))

    def _place_inside(self, x: jax.Array, data: Values) -> jax.Array:
        """The entries at ``x``, held off the edges where a density is not finite."""

        def supply(site: Site) -> jax.Array:
            return chart_for(site).place(x[self.objective.spans[site.name]]).value

        return _join_entries(self.objective.run(supply, data))

    def _run_at(self, entries: jax.Array, data: Values) -> Run:
        params = self.objective.params(entries)

        def supply(site: Site) -> jax.Array:
            value = params[site.name]
            is_symmetric = isinstance(get_base_support(site), _SYMMETRIC_SUPPORTS)
            return (value + value.mT) / 2 if is_symmetric else value

        return self.objective.run(supply, data)

    def _compute_terms(self, entries: jax.Array, data: Values) -> jax.Array:
        run = self._run_at(entries, data)
        priors = [t for name, t in log_terms(run, True).items() if not name.startswith(LIKELIHOOD)]
        prior = sum(map(jnp.sum, priors), jnp.zeros(()))
        return jnp.stack([prior, self.objective.log_joint(run, data)])

    def _compute_marginal_terms(self, entries: jax.Array, data: Values) -> jax.Array:
        """A marginal density takes a point of the box, which cannot leave a simplex.

        The rest of the step travels with the data, and is added as the model gets each value.
        """
        objective, entries = self.objective, _join_entries(self._run_at(entries, data))

        def run_shifted(supply: Supply, data: Values) -> Run:
            shifts = objective.entries.split(data[_SHIFT])
            return objective.run(
                lambda site: (
                    supply(site) + (shifts[site.name] if site.name in objective.spans else 0)
                ),
                data,
            )

        shifted = copy.copy(objective)
        shifted.run = run_shifted  # type: ignore[method-assign]
        x = objective.locate(entries, False, EDGE_GAP, data)[0]
        shift = entries - objective.declare(x, data)
        # Only the derivatives count: a value of rounding error could push an entry off its edge.
        shift -= jax.lax.stop_gradient(shift)
        return jnp.cumsum(shifted.log_prior_and_likelihood(x, data | {_SHIFT: shift}))


def _join_entries(run: Run) -> jax.Array:
    return jnp.concatenate([value.ravel().astype(float) for value in run.params.values()])


def _sentences(part: Part, share: np.ndarray, ml_shift: np.ndarray, move: np.ndarray) -> np.ndarray:
    """For each fit, a sentence on the worst entry of each measure that is large."""
    labels, known = part.entries.labels(), part.rows.known
    texts = np.where(known.any(1), "", part.rows.message)
    measures = [
        (share > LARGE_SHARE, share, "The prior supplies {value:.0%} of the curvature of {name}."),
        (
            np.abs(ml_shift) > LARGE_SHIFT,
            ml_shift,
            "The prior moves {name} by {value:+.2f} sd from maximum likelihood.",
        ),
        (
            known & np.isnan(ml_shift),
            known,
            "The data alone give {name} no estimate: it rests on the prior.",
        ),
        (
            np.abs(move) > LARGE_SHIFT,
            move,
            "The mode of {name} moves by {value:+.2f} sd in unconstrained coordinates.",
        ),
        (
            known & np.isnan(move),
            known,
            "{name} has a mode in only one of declared and unconstrained coordinates.",
        ),
    ]
    for is_large, values, sentence in measures:
        worst = np.argmax(np.where(is_large, np.abs(values), -1), 1)
        for row in np.flatnonzero(is_large.any(1)):
            found = sentence.format(name=labels[worst[row]], value=values[row, worst[row]])
            texts[row] = f"{texts[row]} {found}".lstrip()
    return texts


def audit(fit: Fit | Fits) -> Audit:
    """For each parameter: the prior's share of the curvature, the shift from maximum likelihood,
    and how far the mode moves between declared and unconstrained coordinates.

    The model must return ``Terms``. ``message`` has a sentence for each figure that is large.
    """
    return Audit(fit)
