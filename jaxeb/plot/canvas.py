"""What the plots share: their axes, their text, and what they require of a fit."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from jaxeb.core.status import Status
from jaxeb.fitting.printing import counted
from jaxeb.fitting.result import Fit
from jaxeb.fitting.verdict import has_clusters, has_prior
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.sharding import gathered

RAW, FITTED, PRIOR = "0.6", "#0072b2", "#d55e00"  # told apart with any colour vision

AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
NO_PRIOR = "Not pooled: too few units to learn the prior, or an infinite spread"


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.4)) -> Axes:
    """The user's axes, or those of a new figure of this size in inches."""
    try:
        given = isinstance(ax, Axes)  # the first use of matplotlib
    except ImportError as error:
        raise ImportError('`eb.plot` needs matplotlib: `pip install "jaxeb[plot]"`.') from error
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    elif not given:
        raise ValueError(f"`ax` is a {type(ax).__name__}: it must be one matplotlib `Axes`.")
    return ax


def legend(ax: Axes, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """A legend of (artist, name) pairs. Given the names, matplotlib would drop or typeset some."""
    options = {"edgecolor": "none", "fontsize": "small", "loc": "best"} | options
    box = ax.legend([artist for artist, _ in entries], ["name"] * len(entries), **options)
    for text, (_, name) in zip(box.get_texts(), entries, strict=True):
        text.set(text=name, **AS_TYPED)


def remark(ax: Axes, text: str) -> None:
    """A line above the axes, which leaves the centred title to the user."""
    ax.set_title(text, loc="left", fontsize="small", color="0.3", wrap=True)


def names(labels: Iterable[Any] | None, data: Observation) -> np.ndarray | None:
    """One string per unit, by position."""
    if labels is None:
        return None
    (k,) = data.shape
    data.require_aligned(labels=labels)
    column = isinstance(labels, Iterable) and not isinstance(labels, str | bytes)
    if not column or len(getattr(labels, "shape", (k,))) != 1:
        raise ValueError("`labels` must be a list or a column, with one label per unit.")
    texts = np.array([str(label) for label in labels], object)
    if len(texts) != k:
        units = counted(k, "unit")
        raise ValueError(f"`labels` has {len(texts):,} values, but the fit has {units}.")
    return texts


def one_dataset(fit: Fit) -> Fit:
    """`fit`, unless it can't be drawn."""
    if not isinstance(fit, Fit):
        raise ValueError(
            f"`fit` is a {type(fit).__name__}: it must be the result of `eb.fit`. "
            "From `eb.fit_groups`, take one group with `result[label]`."
        )
    if is_traced(fit):
        raise ValueError("Plots run on the host. Return the fit from the transformation first.")
    if fit.data.event_ndim:
        raise ValueError(
            "`fit` has a vector θ, and plots are for a scalar one. Draw a coordinate from the "
            "columns of `fit.table()`, or fit it alone with `eb.Normal`."
        )
    if batch := fit.status.shape:
        raise ValueError(
            f"`fit` is a batch of shape {batch}, and a plot shows one dataset. Pick one with "
            f"`jax.tree.map(lambda x: x[{', '.join('0' * len(batch))}], fit)`."
        )
    labels, fit = fit.data._labels, gathered(fit)
    fit = fit._replace(_units=fit._units._replace(data=fit.data._replace(_labels=labels)))
    if int(fit.status) == Status.INVALID_INPUT:
        raise ValueError(
            "`fit` has status INVALID_INPUT, so its results are NaN. Call `eb.fit` outside any "
            "transformation to see which value is bad."
        )
    fit._units.require_data("A plot")
    return fit


def raw_estimates(fit: Fit) -> np.ndarray:
    """NaN for an unobserved unit."""
    return np.where(fit.data.observed, np.asarray(fit.data.raw, float), np.nan)


def is_moved(fit: Fit) -> bool:
    """Whether the units' priors have different centres. Clusters' effects average to 0."""
    units = fit._units
    return units.covariates is not None or units.offset is not None or bool(fit.prior.trend_coef)


def without_clusters(fit: Fit) -> Fit:
    """`one_dataset`, for a plot that sets each unit beside one prior."""
    fit = one_dataset(fit)
    if has_clusters(fit):
        raise ValueError(
            "`fit` has clusters, so its units are not independent draws from the prior. Draw "
            "`eb.plot.forest`, or the columns of `fit.cluster_effects()`."
        )
    return fit


def common_centre(fit: Fit) -> float | None:
    """The value that all the units are pulled towards, if there is one."""
    prior = fit.prior
    if prior.has_centre and has_prior(fit) and not is_moved(fit):
        return float(prior.centre_as_theta(prior.given[prior.centre_name], fit.data))
    return None


def scale_for(data: Observation, values: np.ndarray) -> str:
    """Variances span orders of magnitude. Rates may too, but their zeros matter."""
    return "log" if data.is_scale and np.any(values > 0) else "linear"


def dots(n: int) -> dict[str, Any]:
    """A marker style under which a cloud of n points shows its density."""
    return {
        "linestyle": "none",
        "marker": "o",
        "markeredgewidth": 0,
        "markersize": float(np.clip(16 * max(n, 1) ** -0.25, 2, 6)),
        "alpha": float(np.clip(8 * max(n, 1) ** -0.3, 0.4, 1)),
        "rasterized": n > 2000,
    }


def swatch(colour: str, **style: Any) -> Any:
    """A legend's marker, legible however faint the points are."""
    style = {"marker": "o", "linestyle": "none"} | style
    return Line2D([], [], color=colour, **style)
