"""The Laplace approximation: a normal distribution at the mode in unconstrained coordinates."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from jaxmap.data.grouping import whole_number
from jaxmap.fitting import afterwards, tables
from jaxmap.fitting.parts import CODE, Part
from jaxmap.fitting.refit import refit
from jaxmap.fitting.results import Fit, Fits
from jaxmap.fitting.status import Status
from jaxmap.memory import check_memory
from jaxmap.posterior.gaussian import Gaussians, generate_normal_points, get_entry_bounds
from jaxmap.posterior.importance import POOR_K, estimate_pareto_k, get_k_threshold
from jaxmap.posterior.report import Report, Values, blocks, check_level

__all__ = ["POOR_K", "Laplace", "laplace"]

COPIES_PER_DRAW = 6  # of a fit's draws that exist at once, from the normal points to the result

# An interval that comes from draws has this many beyond each limit, which puts the standard error
# of the tail's mass at 5% of it or less. Extreme levels get fewer where memory would run out.
_TAIL_DRAWS = 400
_MIN_INTERVAL_DRAWS = 1 << 13
_MAX_INTERVAL_VALUES = 1 << 24


class Laplace(Report):
    """Every number is NaN for a fit whose ``ok`` is false, and ``message`` says why.

    After ``prior=False`` this is the estimate's asymptotic distribution, which gives Wald
    intervals. There is then no posterior, so ``log_evidence`` and ``pareto_k`` are NaN.
    """

    def __init__(self, fit: Fit | Fits, draws: int, seed: int) -> None:
        super().__init__(fit, "laplace")
        self.refuse_discrete()
        self.n_draws, self.seed = whole_number("draws", draws, 50), whole_number("seed", seed, 0)
        self._entry_count = max(part.entries.size for part in self.parts)
        check_memory("draws", self.n_draws, COPIES_PER_DRAW * self.n_draws * self._entry_count)
        self.k_threshold = get_k_threshold(self.n_draws)
        self.is_wald = not self.batch.origin.options.prior
        self.centred = refit(self.batch, self.purpose, coordinates="unconstrained")
        self.gaussians = [
            Gaussians(part, self.purpose) if afterwards.is_fitted(part) else None
            for part in self.centred.parts
        ]
        flags = [
            gaussians.ok if gaussians else np.zeros(len(part.rows), bool)
            for part, gaussians in zip(self.parts, self.gaussians, strict=True)
        ]
        pairs = list(zip(self.centred.parts, flags, strict=True))
        self.all_ok: np.ndarray = self.by_fit(flags)
        self._mode = self.by_parameter(
            [np.where(ok[:, None], part.rows.mode, np.nan) for part, ok in pairs]
        )
        self.ok, self.mode = self.shown(self.all_ok), self.shown(self._mode)
        self.message = self.shown(
            self.by_fit([explain_gaussians(part, ok, self.is_wald) for part, ok in pairs])
        )

    def _iterate_blocks(self, draw_count: int) -> Iterator[tuple[int, Gaussians, np.ndarray]]:
        """Blocks of rows that are ok, small enough to hold ``draw_count`` draws each."""
        for number, gaussians in enumerate(self.gaussians):
            if gaussians:
                values_per_row = draw_count * gaussians.part.entries.size
                for rows in blocks(np.flatnonzero(gaussians.ok), values_per_row):
                    yield number, gaussians, rows

    def _create_blank_scalars(self) -> list[np.ndarray]:
        return [np.full(len(part.rows), np.nan) for part in self.parts]

    @cached_property
    def all_log_evidence(self) -> np.ndarray:
        evidence = self._create_blank_scalars()
        for values, gaussians in zip(evidence, self.gaussians, strict=True):
            if gaussians and not self.is_wald:
                total = gaussians.part.rows.log_density + gaussians.compute_log_volume()
                values[:] = np.where(gaussians.ok, total, np.nan)
        return self.by_fit(evidence)

    @cached_property
    def all_pareto_k(self) -> np.ndarray:
        k = self._create_blank_scalars()
        for number, gaussians, rows in (
            () if self.is_wald else self._iterate_blocks(4 * self.n_draws)
        ):
            # Every fit gets the same points, so that their k can be compared.
            normal = generate_normal_points(self.n_draws, gaussians.space.size, self.seed)
            log_densities = gaussians.compute_log_densities(rows, gaussians.points(rows, normal))
            k[number][rows] = estimate_pareto_k(log_densities + np.sum(normal**2, 1) / 2)
        return self.by_fit(k)

    @property
    def log_evidence(self) -> Any:
        """The log of the integral of the joint density, with whatever constants the model has."""
        return self.shown(self.all_log_evidence)

    @property
    def pareto_k(self) -> Any:
        """Above ``k_threshold``, the posterior has mass where the approximation has almost none."""
        return self.shown(self.all_pareto_k)

    def sample(self, n: int = 1000, seed: int | None = None) -> Values:
        """Draws of the declared parameters, on the first axis after any batch axis."""
        n = whole_number("n", n)
        seed = self.seed if seed is None else whole_number("seed", seed, 0)
        # The draws exist by part and by parameter, beside the temporaries of one block.
        check_memory("n", n, n * self._entry_count * (2 * len(self.batch) + COPIES_PER_DRAW))
        flat, rng = self.blank(n), np.random.default_rng([seed, 1])
        for number, gaussians, rows in self._iterate_blocks(n):
            normal = rng.standard_normal((len(rows), n, gaussians.space.size))
            flat[number][rows] = gaussians.declare(rows, gaussians.points(rows, normal))
        return self.shown(self.by_parameter(flat))

    def limits(self, level: float) -> tuple[Values, Values]:
        check_level(level)
        flat = self.blank(2)
        for limits, gaussians in zip(flat, self.gaussians, strict=True):
            if gaussians and gaussians.ok.any():
                limits[gaussians.ok] = _compute_limits(gaussians, level, self.seed)
        lower, upper = (self.by_parameter([both[:, side] for both in flat]) for side in (0, 1))
        return lower, upper

    def interval(self, level: float = 0.9) -> dict[str, tuple[Any, Any]]:
        """By parameter, the central interval of the distribution that ``sample`` draws from."""
        lower, upper = map(self.shown, self.limits(level))
        return {name: (lower[name], upper[name]) for name in lower}

    def columns(self) -> Values:
        lower, upper = self.limits(0.9)
        per_fit = {
            "ok": self.all_ok,
            "log_evidence": self.all_log_evidence,
            "pareto_k": self.all_pareto_k,
        }
        return self.table(per_fit, {"mode": self._mode, "lower": lower, "upper": upper})

    def heading(self) -> str:
        method = "Wald" if self.is_wald else "Laplace"
        is_poor = ~(self.all_pareto_k <= self.k_threshold) & (not self.is_wald)
        if not self.is_one:
            kinds = np.where(is_poor, f"with Pareto k above {self.k_threshold:.2g}", "ok")
            counts = Counter(np.where(self.all_ok, kinds, "not ok").tolist())
            return f"{method} 90% intervals for {tables.summary(counts)}"
        if not self.ok:
            return f"No {method} intervals. {self.message}"
        if self.is_wald:
            return "Wald 90% intervals, in unconstrained coordinates and without the prior."
        advice = " That k is too high to trust them: use jm.cross_check." if is_poor[0] else ""
        return (
            f"Laplace 90% intervals. Log evidence {self.log_evidence:.6g}, Pareto k "
            f"{self.pareto_k:.2f}.{advice}"
        )


def explain_gaussians(part: Part, ok: np.ndarray, is_wald: bool) -> np.ndarray:
    """Each fit's message, or the reason that its mode has no normal approximation."""
    rows = part.rows
    advice = "Use jm.profile." if is_wald else "Use jm.cross_check."
    messages = rows.message.copy()
    for status, location in (
        (Status.CONVERGED, "a kink, such as a lasso's zero"),
        (Status.BOUNDARY, "an edge of its support"),
    ):
        messages[~ok & (rows.status == CODE[status])] = (
            f"The mode lies on {location}, where there is no curvature to match. {advice}"
        )
    return messages


def _compute_limits(gaussians: Gaussians, level: float, seed: int) -> np.ndarray:
    """The limits by row, side and entry, for the rows that are ok."""
    rows, size = np.flatnonzero(gaussians.ok), gaussians.space.size
    is_exact = get_entry_bounds(gaussians.bound).is_elementwise

    # An entry that is monotone in one coordinate has that coordinate's quantiles, mapped.
    half_widths = check_level(level) * np.linalg.norm(gaussians.root[rows], axis=2)
    ends = gaussians.centre[rows, None] + half_widths[:, None] * np.array([[-1], [1]])
    limits = np.sort(gaussians.map(gaussians.space.declare_all, rows, ends), 1)
    if is_exact.all():
        return limits

    tail = (1 - level) / 2
    count = max(int(min(_TAIL_DRAWS / tail, _MAX_INTERVAL_VALUES / size)), _MIN_INTERVAL_DRAWS)
    normal = generate_normal_points(count, size, seed)
    for block in blocks(np.arange(len(rows)), count * len(is_exact)):
        draws = gaussians.declare(rows[block], gaussians.points(rows[block], normal))
        series = np.sort(np.ascontiguousarray(draws.transpose(0, 2, 1)[:, ~is_exact]))
        quantiles = series[..., [round(tail * (count - 1)), round((1 - tail) * (count - 1))]]
        limits[np.ix_(block, [0, 1], ~is_exact)] = quantiles.transpose(0, 2, 1)
    return limits


def laplace(fit: Fit | Fits, *, draws: int = 1000, seed: int = 0) -> Laplace:
    """Approximate each fit's density by a normal distribution in unconstrained coordinates.

    The search continues from the fit's own mode to the mode in those coordinates, with the
    Jacobian, so the result has its own ``mode`` and ``ok``. It keeps the fit's ``prior`` and
    ``marginalize``. ``draws`` sets the importance sample behind ``pareto_k``.
    """
    return Laplace(fit, draws, seed)
