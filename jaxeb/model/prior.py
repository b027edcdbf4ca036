"""What all priors share: fields that are either given or left to be estimated."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type
from jaxeb.core.checks import Check, require
from jaxeb.core.frames import require_same_columns
from jaxeb.core.pytree import Pytree
from jaxeb.distributions.links import LINKS, Link
from jaxeb.model.units import Units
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

    field_domains: ClassVar[Mapping[str, str]] = {}
    """The fields that must be "positive" or a "probability"."""

    field_ndim: ClassVar[Mapping[str, int]] = {"coef": 1}
    """The number of axes that each field has in one dataset, where that is not 0."""

    # The columns that it was learned from. They are not part of the pytree, like `Units.names`.
    _columns: ClassVar[tuple[str, ...] | None] = None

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

    @property
    def batch_shapes(self) -> dict[str, Shape]:
        """The given fields' shapes, less the axes that they have in one dataset."""
        own = lambda name, x: x.shape[: max(x.ndim - self.field_ndim.get(name, 0), 0)]
        return {name: own(name, x) for name, x in self.given.items()}

    def checks(self) -> list[Check]:
        """What the given fields must satisfy."""
        checks = []
        for name, value in self.given.items():
            domain = self.field_domains.get(name, "real")
            ok = (value > LINKS[domain].lowest) & (value < LINKS[domain].highest)
            checks.append(Check(name, ok, f'it is outside the domain "{domain}".', value))
        return checks

    def checks_on(self, units: Units) -> list[Check]:
        """What one dataset's cleaned units must satisfy for the prior to be learned."""
        return []

    def estimates_anything(self, units: Units) -> bool:
        """Whether any field is left to be learned from these units."""
        return bool(self.free) or (units.covariates is not None and "coef" not in self.given)

    def searches(self, units: Units, method: str) -> bool:
        """Whether `method` learns it by a search that an `optimizer` could run."""
        return self.estimates_anything(units)

    @property
    def free(self) -> tuple[str, ...]:
        """The fields left to be estimated, apart from `coef`."""
        names = (name for name, value in vars(self).items() if value is None)
        return tuple(name for name in names if name != "coef" and not name.startswith("_"))

    @property
    def is_custom(self) -> bool:
        """Whether the density is the user's own, so that no closed form applies."""
        return not type(self).log_density.__module__.startswith("jaxeb.")

    def log_density(self, theta: Array) -> Array:
        """The log density at each θ, constants included, for one dataset's filled-in prior."""
        raise NotImplementedError(f"{type(self).__name__} needs a `log_density` method.")

    def log_density_at(self, z: Array, shift: Array, link: Link) -> Array:
        """The log density of z = link(θ), with the prior moved by `shift` on that scale."""
        return self.log_density(link.inverse(z - shift)) + link.log_slope(z - shift)

    def sample(self, key: Array, shape: Shape) -> Array:
        """Draws of θ for units of this shape, from one dataset's filled-in prior."""
        raise NotImplementedError(f"{type(self).__name__} needs a `sample` method to be simulated.")

    def _suits_custom(self, data: Observation) -> bool:
        return False

    def matched_to(self, units: Units) -> Self:
        """A copy whose given fields have the data's float type and batch shape."""
        data, batch = units.data, units.data.shape[:-1]
        if not isinstance(data, self.observation) and not self._suits_custom(data):
            raise ValueError(
                f"`prior` is a {type(self).__name__}, which is for {self.observation.__name__} "
                f"data, but `data` is a {type(data).__name__}."
            )
        self.require_columns_of(units)
        fields = {}
        for name, value in self.given.items():
            array, ndim = as_float(name, value, data.dtype), self.field_ndim.get(name, 0)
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
