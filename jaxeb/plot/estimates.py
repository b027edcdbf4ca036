"""Raw estimates against shrunken ones."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection
lazy from scipy.optimize import isotonic_regression

from jaxeb.diagnostics.predictive import rough
from jaxeb.fitting.printing import counted
from jaxeb.fitting.result import Fit
from jaxeb.fitting.verdict import has_prior
from jaxeb.observations.base import Observation
from jaxeb.plot import canvas
from jaxeb.plot.canvas import AS_TYPED, FITTED, PRIOR, RAW

_MOST_LINES = 40
_EXTREMES = [0, 1, 2, -3, -2, -1]
_SHADES = ("#56b4e9", FITTED, "#06283d")  # from the noisiest units to the most precise


def shrinkage(
    fit: Fit,
    *,
    labels: Iterable[Any] | None = None,
    style: Literal["lines", "points"] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each observed unit's raw estimate against its shrunken one.

    Args:
        fit: The fit of one dataset.
        labels: One per unit, drawn as typed. Of over 40 units, the three at each end are named.
        style: `"lines"` joins each unit's two estimates, and is the default for up to 40 units.
            `"points"` is a scatter plot, shaded by the units' precision.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import jaxeb as eb
        >>> schools = eb.datasets.eight_schools()
        >>> fit = eb.fit(eb.Normal(schools["y"], se=schools["se"]), eb.NormalPrior())
        >>> ax = eb.plot.shrinkage(fit, labels=schools["school"])
    """
    fit = canvas.one_dataset(fit)
    if style not in (None, "lines", "points"):
        raise ValueError(f'`style` is {style!r}: it must be "lines" or "points".')
    raw, mean = canvas.raw_estimates(fit), np.asarray(fit.mean, float)
    texts, scale = canvas.names(labels, fit.data), canvas.scale_for(fit.data, raw)
    observed = ~np.isnan(raw)
    shown = np.isfinite(raw) & np.isfinite(mean) & ((raw > 0) | (scale == "linear"))
    raw, mean, n = raw[shown], mean[shown], int(shown.sum())
    lines = style == "lines" or (style is None and n <= _MOST_LINES)
    tall = lines and texts is not None and n <= _MOST_LINES
    ax = canvas.axes(ax, (6.4, max(4.4, 1 + 0.17 * n * tall)))
    ax.set_yscale(scale)

    tags = []
    if texts is not None:
        named = np.arange(n) if n <= _MOST_LINES else np.argsort(mean)[_EXTREMES]
        tags = [*zip(texts[shown][named], raw[named], mean[named], strict=True)]
    entries = []
    if (centre := canvas.common_centre(fit)) is not None:
        entries.append((ax.axhline(centre, color=PRIOR, ls="--", lw=1), "prior's centre"))
    what = fit.data.theta_name
    if lines:
        _lines(ax, raw, mean, tags)
        ax.set_ylabel(what)
    else:
        ax.set(xscale=scale, xlabel=f"raw {what}", ylabel=f"shrunken {what}")
        entries = _points(ax, raw, mean, tags, _precision_groups(fit.data, shown)) + entries
    if entries:
        canvas.legend(ax, entries, loc="best" if lines and n <= _MOST_LINES else "upper left")

    left_out = {"without data": ~observed, "off the scale": observed & ~shown}
    notes = [f"{counted(int(x.sum()), 'unit')} {why}" for why, x in left_out.items() if x.any()]
    if notes or not has_prior(fit):
        canvas.remark(ax, f"Not drawn: {', '.join(notes)}" if has_prior(fit) else canvas.NO_PRIOR)
    return ax


def _lines(ax: Axes, raw: np.ndarray, mean: np.ndarray, tags: list[Any]) -> None:
    style, sides = canvas.dots(len(raw)), np.tile([0, 1], (len(raw), 1))
    segments: Any = np.stack([sides, np.stack([raw, mean], axis=1)], axis=-1)
    faint = {"alpha": 0.6 * style["alpha"] ** 2, "rasterized": style["rasterized"]}
    ax.add_collection(LineCollection(segments, colors=FITTED, linewidths=1, **faint))
    ax.plot(sides[:, 0], raw, color=RAW, **style)
    ax.plot(sides[:, 1], mean, color=FITTED, **style)
    ax.set_xticks([0, 1], ["raw", "shrunken"])
    ax.set_xlim(-0.08, 1.08)
    if not tags:
        return

    ax.yaxis.set(ticks_position="right", label_position="right")
    ax.spines["left"].set_visible(False)
    ax.spines["right"].set_visible(True)
    _name(ax, [(text, 0, y) for text, y, _ in tags], side=0)


def _name(ax: Axes, tags: list[Any], side: int) -> None:
    """Write each (text, x, y) in the left (0) or right (1) margin, with a line to its point."""
    tags = sorted(tags, key=lambda tag: tag[2], reverse=True)[::-1]  # ties read downwards
    ax.autoscale_view()
    heights = (ax.transScale + ax.transLimits).transform([tag[1:] for tag in tags])[:, 1]
    places = _spread(heights, gap=11 / (72 * ax.bbox.height / ax.figure.dpi))
    line = {"arrowstyle": "-", "color": "0.8", "lw": 0.6, "relpos": (1 - side, 0.5), "shrinkB": 4}
    style = {"ha": ("right", "left")[side], "va": "center", "fontsize": "small", **AS_TYPED}
    for (text, *point), place in zip(tags, places, strict=True):
        ax.annotate(text, tuple(point), (side, place), "data", "axes fraction", line, **style)


def _spread(wanted: np.ndarray, gap: float) -> np.ndarray:
    """The places between 0 and 1, at least `gap` apart, nearest to these sorted ones."""
    steps = np.arange(len(wanted)) * min(gap, 1 / len(wanted))
    return np.clip(isotonic_regression(wanted - steps).x, 0, 1 - steps[-1]) + steps


def _points(
    ax: Axes, raw: np.ndarray, mean: np.ndarray, tags: list[Any], groups: list[Any]
) -> list[tuple[Any, str]]:
    entries = []
    for members, shade, name in groups:
        ax.plot(raw[members], mean[members], color=shade, **canvas.dots(len(raw)))
        entries.append((canvas.swatch(shade), name))
    if len(raw):
        ends = [raw.min(), raw.max()]
        entries.append((ax.plot(ends, ends, color=RAW, lw=1, zorder=1)[0], "no shrinkage"))
    if tags:
        _name(ax, tags, side=1)
    return entries


def _precision_groups(data: Observation, shown: np.ndarray) -> list[tuple[np.ndarray, str, str]]:
    """Up to three groups of units, the noisiest first, each with its shade and its name."""
    names: list[str] = [name for name in ("se", "exposure", "trials", "df") if name in vars(data)]
    if data.has_threshold and names:
        name, values = names[0], np.asarray(vars(data)[names[0]], float)[shown]
    else:
        name, values = "standard error", rough(data)[1][shown]
    if not len(values):
        return []
    third = np.searchsorted(np.quantile(values, [1 / 3, 2 / 3]), values)
    groups = [third == i for i in np.unique(third)][:: -1 if name.startswith("s") else 1]
    shades = {1: _SHADES[1:2], 2: _SHADES[::2], 3: _SHADES}[len(groups)]
    number = lambda x: f"{float(f'{x:.3g}'):,g}"
    span = lambda x: " to ".join(dict.fromkeys(map(number, (x.min(), x.max()))))
    return [
        (g, shade, f"{name} {span(values[g])}") for g, shade in zip(groups, shades, strict=True)
    ]
