"""Frames that whiten the search, made from the curvature of many problems at once.

Everything is kept as square roots, and the curvature is measured in the previous frame, so the
condition number is never squared. A root is a stack of matrices, or of diagonals when large.
"""

import numpy as np

# Caps how far a frame stretches along a ridge, relative to each coordinate's own sd.
_DAMPING = 1e-7


def times(matrices: np.ndarray, vectors: np.ndarray, transposed: bool = False) -> np.ndarray:
    if matrices.ndim == 2:
        return matrices * vectors
    return np.einsum("mji,mj->mi" if transposed else "mij,mj->mi", matrices, vectors)


def column_norms(root: np.ndarray) -> np.ndarray:
    return np.abs(root) if root.ndim == 2 else np.sqrt(np.einsum("mij,mij->mj", root, root))


def scale_columns(root: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return root * (factors if root.ndim == 2 else factors[:, None, :])


def finite(array: np.ndarray) -> np.ndarray:
    return np.where(np.abs(array) < 1e150, array, 0.0)


def absolute_root(
    hessian: np.ndarray, root: np.ndarray, still: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A root of the curvature with its eigenvalues made positive, and a way out of a saddle.

    ``hessian`` is in the frame whose inverse is ``root``, and so is the way out: one sd along the
    most negative curvature, or zeros. The ``still`` coordinates are decoupled from the others.
    """
    hessian = finite(hessian)
    if root.ndim == 2:
        return np.sqrt(hessian) * root, np.zeros_like(root)
    size = root.shape[-1]
    coupled = (~still[:, :, None] & ~still[:, None, :]) | np.eye(size, dtype=bool)
    hessian = np.where(coupled, hessian, 0.0)
    diagonal = np.einsum("mii->mi", hessian)  # a view
    diagonal[still] = np.abs(diagonal[still])
    scale = np.sqrt(np.where(diagonal != 0, np.abs(diagonal), 1.0))
    # Off the diagonal, an indefinite matrix can still be far from unit size.
    largest = np.abs(hessian / scale[:, :, None] / scale[:, None, :]).max(-1)
    scale *= np.sqrt(np.clip(finite(largest), 1.0, None))
    values, vectors = np.linalg.eigh(finite(hessian / scale[:, :, None] / scale[:, None, :]))
    sizes = np.sqrt(np.abs(values))
    in_frame = sizes[:, :, None] * vectors.transpose(0, 2, 1) * scale[:, None, :]
    in_frame *= np.any(hessian != 0, 1)[:, None, :]
    way_out = np.where(values[:, :1] < -1e-8, vectors[:, :, 0] / scale / sizes[:, :1], 0.0)
    return finite(in_frame @ root), way_out


def damped(root: np.ndarray, least: np.ndarray) -> np.ndarray:
    """A root of full rank whose columns are no shorter than ``least``."""
    norms = column_norms(root)
    if root.ndim == 2:
        return np.maximum(norms, least)
    extra = np.sqrt((_DAMPING * norms) ** 2 + np.maximum(least**2 - norms**2, 0.0))
    return np.concatenate([root, extra[:, :, None] * np.eye(root.shape[-1])], 1)


def framed(root: np.ndarray, own_axis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The frame for a root of full rank, and its inverse.

    Each ``own_axis`` coordinate moves with its own entry of the step alone, and the others follow
    it to their best values.
    """
    if root.ndim == 2:
        return 1 / root, root
    count, size = own_axis.shape
    order = np.argsort(own_axis, axis=1, kind="stable")
    factor = np.linalg.qr(np.take_along_axis(root, order[:, None, :], 2), mode="r")
    last = np.take_along_axis(own_axis, order, 1)
    corner = last[:, :, None] & last[:, None, :]
    norms = column_norms(np.where(corner, factor, 0.0))
    factor = np.where(corner, norms[:, :, None] * np.eye(size), factor)
    pivots = np.einsum("mii->mi", factor)  # a view
    pivots[np.abs(pivots) < 1e-140] = 1e-140
    factor *= np.sign(pivots)[:, :, None]
    back = np.argsort(order, axis=1)
    restore = np.arange(count)[:, None, None], back[:, :, None], back[:, None, :]
    return finite(np.linalg.inv(factor))[restore], factor[restore]


def newton_step(root: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The step to the minimum of the quadratic with this root of full rank."""
    frame, _ = framed(root, np.zeros(gradient.shape, bool))
    return -times(frame, times(frame, gradient, transposed=True))
