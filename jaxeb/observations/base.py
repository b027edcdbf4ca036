"""What all observations share: conversion, the mask, and the meaning of "unobserved"."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.core.arrays import ArrayLike, as_float, broadcast, float_type
from jaxeb.core.checks import Check, passes, require
from jaxeb.core.frames import Labels, aligned_labels
from jaxeb.core.pytree import Pytree, forget_closed_forms
from jaxeb.distributions.base import Distribution
from jaxeb.distributions.gamma_beta import Unlinked
from jaxeb.distributions.host import HostThreshold
from jaxeb.distributions.links import LINKS, Link
from jaxeb.distributions.normal import Gaussian
from jaxeb.numerics.landmarks import contours, mode
from jaxeb.runtime.arrays import Shape, is_plain, length_to_share, padded_on_host
from jaxeb.runtime.batching import over_datasets

_NOT_DATA = ("_mask", "_present", "_labels", "_columns")


class Observation(Pytree):
    """Data on k units, along the last axis, and how they depend on each unit's unknown θ.

    To write your own, subclass this, list the fields (the data first), set `domain` if θ is not
    any real number, and give `log_density`. Add `sample` to simulate with `evaluate`.

    Example:
        >>> import jax, jaxeb as eb
        >>> class Laplace(eb.Observation):
        ...     y: jax.Array
        ...     scale: jax.Array
        ...
        ...     def log_density(self, theta):
        ...         return jax.scipy.stats.laplace.logpdf(self.y, theta, self.scale)
        >>> Laplace([1.0, 2.0], scale=0.5).shape
        (2,)
    """

    # The mask is held as floats, so that `jax.grad` accepts a whole observation.
    _mask: Array | None = dataclasses.field(default=None, init=False, kw_only=True)

    domain: ClassVar[str] = "real"
    """The range of θ: "real", "positive" or "probability"."""

    event_ndim: ClassVar[int] = 0
    """The number of axes that one unit's θ has."""

    theta_name: ClassVar[str] = "estimate"
    """What θ is, for the axis of a plot."""

    is_scale: ClassVar[bool] = False
    """Whether θ spans orders of magnitude, and so is estimated by 1/E[1/θ] and drawn in logs."""

    heavy_tailed_prior: ClassVar[str] = "NonparametricPrior"
    """The prior to suggest when the residuals have heavy tails."""

    # What pandas called each axis. It is not part of the pytree, so a transformation forgets it.
    _labels: ClassVar[Mapping[int, Labels]] = {}
    _columns: ClassVar[tuple[str, ...] | None] = None  # a vector's coordinates, likewise

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        forget_closed_forms(
            cls,
            Observation,
            ("host_threshold", "count_size", "log_density_on_link", "is_mergeable"),
        )

    def __init__(
        self, data: ArrayLike, /, *, where: ArrayLike | None = None, **known: ArrayLike
    ) -> None:
        first = next(field.name for field in dataclasses.fields(self) if field.init)
        self._store(where, **self._bind({first: data, **known}))

    def _store(self, where: ArrayLike | None, **given: ArrayLike | None) -> None:
        """Convert the fields, broadcast them to the first one, and check their values.

        Only a field whose default is None may be None.
        """
        optional = {field.name for field in dataclasses.fields(self) if field.default is None}
        fields = {name: x for name, x in given.items() if x is not None or name not in optional}
        dtype = float_type(*fields.values())
        arrays = {name: as_float(name, value, dtype) for name, value in fields.items()}
        name, first = next(iter(arrays.items()))
        if first.ndim <= self.event_ndim or 0 in first.shape[first.ndim - self.event_ndim - 1 :]:
            raise ValueError(
                f"`{name}` has shape {first.shape}, with no axis of units. Give one value per "
                f"unit; for a single unit, `[{name}]`."
            )
        for name, array in arrays.items():
            shape = self._field_shape(name, first.shape)
            vars(self)[name] = broadcast(name, array, shape, beside=first)
        units = first.shape[: first.ndim - self.event_ndim]
        axes = {name: (x, vars(self)[name].ndim - len(units)) for name, x in fields.items()}
        labels = aligned_labels({}, **axes, where=(where, 0))
        if where is not None:
            where = broadcast("where", as_float("where", where, dtype), units, beside=first)
        vars(self).update(dict.fromkeys(given.keys() - fields.keys()), _mask=where)
        for name in optional:  # private fields start empty
            vars(self).setdefault(name, None)
        if labels:
            vars(self)["_labels"] = labels
        if is_plain(self):
            # Checking is quick, so one length serves for all small sizes.
            length = length_to_share(self.shape, 0 if self.event_ndim else 4096)
            padded = padded_on_host(self, length).masked_beyond(*self.shape) if length else self
            if np.all(np.asarray(over_datasets(_is_valid, self.shape[:-1], padded))):
                return
        require(type(self).checks, self)

    def masked_beyond(self, count: int) -> Self:
        """One dataset on the host, with a mask that leaves out all but the first `count` units."""
        mask = np.ones(self.shape, self.dtype) if self._mask is None else np.array(self._mask)
        mask[count:] = 0
        return self._replace(_mask=mask)

    def _field_shape(self, name: str, first: Shape) -> Shape:
        return first

    @property
    def _first_name(self) -> str:
        return next(name for name in vars(self) if name not in _NOT_DATA)

    @property
    def _first(self) -> Array:
        return vars(self)[self._first_name]

    @property
    def shape(self) -> Shape:
        """The batch shape followed by the number of units."""
        return self._first.shape[: self._first.ndim - self.event_ndim]

    @property
    def dtype(self) -> Any:
        """The float type of the data, and of all that is computed from them."""
        return self._first.dtype

    @property
    def where(self) -> Array | None:
        """The boolean mask, if one was given."""
        return None if self._mask is None else self._mask > 0.5

    @property
    def observed(self) -> Array:
        """Which units are unmasked and carry information."""
        return self._informative & self._unmasked

    @property
    def entries_observed(self) -> Array:
        """Which entries of θ have a raw estimate. It broadcasts against θ."""
        return self.per_theta(self.observed)

    @property
    def log_likelihood_excess(self) -> Array | float:
        """What stand-ins for missing data add to each unit's log likelihood, once cleaned."""
        return 0.0

    @property
    def used_in_fit(self) -> Array:
        """Which units the prior is learned from."""
        return self.observed

    @property
    def _unmasked(self) -> Any:
        return np.True_ if self.where is None else self.where

    @property
    def link(self) -> Link:
        """The map from θ to the scale on which covariates act."""
        return LINKS[self.domain]

    @property
    def raw(self) -> Array:
        """Each unit's estimate of θ from its own data alone."""
        return self.link.inverse(self.normal_approximation()[0])

    @property
    def count_size(self) -> Array | None:
        """If the data are counts, how many a θ of 1 would give."""
        return None

    @property
    def log_precision(self) -> Array:
        """What `precision_trend` follows: the log of `se`, `exposure` or `trials`."""
        raise NotImplementedError

    @property
    def has_precision(self) -> bool:
        """Whether `log_precision` is known."""
        return type(self).log_precision is not Observation.log_precision

    @property
    def upper_end(self) -> Array | None:
        """The most that the first field may really be, if it is known only to lie in a range."""
        return None

    @property
    def has_threshold(self) -> bool:
        """Whether `host_threshold` is known, which makes the residuals exact."""
        return type(self).host_threshold is not Observation.host_threshold

    @property
    def _informative(self) -> Array:
        return jnp.ones(self.shape, bool)

    def checks(self) -> list[Check]:
        """What the values must satisfy. Unobserved units may hold anything."""
        checks = self._value_checks()
        checked = {check.name for check in checks} | set(_NOT_DATA)
        remedy = "it must be a number. Leave a missing unit out with `where=`."
        checks += [
            Check(name, ~self.observed | ~jnp.isnan(x), remedy, x)
            for name, x in vars(self).items()
            if name not in checked and x is not None
        ]
        if self._mask is None:
            return checks
        boolean = jnp.abs(self._mask - jnp.round(jnp.clip(self._mask, 0, 1))) < 0.01
        message = "it must be boolean, true for units to use."
        return [Check("where", boolean, message, self._mask), *checks]

    def _value_checks(self) -> list[Check]:
        """Checks on the fields. One that has none must just be a number."""
        return []

    def precision_checks(self, size: Array) -> list[Check]:
        """Require that the float type can hold data about values of this size."""
        return []

    def _non_negative(self, name: str) -> Check:
        values = vars(self)[name]
        ok = ~self.observed | ((values >= 0) & (values < jnp.inf))
        return Check(
            name,
            ok,
            "it must be finite and 0 or more. Leave a missing unit out with `where=`.",
            values,
        )

    def require_aligned(self, **per_unit: Any) -> None:
        """Refuse pandas arguments with a value per unit, if any two are in different orders.

        Covariates and `groups` have a row per unit. In the others, units run along the last axis.
        """
        in_rows = lambda name: name.endswith(("covariates", "groups")) or self.event_ndim
        last = lambda name, x: getattr(x, "ndim", 1) - 1 if in_rows(name) else 0
        aligned_labels(self._labels, **{name: (x, last(name, x)) for name, x in per_unit.items()})

    def per_unit(self, name: str, value: ArrayLike, shape: Shape | None = None) -> Array:
        """An argument with a value for each unit, or each entry of θ, in the data's float type."""
        shape = self._first.shape if shape is None else shape
        self.require_aligned(**{name: value})
        return broadcast(name, as_float(name, value, self.dtype), shape, beside=self._first)

    def require_several_units(self) -> None:
        """Refuse to estimate anything from a last axis of length 1, which is usually a column."""
        if self.shape[-1] == 1:
            column = " Units go along the last axis, so flatten a column with `y[..., 0]`."
            raise ValueError(
                f"`data` has shape {self.shape}: one unit per dataset, from which nothing can be "
                "estimated." + (column if len(self.shape) > 1 else " Give several units.")
            )

    def per_theta(self, flags: Array) -> Array:
        """Flags for the units, with axes added to broadcast against θ."""
        return flags.reshape(flags.shape + (1,) * self.event_ndim)

    def only(self, keep: Array) -> Self:
        """A copy masked to `keep`, with harmless values in the other units."""
        event_axes = lambda x: tuple(range(keep.ndim, x.ndim))
        cleaned = jax.tree.map(
            lambda x: jnp.where(jnp.expand_dims(keep, event_axes(x)), x, 1), self
        )
        return cleaned._replace(_mask=keep.astype(self.dtype))

    def without_rounding(
        self, offset: Array | None, weights: Array | None, centre: Array | None
    ) -> Self:
        """A copy of one dataset, in which values that are only rounding error are exact.

        Given the `centre` of each unit's prior, a value that the prior expects is kept.
        """
        return self

    def log_density(self, theta: Array) -> Array:
        """Each unit's log likelihood at θ, which broadcasts against the units."""
        raise NotImplementedError(f"{type(self).__name__} needs a `log_density` method.")

    def log_density_on_link(self, z: Array) -> Array:
        """The same at z = link(θ)."""
        return self.log_density(self.link.inverse(z))

    def normal_approximation(self) -> tuple[Array, Array]:
        """Each unit's approximate estimate and standard error, on the link's scale."""
        constant = lax.stop_gradient(self)
        likelihood = lambda z: constant.log_density(self.link.inverse(z))
        peak = mode(likelihood, jnp.zeros(self.shape, self.dtype))
        return peak, jnp.min(jnp.abs(contours(likelihood, peak, (0.5,)) - peak), axis=0)

    @property
    def is_mergeable(self) -> bool:
        """Whether `stabilised` and `from_stabilised` are known, so that like units can merge."""
        return False

    def stabilised(self) -> tuple[Array, Array]:
        """Each unit's estimate and standard error, on a scale where that does not depend on θ."""
        raise NotImplementedError

    def from_stabilised(self, estimate: Any, se: Any) -> dict[str, Any]:
        """The fields that would give those, as arrays of the same kind."""
        raise NotImplementedError

    def widen(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Extend intervals to an end of θ's range, for units whose data lie on it."""
        return lower, upper

    def sample(self, key: Array, theta: Array) -> Array:
        """A fresh draw of the first field, given each unit's θ."""
        raise NotImplementedError(f"{type(self).__name__} needs a `sample` method to be simulated.")

    def redrawn(self, key: Array, theta: Array) -> Self:
        """A copy with new data drawn given θ. The known parts and the mask stay as they are."""
        return self._replace(**{self._first_name: self.sample(key, theta).astype(self.dtype)})

    def host_threshold(self, value: np.ndarray) -> HostThreshold:
        """T on the link's scale, such that P(first field ≤ value | θ) = P(θ < T). On the host.

        If the first field falls as θ grows, that is the chance of a value at least as large.
        """
        raise NotImplementedError

    def host_noise(self, theta: np.ndarray) -> np.ndarray | None:
        """The sampling variance at θ on the link's scale, if `normal_approximation` won't do."""
        return None

    def raw_distribution(self) -> Distribution:
        """The distribution whose quantiles are each unit's raw interval."""
        estimate, se = self.normal_approximation()
        sd = se * jnp.exp(self.link.log_slope(estimate))
        return Unlinked(Gaussian(estimate, se**2), self.link.inverse(estimate), sd, self.link)


def require_kind(data: Observation, kind: type[Observation], several: bool = True) -> None:
    """Refuse other observations, and a column of data if `several` units are needed."""
    if not isinstance(data, kind):
        raise ValueError(f"`data` must be an `eb.{kind.__name__}` observation.")
    if several:
        data.require_several_units()


def _is_valid(data: Observation) -> Array:
    return passes(data.checks())
