"""The methods that learn a conjugate prior's spread. None of them knows which prior it has."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.core.status import status_of
from jaxeb.families.conjugate import spread_integral
from jaxeb.families.conjugate.likelihood import Likelihood, Node
from jaxeb.families.conjugate.objectives import ProfileLikelihood, SpreadPosterior
from jaxeb.model.learner import Options
from jaxeb.numerics.implicit import implicit_root
from jaxeb.numerics.roots import find_root

# The slope of a tail that is exactly on the edge of integrability may be off by this much.
_SLOPE_ROUNDING = 1e-3


class Estimate(Pytree, stored_as="spread estimate"):
    """What a method learned. A plug-in method gives the peak alone.

    Attributes:
        finite_variance: Whether an unobserved unit's variance is finite.
    """

    status: Array
    peak: Node
    nodes: Node | None = None
    weights: Array | None = None
    finite_variance: Array | None = None

    def reference_weights(self) -> Array | None:
        """The nodes' weights for coefficients and unseen units, if they differ from `weights`."""
        if self.nodes is None or self.weights is None or self.nodes.log_reference_ratio is None:
            return None
        logs, used = self.nodes.log_reference_ratio, self.weights > 0
        top = lax.stop_gradient(jnp.max(jnp.where(used, logs + jnp.log(self.weights), -jnp.inf)))
        weights = self.weights * jnp.exp(jnp.where(used, jnp.minimum(logs - top, 80), 0))
        return weights / jnp.sum(weights)


def _status(spread: Array, too_few: Array, converged: Array | bool) -> Array:
    return status_of(too_few, converged & jnp.isfinite(spread), spread == 0)


def _plug_in(
    likelihood: Likelihood, spread: Array, too_few: Array, converged: Array | bool, restricted: bool
) -> Estimate:
    """Take `spread` as the truth."""
    peak = likelihood.node(jnp.where(too_few, likelihood.unpooled_spread, spread), restricted)
    return Estimate(_status(spread, too_few, converged), peak)


def with_known_spread(
    likelihood: Likelihood, spread: Array, method: str, pooled: Array
) -> Estimate:
    """Learn only the coefficients."""
    spread = jnp.where(pooled, spread, likelihood.unpooled_spread)
    status = status_of(likelihood.residual_df < 0, True, False)
    if method == "moments":
        return Estimate(status, likelihood.moment_node(spread))
    if method != "bayes":
        return Estimate(status, likelihood.node(spread, restricted=False))
    node, _ = likelihood.integrated(spread, None)
    if node.points is None:
        return Estimate(status, node)
    nodes, weights = jax.tree.map(lambda x: x[None], (node, jnp.ones_like(spread)))
    finite = likelihood.finite_variance(jnp.array(True), spread)
    return Estimate(status, node._replace(points=None), nodes, weights, finite)


def _maximum_likelihood(likelihood: Likelihood, options: Options, restricted: bool) -> Estimate:
    objective, too_few = ProfileLikelihood(likelihood, restricted), likelihood.residual_df < 1
    x, peaks = objective.peak(options.optimizer, too_few)
    return _plug_in(likelihood, objective.spread(x), too_few, peaks.best.converged, restricted)


def spread_with_pearson(likelihood: Likelihood, target: Array) -> Array:
    """The spread at which Pearson's statistic equals `target`, or 0 if it is always below."""
    inputs = (likelihood, target)
    constant = lax.stop_gradient(inputs)
    zero = jnp.zeros_like(target)
    free = (_pearson_excess(zero, constant) > 0) & (likelihood.residual_df >= 1)

    def propose(x: Array) -> tuple[Array, Array, Array]:
        excess, slope = jax.jvp(
            partial(_pearson_excess, inputs=constant), (x,), (jnp.ones_like(x),)
        )
        step = -excess / slope
        last = step**2 < jnp.finfo(x.dtype).eps
        return jnp.where(slope < 0, jnp.maximum(step, -x), jnp.nan), excess > 0, last

    start = jnp.where(free, jnp.log(likelihood.ceiling) - jnp.log(likelihood.floor), 0)
    root = find_root(propose, start, 2.0, done=~free)
    return likelihood.floor * jnp.expm1(implicit_root(_pearson_excess, root, inputs, free))


def _pearson_excess(x: Array, inputs: tuple[Likelihood, Array]) -> Array:
    likelihood, target = inputs
    pearson = likelihood.pearson(likelihood.floor * jnp.expm1(x))
    return jnp.log(jnp.where(pearson > 1e-6 * target, pearson / target, 1e-6))


def _paule_mandel(likelihood: Likelihood, options: Options) -> Estimate:
    spread = spread_with_pearson(likelihood, jnp.maximum(likelihood.residual_df, 1))
    return _plug_in(likelihood, spread, likelihood.residual_df < 1, True, restricted=False)


def _moments(likelihood: Likelihood, options: Options) -> Estimate:
    node = likelihood.moment_node(None)
    return Estimate(_status(node.spread, likelihood.residual_df < 1, True), node)


def _too_few(posterior: SpreadPosterior) -> Array:
    """Whether the posterior is improper, or would be mostly the default hyperprior."""
    needed = 3 if posterior.hyperprior is None else 0
    return (posterior.tail_slope() > -_SLOPE_ROUNDING) | (posterior.likelihood.residual_df < needed)


def _adjusted_density(likelihood: Likelihood, options: Options) -> Estimate:
    posterior = SpreadPosterior.of(likelihood, options.hyperprior)
    too_few = _too_few(posterior)
    x, peaks = posterior.peak(options.optimizer, too_few)
    estimate = _plug_in(
        posterior.likelihood, posterior.spread(x), too_few, peaks.best.converged, True
    )
    _, bend = jax.jvp(posterior.slope, (x,), (jnp.ones_like(x),))
    information = jnp.where(too_few, 1, -bend)
    return estimate._replace(peak=estimate.peak._replace(information=information))


def _bayes(likelihood: Likelihood, options: Options) -> Estimate:
    posterior = SpreadPosterior.of(likelihood, options.hyperprior)
    too_few = _too_few(posterior)
    x, peaks = posterior.peak(
        options.optimizer, too_few, depth=spread_integral.rival_depth(posterior)
    )
    capacity = spread_integral.capacity(posterior, options.length)
    peak = _plug_in(posterior.likelihood, posterior.spread(x), too_few, True, True).peak
    nodes, weights, covered = spread_integral.integrate(posterior, peaks, peak, capacity, too_few)
    status = _status(posterior.spread(x), too_few, peaks.best.converged & covered)
    # The reference prior has one power of the spread less than a flat one.
    slope = posterior.tail_slope() - (options.hyperprior is None)
    spread_has_mean = posterior.bounded | (slope < -1 - _SLOPE_ROUNDING)
    return Estimate(status, peak, nodes, weights, likelihood.finite_variance(spread_has_mean, None))


METHODS: dict[str, Callable[[Likelihood, Options], Estimate]] = {
    "bayes": _bayes,
    "adm": _adjusted_density,
    "reml": partial(_maximum_likelihood, restricted=True),
    "ml": partial(_maximum_likelihood, restricted=False),
    "pm": _paule_mandel,
    "dl": _moments,
    "moments": _moments,
}
