"""The migration from format version 0: the pickles of jaxeb 0.1.0.

Every name in the pickle becomes an inert record, so nothing is imported or called while it is read.
The records of the names below are then turned into today's objects. Any other name is refused.
"""

import datetime
import decimal
import pickle
import uuid
import zoneinfo
from collections.abc import Callable
from typing import IO, Any, ClassVar

import numpy as np
lazy import pandas

from jaxeb.core.pytree import STORED
from jaxeb.storage.description import UnknownClassError, build, grouped_fit
from jaxeb.storage.labels import interval, period

# Old classes of jaxeb's whose names differ from their kinds'.
_KINDS = {
    "Units": "units",
    "Design": "regression",
    "Coordinates": "estimated fields",
    "Node": "spread node",
    "Points": "weighted points",
    "Lattice": "lattice rule",
    "Sample": "quasi-random rule",
    "NormalModel": "normal regression",
    "LinkedModel": "linked regression",
    "Estimate": "spread estimate",
    "Covariance": "covariance",
    "LearnedConjugate": "conjugate fit",
    "LearnedMixture": "mixture fit",
    "LearnedMultivariate": "multivariate fit",
    "LearnedByQuadrature": "quadrature fit",
}
_TUPLE_FIELDS = {
    "Estimate": ("status", "peak", "nodes", "weights", "finite_variance"),
    "Covariance": ("matrix", "root"),
    "Grouping": ("labels", "starts", "sizes", "order"),
}
_FREQUENCIES = ("YearEnd", "QuarterEnd", "MonthEnd", "Week", "Day", "Hour", "Minute", "Second")


class _Record:
    """A name from the pickle, what it was called with, and the state that it was then given."""

    module: ClassVar[str]
    own: ClassVar[type | None] = None
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> _Record:
        record = object.__new__(cls)
        record.arguments = arguments
        return record

    def __call__(self, *arguments: Any) -> _Record:
        return type(self)(*arguments)  # a time zone is pickled as a call of a method

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    own: dict[str, type]

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[:2] == ["jaxeb", "families"]:
            raise ValueError("it is a pickle from after 0.1.0, which only `pickle.load` opens")
        name, package = name.rpartition(".")[2], module.partition(".")[0]
        package = "builtins" if package == "__builtin__" else package
        if name == "_reconstructor":  # how protocols 0 and 1 make an instance
            return lambda record, base, items: record(*(items or ()))
        own = None if package == "jaxeb" else self.own.get(name)
        return type(name, (_Record,), {"module": package, "own": own})


def read_pickle(file: IO[bytes], own: dict[str, type]) -> Any:
    """What the pickle holds, with NumPy arrays."""
    reader = _Reader(file)
    reader.own = own
    return _upgraded(reader.load())


def _upgraded(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_upgraded, x))
    if not isinstance(x, _Record):
        return x
    name = type(x).__name__
    if x.module == "jaxeb" and name == "GroupedFit":
        return _grouped_fit(x.state)
    if x.own is not None or x.module == "jaxeb":
        return build(_class_of(type(x)), _fields(x))
    if (x.module, name) not in _VALUES:
        raise UnknownClassError(name)
    return _VALUES[x.module, name](x)


def _class_of(record: type[_Record]) -> type:
    if record.own is None and record.module != "jaxeb":
        raise UnknownClassError(record.__name__)
    return record.own or STORED[_KINDS.get(record.__name__, record.__name__)]


def _fields(record: _Record) -> dict[str, Any]:
    """A record's fields, under today's names and with today's meanings."""
    name = type(record).__name__
    old = dict(record.state or zip(_TUPLE_FIELDS[name], record.arguments, strict=True))
    if "_lost" in old:
        old["_intercept_residual"] = old.pop("_lost")
    if link := old.pop("_link", None):
        old["_domain"] = "probability" if link.arguments[-1] == 1 else "positive"
    if name == "LinkedModel":
        family = _class_of(old["family"])
        old["family"] = build(family, dict.fromkeys(family.fields()))  # type: ignore[attr-defined]
    if name == "LearnedByQuadrature":
        level, frame = old.pop("level"), old["coordinates"].state
        frame.pop("names", None)
        frame |= {"origin": level, "unit": np.ones_like(_upgraded(level))}
    return {key: _upgraded(value) for key, value in old.items()}


def _grouped_fit(state: dict[str, Any]) -> Any:
    layout = state["_layout"].state
    tiles = [(tile.state["groups"], *tile.state["shape"]) for tile in layout["tiles"]]
    parts = state["_rows"], tiles, state["_fits"], (state["mean"], state["sd"]), state["_failed"]
    return grouped_fit(*_upgraded(parts), **_fields(layout["grouping"]))


def _dtype(record: _Record) -> np.dtype:
    code, order = record.arguments[0], record.state[1].replace("|", "=")
    if code in ("M8", "m8"):
        unit, count = _upgraded(record.state[-1][1][:2])
        code += f"[{count}{unit.decode()}]"
    return np.dtype(code).newbyteorder(order)


def _array(shape: Any, dtype: _Record, fortran: bool, contents: Any) -> np.ndarray:
    kind, contents = _dtype(dtype), _upgraded(contents)
    flat = np.fromiter(contents, object) if kind.hasobject else np.frombuffer(contents, kind)
    return flat.reshape(shape, order="F" if fortran else "C").copy()


def _timestamp(ticks: int, _: Any, zone: Any, resolution: int) -> datetime.datetime:
    """pandas counts from 1970 in UTC, in a unit that has NumPy's code."""
    unit = {7: "s", 8: "ms", 9: "us", 10: "ns"}[resolution]
    moment = np.array(ticks, "i8").view(f"M8[{unit}]").astype("M8[us]").item()
    return (
        moment if zone is None else moment.replace(tzinfo=datetime.UTC).astimezone(_upgraded(zone))
    )


def _period(_: None, offset: _Record, ordinal: int) -> Any:
    if (name := type(offset).__name__) not in _FREQUENCIES:
        raise UnknownClassError(name)
    options = {key: value for key, value in (offset.state or {}).items() if key != "_cache"}
    return period(ordinal, getattr(pandas.offsets, name)(*_upgraded(offset.arguments), **options))


def _called(function: Callable[..., Any]) -> Callable[[_Record], Any]:
    return lambda record: function(*_upgraded(record.arguments))


_VALUES: dict[tuple[str, str], Callable[[_Record], Any]] = {
    ("jax", "_reconstruct_array"): lambda x: _array(*x.arguments[2][1:]),
    ("numpy", "_reconstruct"): lambda x: _array(*x.state[1:]),
    ("numpy", "_frombuffer"): lambda x: _array(
        x.arguments[2], x.arguments[1], x.arguments[3] == "F", x.arguments[0]
    ),
    ("numpy", "scalar"): lambda x: _array((), x.arguments[0], False, x.arguments[1])[()],
    ("_codecs", "encode"): lambda x: x.arguments[0].encode("latin1"),
    ("builtins", "bytes"): lambda x: b"",
    ("uuid", "UUID"): lambda x: uuid.UUID(int=x.state["int"]),
    ("builtins", "getattr"): lambda x: zoneinfo.ZoneInfo(x.arguments[0]),
    ("pytz", "_p"): lambda x: zoneinfo.ZoneInfo(x.arguments[0]),
    ("pytz", "_UTC"): lambda x: datetime.UTC,
    ("pandas", "Period"): lambda x: _period(*x.arguments),
    ("decimal", "Decimal"): _called(decimal.Decimal),
    ("pandas", "Interval"): _called(interval),
    ("pandas", "_unpickle_timestamp"): lambda x: _timestamp(*x.arguments),
    **{
        ("datetime", name): _called(getattr(datetime, name))
        for name in ("date", "datetime", "time", "timedelta", "timezone")
    },
}
