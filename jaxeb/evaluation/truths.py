"""Where each replicate's θ comes from, and what a rule's answer is compared with."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import as_float, broadcast
from jaxeb.core.checks import Check, passes, require
from jaxeb.core.functions import Function, without_derivative
from jaxeb.core.pytree import Pytree, static
from jaxeb.distributions.normal import Gaussian
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.model.learner import suits
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.numerics.special import shares
from jaxeb.observations.base import Observation
from jaxeb.observations.normal import Normal
from jaxeb.runtime.arrays import Shape, is_traced

_RANGES = {
    "real": (-np.inf, np.inf, "it must be finite."),
    "positive": (0, np.inf, "it must be finite and 0 or more."),
    "probability": (0, 1, "it must be between 0 and 1."),
}
_DISCRETE = (
    "Counts move in jumps, so a simulation has no unbiased derivative in `truth` or `design`. Use "
    "finite differences with one key."
)


class Target(Pytree):
    """One replicate's θ."""

    theta: Array

    def moments(self) -> tuple[Array, Array | float]:
        """The mean and variance of θ, as far as it is known."""
        return self.theta, 0.0

    def within(self, lower: Array, upper: Array) -> Array:
        """The probability that the interval holds θ."""
        return ((lower <= self.theta) & (self.theta <= upper)).astype(self.theta.dtype)


class IntegratedTarget(Target):
    """θ with its distribution given the data. Averaging over that is exact, and removes noise."""

    posterior: Gaussian

    def moments(self) -> tuple[Array, Array]:
        return self.posterior.moments()

    def within(self, lower: Array, upper: Array) -> Array:
        below, above = self.posterior.tail(lower, -1, False), self.posterior.tail(upper, 1, False)
        return jnp.maximum(1 - below - above, 0)


class Truth(Pytree):
    """A way to draw θ and data. Its arrays lead with the flattened sweep, for `vmap`."""

    smooth_coverage: ClassVar[bool] = False

    def common(self, key: Array, design: Observation) -> Any:
        """What is drawn once for the whole sweep."""
        return None

    def per_point(self, common: Any) -> Truth:
        """What is then left to draw at each point."""
        return self

    def draw(
        self, key: Array, design: Observation, common: Any
    ) -> tuple[Observation, Target, Array]:
        """At one point: a dataset, its θ, and whether they are valid."""
        raise NotImplementedError


class Fixed(Truth):
    """The same θ in every replicate."""

    theta: Array

    @classmethod
    def of(cls, theta: Array, sweep: Shape, design: Observation) -> Self:
        """Broadcast θ to the sweep and the units."""
        units = _theta_shape(design)
        remedy = "Give θ for each unit along the last axis. Leading axes are a sweep."
        return cls(broadcast("truth", theta, sweep + units, remedy).reshape(-1, *units))

    def draw(
        self, key: Array, design: Observation, common: Any
    ) -> tuple[Observation, Target, Array]:
        theta = jnp.where(design.per_theta(design.observed), self.theta, 0.5)
        if _is_discrete(design):
            theta, design = without_derivative(_DISCRETE, (theta, design))
        data = _with_values(design, design.only(design.observed).redrawn(key, theta)._first)
        return data, Target(theta), passes([*data.checks(), *_theta_checks(theta, design)])


class Drawn(Truth):
    """θ from the user's function of a key."""

    function: Function
    sweep: Shape = static()

    def common(self, key: Array, design: Observation) -> Fixed:
        return Fixed.of(as_float("truth", self.function(key), design.dtype), self.sweep, design)

    def per_point(self, common: Fixed) -> Fixed:
        return common


class FromPrior(Truth):
    """θ from a prior whose fields are all given."""

    prior: Prior

    @staticmethod
    def checks(prior: Prior, design: Observation) -> list[Check]:
        """What the prior must satisfy."""
        return prior.checks()

    def draw(
        self, key: Array, design: Observation, common: Any
    ) -> tuple[Observation, Target, Array]:
        valid = passes(self.checks(self.prior, design))
        prior_key, key = jax.random.split(key)
        theta = self.prior.cleaned(valid).sample(prior_key, design.shape).astype(design.dtype)
        data, target, drawn = Fixed(theta).draw(key, design, None)
        return data, target, valid & drawn


class NormalNormal(FromPrior):
    """Morris's inferential form of the normal model: y from its marginal, then θ given y."""

    smooth_coverage: ClassVar[bool] = True

    @staticmethod
    def checks(prior: Prior, design: Observation) -> list[Check]:
        mean, variance = prior.given["mean"], prior.given["variance"]
        finite = Check("truth.variance", variance < jnp.inf, "it must be finite.", variance)
        size = jnp.abs(mean) + jnp.sqrt(variance)
        return [*prior.checks(), finite, *_precision_checks(size[..., None], design)]

    def common(self, key: Array, design: Observation) -> Array:
        return jax.random.normal(key, design.shape[-1:], design.dtype)

    def draw(
        self, key: Array, design: Observation, common: Any
    ) -> tuple[Observation, Target, Array]:
        assert isinstance(design, Normal)
        valid = passes(self.checks(self.prior, design))
        prior = self.prior.cleaned(valid).given
        noise = jnp.where(design.observed, design.se, 1) ** 2
        on_prior, on_data = shares(noise, prior["variance"])
        deviation = jnp.sqrt(noise + prior["variance"]) * common
        posterior = Gaussian(prior["mean"] + on_data * deviation, on_prior * prior["variance"])
        # Only a user's own loss looks at this draw. Otherwise it is compiled away.
        theta = posterior.sample(key)
        data = _with_values(design, prior["mean"] + deviation)
        return data, IntegratedTarget(theta, posterior), valid


_CLOSED_FORMS: dict[tuple[type, type], type[FromPrior]] = {(Normal, NormalPrior): NormalNormal}


def truth_and_sweep(truth: Any, design: Observation) -> tuple[Truth, Shape]:
    """Check the user's `truth`, and find the batch shape of the results."""
    if isinstance(truth, Prior):
        return _from_prior(truth, design)
    theta_ndim = 1 + design.event_ndim
    if callable(truth):
        function = Function.of("truth", truth, "lambda key: jax.random.normal(key, (k,))")
        draw = lambda key: as_float("truth", function(key), design.dtype)
        sweep = _sweep(design, jax.eval_shape(draw, jax.random.key(0)).shape[:-theta_ndim])
        return Drawn(function, sweep), sweep
    theta = as_float("truth", truth, design.dtype)
    sweep = _sweep(design, theta.shape[:-theta_ndim])
    fixed = Fixed.of(theta, sweep, design)
    require(_theta_checks, theta, design)
    return fixed, sweep


def _from_prior(prior: Prior, design: Observation) -> tuple[Truth, Shape]:
    if not suits(design, prior):
        raise ValueError(
            f"`truth` is a {type(prior).__name__}, which is for {prior.observation.__name__} "
            f"data, but `design` is a {type(design).__name__}."
        )
    if terms := {"coef", "scale_coef", "cluster_variance"} & set(prior.given):
        raise ValueError(
            f"`truth` has a `{min(terms)}`. For such a model, give a function from a key to θ."
        )
    slopes = [x for name, x in prior.given.items() if name.endswith("trend_coef")]
    if not is_traced(slopes) and any(np.any(np.asarray(x)) for x in slopes):
        raise ValueError("`truth` has a trend in precision. Give a function from a key to θ.")
    sweep = _sweep(design, *prior.batch_shapes.values())
    units = Units(jax.eval_shape(lambda: spread_over(design, sweep)))
    prior = prior.matched_to(units)
    if prior.estimates_anything(units):
        raise ValueError(
            "`truth` has fields left as None. Give them all, as in "
            "`eb.NormalPrior(mean=0.0, variance=1.0)`, or pass a fit's `prior`."
        )
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(sweep) :]), prior)
    kind = _CLOSED_FORMS.get((type(design), type(prior)), FromPrior)
    require(kind.checks, prior, design)
    return kind(flat), sweep


def _sweep(design: Observation, *batches: Shape) -> Shape:
    try:
        sweep = np.broadcast_shapes(design.shape[:-1], *batches)
    except ValueError:
        raise ValueError(
            f"`truth` has batch shapes {batches}, which do not broadcast with each other and with "
            f"the design's {design.shape[:-1]}. Give each thing that you sweep its own axis."
        ) from None
    if 0 in sweep:
        raise ValueError(f"`truth` and `design` make an empty sweep, of shape {sweep}.")
    return sweep


def spread_over(design: Observation, sweep: Shape) -> Observation:
    """The design at each point of the sweep."""
    batch_ndim = len(design.shape) - 1
    return jax.tree.map(lambda x: jnp.broadcast_to(x, sweep + x.shape[batch_ndim:]), design)


def _theta_shape(design: Observation) -> Shape:
    return design._first.shape[len(design.shape) - 1 :]


def _is_discrete(design: Observation) -> bool:
    if design.count_size is not None:
        return True
    drawn = jax.eval_shape(design.sample, jax.random.key(0), design._first)
    return not jnp.issubdtype(drawn.dtype, jnp.floating)


def _with_values(design: Observation, values: Array) -> Observation:
    """Unobserved units get 0, so that no rule can learn their θ, and no NaN to reach a gradient."""
    keep_unless_nan = lambda own, harmless: jnp.where(jnp.isnan(own), harmless, own)
    cleaned = design.only(design.observed)._replace(_mask=design._mask)
    values = jnp.where(design.per_theta(design.observed), values, 0)
    return jax.tree.map(keep_unless_nan, design, cleaned)._replace(**{design._first_name: values})


def _theta_checks(theta: Array, design: Observation) -> list[Check]:
    low, high, message = _RANGES[design.domain]
    theta = jnp.broadcast_to(theta, jnp.broadcast_shapes(theta.shape, design._first.shape))
    ok = jnp.isfinite(theta) & (theta >= low) & (theta <= high)
    check = Check("truth", ok | ~design.per_theta(design.observed), message, theta)
    return [check, *_precision_checks(jnp.abs(theta), design)]


def _precision_checks(size: Array, design: Observation) -> list[Check]:
    return [check._replace(name="truth") for check in design.precision_checks(size)]
