"""The result of `evaluate`."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.functions import without_derivative
from jaxeb.core.pytree import Pytree, static
from jaxeb.evaluation.tally import Tally
from jaxeb.runtime.arrays import Shape, is_traced

_PER_UNIT = ("risk", "bias", "coverage", "width")
_SHOWN_POINTS = 12
_COUNTED = (
    "Coverage is a count here, and has no unbiased derivative. It has one when `truth` is a "
    "`NormalPrior`. To report it beside a gradient, use `jax.lax.stop_gradient(result)`."
)


class Evaluation(Pytree):
    """How one rule performs. A pytree.

    The sweep's axes lead every member. Each mean has a Monte Carlo standard error, named with
    `_se`. Unobserved units are not scored: they hold NaN, and are in no total. The members about
    intervals are None for a rule that returns bare estimates.

    Attributes:
        risk: Each unit's mean loss.
        bias: Each unit's mean of estimate − θ.
        width: The mean width of each unit's interval.
        total_risk: The sum of the units' risks.
        replicates: How many replicates the means are over.
        failed: How many gave no answer, and were left out: an estimate that is not finite, limits
            that are NaN or out of order, or a fit that did not converge.
    """

    replicates: Array
    failed: Array
    risk: Array
    risk_se: Array
    total_risk: Array
    total_risk_se: Array
    bias: Array
    bias_se: Array
    width: Array | None = None
    width_se: Array | None = None
    _coverage: Array | None = None
    coverage_se: Array | None = None
    _mean_coverage: Array | None = None
    mean_coverage_se: Array | None = None
    _smooth: bool = static(default=False)

    @classmethod
    def of(cls, tally: Tally, observed: Array, sweep: Shape, smooth: bool) -> Self:
        """Finish a tally. `smooth` says that its coverage has a derivative."""
        members: dict[str, Any] = {"replicates": tally.count, "failed": tally.failed}
        for name, (mean, error) in tally.estimates().items():
            hidden = f"_{name}" if "coverage" in name else name
            scored = jnp.atleast_2d(observed) if name in _PER_UNIT else jnp.ones(1, bool)
            scored = scored.reshape(scored.shape + (1,) * (mean.ndim - scored.ndim))
            members[hidden] = jnp.where(scored, mean, jnp.nan)
            members[f"{name}_se"] = jnp.where(scored, error, jnp.nan)
        shaped = {name: x.reshape(sweep + x.shape[1:]) for name, x in members.items()}
        return cls(**shaped, _smooth=smooth)

    @property
    def coverage(self) -> Array | None:
        """How often each unit's interval holds its θ."""
        return self._guarded(self._coverage)

    @property
    def mean_coverage(self) -> Array | None:
        """The average of the units' coverages."""
        return self._guarded(self._mean_coverage)

    def _guarded(self, share: Array | None) -> Array | None:
        if share is None or self._smooth or not is_traced(self):
            return share
        return without_derivative(_COUNTED, (share, self.bias, self.width))[0]

    def table(self) -> dict[str, np.ndarray]:
        """NumPy columns of the per-unit members and their errors, for `pd.DataFrame(table)`.

        With a sweep, the columns have its axes too; `ravel` them for a long table.
        """
        names = [f"{name}{suffix}" for name in _PER_UNIT for suffix in ("", "_se")]
        return {name: np.array(x) for name in names if (x := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.failed, Array | np.ndarray):
            return "Evaluation(...)"
        own = jax.device_get(self)
        lines = []
        for point in list(np.ndindex(own.failed.shape))[:_SHOWN_POINTS]:
            parts = [f"total risk {own.total_risk[point]:.4g} ± {own.total_risk_se[point]:.2g}"]
            if own.mean_coverage is not None:
                share, error = own.mean_coverage[point], own.mean_coverage_se[point]
                parts.append(f"mean coverage {share:.4f} ± {error:.2g}")
            parts.append(f"{own.replicates[point]:,} replicates, {own.failed[point]:,} failed")
            lines.append((f"{list(point)} " if point else "") + ", ".join(parts))
        if own.failed.size > _SHOWN_POINTS:
            lines.append(f"... and {own.failed.size - _SHOWN_POINTS:,} more points")
        return "\n".join(lines)
