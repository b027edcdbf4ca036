"""The funnel plot."""

import numpy as np
lazy from matplotlib.axes import Axes

from jaxeb.diagnostics.predictive import scattered
from jaxeb.fitting.printing import counted
from jaxeb.fitting.result import Fit
from jaxeb.fitting.verdict import follows_precision, is_checkable, residuals_of
from jaxeb.plot import canvas
from jaxeb.plot.canvas import FITTED, PRIOR, RAW

_MOST_DOTS = 20_000
_PER_BIN = 15


def funnel(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the raw and shrunken estimates against their precision, the most precise at the top.

    A line joins the averages of the raw estimates at each precision. If it leans, the effects
    depend on precision, and the shrunken estimates should lean with it.

    Args:
        fit: The fit of one dataset, whose data have an `se`, `exposure` or `trials`.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import jaxeb as eb
        >>> schools = eb.datasets.eight_schools()
        >>> ax = eb.plot.funnel(eb.fit(eb.Normal(schools["y"], se=schools["se"]), eb.NormalPrior()))
    """
    fit = canvas.one_dataset(fit)
    if not fit.data.has_precision:
        raise ValueError(
            "A funnel plot needs an `se`, `exposure` or `trials`, which "
            f"{type(fit.data).__name__} data lack."
        )
    raw, size = canvas.raw_estimates(fit), fit.data.count_size
    height = np.asarray(vars(fit.data).get("se", np.exp(fit.data.log_precision)), float)
    usable = np.flatnonzero(np.isfinite(raw))
    is_noise, some = size is None, scattered(usable, _MOST_DOTS)
    ax = canvas.axes(ax)
    ax.set(
        xlabel=fit.data.theta_name, ylabel="standard error" if is_noise else "exposure or trials"
    )
    if not len(usable):
        canvas.remark(ax, "No unit has data")
        return ax
    ax.set_yscale("log" if height[usable].max() > 10 * height[usable].min() else "linear")
    ax.yaxis.set_inverted(is_noise)
    ax.plot(raw[some], height[some], color=RAW, **canvas.dots(len(some)))
    ax.plot(np.asarray(fit.mean)[some], height[some], color=FITTED, **canvas.dots(len(some)))
    entries = [(canvas.swatch(RAW), "raw"), (canvas.swatch(FITTED), "shrunken")]
    if len(usable) >= 3 * _PER_BIN:
        bins = np.array_split(usable[np.argsort(height[usable])], min(len(usable) // _PER_BIN, 10))
        path = np.array([(raw[rows].mean(), np.median(height[rows])) for rows in bins])
        entries.append((ax.plot(*path.T, color=PRIOR, lw=2)[0], "average raw estimate"))
    canvas.legend(ax, entries)
    residuals = residuals_of(fit) if is_checkable(fit) else None
    notes = []
    if residuals and follows_precision(fit, residuals):
        notes.append("The effects depend on precision. Try precision_trend=True.")
    if hidden := len(raw) - len(usable):
        notes.append(f"Not drawn: {counted(hidden, 'unit')} with no raw estimate.")
    if notes:
        canvas.remark(ax, " ".join(notes))
    return ax
