"""What the gamma, beta and inverse gamma priors share: a centre on a link's scale."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.distributions.gamma_beta import LogGammaOrLogitBeta
from jaxeb.distributions.host import HUGE, HostDistribution, HostGammaOrBeta, HostMixture, linked
from jaxeb.distributions.links import LINKS, Link
from jaxeb.families.conjugate.learner import ConjugateLearner
from jaxeb.families.conjugate.likelihood import Likelihood, Node, Posteriors, WorkingModel
from jaxeb.families.conjugate.prior import ConjugatePrior
from jaxeb.families.linked.likelihood import LinkedLikelihood
from jaxeb.families.linked.pair import Pair
from jaxeb.families.linked.posteriors import LinkedPosteriors
from jaxeb.model.fields import Values, declared, remembered_by_fit
from jaxeb.model.hyperpriors import log_reference_ratio
from jaxeb.model.learner import registered
from jaxeb.model.predictor import Design, shift
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul
from jaxeb.numerics.special import shares
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation


class LinkedPrior(ConjugatePrior):
    """A conjugate prior whose covariates act through a log or logit link."""

    # With covariates far from 0, such as years, a fitted intercept can lie where θ's own scale
    # underflows or saturates. This is what rounding lost, on the link's scale.
    _intercept_residual: Array | None = remembered_by_fit()

    spread_name: ClassVar[str] = "dispersion"
    methods: ClassVar[tuple[str, ...]] = ("bayes", "ml")
    has_centre: ClassVar[bool] = True

    @staticmethod
    def shapes(centre: Array, spread: Array) -> LogGammaOrLogitBeta:
        """The prior on the link's scale, around `centre` on that scale."""
        raise NotImplementedError

    @staticmethod
    def simple_hyperprior(spread: Array) -> Array:
        return -2 * jnp.log1p(spread)

    @staticmethod
    def simple_reference_ratio(spread: Array, noise: Array, weighting: Weighting) -> Array:
        return log_reference_ratio(shares(noise, jnp.ones_like(spread))[0], spread, weighting, True)

    def design(self) -> Design:
        centre = getattr(self, self.centre_name)
        if centre is None:
            return Design(None, self.given.get("coef"))
        lost = (
            0 if self._intercept_residual is None else lax.stop_gradient(self._intercept_residual)
        )
        return Design(LINKS[self.domain].clipped(centre) + lost, self.given.get("coef"))

    def named_coefficients(self, design: Design, natural: Array) -> dict[str, Array]:
        fields = design.named(natural)
        if "mean" in fields:
            fields[self.centre_name] = LINKS[self.domain].inverse(fields.pop("mean"))
        return fields

    def with_coefficients(self, design: Design, natural: Array, units: Units) -> Self:
        prior = super().with_coefficients(design, natural, units)
        if design.intercept is not None or (units.covariates is None and shift(units) is None):
            return prior
        kept = LINKS[self.domain].clipped(prior.given[self.centre_name])
        return prior._replace(_intercept_residual=natural[0] - kept)

    def likelihood(self, units: Units) -> Likelihood:
        given, weighting = self.design(), units.weighting
        observed = weighting.used
        estimate, se = units.data.normal_approximation()
        design = Design.of(units, given.intercept, given.coef, weighting.terms(se**-2))
        residuals = jnp.where(observed, estimate - design.known(units), 0)
        weights = jnp.where(observed, 1 / (se**2 + 1), 0)
        level = weighting.total(weights * residuals) / jnp.maximum(weighting.total(weights), 1e-10)
        origin = lax.stop_gradient(level) * (given.intercept is None)
        family = self._replace(**dict.fromkeys(self.fields()))
        model = LinkedModel(design, origin, jnp.ones_like(origin), family)
        rough = lax.stop_gradient((residuals - origin, weights))
        return LinkedLikelihood.of(
            model, model.pair(units), design.columns(units), weighting, rough
        )

    def sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        centre, spread = self.given[self.centre_name], self.given["dispersion"]
        draws = self._shapes(jnp.broadcast_to(self.design().intercept, shape)).sample(key)  # type: ignore[arg-type]
        return jnp.where(spread > 0, LINKS[self.domain].inverse(draws), centre)

    def _shapes(self, centre: Array, scale: Array | int = 1) -> LogGammaOrLogitBeta:
        """The distribution of θ on the link's scale, around `centre` on that scale."""
        spread = jnp.maximum(self.given["dispersion"] * scale**2, jnp.finfo(centre.dtype).eps ** 2)
        return self.shapes(centre, spread)

    def log_density_at(self, z: Array, shift: Array, link: Link) -> Array:
        return self._shapes(self.design().intercept + shift).log_density(z)  # type: ignore[operator]

    def log_density_stretched(self, z: Array, shift: Array, scale: Array, link: Link) -> Array:
        return self._shapes(self.design().intercept + shift, scale).log_density(z)  # type: ignore[operator]

    def host_distribution(
        self, data: Observation, shift: np.ndarray, scale: np.ndarray
    ) -> HostDistribution:
        fields = {name: np.asarray(value, float) for name, value in self.given.items()}
        centre = linked(self.domain, fields[self.centre_name]) + fields.get(
            "_intercept_residual", 0
        )
        if fields["dispersion"] == 0:
            return HostMixture(shift, centre[None], np.zeros(1), np.ones(1))
        dispersion: Any = np.maximum(fields["dispersion"] * scale**2, 10 / HUGE)
        found = self.shapes(centre + shift, dispersion)
        a, b = (
            HUGE if x is None else np.maximum(np.asarray(x, float), 1 / HUGE)
            for x in (found.a, found.b)
        )
        return HostGammaOrBeta(centre + shift, *((a, b) if found.sign > 0 else (b, a)))


def declared_centre(domain: str) -> Any:
    """Declare the intercept of a `LinkedPrior`."""
    highest = LINKS[domain].highest
    message = (
        f"it must be from 0 to {highest:g}, and finite. It is on θ's own scale, not the link's."
    )
    return declared(
        Values(lambda x: (x >= 0) & (x <= highest) & (x < jnp.inf), message), domain=domain
    )


class PairLearner(ConjugateLearner):
    """Learns a `LinkedPrior` through one `Pair`."""

    def __init__(self, pair: type[Pair]) -> None:
        self.pair = pair

    def takes(self, units: Units) -> bool:
        return super().takes(units) and units.scale_offset is None and units.data.upper_end is None


def pair_for(data: Observation, prior: LinkedPrior) -> type[Pair]:
    """The pair that is registered for them."""
    return next(x.pair for x in registered(type(data), type(prior)) if isinstance(x, PairLearner))


class LinkedModel(WorkingModel, stored_as="linked regression"):
    """A `LinkedPrior` in one dataset's working coordinates.

    Attributes:
        family: The prior, with no field given.
    """

    family: LinkedPrior

    @property
    def link(self) -> Link:
        """The link."""
        return LINKS[self.family.domain]

    def pair(self, units: Units) -> Pair:
        """The units' data, beside the centres that working coefficients of 0 give them."""
        centre = self.design.known(units) + self.origin
        return pair_for(units.data, self.family).of(units.data, centre, units.weighting)

    def _shift(self, units: Units, node: Node) -> Array:
        return matmul(self.design.columns(units).T, node.coef)

    def centre(self, units: Units, node: Node) -> Array:
        return self.link.inverse(self.design.known(units) + self.origin + self._shift(units, node))

    def log_marginal(self, units: Units, node: Node) -> Array:
        pair = self.pair(units)
        return pair.log_marginal(self._shift(units, node), node.spread) + pair.constant(units.data)

    def posteriors(self, units: Units, peak: Node) -> Posteriors:
        pair, shift = self.pair(units), self._shift(units, peak)
        anchor = pair.anchor(shift, peak.spread)
        vanished = units.data.observed & ~units.data.used_in_fit
        return LinkedPosteriors(pair, self.design.columns(units), anchor, vanished, peak, self.link)
