"""Reading pandas and polars objects as numbers, without importing either library."""

from typing import Any

import numpy as np

_LABELS = (
    "holds labels, not real numbers. For a factor, make a column per level but the first, with "
    "`pd.get_dummies(frame, drop_first=True)` or polars' `to_dummies(drop_first=True)`. If the "
    "labels are quantities, convert them to floats."
)
_TIMES = "holds dates or durations. Convert them to a number of days or years."


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a data frame's columns, if they are words and not just positions."""
    named = _is_frame(value) and all(isinstance(name, str) for name in value.columns)
    return tuple(value.columns) if named else None


def as_row(value: Any) -> Any:
    """A vector as a table of one row. A row taken from a pandas frame keeps its names."""
    return value.to_frame().T if _is_pandas(value) else [value]


def to_numpy(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """`value` as floats, with NaN for what is missing.

    NumPy alone would read postcodes, categories' labels and timestamps as quantities.
    """
    if _is_frame(value) and len(value.columns):
        pairs = value.items() if _is_pandas(value) else ((x.name, x) for x in value.iter_columns())
        return np.stack([to_numpy(f"{name}[{key!r}]", x, dtype) for key, x in pairs], axis=-1)
    declared = str(getattr(value, "dtype", "")) if hasattr(value, "to_numpy") else ""
    if declared.lower().startswith(("categor", "enum", "dictionary")):
        raise ValueError(f"`{name}` {_LABELS}")
    try:
        array = np.asanyarray(value)
        if not (problem := _why_not_numbers(array)):
            if value is None or array.dtype.kind == "c":
                raise TypeError("it is None or complex")
            if array.dtype == object and _is_pandas(value):
                array = value.to_numpy(object, na_value=np.nan)
            with np.errstate(over="ignore"):  # what overflows is reported by the value checks
                return np.asarray(np.ma.filled(array.astype(dtype, copy=False), np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of real numbers: {error}") from None
    raise ValueError(f"`{name}` {problem}")


def _why_not_numbers(array: np.ndarray) -> str | None:
    kind = array.dtype.kind
    if kind in "SUT" or (kind == "O" and any(isinstance(x, str) for x in array.flat)):
        return _LABELS
    return _TIMES if kind in "mM" else None
