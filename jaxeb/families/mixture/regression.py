"""The terms that move and stretch a mixture prior, as a fit remembers them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxeb.core.pytree import Pytree
from jaxeb.distributions.links import LINKS
from jaxeb.families.laplace.fitted import FittedLaplace
from jaxeb.families.mixture.prior import MixturePrior
from jaxeb.model.learner import Intervals
from jaxeb.model.terms import split_base
from jaxeb.model.units import Units
from jaxeb.numerics.linalg import matmul, squared_norms
from jaxeb.numerics.special import safe_sqrt


def tables_of(units: Units) -> tuple[Array, Array]:
    """The covariates and the scale's, with a row for each. There may be none."""
    none = jnp.zeros((0, *units.data.shape), units.data.dtype)
    first, second = (none if x is None else x.T for x in (units.covariates, units.scale_covariates))
    return first, second


class Side(Pytree, stored_as="mixture term"):
    """A regression for the centre, or for the log scale.

    Attributes:
        origin: The covariates of a unit that is not moved.
        root: Its rows are the coefficients' loadings on independent standard normal errors.
        surest: The covariates of a unit that those errors do not move.
    """

    coef: Array
    origin: Array
    root: Array
    surest: Array

    def values(self, rows: Array) -> Array:
        """Each unit's."""
        return matmul((rows - self.origin[:, None]).T, self.coef)

    def loadings(self, rows: Array) -> Array:
        """Those of each unit's value."""
        return matmul(self.root, jnp.clip(rows - self.surest[:, None], -1e15, 1e15))


class Regression(Pytree, stored_as="mixture regression"):
    """Both regressions. With clusters, a fit of a normal prior gives the centres.

    Attributes:
        level: The part of that fit's centres which the mixture's own components carry.
    """

    centre: Side
    scale: Side
    clustered: FittedLaplace | None = None
    level: Any = None

    @classmethod
    def after(cls, pilot: FittedLaplace, units: Units, fixed: tuple[bool, bool]) -> Self:
        """What a normal prior's fit says of the terms."""
        model, (rows, scale_rows) = pilot.model, tables_of(units)
        natural = model.natural(pilot.peak.coef)
        origins = [
            units.weighting.average(x) * (not y)
            for x, y in zip((rows, scale_rows), fixed, strict=True)
        ]
        centre = Side(
            natural[1:], origins[0], jnp.zeros((len(scale_rows), len(rows)), rows.dtype), origins[0]
        )
        coef, root = jnp.zeros(0, rows.dtype), jnp.zeros((0, 0), rows.dtype)
        if len(scale_rows):
            # Those rows of the root that belong to the scale leave out its ties to the variances.
            own = slice(model.sizes[0], model.sizes[0] + len(scale_rows))
            natural_scale = lambda working: model.natural_scale(working)[1]
            coef, root = (
                natural_scale(pilot.peak.x[own]),
                jax.vmap(natural_scale)(pilot.root[own, own]),
            )
        scale = Side(coef, origins[1], root, units.weighting.average(scale_rows))
        return cls(centre, scale, pilot, natural[0] + jnp.sum(origins[0] * centre.coef))

    def moved(self, units: Units) -> Units:
        """Cleaned units, with the terms turned into known shifts and scales."""
        (rows, scale_rows), fields = tables_of(units), dict[str, Array]()
        plus = lambda known, more: more if known is None else known + more
        if self.clustered is not None:
            centres, fields["centre_variance"] = self.clustered.centres_from_others(units)
            fields["explained"] = (
                centres - self.level - (0 if units.offset is None else units.offset)
            )
        elif len(rows):
            fields["explained"] = plus(units.explained, self.centre.values(rows))
        if len(scale_rows):
            fields["scale_offset"] = plus(units.scale_offset, self.scale.values(scale_rows))
        return units._replace(covariates=None, scale_covariates=None, clusters=None, **fields)

    def loadings(self, units: Units, unit: Array) -> tuple[Array, Array]:
        """Those of each unit's shift, in `unit`s, and of its log scale."""
        rows, scale_rows = tables_of(units)
        return self.centre.loadings(rows) / unit, self.scale.loadings(scale_rows)

    def variances(self, units: Units, unit: Array) -> tuple[Array, Array]:
        """Their variances."""
        shift, scale = (jnp.minimum(squared_norms(x), 1e12) for x in self.loadings(units, unit))
        return shift, jnp.minimum(scale, 1)

    @property
    def at_zero(self) -> tuple[Array, Array]:
        """The shift and the log scale of a unit whose covariates are 0."""
        shift, scale = (-jnp.sum(side.origin * side.coef) for side in (self.centre, self.scale))
        return shift, scale

    def filled(self, prior: MixturePrior, units: Units) -> MixturePrior:
        """A filled-in prior with these terms, whose other fields are for covariates of 0."""
        held, base = split_base(*self.at_zero, LINKS[prior._domain])
        fields = {name: side.coef for name, side in self._sides.items()}
        if self.clustered is not None:
            fields["cluster_variance"] = self.clustered.filled(units).given["cluster_variance"]
        if not self._sides:
            return prior._replace(**fields)
        return prior.rebased(held[0], jnp.exp(held[1]))._replace(**fields, _base=base)

    @property
    def _sides(self) -> dict[str, Side]:
        sides = {"coef": self.centre, "scale_coef": self.scale}
        return {name: side for name, side in sides.items() if side.coef.size}

    def limits(self, training: Units, tail: Array, pooled: Array) -> Intervals:
        """Wald limits for the coefficients or, with clusters, the normal prior's limits."""
        if self.clustered is not None:
            found = self.clustered.hyperparameters(training, tail)
            return {name: x for name, x in found.items() if name not in ("mean", "variance")}
        limits = {}
        for name, side in self._sides.items():
            margin = jnp.where(pooled, -ndtri(tail) * safe_sqrt(squared_norms(side.root)), jnp.inf)
            limits[name] = (side.coef, side.coef - margin, side.coef + margin)
        return limits

    def intercept_margins(self, own: Array, training: Units, tail: Array) -> tuple[Array, Array]:
        """How far the limits of `mean` at covariates of 0 lie from it, given its `own` margin."""
        if self.clustered is not None:
            estimate, lower, upper = self.clustered.hyperparameters(training, tail)["mean"]
            return estimate - lower, upper - estimate
        loadings = matmul(self.centre.root, self.centre.surest)
        margin = jnp.sqrt(own**2 + ndtri(tail) ** 2 * jnp.sum(loadings**2))
        return margin, margin
