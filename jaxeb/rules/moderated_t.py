"""t tests whose variances borrow strength from each other."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike
from jaxeb.core.checks import Check, passes, require
from jaxeb.core.pytree import Pytree
from jaxeb.core.status import Status
from jaxeb.distributions.student import log_two_sided_tail
from jaxeb.families.linked.inverse_gamma import InverseGammaPrior
from jaxeb.fitting.fit import fit
from jaxeb.numerics.special import reciprocal
from jaxeb.observations.sample_variance import SampleVariance
from jaxeb.observations.student_t import StudentT
from jaxeb.runtime.batching import over_datasets


class ModeratedT(Pytree):
    """The tests of all the units. It unpacks into its first four attributes.

    Attributes:
        t: Each unit's statistic.
        df: Its degrees of freedom.
        p_value: Its two-sided p-value.
        s2_post: Its moderated variance.
        data: The estimates with their moderated standard errors: a `StudentT`, to pass to `fit`.
    """

    t: Array
    df: Array
    p_value: Array
    s2_post: Array
    data: StudentT

    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: Any) -> Any:
        return (self.t, self.df, self.p_value, self.s2_post)[index]

    @property
    def log_p_value(self) -> Array:
        """The natural logarithm of `p_value`, accurate where that has underflowed to 0."""
        return _log_p_value(self.t, self.df)

    def _labelled_like(self, variances: SampleVariance) -> Self:
        """With their pandas labels, so that `fit` refuses covariates in another order."""
        return self._replace(data=self.data._replace(_labels=variances._labels))


_log_p_value = jax.jit(log_two_sided_tail)


def moderated_t(
    estimate: ArrayLike,
    variances: SampleVariance,
    *,
    unscaled_se: ArrayLike,
    covariates: ArrayLike | None = None,
) -> ModeratedT:
    """Smyth's (2004) moderated t test of each estimate against 0, as limma's `eBayes` does it.

    Args:
        estimate: Each unit's effect. A masked unit gets t = 0 and a p-value of 1.
        variances: The residual variances and their degrees of freedom.
        unscaled_se: The standard error that the estimate would have if the variance were 1.
        covariates: What the variances' prior depends on, such as average expression.

    Example:
        >>> import jaxeb as eb
        >>> variances = eb.SampleVariance([0.01, 0.9, 1.1, 0.5, 2.0, 7.0], df=4)
        >>> test = eb.moderated_t([0.5, 3, 0, 1, -1, 2], variances, unscaled_se=0.8)
        >>> print(f"t = {test.t[0]:.2f} on {test.df[0]:.1f} df, where the plain t is 6.25")
        t = 2.47 on 5.1 df, where the plain t is 6.25
    """
    if not isinstance(variances, SampleVariance):
        raise ValueError("`variances` must be an `eb.SampleVariance(s2, df=df)`.")
    variances.require_aligned(estimate=estimate, unscaled_se=unscaled_se, covariates=covariates)
    estimate = variances.per_unit("estimate", estimate)
    unscaled_se = variances.per_unit("unscaled_se", unscaled_se)
    require(_checks, variances, estimate, unscaled_se)
    result = fit(variances, InverseGammaPrior(), covariates=covariates, method="moments")
    fitted = result.mean, result.prior.given["dispersion"], result.status
    test = over_datasets(_test, variances.shape[:-1], variances, estimate, unscaled_se, *fitted)
    return test._labelled_like(variances)


def _checks(variances: SampleVariance, estimate: Array, se: Array) -> list[Check]:
    masked, remedy = ~variances._unmasked, "Leave the unit out with the variances' `where=`."
    return [
        Check(
            "estimate", masked | jnp.isfinite(estimate), f"it must be finite. {remedy}", estimate
        ),
        Check(
            "unscaled_se",
            masked | ((se > 0) & (se < jnp.inf)),
            f"it must be positive. {remedy}",
            se,
        ),
    ]


def _test(
    variances: SampleVariance,
    estimate: Array,
    se: Array,
    s2: Array,
    dispersion: Array,
    status: Array,
) -> ModeratedT:
    valid = passes(_checks(variances, estimate, se)) & (status != Status.INVALID_INPUT)
    own_df = jnp.where(variances.observed & valid, variances.df, 0)
    # No test has more degrees of freedom than all the units together.
    pooled_df = jnp.maximum(jnp.sum(own_df), 1e-10)
    prior_df = reciprocal(jnp.maximum(jnp.where(valid, dispersion, 1), 1 / pooled_df))
    df = jnp.minimum(own_df + prior_df, pooled_df)

    usable = variances._unmasked & valid & (df > 0) & (s2 > 0)
    y = jnp.where(usable, estimate, 0)
    se = jnp.where(usable, se, 1) * jnp.sqrt(jnp.where(usable, s2, 1))
    data = StudentT(y, se=se, df=jnp.maximum(df, 1), where=usable)
    result = ModeratedT(y / se, df, jnp.exp(_log_p_value(y / se, df)), s2, data)
    return jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), result)
