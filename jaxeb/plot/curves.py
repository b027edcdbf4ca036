"""Curves from the results of `evaluate`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from jaxeb.core.checks import probability
from jaxeb.evaluation.result import Evaluation
from jaxeb.plot import canvas
from jaxeb.runtime.arrays import is_traced

type Results = Evaluation | Mapping[Any, Evaluation]

_MOST_MARKERS = 30
_DASHES = ("-", "--", "-.", ":")  # rules that coincide stay visible, in grey print too


def risk(
    results: Results,
    x: Iterable[Any] | None = None,
    *,
    relative_to: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each rule's total risk along a sweep or, without a sweep, each unit's risk.

    The shading is two Monte Carlo standard errors each way.

    Args:
        results: What `evaluate` returned, with a sweep of at most one axis.
        x: A number or a name for each point of the sweep, or for each unit.
        relative_to: The key of a rule in `results`, by whose risk all are divided.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import jax, jaxeb as eb
        >>> rule = lambda data: eb.fit(data, eb.NormalPrior(mean=0.0, variance=1.0))
        >>> design, theta = eb.Normal([0.0] * 10, se=1.0), [[0.0], [1.0], [2.0]]
        >>> result = eb.evaluate(rule, design, theta, key=jax.random.key(0), replicates=100)
        >>> ax = eb.plot.risk(result, [0, 1, 2])
    """
    named, swept = _named(results)
    curves = _curves(named, "total_risk" if swept else "risk")
    label = "total risk" if swept else "risk"
    if relative_to is not None:
        if relative_to not in curves:
            raise ValueError(f"`relative_to` is {relative_to!r}; the rules are {list(curves)}.")
        base = np.where(curves[relative_to][0] > 0, curves[relative_to][0], np.nan)
        curves = {name: curve / base for name, curve in curves.items()}
        label += f", relative to {relative_to}"
    return _draw(ax, named, curves, x, swept, label)


def coverage(
    results: Results,
    x: Iterable[Any] | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw each rule's mean coverage along a sweep or, without a sweep, each unit's coverage.

    The shading is two Monte Carlo standard errors each way. Rules with no intervals are left out.

    Args:
        results: What `evaluate` returned, with a sweep of at most one axis.
        x: A number or a name for each point of the sweep, or for each unit.
        level: The `level` that `evaluate` was given, which is drawn as a line.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import jax, jaxeb as eb
        >>> rule = lambda data: eb.fit(data, eb.NormalPrior(mean=0.0, variance=1.0))
        >>> design, theta = eb.Normal([0.0] * 10, se=1.0), [[0.0], [1.0], [2.0]]
        >>> result = eb.evaluate(rule, design, theta, key=jax.random.key(0), replicates=100)
        >>> ax = eb.plot.coverage(result, [0, 1, 2])
    """
    named, swept = _named(results)
    level = float(probability("level", level))
    curves = _curves(named, "mean_coverage" if swept else "coverage")
    if not curves:
        raise ValueError("`results` has no intervals. Evaluate a rule that returns a `Fit`.")
    return _draw(ax, named, curves, x, swept, "mean coverage" if swept else "coverage", level)


def _named(results: Results) -> tuple[dict[Any, Evaluation], bool]:
    """The results by rule, and whether they have a sweep."""
    named = dict(results) if isinstance(results, Mapping) else {None: results}
    if not named or not all(isinstance(result, Evaluation) for result in named.values()):
        raise ValueError("`results` must be what `eb.evaluate` returned: one result, or a dict.")
    if is_traced(list(named.values())):
        raise ValueError("Plots run on the host. Return the results from the transformation first.")
    sweeps = {result.failed.shape for result in named.values()}
    if len(sweeps) > 1:
        raise ValueError(f"`results` has sweeps of shapes {sorted(sweeps)}. Draw each on its own.")
    sweep = sweeps.pop()
    if len(sweep) > 1:
        raise ValueError(
            f"`results` has a sweep of shape {sweep}, and a curve has one axis. Pick one with "
            f"`jax.tree.map(lambda a: a[:{', 0' * (len(sweep) - 1)}], results)`."
        )
    if not sweep and any(result.risk.ndim > 1 for result in named.values()):
        raise ValueError(
            "`results` has a vector θ and no sweep. Draw the columns of its `table()`."
        )
    return named, bool(sweep)


def _curves(named: dict[Any, Evaluation], member: str) -> dict[Any, np.ndarray]:
    """The member and its error, stacked, for each rule that has it."""
    curves = {
        name: np.array([getattr(result, member), getattr(result, f"{member}_se")], float)
        for name, result in named.items()
        if getattr(result, member) is not None
    }
    if any(curve.ndim > 2 for curve in curves.values()):
        raise ValueError("`results` has a vector θ. Draw the columns of its `table()`.")
    return curves


def _positions(x: Iterable[Any] | None, n: int, swept: bool) -> tuple[np.ndarray, list[str]]:
    """Where each point goes, and the ticks' names if `x` is not numbers."""
    if x is None:
        return np.arange(n), []
    values = np.asarray(x if hasattr(x, "__len__") or not isinstance(x, Iterable) else list(x))
    if values.shape != (n,):
        what = "point of the sweep" if swept else "unit"
        raise ValueError(f"`x` has shape {values.shape}. Give {n:,} values, one for each {what}.")
    if values.dtype.kind in "iuf":
        return values, []
    return np.arange(n), [str(value) for value in values]


def _draw(
    ax: Axes | None,
    named: dict[Any, Evaluation],
    curves: dict[Any, np.ndarray],
    x: Iterable[Any] | None,
    swept: bool,
    label: str,
    level: float | None = None,
) -> Axes:
    n = next(iter(curves.values())).shape[1]
    places, ticks = _positions(x, n, swept)
    ax, order, entries = canvas.axes(ax), np.argsort(places, kind="stable"), []
    for name, curve in curves.items():
        at, (mean, error), number = places[order], curve[:, order], list(named).index(name)
        style: dict[str, Any] = {"color": f"C{number}"}  # the same in both kinds of plot
        low, high = mean - 2 * error, np.minimum(mean + 2 * error, np.inf if level is None else 1)
        if swept and n > 1 and not ticks:
            style |= {"linestyle": _DASHES[number % len(_DASHES)]}
            style |= {"marker": "o" if n <= _MOST_MARKERS else "", "markersize": 3.5}
            ax.plot(at, mean, **style)
            ax.fill_between(at, low, high, color=style["color"], alpha=0.2, lw=0)
        else:  # nothing lies between units, or between names
            ax.plot(at, mean, **style, **canvas.dots(n))
            if n <= 10 * _MOST_MARKERS:
                ax.vlines(at, low, high, color=style["color"], alpha=0.3, lw=3)
        failed = int(np.sum(named[name].failed))
        text = ("" if name is None else f"{name}") + f" ({failed:,} failed)" * bool(failed)
        if text:
            entries.append((canvas.swatch(style.pop("color"), **style), text))
    if level is not None:
        line = ax.axhline(level, color="0.3", ls=":", lw=1, zorder=3)
        entries.append((line, f"nominal {100 * level:.6g}%"))
    if entries:
        canvas.legend(ax, entries)

    if ticks:
        stride = -(-n // _MOST_MARKERS)
        ax.set_xticks(places[::stride], ticks[::stride], **canvas.AS_TYPED)
    if x is None:
        ax.set_xlabel("point of the sweep" if swept else "unit")
        ax.locator_params(axis="x", integer=True)
    elif name := getattr(x, "name", None):
        ax.set_xlabel(str(name), **canvas.AS_TYPED)
    ax.set_ylabel(label, **canvas.AS_TYPED)
    return ax
