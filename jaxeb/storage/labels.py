"""A group's label as JSON. Strings and numbers stand for themselves."""

import datetime
import decimal
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import pandas  # only those who have such labels need it


def interval(left: Any, right: Any, closed: str) -> Any:
    """A label from `pandas.cut`."""
    return pandas.Interval(left, right, closed)


def period(ordinal: int, frequency: Any) -> Any:
    """A label from pandas' `to_period`."""
    return pandas.Period(ordinal=ordinal, freq=frequency)


_FROM_PARTS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "interval": interval,
    "period": period,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "duration": datetime.timedelta,
    "numpy time": lambda dtype, ticks: np.array(ticks, "i8").view(dtype)[()],
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "bytes": bytes.fromhex,
}


def describe_label(label: Any) -> Any:
    """The label itself, or a list of its kind and its parts."""
    match label:
        case np.datetime64() | np.timedelta64():
            return ["numpy time", label.dtype.str, int(label.astype("i8"))]
        case np.generic():
            return describe_label(label.item())
        case str() | int() | float():
            return label
        case tuple():
            return ["tuple", *map(describe_label, label)]
        case datetime.datetime():
            return ["datetime", label.isoformat()]
        case datetime.date() | datetime.time():
            return [type(label).__name__, label.isoformat()]
        case datetime.timedelta():
            return ["duration", label.days, label.seconds, label.microseconds]
        case decimal.Decimal() | uuid.UUID():
            return [type(label).__name__.lower(), str(label)]
        case bytes():
            return ["bytes", label.hex()]
        case object(left=left, right=right, closed=str(closed)):
            return ["interval", describe_label(left), describe_label(right), closed]
        case object(ordinal=int(ordinal), freqstr=str(frequency)):
            return ["period", ordinal, frequency]
    raise ValueError(
        f"A label is a {type(label).__name__}, which can't be saved. Convert the "
        "labels to strings, and fit again."
    )


def rebuild_label(entry: Any) -> Any:
    """The inverse of `describe_label`."""
    if not isinstance(entry, list):
        return entry
    return _FROM_PARTS[entry[0]](*map(rebuild_label, entry[1:]))
