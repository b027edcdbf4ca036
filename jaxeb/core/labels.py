"""Looking labels up, and writing them out."""

import contextlib
import datetime
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np


def as_list(labels: np.ndarray) -> list[Any]:
    """Plain Python values, apart from NumPy's dates, which `tolist` can turn into integers."""
    return list(labels) if labels.dtype.kind in "mM" else labels.tolist()


class Index:
    """Finds a label's group, in whichever type the same number or date is given."""

    def __init__(self, labels: np.ndarray) -> None:
        self._labels = labels

    @cached_property
    def _groups(self) -> dict[Hashable, int]:
        return {_key(label): group for group, label in enumerate(as_list(self._labels))}

    def find(self, label: Any) -> int | None:
        """The number of the group with this label, if there is one."""
        first = self._labels[0]
        if isinstance(label, str) and isinstance(first, np.datetime64 | datetime.date):
            with contextlib.suppress(ValueError):
                label = np.datetime64(label)
        if isinstance(label, float) and isinstance(first, np.floating):
            label = type(first)(label)
        key = _key(label)
        return self._groups.get(key) if isinstance(key, Hashable) else None


def _key(label: Any) -> Any:
    if isinstance(label, str | int | float):
        return label
    if isinstance(label, tuple):
        return tuple(map(_key, label))
    if isinstance(label, datetime.date | datetime.timedelta):
        if hasattr(label, "to_numpy"):
            label = label.to_numpy()
        elif isinstance(label, datetime.datetime) and label.tzinfo:
            label = np.datetime64(label.astimezone(datetime.UTC).replace(tzinfo=None))
        else:
            label = (np.datetime64 if isinstance(label, datetime.date) else np.timedelta64)(label)
    if isinstance(label, np.datetime64 | np.timedelta64):
        # Nanoseconds alone would overflow outside the years 1678 to 2262.
        seconds = label.astype(f"{label.dtype.kind}8[s]")
        rest = (label - seconds).astype("m8[ns]")
        return type(label), int(seconds.astype(np.int64)), int(rest.astype(np.int64))
    return label.item() if getattr(label, "shape", None) == () else label


def quoted(label: Any) -> str:
    """A label as messages show it."""
    return repr(str(label)) if isinstance(label, str) else shown(label)


def shown(label: Any) -> str:
    """A label as tables show it."""
    if isinstance(label, tuple):
        return f"({', '.join(map(quoted, label))})"
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, unit="auto"))
    return str(label)
