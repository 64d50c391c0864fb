"""Spot checks that a coordinate map is square and one-to-one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.errors import ModelError
from jaxmap.model.coordinates import MAX_DENSE_JACOBIAN, Map
from jaxmap.model.model import Site, Values

Place = Callable[[jax.Array, Values], tuple[Values, dict[str, Site]]]

_RADII = np.array([0.01, 0.1, 0.5, 1.0, 2.0, 4.0, 8.0]).repeat(2)


def spot_points(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Points spread over the box, in mirrored pairs so that an even function shows itself."""
    draws = np.random.default_rng(0).uniform(-1, 1, (_RADII.size, lower.size)) * _RADII[:, None]
    draws = np.concatenate([draws, -draws])
    positive = np.exp(draws)
    bounded = np.where(np.isfinite(upper), positive / (1 + positive), positive)
    return np.where(np.isfinite(lower), bounded, draws)


class MapCheck:
    """Settles a map's structure once, and then checks it on the support that some data gives."""

    def __init__(self, one: Map, place: Place, points: np.ndarray, data: Values) -> None:
        self.map, self.place, self.points = one, place, points
        vector, image = jax.eval_shape(self._image, points[0], data)
        if vector.size != image.size:
            raise ModelError(
                f"{one.label} maps {vector.size} free values to {image.size}, so its Jacobian is "
                "not square. Return one value per free entry (a simplex of K entries has K - 1), "
                "or use 'unconstrained'."
            )
        one.is_diagonal = vector.size == 1 or self._is_diagonal(data)
        if not one.is_diagonal and vector.size > MAX_DENSE_JACOBIAN:
            raise ModelError(
                f"{one.label} mixes {vector.size:,} entries; the limit for a map that is not "
                f"elementwise is {MAX_DENSE_JACOBIAN:,}. Give one map per parameter."
            )
        self._sample = jax.jit(jax.vmap(self._spot, (0, None)))

    def _flatten(self, x: jax.Array, data: Values) -> tuple[jax.Array, Any]:
        return self.map.flatten(*self.place(x, data))[:2]

    def _image(self, x: jax.Array, data: Values) -> tuple[jax.Array, jax.Array]:
        vector, flat_map = self._flatten(x, data)
        return vector, flat_map(vector)

    def _is_diagonal(self, data: Values) -> bool:
        def agrees(x: Any, data: Values) -> jax.Array:
            vector, flat_map = self._flatten(x, data)
            weights = np.random.default_rng(0).uniform(1, 2, vector.size)
            linear = jax.linearize(flat_map, vector)[1]
            return jnp.isclose(linear(weights), weights * linear(np.ones_like(weights)), 1e-12, 0)

        return bool(jax.jit(partial(jax.vmap(agrees, (0, None)), self.points))(data).all())

    def _spot(self, x: jax.Array, data: Values) -> tuple[jax.Array, ...]:
        vector, flat_map = self._flatten(x, data)
        return vector, flat_map(vector), self.map.slopes(vector, flat_map)[0]

    def __call__(self, data: Values) -> None:
        vector, image, sign = map(np.asarray, self._sample(self.points, data))
        inside = np.isfinite(vector).all(1)  # bad data can leave no support at all
        vector, image, sign = vector[inside], image[inside], sign[inside]
        if np.isnan(image).any():
            raise ModelError(
                f"{self.map.label} is undefined on part of the support. Narrow the support, as "
                "with constraints.positive for 'log', or use 'unconstrained'."
            )
        folds = ((sign > 0).any(0) & (sign < 0).any(0)).any()
        collapses = inside.any() and (sign == 0).all(0).any()
        # Where the slope has underflowed, equal images are rounding's doing.
        usable = (sign != 0).all(1) & np.isfinite(image).all(1)
        half = len(vector) // 2
        mirrored = inside.all() and np.any(
            (usable[:half] & usable[half:])
            & (image[:half] == image[half:]).all(1)
            & ~np.isclose(vector[:half], vector[half:], 1e-6, 0).all(1)
        )
        if folds or collapses or mirrored:
            raise ModelError(
                f"{self.map.label} is not one-to-one on the support, so it defines no density. "
                "Narrow the support or choose another map."
            )
