"""Reading pandas and polars objects as numbers, without importing either library."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
    """The names of a data frame's columns, unless none is a word, as when they are positions."""
    named = _is_frame(value) and any(isinstance(name, str) for name in value.columns)
    return tuple(map(str, value.columns)) if named else None


def series_names(columns: Sequence[Any]) -> tuple[str, ...] | None:
    """The names of some single columns, if each has its own."""
    names = [getattr(column, "name", None) for column in columns]
    words = tuple(dict.fromkeys(name for name in names if isinstance(name, str) and name))
    return words if len(words) == len(names) else None


def require_same_columns(
    name: str, now: tuple[str, ...] | None, before: tuple[str, ...] | None
) -> None:
    """Refuse columns other than those that a prior was learned from, if both have names."""
    if now and before and now != before:
        raise ValueError(
            f"`{name}` has the columns {list(now)}, but the fit had {list(before)}. Give the same "
            "ones in the same order. A factor needs a column for each level, as before."
        )


class Labels(NamedTuple):
    """A pandas argument's name, and its labels along one axis."""

    name: str
    index: Any


def aligned_labels(known: Mapping[int, Labels], **arguments: tuple[Any, int]) -> dict[int, Labels]:
    """Each axis's first labels. Refuse an argument that has the same ones in another order.

    Values are matched by position and pandas users expect them matched by label, so neither
    reading would be safe.

    Args:
        known: The labels so far. Axes are counted from that of the units, which is 0.
        arguments: Each one's value, and which axis is its last.
    """
    known = dict(known)
    for name, (value, last) in arguments.items():
        for axis, index in (
            enumerate(value.axes, last + 1 - value.ndim) if _is_pandas(value) else ()
        ):
            first = known.setdefault(axis, Labels(name, index))
            if not index.equals(first.index) and _same_labels(index, first.index):
                raise ValueError(
                    f"`{name}` has the labels of `{first.name}` in another order. Values are "
                    "matched by position, so reorder one with `.loc[...]`, or pass `.to_numpy()`."
                )
    return known


def _same_labels(one: Any, other: Any) -> bool:
    alike = len(one) == len(other) and one.nlevels == other.nlevels
    return alike and one.isin(other).all() and other.isin(one).all()


def as_row(value: Any) -> Any:
    """A vector as a table of one row. A row taken from a pandas frame keeps its names."""
    return value.to_frame().T if _is_pandas(value) else [value]


def to_numpy(name: str, value: Any) -> np.ndarray:
    """`value` as numbers, with NaN for what is missing. It may share the caller's memory.

    NumPy alone would read postcodes, categories' labels and timestamps as quantities.
    """
    if _is_frame(value) and len(value.columns):
        pairs = value.items() if _is_pandas(value) else ((x.name, x) for x in value.iter_columns())
        return np.stack([to_numpy(f"{name}[{key!r}]", x) for key, x in pairs], axis=-1)
    declared = str(getattr(value, "dtype", "")) if hasattr(value, "to_numpy") else ""
    if declared.lower().startswith(("categor", "enum", "dictionary")):
        raise ValueError(f"`{name}` {_LABELS}")
    try:
        array = np.asanyarray(_with_masks(value))
        if not (problem := _why_not_numbers(array)):
            if value is None or array.dtype.kind == "c":
                raise TypeError("it is None or complex")
            if array.dtype == object and _is_pandas(value):
                array = value.to_numpy(object, na_value=np.nan)
            plain = array.dtype.kind in "biuf" and not np.ma.isMaskedArray(array)
            return np.asarray(array if plain else np.ma.filled(array.astype(float), np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of real numbers: {error}") from None
    raise ValueError(f"`{name}` {problem}")


def _with_masks(value: Any) -> Any:
    """NumPy drops the masks of arrays that are inside a list."""
    if not isinstance(value, list | tuple) or not value or np.isscalar(value[0]):
        return value
    rows = [_with_masks(row) for row in value]
    return np.ma.stack(rows) if any(map(np.ma.isMaskedArray, rows)) else value


def _why_not_numbers(array: np.ndarray) -> str | None:
    kind = array.dtype.kind
    if kind in "SUT" or (kind == "O" and any(isinstance(x, str) for x in array.flat)):
        return _LABELS
    return _TIMES if kind in "mM" else None
