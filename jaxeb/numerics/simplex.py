"""The weights w that maximise Σᵢ cᵢ log (wᵀL)ᵢ + Σⱼ αⱼ log wⱼ on the simplex.

Newton's method minimises Σw less that sum over w ≥ 0, which has the same solution when c and α
total 1. Each step solves a quadratic model: with α = 0, on a working set of the components.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxeb.numerics import quadratic
from jaxeb.numerics.tables import Likelihoods, in_blocks, per_component, per_item
from jaxeb.runtime.loops import select

_MAX_PASSES = 300
_WORKING_SET = 32
_DRAWS = 4096
_STARVED = 1.5  # a pull that shows a weight to be far too small
_SAMPLED_STEPS = 24


class Solution(NamedTuple):
    """The weights, and a bound on how far the objective is from its maximum."""

    weights: Array
    gap: Array

    @property
    def converged(self) -> Array:
        """Whether the gap is within the float type's tolerance."""
        return self.gap <= (1e-5 if self.gap.dtype == jnp.float32 else 1e-10)


class _Point(NamedTuple):
    """Weights, each item's likelihood f, a dual that tracks 1/f, and the gradient Σ cᵢLᵢ/fᵢ."""

    w: Array
    f: Array
    dual: Array
    pull: Array


class _Problem:
    """Below cᵢ/2 the logarithm continues as a parabola. That makes any w legal, and leaves the
    solution alone, because there fᵢ ≥ cᵢ when each item's largest likelihood is 1.
    """

    def __init__(
        self, log_table: Callable[[Any], Array], items: Any, counts: Array, size: int, pseudo: Any
    ) -> None:
        total = jnp.sum(counts) + (0 if pseudo is None else pseudo.sum())
        self.size, self.strength = size, None if pseudo is None else pseudo / total
        self.share = in_blocks(counts / jnp.maximum(total, 1), size, pad_with_zeros=True)
        self.floor = (
            0.5 * jnp.min(jnp.where(counts > 0, counts, 1), initial=1) / jnp.maximum(total, 1)
        )
        self.eps = jnp.finfo(counts.dtype).eps
        self.table, self.items, self.last = (
            Likelihoods(log_table, items, size),
            items,
            len(counts) - 1,
        )

    def evaluate(self, w: Array) -> tuple[Array, Array]:
        def visit(table: Array, share: Array) -> tuple[Array, Array]:
            f = per_item(table, w)
            floored = jnp.maximum(f, self.floor)
            return per_component(table, share * (2 - f / floored) / floored), f

        return self.table.scan(visit, self.share)

    def improves(self, old: _Point, w: Array, f: Array) -> Array:
        """Armijo's test, summing each item's own change so that nothing cancels."""
        below = lambda f: jnp.minimum(f / self.floor - 1, 0)
        parabola = lambda f: below(f) * (1 - below(f) / 2)
        ratio = jnp.maximum(f, self.floor) / jnp.maximum(old.f, self.floor)
        gain = jnp.sum(self.share * (jnp.log(ratio) + parabola(f) - parabola(old.f)))
        gain -= jnp.sum(w - old.w)
        if self.strength is not None:
            gain += jnp.sum(self.strength * jnp.log(w / old.w))
        return gain >= 1e-4 * jnp.sum((self.full_pull(old) - 1) * (w - old.w)) - 8 * self.eps

    def full_pull(self, point: _Point) -> Array:
        return point.pull if self.strength is None else point.pull + self.strength / point.w

    def gap(self, point: _Point) -> Array:
        """By concavity, the objective at w/Σw is within Σw·max(pull) − 1 of its maximum."""
        pull = self.full_pull(point)
        excess = jnp.max(pull) * jnp.sum(point.w) - 1
        # A weight that is too large costs little if it is small, but it still moves a posterior.
        return jnp.maximum(excess, jnp.max(jnp.where(point.w > 0, jnp.abs(pull - 1), 0)))

    def _hessian(self, point: _Point, step: Array) -> Callable[..., Array]:
        """The Hessian as a function of the chosen components. Many items are sampled from."""
        inverse = 1 / jnp.maximum(point.f, self.floor)
        curvature, draws = self.share * point.dual * inverse, max(_DRAWS, 20 * self.size)

        def gram(table: Array, root: Array, chosen: Array | None) -> Array:
            rows = root * (table if chosen is None else table.at[chosen].get(mode="clip"))
            return jnp.matmul(rows, rows.T, precision="highest")

        def from_all(chosen: Array | None) -> Array:
            return self.table.scan(lambda t, r: (gram(t, r, chosen), None), jnp.sqrt(curvature))[0]

        if self.share.size <= 8 * draws or self.size <= _WORKING_SET:
            return from_all

        # Chances in proportion to 1/f give the tails as many draws as the bulk. The draws are
        # systematic, and start elsewhere at each step, so that no error persists.
        chance = jnp.ravel(self.share * (inverse + jnp.sum(self.share * inverse) / 4))
        running = jnp.cumsum(chance)
        levels = (jnp.arange(draws) + (0.618 * step + 0.5) % 1).astype(chance.dtype)
        drawn = jnp.minimum(jnp.searchsorted(running, levels * (running[-1] / draws)), self.last)
        weight = curvature.ravel()[drawn] * running[-1] / (draws * chance[drawn])
        root = jnp.sqrt(jnp.where(chance[drawn] > 0, weight, 0))
        table = self.table.of(jax.tree.map(lambda x: x[drawn], self.items))
        # By Jensen's inequality the diagonal is at least pull², even where the draws miss it.
        missed = jnp.maximum(point.pull**2 / 2 - jnp.sum((root * table) ** 2, axis=1), 0)

        def from_draws(chosen: Array | None) -> Array:
            return gram(table, root, chosen) + jnp.diag(
                missed if chosen is None else missed[chosen]
            )

        # The draws can miss a few precise items that alone tell two components apart.
        return partial(lax.cond, step < _SAMPLED_STEPS, from_draws, from_all)

    def target(self, point: _Point, ridge: Array, step: Array) -> Array:
        """The next weights to try: as a rule, the minimum of the quadratic model."""
        w, gradient = point.w, 1 - point.pull
        if self.strength is not None:
            newton = lambda: quadratic.barrier(
                self._hessian(point, step)(None), gradient, w, self.strength, ridge
            )
            # Newton's step can only double a weight that is far too small. EM's restores it.
            by_em = lambda: w * point.pull + self.strength
            return lax.cond(jnp.max(point.pull) > _STARVED, by_em, newton)
        hessian = self._hessian(point, step)
        padded = jnp.pad(gradient, 1, constant_values=jnp.inf)
        peak = (gradient < 0) & (gradient <= padded[2:]) & (gradient < padded[:-2])
        free = (w > 0) | peak

        def on_all() -> Array:
            return quadratic.active_set(hessian(None), gradient, w, free, ridge)

        def on_some() -> Array:
            # The support comes first, then the peaks, then whatever else pulls hardest.
            near = jnp.pad(w > 0, 1)
            merit = 4.0 * (w > 0) + 2.0 * peak + 1.0 * (near[2:] | near[:-2])
            merit = merit - gradient / (2 + 2 * jnp.abs(gradient))
            _, chosen = lax.top_k(merit.astype(jnp.float32), _WORKING_SET)
            parts = gradient[chosen], w[chosen], free[chosen]
            found = quadratic.active_set(hessian(chosen), *parts, ridge)
            return w.at[chosen].set(found, unique_indices=True)

        if self.size <= _WORKING_SET:
            return on_all()
        return lax.cond(jnp.sum(w > 0) <= _WORKING_SET * 3 // 4, on_some, on_all)

    def start(self) -> Array:
        """One EM step from equal weights. For α = 0 it is pooled on a few spaced components."""
        w = jnp.full(self.size, 1 / self.size, self.share.dtype)
        w *= self.evaluate(w)[0]
        if self.strength is not None:
            return w + self.strength
        stride = -(-self.size // (_WORKING_SET // 2))
        pooled = jnp.pad(w, (0, -self.size % stride)).reshape(-1, stride)
        best = jnp.argmax(pooled, axis=1, keepdims=True) == jnp.arange(stride)
        few = jnp.where(best, pooled.sum(axis=1, keepdims=True), 0).ravel()[: self.size]
        # Spaced components can't serve widely spread data, and Newton's method would crawl.
        some = lambda x: x[: self.last + 1 : self.last // 512 + 1]
        table, share = self.table.of(jax.tree.map(some, self.items)), some(self.share.ravel())
        f = jnp.maximum(jnp.matmul(jnp.stack([few, w]), table), self.floor)
        return jnp.where(jnp.sum(share * (jnp.log(f[0] / f[1]) + 0.5)) > 0, few, w)


def mixture_weights(
    log_table: Callable[[Any], Array],
    items: Any,
    counts: Array,
    size: int,
    pseudo_counts: np.ndarray | None,
    start: Array | None = None,
) -> Solution:
    """Solve for the weights of `size` components. Not differentiable.

    Args:
        log_table: Maps a block of `items` to their log likelihoods, with a row per component.
        items: A pytree with the items along its first axis.
        counts: How many times each item counts, which may be 0.
        size: The number of components.
        pseudo_counts: The items' worth of weight that each component is given; None for none.
        start: Weights to start from, unless they are all 0.
    """
    problem = _Problem(log_table, items, counts, size, pseudo_counts)

    def step(state: tuple[_Point, Array, Array, Array, Array, Any]) -> Any:
        old, w, ridge, _, first, count = state
        pull, f = problem.evaluate(w)
        inverse = 1 / jnp.maximum(f, problem.floor)
        dual = (1 - old.dual * (f - old.f)) / jnp.maximum(old.f, problem.floor)
        new = _Point(
            w, f, jnp.where(first, inverse, jnp.clip(dual, inverse / 2, 2 * inverse)), pull
        )
        accepted = first | problem.improves(old, w, f)
        point, gap = select(accepted, new, old), jnp.where(accepted, problem.gap(new), jnp.inf)
        failed = jnp.isnan(jnp.sum(w))  # rounding made the Hessian indefinite
        ridge = jnp.where(failed, 10 * ridge, ridge)
        trial = lax.cond(
            (accepted | failed) & ~Solution(w, gap).converged,
            lambda: problem.target(point, ridge, count),
            lambda: old.w + (w - old.w) / 2,
        )
        return point, trial, ridge, gap, jnp.array(False), count + 1

    def running(state: Any) -> Array:
        return ~Solution(state[1], state[3]).converged & (state[5] < _MAX_PASSES)

    w = (
        problem.start()
        if start is None
        else lax.cond(start.sum() > 0, lambda: start, problem.start)
    )
    nothing = jnp.sum(counts) == 0
    w = jnp.where(nothing, 1 / size, w)
    blank = _Point(w, jnp.ones_like(problem.share), jnp.ones_like(problem.share), w)
    ridge, gap = jnp.asarray(8 * problem.eps), jnp.where(nothing, 0, jnp.inf).astype(w.dtype)
    # From near the peak, one step with the whole Hessian does for several with a sampled one.
    count = 0 if start is None else _SAMPLED_STEPS * (start.sum() > 0).astype(jnp.int32)
    point, _, _, gap, *_ = lax.while_loop(
        running, step, (blank, w, ridge, gap, jnp.array(True), count)
    )
    return Solution(point.w / jnp.sum(point.w), gap)
