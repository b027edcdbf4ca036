"""The units of a dataset: their data, their weights, and what moves their priors."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, shape_of
from jaxeb.core.checks import Check
from jaxeb.core.frames import column_names
from jaxeb.core.pytree import Pytree
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import lengthened
from jaxeb.runtime.threads import even_length

MAX_COVARIATES = 500


class Units(Pytree, stored_as="units"):
    """All that is known about the units: their data, and what moves their priors' centres.

    Attributes:
        weights: How many identical units each entry stands for, if not one.
    """

    data: Observation
    covariates: Array | None
    offset: Array | None
    weights: Array | None = None

    # The covariates' names, if they came in a data frame. They are not part of the pytree, so that
    # other names never cause a compilation, and they are forgotten under a transformation.
    names: ClassVar[tuple[str, ...] | None] = None

    @classmethod
    def of(
        cls,
        data: Observation,
        covariates: ArrayLike | None,
        offset: ArrayLike | None,
        weights: ArrayLike | None = None,
    ) -> Self:
        """Convert the user's arguments, and broadcast them to the data."""
        data.require_aligned(covariates=covariates, offset=offset, weights=weights)
        if offset is not None:
            offset = data.per_unit("offset", offset, data.shape)
        if weights is not None:
            weights = data.per_unit("weights", weights, data.shape)
        if covariates is None:
            return cls(data, None, offset, weights)
        given = shape_of("covariates", covariates)
        shape = (*given, 1) if len(given) == 1 else given
        remedy = (
            f"Give a row per unit, (..., {data.shape[-1]}, q). For one covariate that differs "
            "between datasets, pass `covariates[..., None]`."
        )
        if not shape or shape[-2] != data.shape[-1]:
            raise ValueError(f"`covariates` has shape {given}. {remedy}")
        if shape[-1] > MAX_COVARIATES:
            raise ValueError(
                f"`covariates` has {shape[-1]} columns; the limit is {MAX_COVARIATES}. Keep fewer, "
                "or pass another model's prediction from them as `offset=`."
            )
        x = as_float("covariates", covariates, data.dtype)
        x = x[:, None] if x.ndim == 1 else x
        x = broadcast("covariates", x, (*data.shape, shape[-1]), remedy, beside=data._first)
        return cls(data, x if shape[-1] else None, offset, weights)._replace(
            names=column_names(covariates)
        )

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns that a learned prior's entries follow, if they had any."""
        return self.names or self.data._columns

    def checks(self) -> list[Check]:
        """What the values must satisfy."""
        ignored, checks = ~self.data.observed, self.data.checks()
        message = "it must be finite. Leave the unit out with `where=`."
        if self.covariates is not None:
            ok = ignored[..., None] | jnp.isfinite(self.covariates)
            checks.append(Check("covariates", ok, message, self.covariates))
        if self.offset is not None:
            checks.append(
                Check("offset", ignored | jnp.isfinite(self.offset), message, self.offset)
            )
        if self.weights is not None:
            ok = ignored | ((self.weights >= 0) & (self.weights < jnp.inf))
            message = "it counts identical units, so it must be finite and 0 or more."
            checks.append(Check("weights", ok, message, self.weights))
        return checks

    @property
    def located(self) -> Array:
        """Which units have all the covariates and offsets that their centres need."""
        located = jnp.ones(self.data.shape, bool)
        if self.covariates is not None:
            located &= jnp.isfinite(self.covariates).all(axis=-1)
        return located if self.offset is None else located & jnp.isfinite(self.offset)

    @property
    def weighting(self) -> Weighting:
        """What every sum over these units goes through."""
        used = self.data.used_in_fit
        return Weighting(used if self.weights is None else used & (self.weights > 0), self.weights)

    @property
    def count(self) -> Array:
        """How many units that counts."""
        return self.weighting.count(self.data.dtype)

    def emptied(self) -> Self:
        """A copy with the same batch shape and columns, and no units."""
        nothing = (slice(None),) * (len(self.data.shape) - 1) + (slice(0),)
        empty = jax.tree.map(lambda x: np.asarray(x)[nothing], self)
        return empty._replace(
            data=empty.data._replace(_columns=self.data._columns), names=self.names
        )

    def require_data(self, what: str) -> None:
        """Refuse to go on if the units were left out when the fit was saved."""
        if not self.data.shape[-1]:
            raise ValueError(
                f"{what} can't be had without the units' data, and the fit was saved with "
                "`data=False`. It can still `predict`. For the rest, save it with its data."
            )

    def for_learning(self) -> Self:
        """A copy in which only the units that a prior is learned from are observed."""
        used = self.without_rounding().weighting.used
        weights = None if self.weights is None else jnp.where(used, self.weights, 1)
        return self._replace(data=self.data.only(used), weights=weights)

    def padded_for_cpu(self) -> Self:
        """One dataset, with any unobserved units added that make its loops run faster."""
        (length,) = self.data.shape
        if (even := even_length(length)) == length:
            return self
        padded = jax.tree.map(lambda x: lengthened(x, even), self)
        mask = 1 if padded.data._mask is None else padded.data._mask
        mask = jnp.where(jnp.arange(even) < length, mask, 0).astype(self.data.dtype)
        return padded._replace(data=padded.data._replace(_mask=mask))

    def cleaned(self, valid: Array) -> Self:
        """A copy with no NaN to reach a gradient. If not `valid`, no unit is observed."""
        finite = lambda x: x if x is None else jnp.where(jnp.isfinite(x), x, 0)
        offset, data = finite(self.offset), self.data.only(self.data.observed & valid)
        weights = None if self.weights is None else jnp.where(data.observed, self.weights, 1)
        return type(self)(data, finite(self.covariates), offset, weights)

    def without_rounding(self, centre: Array | None = None) -> Self:
        """A copy of one dataset, in which data that are only rounding error are exact."""
        return self._replace(data=self.data.without_rounding(self.offset, self.weights, centre))
