"""A prior of any shape: Kiefer and Wolfowitz's NPMLE, smoothed by default."""

from typing import Self, Unpack

import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, float_type, shape_of
from jaxeb.core.pytree import static
from jaxeb.families.mixture import grids
from jaxeb.families.mixture.free_weights import FreeWeights, declared_weights
from jaxeb.families.mixture.learner import MixtureLearner
from jaxeb.families.mixture.on_grid import OnGrid
from jaxeb.families.mixture.pilot import PilotEstimates
from jaxeb.model.learner import register
from jaxeb.model.terms import TermFields
from jaxeb.observations.base import Observation

MAX_EMPIRICAL = 100_000


class NonparametricPrior(OnGrid, FreeWeights, stored_as="NonparametricPrior"):
    """link(θ) ~ Σⱼ weightsⱼ · N(link(supportⱼ), bandwidth²), for any data with a scalar θ.

    A field left as `None` is estimated or chosen by rule. For the classical NPMLE, give
    `bandwidth=0` and fit with `method="ml"`; its means are good, but its intervals are too short.

    Args:
        support: The components' centres, on the scale of θ. By default they span the data.
        weights: One per point of a given `support`. They are rescaled to sum to 1.
        bandwidth: The components' sd on the link scale: θ for `Normal` data, log θ for `Poisson`
            and `SampleVariance`, logit θ for `Binomial`. It is 0 by default if `weights` are given.
        size: The number of points in the default support, 100 unless stated.
        terms: `coef` and the other fields that every `Prior` has.

    Example:
        >>> import jaxeb as eb
        >>> two_points = eb.NonparametricPrior(support=[0.0, 3.0], weights=[0.8, 0.2])
        >>> eb.fit(eb.Normal([2.0], se=1.0), two_points).mean
        Array([1.585...], dtype=float32)
    """

    weights: Array | None = declared_weights()
    size: int = static(default=0)

    def __init__(
        self,
        *,
        support: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        bandwidth: ArrayLike | None = None,
        size: int | None = None,
        **terms: Unpack[TermFields],
    ) -> None:
        vars(self)["size"] = None
        if weights is not None and bandwidth is None:
            bandwidth = np.zeros((), float_type(weights))
        self._store_with_grid(
            "support",
            size,
            100,
            "weights",
            support=support,
            weights=weights,
            bandwidth=bandwidth,
            **terms,
        )
        self._require_one_weight_each("support", self.size)

    @classmethod
    def empirical(cls, theta: ArrayLike) -> Self:
        """Robbins's G: mass 1/k on each of the k values along the last axis of `theta`.

        Its posterior mean is the best rule that treats each unit alone and alike, which makes it
        the oracle of compound decision theory. Every unit meets every value, so there may be
        at most 100,000 values.

        Example:
            >>> import jaxeb as eb
            >>> oracle = eb.NonparametricPrior.empirical([0.0, 0.0, 0.0, 0.0, 3.0])
            >>> eb.fit(eb.Normal([2.0], se=1.0), oracle).mean
            Array([1.585...], dtype=float32)
        """
        if (count := max(shape_of("theta", theta)[-1:], default=0)) > MAX_EMPIRICAL:
            raise ValueError(
                f"`theta` has {count:,} values; the limit is {MAX_EMPIRICAL:,}. "
                "Give a random sample of them."
            )
        theta = as_float("theta", theta, float_type(theta))
        return cls(
            support=theta, weights=np.ones(theta.shape, theta.dtype) / max((*theta.shape[-1:], 1))
        )

    @property
    def learns_shape(self) -> bool:
        return self.weights is None

    def _smoothing(self, pilot: PilotEstimates, values: Array) -> Array:
        return grids.bandwidth(pilot, values)


register(Observation, NonparametricPrior, MixtureLearner())
