"""Effect sizes from the summaries of two arms. The formulas are those of metafor's `escalc`.

Each function takes `where`, a boolean mask. Studies where it is false are unobserved, and may
hold NaN.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type, lost_in_rounding
from jaxeb.core.checks import Check, require
from jaxeb.core.frames import aligned_labels
from jaxeb.distributions.student import log_t_density
from jaxeb.numerics.stirling import HALF_LOG_TWO_PI
from jaxeb.observations.normal import Normal
from jaxeb.observations.student_t import StudentT
from jaxeb.runtime import programs
from jaxeb.runtime.promotion import promoting

__all__ = [
    "difference",
    "log_odds_ratio",
    "log_risk_ratio",
    "relative_lift",
    "standardised_difference",
]

_ARMS = ("", "control_")
_TABLE, _SUMMARY = ("events", "trials"), ("mean", "sd", "n")
_SUBTRACTED = {arm + name for arm in _ARMS for name in (*_TABLE, "mean")}
Columns = dict[str, Array]


def log_risk_ratio(
    events: ArrayLike,
    trials: ArrayLike,
    *,
    control_events: ArrayLike,
    control_trials: ArrayLike,
    where: ArrayLike | None = None,
) -> Normal:
    """The log of each study's risk in the treated arm over its risk in the control arm.

    If any of a study's four cells is 0, each gets ½ added. A study is unobserved if an arm is
    empty, or if everyone in it had the same outcome.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.effects.log_risk_ratio([4], [123], control_events=[11], control_trials=[139])
        >>> print(f"{data.y[0]:.3f} ± {data.se[0]:.3f}")
        -0.889 ± 0.571
    """
    columns = events, trials, control_events, control_trials
    return _observation(Normal, _risk_ratio, _table_checks, _columns(_TABLE, columns, where))


def log_odds_ratio(
    events: ArrayLike,
    trials: ArrayLike,
    *,
    control_events: ArrayLike,
    control_trials: ArrayLike,
    where: ArrayLike | None = None,
) -> Normal:
    """As `log_risk_ratio`, for the odds."""
    columns = events, trials, control_events, control_trials
    return _observation(Normal, _odds_ratio, _table_checks, _columns(_TABLE, columns, where))


def difference(
    mean: ArrayLike,
    sd: ArrayLike,
    n: ArrayLike,
    *,
    control_mean: ArrayLike,
    control_sd: ArrayLike,
    control_n: ArrayLike,
    where: ArrayLike | None = None,
) -> StudentT:
    """The treated arm's mean less the control's, with Welch's se and degrees of freedom.

    A study is unobserved if an arm has fewer than two subjects.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.effects.difference([5], 2, 4, control_mean=3, control_sd=2, control_n=4)
        >>> print(f"{data.y[0]:.0f} ± {data.se[0]:.2f}, on {data.df[0]:.0f} degrees of freedom")
        2 ± 1.41, on 6 degrees of freedom
    """
    columns = mean, sd, n, control_mean, control_sd, control_n
    return _observation(StudentT, _difference, _arm_checks, _columns(_SUMMARY, columns, where))


def standardised_difference(
    mean: ArrayLike,
    sd: ArrayLike,
    n: ArrayLike,
    *,
    control_mean: ArrayLike,
    control_sd: ArrayLike,
    control_n: ArrayLike,
    where: ArrayLike | None = None,
) -> Normal:
    """Hedges's g: that difference over the pooled sd, corrected for its bias in small studies."""
    columns = mean, sd, n, control_mean, control_sd, control_n
    return _observation(Normal, _hedges, _arm_checks, _columns(_SUMMARY, columns, where))


def relative_lift(
    mean: ArrayLike,
    sd: ArrayLike,
    n: ArrayLike,
    *,
    control_mean: ArrayLike,
    control_sd: ArrayLike,
    control_n: ArrayLike,
    where: ArrayLike | None = None,
) -> Normal:
    """`mean / control_mean − 1`, with the delta method's standard error.

    For a conversion rate p, give `mean=p` and `sd=sqrt(p * (1 - p))`. If conversions are few,
    `log_risk_ratio` is safer. A study is unobserved if an arm has fewer than two subjects.
    """
    columns = mean, sd, n, control_mean, control_sd, control_n
    return _observation(Normal, _lift, _lift_checks, _columns(_SUMMARY, columns, where))


def _columns(names: tuple[str, ...], values: tuple[Any, ...], where: Any) -> tuple[Columns, Any]:
    """The arguments as arrays of one shape, and their pandas labels."""
    given = dict(zip((arm + name for arm in _ARMS for name in names), values, strict=True))
    dtype = float_type(*given.values())
    given["where"] = 1 if where is None else where
    labels = aligned_labels({}, **{name: (x, 0) for name, x in given.items()})
    arrays = {name: as_float(name, x, dtype) for name, x in given.items()}
    for name in filter(_SUBTRACTED.__contains__, given):
        arrays[f"{name}_lost"] = as_float(name, lost_in_rounding(name, given[name], dtype), dtype)
    shape = max((x.shape for x in arrays.values()), key=lambda shape: (len(shape), shape)) or (1,)
    return {name: broadcast(name, x, shape) for name, x in arrays.items()}, labels


def _observation(
    kind: Any, formula: Callable[..., Any], checks: Callable[..., Any], given: Any
) -> Any:
    columns, labels = given
    require(_mask_checks, columns["where"])
    columns = programs.run_anywhere(_emptied, (), columns)
    require(checks, columns)
    y, fields = programs.run_anywhere(_evaluated, (formula, checks), columns)
    private = {name: fields.pop(name) for name in list(fields) if name[0] == "_"}
    return kind(y, **fields)._replace(_labels=labels, **private)


@promoting
def _emptied(columns: Columns) -> Columns:
    """A study that `where` leaves out has nobody in it. Where that is not boolean, it has NaN."""
    where = columns["where"]
    empty = jnp.where(where == 0, jnp.zeros_like(where), jnp.nan)
    return {name: jnp.where(where == 1, x, empty) for name, x in columns.items() if name != "where"}


@promoting
def _evaluated(formula: Callable[..., Any], checks: Callable[..., Any], columns: Columns) -> Any:
    """An impossible study is observed as NaN, so that a transformed fit calls it invalid."""
    ok = jnp.stack([check.ok for check in checks(columns)]).all(axis=0)
    y, fields = formula(jax.tree.map(lambda x: jnp.where(ok, x, 2), columns))
    return jnp.where(ok, y, jnp.nan), fields | {"where": fields["where"] | ~ok}


def _mask_checks(where: Array) -> list[Check]:
    return [
        Check(
            "where",
            (where == 0) | (where == 1),
            "it must be boolean, true for studies to use.",
            where,
        )
    ]


def _is_size(name: str, x: Array) -> Check:
    return Check(name, (x >= 0) & (x < jnp.inf), "it must be finite and 0 or more.", x)


def _less(columns: Columns, first: str, second: str) -> Array:
    """One column less another, with the digits that each lost in becoming float32."""
    lost = columns[f"{first}_lost"] - columns[f"{second}_lost"]
    return columns[first] - columns[second] + lost


def _table_checks(columns: Columns) -> list[Check]:
    checks = [_is_size(arm + name, columns[arm + name]) for arm in _ARMS for name in _TABLE]
    for arm in _ARMS:
        events, message = columns[f"{arm}events"], f"it is more than its `{arm}trials`."
        ok = _less(columns, f"{arm}trials", f"{arm}events") >= 0
        checks.append(Check(f"{arm}events", ok, message, events))
    return checks


def _cells(columns: Columns) -> tuple[tuple[Array, ...], Array]:
    """Each arm's events and non-events, corrected, and which studies say anything."""
    a, c = (columns[f"{arm}events"] for arm in _ARMS)
    b, d = (_less(columns, f"{arm}trials", f"{arm}events") for arm in _ARMS)
    added = jnp.where((a == 0) | (b == 0) | (c == 0) | (d == 0), 0.5, 0)
    informative = (a + b > 0) & (c + d > 0) & (a + c > 0) & (b + d > 0)
    return tuple(cell + added for cell in (a, b, c, d)), informative


def _risk_ratio(columns: Columns) -> tuple[Array, Columns]:
    (a, b, c, d), where = _cells(columns)
    se = jnp.sqrt(b / a / (a + b) + d / c / (c + d))
    null_se = jnp.sqrt((b + d) / (a + c) * (1 / (a + b) + 1 / (c + d)))
    return jnp.log1p(d / c) - jnp.log1p(b / a), {"se": se, "_null_se": null_se, "where": where}


def _odds_ratio(columns: Columns) -> tuple[Array, Columns]:
    (a, b, c, d), where = _cells(columns)
    se = jnp.sqrt(1 / a + 1 / b + 1 / c + 1 / d)
    null_se = jnp.sqrt((2 + (a + c) / (b + d) + (b + d) / (a + c)) * (1 / (a + b) + 1 / (c + d)))
    return jnp.log(a / b * (d / c)), {"se": se, "_null_se": null_se, "where": where}


def _has_spread(columns: Columns) -> Array:
    return (columns["n"] >= 2) & (columns["control_n"] >= 2)


def _arm_checks(columns: Columns) -> list[Check]:
    checks, ignored = (
        [_is_size(f"{arm}n", columns[f"{arm}n"]) for arm in _ARMS],
        ~_has_spread(columns),
    )
    for arm in _ARMS:
        mean, sd = columns[f"{arm}mean"], _is_size(f"{arm}sd", columns[f"{arm}sd"])
        checks.append(Check(f"{arm}mean", ignored | jnp.isfinite(mean), "it must be finite.", mean))
        checks.append(sd._replace(ok=sd.ok | ignored))
    varies = ignored | (columns["sd"] > 0) | (columns["control_sd"] > 0)
    message = (
        "so is its `control_sd`, which leaves no standard error. For counts use `log_risk_ratio`."
    )
    return [*checks, Check("sd", varies, message, columns["sd"])]


def _lift_checks(columns: Columns) -> list[Check]:
    base, message = (
        columns["control_mean"],
        "a relative lift needs a positive one. Use `difference`.",
    )
    return [
        *_arm_checks(columns),
        Check(
            "sd",
            ~_has_spread(columns) | (columns["sd"] > 0) | (columns["mean"] != 0),
            "so is its `mean`, which leaves no standard error. For counts use `log_risk_ratio`.",
            columns["sd"],
        ),
        Check("control_mean", ~_has_spread(columns) | (base > 0), message, base),
    ]


def _arms(columns: Columns) -> tuple[list[Array], Array]:
    """The means' difference, the control's mean, and both sds and sizes, treated arm first.

    They are harmless where there is no spread.
    """
    where = _has_spread(columns)
    rest = (columns[name] for name in ("control_mean", "sd", "control_sd", "n", "control_n"))
    return [jnp.where(where, x, 2) for x in (_less(columns, "mean", "control_mean"), *rest)], where


def _difference(columns: Columns) -> tuple[Array, Columns]:
    (gap, _, sd, base_sd, n, base_n), where = _arms(columns)
    own, other = sd / jnp.sqrt(n), base_sd / jnp.sqrt(base_n)
    se = jnp.hypot(own, other)
    df = 1 / ((own / se) ** 4 / (n - 1) + (other / se) ** 4 / (base_n - 1))
    return gap, {"se": se, "df": jnp.maximum(df, 1), "where": where}


def _hedges(columns: Columns) -> tuple[Array, Columns]:
    (gap, _, sd, base_sd, n, base_n), where = _arms(columns)
    df = n + base_n - 2
    pooled = jnp.hypot(sd * jnp.sqrt((n - 1) / df), base_sd * jnp.sqrt((base_n - 1) / df))
    # The correction's ratio of gamma functions is that in the t density's height.
    unbiased = jnp.exp(log_t_density(0 * df, df - 1) + HALF_LOG_TWO_PI) * jnp.sqrt(1 - 1 / df)
    g = unbiased * gap / pooled
    null_se = jnp.sqrt(1 / n + 1 / base_n)
    se = jnp.sqrt(null_se**2 + g**2 / (2 * (n + base_n)))
    return g, {"se": se, "_null_se": null_se, "where": where}


def _lift(columns: Columns) -> tuple[Array, Columns]:
    (gap, base, sd, base_sd, n, base_n), where = _arms(columns)
    mean = base + gap
    se = jnp.hypot(sd / jnp.sqrt(n), mean / base * base_sd / jnp.sqrt(base_n)) / base
    share = n / (n + base_n)
    pooled_sd = jnp.hypot(sd * jnp.sqrt(share), base_sd * jnp.sqrt(1 - share))
    null_se = (
        pooled_sd * jnp.sqrt(1 / n + 1 / base_n) / (share * jnp.abs(mean) + (1 - share) * base)
    )
    return gap / base, {"se": se, "_null_se": null_se, "where": where}
