"""What all priors share: fields that are either given or left to be estimated."""

from collections.abc import Mapping
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import ArrayLike, Shape, as_float, broadcast, float_type
from jaxeb.core.batching import over_datasets
from jaxeb.core.checks import Check, require
from jaxeb.core.pytree import Pytree
from jaxeb.observations.base import Observation
from jaxeb.priors.regression import Units


class Prior(Pytree):
    """A family of priors for θ. A field left as `None` is estimated; a given field is fixed."""

    observation: ClassVar[type[Observation]]
    """The kind of data that the prior suits."""

    domain: ClassVar[str] = "real"
    """The range of θ: "real", "positive" or "probability"."""

    methods: ClassVar[tuple[str, ...]]
    """The methods that can fit it, the default first."""

    field_ndim: ClassVar[Mapping[str, int]] = {}
    """The number of axes that each field has in one dataset, where that is not 0."""

    def _store(self, **fields: ArrayLike | None) -> None:
        """Convert the given fields and check their values."""
        for name, value in fields.items():
            vars(self)[name] = None if value is None else as_float(name, value, float_type(value))
        require(type(self).checks, self)

    @property
    def given(self) -> dict[str, Array]:
        """The array fields that are fixed."""
        leaves = jax.tree.leaves_with_path(self)
        return {path[0].name: value for path, value in leaves}

    def checks(self) -> list[Check]:
        """What the given fields must satisfy."""
        return []

    def checks_on(self, units: Units) -> list[Check]:
        """What one dataset's cleaned units must satisfy for the prior to be learned."""
        return []

    def estimates_anything(self, units: Units) -> bool:
        """Whether any field is left to be learned from these units."""
        raise NotImplementedError

    def sample(self, key: Array, shape: Shape) -> Array:
        """Draws of θ for units of this shape, from one dataset's filled-in prior."""
        raise NotImplementedError(f"{type(self).__name__} needs a `sample` method to be simulated.")

    def matched_to(self, units: Units) -> Self:
        """A copy whose given fields have the data's float type and batch shape."""
        data, batch = units.data, units.data.shape[:-1]
        if not isinstance(data, self.observation):
            raise ValueError(
                f"`prior` is a {type(self).__name__}, which is for {self.observation.__name__} "
                f"data, but `data` is a {type(data).__name__}."
            )
        fields = {}
        for name, value in self.given.items():
            array, ndim = as_float(name, value, data.dtype), self.field_ndim.get(name, 0)
            array = array.reshape((1,) * (ndim - array.ndim) + array.shape)
            remedy = (
                "A prior's field has one value per dataset. For a centre per unit use `offset=`; "
                "for a prior per unit, make each unit a dataset with `y[:, None]`."
            )
            fields[name] = broadcast(name, array, batch + array.shape[array.ndim - ndim :], remedy)
        return self._replace(**fields)

    def cleaned(self, valid: Array) -> Self:
        """A copy with harmless values, if not `valid`."""
        return jax.tree.map(lambda field: jnp.where(valid, field, 1), self)


def all_checks(units: Units, prior: Prior) -> list[Check]:
    """Everything that one dataset and its prior must satisfy."""
    return [*units.checks(), *prior.checks(), *prior.checks_on(units.cleaned(jnp.array(True)))]


def batched_checks(units: Units, prior: Prior) -> list[Check]:
    """`all_checks` for a batch."""
    return over_datasets(all_checks, units.data.shape[:-1], units, prior)
