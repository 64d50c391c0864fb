"""The mode beside the posterior's mean and median."""

from collections import Counter
from typing import Any

import jax
import numpy as np

from jaxmap.batch.lanes import map_points
from jaxmap.data.grouping import whole_number
from jaxmap.errors import ModelError, optional
from jaxmap.fitting import tables
from jaxmap.fitting.compiled import Bound
from jaxmap.fitting.options import Options
from jaxmap.fitting.parts import Part, Points
from jaxmap.fitting.progress import progress
from jaxmap.fitting.status import Status
from jaxmap.memory import check_memory
from jaxmap.model.snapshot import cached
from jaxmap.posterior import plots
from jaxmap.posterior.diagnostics import Summary
from jaxmap.posterior.gaussian import Gaussians, unconstrained_fits
from jaxmap.posterior.laplace import Laplace
from jaxmap.posterior.mode_mixture import MAX_SAMPLED_MODES, Coverage, include_other_modes
from jaxmap.posterior.report import Report, Values, blocks
from jaxmap.posterior.sampling import LEAST_ESS_PER_CHAIN, WORST_R_HAT, Sampled, sample

LARGE_GAP = 0.25  # in sd

_SCREENING_DRAWS = 400
_HIGHER = 1e-3  # in log density
_LEAST_PARALLEL_CHAINS = 16  # fewer run faster one at a time than in lanes
_SHOWN_SHARE = 0.005  # a smaller share of the mass in other modes would print as 0%
_SEPARATE_MODES = (
    "The chains do not move freely between the known modes, so the draws from each are weighted by "
    "an approximation of its mass. If the modes only exchange labels, order the parameters."
)
_WORKING_COPIES = 12  # of one fit's draws, while they are sampled, ranked and transformed


class CrossCheck(Report):
    """``mean``, ``median``, ``sd``, ``gap``, ``mcse``, ``r_hat``, ``ess`` and ``draws`` are dicts
    by parameter. ``draws`` has axes for the chain and the draw, after any batch axis. ``density``
    says in words what was sampled."""

    def __init__(
        self, fit: Any, draws: int, chains: int, seed: int, max_fits: int | None, keep: bool | None
    ) -> None:
        super().__init__(fit, "cross_check")
        self.refuse_discrete()
        shape = whole_number("chains", chains), whole_number("draws", draws, 10)
        seed, keep = whole_number("seed", seed, 0), self.is_one if keep is None else keep
        largest = max(part.entries.size for part in self.parts)
        chains, draws = shape
        copies = _WORKING_COPIES + len(self.batch) * bool(keep)
        check_memory("draws", draws, copies * chains * draws * largest)
        self.centred, chosen = self._choose(max_fits, seed)
        self.flat_draws = self.blank(*shape) if keep else None
        flat = {field: self.blank() for field in (*Summary._fields, "gap")}
        count = len(self.batch)
        self._divergences, self._higher = np.zeros(count, int), np.zeros(count, bool)
        self._verdict = np.where(self.batch.status == Status.INVALID, "unreliable", "unchecked")
        self._message = np.where(
            self._verdict == "unchecked",
            "NUTS was not run, to keep within max_fits.",
            self.batch.message,
        )
        with progress(int(chosen.sum()), "Sampling") as advance:
            for number, (part, centred) in enumerate(
                zip(self.parts, self.centred.parts, strict=True)
            ):
                if not len(due := np.flatnonzero(chosen[part.rows.position])):
                    continue
                gaussians = Gaussians(centred, self.purpose, self.bound(centred).engine.is_dense)
                others = Points.join([part.others, centred.others])
                others = others[np.argsort(others.position, kind="stable")]
                others = others[others.ok]
                mode_count = min(np.bincount(others.position).max(initial=0) + 1, MAX_SAMPLED_MODES)
                for rows in blocks(due, mode_count * draws * chains * part.entries.size, 1 << 21):
                    with np.errstate(all="ignore"):
                        found, coverage = self._sample(gaussians, others, rows, shape, seed)
                        flat["gap"][number][rows] = self._judge(part, rows, found, coverage)
                    for field in Summary._fields:
                        flat[field][number][rows] = getattr(found, field)
                    if self.flat_draws:
                        self.flat_draws[number][rows] = found.entries
                    advance(len(rows))
        self.summaries = {field: self.by_parameter(values) for field, values in flat.items()}
        self.mean, self.median, self.sd, self.mcse, self.r_hat, self.ess, self.gap = map(
            self.shown, self.summaries.values()
        )
        self.draws = self.shown(self.by_parameter(self.flat_draws)) if self.flat_draws else None
        self.divergences, self.found_higher = (
            self.shown(self._divergences),
            self.shown(self._higher),
        )
        self.verdict, self.message = self.shown(self._verdict), self.shown(self._message)
        self.checked = self.shown(chosen)
        self.density = _describe_density(self.batch.origin.options)

    def _choose(self, max_fits: int | None, seed: int) -> tuple[Any, np.ndarray]:
        """The fits in unconstrained coordinates, and which to sample: those least like a normal."""
        chosen = self.batch.status != Status.INVALID
        centred = unconstrained_fits(self.batch, self.purpose)
        if max_fits is None or whole_number("max_fits", max_fits, 0) >= chosen.sum():
            return centred, chosen
        screen = Laplace(centred, _SCREENING_DRAWS, seed)
        k = np.where(chosen, np.nan_to_num(screen.all_pareto_k, nan=np.inf), -np.inf)
        chosen[np.argsort(-k, kind="stable")[max_fits:]] = False
        return centred, chosen

    def _sample(
        self,
        gaussians: Gaussians,
        others: Points,
        rows: np.ndarray,
        shape: tuple[int, int],
        seed: int,
    ) -> tuple[Sampled, Coverage]:
        """Draws of ``shape``, by chain and draw, from every known mode of some rows."""
        (chains, draws), positions = shape, gaussians.part.rows.position[rows]
        rngs = [np.random.default_rng([seed, index]) for index in self.batch.index[positions]]
        is_sequential = len(self.batch) * chains < _LEAST_PARALLEL_CHAINS

        def run_chains(modes: Gaussians, mode_rows: np.ndarray, fits: np.ndarray) -> Sampled:
            return sample(modes, mode_rows, draws, chains, [rngs[i] for i in fits], is_sequential)

        sampled = run_chains(gaussians, rows, np.arange(len(rows)))
        own = gaussians.part.select(rows, positions)
        return sampled, include_other_modes(sampled, own, others, self.centred.origin, run_chains)

    def _judge(
        self, part: Part, rows: np.ndarray, found: Sampled, coverage: Coverage
    ) -> np.ndarray:
        """Record the verdicts on some rows, and return their gaps."""
        mode, at = part.rows.mode[rows], part.rows.position[rows]
        gap = (mode - found.median) / found.sd
        gap[np.isnan(found.ess) & np.isclose(mode, found.median, 1e-12, 0)] = 0.0
        if not self.batch.origin.options.marginalize:  # a marginal has no height at a joint draw
            bound, points = self.bound(part), found.entries.reshape(len(rows), -1, mode.shape[1])
            heights = bound.map(_highest(bound), part.rows.member[rows], points)
            self._higher[at] = heights > part.rows.log_density[rows] + _HIGHER
        self._divergences[at] = found.divergences
        agrees = np.all(np.abs(gap) < LARGE_GAP, 1) & ~self._higher[at]
        is_reliable = found.is_reliable() & coverage.is_complete
        self._verdict[at] = np.where(
            is_reliable, np.where(agrees, "agrees", "differs"), "unreliable"
        )
        labels = part.entries.labels()
        for row, position in enumerate(at):
            if is_reliable[row]:
                text = _on_gaps(labels, gap[row])
            elif coverage.is_complete[row] or found.gave_up[row]:
                text = _on_chains(labels, found, row)
            else:
                text = _SEPARATE_MODES
            if coverage.own_share[row] < 1 - _SHOWN_SHARE:
                text += f" The fit's own mode has about {coverage.own_share[row]:.0%} of the mass."
            if not self.batch.origin.options.prior:
                text += " The draws include the prior, which the fit left out."
            if self._higher[position]:
                text += (
                    " A draw has a higher density than the mode, so that is not the global mode. "
                    "Fit again with more starts, or with a draw as init."
                )
            self._message[position] = text
        return gap

    def heading(self) -> str:
        counts = Counter(self._verdict.tolist())
        result = f"{self.verdict}: {self.message}" if self.is_one else tables.summary(counts)
        return f"{result}\nNUTS sampled {self.density}."

    def columns(self) -> Values:
        per_fit = {
            "status": self.batch.status,
            "verdict": self._verdict,
            "divergences": self._divergences,
        }
        order = "median", "mean", "sd", "gap", "mcse", "r_hat", "ess"
        return self.table(
            per_fit, {"mode": self.batch.mode} | {f: self.summaries[f] for f in order}
        )

    def preview(self) -> Values:
        if self.is_one:
            return self.columns()
        fields = {"mode": self.batch.mode} | {
            f: self.summaries[f] for f in ("median", "mean", "gap")
        }
        columns = self.table({"verdict": self._verdict}, fields)
        return dict(list(columns.items())[: len(self.batch.keys) + 13])

    def plot(self) -> Any:
        """Each marginal with its modes, median and mean; for a batch, the gaps."""
        if self.is_one and self.draws:
            modes = {"unconstrained": self.centred[0].mode}
            return plots.marginals(self.batch, self.draws, modes)
        return plots.gaps(self.summaries["gap"], self._verdict, LARGE_GAP)

    def to_arviz(self) -> Any:
        """The draws, as ArviZ's container. A batch has ``fit`` as its third dimension.

        xarray reserves the slash, so the scoped name ``a/mu`` becomes ``a.mu``. A name that is
        taken, by another parameter or by a dimension, gains underscores.
        """
        if self.draws is None or any(isinstance(value, list) for value in self.draws.values()):
            raise ModelError(
                "to_arviz needs draws of one shape: pass keep_draws=True to cross_check."
            )
        arviz = optional("arviz", "to_arviz")
        dimensions = ["chain", "draw"] if self.is_one else ["chain", "draw", "fit"]
        draws: Values = dict.fromkeys(dimensions)
        for name in sorted(self.draws, key=lambda name: "/" in name):  # plain names stay unchanged
            values = self.draws[name] if self.is_one else np.moveaxis(self.draws[name], 0, 2)
            tables.add_column(draws, name.replace("/", "."), values)
        draws = {name: values for name, values in draws.items() if name not in dimensions}
        dims = None if self.is_one else {name: ["fit"] for name in draws}
        return arviz.from_dict({"posterior": draws}, dims=dims)


def _describe_density(options: Options) -> str:
    """NUTS always samples the joint posterior, which is not always what the fit maximised."""
    text = "the posterior, with its prior"
    if options.marginalize:
        text += f", jointly with the marginalized {', '.join(options.marginalize)}"
    return text if options.prior else f"{text}; the fit maximised the likelihood (prior=False)"


def _highest(bound: Bound) -> Any:
    """A function that gives the highest density, in the fit's own coordinates, among some draws."""
    objective = bound.objective

    def highest(points: jax.Array, data: Any) -> jax.Array:
        heights = map_points(lambda e: objective.log_density(e, data), points, objective.work)
        return jax.numpy.nanmax(heights)

    return cached(objective.model, (_highest, objective), lambda: highest)


def _on_gaps(labels: list[str], gap: np.ndarray) -> str:
    if np.isnan(gap).any():
        return f"{labels[np.isnan(gap).argmax()]} has no mode to compare. Use its median or mean."
    worst = int(np.abs(gap).argmax())
    if abs(gap[worst]) < LARGE_GAP:
        return f"Every mode is within {LARGE_GAP} sd of its median."
    return (
        f"The mode of {labels[worst]} is {abs(gap[worst]):.2f} sd "
        f"{'above' if gap[worst] > 0 else 'below'} its median, so it is not a typical value. Use "
        "the median, or try coordinates='unconstrained'."
    )


def _on_chains(labels: list[str], found: Sampled, row: int) -> str:
    r_hat, ess = np.nan_to_num(found.r_hat[row]), np.nan_to_num(found.ess[row], nan=np.inf)
    if found.gave_up[row] or not np.isfinite(found.sd[row]).all():
        return "NUTS ran out of steps, as it does on an improper posterior. Add proper priors."
    if found.divergences[row]:
        return (
            f"NUTS had {found.divergences[row]} divergences, so it may have missed part of the "
            "posterior, such as a funnel. Try a non-centred form or firmer priors."
        )
    if r_hat.max() > WORST_R_HAT:
        return (
            f"The chains disagree on {labels[r_hat.argmax()]} (R-hat {r_hat.max():.3f}). Look for "
            "several modes, or ask for more draws."
        )
    return (
        f"{labels[ess.argmin()]} has fewer than {LEAST_ESS_PER_CHAIN} effective draws a chain. Ask "
        "for more draws."
    )


def cross_check(
    fit: Any,
    *,
    draws: int = 1000,
    chains: int = 4,
    seed: int = 0,
    max_fits: int | None = None,
    keep_draws: bool | None = None,
) -> CrossCheck:
    """Sample each posterior with NumPyro's NUTS, and set the mode beside the mean and median.

    Args:
        draws: for each chain, after warm-up.
        max_fits: sample only this many fits of a batch, those with the worst Pareto k. The verdict
            on the others is ``"unchecked"``.
        keep_draws: by default, true for one fit and false for a batch.
    """
    return CrossCheck(fit, draws, chains, seed, max_fits, keep_draws)
