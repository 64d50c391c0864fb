"""Special functions in float64, in forms that a CPU can vectorise.

XLA's own log-gamma family and error function take four to six times as long, and its logarithms up
to twice. They are then the main cost of most gradients and Hessians. The log-gamma family here
shifts the argument up by the recurrence, sums Stirling's series, and reflects a negative argument
(DLMF 5.5.1, 5.5.3 and 5.11.1).
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxmap.model.primitives import apart, elementwise, looped, once

_SHIFT = 8
_ORDERS = 2 * np.arange(1, 10)
_BERNOULLI = scipy.special.bernoulli(_ORDERS[-1])[_ORDERS]
# x (x + 1) ... (x + 7), lowest power first. Its terms are all positive, so nothing cancels.
_RISING = np.polynomial.Polynomial.fromroots(-np.arange(_SHIFT))
_ROOT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
_ATANH = 2 / np.arange(1, 22, 2)
_ERF = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(12)]
_ERF_FLAT = 40.0  # erf's derivatives underflow here; at infinity they would be 0 * inf
_SINE = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]


def _horner(coefficients: Sequence[float] | np.ndarray, x: jax.Array) -> jax.Array:
    total: Any = float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def _logarithm(x: jax.Array, less_one: jax.Array | None = None) -> jax.Array:
    """Split off a power of two, and sum the series of 2 atanh((m - 1) / (m + 1)) for the rest."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    power = (bits - _ROOT_HALF_BITS) >> 52
    excess = jax.lax.bitcast_convert_type(bits - (power << 52), jnp.float64) - 1
    if less_one is not None:
        excess = jnp.where(power == 0, less_one, excess)
    s = excess / (excess + 2)
    square = s * s
    series = _horner(_ATANH[::2], square**2) + square * _horner(_ATANH[1::2], square**2)
    value = power.astype(jnp.int32) * math.log(2) + s * series
    outside = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), value, outside)


def _sin_pi(x: jax.Array) -> jax.Array:
    """For x from -1/2 to 1/2."""
    return x * _horner(_SINE, x * x)


def _reduced(x: jax.Array) -> tuple[jax.Array, ...]:
    """The reflected argument, whether it is small, its shifted value, and x less a whole number."""
    y = jnp.where(x < 0, 1 - x, x)
    is_small = y < _SHIFT
    return y, is_small, jnp.where(is_small, y + _SHIFT, y), x - jnp.floor(x + 0.5)


def _stirling(z: jax.Array) -> jax.Array:
    w = 1 / z
    return w * _horner(_BERNOULLI / (_ORDERS * (_ORDERS - 1)), w * w)


def _lgamma(x: jax.Array) -> jax.Array:
    y, is_small, z, fraction = _reduced(x)
    shifted = (z - 0.5) * (_logarithm(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling(z)
    rising = jnp.where(is_small, _horner(_RISING.coef, y), 1.0)
    sine = jnp.abs(_sin_pi(fraction)) / math.pi
    value = shifted - _logarithm(rising / jnp.where(x < 0, sine, 1.0))
    return jnp.where(x == -jnp.inf, jnp.inf, jnp.where(x < 0, -value, value))


def _digamma_tail(z: jax.Array) -> jax.Array:
    w = 1 / z
    return w * (0.5 + w * _horner(_BERNOULLI / _ORDERS, w * w))


def _trigamma_tail(z: jax.Array) -> jax.Array:
    w = 1 / z
    return w * w * (0.5 + w * _horner(_BERNOULLI, w * w))


def _digamma(x: jax.Array) -> jax.Array:
    y, is_small, z, fraction = _reduced(x)
    shifted = _logarithm(z) - _digamma_tail(z)
    steps = _horner(_RISING.deriv().coef, y) / _horner(_RISING.coef, y)
    mirror = math.pi * _sin_pi(0.5 - jnp.abs(fraction)) / _sin_pi(fraction)
    return shifted - jnp.where(is_small, steps, 0.0) - jnp.where(x < 0, mirror, 0.0)


def _trigamma(x: jax.Array) -> jax.Array:
    y, is_small, z, fraction = _reduced(x)
    value = 1 / z + _trigamma_tail(z)
    rising, first, second = (_horner(_RISING.deriv(order).coef, y) for order in range(3))
    value += jnp.where(is_small, (first * first - rising * second) / (rising * rising), 0.0)
    return jnp.where(x < 0, (math.pi / _sin_pi(fraction)) ** 2 - value, value)


def _log_beta_of_positive(a: jax.Array, b: jax.Array) -> jax.Array:
    """Where an argument is large, two of the log-gammas cancel, so their series are subtracted."""
    first, second, low, high = lgamma(a), lgamma(b), jnp.minimum(a, b), jnp.maximum(a, b)
    rise = (high - 0.5) * log1p(low / high) + low * (log(a + b) - 1)
    far = jnp.where(a < b, first, second) - (rise + (_stirling(a + b) - _stirling(high)))
    value = jnp.where(_is_far(high, low), far, first + second - lgamma(a + b))
    return once(jnp.where((high == jnp.inf) & (low < jnp.inf), -jnp.inf, value))


def _log_beta_by_reflection(a: jax.Array, b: jax.Array) -> jax.Array:
    """For any signs. Each gamma function of a negative argument is reflected (DLMF 5.5.3)."""
    low, high, total = jnp.minimum(a, b), jnp.maximum(a, b), a + b
    fractions = [x - jnp.round(x) for x in (low, high)]
    fractions.append(sum(fractions) - jnp.round(sum(fractions)))
    low_sine, high_sine, total_sine = (jnp.log(jnp.abs(_sin_pi(x))) for x in fractions)
    poles_cancel = (fractions[0] == 0) & (fractions[1] == 0)
    cases = [low > 0, high <= 0, total > 0]
    first = jnp.select(cases, [low, 1 - low, 1 - low], 1 - total)
    second = jnp.select(cases, [high, 1 - high, total], high)
    positive = _log_beta_of_positive(first, second)
    mirrored = math.log(math.pi) - low_sine - positive
    values = [
        positive,
        mirrored + total_sine - high_sine - jnp.log1p(-total),
        mirrored - jnp.log(high),
    ]
    return jnp.select(cases, values, positive + jnp.where(poles_cancel, 0.0, total_sine - low_sine))


def _log_beta(a: jax.Array, b: jax.Array) -> jax.Array:
    is_positive = jnp.all((a > 0) & (b > 0))
    return jax.lax.cond(is_positive, _log_beta_of_positive, _log_beta_by_reflection, a, b)


def _is_far(x: jax.Array, step: jax.Array) -> jax.Array:
    return (x >= _SHIFT) & (step > 0)


def _digamma_rise(x: jax.Array, step: jax.Array) -> jax.Array:
    far = log1p(step / x) + (_digamma_tail(x) - _digamma_tail(x + step))
    return once(jnp.where(_is_far(x, step), far, digamma(x + step) - digamma(x)))


def _trigamma_rise(x: jax.Array, step: jax.Array) -> jax.Array:
    far = (_trigamma_tail(x + step) - _trigamma_tail(x)) - step / (x + step) / x
    return once(jnp.where(_is_far(x, step), far, trigamma(x + step) - trigamma(x)))


def _erf(x: jax.Array) -> jax.Array:
    tail = jnp.sign(x) * (1 - jax.lax.erfc(jnp.abs(x)))
    return jnp.where(jnp.abs(x) < 0.5, x * _horner(_ERF, x * x), tail)


def _erf_slope(_: jax.Array, x: jax.Array) -> jax.Array:
    return _ERF[0] * jnp.exp(-(jnp.where(jnp.isinf(x), _ERF_FLAT, x) ** 2))


def _tetragamma(x: jax.Array) -> jax.Array:
    return jax.lax.polygamma(2.0, x)


log = elementwise("log", looped(_logarithm), lambda _, x: 1 / x)
log1p = elementwise("log1p", looped(lambda x: _logarithm(1 + x, x)), lambda _, x: 1 / (1 + x))
trigamma = elementwise("trigamma", apart(_trigamma), lambda _, x: _tetragamma(x))
digamma = elementwise("digamma", apart(_digamma), lambda _, x: trigamma(x))
lgamma = elementwise("lgamma", apart(_lgamma), lambda _, x: digamma(x))
erf = elementwise("erf", apart(_erf), _erf_slope)
trigamma_rise = elementwise(
    "trigamma_rise",
    _trigamma_rise,
    lambda _, x, step: _tetragamma(x + step) - _tetragamma(x),
    lambda _, x, step: _tetragamma(x + step),
)
digamma_rise = elementwise(
    "digamma_rise",
    _digamma_rise,
    lambda _, x, step: trigamma_rise(x, step),
    lambda _, x, step: trigamma(x + step),
)
_LOG_BETA_SLOPES = (lambda _, a, b: -digamma_rise(a, b), lambda _, a, b: -digamma_rise(b, a))
log_beta = elementwise("log_beta", _log_beta, *_LOG_BETA_SLOPES)
exact_log_beta = elementwise("log_beta", jax.scipy.special.betaln, *_LOG_BETA_SLOPES)
