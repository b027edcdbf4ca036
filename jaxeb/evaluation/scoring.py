"""A block of replicates: draw datasets, apply each rule to them, and score the answers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.checks import passes
from jaxeb.core.functions import Function, without_derivative
from jaxeb.core.pytree import Pytree
from jaxeb.core.status import Status
from jaxeb.evaluation.tally import Tally
from jaxeb.evaluation.truths import Target, Truth
from jaxeb.observations.base import Observation
from jaxeb.runtime.arrays import Shape
from jaxeb.runtime.batch_last import datasets_innermost
from jaxeb.runtime.batching import FEWEST_INNERMOST

_SELECTED = (
    "With `given`, a derivative in `truth` or `design` would miss the change in which replicates "
    "count. Use finite differences with one key."
)


class Score(NamedTuple):
    """What one rule adds to each mean, unless the replicate failed or is not wanted."""

    values: dict[str, Array]
    counts: Array
    failed: Array


class Experiment(Pytree):
    """All that defines a simulation. A design with a batch axis has one entry per sweep point."""

    key: Array
    rules: list[Function]
    design: Observation
    truth: Truth
    level: Any
    loss: Function | None
    given: Function | None

    @jax.jit
    def tallies(self, indices: Array, stop: Array) -> list[Tally]:
        """Each rule's tally over those of the replicates `indices` that are below `stop`."""
        # XLA keeps the stages apart, so it can't repeat one's arithmetic for each use in the next.
        stage = (
            datasets_innermost if len(indices) >= FEWEST_INNERMOST else lambda function: function
        )
        common = stage(jax.vmap(self._common))(indices)
        drawn = stage(jax.vmap(self._draw))(indices, common)
        # In Fortran's order these reshapes move nothing, while datasets are the innermost axis.
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:], order="F"), drawn)
        scores = stage(jax.vmap(self._score_all))(*flat)
        scores = jax.tree.map(
            lambda x: x.reshape(len(indices), -1, *x.shape[1:], order="F"), scores
        )
        return stage(_tallied)((indices < stop)[:, None], scores)

    def _keys(self, index: Array) -> Array:
        return jax.random.split(jax.random.fold_in(self.key, index))

    def _common(self, index: Array) -> Any:
        return self.truth.common(self._keys(index)[0], self.design)

    def _draw(self, index: Array, common: Any) -> tuple[Observation, Target, Array]:
        """One replicate along the sweep, whose points share their random numbers."""
        key = self._keys(index)[1]

        def at_point(truth: Truth, design: Observation) -> tuple[Observation, Target, Array]:
            valid = passes(design.checks())
            design = jax.tree.map(lambda x: jnp.where(valid, x, 1), design)
            data, target, drawn = truth.draw(key, design, common)
            return data, target, valid & drawn

        axes = (0, 0 if len(self.design.shape) > 1 else None)
        return jax.vmap(at_point, axes)(self.truth.per_point(common), self.design)

    def _score_all(self, data: Observation, target: Target, valid: Array) -> list[Score]:
        wanted = jnp.array(True)
        if self.given is not None:
            seen = without_derivative(_SELECTED, data)
            wanted = _shaped("given", self.given(seen), (), "one boolean for the dataset")
            if wanted.dtype != bool:
                raise ValueError(f"`given` returned {wanted.dtype}: it must return a boolean.")
        scores = (self._score(rule(data), data, target) for rule in self.rules)
        return [Score(x, wanted & valid & ok, ~valid | (wanted & ~ok)) for x, ok in scores]

    def _score(
        self, answer: Any, data: Observation, target: Target
    ) -> tuple[dict[str, Array], Array]:
        observed = data.per_theta(data.observed)
        scored = lambda x: jnp.where(observed, x, 0)
        mean, variance = target.moments()
        estimate = estimates_in(answer, data)
        finite = jnp.isfinite(estimate)
        estimate = jnp.where(observed & finite, estimate, mean)
        if self.loss is None:
            risk = ((estimate - mean) ** 2 + variance).reshape(*data.shape, -1).sum(axis=-1)
        else:
            risk = self.loss(estimate, target.theta, data)
            risk = _shaped("loss", risk, data.shape, "one value per unit").astype(data.dtype)
        risk = jnp.where(data.observed, risk, 0)
        values = {"risk": risk, "total_risk": jnp.sum(risk), "bias": estimate - mean}

        if has_intervals(answer):
            lower, upper = (
                _shaped("interval", limit, estimate.shape, "limits for each unit").astype(
                    data.dtype
                )
                for limit in answer.interval(self.level)
            )
            finite &= lower <= upper
            lower, upper = (jnp.where(observed & finite, x, mean) for x in (lower, upper))
            coverage = scored(target.within(lower, upper))
            share = 1 / jnp.sum(scored(jnp.ones_like(coverage)))
            values |= {"coverage": coverage, "width": upper - lower}
            values |= {"mean_coverage": jnp.sum(coverage) * share}
        ok = jnp.sum(jnp.where(finite | ~observed, 0.0, 1.0)) == 0
        return values, ok & (getattr(answer, "status", Status.OK) < Status.NOT_CONVERGED)


def _tallied(live: Array, scores: list[Score]) -> list[Tally]:
    return [Tally.of(x.values, x.counts & live, x.failed & live) for x in scores]


def has_intervals(answer: Any) -> bool:
    """Whether a rule returned a `Fit`, or something of the user's that acts like one."""
    return hasattr(answer, "interval")


def estimates_in(answer: Any, data: Observation) -> Array:
    """The point estimates in what a rule returned for one dataset."""
    estimate = answer.mean if has_intervals(answer) else answer
    return _shaped("rule", estimate, data._first.shape, "a `Fit`, or estimates").astype(data.dtype)


def _shaped(name: str, value: Any, shape: Shape, meaning: str) -> Array:
    try:
        array = jnp.asarray(value)
        found = f"shape {array.shape}"
        if array.shape == shape:
            return array
    except TypeError, ValueError:
        found = f"a {type(value).__name__}"
    raise ValueError(
        f"`{name}` returned {found}. It sees one dataset at a time, and must return {meaning}, "
        f"of shape {shape}."
    )
