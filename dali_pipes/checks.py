"""Checks of users' settings. Each error gives the value received and those allowed."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


def refuse(name: str, value: object, allowed: str) -> NoReturn:
    raise ValueError(f"{name} must be {allowed}; got {value!r}")


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        refuse(name, value, f"a whole number {_bounds(least, most)}")
    return int(value)


def number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not least <= value <= most:
        refuse(name, value, f"a number {_bounds(least, most)}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        refuse(name, value, "a number above 0")
    return float(value)


def several(name: str, value: Any, count: int) -> tuple[Any, ...]:
    """`count` values, from as many or from one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) or not isinstance(value, Sequence):
        return (value,) * count
    if len(value) != count:
        refuse(name, value, f"one value or {count}")
    return tuple(value)


def interval(name: str, value: Any, least: float, most: float = math.inf) -> tuple[float, float]:
    """(low, high), from such a pair or from one number."""
    low, high = (number(name, each, least, most) for each in several(name, value, 2))
    if low > high:
        refuse(name, value, "a number or (low, high)")
    return low, high


def one_of(name: str, value: T, allowed: Collection[T]) -> T:
    if value not in list(allowed):
        refuse(name, value, "one of " + ", ".join(map(repr, allowed)))
    return value


def _bounds(least: float, most: float) -> str:
    if least == -math.inf:
        return "that is finite"
    return f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
