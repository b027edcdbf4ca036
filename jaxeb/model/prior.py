"""What all priors share: fields that are either given or left to be estimated."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type
from jaxeb.core.checks import Check, require
from jaxeb.core.frames import require_same_columns
from jaxeb.core.pytree import Pytree, forget_closed_forms
from jaxeb.distributions.host import HostDistribution
from jaxeb.distributions.links import Link
from jaxeb.model.fields import Field, inside
from jaxeb.model.hyperpriors import log_reference_ratio
from jaxeb.model.units import Units
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import Shape
from jaxeb.runtime.batching import over_datasets


class Prior(Pytree):
    """A family of priors for θ. A field left as `None` is estimated; a given field is fixed.

    To write your own, subclass this, list its scalar fields, say in `field_domains` which are not
    just any real number, and give `log_density`. Add `sample` to simulate with `evaluate`, and a
    field `coef` to take covariates.

    Example:
        >>> import jax, jaxeb as eb
        >>> class LaplacePrior(eb.Prior):
        ...     scale: jax.Array | None
        ...     field_domains = {"scale": "positive"}
        ...
        ...     def log_density(self, theta):
        ...         return jax.scipy.stats.laplace.logpdf(theta, 0, self.scale)
        >>> LaplacePrior(scale=2.0)
        LaplacePrior(scale=2.0)
    """

    observation: ClassVar[type[Observation]] = Observation
    """The kind of data that the prior suits."""

    domain: ClassVar[str] = "real"
    """The range of θ, if `observation` is a particular one."""

    methods: ClassVar[tuple[str, ...]] = ("ml",)
    """The methods that can fit it, the default first."""

    centre_name: ClassVar[str] = "mean"
    """The field that acts as the intercept, if there is one."""

    spread_name: ClassVar[str | None] = None
    """The field that measures how far the units differ, if one does. A `hyperprior` is for it."""

    field_domains: ClassVar[Mapping[str, str]] = {}
    """The fields that must be "positive" or a "probability"."""

    has_density: ClassVar[bool] = True
    """Whether quadrature can pair it with any likelihood."""

    has_centre: ClassVar[bool] = False
    """Whether all units are pulled towards the field `centre_name`."""

    # The columns that it was learned from. They are not part of the pytree, like `Units.names`.
    _columns: ClassVar[tuple[str, ...] | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        forget_closed_forms(cls, Prior, ("log_density_at", "host_distribution", "has_centre"))

    def __init__(self, **fields: ArrayLike | None) -> None:
        self._store(**self._bind(fields, default=None))

    def _store(self, **fields: ArrayLike | None) -> None:
        """Convert the given fields and check their values."""
        for name, value in fields.items():
            vars(self)[name] = None if value is None else as_float(name, value, float_type(value))
        for field in dataclasses.fields(self):  # private fields start empty
            vars(self).setdefault(field.name, field.default)
        require(type(self).checks, self)

    @property
    def given(self) -> dict[str, Array]:
        """The array fields that are fixed."""
        leaves = jax.tree.leaves_with_path(self)
        return {path[0].name: value for path, value in leaves}

    @classmethod
    @functools.cache
    def fields(cls) -> dict[str, Field]:
        """The array fields' declarations, in order. A user's need only `field_domains`."""
        fields = {}
        for field in dataclasses.fields(cls):
            if field.metadata.get("static"):
                continue
            domain = cls.field_domains.get(field.name, "real")
            plain = Field(inside(domain), domain, ndim=int(field.name == "coef"))
            # A subclass may annotate a field again.
            bases = (base.fields() for base in cls.__bases__ if issubclass(base, Prior))
            inherited = next((known[field.name] for known in bases if field.name in known), plain)
            own = plain if field.name in cls.field_domains else inherited
            fields[field.name] = field.metadata.get("field", own)
        return fields

    @property
    def batch_shapes(self) -> dict[str, Shape]:
        """The given fields' shapes, less the axes that they have in one dataset."""
        own = lambda name, x: x.shape[: max(x.ndim - self.fields()[name].ndim, 0)]
        return {name: own(name, x) for name, x in self.given.items()}

    @property
    def given_spread(self) -> Array | None:
        """The field `spread_name`, if there is one and it is given."""
        return self.given.get(self.spread_name or "")

    def checks(self) -> list[Check]:
        """What the given fields must satisfy."""
        return [
            Check(name, values.allows(x), values.message, x)
            for name, x in self.given.items()
            if (values := self.fields()[name].values)
        ]

    def checks_on(self, units: Units) -> list[Check]:
        """What one dataset's cleaned units must satisfy for the prior to be learned."""
        return []

    def estimates_anything(self, units: Units) -> bool:
        """Whether any field is left to be learned from these units."""
        return bool(self.unknown) or (units.covariates is not None and "coef" not in self.given)

    @property
    def unknown(self) -> tuple[str, ...]:
        """The fields left to be estimated, apart from `coef`."""
        names = (name for name, field in self.fields().items() if field.estimated)
        return tuple(name for name in names if name != "coef" and getattr(self, name) is None)

    @property
    def learns_tails(self) -> bool:
        """Whether it takes on tails of whatever weight the data show."""
        return self.learns_shape

    @property
    def learns_shape(self) -> bool:
        """Whether it takes on whatever shape the data show."""
        return False

    @staticmethod
    def simple_hyperprior(spread: Array) -> Array:
        """The default log density of the spread, where there is no closed form."""
        return jnp.zeros_like(spread)

    @staticmethod
    def simple_reference_ratio(spread: Array, noise: Array, weighting: Weighting) -> Array:
        """`log_reference_ratio` for that density, given the sampling variances."""
        return log_reference_ratio(noise, spread, weighting, tapered=False)

    def host_distribution(self, data: Observation, shift: np.ndarray) -> HostDistribution | None:
        """A filled-in prior on the link's scale, moved by `shift`. None to have it tabulated."""
        return None

    def for_drawing(self, distribution: HostDistribution) -> HostDistribution:
        """That distribution, as a plot should show it."""
        return distribution

    def log_density(self, theta: Array) -> Array:
        """The log density at each θ, constants included, for one dataset's filled-in prior."""
        raise NotImplementedError(f"{type(self).__name__} needs a `log_density` method.")

    def log_density_at(self, z: Array, shift: Array, link: Link) -> Array:
        """The log density of z = link(θ), with the prior moved by `shift` on that scale."""
        return self.log_density(link.inverse(z - shift)) + link.log_slope(z - shift)

    def sample(self, key: Array, shape: Shape) -> Array:
        """Draws of θ for units of this shape, from one dataset's filled-in prior."""
        raise NotImplementedError(f"{type(self).__name__} needs a `sample` method to be simulated.")

    def matched_to(self, units: Units) -> Self:
        """A copy whose given fields have the data's float type and batch shape."""
        data, batch = units.data, units.data.shape[:-1]
        self.require_columns_of(units)
        fields = {}
        for name, value in self.given.items():
            array, ndim = as_float(name, value, data.dtype), self.fields()[name].ndim
            array = array.reshape((1,) * (ndim - array.ndim) + array.shape)
            remedy = (
                "A prior's field has one value per dataset. For a centre per unit use `offset=`; "
                "for a prior per unit, make each unit a dataset with `y[:, None]`."
            )
            fields[name] = broadcast(name, array, batch + array.shape[array.ndim - ndim :], remedy)
        self._match_coef(fields.get("coef"), units.covariates)
        return self._replace(**fields)

    def require_columns_of(self, units: Units) -> None:
        """Refuse columns other than those that the prior was learned from."""
        require_same_columns("covariates" if units.names else "y", units.columns, self._columns)

    def _match_coef(self, coef: Array | None, covariates: Array | None) -> None:
        if covariates is None:
            if coef is not None:
                raise ValueError(
                    "The prior has a `coef` but no `covariates` were given. Pass them."
                )
        elif "coef" not in vars(self):
            raise ValueError(
                f"{type(self).__name__} has no field `coef`, so it takes no `covariates`."
            )
        elif coef is not None and coef.shape[-1] != covariates.shape[-1]:
            raise ValueError(
                f"`coef` has {coef.shape[-1]} values but `covariates` has "
                f"{covariates.shape[-1]} columns. Give one for each."
            )

    def cleaned(self, valid: Array) -> Self:
        """A copy with harmless values, if not `valid`."""
        return jax.tree.map(lambda field: jnp.where(valid, field, 1), self)


def all_checks(units: Units, prior: Prior) -> list[Check]:
    """Everything that one dataset and its prior must satisfy."""
    return [*units.checks(), *prior.checks(), *prior.checks_on(units.cleaned(jnp.array(True)))]


def batched_checks(units: Units, prior: Prior) -> list[Check]:
    """`all_checks` for a batch."""
    return over_datasets(all_checks, units.data.shape[:-1], units, prior)
