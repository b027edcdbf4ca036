"""The units of a dataset: their data, their weights, and what moves their priors."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, shape_of
from jaxeb.core.checks import Check
from jaxeb.core.frames import column_names, series_names
from jaxeb.core.pytree import Pytree, static
from jaxeb.model.clusters import ClusterLabels, Clusters, columns_of
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import (
    length_to_share,
    lengthened,
    padded_on_host,
    pick,
    rearranged,
    shared_length,
)
from jaxeb.runtime.threads import even_length

MAX_COVARIATES = 500
MAX_SCALE_COVARIATES = 32

PREDICTORS = ("covariates", "offset", "scale_covariates", "scale_offset")
"""The arguments that move or stretch each unit's prior."""

NAMES = ("names", "scale_names", "cluster_labels", "level_names")
"""What `Units` holds outside its pytree."""


class Units(Pytree, stored_as="units"):
    """All that is known about the units: their data, and what moves and stretches their priors.

    Attributes:
        weights: How many identical units each entry stands for, if not one.
        explained: How far covariates with known coefficients move each centre, beside `offset`.
        centre_variance: The variance of a normal effect that is added to each centre.
        fresh: Whether they have clusters whose effects were learned from other units.
    """

    data: Observation
    covariates: Array | None = None
    offset: Array | None = None
    weights: Array | None = None
    scale_covariates: Array | None = None
    scale_offset: Array | None = None
    clusters: Clusters | None = None
    explained: Array | None = None
    centre_variance: Array | None = None
    fresh: bool = static(default=False)

    # The columns' names, if they came in a data frame. They are not part of the pytree, so that
    # other names never cause a compilation, and they are forgotten under a transformation.
    names: ClassVar[tuple[str, ...] | None] = None
    scale_names: ClassVar[tuple[str, ...] | None] = None
    cluster_labels: ClassVar[ClusterLabels | None] = None
    level_names: ClassVar[tuple[str, ...] | None] = None

    @classmethod
    def of(cls, data: Observation, known: ClusterLabels | None = None, **arguments: Any) -> Self:
        """Convert the user's arguments, which are named as the fields are, and broadcast them.

        Clusters whose labels are `known` keep their codes.
        """
        given = {name: value for name, value in arguments.items() if value is not None}
        clusters = given.pop("clusters", None)
        data.require_aligned(**given)
        fields: dict[str, Any] = {
            name: _table(name, value, data)
            if name.endswith("covariates")
            else data.per_unit(name, value, data.shape)
            for name, value in given.items()
        }
        if clusters is not None:
            fields["clusters"], fields["cluster_labels"] = Clusters.of(clusters, data, known)
            fields["level_names"] = series_names(columns_of(clusters))
        for name, table in (("names", "covariates"), ("scale_names", "scale_covariates")):
            if names := column_names(given.get(table)) or series_names([given.get(table)]):
                fields[name] = names
        return cls(data)._replace(**fields)

    @property
    def predictors(self) -> dict[str, Array]:
        """Those of `PREDICTORS` that were given."""
        return {name: x for name in PREDICTORS if (x := getattr(self, name)) is not None}

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns that a learned prior's entries follow, if they had any."""
        return self.names or self.data._columns

    def named_like(self, other: Units) -> Self:
        """A copy with the names and labels that a transformation has forgotten."""
        data = self.data._replace(_columns=other.data._columns)
        return self._replace(data=data, **{name: getattr(other, name) for name in NAMES})

    def checks(self) -> list[Check]:
        """What the values must satisfy."""
        ignored, checks = ~self.data.observed, self.data.checks()
        beside = lambda x: ignored.reshape(ignored.shape + (1,) * (x.ndim - ignored.ndim))
        message = "it must be finite. Leave the unit out with the data's `where=`."
        for name, x in self.predictors.items():
            checks.append(Check(name, beside(x) | jnp.isfinite(x), message, x))
        if (logs := self.scale_offset) is not None:
            message = "it is the logarithm of a scale, and must be between -20 and 20."
            checks.append(Check("scale_offset", ignored | (jnp.abs(logs) <= 20), message, logs))
        if self.weights is not None:
            ok = ignored | ((self.weights >= 0) & (self.weights < jnp.inf))
            message = "it counts identical units, so it must be finite and 0 or more."
            checks.append(Check("weights", ok, message, self.weights))
        if self.clusters is not None:
            codes, message = self.clusters.codes, "a traced label must be an integer, 0 or more."
            checks.append(Check("clusters", beside(codes) | (codes >= 0), message, codes))
        return checks

    @property
    def located(self) -> Array:
        """Which units have all the covariates and offsets that their priors need."""
        located = jnp.ones(self.data.shape, bool)
        for x in self.predictors.values():
            located &= jnp.isfinite(x).all(axis=-1) if x.ndim > located.ndim else jnp.isfinite(x)
        return located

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
        return pick(self, nothing).named_like(self)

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

    def filled_up(self, length: int) -> Self:
        """One dataset on the host, followed by unobserved units up to this length."""
        padded = padded_on_host(self, length)
        return padded._replace(data=padded.data.masked_beyond(self.data.shape[0]))

    def padded_to_share(self, least: int = 0) -> Self | None:
        """In a direct call on one dataset, a copy whose length others share. Otherwise None."""
        if not (length := length_to_share(self.data.shape, least, self)):
            return None
        padded = self.filled_up(length)
        if (clusters := padded.clusters) is None:
            return padded
        capacity = min(shared_length(clusters.capacity) or length, length)
        return padded._replace(clusters=clusters._replace(capacity=capacity))

    def cleaned(self, valid: Array) -> Self:
        """A copy with no NaN to reach a gradient. If not `valid`, no unit is observed."""
        finite = {name: jnp.where(jnp.isfinite(x), x, 0) for name, x in self.predictors.items()}
        if "scale_offset" in finite:
            finite["scale_offset"] = jnp.clip(finite["scale_offset"], -20, 20)
        data = self.data.only(self.data.observed & valid)
        weights = None if self.weights is None else jnp.where(data.observed, self.weights, 1)
        return self._replace(data=data, weights=weights, **finite)

    def without_rounding(self, centre: Array | None = None) -> Self:
        """A copy of one dataset, in which data that are only rounding error are exact."""
        return self._replace(data=self.data.without_rounding(self.offset, self.weights, centre))


def _table(name: str, covariates: ArrayLike, data: Observation) -> Array | None:
    """Covariates with a row per unit, or None if they have no columns."""
    given = shape_of(name, covariates)
    shape = (*given, 1) if len(given) == 1 else given
    remedy = (
        f"Give a row per unit, (..., {data.shape[-1]}, q). For one covariate that differs "
        f"between datasets, pass `{name}[..., None]`."
    )
    if not shape or shape[-2] != data.shape[-1]:
        raise ValueError(f"`{name}` has shape {given}. {remedy}")
    if shape[-1] > (most := MAX_COVARIATES if name == "covariates" else MAX_SCALE_COVARIATES):
        raise ValueError(
            f"`{name}` has {shape[-1]} columns; the limit is {most}. Keep fewer, or pass another "
            f"model's prediction from them as `{name.replace('covariates', 'offset')}=`."
        )
    x = as_float(name, covariates, data.dtype)
    x = rearranged(lambda _, x: x[:, None], x, size=x.size) if x.ndim == 1 else x
    x = broadcast(name, x, (*data.shape, shape[-1]), remedy, beside=data._first)
    return x if shape[-1] else None
