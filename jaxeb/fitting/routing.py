"""How a fit's members reach compiled code: over a batch, padded to share it, or through cells."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxeb.core.checks import passes
from jaxeb.core.status import Status
from jaxeb.fitting.long import MOMENTS, Reading, each_dataset, is_long, read_long
from jaxeb.fitting.state import FitState
from jaxeb.fitting.summaries import Dataset
from jaxeb.model.learner import FittedPrior
from jaxeb.model.units import Units
from jaxeb.runtime.arrays import cut_on_host, is_traced, padded_on_host
from jaxeb.runtime.batching import over_datasets


class RoutedFit(FitState):
    """A fit that can apply a member of `Dataset` to its units."""

    def _each(
        self, member: Callable[..., Any], *own: Any, shared: Any = (), fixed: Any = ()
    ) -> Any:
        """`member(dataset, *own, *shared, *fixed)` for each dataset. `fixed` is static."""
        self._units.require_data("That result")
        return self._each_with(self._units, member, own, shared, (self._surely_pooled, *fixed))

    def _each_with(
        self, units: Units | None, member: Callable[..., Any], own: Any, shared: Any, fixed: Any
    ) -> Any:
        state = (units, self._learned, self.status)
        return over_datasets(
            _member, self.status.shape, state, own, shared=(shared,), fixed=(member, *fixed)
        )

    @property
    def _surely_pooled(self) -> bool:
        """A batch is not asked, since in a simulation its answer would vary, and compile again."""
        pooled = self._learned.pooled
        return not self.status.shape and not is_traced(pooled) and bool(np.asarray(pooled))

    def _by_cells(self, reading: Reading, *shared: Any) -> Any:
        """For a long dataset, what `read_long` gives. For any other, None."""
        if not is_long(self._units, self.prior, self._learned, shared):
            return None
        read = partial(read_long, reading, shared)
        return each_dataset(read, self._units, self._learned, self.status)

    @property
    def _least_length(self) -> int:
        """A few new units are padded as a small fit's own were, so that they share its code."""
        length = self._training.data.shape[-1] if self._training else 0
        return length if length <= 1280 else 0

    def _padded(self, *others: Any) -> Self | None:
        units = (
            None
            if is_traced(self._learned, others)
            else self._units.padded_to_share(self._least_length)
        )
        return None if units is None else self._replace(_units=units)

    def _whole(self, member: Callable[..., Any], **options: Any) -> Any:
        """`_each`, for a member that describes a whole dataset. Sizes share its code."""
        return (self._padded(options) or self)._each(member, **options)

    def _per_unit(self, member: Callable[..., Any], *own: Any, **options: Any) -> Any:
        """Likewise, for one whose `own` arguments and results have a value for each unit."""
        if (padded := self._padded(own, options)) is None:
            return self._each(member, *own, **options)
        own = padded_on_host(own, padded.data.shape[0])
        return cut_on_host(padded._each(member, *own, **options), self.data.shape[0])

    def _for_units(self, units: Units) -> Self:
        result = self._replace(_units=units, _training=self._training or self._units)
        if is_long(units, self.prior, self._learned):
            result = result._replace(
                status=over_datasets(_checked, self.status.shape, units, self.status)
            )
            mean, sd = result._by_cells(MOMENTS)
            return result._replace(mean=mean, sd=sd)
        padded = None if is_traced(self._learned) else units.padded_to_share(result._least_length)
        *moments, status = over_datasets(
            _predict, self.status.shape, padded or units, self._learned, self.status
        )
        mean, sd = cut_on_host(moments, units.data.shape[0]) if padded else moments
        return result._replace(mean=mean, sd=sd, status=status)


def _member(
    state: tuple[Units, FittedPrior, Array],
    own: Any,
    shared: Any,
    member: Callable[..., Any],
    surely_pooled: bool,
    *fixed: Any,
) -> Any:
    units, learned, status = state
    dataset = Dataset(units, learned, status != Status.INVALID_INPUT, surely_pooled)
    return member(dataset, *own, *shared, *fixed)


def _checked(units: Units, status: Array) -> Array:
    return jnp.where(passes(units.checks()), status, Status.INVALID_INPUT)


def _predict(units: Units, learned: FittedPrior, status: Array) -> tuple[Array, Array, Array]:
    status = _checked(units, status)
    return *Dataset(units, learned, status != Status.INVALID_INPUT).mean_and_sd(), status
