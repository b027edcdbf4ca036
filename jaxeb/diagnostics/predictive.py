"""What a filled-in prior predicts of each unit's data.

For an observation with a `host_threshold`, P(data ≤ y | θ) = P(θ < T), where T is a normal, gamma
or beta variable that depends on y. So the predictive distribution function is `below(prior, T)`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy import special

from jaxeb.distributions.host import (
    Floats,
    HostDistribution,
    HostGammaOrBeta,
    HostMixture,
    HostTabulated,
    below,
    cost,
    unlinked,
)
from jaxeb.distributions.links import Link
from jaxeb.model.predictor import shift
from jaxeb.model.prior import Prior
from jaxeb.model.units import Units
from jaxeb.observations.base import Observation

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
        terms = jax.tree.map(lambda x: np.asarray(x, float), prior.terms)
        chosen = terms.applied(chosen, lambda x, coef: np.asarray(x) @ coef)
        moved, logs = (
            np.zeros(len(index)) if x is None else x for x in (shift(chosen), chosen.scale_offset)
        )
        exact = prior.host_distribution(chosen.data, moved, np.exp(logs))
        if isinstance(exact, HostMixture) and chosen.offset is not None:
            exact = exact._replace(offset=chosen.offset)
        return cls(chosen.data, exact or _tabulated(prior, chosen.data, moved, np.exp(logs)), index)

    @property
    def count_size(self) -> Floats | None:
        """Counts per unit of the raw estimate, if the data are counts."""
        return None if (size := self.data.count_size) is None else np.asarray(size)

    @property
    def cost(self) -> float:
        """About how many microseconds `bracket` takes for one unit."""
        if not self.data.has_threshold:
            return 150.0
        once = cost(self.prior, self.data.host_threshold(np.asarray(self.data._first)))
        return once if self.count_size is None else 2 * once

    @property
    def is_exact(self) -> bool:
        """False for a user's likelihood that can't be simulated."""
        return self.data.has_threshold or type(self.data).sample is not Observation.sample

    @np.errstate(all="ignore")
    def at_most(self, value: Floats) -> Floats:
        """The score of P(the first field ≤ value), for data with a threshold."""
        scores = below(self.prior, self.data.host_threshold(value))
        if (size := self.count_size) is None:
            return scores
        scores = np.where(value >= size * self.data.link.highest, np.inf, scores)
        return np.where(value <= -1, -np.inf, scores)

    @np.errstate(all="ignore")
    def bracket(self) -> tuple[Floats, Floats]:
        """The scores of the chances of data below each unit's own, and of data at most its own."""
        value = np.asarray(self.data._first)
        if self.data.has_threshold:
            end = self.data.upper_end
            upper = self.at_most(value if end is None else np.asarray(end))
            return upper if self.count_size is None else self.at_most(value - 1), upper
        z = self.prior.draw(np.random.default_rng(_SEED), (_DRAWS, len(value)))
        if not self.is_exact:
            scores = special.ndtri(
                (_likelihood_above(self.data, z).sum(axis=0) + 0.5) / (_DRAWS + 1)
            )
            return scores, scores
        draws = np.asarray(
            _simulate(self.data, unlinked(self.data.domain, z), jax.random.key(_SEED))
        )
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
            centre, spread = prior.shift + prior.scale * middle, prior.scale**2 * spread
        noise = data.host_noise(unlinked(data.domain, centre))
        return centre, (rough(data)[1] ** 2 if noise is None else noise) + spread


def rough(data: Observation) -> tuple[Floats, Floats]:
    """`data.normal_approximation()` on the host."""
    estimate, se = _rough(data)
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
    logs = np.asarray(_log_likelihood(data, unlinked(data.domain, middles)))
    distances = (z - peak) / se
    scores = [
        HostTabulated.of(np.zeros(1), steps, logs[:, i]).score(u) for i, u in enumerate(distances.T)
    ]
    return special.ndtr(-np.transpose(scores))


def _log_density(prior: Prior, z: jax.Array, link: Link) -> jax.Array:
    return prior.log_density_at(z, jnp.zeros_like(z), link)


_compiled_log_density = jax.jit(_log_density, static_argnums=2)


def _tabulated(prior: Prior, data: Observation, shift: Floats, scale: Floats) -> HostTabulated:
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
    return curve._replace(shift=shift + (1 - scale) * float(prior.pivot(data.link)), scale=scale)
