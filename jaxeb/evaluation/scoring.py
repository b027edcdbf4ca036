"""One replicate: draw a dataset, apply each rule to it, and score the answers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxeb.core.arrays import Shape
from jaxeb.core.checks import passes
from jaxeb.core.functions import Function
from jaxeb.core.pytree import Pytree
from jaxeb.core.status import Status
from jaxeb.evaluation.truths import Target, Truth, per_theta
from jaxeb.observations.base import Observation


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
    def replicate(self, index: Array) -> list[Score]:
        """Each rule's scores along the sweep, whose points share their random numbers."""
        truth_key, key = jax.random.split(jax.random.fold_in(self.key, index))
        truth = self.truth.realised(truth_key, self.design)
        axes = (None, 0 if len(self.design.shape) > 1 else None, 0)
        return jax.vmap(self._at_point, axes)(key, self.design, truth)

    def _at_point(self, key: Array, design: Observation, truth: Truth) -> list[Score]:
        valid = passes(design.checks())
        data, target, drawn = truth.draw(
            key, jax.tree.map(lambda x: jnp.where(valid, x, 1), design)
        )
        wanted = jnp.array(True)
        if self.given is not None:
            wanted = _shaped("given", self.given(data), (), "one boolean for the dataset")
            if wanted.dtype != bool:
                raise ValueError(f"`given` returned {wanted.dtype}: it must return a boolean.")
        scores = (self._score(rule(data), data, target) for rule in self.rules)
        valid &= drawn
        return [Score(x, wanted & valid & ok, ~valid | (wanted & ~ok)) for x, ok in scores]

    def _score(
        self, answer: Any, data: Observation, target: Target
    ) -> tuple[dict[str, Array], Array]:
        observed = per_theta(data.observed, data)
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
    except (TypeError, ValueError):
        found = f"a {type(value).__name__}"
    raise ValueError(
        f"`{name}` returned {found}. It sees one dataset at a time, and must return {meaning}, "
        f"of shape {shape}."
    )
