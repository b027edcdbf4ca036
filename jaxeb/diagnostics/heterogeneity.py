"""Do the units differ by more than their noise?"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import passes, require
from jaxeb.distributions.gamma_beta import chi_square
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.model.checks import all_checks, batched_checks
from jaxeb.model.units import Units
from jaxeb.numerics import incomplete
from jaxeb.observations.base import require_kind
from jaxeb.observations.normal import Normal
from jaxeb.observations.student_t import StudentT
from jaxeb.runtime.arrays import is_traced
from jaxeb.runtime.batching import over_datasets
from jaxeb.runtime.sharding import gathered


class Heterogeneity(NamedTuple):
    """Per dataset: Cochran's Q, its p-value, and I² as a fraction from 0 to 1."""

    q: Array
    p_value: Array
    i2: Array

    @property
    def log_p_value(self) -> Array:
        """The natural logarithm of `p_value`, accurate where that has underflowed to 0."""
        return _log_p_value(self)


@jax.jit
def _log_p_value(test: Heterogeneity) -> Array:
    # I² holds the degrees of freedom, to within an error that is negligible beside Q.
    small = test.p_value < 1e-10
    q = jnp.where(small, test.q, 1)
    df = jnp.maximum(jnp.round(q * (1 - test.i2)), 1)
    tail = incomplete.log_tail_and_density(jnp.log(q / df), df / 2, None, 1)[0]
    tail = jnp.where(q > 1e12 * df, -q / 2, tail)  # past its range, but right to within rounding
    return jnp.where(small, tail, jnp.log(jnp.where(small, 1, test.p_value)))


def heterogeneity(data: Normal | StudentT, *, covariates: ArrayLike | None = None) -> Heterogeneity:
    """Test whether the units share one θ, or with covariates, lie on one regression line.

    Q = Σ((yᵢ − ŷᵢ)/seᵢ)², with ŷ fitted by weighted least squares, is chi-square under that
    hypothesis. I² = max(0, 1 − df/Q) is Higgins and Thompson's share of variance beyond the noise.
    A dataset with no degrees of freedom left gets Q = 0, a p-value of 1 and I² = 0. The standard
    errors of `StudentT` data are taken as known, as metafor takes them.

    Example:
        >>> import jaxeb as eb
        >>> trials = eb.datasets.bcg()
        >>> q, p_value, i2 = eb.heterogeneity(eb.Normal(trials["y"], se=trials["se"]))
        >>> print(f"Q = {q:.1f}, p = {p_value:.0e}, I² = {i2:.0%}")
        Q = 152.2, p = 2e-26, I² = 92%
    """
    data = with_known_se(data)
    require_kind(data, Normal)
    units = Units.of(data, covariates=covariates)
    result = heterogeneity_of(units)
    if not is_traced(result) and np.isnan(gathered(result.q)).any():
        require(batched_checks, units, NormalPrior())
    return result


def with_known_se(data: Any) -> Any:
    """`StudentT` data as `Normal` ones, and any others as they are."""
    if not isinstance(data, StudentT):
        return data
    return Normal(data.y, se=data.se, where=data.observed)._replace(_labels=data._labels)


def heterogeneity_of(units: Units) -> Heterogeneity:
    """The test for `Normal` units. An invalid dataset gets NaN."""
    return over_datasets(_heterogeneity, units.data.shape[:-1], units.padded_to_share() or units)


def _heterogeneity(units: Units) -> Heterogeneity:
    valid = passes(all_checks(units, NormalPrior()))
    likelihood = NormalPrior().likelihood(units.cleaned(valid))
    q = jnp.where(
        likelihood.residual_df > 0, likelihood.pearson(jnp.zeros((), units.data.dtype)), 0
    )
    df = jnp.maximum(likelihood.residual_df, 1)
    p_value = jnp.where(q > 0, chi_square(df).tail(jnp.log(jnp.where(q > 0, q, 1)), 1, False), 1)
    result = Heterogeneity(q, p_value, 1 - df / jnp.where(q > df, q, df))
    return jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), result)
