"""The forest plot."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes

from jaxeb.core.arrays import ArrayLike
from jaxeb.fitting.findings import typical_new_unit
from jaxeb.fitting.printing import counted
from jaxeb.fitting.result import Fit
from jaxeb.fitting.verdict import has_prior
from jaxeb.plot import canvas
from jaxeb.plot.canvas import AS_TYPED, FITTED, PRIOR, RAW
from jaxeb.plot.columns import write_beside

_MOST_ROWS = 60  # that can each have a label
_MOST_BARS = 20_000  # far more than there are pixels
_PALE = "#a6d3ee"
_REACH = 0.75  # how far a vague interval may stretch the axis, as a share of what the rest needs


def forest(
    fit: Fit,
    *,
    labels: Iterable[Any] | None = None,
    level: float = 0.95,
    sort: bool | None = None,
    transform: Callable[[np.ndarray], np.ndarray] | None = None,
    no_effect: float | None = 0.0,
    ax: Axes | None = None,
) -> Axes:
    """Draw each unit's raw and shrunken intervals, then the pooled and prediction intervals.

    The pooled interval is for the prior's centre, if all the units share one. The prediction
    interval is for a new unit's θ, at the average covariates and offset. An interval that runs off
    the axis, as an infinite one does, ends in an arrow. The shrunken numbers are written on the
    right, and beyond them the raw ones in grey. An unobserved unit is marked "no data": its
    interval is a prediction from the others.

    Args:
        fit: The fit of one dataset.
        labels: One per unit, drawn as typed. Of over 60 units, a few evenly spaced ones are named.
        level: The intervals' probability.
        sort: Whether to order the units by their estimates. By default, if there are over 60.
        transform: A function to apply to all that is drawn, which only rises or only falls. With
            `np.exp`, log ratios are shown as ratios on a log axis.
        no_effect: Where to draw a line, on θ's own scale. It is left out if it is `None`, or not
            inside θ's range.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import jaxeb as eb
        >>> schools = eb.datasets.eight_schools()
        >>> fit = eb.fit(eb.Normal(schools["y"], se=schools["se"]), eb.NormalPrior())
        >>> ax = eb.plot.forest(fit, labels=schools["school"])
    """
    fit = canvas.one_dataset(fit)
    k = fit.data.shape[-1]
    texts, few = canvas.names(labels, fit.data), k <= _MOST_ROWS
    shown = partial(_transformed, transform or np.positive)
    shrunken, raw = shown(_rows(fit.mean, *fit.interval(level))), shown(_raw_rows(fit, level, few))
    summaries = {name: shown(row) for name, row in _summaries(fit, level).items()}
    by_size = not few if sort is None else sort
    order = np.argsort(-shrunken[0], kind="stable") if by_size else np.arange(k)

    ax = canvas.axes(ax, (8.5, 1.3 + 0.27 * (k + len(summaries))) if few else (7, 5.5))
    ax.set(xscale=canvas.scale_for(fit.data, shrunken[0]), xlabel=fit.data.theta_name)
    if is_ratio := transform in (np.exp, jnp.exp):
        ax.set(xscale="log", xlabel="ratio")
    _set_limits(ax, raw, shrunken, list(summaries.values()))
    if is_ratio:
        _ratio_ticks(ax)
    y = np.arange(k, dtype=float)
    if few:
        _bars(ax, y - 0.18, raw[:, order], RAW, {"markersize": 4}, linewidths=1)
        _bars(ax, y + 0.12, shrunken[:, order], FITTED, {"markersize": 5.5}, linewidths=2)
    else:
        ends = np.r_[:100, k - 100 : k].clip(0, k - 1)  # once sorted, these stand apart
        some = np.union1d(np.arange(0, k, -(-k // _MOST_BARS)), ends)
        faint = canvas.dots(k) | {"markersize": 1.5 if k > 2000 else 2.5}
        solid = faint | {"alpha": 1, "markersize": 3, "zorder": 3}
        thin = {"linewidths": np.clip(150 / k, 0.3, 2), "rasterized": faint["rasterized"]}
        rows = shrunken[:, order[some]]
        _bars(ax, y[some], rows, FITTED, solid, colors=_PALE, zorder=1.5, **thin)
        _bars(ax, y, raw[:, order], "0.4", faint)

    step = 1 if few else k / 16
    places = k - 1 + step * (1.4 + np.arange(len(summaries)))
    for place, (name, row) in zip(places, summaries.items(), strict=True):
        _summary(ax, place, row, diamond=0.3 * step * (name == "Pooled"))
    if (centre := canvas.common_centre(fit)) is not None:
        ax.axvline(shown(np.array([centre]))[0], color=PRIOR, ls="--", lw=0.8, zorder=1.8)
    if no_effect is not None and no_effect > fit.data.link.lowest:
        ax.axvline(shown(np.array([no_effect], float))[0], color="0.2", lw=0.8, zorder=1.7)

    ticks = np.arange(k) if few else np.linspace(0, k - 1, 12 * (texts is not None)).astype(int)
    tags = [str(i) if texts is None else texts[i] for i in order[ticks]]
    unobserved = ~np.asarray(fit.data.observed)[order[ticks]]
    tags = [tag + " (no data)" * bool(flag) for tag, flag in zip(tags, unobserved, strict=True)]
    ax.set_yticks([*ticks, *places], [*tags, *summaries], **AS_TYPED)
    ax.set_ylim(max([k - 1, *places]) + 0.7 * step, -0.7 * step)
    ax.tick_params(axis="y", length=0 if few else 2)
    if not few:
        ax.set_ylabel(counted(k, "unit") + ", by estimate" * by_size)
    written = [*zip(y, shrunken[:, order].T, strict=True)] if few else []
    written += zip(places, summaries.values(), strict=True)
    known = [row for row in zip(y, raw[:, order].T, strict=True) if few and not np.isnan(row[1][0])]
    write_beside(ax, {None: written, "0.45": known}, fit.data.is_scale)

    percent = f"{100 * float(level):.10g}% interval"
    entries = [
        (canvas.swatch(RAW, linestyle="-" if few else "none"), "raw" + f", {percent}" * few),
        (
            canvas.swatch(FITTED if few else _PALE, linestyle="-", mfc=FITTED),
            f"shrunken, {percent}",
        ),
    ]
    if has_prior(fit):
        canvas.legend(ax, entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderpad=0)
    else:
        canvas.remark(ax, canvas.NO_PRIOR)
    return ax


def _rows(*columns: ArrayLike) -> np.ndarray:
    """Estimates, lower limits and upper limits, stacked."""
    return np.array([np.asarray(column, float) for column in columns])


@np.errstate(over="ignore")
def _transformed(function: Callable[[np.ndarray], Any], rows: np.ndarray) -> np.ndarray:
    """An estimate and any limits, with the lower limit still first."""
    rows = np.asarray(function(rows), float)
    return np.concatenate([rows[:1], np.sort(rows[1:], axis=0)])


def _ratio_ticks(ax: Axes) -> None:
    """Plain numbers, however short or long the log axis is."""
    low, high = ax.get_xlim()
    ticks: Any = ticker.LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,))
    if high < 8 * low:
        ticks = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
    ax.xaxis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter="")


def _raw_rows(fit: Fit, level: float, with_limits: bool) -> np.ndarray:
    raw = canvas.raw_estimates(fit)
    if not with_limits:
        return _rows(raw, raw + np.nan, raw + np.nan)
    # A fit that doesn't pool gives the exact raw intervals, from code that is compiled already.
    unpooled = fit._replace(_learned=fit._learned._replace(pooled=jnp.asarray(np.False_)))
    return np.where(np.isnan(raw), np.nan, _rows(raw, *unpooled.interval(level)))


def _summaries(fit: Fit, level: float) -> dict[str, np.ndarray]:
    if not has_prior(fit):
        return {}
    rows: dict[str, np.ndarray] = {}
    if canvas.common_centre(fit) is not None:
        estimated = fit.hyperparameters(level).get(fit.prior.centre_name)
        rows |= (
            {}
            if estimated is None
            else {"Pooled": fit.prior.centre_as_theta(_rows(*estimated), fit.data)}
        )
    name, new = typical_new_unit(fit)
    name = name.capitalize()
    return rows | {name: _rows(new.mean, *new.interval(level))[:, 0]}


def _set_limits(ax: Axes, raw: np.ndarray, shrunken: np.ndarray, summaries: list[Any]) -> None:
    """Show every estimate and every observed unit's shrunken interval, and most of the rest."""
    scale = ax.xaxis.get_transform()

    def span(*values: np.ndarray) -> np.ndarray:
        x = np.concatenate([np.ravel(x) for x in values])
        x = scale.transform(x[np.isfinite(x) & ((x > 0) | (ax.get_xscale() != "log"))])
        return np.array([x.min(), x.max()] if len(x) else [-1.0, 1.0])

    observed = ~np.isnan(raw[0])
    needed = span(raw[0], shrunken[0], shrunken[:, observed | ~observed.any()])
    slack = _REACH * np.ptp(needed) or np.inf
    ends = np.clip(span(raw, shrunken, *summaries), needed[0] - slack, needed[1] + slack)
    margin = 0.04 * (np.ptp(ends) or abs(ends[0]) or 1)
    ax.set_xlim(*scale.inverted().transform(ends + np.array([-margin, margin])))


def _bars(
    ax: Axes, y: np.ndarray, rows: np.ndarray, colour: str, dots: dict[str, Any], **lines: Any
) -> None:
    """Estimates on their intervals, with arrows for what lies off the axis."""
    left, right = ax.get_xlim()
    known = ~np.isnan(rows[1])
    lines, dots = {"colors": colour} | lines, {"marker": "o", "linestyle": "none"} | dots
    ax.hlines(y[known], *np.clip(rows[1:, known], left, right), **lines)
    # With neither data nor a prior, a unit has no estimate to speak of.
    estimates = np.where(np.isinf(rows[1]) & np.isinf(rows[2]), np.nan, rows[0])
    ax.plot(estimates, y, color=colour, **dots)
    for end, marker, past in ((left, "<", rows < left), (right, ">", rows > right)):
        if len(heights := y[past.any(axis=0)]):
            ends = np.full(len(heights), end)
            ax.plot(ends, heights, marker, color=colour, markersize=5, clip_on=False, zorder=3)


def _summary(ax: Axes, y: float, row: np.ndarray, diamond: float) -> None:
    left, right = ax.get_xlim()
    if diamond and left <= row[1] < row[2] <= right:
        ax.fill(row[[1, 0, 2, 0]], y + diamond * np.array([0, 1, 0, -1]), color=PRIOR, lw=0.5)
    else:
        marker = {"marker": "D" if diamond else "o", "markersize": 5.5}
        _bars(ax, np.array([y]), row[:, None], PRIOR, marker, linewidths=2)
