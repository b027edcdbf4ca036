"""The marginal likelihood at x, with the coefficients and the clusters' effects at their mode."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.links import IDENTITY, damping
from jaxeb.families.laplace.kernels import Kernel
from jaxeb.families.laplace.model import FirstGuess, Model, Parts
from jaxeb.families.laplace.nodes import Errors, Node
from jaxeb.families.laplace.tree import Elimination, Tree
from jaxeb.model.hyperpriors import Hyperprior, log_density_of, log_reference_ratio
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import (
    diagonal,
    inverse_cholesky,
    log_diagonal,
    matmul,
    solve,
    weighted_gram,
)
from jaxeb.numerics.quasi_newton import Sighting
from jaxeb.runtime.loops import remembered
from jaxeb.runtime.promotion import promoting
from jaxeb.runtime.tangents import jvp_of_parts, moving_parts

_MOST_STEPS = 60
_COEFFICIENT_SD = 2.5  # under "bayes" on a link's scale, for whitened covariates


class Place(NamedTuple):
    """Working coefficients, and each cluster's effect."""

    coef: Array
    effects: Array


class _Equations(NamedTuple):
    """Newton's equations for a `Place`, at some weights."""

    elimination: Elimination
    pulls: Array
    residuals: Array
    root: Array

    def solved(self, slopes: Array, effects: Array, push: Array | float) -> tuple[Array, Array]:
        """Newton's step for the coefficients, given a `push` on them, and the new pulls."""
        elimination, tree = self.elimination, self.elimination.tree
        # The effects' share of the gradient comes from the pulls, in which nothing cancels.
        gradient = (
            matmul(self.residuals, slopes) + jnp.sum(self.pulls * effects, axis=(1, 2)) + push
        )
        step = solve(self.root, gradient)
        pulls = elimination.pulls(slopes + elimination.weights * tree.paths(effects))
        return step, pulls - jnp.sum(step[:, None, None] * self.pulls, axis=0)


class Likelihood(Pytree):
    """One dataset's cleaned units under a `Model`.

    Attributes:
        precision: That of the coefficients' normal prior.
        typical_variance: The square of the scale of the clusters' half-Cauchy priors.
        start: Where Newton's method begins. A constant.
    """

    model: Model
    units: Units
    kernel: Kernel
    tree: Tree
    columns: Array
    precision: Array
    typical_variance: Array
    start: Place
    hyperprior: Hyperprior | None

    @classmethod
    def of(
        cls, model: Model, units: Units, guess: FirstGuess, hyperprior: Hyperprior | None
    ) -> Self:
        """Lay the units out once, for all the values of x."""
        weighting, tree = units.weighting, model.nesting.tree(units)
        columns = jnp.where(weighting.used, model.design.columns(units), 0)
        precision = jnp.eye(len(columns), dtype=columns.dtype) * (units.count <= len(columns))
        if units.data.link is not IDENTITY:
            # With no events in a factor's level, the maximum is at infinity.
            shares = weighting.counts(columns.dtype) / jnp.maximum(units.count, 1)
            strength = _COEFFICIENT_SD**-2 if model.integrates else 1e-7
            precision += strength * weighted_gram(columns, shares, weighting.used)
        start = lax.stop_gradient(Place(guess.coef, jnp.zeros(tree.shape, columns.dtype)))
        kernel = model.kernel(units)
        return cls(
            model, units, kernel, tree, columns, precision, 6 * guess.variance, start, hyperprior
        )

    def shifts(self, place: Place) -> Array:
        """Each unit's centre."""
        return matmul(self.columns.T, place.coef) + self.tree.paths(place.effects)

    def _equations(self, bends: Array, parts: Parts) -> _Equations:
        elimination = Elimination.of(self.tree, self.units.weighting.terms(bends), parts.variances)
        pulls, residuals, products = elimination.regress(self.columns)
        size = lax.stop_gradient(jnp.abs(diagonal(products)))
        ridge = jnp.diag(4 * jnp.finfo(size.dtype).eps * size + 1e-25)
        root = inverse_cholesky(products + self.precision + ridge)
        return _Equations(elimination, pulls, residuals, root)

    def _step(self, place: Place, slopes: Array, bends: Array, parts: Parts) -> tuple[Array, Array]:
        """The coefficients and pulls that Newton's method proposes."""
        push = -matmul(self.precision, place.coef)
        step, pulls = self._equations(bends, parts).solved(
            self.units.weighting.terms(slopes), place.effects, push
        )
        return place.coef + step, pulls

    def log_prior(self, x: Array) -> Array:
        """The log density of x, under the user's hyperprior for the spread or else the default."""
        model = self.model
        (spread, scale_coef, levels), parts = model.pieces(x), model.parts(x)
        total = -jnp.sum(scale_coef**2) / 2
        if levels.size:
            total += jnp.sum(levels / 2 - jnp.log1p(parts.variances / self.typical_variance))
        if not spread.size:
            return total
        if self.hyperprior is None:
            return total + spread[0] + self.kernel.log_spread_prior(parts.spread)
        density = log_density_of(self.hyperprior, parts.spread * model.unit * model.unit)
        return total + spread[0] + density

    @jax.jit
    def at(self, x: Array) -> "Solution":  # noqa: UP037 - `jit` reads it now
        """Everything at x. What a caller does not use is compiled away."""
        parts = self.model.parts(x)
        spreads = self.model.spreads(parts, self.units)
        coef, pulls = _mode(self, parts, spreads)
        place = Place(coef, parts.variances[:, None] * pulls)
        shifts = self.shifts(place)
        heights, slopes, bends = self.kernel.heights(shifts, spreads)
        equations = self._equations(self.kernel.information(bends, spreads), parts)
        penalty = (
            jnp.sum(place.effects * pulls) + jnp.sum(coef * matmul(self.precision, coef))
        ) / 2
        rest = -equations.elimination.log_determinant / 2
        if self.model.method != "ml":
            rest += log_diagonal(equations.root)
        if self.model.integrates:
            rest += self.log_prior(x)
        terms = self.units.weighting.terms(heights)
        return Solution(
            self,
            x,
            place,
            pulls,
            shifts,
            self.units.weighting.terms(slopes),
            terms,
            penalty,
            rest,
            equations,
        )

    def sight(self, x: Array, start: Place) -> tuple[Sighting, Place]:
        """What `quasi_newton` needs."""

        def loss(x: Array) -> tuple[Array, Solution]:
            """It has the gradient of minus the value, less the parts that cancel at the mode."""
            found = self._replace(start=start).at(x)
            slopes, pulls = lax.stop_gradient((found.slopes, found.pulls))
            freed = jnp.sum(self.model.parts(x).variances[:, None] * pulls**2) / 2
            return -(jnp.sum(found.terms - slopes * found.shifts) + freed + found.rest), found

        gradient, solution = jax.grad(loss, has_aux=True)(x)
        slack = 0.01 + 16 * jnp.finfo(x.dtype).eps * jnp.sum(jnp.abs(solution.terms))
        return Sighting(-solution.value, gradient, solution.curvature(), slack), solution.place


class Solution(NamedTuple):
    """The mode at x.

    Attributes:
        slopes: The derivatives of `terms` in the shifts.
        terms: Each entry's share of the log likelihood.
        penalty: What the priors of the coefficients and the effects take from their sum.
        rest: What else the method adds to it.
    """

    likelihood: Likelihood
    x: Array
    place: Place
    pulls: Array
    shifts: Array
    slopes: Array
    terms: Array
    penalty: Array
    rest: Array
    equations: _Equations

    @property
    def value(self) -> Array:
        """What the method maximises."""
        return jnp.sum(self.terms) - self.penalty + self.rest

    def curvature(self) -> Array:
        """Gilmour, Thompson and Cullis's (1995) average information about x, and the prior's."""
        likelihood, model = self.likelihood, self.likelihood.model
        weights = likelihood.units.weights
        slopes = self.slopes if weights is None else self.slopes / weights

        def effects(x: Array) -> Array:
            """Each unit's θ less its centre, if its data pulled on it as they do now."""
            parts = model.parts(x)
            own = likelihood.kernel.link_variance(
                self.shifts, model.spreads(parts, likelihood.units)
            )
            return own * slopes + likelihood.tree.paths(parts.variances[:, None] * self.pulls)

        information = self.equations.elimination.regress(jax.jacfwd(effects)(self.x).T)[2] / 2
        prior = np.repeat([1.0, 1.0, 0.5] if model.integrates else [1e-3] * 3, model.sizes)
        return information + np.diag(prior).astype(self.x.dtype)

    def node(self) -> Node:
        """What the posteriors need."""
        likelihood, equations, (coef, effects) = self.likelihood, self.equations, self.place
        elimination, model = equations.elimination, likelihood.model
        variances = elimination.variances[:, None]
        loadings, own = variances * equations.pulls, elimination.own_variances()
        node = Node(self.x, coef, equations.root, effects, loadings, elimination.kept, own)
        if model.method != "bayes" or likelihood.units.data.link is IDENTITY:
            return node
        # With few events the posterior is skewed. Move from its mode to its mean.
        spreads = model.spreads(model.parts(self.x), likelihood.units)
        bends = lambda shifts: likelihood.kernel.heights(shifts, spreads)[2]
        growth = jax.jvp(bends, (self.shifts,), (jnp.ones_like(self.shifts),))[1]
        errors = Errors.of(node, likelihood.tree, likelihood.columns, variances[:, 0])
        step, pulls = equations.solved(
            likelihood.units.weighting.terms(-growth * errors.total / 2), 0 * effects, 0.0
        )
        return node._replace(coef=coef + step, effects=effects + variances * pulls)

    def log_reference_ratio(self) -> Array:
        """As for a conjugate prior, to weigh the nodes for coefficients and unseen units."""
        likelihood, model = self.likelihood, self.likelihood.model
        units, spread = likelihood.units, model.parts(self.x).spread
        noise = jnp.clip(units.data.normal_approximation()[1] / model.unit, 1e-3, 1e6) ** 2
        on_link = units.weighting.average(
            likelihood.kernel.link_variance(self.shifts, spread) + 0 * noise
        )
        return log_reference_ratio(
            noise, on_link, units.weighting, units.data.count_size is not None
        )


def _newton(likelihood: Likelihood, parts: Parts, spreads: Array) -> tuple[Array, Array]:
    """The mode's coefficients and pulls."""
    kernel, units, eps = likelihood.kernel, likelihood.units, jnp.finfo(spreads.dtype).eps
    tolerance = (1e-4 if spreads.dtype == jnp.float32 else 1e-17) * (1 + units.count / 100)

    def improve(state: tuple[Place, Array, Array, int]) -> tuple[Place, Array, Array, int]:
        place, shifts = state[0], likelihood.shifts(state[0])
        _, slopes, bends = kernel.heights(shifts, spreads)
        bends = jnp.maximum(bends, kernel.information(bends, spreads))
        coef, pulls = likelihood._step(place, slopes, bends, parts)
        target = Place(coef, parts.variances[:, None] * pulls)
        moves = jnp.where(units.weighting.used, likelihood.shifts(target) - shifts, 0)
        promised = units.weighting.total(bends * (moves**2 - (4 * eps * shifts) ** 2))
        share = 1.0 if units.data.link is IDENTITY else damping(jnp.max(jnp.abs(moves)))
        place = jax.tree.map(lambda old, new: old + share * (new - old), place, target)
        return place, pulls, promised > tolerance, state[3] + 1

    state = (likelihood.start, likelihood.start.effects, jnp.array(True), 0)
    place, pulls, *_ = lax.while_loop(lambda s: s[2] & (s[3] < _MOST_STEPS), improve, state)
    return remembered((place.coef, pulls))


_mode = jax.custom_jvp(_newton)


@promoting
def _mode_jvp(primals: Any, tangents: Any) -> Any:
    """At the mode, Newton's proposal does not depend on where it starts."""
    coef, pulls = _mode(*primals)  # recursion supplies higher derivatives
    likelihood, parts, spreads = primals
    place = Place(coef, parts.variances[:, None] * pulls)
    bends = likelihood.kernel.heights(likelihood.shifts(place), spreads)[2]

    def proposal(likelihood: Likelihood, parts: Parts, spreads: Array) -> tuple[Array, Array]:
        slopes = likelihood.kernel.heights(likelihood.shifts(place), spreads)[1]
        return likelihood._step(place, slopes, bends, parts)

    return (coef, pulls), jvp_of_parts(proposal, primals, moving_parts(tangents))[1]


_mode.defjvp(_mode_jvp, symbolic_zeros=True)
