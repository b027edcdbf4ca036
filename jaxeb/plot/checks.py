"""Pictures that set the fitted prior beside the data."""

from typing import Any

import jax
import numpy as np
lazy from matplotlib.axes import Axes
lazy from scipy import special

from jaxeb.diagnostics.predictive import Predictive
from jaxeb.diagnostics.residuals import Residuals, one_per_unit, unit_count
from jaxeb.distributions.host import HostDistribution, HostMixture, HostTabulated, linked, unlinked
from jaxeb.fitting.printing import counted
from jaxeb.fitting.result import Fit
from jaxeb.fitting.verdict import (
    follows_precision,
    has_prior,
    is_checkable,
    is_testable,
    residuals_of,
    verdict_on,
)
from jaxeb.observations.base import Observation
from jaxeb.plot import canvas
from jaxeb.plot.canvas import FITTED, PRIOR, RAW

_MOST_TICKS = 100
_CELLS = 400  # along the prior's curve
_MICROSECONDS = 5e5  # what a curve's average over the units may take
_TALLEST = 2.5  # histograms; a taller prior is cut off
_HEADROOM = 1.25  # for the legend
_BAND = 0.99


def prior(fit: Fit, *, bins: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw the fitted prior over a histogram of the raw estimates.

    The raw estimates are noisy, so the prior should be narrower than they are. What should match
    them is the outline, the histogram that the prior predicts. All are in units per bin, and a
    point mass is a stem. With covariates or offsets, the prior is the average of the units' own.

    Args:
        fit: The fit of one dataset.
        bins: About how many bins the histogram has.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import jaxeb as eb
        >>> schools = eb.datasets.eight_schools()
        >>> fit = eb.fit(eb.Normal(schools["y"], se=schools["se"]), eb.NormalPrior())
        >>> ax = eb.plot.prior(fit)
    """
    fit = canvas.without_clusters(fit)
    if bins is not None and not (isinstance(bins, int | np.integer) and 1 <= bins <= 1000):
        raise ValueError(f"`bins` is {bins!r}: it must be a whole number from 1 to 1,000.")
    raw = canvas.raw_estimates(fit)
    units = fit._units.without_rounding()
    index, zeros = one_per_unit(units), np.sum(units.data.observed & ~units.data.used_in_fit)
    index = index[np.isfinite(raw[index])]
    ax = canvas.axes(ax)
    scale = canvas.scale_for(fit.data, raw)
    ax.set(xscale=scale, xlabel=fit.data.theta_name, ylabel="units per bin")
    if not len(index):
        canvas.remark(ax, "No unit has data")
        return ax

    model = Predictive.of(fit._units, fit.prior, index) if has_prior(fit) else None
    count_size = None if model is None else model.count_size
    values = raw[index] if model is None or count_size is None else model.data._first / count_size
    edges = _edges(fit, np.asarray(values), count_size, bins, log=scale == "log")
    drawn, each = np.histogram(values, edges)[0], unit_count(units) / len(index)
    heights = each * drawn
    entries = [(ax.stairs(heights, edges, fill=True, color="0.85"), "raw estimates")]
    if len(index) <= _MOST_TICKS:
        rug: dict[str, Any] = {
            "transform": ax.get_xaxis_transform(),
            "color": "0.3",
            "markersize": 10,
        }
        ax.plot(values, np.full(len(index), 0.02), "|", zorder=4, **rug)
    top = float(heights.max())
    if model is not None:
        if fit.data.has_threshold:
            expected = unit_count(units) * _expected_shares(fit, model, edges)
            outline = ax.stairs(expected, edges, baseline=None, color=FITTED, lw=1.3)
            entries.append((outline, "as the prior predicts them"))
            top = max(top, expected.max())
        top = _draw_prior(ax, fit, model, edges, top, entries)
    ax.set_ylim(0, _HEADROOM * max(top, 1))
    ax.locator_params(axis="y", integer=True)
    canvas.legend(ax, entries)
    if model is None:
        canvas.remark(ax, canvas.NO_PRIOR)
    elif beyond := round(float(zeros + each * (len(index) - drawn.sum()))):
        canvas.remark(ax, f"Not drawn: {counted(beyond, 'unit')} beyond the axis")
    return ax


def _edges(
    fit: Fit, values: np.ndarray, count_size: np.ndarray | None, bins: int | None, log: bool
) -> np.ndarray:
    """Even bins over all but the far outliers. Counts on one exposure get whole steps."""
    x = np.log(values) if log else values
    low, high = np.quantile(x, [0.01, 0.99])
    reach = 0.5 * (high - low) or np.inf
    low, high = max(low - reach, x.min()), min(high + reach, x.max())
    bins = bins or int(np.clip(3 * len(x) ** (1 / 3), 6, 60))
    if count_size is not None and np.ptp(count_size) == 0:
        first, last = np.round(np.array([low, high]) * count_size[0])
        step = max(np.round((last - first) / bins), 1)
        return (np.arange(first, last + step + 0.5, step) - 0.5) / count_size[0]

    # With few units, the prior reaches well beyond them.
    margin = (high - low) * len(x) ** -0.45 or abs(low) / 2 or 1
    low, high = low - margin, high + margin
    if log:
        return np.exp(np.linspace(low, high, bins + 1))
    low, high = np.clip([low, high], fit.data.link.lowest, fit.data.link.highest)
    nudge = 1e-9 * (high - low)  # keeps every ratio of counts off the edges
    return np.linspace(low - nudge, high + np.e * nudge, bins + 1)


def _expected_shares(fit: Fit, model: Predictive, edges: np.ndarray) -> np.ndarray:
    """The chance that a unit's raw estimate falls in each bin."""
    most = int(np.clip(_MICROSECONDS / (model.cost * len(edges)), 1, 5000))
    # Evenly through the units in order of precision, which is steadier than a random choice.
    order = np.argsort(model.centre_and_variance()[1], kind="stable")
    most = min(most, len(order))
    some = model.rows[order[((np.arange(most) + 0.5) * len(order) / most).astype(int)]]
    grid = Predictive.of(fit._units, fit.prior, np.repeat(some, len(edges)))
    limits = np.tile(edges, len(some))
    limits = limits if grid.count_size is None else np.floor(limits * grid.count_size)
    return np.diff(special.ndtr(grid.at_most(limits)).reshape(len(some), -1).mean(axis=0))


def _draw_prior(
    ax: Axes, fit: Fit, model: Predictive, edges: np.ndarray, top: float, entries: list[Any]
) -> float:
    """Add the prior's curve and stems, and their legend. Returns the height that they need."""
    law, k, data = model.prior, len(model.rows), model.data
    moved = canvas.is_moved(fit) or bool(np.ptp(getattr(law, "scale", 1)) or fit._units.predictors)
    name, weight, cells, peak = "fitted prior" + ", over all units" * moved, 1.0, _CELLS, 0.0
    if (smoothed := fit.prior.for_drawing(law)) is not law:
        law, cells = smoothed, min((np.size(law[1]) + 1) // 2, _CELLS)
    elif isinstance(law, HostMixture) and (atoms := _point_masses(law, data)).any():
        if moved:  # each unit has its own point masses, which only bins can show
            cells = len(edges) - 1
        else:
            peak = _draw_stems(ax, model, law.points[atoms], law.weights[atoms], edges, top)
            entries.append((canvas.swatch(PRIOR), "fitted prior's point masses"))
            rest: Any = {x: getattr(law, x)[~atoms] for x in ("points", "sds", "weights")}
            weight, law = law.weights[~atoms].sum(), law._replace(**rest, pinned=None)
            name = "the rest of it"
    if weight > 0:
        scale = ax.xaxis.get_transform()
        ends = scale.transform(np.clip(edges[[0, -1]], data.link.lowest, data.link.highest))
        even, step = np.linspace(ends[0], ends[1], cells + 1, retstep=True)
        grid = scale.inverted().transform(even)
        shares = _prior_shares(law, linked(data.domain, grid), k, 300 if moved else 1, weight)
        curve = (
            unit_count(fit._units.without_rounding())
            * shares
            * np.ptp(scale.transform(edges[:2]))
            / step
        )
        line = ax.plot((grid[1:] + grid[:-1]) / 2, curve, color=PRIOR, lw=2)[0]
        entries.append(
            (line, name + " (peak cut off)" * bool(curve.max() > _HEADROOM * _TALLEST * top))
        )
        peak = max(peak, curve.max())
    return float(np.clip(peak, top, _TALLEST * top))


def _point_masses(law: HostMixture, data: Observation) -> np.ndarray:
    """Which components have no width, as none has at an end of θ's range."""
    return (law.sds == 0) | np.isin(
        unlinked(data.domain, law.points), [data.link.lowest, data.link.highest]
    )


@np.errstate(all="ignore")
def _prior_shares(
    law: HostDistribution, z: np.ndarray, k: int, most: int, weight: float
) -> np.ndarray:
    """The prior's mass between the points z, averaged over some of the k units."""
    most = min(most, k, 10_000 // len(law.points) + 1 if isinstance(law, HostMixture) else k)
    some = np.argsort(law[0])[((np.arange(most) + 0.5) * k / most).astype(int)]
    if isinstance(law, HostMixture):
        offset = np.broadcast_to(law.offset, k)[some]
        law = law._replace(weights=law.weights / weight, offset=offset)
    if isinstance(law, HostMixture | HostTabulated):
        law = law._replace(shift=law.shift[some], scale=np.broadcast_to(law.scale, k)[some])
    else:
        law = jax.tree.map(lambda x: x[some] if np.ndim(x) else x, law)
    return weight * np.diff(special.ndtr(law.score(z[:, None])).mean(axis=1))


def _draw_stems(
    ax: Axes,
    model: Predictive,
    points: np.ndarray,
    weights: np.ndarray,
    edges: np.ndarray,
    top: float,
) -> float:
    """Point masses, as tall as their numbers of units if that fits. The largest are labelled."""
    points, which = np.unique(points, return_inverse=True)
    x, weights = unlinked(model.data.domain, points), np.bincount(which, weights)
    heights = weights * min(len(model.rows), 0.8 * _TALLEST * top / weights.max())
    seen = (weights > 1e-3 * weights.max()) & ((x > 0) | (ax.get_xscale() != "log"))
    ax.vlines(x[seen], 0, heights[seen], color=PRIOR, lw=1.5)
    ax.plot(x[seen], heights[seen], "o", color=PRIOR, markersize=4)
    written: list[float] = []
    for i in np.argsort(-weights)[:5]:
        if weights[i] >= 0.05 and all(abs(x[i] - at) > np.ptp(edges) / 12 for at in written):
            place = {"xytext": (5, 0), "textcoords": "offset points", "va": "center"}
            ax.annotate(f"{weights[i]:.0%}", (x[i], heights[i]), color=PRIOR, **place)  # type: ignore[arg-type]
            written.append(x[i])
    return heights.max()


def residuals(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the predictive residuals against the normal quantiles that they should follow.

    A residual is Φ⁻¹ of the chance, under the fitted prior, of data below the unit's own. Ends
    that bend away from the line, steeper than it, are heavy tails; a bow is skew; a step in the
    middle is a gap between two modes. The line above the plot is the verdict of `print(fit)`.

    Args:
        fit: The fit of one dataset, or its `predict` of new data for a held-out check.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import jaxeb as eb
        >>> schools = eb.datasets.eight_schools()
        >>> fit = eb.fit(eb.Normal(schools["y"], se=schools["se"]), eb.NormalPrior())
        >>> eb.plot.residuals(fit).get_title("left")
        '8 units: the residuals do not reject the prior'
    """
    fit = canvas.without_clusters(fit)
    ax = canvas.axes(ax, (5.6, 4.8))
    ax.set(xlabel="normal quantile", ylabel="predictive residual")
    found = residuals_of(fit)
    if found is None or not len(found.z):
        canvas.remark(ax, "No unit has data to check" if has_prior(fit) else canvas.NO_PRIOR)
        return ax

    n = len(found.z)
    quantile = lambda rank: special.ndtri((rank - 0.375) / (n + 0.25))  # Blom's
    ends = quantile(np.array([1, n]))
    ranks = special.ndtr(np.linspace(ends[0], ends[1], 200)) * (n + 0.25) + 0.375
    tail = (1 - _BAND) / 2
    limits = (special.ndtri(special.betaincinv(ranks, n + 1 - ranks, p)) for p in (tail, 1 - tail))
    band = ax.fill_between(quantile(ranks), *limits, color="0.88", lw=0)
    line = ax.plot(ends, ends, color=RAW, lw=1)[0]
    style: dict[str, Any] = canvas.dots(n) | {
        "alpha": 1,
        "markersize": max(canvas.dots(n)["markersize"], 3),
    }
    ax.plot(quantile(np.arange(1, n + 1)), np.sort(found.z), color=FITTED, **style)
    entries = [(line, "if the prior is right"), (band, f"{_BAND:.0%} range of each point")]
    canvas.legend(ax, entries, loc="upper left")
    canvas.remark(ax, _finding(fit, found))
    return ax


def _finding(fit: Fit, found: Residuals) -> str:
    size = counted(found.available, "unit")
    size = size if len(found.z) == found.available else f"{len(found.z):,} of {size}"
    if not found.model.is_exact:
        return f"{size}; approximate, because {type(fit.data).__name__} has no `sample` method"
    if is_checkable(fit) and follows_precision(fit, found):
        return f"{size}: the effects depend on precision. Try precision_trend=True."
    verdict = verdict_on(fit, found) if is_testable(fit) else None
    if verdict is None:
        return size
    if verdict.shape:
        return f"{size}: the residuals {verdict.shape.value}. Try {verdict.instead}."
    if verdict.given:
        return f"{size}: the residuals reject the given {' and '.join(verdict.given)}"
    return f"{size}: the residuals do not reject the prior"
