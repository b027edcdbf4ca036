"""What a filled-in prior predicts of each unit's data.

For every built-in observation, P(data ≤ y | θ) = P(θ < T), where T is a normal, gamma or beta
variable that depends on y. So the predictive distribution function is `below(prior, T)`.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxeb.distributions.host import (
    HUGE,
    Floats,
    HostDistribution,
    HostGammaOrBeta,
    HostMixture,
    HostNormal,
    HostTabulated,
    below,
    cost,
)
from jaxeb.distributions.links import FAR, Link
from jaxeb.families.conjugate.prior import ConjugatePrior
from jaxeb.families.linked.beta import BetaPrior
from jaxeb.families.linked.gamma import GammaPrior
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation
from jaxeb.observations.binomial import Binomial
from jaxeb.observations.normal import Normal
from jaxeb.observations.poisson import Poisson
from jaxeb.observations.sample_variance import SampleVariance

_LINKS: dict[str, tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]] = {
    "real": (np.positive, np.positive),
    "positive": (np.log, np.exp),
    "probability": (special.logit, special.expit),
}
_SEED = 1986_0713  # unlike any that the data were likely to be simulated with
_DRAWS = 999


class Predictive(NamedTuple):
    """Some units of one dataset, and their priors on the link's scale.

    Attributes:
        data: With float64 NumPy fields.
        rows: Where these units are in the dataset.
    """

    data: Observation
    prior: HostDistribution
    rows: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, units: Units, prior: Prior, index: np.ndarray) -> Self:
        """The units at `index`, which must have finite covariates and offsets."""
        chosen = jax.tree.map(lambda x: np.asarray(x)[index].astype(float), units)
        shift = np.zeros(len(index)) if chosen.offset is None else chosen.offset
        if chosen.covariates is not None:
            shift = shift + chosen.covariates @ np.asarray(prior.given["coef"], float)
        return cls(chosen.data, _law(prior, chosen.data, shift), index)

    @property
    def per_unit(self) -> Floats | None:
        """Counts per unit of the raw estimate, if the data are counts."""
        if self.data.is_custom or not isinstance(self.data, Poisson | Binomial):
            return None
        return np.asarray(
            self.data.exposure if isinstance(self.data, Poisson) else self.data.trials
        )

    @property
    def cost(self) -> float:
        """About how many microseconds `bracket` takes for one unit."""
        if self.data.is_custom:
            return 150.0
        once = cost(self.prior, _threshold(self.data, np.asarray(self.data._first)))
        return once if self.per_unit is None else 2 * once

    @property
    def is_exact(self) -> bool:
        """False for a user's likelihood that can't be simulated."""
        return not self.data.is_custom or type(self.data).sample is not Observation.sample

    @np.errstate(all="ignore")
    def at_most(self, value: Floats) -> Floats:
        """The score of P(the first field ≤ value), for a built-in observation."""
        scores = below(self.prior, _threshold(self.data, value))
        if isinstance(self.data, Binomial):
            scores = np.where(value >= np.asarray(self.data.trials), np.inf, scores)
        return scores if self.per_unit is None else np.where(value <= -1, -np.inf, scores)

    @np.errstate(all="ignore")
    def bracket(self) -> tuple[Floats, Floats]:
        """The scores of the chances of data below each unit's own, and of data at most its own."""
        value = np.asarray(self.data._first)
        if not self.data.is_custom:
            upper = self.at_most(value)
            return upper if self.per_unit is None else self.at_most(value - 1), upper
        z = self.prior.draw(np.random.default_rng(_SEED), (_DRAWS, len(value)))
        if not self.is_exact:
            scores = special.ndtri(
                (_likelihood_above(self.data, z).sum(axis=0) + 0.5) / (_DRAWS + 1)
            )
            return scores, scores
        draws = np.asarray(_simulate(self.data, unlinked(self.data, z), jax.random.key(_SEED)))
        ranks = np.sum(draws < value, axis=0), np.sum(draws <= value, axis=0) + 1
        return special.ndtri(ranks[0] / (_DRAWS + 1)), special.ndtri(ranks[1] / (_DRAWS + 1))

    @np.errstate(all="ignore")
    def centre_and_variance(self) -> tuple[Floats, Floats]:
        """Roughly, on the link's scale: each prior's centre, and its data's variance about that."""
        prior, data = self.prior, self.data
        if isinstance(prior, HostGammaOrBeta):
            centre, spread = prior.mode, 1 / prior.a + 1 / prior.b
        else:
            if isinstance(prior, HostTabulated):
                low, middle, high = np.interp([-1, 0, 1], prior.scores, prior.knots)
                spread = ((high - low) / 2) ** 2
            else:
                middle = prior.weights @ prior.points
                spread = prior.weights @ ((prior.points - middle) ** 2 + prior.sds**2)
            centre = prior.shift + middle
        if (size := self.per_unit) is not None:
            theta = unlinked(data, centre)
            noise = 1 / (size * theta * (1 - theta * isinstance(data, Binomial)))
        elif isinstance(data, SampleVariance):
            noise = 2 / np.asarray(data.df)
        else:
            noise = rough(data)[1] ** 2
        return centre, noise + spread


def linked(data: Observation, theta: Floats) -> Floats:
    """θ on the link's scale, and ±`FAR` at the ends of its range."""
    with np.errstate(divide="ignore"):
        z = _LINKS[data.domain][0](np.clip(theta, data.link.lowest, data.link.highest))
    return z if data.domain == "real" else np.clip(z, -FAR, FAR)


def unlinked(data: Observation, z: Floats) -> Floats:
    """The inverse of `linked`."""
    with np.errstate(over="ignore"):
        return _LINKS[data.domain][1](z)


def rough(data: Observation) -> tuple[Floats, Floats]:
    """`data.normal_approximation()` on the host."""
    plain = type(data) is Normal
    estimate, se = data.normal_approximation() if plain else _rough(data)
    return np.asarray(estimate, float), np.asarray(se, float)


def scattered(index: np.ndarray, most: int) -> np.ndarray:
    """At most `most` of the indices, in order: the same random choice every time."""
    if len(index) <= most:
        return index
    return index[np.sort(np.random.default_rng(_SEED).choice(len(index), most, replace=False))]


@jax.jit
def _rough(data: Observation) -> tuple[jax.Array, jax.Array]:
    return data.normal_approximation()


@jax.jit
def _simulate(data: Observation, theta: jax.Array, key: jax.Array) -> jax.Array:
    return jax.vmap(data.sample)(jax.random.split(key, len(theta)), theta)


@jax.jit
def _log_likelihood(data: Observation, theta: jax.Array) -> jax.Array:
    return jax.vmap(data.log_density)(theta)


def _likelihood_above(data: Observation, z: Floats) -> Floats:
    """The share of each unit's likelihood above z. It is P(T > z) if z only shifts the data."""
    peak, se = rough(data)
    steps = np.sinh(np.linspace(-8, 8, 401))
    middles = peak + se * (steps[1:] + steps[:-1])[:, None] / 2
    logs = np.asarray(_log_likelihood(data, unlinked(data, middles)))
    distances = (z - peak) / se
    scores = [
        HostTabulated.of(np.zeros(1), steps, logs[:, i]).score(u) for i, u in enumerate(distances.T)
    ]
    return special.ndtr(-np.transpose(scores))


def _threshold(data: Observation, value: Floats) -> HostNormal | HostGammaOrBeta:
    """T, for data equal to `value`."""
    if isinstance(data, Normal):
        return HostNormal(value, np.asarray(data.se))
    if isinstance(data, SampleVariance):
        return HostGammaOrBeta(linked(data, value), HUGE, np.asarray(data.df) / 2)
    a = np.where(value > -1, value + 1, 1)
    if isinstance(data, Poisson):
        return HostGammaOrBeta(np.log(a / np.asarray(data.exposure)), a, HUGE)
    assert isinstance(data, Binomial)
    failures = np.asarray(data.trials) - value
    b = np.where(failures > 0, failures, 1)
    return HostGammaOrBeta(np.log(a / b), a, b)


def _law(prior: Prior, data: Observation, shift: Floats) -> HostDistribution:
    """A filled-in prior on the link's scale, moved by `shift`."""
    if isinstance(prior, MixturePrior):
        points, sds, weights = (np.asarray(x, float) for x in _components(prior))
        used = weights > 0
        return HostMixture(
            shift, linked(data, points[used]), sds[used], weights[used] / weights.sum()
        )
    if prior.is_custom or not isinstance(prior, ConjugatePrior):
        return _tabulated(prior, data, shift)
    fields = {name: np.asarray(value, float) for name, value in prior.given.items()}
    centre = linked(data, fields[prior.centre_name]) + fields.get("_intercept_residual", 0)
    spread = fields[prior.spread_name]
    if isinstance(prior, NormalPrior) or spread == 0:
        return HostMixture(shift, centre[None], np.sqrt(spread)[None], np.ones(1))
    mode, size = centre + shift, min(1 / float(spread), HUGE / 10)
    if isinstance(prior, BetaPrior):
        a, b = np.maximum(size * special.expit([mode, -mode]), 1 / HUGE)
        return HostGammaOrBeta(mode, a, b)
    return (
        HostGammaOrBeta(mode, size, HUGE)
        if isinstance(prior, GammaPrior)
        else HostGammaOrBeta(mode, HUGE, size / 2)
    )


@jax.jit
def _components(prior: MixturePrior) -> list[jax.Array]:
    weights = prior.proportions()
    # Squared, an sd may overflow or vanish, so measure in the largest.
    unit = jnp.max(prior.given.get("scales", prior.given.get("bandwidth", jnp.ones_like(weights))))
    unit = jnp.where(unit > 0, unit, 1)
    components = prior.components(unit)
    sds = 0.0 if components.variances is None else unit * jnp.sqrt(components.variances)
    return jnp.broadcast_arrays(components.points, sds, weights)


def _log_density(prior: Prior, z: jax.Array, link: Link) -> jax.Array:
    return prior.log_density_at(z, jnp.zeros_like(z), link)


_compiled_log_density = jax.jit(_log_density, static_argnums=2)


def _tabulated(prior: Prior, data: Observation, shift: Floats) -> HostTabulated:
    """A user's prior, on a grid that starts from the data and closes in on the prior's mass."""
    estimate, se = rough(data)
    middle, width = np.median(estimate - shift), np.median(se)
    steps = np.sinh(np.linspace(-16, 16, 4001))
    for _ in range(4):
        knots = middle + width * steps
        logs = np.asarray(_compiled_log_density(prior, (knots[1:] + knots[:-1]) / 2, data.link))
        curve = HostTabulated.of(shift, knots, logs)
        low, middle, high = np.interp([-0.5, 0, 0.5], curve.scores, knots)
        width = (high - low) / 2
    return curve
