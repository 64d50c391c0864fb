"""Predicting each data set's mode and curvature from its loss and gradient at a common point.

The prediction is a regression on finished fits. It only moves the start and the frame of a search,
so a poor one costs gradients and never changes an answer.
"""

import numpy as np

from jaxmap.batch import frames
from jaxmap.batch.programs import Found
from jaxmap.solve.box import Box
from jaxmap.solve.view import Setting

_MOST_FOR_PRODUCTS = 8  # coordinates; with more, there are too many products of features to learn
_RIDGE = 0.1
_OUTLIER = 3.0  # in robust sd


class Forecast:
    def __init__(
        self, box: Box, start: np.ndarray, setting: Setting, at_start: Found, modes: np.ndarray,
        hessians: np.ndarray,
    ) -> None:  # fmt: skip
        """``hessians`` are those at the ``modes``, in the frame of ``setting``."""
        self.box, self.start, self.setting = box, start, setting
        self.is_small = box.size <= _MOST_FOR_PRODUCTS
        # A linear coordinate has to keep an axis of its own, so its frame can only be rescaled.
        self.shears = self.is_small and not setting.linear.any()
        self.above = np.triu_indices(box.size if self.shears else 0, 1)

        self.origin = np.append(np.zeros(box.size), np.median(at_start.loss))[:, None]
        raw = self._raw(at_start)
        self.unit = np.median(np.abs(raw), 1, keepdims=True) + 1e-100
        squashed = np.arcsinh(raw / self.unit)
        self.feature_range = squashed.min(1, keepdims=True), squashed.max(1, keepdims=True)
        self.mean, self.sd = squashed.mean(1, keepdims=True), squashed.std(1, keepdims=True) + 1e-9

        targets = np.column_stack([modes, self._describe(hessians)])
        middle = np.median(targets, 0)
        basis, weights = self._basis(at_start).T, np.ones(len(modes))
        penalty = _RIDGE * np.eye(basis.shape[1])
        for _ in range(3):  # reweighted, so that a few odd fits cannot spoil the rest
            weighted = basis.T * weights
            self.slopes = np.linalg.solve(weighted @ basis + penalty, weighted @ (targets - middle))
            errors = np.abs(middle + basis @ self.slopes - targets)
            worst = np.max(errors / (1.5 * np.median(errors, 0) + 1e-100), 1)
            weights = np.minimum(_OUTLIER / (worst + 1e-9), 1.0) ** 2
        self.slopes[0] += middle
        self.target_range = targets.min(0)[:, None], targets.max(0)[:, None]

    def _describe(self, hessians: np.ndarray) -> np.ndarray:
        """The frames that whiten these, as log scales and the shears of a unit triangle."""
        if not self.shears:
            return -np.log(np.abs(np.einsum("mii->mi", hessians)) + 1e-12) / 2
        upper = np.linalg.inv(np.linalg.cholesky(hessians)).transpose(0, 2, 1)
        scales = np.einsum("mii->mi", upper)
        return np.column_stack([np.log(scales), (upper / scales[:, :, None])[:, *self.above]])

    def _raw(self, found: Found) -> np.ndarray:
        """From here on the data sets are columns, since NumPy is slow on short rows."""
        raw = np.empty((self.box.size + 1, len(found.loss)))
        raw[:-1], raw[-1] = found.gradient.T, found.loss
        return frames.finite(raw - self.origin)

    def _basis(self, found: Found) -> np.ndarray:
        squashed = np.clip(np.arcsinh(self._raw(found) / self.unit), *self.feature_range)
        features = np.vstack([np.ones(len(found.loss)), (squashed - self.mean) / self.sd])
        if not self.is_small:
            return features
        return np.vstack([row * features[number:] for number, row in enumerate(features)])

    def __call__(self, at_start: Found) -> tuple[np.ndarray, np.ndarray]:
        """A start and a frame for each row."""
        size, frame = self.box.size, self.setting.frame
        predicted = np.clip(self.slopes.T @ self._basis(at_start), *self.target_range)
        start, scales = predicted[:size].T, np.exp(predicted[size : 2 * size])
        if not self.shears:
            return start, frame * np.ascontiguousarray(scales.T)[:, None, :]
        upper = np.zeros((size, size, len(start)))
        upper[self.above], upper[np.diag_indices(size)] = predicted[2 * size :], 1.0
        upper *= scales[:, None]
        return start, np.moveaxis(np.tensordot(frame, upper, 1), 2, 0)
