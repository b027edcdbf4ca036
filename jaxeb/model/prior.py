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
from jaxeb.core.pytree import Pytree, forget_closed_forms, static
from jaxeb.distributions.host import HostDistribution, unlinked
from jaxeb.distributions.links import Link
from jaxeb.model.fields import NOT_NEGATIVE, Field, inside, remembered_by_fit, term
from jaxeb.model.hyperpriors import log_reference_ratio
from jaxeb.model.terms import COEFFICIENTS, TERM_FIELDS, Terms
from jaxeb.model.units import Units
from jaxeb.numerics.weighting import Weighting
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import Shape


class Prior(Pytree):
    """A family of priors for θ. A field left as `None` is estimated; a given field is fixed.

    To write your own, subclass this, list its scalar fields, say in `field_domains` which are not
    just any real number, and give `log_density`. Add `sample` to simulate with `evaluate`.

    Every prior for a scalar θ also has the fields below. Each is used only if `fit` is given the
    argument that it belongs to.

    Attributes:
        coef: One coefficient per column of `covariates`, on the link's scale.
        scale_coef: One per column of `scale_covariates`, for the log of the scale.
        trend_coef: With `precision_trend`, the centre's slope in the log of `se`, `exposure` or
            `trials`. The other fields then describe a unit of typical precision.
        scale_trend_coef: The log scale's slope in the same.
        cluster_variance: One variance per level of `clusters`, on the link's scale.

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

    coef: Array | None = term(ndim=1)
    scale_coef: Array | None = term(ndim=1)
    trend_coef: Array | None = term()
    scale_trend_coef: Array | None = term()
    cluster_variance: Array | None = term(NOT_NEGATIVE, ndim=1)
    _precisions: Array | None = remembered_by_fit(ndim=1)  # as in `Terms`
    _base: Array | None = remembered_by_fit(ndim=1)  # likewise
    _trend: str | None = static(default=None, init=False)  # "on" or "auto", only inside `fit`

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

    is_normal_on_link: ClassVar[bool] = False
    """Whether it is normal on the scale of whichever link the data have."""

    is_centred_by_rule: ClassVar[bool] = False
    """Whether its `mean` comes from a rough fit, and not from its own likelihood."""

    judges_trend: ClassVar[bool] = False
    """Whether it decides from the data if there is a trend in precision."""

    # The columns that it was learned from. They are not part of the pytree, like `Units.names`.
    _columns: ClassVar[tuple[str, ...] | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        forget_closed_forms(
            cls,
            Prior,
            (
                "log_density_at",
                "log_density_stretched",
                "host_distribution",
                "has_centre",
                "is_normal_on_link",
            ),
        )

    def __init__(self, **fields: ArrayLike | None) -> None:
        self._store(**self._bind(fields, default=None))

    def _store(self, **fields: ArrayLike | None) -> None:
        """Convert the given fields and check their values."""
        if wrong := set(fields) - set(self.fields()):
            raise TypeError(f"{type(self).__name__} has no field `{min(wrong)}`.")
        for name, value in fields.items():
            vars(self)[name] = None if value is None else as_float(name, value, float_type(value))
        for field in dataclasses.fields(self):  # private fields start empty
            vars(self).setdefault(field.name, field.default)
        require(type(self).checks, self)

    @property
    def given(self) -> dict[str, Array]:
        """The array fields that are fixed."""
        values = {name: getattr(self, name) for name in self.fields()}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def shown(self) -> dict[str, Array]:
        """What to print of it."""
        return {name: value for name, value in self.given.items() if name[0] != "_"}

    @classmethod
    @functools.cache
    def fields(cls) -> dict[str, Field]:
        """The array fields' declarations, in order. A user's need only `field_domains`."""
        fields = {}
        for field in sorted(dataclasses.fields(cls), key=lambda field: field.name in TERM_FIELDS):
            if field.metadata.get("static"):
                continue
            domain = cls.field_domains.get(field.name, "real")
            plain = Field(inside(domain), domain)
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
        """What one dataset's units, as its learner sees them, must satisfy."""
        return []

    def fixed_parts(self) -> tuple[bool, bool]:
        """Whether its given fields fix its location, and whether they fix its spread."""
        return self.centre_name not in self.unknown, self.spread_name not in self.unknown

    def estimates_anything(self, units: Units) -> bool:
        """Whether any field is left to be learned from these units."""
        needs = {
            "coef": units.covariates,
            "scale_coef": units.scale_covariates,
            "trend_coef": self._trend,
            "scale_trend_coef": self._trend,
            "cluster_variance": units.clusters,
        }
        used = (name for name, argument in needs.items() if argument is not None)
        return bool(self.unknown) or any(name not in self.given for name in used)

    @property
    def unknown(self) -> tuple[str, ...]:
        """The fields left to be estimated, apart from those of the terms."""
        names = (name for name, field in self.fields().items() if field.estimated)
        return tuple(name for name in names if getattr(self, name) is None)

    @property
    def terms(self) -> Terms:
        """Its given coefficients."""
        fields = {name: getattr(self, name) for name in COEFFICIENTS}
        return Terms(**fields, precisions=self._precisions, base=self._base)

    def separated(self, units: Units) -> tuple[Self, Units, Terms | None]:
        """The prior and one dataset's cleaned units as a learner sees them, and the terms.

        Those are None if they change nothing.
        """
        terms = self.terms
        if not (self._trend or terms.given):
            return self, units, None
        if self._trend and self._precisions is None:
            terms = terms.measured_on(units)
        inner = self._replace(**dict.fromkeys(COEFFICIENTS), _precisions=None, _base=None)
        return inner, terms.applied(units), terms

    def joined(self, terms: Terms | None) -> Self:
        """The inverse of `separated`, for a prior that a learner has filled in."""
        if terms is None:
            return self
        fields = dict.fromkeys(COEFFICIENTS) | terms.split(
            {name: value for name, value in self.given.items() if name in COEFFICIENTS}
        )
        fields |= {name: getattr(terms, name) for name in terms.given}
        if terms.base is not None:
            fields["_base"] = terms.base + (0 if self._base is None else self._base)
        return self._replace(**fields, _precisions=terms.precisions, _trend=None)

    @property
    def learns_tails(self) -> bool:
        """Whether it takes on tails of whatever weight the data show."""
        return self.learns_shape

    @property
    def learns_shape(self) -> bool:
        """Whether it takes on whatever shape the data show."""
        return False

    def off_grid(self) -> Self | None:
        """If its learned weights lie on a grid: the prior between the points that they suggest."""
        return None

    @staticmethod
    def simple_hyperprior(spread: Array) -> Array:
        """The default log density of the spread, where there is no closed form."""
        return jnp.zeros_like(spread)

    @staticmethod
    def simple_reference_ratio(spread: Array, noise: Array, weighting: Weighting) -> Array:
        """`log_reference_ratio` for that density, given the sampling variances."""
        return log_reference_ratio(noise, spread, weighting, tapered=False)

    def host_distribution(
        self, data: Observation, shift: np.ndarray, scale: np.ndarray
    ) -> HostDistribution | None:
        """A filled-in prior on the link's scale, moved and stretched. None to have it tabulated."""
        return None

    def pivot(self, link: Link) -> Array | float:
        """The point on the link's scale about which a filled-in prior is stretched."""
        centre = self.given.get(self.centre_name)
        return 0.0 if centre is None else link.clipped(centre)

    def centre_as_theta(self, centre: Any, data: Observation) -> Any:
        """Values of the field `centre_name`, on θ's scale and on the host."""
        return (
            unlinked(data.domain, np.asarray(centre, float)) if self.is_normal_on_link else centre
        )

    def for_drawing(self, distribution: HostDistribution) -> HostDistribution:
        """That distribution, as a plot should show it."""
        return distribution

    def log_density(self, theta: Array) -> Array:
        """The log density at each θ, constants included, for one dataset's filled-in prior."""
        raise NotImplementedError(f"{type(self).__name__} needs a `log_density` method.")

    def log_density_at(self, z: Array, shift: Array, link: Link) -> Array:
        """The log density of z = link(θ), with the prior moved by `shift` on that scale."""
        return self.log_density(link.inverse(z - shift)) + link.log_slope(z - shift)

    def log_density_stretched(self, z: Array, shift: Array, scale: Array, link: Link) -> Array:
        """As `log_density_at`, with the prior also stretched by `scale`."""
        pivot = self.pivot(link)
        standard = pivot + (z - shift - pivot) / scale
        return self.log_density_at(standard, jnp.zeros_like(shift), link) - jnp.log(scale)

    def sample(self, key: Array, shape: Shape) -> Array:
        """Draws of θ for units of this shape, from one dataset's filled-in prior."""
        raise NotImplementedError(f"{type(self).__name__} needs a `sample` method to be simulated.")

    def matched_to(self, units: Units) -> Self:
        """A copy whose given fields have the data's float type and batch shape."""
        data, batch = units.data, units.data.shape[:-1]
        if data.event_ndim and (units.predictors or units.clusters is not None):
            raise ValueError(
                "`covariates`, offsets and `clusters` are for scalar θ. Subtract known centres "
                "from `y`, and add them back after."
            )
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
        clusters = None if units.clusters is None else units.clusters.codes
        _match("coef", fields, "covariates", units.covariates)
        _match("scale_coef", fields, "scale_covariates", units.scale_covariates)
        _match("cluster_variance", fields, "clusters", clusters)
        return self._replace(**fields)

    def suited_to(self, data: Observation) -> Prior:
        """The prior that stands for this one with such data."""
        return self

    def with_trend(self, precision_trend: bool | None, data: Observation, clusters: Any) -> Self:
        """A copy that knows whether it follows the data's precision."""
        if precision_trend not in (None, True, False):
            raise ValueError(f"`precision_trend` is {precision_trend!r}: give True, False or None.")
        given = [name for name in ("trend_coef", "scale_trend_coef") if name in self.given]
        if given and precision_trend is False:
            raise ValueError(f"The prior has a `{given[0]}`, but `precision_trend` is False.")
        if given or precision_trend:
            if not data.has_precision:
                raise ValueError(
                    f"`precision_trend` needs an `se`, `exposure` or `trials`, which "
                    f"{type(data).__name__} data lack. Pass a measure of precision as "
                    "`covariates` and `scale_covariates`."
                )
            return self._replace(_trend="on")
        judged = precision_trend is None and self.judges_trend and data.has_precision
        judged &= clusters is None and bool(self.unknown)
        return self._replace(_trend="auto" if judged else None)

    def require_columns_of(self, units: Units) -> None:
        """Refuse columns other than those that the prior was learned from."""
        require_same_columns("covariates" if units.names else "y", units.columns, self._columns)

    def cleaned(self, valid: Array) -> Self:
        """A copy with harmless values, if not `valid`."""
        return jax.tree.map(lambda field: jnp.where(valid, field, 1), self)


def _match(field: str, given: dict[str, Array], argument: str, table: Array | None) -> None:
    """Require a value of the field, if it is given, for each column of the argument."""
    if field not in given:
        return
    if table is None:
        raise ValueError(f"The prior has a `{field}` but no `{argument}` were given. Pass them.")
    if given[field].shape[-1] != table.shape[-1]:
        raise ValueError(
            f"`{field}` has {given[field].shape[-1]} values but `{argument}` has "
            f"{table.shape[-1]} columns. Give one for each."
        )
