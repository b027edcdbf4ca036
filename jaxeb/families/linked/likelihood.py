"""The marginal likelihood of a `Pair`: a generalised linear model at each spread."""

from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import chex

from jaxeb.core.pytree import static
from jaxeb.distributions.links import FAR, damping
from jaxeb.families.conjugate.likelihood import Likelihood, Node, WorkingModel
from jaxeb.families.linked.integral import integrate
from jaxeb.families.linked.pair import Pair
from jaxeb.model.hyperpriors import log_reference_ratio
from jaxeb.numerics.linalg import (
    diagonal,
    inverse_cholesky,
    log_diagonal,
    matmul,
    projections,
    solve,
    weighted_gram,
)
from jaxeb.numerics.optimise import Survey, minimise, stateless
from jaxeb.numerics.weighting import Weighting
from jaxeb.runtime.loops import batch_max, select
from jaxeb.runtime.promotion import promoting


class LinkedLikelihood(Likelihood):
    """The coefficients have no closed form, so Newton's method finds them at each spread.

    `value` integrates them out by Laplace's method, which is enough to find the peak. The nodes'
    weights come from a cubature, because with few events their posterior is far from normal.

    Attributes:
        columns: As `Design.columns` gives them.
        mean_row: The columns' averages: the coefficients' effect on the typical unit.
        slope_precision: The precision of the coefficients' normal prior.
        start: Where Newton's method begins.
    """

    pair: Pair
    columns: Array
    mean_row: Array
    slope_precision: Array
    start: Array
    own_hyperprior: bool = static(default=False)

    has_pivot: ClassVar[bool] = False
    tail_depth: ClassVar[float] = 18.0
    longest_step: ClassVar[float] = 0.55
    nodes_needed: ClassVar[int] = 52

    @classmethod
    def of(
        cls,
        model: WorkingModel,
        pair: Pair,
        columns: Array,
        weighting: Weighting,
        rough: tuple[Array, Array],
    ) -> Self:
        """`rough` holds approximate shifts and their weights."""
        observed = weighting.used
        chex.assert_equal_shape([observed, *rough])
        columns = jnp.where(observed, columns, 0) if model.design.basis is not None else columns
        count = weighting.count(columns.dtype)
        mean_row = weighting.average(columns)
        centred = jnp.where(
            observed, columns - mean_row[:, None] * (model.design.intercept is None), 0
        )
        precision = (
            weighted_gram(centred, weighting.counts(count.dtype) / jnp.maximum(count, 1), observed)
            / pair.slope_sd**2
        )
        one = jnp.ones_like(count)
        bounds = one, 2 * one, one
        draft = cls(
            model,
            count - len(columns),
            *bounds,
            weighting,
            pair,
            columns,
            mean_row,
            precision,
            mean_row,
        )
        constant = lax.stop_gradient(draft)
        start, _ = constant.least_squares(*rough)
        start = _newton(constant._replace(start=start), 0.1 * one, True)
        floor = constant.pair.finest_spread(matmul(constant.columns.T, start))
        return draft._replace(start=start, floor=floor)

    def with_own_hyperprior(self) -> Self:
        return self._replace(own_hyperprior=True)

    @property
    def tail_power(self) -> Array:
        power = self.pair.tail_power(self.weighting, len(self.columns)).astype(self.floor.dtype)
        return power + self.pair.hyperprior_power if self.own_hyperprior else power

    @property
    def smallest_spread(self) -> Array:
        return self.floor * float(jnp.finfo(self.floor.dtype).eps) ** 0.8

    @property
    def greatest_curvature(self) -> Array:
        # Laplace's method makes a false spike where an outlier flattens the coefficients' peak.
        return self.residual_df + 2

    @property
    def unpooled_spread(self) -> float:
        return 1.0

    def finite_variance(self, spread_has_mean: Array, spread: Array | None) -> Array:
        if self.pair.bounded or not len(self.columns):
            return spread_has_mean | self.pair.bounded
        # The centre's posterior has a tail of power −k/spread, so a large spread gives no moments.
        return jnp.array(False) if spread is None else self.residual_df > 4 * spread

    def _log_prior_of_typical(self, typical: Array, spread: Array) -> Array:
        density = jnp.zeros_like(typical)
        if self.model.design.intercept is None:
            density += self.pair.log_centre_prior(typical)
        return (
            density + self.pair.log_spread_prior(typical, spread)
            if self.own_hyperprior
            else density
        )

    def log_prior(self, coef: Array, spread: Array) -> Array:
        """The log density of the coefficients, and of the spread if its hyperprior is our own."""
        slopes = -0.5 * jnp.sum(coef * matmul(self.slope_precision, coef))
        return slopes + self._log_prior_of_typical(jnp.sum(self.mean_row * coef), spread)

    def log_reference_ratio(self, node: Node) -> Array:
        shift = matmul(self.columns.T, node.coef)
        noise = self.pair.link_noise(shift)
        spread = self.weighting.average(self.pair.link_variance(shift, node.spread))
        return log_reference_ratio(noise, spread, self.weighting, self.pair.hyperprior_power < 0)

    def moment_node(self, spread: Array | None) -> Node:
        return self.pair.moment_node(self, spread)

    def _projections(self, terms: Array) -> Array:
        return projections(self.columns, self.weighting.repeated(terms), self.weighting.used)

    def least_squares(self, shifts: Array, weights: Array) -> tuple[Array, Array]:
        """The coefficients that come nearest these shifts, and their `Node.coef_root`."""
        root = self._root(weights, 0)
        return solve(root, self._projections(weights * shifts)), root

    def _root(self, weights: Array, extra: Array | int) -> Array:
        matrix = (
            weighted_gram(self.columns, self.weighting.repeated(weights), self.weighting.used)
            + extra
        )
        ridge = jnp.where(self.residual_df < 0, 1, 1e-12).astype(matrix.dtype)
        # A level of a factor with no events has its maximum at infinity, where this is singular.
        ridge += (
            16
            * jnp.finfo(matrix.dtype).eps
            * lax.stop_gradient(jnp.abs(diagonal(matrix)))
            * (len(matrix) > 1)
        )
        return inverse_cholesky(matrix + ridge * jnp.eye(len(matrix), dtype=matrix.dtype))

    @partial(jax.jit, static_argnums=3)
    def _derivatives(
        self, coef: Array, spread: Array, restricted: bool
    ) -> tuple[Array, Array, Array]:
        """The gradient in the coefficients; the units' weights; and the prior's curvature."""
        scores, weights = self.pair.derivatives(matmul(self.columns.T, coef), spread)
        gradient = self._projections(scores)
        if not restricted:
            return gradient, weights, jnp.zeros_like(self.slope_precision)
        slope, bend = jax.value_and_grad(jax.grad(self._log_prior_of_typical))(
            jnp.sum(self.mean_row * coef), spread
        )
        gradient += slope * self.mean_row - matmul(self.slope_precision, coef)
        return (
            gradient,
            weights,
            self.slope_precision - bend * self.mean_row * self.mean_row[:, None],
        )

    def _system(self, coef: Array, spread: Array, restricted: bool) -> tuple[Array, Array]:
        """The gradient, and the inverse Cholesky factor of minus the Hessian."""
        gradient, weights, extra = self._derivatives(coef, spread, restricted)
        return gradient, self._root(weights, extra)

    @partial(jax.jit, static_argnums=2)
    def _fit(self, spread: Array, restricted: bool) -> Node:
        coef = _mode(self, spread, restricted)
        root = self._system(coef, spread, restricted)[1]
        height = self.weighting.total(self.pair.log_marginal(matmul(self.columns.T, coef), spread))
        if restricted:
            height += self.log_prior(coef, spread) + log_diagonal(root)
        return Node(spread, coef, root, height=height)

    @property
    def _extreme(self) -> Array:
        """With no events at all, the maximum is at the end of the link's scale, at any spread."""
        end = jnp.asarray(self.pair.extreme(self.weighting), self.floor.dtype)
        return end * (self.model.design.intercept is None)

    def value(self, spread: Array, restricted: bool) -> Array:
        height = self._fit(spread, restricted).height
        assert height is not None
        return height if restricted else jnp.where(self._extreme == 0, height, 0)

    def score(self, spread: Array, per: Array, restricted: bool) -> Array:
        if restricted:
            return jax.jvp(lambda x: self.value(x, True), (spread,), (per,))[1]
        shift = matmul(self.columns.T, _mode(self, spread, False))
        slopes = jax.jvp(lambda x: self.pair.log_marginal(shift, x), (spread,), (per,))[1]
        return jnp.where(self._extreme == 0, self.weighting.total(slopes), 0)

    def node(self, spread: Array, restricted: bool) -> Node:
        node = self._fit(spread, restricted)
        if restricted:
            return node
        end = self._extreme * FAR * self.unit_intercept()
        return node._replace(coef=jnp.where(self._extreme == 0, node.coef, end))

    def unit_intercept(self) -> Array:
        """The coefficients that shift every unit by 1."""
        ones = self.weighting.used.astype(self.columns.dtype)
        return lax.stop_gradient(self.least_squares(ones, ones)[0])

    def integrated(self, spread: Array, peak: tuple[Node, Array] | None) -> tuple[Node, Array]:
        node = self._fit(spread, True)
        gain = jnp.zeros_like(spread) if peak is None else node.height - peak[0].height
        node = node._replace(height=None)
        if not len(self.columns):
            return node, gain
        log_odds = None
        if peak is not None:
            growth = jnp.log(jnp.maximum(spread / peak[0].spread, 1))
            log_odds = gain + peak[1] + self.pair.influence * growth
        node, correction = integrate(self, node, log_odds)
        return node, gain + correction


def _newton(likelihood: LinkedLikelihood, spread: Array, restricted: bool) -> Array:
    """The coefficients' maximum."""
    eps = jnp.finfo(spread.dtype).eps

    def survey(coef: Array) -> Survey[Array]:
        gradient, weights, extra = likelihood._derivatives(coef, spread, restricted)
        root = likelihood._root(weights, extra)
        if likelihood.pair.bounded:  # such a likelihood need not be concave
            concave, precision = (
                jnp.isfinite(jnp.sum(root)),
                likelihood.slope_precision * restricted,
            )
            cautious = lambda: select(concave, root, likelihood._root(jnp.abs(weights), precision))
            root = lax.cond(batch_max(~concave), cautious, lambda: root)
        step = solve(root, gradient)
        moves = matmul(likelihood.columns.T, step)
        longest = jnp.max(jnp.where(moves > 0, moves, -moves))  # XLA is slow with `abs` here
        promised = jnp.sum(gradient * step)
        close = (longest**2 < eps**0.6) & (
            (longest**2 * promised < eps**0.6) | (longest < eps**0.75)
        )
        done, hints = close | ~(promised > eps**1.2), {"newton": step, "longest": longest}
        return Survey(coef, -gradient, None, hints, lambda moved, *_: (moved, done))

    start = likelihood.start
    return minimise(survey, start, start, stateless(_damped)) if len(start) else start


def _damped(coef: Array, newton: Array, longest: Array) -> Array:
    return damping(longest) * newton


_mode = jax.custom_jvp(_newton, nondiff_argnums=(2,))


@_mode.defjvp
@promoting
def _mode_jvp(restricted: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    coef = _mode(*primals, restricted)  # recursion supplies higher derivatives
    system = lambda likelihood, spread: likelihood._system(coef, spread, restricted)
    _, push, root = jax.jvp(system, primals, tangents, has_aux=True)
    return coef, solve(root, push)
