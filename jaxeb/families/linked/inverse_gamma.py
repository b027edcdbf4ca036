"""The inverse gamma prior for variances."""

from typing import ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike
from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta
from jaxeb.distributions.links import LOG
from jaxeb.families.conjugate.likelihood import Node
from jaxeb.families.linked.gamma import PoissonGamma
from jaxeb.families.linked.likelihood import LinkedLikelihood
from jaxeb.families.linked.pair import Pair
from jaxeb.families.linked.prior import LinkedPrior, PairLearner
from jaxeb.model.fields import POSITIVE, SPREAD, declared
from jaxeb.model.learner import register
from jaxeb.model.terms import TermFields
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.roots import find_root
from jaxeb.numerics.stirling import log_gamma_mean, log_gamma_variance, poisson_constant
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.observations.sample_variance import SampleVariance


class VarianceInverseGamma(Pair):
    """In the precision 1/θ, a variance's likelihood is that of df/2 events in exposure df·s²/2.

    So the algebra is Poisson-gamma's, with the shift reversed and twice the spread.
    """

    precision: PoissonGamma

    change_needs_spread: ClassVar[bool] = True
    hyperprior_power: ClassVar[int] = 1
    slope_sd: ClassVar[float] = jnp.inf
    # A tiny s² allows a huge precision, whose variance then comes from very unlikely spreads.
    influence: ClassVar[float] = 4.0

    @classmethod
    def of(cls, data: SampleVariance, centre: Array, weighting: Weighting) -> Self:
        half, rate = jnp.where(data.observed, data.df / 2, 0), LOG.inverse(-centre)
        return cls(PoissonGamma(half, half * (data.s2 * rate), rate, jnp.ones((), half.dtype)))

    @property
    def _observed(self) -> Array:
        return self.precision.counts > 0

    def log_marginal(self, shift: Array, spread: Array) -> Array:
        return self.precision.log_marginal(-shift, 2 * spread)

    def constant(self, data: SampleVariance) -> Array:
        return poisson_constant(self.precision.counts) + jnp.log(data.df / 2) - data.log_s2

    def log_marginal_change(self, shift: Array, move: Array, spread: Array) -> Array:
        return self.precision.log_marginal_change(-shift, -move, 2 * spread)

    def derivatives(self, shift: Array, spread: Array) -> tuple[Array, Array]:
        score, weight = self.precision.derivatives(-shift, 2 * spread)
        return -score, weight

    def link_variance(self, shift: Array, spread: Array) -> Array:
        return self.precision.link_variance(shift, log_gamma_variance(2 * spread))

    def link_noise(self, shift: Array) -> Array:
        return 1 / jnp.where(self._observed, self.precision.counts, 1)

    def finest_spread(self, shift: Array) -> Array:
        return self.precision.finest_spread(-shift) / 2

    def tail_power(self, weighting: Weighting, coefficients: int) -> Array:
        return coefficients + super().tail_power(weighting, coefficients)

    def log_spread_prior(self, typical: Array, spread: Array) -> Array:
        """Flat on the variance of log θ."""
        return jnp.log(jax.grad(log_gamma_variance)(2 * spread))

    def moments(self, shift: Array, spread: Array, anchor: Array) -> tuple[Array, Array]:
        return self.precision.moments(-shift, 2 * spread, anchor)

    def unit(self, anchor: Array) -> Array:
        return 1 / anchor

    def summaries(self, mean: Array, sd: Array, anchor: Array) -> tuple[Array, Array]:
        return 1 / mean, jnp.where(sd < jnp.inf, jnp.where(sd < jnp.inf, sd, 0) / mean**2, jnp.inf)

    def shapes(self, shift: Array, spread: Array, anchor: Array) -> LogGammaOrLogitBeta:
        shapes = self.precision.shapes(-shift, 2 * spread, anchor)
        return LogGammaOrLogitBeta(-shapes.mode, shapes.a, sign=-1)

    def shrinkage(self, shift: Array, spread: Array) -> Array:
        return 1 / (1 + self.precision.counts * 2 * spread)

    def moment_node(self, likelihood: LinkedLikelihood, spread: Array | None) -> Node:
        """Smyth's (2004) estimates, from the moments of the variances' logarithms."""
        weighting, design, df = (
            likelihood.weighting,
            likelihood.model.design,
            likelihood.residual_df,
        )
        observed = weighting.used
        inverse = 1 / jnp.where(observed, self.precision.counts, 1)
        ratios = jnp.where(observed, self.precision.expected * inverse, 1)
        logs = jnp.log(ratios) - log_gamma_mean(inverse)
        coef, root = likelihood.least_squares(logs, observed.astype(logs.dtype))
        residuals = logs - matmul(likelihood.columns.T, coef)
        if design.intercept is not None:  # the logarithms' mean is not the given centre
            residuals, df = residuals - weighting.average(residuals), df - 1
        variance = weighting.total(residuals**2) / jnp.maximum(df, 1)
        if spread is None:
            spread = _matched_spread(variance - weighting.average(log_gamma_variance(inverse)))
        if design.intercept is None:
            coef += log_gamma_mean(2 * spread) * likelihood.unit_intercept()
        if design.basis is None and len(coef):
            pooled = jnp.log(jnp.maximum(weighting.average(ratios), 1e-30))
            coef = jnp.where(spread > 0, coef, pooled)
        return Node(spread, coef, root * jnp.sqrt(variance + 1e-30))


def _matched_spread(variance: Array) -> Array:
    """The spread that gives log θ this variance."""
    excess = lambda t, target: jnp.log(log_gamma_variance(jnp.exp(t)) / target)
    target = jnp.where(variance > 0, variance, 1)
    constant = lax.stop_gradient(target)

    def propose(t: Array) -> tuple[Array, Array, Array]:
        value, slope = jax.value_and_grad(excess)(t, constant)
        return -value / slope, value < 0, value**2 < jnp.finfo(t.dtype).eps

    root = find_root(propose, jnp.log(constant), 100.0)
    root = implicit_root(excess, root, target, variance > 0)
    return jnp.where(variance > 0, jnp.exp(root) / 2, 0)


class InverseGammaPrior(LinkedPrior, stored_as="InverseGammaPrior"):
    """1/θᵢ ~ χ²(d)/(d · scaleᵢ), with d = 1/`dispersion`, for `SampleVariance` data.

    Here scaleᵢ = `scale` · exp(covariatesᵢ · coef + offsetᵢ). A fit's `mean` is 1/E[1/θ], which
    is limma's `s2.post`. A field left as `None` is estimated.

    Args:
        scale: limma's `var.prior`.
        dispersion: 1 over limma's `df.prior`. 0 pools the units completely.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> data = eb.SampleVariance([0.0, 5.0], df=4)
        >>> print(eb.fit(data, eb.InverseGammaPrior(scale=1.0, dispersion=0.25)).mean)
        [0.5 3. ]
    """

    scale: Array | None = declared(POSITIVE, domain="positive")
    dispersion: Array | None = declared(SPREAD, domain="positive")

    observation: ClassVar[type[Observation]] = SampleVariance
    domain: ClassVar[str] = "positive"
    centre_name: ClassVar[str] = "scale"
    methods: ClassVar[tuple[str, ...]] = ("bayes", "ml", "moments")

    def __init__(
        self,
        *,
        scale: ArrayLike | None = None,
        dispersion: ArrayLike | None = None,
        **terms: Unpack[TermFields],
    ) -> None:
        self._store(scale=scale, dispersion=dispersion, **terms)

    @staticmethod
    def shapes(centre: Array, spread: Array) -> LogGammaOrLogitBeta:
        return LogGammaOrLogitBeta(centre, 0.5 / spread, sign=-1)


register(SampleVariance, InverseGammaPrior, PairLearner(VarianceInverseGamma))
