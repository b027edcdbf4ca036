"""Finding each label's rows, in whatever kind of column the user holds.

pandas and polars are never imported. Their columns are numbered by their own hash tables.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from jaxeb.core.labels import as_list


class Grouping(NamedTuple):
    """Group g is `labels[g]`, and its rows are `order[starts[g]:][:sizes[g]]`, ascending.

    `order` is None if each group's rows are next to each other already.
    """

    labels: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    order: np.ndarray | None

    def first_rows(self, groups: Any) -> Any:
        """The first row of each of these groups."""
        return self._at(self.starts[groups])

    def rows(self, groups: Any) -> np.ndarray:
        """The rows of these groups, one group after another."""
        sizes = self.sizes[groups]
        places = np.repeat(self.starts[groups] - (np.cumsum(sizes) - sizes), sizes)
        places += np.arange(len(places))
        return self._at(places)

    def numbers(self) -> np.ndarray:
        """Each row's group."""
        groups, numbers = np.arange(len(self.sizes)), np.empty(self.sizes.sum(), np.intp)
        numbers[self.rows(groups)] = np.repeat(groups, self.sizes)
        return numbers

    def _at(self, places: Any) -> Any:
        return places if self.order is None else self.order.take(places)


class _Column(NamedTuple):
    """An integer for each row that tells labels apart, and a way to read the labels of rows."""

    codes: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]
    ordered: bool  # whether the codes rise with the labels


def group_rows(groups: Any, rows: int | None = None) -> Grouping:
    """Group a column of `rows` labels. They are sorted; categories keep their own order."""
    column = _column(groups)
    if rows not in (None, len(column.codes)):
        raise ValueError(
            f"`groups` has {len(column.codes):,} labels but the data have {rows:,} rows. "
            "Give one label per row."
        )
    starts, sizes, order = _runs(column.codes)
    firsts = starts if order is None else order[starts]
    labels = column.read(firsts)
    if (missing := _missing(labels)).any():
        first = np.flatnonzero(missing)[np.argmin(firsts[missing])]
        _refuse_missing(firsts[first], labels[first], sizes[missing].sum())
    rank = slice(None) if column.ordered else _ascending(labels, firsts)
    return Grouping(labels[rank], starts[rank], sizes[rank], order)


def _refuse_missing(row: Any, value: Any, rows: Any) -> None:
    others = f", like {rows - 1:,} more" if rows > 1 else ""
    raise ValueError(
        f"`groups[{row}]` is missing ({value}){others}. Drop such rows, or give them a label."
    )


def _runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """`starts`, `sizes` and `order`, for the groups in the order of their codes."""
    rows, changes = len(codes), codes[1:] != codes[:-1]
    if not rows:
        raise ValueError("`groups` is empty. Give one label per row.")
    # In shuffled rows a label soon comes back, which spares looking at them all.
    early = codes[1:4096][changes[:4095]]
    if len(np.unique(early)) == len(early):
        starts = np.concatenate([[0], np.flatnonzero(changes) + 1])
        rank = np.argsort(heads := codes[starts])
        if np.all(heads[rank[1:]] != heads[rank[:-1]]):
            return starts[rank], np.diff(starts, append=rows)[rank], None

    least, greatest = int(codes.min()), int(codes.max())
    if greatest - least > 4 * rows:
        return _runs(np.unique(codes, return_inverse=True)[1])
    index = np.int32 if 4 * rows < 2**31 else np.int64
    # Wrapping is harmless, since the differences are small.
    codes = codes.astype(index)
    codes -= np.array(least).astype(index)
    # Transposing a matrix with one entry per row is a counting sort.
    entries = (np.ones(rows, bool), codes, np.arange(rows + 1, dtype=index))
    by_code = sparse.csr_array(entries, shape=(rows, greatest - least + 1)).tocsc()
    sizes, order = np.diff(by_code.indptr).astype(np.intp), by_code.indices.astype(np.intp)
    return by_code.indptr[:-1][sizes > 0].astype(np.intp), sizes[sizes > 0], order


def _column(groups: Any) -> _Column:
    library = type(groups).__module__.partition(".")[0]
    if library == "pandas" and getattr(groups, "ndim", 0) == 2:
        return _combined([column for _, column in groups.items()])
    if library == "polars" and hasattr(groups, "get_columns"):
        return _combined(groups.get_columns())
    if library == "pandas" and hasattr(groups, "factorize"):
        return _from_pandas(groups)
    if library == "polars" and hasattr(groups, "to_physical"):
        return _from_polars(groups)
    if isinstance(groups, Sequence) and not isinstance(groups, str | bytes):
        return _from_objects(groups)
    if np.ma.is_masked(groups):
        _refuse_missing(np.argmax(groups.mask), "masked", np.sum(groups.mask))
    return _from_numpy(np.asarray(groups))


def _from_numpy(values: np.ndarray) -> _Column:
    if values.ndim != 1:
        found = f"has shape {values.shape}" if values.ndim else f"is {values.item()!r}"
        raise ValueError(f'`groups` {found}. Give a column with one label per row, as `df["g"]`.')
    if values.dtype.kind in "iub":
        return _Column(values, values.take, True)
    if values.dtype.kind in "mM":
        return _Column(values.astype(np.int64), values.take, True)
    if values.dtype.kind == "f" and values.itemsize <= 8:
        return _Column((values + 0).view(f"i{values.itemsize}"), values.take, False)  # −0 is 0
    return _from_objects(values.tolist())


def _from_objects(values: Sequence[Any]) -> _Column:
    """By equality, so that "01", "1" and 1 are three labels."""
    first_rows: dict[Any, int] = {}
    try:
        codes = np.fromiter(map(first_rows.setdefault, values, count()), np.intp, len(values))
    except TypeError as error:
        raise ValueError(
            f"`groups` must hold strings, numbers, dates or tuples of them: {error}."
        ) from None
    return _Column(codes, lambda rows: _array([values[row] for row in rows.tolist()]), False)


def _from_pandas(column: Any) -> _Column:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
        return _from_numpy(np.asarray(column))
    values = column if column.dtype == object else getattr(column, "array", column)
    if column.dtype == "category":
        codes, known = values.codes, values.categories
    else:
        codes, known = values.factorize()
    if (missing := codes < 0).any():
        _refuse_missing(row := np.argmax(missing), values.take([row]).tolist()[0], missing.sum())
    return _Column(codes, lambda rows: np.asarray(known)[codes[rows]], column.dtype == "category")


def _from_polars(column: Any) -> _Column:
    polars = sys.modules["polars"]
    if column.null_count():
        _refuse_missing(column.is_null().arg_max(), "null", column.null_count())
    if column.dtype not in (polars.String, polars.Enum, polars.Categorical):
        return _from_numpy(column.to_numpy())
    coded = column.cast(polars.Enum(column.unique())) if column.dtype == polars.String else column
    read = lambda rows: _array(column.gather(rows).cast(polars.String).to_list())
    return _Column(coded.to_physical().to_numpy(), read, column.dtype == polars.Enum)


def _combined(columns: list[Any]) -> _Column:
    """Several columns, whose labels are tuples."""
    if not columns:
        raise ValueError("`groups` has no columns. Give one or more.")
    if len(columns) == 1:
        return _column(columns[0])
    parts = [group_rows(column) for column in columns]
    numbers = [part.numbers() for part in parts]
    codes = numbers[0]
    for part, number in zip(parts[1:], numbers[1:], strict=True):
        if codes.max() >= len(codes):  # keep the next product from overflowing
            codes = np.unique(codes, return_inverse=True)[1]
        codes = codes * len(part.labels) + number

    def read(rows: np.ndarray) -> np.ndarray:
        values = [as_list(p.labels[number[rows]]) for p, number in zip(parts, numbers, strict=True)]
        return _array(list(zip(*values, strict=True)))

    return _Column(codes, read, True)


def _array(labels: list[Any]) -> np.ndarray:
    """Numbers and NumPy dates of one type get that type. All else stays as the objects it was."""
    first = labels[0]
    if isinstance(first, int | float | np.number | np.datetime64) and _one_type(labels):
        typed = np.array(labels)
        if typed.dtype.kind != "f" or isinstance(first, float | np.floating):
            return typed
    return np.fromiter(labels, object, len(labels))


def _one_type(labels: list[Any]) -> bool:
    return len(set(map(type, labels))) == 1


def _missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype != object:
        return labels != labels
    if isinstance(labels[0], str) and _one_type(labels.tolist()):
        return np.zeros(len(labels), bool)
    return np.fromiter(map(_is_missing, labels), bool)


def _is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    same = label == label  # pandas's NA gives NA
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def _ascending(labels: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """The order of the labels, or of their first rows if they can't be compared."""
    if labels.dtype != object:
        return np.argsort(labels)
    try:
        return np.array(sorted(range(len(labels)), key=labels.tolist().__getitem__))
    except TypeError:
        return np.argsort(firsts)
