"""Counter-based randomness: a value depends on what it is for, never on what was drawn before.

It is our own arithmetic, so a saved position means the same under any version of NumPy.
"""

import hashlib
import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, in place."""
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


@lru_cache(256)
def key_of(*parts: int | str) -> np.uint64:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def permutation(count: int, *key: int | str) -> NDArray[np.int64]:
    """A random order of 0..count."""
    bits = max(count - 1, 1).bit_length()
    packed = np.arange(count, dtype=np.uint64)
    for start in range(0, count, 1 << 15):  # in pieces that stay in the cache
        part = packed[start : start + (1 << 15)]
        part |= _mix(part * _GOLDEN + key_of(*key)) << bits
    packed.sort()  # several times quicker than an argsort
    packed &= (1 << bits) - 1
    return packed.view(np.int64)


class Dice:
    """Independent values for each of some draws, such as the places of a batch in its epoch."""

    def __init__(self, draws: NDArray[np.int64], *key: int | str) -> None:
        self._rows = _mix(draws.astype(np.uint64) * _GOLDEN + key_of(*key))

    def uniform(self, purpose: str, *shape: int, within: Any = (0, 1)) -> NDArray[np.float64]:
        """(rows, *shape) values from `within`, its upper end excluded."""
        counters = np.arange(math.prod(shape), dtype=np.uint64) * _GOLDEN + key_of(purpose)
        unit = (_mix(self._rows[:, None] ^ _mix(counters)) >> 11) * 2.0**-53
        low, high = within
        return low + (high - low) * unit.reshape(len(self._rows), *shape)

    def below(self, purpose: str, limits: Any, *shape: int) -> NDArray[np.int64]:
        """(rows, *shape) whole numbers from 0 up to `limits`, which broadcast."""
        return (self.uniform(purpose, *shape) * limits).astype(np.int64)
