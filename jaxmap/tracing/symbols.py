"""Arrays of 64-bit symbols, each of which names a known number or the way a value was computed.

A known number is its own float64 bit pattern, so zero is zero. Any other symbol is a 50-bit hash
inside a NaN's payload. Two computations share a symbol only if they are the same computation, or by
a collision of probability 2**-50.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

type Symbols = np.ndarray

_HASH_BITS = np.uint64(50)
_TAG = np.uint64(0x7FFC_0000_0000_0000)
# The multipliers of SplitMix64's finaliser (Steele, Lea and Flood 2014), which maps zero to zero.
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def encode_numbers(values: Any) -> Symbols:
    return np.array(values, np.float64).view(np.uint64)


def decode_numbers(symbols: Symbols) -> np.ndarray:
    """NaN where the symbol is not a known number."""
    return np.where(is_known(symbols), symbols.view(np.float64), np.nan)


def is_known(symbols: Symbols) -> np.ndarray:
    return symbols >> _HASH_BITS != _TAG >> _HASH_BITS


def scramble(bits: Any) -> np.ndarray:
    for multiplier, shift in zip(_MULTIPLIERS, (30, 27), strict=True):
        bits = np.multiply(bits ^ (bits >> shift), multiplier)
    return np.asarray(bits ^ (bits >> 31))


def combine(label: Any, *operands: Any) -> Symbols:
    """The symbols of the operation ``label`` on these operands, which are broadcast together."""
    bits: Any = np.uint64(xxhash.xxh3_64_intdigest(repr(label).encode()))
    for operand in operands:
        bits = scramble(np.add(scramble(bits), operand))
    return np.asarray(bits >> (np.uint64(64) - _HASH_BITS) | _TAG)


def number_positions(shape: Sequence[int], axes: Sequence[int]) -> list[np.ndarray]:
    """Each element's position along each of ``axes``, as operands for ``combine``."""
    grid = np.indices(shape, np.uint64, sparse=True)
    return [grid[axis] for axis in axes]


def create_symbols(label: Any, shape: Sequence[int], *operands: Any) -> Symbols:
    """A different symbol for each position, which does not depend on the lengths of the axes."""
    return combine(label, *operands, *number_positions(shape, range(len(shape))))


def summarise(symbols: Symbols, axes: Sequence[int] | None = None) -> np.ndarray:
    """One hash of the elements along ``axes`` and of their positions, with those axes kept."""
    axes = tuple(range(symbols.ndim) if axes is None else axes)
    positioned = combine("position", symbols, *number_positions(symbols.shape, axes))
    return np.asarray(scramble(positioned).sum(axes, keepdims=True))
