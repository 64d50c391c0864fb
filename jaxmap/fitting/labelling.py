"""Which of a fit's tied modes to return, so that each parameter means one thing in a batch.

This is pivotal reordering (Marin, Mengersen and Robert, 2005): each fit takes the tied mode that is
nearest to one reference point, the pivot. Starts find only some of the K! modes of a mixture, so
the permutations that relate the modes found are used to propose the rest.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

_MATCH_TOLERANCE = 1e-3  # in sd; two entries closer than this have the same value
_EXAMPLE_COUNT = 4  # fits whose tied modes reveal the permutations
_MAX_GROUP_VALUES = 1 << 18  # in the enumerated permutations; enough for 7 components
_MAX_MOVES = 120  # permutations kept, those that move the fewest entries; they generate the rest
_PIVOT_ITERATIONS = 8
_OUTLIER_SHARE = 0.1  # of the fits; no labelling has to suit these
_LEAST_GAIN = 1e-9  # relative; a smaller decrease of a distance is rounding


class TiedModes(NamedTuple):
    """The returned modes of some fits, and the other modes that tie with them."""

    answers: np.ndarray  # by fit and entry
    sd: np.ndarray  # of the answers; NaN where there is none
    others: np.ndarray  # by mode and entry
    fit_of_other: np.ndarray


@dataclass(frozen=True)
class Labelling:
    # ``signs[g] * x[permutations[g]]`` is proposed as a mode that ties with the mode ``x``.
    permutations: np.ndarray
    signs: np.ndarray
    is_compared: np.ndarray  # the entries that tell labellings apart
    typical_sd: np.ndarray
    pivot: np.ndarray  # standardised
    examples: np.ndarray  # two tied modes of one fit, as starts where no permutation is known

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name).tolist() for field in fields(self)}

    @staticmethod
    def from_json(content: dict[str, Any]) -> Labelling:
        return Labelling(**{name: np.array(values) for name, values in content.items()})

    @cached_property
    def _orbits(self) -> sparse.csr_array:
        """For each entry, an indicator of the set of entries that it can be exchanged with."""
        size, targets = len(self.is_compared), self.permutations.ravel().astype(int)
        edges = np.ones(len(targets)), (np.arange(len(targets)) % size, targets)
        _, orbit = sparse.csgraph.connected_components(sparse.coo_array(edges, (size, size)))
        return sparse.csr_array((np.ones(size), (np.arange(size), orbit)))

    @cached_property
    def is_moved(self) -> np.ndarray:
        """The entries that some permutation exchanges or negates."""
        shape = -1, len(self.is_compared)
        is_exchanged = self.permutations.reshape(shape) != np.arange(len(self.is_compared))
        return (is_exchanged | (self.signs.reshape(shape) < 0)).any(0)

    def _sum_orbits(self, values: np.ndarray) -> np.ndarray:
        return (values @ self._orbits) @ self._orbits.T

    def standardise(self, x: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """The compared entries of each row in units of sd, in a way that commutes with relabelling.

        Exchangeable entries are centred and share their fit's mean sd, so neither the location nor
        the units of a data set affect which labelling is nearest to the pivot.
        """
        sizes = self._sum_orbits(np.ones(x.shape[1]))
        can_flip = self._sum_orbits((self.signs < 0).any(0) * np.ones(x.shape[1])) > 0
        centre = np.where((sizes > 1) & ~can_flip, self._sum_orbits(x) / sizes, 0.0)
        counts = self._sum_orbits(sd > 0)
        own_sd = self._sum_orbits(np.nan_to_num(sd)) / np.maximum(counts, 1)
        typical_sd = self._sum_orbits(self.typical_sd) / sizes
        scale = np.where(self.is_moved & (counts > 0), own_sd, typical_sd)
        return np.where(self.is_compared, (x - centre) / scale, 0.0)

    def measure_distances(self, x: np.ndarray, sd: np.ndarray, pivots: np.ndarray) -> np.ndarray:
        return np.sum((self.standardise(x, sd) - pivots) ** 2, 1)

    def find_nearest_mode(self, modes: TiedModes, pivots: np.ndarray) -> np.ndarray:
        """For each fit, the known tied mode nearest to its pivot; the answer, if it is as near."""
        fit = np.concatenate([np.arange(len(modes.answers)), modes.fit_of_other])
        points = np.concatenate([modes.answers, modes.others])
        distances = self.measure_distances(points, modes.sd[fit], pivots[fit])
        distances[: len(modes.answers)] *= 1 - _LEAST_GAIN
        order = np.lexsort((distances, fit))
        return points[order[np.unique(fit[order], return_index=True)[1]]]

    def find_nearest_image(self, x: np.ndarray, sd: np.ndarray, pivots: np.ndarray) -> np.ndarray:
        """Permute each row of ``x`` for as long as that brings it nearer to its pivot."""
        x, z = x.copy(), self.standardise(x, sd)
        distances, active = np.sum((z - pivots) ** 2, 1), np.arange(len(x))
        while len(active):
            before = distances[active]
            for permutation, sign in zip(self.permutations, self.signs, strict=True):
                moved = np.sum((sign * z[active][:, permutation] - pivots[active]) ** 2, 1)
                is_nearer = moved < (1 - _LEAST_GAIN) * distances[active]
                rows = active[is_nearer]
                x[rows], z[rows] = sign * x[rows][:, permutation], sign * z[rows][:, permutation]
                distances[rows] = moved[is_nearer]
            active = active[distances[active] < before]
        return x

    def with_pivot(self, x: np.ndarray, sd: np.ndarray) -> Labelling:
        """The labelling whose pivot is the median of these modes, in the orbits where they agree.

        Entries that vary freely between data sets, such as latent scores, would only add noise.
        """
        z = self.standardise(x, sd)
        pivot = np.median(z, 0)
        agrees = np.mean(z * pivot > 0, 0) >= 1 - _OUTLIER_SHARE
        is_kept = (self._sum_orbits(agrees) > 0) | ~self.is_moved | ~agrees.any()
        return replace(self, pivot=np.where(is_kept, pivot, 0.0))

    def with_ascending_pivot(self, x: np.ndarray, sd: np.ndarray) -> Labelling:
        """The labelling that makes one orbit ascending, or positive, and other entries small.

        It is the first orbit whose labellings are far apart, and steadily so, in nearly all fits.
        """
        separation = np.sqrt(self._sum_orbits(self.standardise(x, sd) ** 2))
        low, high = np.quantile(separation, [_OUTLIER_SHARE, 1 - _OUTLIER_SHARE], axis=0)
        score = self.is_moved * low**2 / (1 + high)
        is_first = np.arange(len(score)) == np.argmax(score >= score.max() / 2)
        in_orbit = self.is_moved & (self._sum_orbits(is_first) > 0)
        return replace(self, pivot=in_orbit * np.arange(1.0, len(score) + 1))

    def breaks_symmetry(self, x: np.ndarray) -> np.ndarray:
        """Which rows of ``x`` favour one labelling. Equal means of a mixture, say, do not."""
        is_changed = np.full(len(x), not len(self.permutations))
        for permutation, sign in zip(self.permutations, self.signs, strict=True):
            is_changed |= ~np.isclose(sign * x[:, permutation], x, _LEAST_GAIN, 0).all(1)
        return is_changed


def learn_symmetries(modes: TiedModes) -> Labelling:
    """The permutations that relate some fits' tied modes, with a first pivot."""
    size = modes.answers.shape[1]
    mode_counts = np.bincount(modes.fit_of_other)
    is_example = np.isin(
        modes.fit_of_other, np.argsort(-mode_counts, kind="stable")[:_EXAMPLE_COUNT]
    )
    generators, is_compared = [], np.zeros(size, bool)
    for fit, other in zip(modes.fit_of_other[is_example], modes.others[is_example], strict=True):
        answer = modes.answers[fit]
        sd = np.where(modes.sd[fit] > 0, modes.sd[fit], _MATCH_TOLERANCE * np.abs(answer))
        generator = _match_entries(answer, other, _MATCH_TOLERANCE * sd)
        if generator is None:
            is_compared |= np.abs(answer - other) > _MATCH_TOLERANCE * sd
        else:
            generators.append(generator)
    group = _enumerate_group(generators, size)
    examples = np.stack([modes.answers[modes.fit_of_other[0]], modes.others[0]])
    signs = np.where(group < size, 1.0, -1.0)
    typical_sd = np.ma.median(np.ma.masked_where(~(modes.sd > 0), modes.sd), 0).filled(1.0)
    is_compared |= (group != np.arange(size)).any(0)
    labelling = Labelling(group % size, signs, is_compared, typical_sd, np.zeros(size), examples)
    return labelling.with_ascending_pivot(modes.answers, modes.sd)


def centre_pivot(labelling: Labelling, modes: TiedModes) -> Labelling:
    """Alternately align the fits to the pivot, and move it to their median."""
    for _ in range(_PIVOT_ITERATIONS):
        pivots = np.broadcast_to(labelling.pivot, modes.answers.shape)
        nearest = labelling.find_nearest_mode(modes, pivots)
        aligned = labelling.find_nearest_image(nearest, modes.sd, pivots)
        labelling = labelling.with_pivot(aligned, modes.sd)
    return labelling


def _match_entries(x: np.ndarray, y: np.ndarray, tolerance: np.ndarray) -> np.ndarray | None:
    """The indices into ``[x, -x]`` that give ``y``, or None if they are no signed permutation.

    An entry of ``y`` that matches nothing, as when the exchange rescales it, keeps its index.
    """
    size = len(x)
    indices = np.arange(size)
    changed = unmatched = np.flatnonzero(np.abs(x - y) > tolerance)
    if not len(changed):
        return None
    order = changed[np.argsort(x[changed])]
    midpoints = (x[order][1:] + x[order][:-1]) / 2
    for sign, offset in (1, 0), (-1, size):
        nearest = order[np.searchsorted(midpoints, sign * y[unmatched])]
        is_match = np.abs(x[nearest] - sign * y[unmatched]) <= tolerance[nearest]
        indices[unmatched[is_match]] = nearest[is_match] + offset
        unmatched = unmatched[~is_match]
    is_bijection = len(np.unique(indices % size)) == size
    return indices if is_bijection and len(unmatched) < len(changed) else None


def _enumerate_group(generators: list[np.ndarray], size: int) -> np.ndarray:
    """The simplest products of signed permutations, each given as indices into ``[x, -x]``."""
    identity = np.arange(size)
    distinct = np.unique(np.reshape(generators, (-1, size)).astype(int), axis=0)
    elements, seen = [identity], {identity.tobytes()}
    for element in elements:  # a breadth-first search: the list grows while it is read
        extended = np.concatenate([element, (element + size) % (2 * size)])
        for product in extended[distinct]:
            if product.tobytes() not in seen:
                seen.add(product.tobytes())
                elements.append(product)
        if len(elements) * size > _MAX_GROUP_VALUES:
            break
    group = np.array(elements)[1:]
    return group[np.argsort((group != identity).sum(1), kind="stable")[:_MAX_MOVES]]
