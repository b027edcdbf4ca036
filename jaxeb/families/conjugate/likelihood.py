"""The contract between conjugate priors and the methods that fit them.

A conjugate prior has a regression for its centre and one scalar *spread*. A method sees only a
`Likelihood` in that spread, and answers with `Node`s; a `WorkingModel` turns nodes into posteriors.
Spreads and coefficients are in working units, which the model converts to the user's.
"""

from collections.abc import Callable
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.base import Component, Distribution
from jaxeb.distributions.mixture import Family
from jaxeb.model.predictor import Design
from jaxeb.model.units import Units
from jaxeb.numerics.cubature import Cubature
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.weighting import Weighting


class Points(Pytree, stored_as="weighted points"):
    """A cubature over the coefficients at one spread, and its points' posterior weights."""

    rule: Cubature
    weights: Array


class Node(Pytree, stored_as="spread node"):
    """One value of the spread, and what the data then say about the coefficients.

    Attributes:
        coef: The working coefficients' estimate.
        coef_root: F, where FᵀF is their covariance.
        information: The precision of log spread, if a method counts its error approximately.
        height: The likelihood's `value` here, if it was needed on the way.
        points: Present where the coefficients' posterior is not normal.
        step: In a node that stands for one of those points, its distance from `coef`.
        blur: With `step`, the share of `coef_root` that fills the gaps between points.
        log_reference_ratio: Under the default hyperprior, as `Likelihood` gives it.
    """

    spread: Array
    coef: Array
    coef_root: Array
    information: Array | None = None
    height: Array | None = None
    points: Points | None = None
    step: Array | None = None
    blur: Array | None = None
    log_reference_ratio: Array | None = None

    def parts(self) -> tuple[Node, Array, Array]:
        """A node on which to call `at_point`, the cubature's points, and their weights."""
        assert self.points is not None
        rule = self.points.rule
        shared = Node(self.spread, self.coef, rule.turned(self.coef_root), blur=rule.blur)
        return shared, rule.placed()[0], self.points.weights

    def at_point(self, point: Array) -> Node:
        """The node for one of those points."""
        return self._replace(step=matmul(self.coef_root.T, point))


type Mix = Callable[[Family], Distribution]
"""Averages a family over whichever nodes a method chose."""


class Posteriors(Family):
    """The units' posteriors as a function of the node, in coordinates that suit the units."""

    def at(self, node: Node) -> Component:
        raise NotImplementedError

    def combine(self, mix: Mix) -> Distribution:
        """The posterior of θ, in the user's units."""
        raise NotImplementedError

    def shrinkage(self, node: Node) -> Array:
        """Each unit's weight on the prior."""
        raise NotImplementedError

    def sample(self, key: Array, node: Node) -> Array:
        """One joint draw of θ."""
        raise NotImplementedError


class WorkingModel(Pytree):
    """A prior's family in the working units of one dataset. Its size does not depend on k.

    Attributes:
        origin: What is added to an estimated intercept; 0 if it is given.
        scale: The size of a working unit on the link scale. A spread is in its square.
    """

    design: Design
    origin: Array
    scale: Array

    def centre(self, units: Units, node: Node) -> Array:
        """The centre of each unit's prior."""
        raise NotImplementedError

    def posteriors(self, units: Units, peak: Node) -> Posteriors:
        """The posteriors of `units`, accurate for nodes around `peak`."""
        raise NotImplementedError

    def log_marginal(self, units: Units, node: Node) -> Array:
        """Each observed unit's log likelihood, with the node taken as the truth."""
        raise NotImplementedError

    def user_spread(self, spread: Array) -> Array:
        """A working spread in the user's units."""
        return spread * self.scale * self.scale

    def user_coefficients(self, coef: Array) -> Array:
        """Working coefficients as the estimated intercept and covariates' coefficients."""
        return self.design.natural_around(self.origin, self.scale * coef)


class Likelihood(Pytree):
    """One dataset's marginal likelihood as a function of the spread.

    `restricted` integrates the coefficients out; otherwise they are maximised out.

    Attributes:
        residual_df: Observed units less estimated coefficients.
        floor: The smallest sampling variance: the finest scale on which the likelihood varies.
        ceiling: The likelihood has no peak above this.
        widest: The largest sampling variance.
    """

    model: WorkingModel
    residual_df: Array
    floor: Array
    ceiling: Array
    widest: Array
    weighting: Weighting

    has_pivot: ClassVar[bool] = True
    """Whether `pearson` is exactly chi-square at the true spread."""

    tail_depth: ClassVar[float] = 50.0
    """How far below its peak, in log density, to follow the spread's posterior."""

    longest_step: ClassVar[float] = 0.9
    """The longest step in log spread that resolves it, with few units."""

    nodes_needed: ClassVar[int] = 48
    """The most nodes that a small dataset needs for that, in float32."""

    @property
    def smallest_spread(self) -> Array:
        """Where the working range begins. The likelihood is level below it."""
        return jnp.full_like(self.floor, float(jnp.finfo(self.floor.dtype).tiny) ** 0.9)

    @property
    def largest_spread(self) -> float:
        """Where the working range ends. Pooling has vanished well below it."""
        return float(jnp.finfo(self.floor.dtype).eps) ** -4.7

    @property
    def tail_power(self) -> Array:
        """The power of a huge spread that the restricted likelihood is proportional to."""
        raise NotImplementedError

    @property
    def greatest_curvature(self) -> Array | float:
        """A bound on the curvature in log spread, for families whose `value` can overstate it."""
        return jnp.inf

    @property
    def unpooled_spread(self) -> float:
        """The spread that stands in when there are too few units to learn one."""
        return self.largest_spread

    def with_own_hyperprior(self) -> Self:
        """A copy whose restricted likelihood includes the family's default hyperprior."""
        return self

    def finite_variance(self, spread_has_mean: Array, spread: Array | None) -> Array:
        """Whether an unobserved unit's variance is finite. `spread` is its value, if given."""
        return spread_has_mean

    def node(self, spread: Array, restricted: bool) -> Node:
        """The coefficients at `spread`."""
        raise NotImplementedError

    def value(self, spread: Array, restricted: bool) -> Array:
        """The log likelihood, up to a constant."""
        raise NotImplementedError

    def score(self, spread: Array, per: Array, restricted: bool) -> Array:
        """The derivative of `value` times `per`, which keeps it from overflowing."""
        raise NotImplementedError

    def integrated(self, spread: Array, peak: tuple[Node, Array] | None) -> tuple[Node, Array]:
        """The coefficients' whole posterior, and the exact restricted log likelihood.

        That is measured from the peak's, so it stays accurate however many units there are.
        The peak's own is a constant under differentiation.

        Args:
            peak: The peak's node, and the log prior odds of `spread` against it, which say how
                much care it deserves. None if this is the only node.
        """
        raise NotImplementedError

    def log_reference_ratio(self, node: Node) -> Array:
        """The log of the reference prior's density over the default's, up to a constant.

        The default hyperprior suits each observed unit's interval. With few units it makes those
        of the coefficients and of unseen units far too wide, and √Σ(seᵢ² + spread)⁻² does not.
        """
        raise NotImplementedError

    def pearson(self, spread: Array) -> Array:
        """The sum of squared standardised residuals. It falls as the spread grows."""
        raise NotImplementedError

    def moment_node(self, spread: Array | None) -> Node:
        """The family's closed-form estimates: of the spread too, unless it is given."""
        raise NotImplementedError
